"""Times several engines on the same prompts.

A shared machine's speed can change by a fifth within one response. The engines therefore take short turns, so that
the drift hits all of them alike.
"""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from draftsmith.engine.engine import Engine
from draftsmith.engine.request import RequestOutput
from draftsmith.errors import DraftsmithError
from draftsmith.report.schema import BatchTiming, EngineExecution
from draftsmith.runtime.graph_runner import recording_at_once
from draftsmith.utils.progress import progress
from draftsmith.utils.sequences import interleaved_indices
from draftsmith.utils.timer import Timer

# Takes the indices of some prompts and `max_new_tokens`, and yields each output whenever it has grown.
Decode = Callable[[Engine, Sequence[int], int], Iterable[RequestOutput]]

_WARM_UP_TOKENS = 8
_TURN_SECONDS = 0.1


class BatchTooLargeError(DraftsmithError):
    """A batch of this size does not fit in memory."""


class PromptBatch(NamedTuple):
    category: str | None  # None if it mixes categories
    indices: list[int]


@dataclass
class EngineTiming:
    warm_up_seconds: float | None  # this includes compilation and captures, and is no part of the timings
    timings: list[BatchTiming] = field(default_factory=list)
    outputs: list[RequestOutput] = field(default_factory=list)
    execution: EngineExecution | None = None


def timed_batches(categories: Sequence[str], num_prompts: int, batch_size: int) -> list[PromptBatch]:
    """Draw at least `num_prompts` evenly from the categories, in full batches as far as the prompts last."""
    num_batches = min(math.ceil(num_prompts / batch_size), max(1, len(categories) // batch_size))
    chosen = sorted(interleaved_indices(categories)[: num_batches * batch_size], key=categories.__getitem__)
    batches = []
    for start in range(0, len(chosen), batch_size):
        indices = chosen[start : start + batch_size]
        is_mixed = categories[indices[0]] != categories[indices[-1]]
        batches.append(PromptBatch(None if is_mixed else categories[indices[0]], indices))
    return batches


def time_engines(
    engines: Mapping[str, Engine], batches: Sequence[PromptBatch], decode: Decode, max_new_tokens: int
) -> dict[str, EngineTiming]:
    results = {
        name: EngineTiming(_warm_up(engine, batches, decode, max_new_tokens)) for name, engine in engines.items()
    }
    order = list(engines)
    with progress("Timing", len(batches)) as advance:
        for category, indices in batches:
            jobs = {name: _TimedJob(engines[name], decode(engines[name], indices, max_new_tokens)) for name in order}
            _run_in_turns(list(jobs.values()))
            for name, job in jobs.items():
                results[name].timings.append(BatchTiming(category, len(indices), job.new_tokens, job.timer.seconds))
                results[name].outputs.extend(job.outputs.values())
                results[name].execution = EngineExecution(**job.engine.execution.describe())
            order.append(order.pop(0))
            advance(1)
    return results


class _TimedJob:
    """A job is one engine's work on one batch. Its timer runs only during its turns."""

    def __init__(self, engine: Engine, stream: Iterable[RequestOutput]) -> None:
        self.engine = engine
        self.timer = Timer(engine.target.device)
        self.outputs: dict[int, RequestOutput] = {}
        self.is_finished = False
        self._stream = iter(stream)

    @property
    def new_tokens(self) -> int:
        return sum(len(output.token_ids) for output in self.outputs.values())

    def take_turn(self) -> None:
        with self.timer:
            end = time.perf_counter() + _TURN_SECONDS
            for output in self._stream:
                self.outputs[id(output)] = output
                if time.perf_counter() > end:
                    return
        self.is_finished = True


def _run_in_turns(jobs: Sequence[_TimedJob]) -> None:
    # Whichever job is behind goes next, so that all of them span the same stretch of time.
    while running := [job for job in jobs if not job.is_finished]:
        min(running, key=lambda job: job.new_tokens).take_turn()
    for job in jobs:
        if job.engine.was_short_of_memory:
            raise BatchTooLargeError(
                f"A timed batch of {job.engine.batch_size} does not fit in memory. Lower the batch size."
            )


def _warm_up(engine: Engine, batches: Sequence[PromptBatch], decode: Decode, max_new_tokens: int) -> float:
    hardware = engine.target.hardware
    if hardware.use_cuda_graphs or hardware.use_compile:
        # A shape is captured the second time that it occurs with the KV cache at its final size.
        batches = [*batches, *batches]
    elif not hardware.use_cpu_graphs:
        batches = batches[:1]
        max_new_tokens = min(max_new_tokens, _WARM_UP_TOKENS)
    seconds = 0.0
    for batch in batches:
        job = _TimedJob(engine, decode(engine, batch.indices, max_new_tokens))
        with recording_at_once():
            _run_in_turns([job])
        seconds += job.timer.seconds
    if engine.drafter:
        engine.drafter.reset()
    return seconds
