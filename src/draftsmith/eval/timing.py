"""Wall-clock speed of several engines on the same prompts, taken in turn so that drift hits all alike.

A shared machine's speed can change by a fifth within one reply, so a turn is a moment and not a whole reply.
"""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from draftsmith.engine.engine import Engine, RequestOutput
from draftsmith.errors import DraftsmithError
from draftsmith.eval.statistics import Timing
from draftsmith.models.hardware import synchronize
from draftsmith.utils.progress import progress

# Decodes these rows of the evaluation, to at most this many tokens a reply, and yields each reply as it grows.
Decode = Callable[[Engine, Sequence[int], int], Iterable[RequestOutput]]

Result = TypeVar("Result")

_WARM_UP_TOKENS = 8
_TURN_SECONDS = 0.1


class BatchTooLargeError(DraftsmithError):
    """A batch of this size does not fit in memory."""


class Timed(NamedTuple):
    """By each engine's name."""

    timings: dict[str, list[Timing]]
    warm_up: dict[str, float]  # seconds, compilation included, which the timings leave out
    replies: dict[str, list[RequestOutput]]
    executions: Mapping[str, dict[str, Any]] = {}  # what it ran with, if it ran at all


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
) -> Timed:
    def timed(names: Sequence[str], rows: Sequence[int], limit: int) -> dict[str, _Lap]:
        laps = {name: _Lap(iter(decode(engines[name], rows, limit)), engines[name].target.device) for name in names}
        # Whichever is behind goes next, so that all span the same stretch of time.
        while running := [lap for lap in laps.values() if not lap.is_over]:
            min(running, key=lambda lap: lap.new_tokens).take_turn()
        if any(engines[name].was_short_of_memory for name in names):
            raise BatchTooLargeError(f"A timed batch of {len(rows)} does not fit in memory. Lower the batch size.")
        return laps

    found = Timed({name: [] for name in engines}, {}, {name: [] for name in engines})
    for name, engine in engines.items():
        if engine.target.hardware.graphs or engine.target.hardware.compile:
            # Every shape must be met twice, in the cache's final size, before it is a graph.
            rehearsal = [(rows, max_new_tokens) for _, rows in [*batches, *batches]]
        else:
            rehearsal = [(rows, min(max_new_tokens, _WARM_UP_TOKENS)) for _, rows in batches[:1]]
        found.warm_up[name] = sum(timed([name], rows, limit)[name].seconds for rows, limit in rehearsal)
        if engine.drafter:
            engine.drafter.forget()

    names = list(engines)
    with progress("Timing", len(batches)) as advance:
        for category, rows in batches:
            for name, lap in timed(names, rows, max_new_tokens).items():
                found.timings[name].append(Timing(category, len(rows), lap.new_tokens, lap.seconds))
                found.replies[name] += lap.replies.values()
            names.append(names.pop(0))
            advance(1)
    return found._replace(executions={name: engine.execution.describe() for name, engine in engines.items() if batches})


class _Lap:
    """One engine's work on one batch. Its clock runs only during its turns."""

    def __init__(self, stream: Iterator[RequestOutput], device: torch.device) -> None:
        self._stream, self._device = stream, device
        self.replies: dict[int, RequestOutput] = {}
        self.seconds, self.is_over = 0.0, False

    @property
    def new_tokens(self) -> int:
        return sum(len(reply.token_ids) for reply in self.replies.values())

    def take_turn(self) -> None:
        self.is_over, elapsed = seconds(self._decode_for_a_while, self._device)
        self.seconds += elapsed

    def _decode_for_a_while(self) -> bool:
        """Whether the stream has ended."""
        end = time.perf_counter() + _TURN_SECONDS
        for reply in self._stream:
            self.replies[id(reply)] = reply
            if time.perf_counter() > end:
                return False
        return True
