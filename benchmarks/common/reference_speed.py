"""Times the reference drafters in turn with decoding without a drafter, and then transformers' assisted generation.

The cost model also projects each drafter's speed, from the acceptance that these same runs had.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from common.engines import PretrainedTarget
from draftsmith.config.recipe import DecodingSettings
from draftsmith.engine.engine import Engine
from draftsmith.engine.request import Request, RequestOutput
from draftsmith.eval.statistics import speed_figures
from draftsmith.eval.timing import PromptBatch, time_engines
from draftsmith.export.loading import load_drafter
from draftsmith.prompts import PromptSource, read_prompts
from draftsmith.report.schema import BatchTiming, SpeedFigures
from draftsmith.tuning.cost_model import Acceptance, CostModel
from draftsmith.utils.timer import Timer

# The first prompt of each of these categories is timed.
TIMED = ("writing", "roleplay", "reasoning", "extraction", "stem", "translation", "qa", "rag", "gsm8k", "humaneval")


def speeds(target: PretrainedTarget, drafters: dict[str, str], file: Path, settings: DecodingSettings) -> dict:
    first_of = {prompt.category: prompt for prompt in reversed(list(read_prompts(PromptSource(path=str(file)))))}
    prompts = [target.encode(first_of[category]) for category in TIMED]
    engines = {"baseline": target.engine(sampling=settings)}
    for name, place in drafters.items():
        engines[name] = target.engine(load_drafter(place, target.model), settings.policy, sampling=settings)

    def decode(engine: Engine, indices: Sequence[int], max_new_tokens: int) -> Iterator[RequestOutput]:
        return engine.stream([Request(prompts[index], max_new_tokens, seed=index + 1) for index in indices])

    batches = [PromptBatch(category, [index]) for index, category in enumerate(TIMED)]
    timed = time_engines(engines, batches, decode, settings.max_new_tokens)
    costs = CostModel(target.model, timed["baseline"].outputs, settings)
    figures = {}
    projected = {}
    for name in drafters:
        figures[name] = speed_figures(timed[name].timings, timed["baseline"].timings).to_dict()
        acceptance = Acceptance.of(timed[name].outputs)
        projection = costs.project(engines[name].config, engines[name].drafter, 1, acceptance, precise=True)
        projected[name] = costs.speedup(projection)
    assistant = engines["undistilled"].drafter.model if "undistilled" in engines else None
    figures["assisted"] = assisted_speed(engines["baseline"], assistant, prompts, settings).to_dict()
    return {
        "hardware": target.hardware.describe(),
        "figures": figures,
        "timings": {name: list(map(asdict, result.timings)) for name, result in timed.items()},
        "projected": projected,
    }


def assisted_speed(
    baseline: Engine, assistant: Any, prompts: list[list[int]], settings: DecodingSettings
) -> SpeedFigures:
    """Time transformers' defaults, or its prompt lookup. Its loop cannot pause, so whole responses take turns."""
    target = baseline.target
    options = {"assistant_model": assistant} if assistant else {"prompt_lookup_num_tokens": 3}
    options |= {"do_sample": False} if settings.greedy else {"do_sample": True, "temperature": 1.0, "top_k": 0}

    def theirs(request: Request) -> int:
        torch.manual_seed(request.seed)
        input_ids = torch.tensor([request.prompt], device=target.device)
        output = target.model.generate(
            input_ids, attention_mask=torch.ones_like(input_ids), max_new_tokens=request.max_new_tokens, **options
        )
        return output.shape[1] - len(request.prompt)

    def ours(request: Request) -> int:
        return len(baseline.generate([request])[0].token_ids)

    theirs(Request(prompts[0], 3))  # a warm-up
    timings: dict[Callable[[Request], int], list[BatchTiming]] = {theirs: [], ours: []}
    for seed, prompt in enumerate(prompts, 1):
        for decode in timings:
            with Timer(target.device) as timer:
                new_tokens = decode(Request(prompt, settings.max_new_tokens, seed))
            timings[decode].append(BatchTiming(None, 1, new_tokens, timer.seconds))
    return speed_figures(timings[theirs], timings[ours])
