"""Wall-clock speed of several engines on the same prompts, taken in turn so that drift hits all alike."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from draftsmith.decode.engine import Engine
from draftsmith.eval.statistics import Timing
from draftsmith.progress import progress
from draftsmith.target.hardware import synchronize

# Decodes these rows of the evaluation, to at most this many tokens a reply, and returns the new tokens' count.
Decode = Callable[[Engine, Sequence[int], int], int]

_WARM_UP_TOKENS = 8


def timed_batches(categories: Sequence[str], rows: int, batch_size: int) -> list[tuple[str, list[int]]]:
    """About `rows` rows, dealt over the categories a batch at a time. A batch is of one category."""
    members = defaultdict(list)
    for row, category in enumerate(categories):
        members[category].append(row)
    hands = [
        [(category, found[first : first + batch_size]) for first in range(0, len(found), batch_size)]
        for category, found in sorted(members.items())
    ]
    batches: list[tuple[str, list[int]]] = []
    for batch in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*hands))):
        if sum(len(chosen) for _, chosen in batches) >= rows:
            break
        batches.append(batch)
    return batches


def time_engines(
    engines: Mapping[str, Engine],
    batches: Sequence[tuple[str, list[int]]],
    decode: Decode,
    max_new_tokens: int,
) -> tuple[dict[str, list[Timing]], dict[str, float]]:
    """Each engine's timings, and apart from them its seconds of warm-up and compilation."""

    def timed(engine: Engine, rows: Sequence[int], limit: int) -> tuple[int, float]:
        synchronize(engine.target.device)
        began = time.perf_counter()
        new_tokens = decode(engine, rows, limit)
        synchronize(engine.target.device)
        return new_tokens, time.perf_counter() - began

    warm_up = {}
    for name, engine in engines.items():
        if engine.target.hardware.graphs or engine.target.hardware.compile:
            # Every shape must be met twice, in the cache's final size, before it is a graph.
            rehearsal = [(rows, max_new_tokens) for _, rows in [*batches, *batches]]
        else:
            rehearsal = [(rows, min(max_new_tokens, _WARM_UP_TOKENS)) for _, rows in batches[:1]]
        warm_up[name] = sum(timed(engine, rows, limit)[1] for rows, limit in rehearsal)
        engine.forget()

    timings: dict[str, list[Timing]] = {name: [] for name in engines}
    names = list(engines)
    with progress("Timing", len(batches) * len(names)) as advance:
        for category, rows in batches:
            for name in names:
                timings[name].append(Timing(category, len(rows), *timed(engines[name], rows, max_new_tokens)))
                advance(1)
            names.append(names.pop(0))
    return timings, warm_up
