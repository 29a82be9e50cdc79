"""Times the reference drafters in turn with plain decoding and with transformers' assisted generation.

Each is also projected by the cost model, from the acceptance that these same runs had.
"""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from draftsmith.config import Decoding, Runtime, Template
from draftsmith.decode.engine import Engine, Request
from draftsmith.decode.strategy import plain_strategy
from draftsmith.eval.costs import Acceptance, Costs
from draftsmith.eval.statistics import Timing, speed_figures
from draftsmith.eval.timing import seconds
from draftsmith.eval.tuning import strategy_for
from draftsmith.formats.drafter import load_drafter
from draftsmith.prompts import Source, read_prompts
from draftsmith.target.chat import Chat
from draftsmith.target.checkpoint import Checkpoint
from draftsmith.target.hardware import choose_hardware
from draftsmith.target.model import LanguageModel

TIMED = ("writing", "qa", "stem", "gsm8k", "humaneval")  # the first prompt of each


def speeds(name: str, drafters: dict[str, str], file: Path, options: dict[str, Any], threads: int | None) -> dict:
    checkpoint, settings = Checkpoint(name, choose_hardware(Runtime(threads=threads))), Decoding(**options)
    target, chat, every = (
        LanguageModel.load(checkpoint),
        Chat(checkpoint, Template()),
        read_prompts(Source(path=str(file))),
    )
    firsts = {prompt.category: prompt for prompt in reversed(list(every))}
    requests = [Request(chat.encode(firsts[c], firsts[c].messages), settings.max_new_tokens) for c in TIMED]
    engines = {"plain": Engine(target, chat.stop_ids, plain_strategy(settings))}
    for label, place in drafters.items():
        drafter = load_drafter(place, target)
        engines[label] = Engine(target, chat.stop_ids, strategy_for(drafter, settings, target, chat), drafter)
    # With transformers' own defaults. A target that has no smaller sibling is assisted by its prompt lookup.
    small = engines.get("undistilled")
    assistant = {"assistant_model": small.drafter.model} if small else {"prompt_lookup_num_tokens": 3}
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0} if settings.temperature else {"do_sample": False}
    replies: dict[str, list] = {label: [] for label in engines}

    def decode(label: str, request: Request) -> int:
        if label in engines:
            replies[label] += engines[label].generate([request])
            return len(replies[label][-1].token_ids)
        torch.manual_seed(0)
        ids = torch.tensor([request.prompt], device=target.device)
        limit = {"attention_mask": torch.ones_like(ids), "max_new_tokens": request.max_new_tokens}
        return target.model.generate(ids, **limit, **assistant, **sampling).shape[1] - ids.shape[1]

    timings: dict[str, list[Timing]] = {label: [] for label in [*engines, "assisted"]}
    for number, request in enumerate([Request(requests[1].prompt, 3), *requests]):
        for label in timings:
            tokens, elapsed = seconds(partial(decode, label, request._replace(seed=number)), target.device)
            timings[label] += [Timing(None, 1, tokens, elapsed)] * bool(number)  # the first warms up
    costs = Costs(target, replies["plain"][1:], settings)
    projections = {
        label: costs.project(engines[label].strategy, engines[label].drafter, 1, Acceptance.of(replies[label][1:]))
        for label in drafters
    }
    return {
        "hardware": target.hardware.describe(),
        "plain_tokens_per_second": speed_figures(timings["plain"], timings["plain"])["tokens_per_second"],
        "timings": {label: list(map(asdict, found)) for label, found in timings.items()},
        "lengths": {label: projection.length for label, projection in projections.items()},
        "projected": {label: costs.speedup(projection) for label, projection in projections.items()},
    }
