"""Wall-clock speed of several engines on the same prompts, taken in turn so that drift hits all alike."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import torch

from draftsmith.decode.engine import Engine
from draftsmith.errors import DraftsmithError
from draftsmith.eval.statistics import Timing
from draftsmith.progress import progress
from draftsmith.target.hardware import synchronize

# Decodes these rows of the evaluation, to at most this many tokens a reply, and returns the new tokens' count.
Decode = Callable[[Engine, Sequence[int], int], int]

Result = TypeVar("Result")

_WARM_UP_TOKENS = 8


def seconds(work: Callable[[], Result], device: torch.device) -> tuple[Result, float]:
    synchronize(device)
    began = time.perf_counter()
    result = work()
    synchronize(device)
    return result, time.perf_counter() - began


def timed_batches(categories: Sequence[str], rows: int, batch_size: int) -> list[tuple[str | None, list[int]]]:
    """At least `rows` rows, drawn evenly from the categories, in full batches as far as the prompts last.

    A batch comes with its category, if it has only one.
    """
    members = defaultdict(list)
    for row, category in enumerate(categories):
        members[category].append(row)
    dealt = [row for hand in itertools.zip_longest(*members.values()) for row in hand if row is not None]
    count = min(math.ceil(rows / batch_size), max(1, len(dealt) // batch_size)) * batch_size
    chosen = sorted(dealt[:count], key=categories.__getitem__)
    batches = [chosen[first : first + batch_size] for first in range(0, len(chosen), batch_size)]
    return [(categories[b[0]] if categories[b[0]] == categories[b[-1]] else None, b) for b in batches]


def time_engines(
    engines: Mapping[str, Engine], batches: Sequence[tuple[str | None, list[int]]], decode: Decode, max_new_tokens: int
) -> tuple[dict[str, list[Timing]], dict[str, float]]:
    """Each engine's timings, and apart from them its seconds of warm-up and compilation."""

    def timed(engine: Engine, rows: Sequence[int], limit: int) -> tuple[int, float]:
        new_tokens, elapsed = seconds(partial(decode, engine, rows, limit), engine.target.device)
        if engine.was_short_of_memory:
            raise DraftsmithError(f"A timed batch of {len(rows)} does not fit in memory. Lower the batch size.")
        return new_tokens, elapsed

    warm_up = {}
    for name, engine in engines.items():
        if engine.target.hardware.graphs or engine.target.hardware.compile:
            # Every shape must be met twice, in the cache's final size, before it is a graph.
            rehearsal = [(rows, max_new_tokens) for _, rows in [*batches, *batches]]
        else:
            rehearsal = [(rows, min(max_new_tokens, _WARM_UP_TOKENS)) for _, rows in batches[:1]]
        warm_up[name] = sum(timed(engine, rows, limit)[1] for rows, limit in rehearsal)
        if engine.drafter:
            engine.drafter.forget()

    timings: dict[str, list[Timing]] = {name: [] for name in engines}
    names = list(engines)
    with progress("Timing", len(batches) * len(names)) as advance:
        for category, rows in batches:
            for name in names:
                timings[name].append(Timing(category, len(rows), *timed(engines[name], rows, max_new_tokens)))
                advance(1)
            names.append(names.pop(0))
    return timings, warm_up
