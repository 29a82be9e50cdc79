"""Times the reference drafters in turn with plain decoding, and then transformers' assisted generation.

Each drafter is also projected by the cost model, from the acceptance that these same runs had.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from draftsmith.config.recipe import DecodingSettings, RuntimeSettings, TemplateSettings
from draftsmith.engine.engine import Engine, Request, RequestOutput
from draftsmith.engine.speculative_config import autoregressive_config
from draftsmith.eval.statistics import Timing, speed_figures
from draftsmith.eval.timing import seconds, time_engines
from draftsmith.export.loading import load_drafter
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.hardware import choose_hardware
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.prompts import PromptSource, read_prompts
from draftsmith.tune.calibration import strategy_for
from draftsmith.tune.cost_model import Acceptance, CostModel

# The first prompt of each is timed.
TIMED = ("writing", "roleplay", "reasoning", "extraction", "stem", "translation", "qa", "rag", "gsm8k", "humaneval")


def speeds(name: str, drafters: dict[str, str], file: Path, options: dict[str, Any], threads: int | None) -> dict:
    checkpoint, settings = (
        ModelSpec(name, choose_hardware(RuntimeSettings(threads=threads))),
        DecodingSettings(**options),
    )
    target, chat = LanguageModel.load(checkpoint), ChatTokenizer(checkpoint, TemplateSettings())
    firsts = {prompt.category: prompt for prompt in reversed(list(read_prompts(PromptSource(path=str(file)))))}
    prompts = [chat.encode(firsts[category], firsts[category].messages) for category in TIMED]
    engines = {"plain": Engine(target, chat.stop_ids, autoregressive_config(settings))}
    for label, place in drafters.items():
        drafter = load_drafter(place, target)
        engines[label] = Engine(target, chat.stop_ids, strategy_for(drafter, settings, target, chat), drafter)

    def decode(engine: Engine, rows: Sequence[int], limit: int) -> Iterator[RequestOutput]:
        return engine.stream([Request(prompts[row], limit, seed=row + 1) for row in rows])

    batches = [(category, [row]) for row, category in enumerate(TIMED)]
    timings, _, replies, _ = time_engines(engines, batches, decode, settings.max_new_tokens)
    costs = CostModel(target, replies["plain"], settings)
    projections = {
        label: costs.project(engine.strategy, engine.drafter, 1, Acceptance.of(replies[label]), closely=True)
        for label, engine in engines.items()
        if engine.drafter
    }
    figures = {label: speed_figures(timings[label], timings["plain"]) for label in drafters}
    small = engines["undistilled"].drafter.model if "undistilled" in engines else None
    return {
        "hardware": target.hardware.describe(),
        "figures": figures | {"assisted": assisted_speed(engines["plain"], small, prompts, settings)},
        "timings": {label: list(map(asdict, found)) for label, found in timings.items()},
        "projected": {label: costs.speedup(projection) for label, projection in projections.items()},
    }


def assisted_speed(plain: Engine, small: Any, prompts: list[list[int]], settings: DecodingSettings) -> dict[str, Any]:
    """With transformers' own defaults, or its prompt lookup. Its loop cannot pause, so whole replies alternate."""
    target, assistant = plain.target, {"assistant_model": small} if small else {"prompt_lookup_num_tokens": 3}
    sampling = {"do_sample": False} if settings.greedy else {"do_sample": True, "temperature": 1.0, "top_k": 0}

    def theirs(request: Request) -> int:
        torch.manual_seed(request.seed)
        ids = torch.tensor([request.prompt], device=target.device)
        limit = {"attention_mask": torch.ones_like(ids), "max_new_tokens": request.max_new_tokens}
        return target.model.generate(ids, **limit, **assistant, **sampling).shape[1] - ids.shape[1]

    def ours(request: Request) -> int:
        return len(plain.generate([request])[0].token_ids)

    def timed(decode: Any, request: Request) -> Timing:
        return Timing(None, 1, *seconds(lambda: decode(request), target.device))

    theirs(Request(prompts[0], 3))  # warms up
    requests = [Request(prompt, settings.max_new_tokens, seed) for seed, prompt in enumerate(prompts, 1)]
    return speed_figures(*zip(*((timed(theirs, request), timed(ours, request)) for request in requests), strict=True))
