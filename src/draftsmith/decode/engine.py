"""The one inference loop: requests in, replies out, finished rows giving their place to waiting ones."""

import logging
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import torch

from draftsmith.decode.batch import PREFILL_TOKENS, Batch
from draftsmith.decode.strategy import Strategy
from draftsmith.drafters.base import Drafter
from draftsmith.errors import DraftsmithError
from draftsmith.target.buckets import row_bucket, span_bucket
from draftsmith.target.execution import Execution
from draftsmith.target.hardware import free_memory
from draftsmith.target.model import LanguageModel

logger = logging.getLogger(__name__)


class Request(NamedTuple):
    prompt: list[int]
    max_new_tokens: int
    seed: int = 0


class RoundCounts(NamedTuple):
    accepted: int  # drafts that made it into the reply
    judged: int  # those, and the first rejected position if there was one
    drafted: int
    node: int  # where in the proposal the accepted path ended
    forecasts: Sequence[float] = ()  # an acceptance head's chances for the first of those judged


@dataclass
class Reply:
    index: int
    request: Request
    token_ids: list[int] = field(default_factory=list)  # the stop token included
    rounds: list[RoundCounts] = field(default_factory=list)
    finish: Literal["stop", "length", "context"] | None = None
    row: int = 0  # its place in the batch, until the engine goes on

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.token_ids)


class Writer(Protocol):
    """An engine: ours, or a server's."""

    def stream(self, requests: Sequence[Request]) -> Iterator[Reply]: ...


def finished_replies(writer: Writer, requests: Sequence[Request]) -> list[Reply]:
    return sorted((reply for reply in writer.stream(requests) if reply.finish), key=lambda reply: reply.index)


class Engine:
    def __init__(
        self,
        target: LanguageModel,
        stop_ids: Collection[int],
        strategy: Strategy,
        drafter: Drafter | None = None,
        batch_size: int = 1,
    ) -> None:
        self.target, self.stop_ids, self.strategy = target, stop_ids, strategy
        self.drafter, self.batch_size = drafter, batch_size
        self._batch: Batch | None = None
        self.execution = Execution()  # what its rounds have run with
        self.was_short_of_memory = False
        self._asked_rows = 0  # more than the batch has, if memory was short

    def generate(self, requests: Sequence[Request]) -> list[Reply]:
        return finished_replies(self, requests)

    @torch.inference_mode()
    def stream(self, requests: Sequence[Request]) -> Iterator[Reply]:
        """Yields a reply each time it grows. The last time, it has a `finish`."""
        if not requests:
            return
        batch = self._reserve(requests)
        waiting = deque(Reply(index, request) for index, request in enumerate(requests))
        live: list[Reply] = []
        common = _common_opening([request.prompt for request in requests])
        while waiting or live:
            # Prefills go in groups, since a small one costs about as much as a round for everyone.
            if waiting and batch.rows - len(live) >= min(len(waiting), max(1, batch.rows // 8)):
                newcomers = [waiting.popleft() for _ in range(min(len(waiting), batch.rows - len(live)))]
                self._admit(batch, live, newcomers, common)
                yield from newcomers
            else:
                self._advance(batch, live)
                yield from live
            for row in reversed(range(len(live))):
                if live[row].finish:
                    batch.release(row, len(live) - 1, live[-1].length)
                    live[row] = live[-1]
                    live[row].row = row
                    live.pop()

    def release(self) -> None:
        """Drops its cache and its graphs, which hold the addresses of the weights."""
        self._batch = None

    @property
    def rows(self) -> int:
        """How many rows it has room for at present."""
        return self._batch.rows if self._batch else 0

    def _admit(self, batch: Batch, live: list[Reply], newcomers: list[Reply], common: int) -> None:
        queue = deque(sorted(newcomers, key=lambda reply: -reply.length))
        while queue:
            group = [queue.popleft()]
            # What all prompts begin with, such as a system prompt, is read once and then copied from a live row.
            shared = common if live else 0
            longest, padding = group[0].length, 0
            padded_length = batch.padded_length(longest - shared)
            while queue and shared == common and (len(group) + 1) * padded_length <= PREFILL_TOKENS:
                # A CPU pays for every padding token. A GPU has room for them.
                padding += longest - queue[0].length
                if padding > 32 and not batch.static:
                    break
                group.append(queue.popleft())
            prompts, seeds = [reply.request.prompt for reply in group], [reply.request.seed for reply in group]
            for reply, token in zip(group, batch.prefill(len(live), prompts, seeds, shared), strict=True):
                self._extend(reply, [token])
                reply.row = len(live)
                live.append(reply)

    def _advance(self, batch: Batch, live: list[Reply]) -> None:
        strategy = self.strategy.at(len(live))
        rows, span = len(live), max(reply.length for reply in live) + strategy.policy.slots
        if batch.static:
            rows, span = min(row_bucket(rows), batch.rows), min(span_bucket(span), batch.capacity)
        with self.execution.record():
            outcomes = batch.round(strategy, rows, span)
        for reply, (outcome, forecasts) in zip(live, outcomes, strict=False):
            accepted, judged, drafted, node, *tokens = outcome
            if (kept := self._extend(reply, tokens[: accepted + 1])) <= accepted:
                accepted = judged = kept  # the reply ended inside the run, and the rest counts for nothing
            reply.rounds.append(RoundCounts(accepted, judged, drafted, node, tuple(forecasts[:judged])))

    def _extend(self, reply: Reply, tokens: list[int]) -> int:
        """Appends tokens until the reply ends, and returns how many that was."""
        for count, token in enumerate(tokens, 1):
            reply.token_ids.append(token)
            if token in self.stop_ids:
                reply.finish = "stop"
            elif len(reply.token_ids) == reply.request.max_new_tokens:
                reply.finish = "length"
            elif reply.length == self.target.context:
                reply.finish = "context"
            if reply.finish:
                return count
        return len(tokens)

    def _reserve(self, requests: Sequence[Request]) -> Batch:
        """A batch that can hold these requests. It is kept for later calls, and its graphs with it."""
        context, slots = self.target.context, self.strategy.slots
        for request in requests:
            if not 0 < len(request.prompt) < context:
                raise DraftsmithError(
                    f"A prompt has {len(request.prompt)} tokens; {self.target.name} takes 1 to {context - 1}."
                )
        needed = min(context, max(len(request.prompt) + request.max_new_tokens for request in requests)) + slots
        rows = min(self.batch_size, len(requests))
        if not self._batch or self._batch.capacity < needed or self._asked_rows < rows:
            self._batch, self._asked_rows = None, rows
            capacity = span_bucket(needed) if self.target.hardware.static else needed
            rows = self._rows_that_fit(rows, capacity)
            self._batch = self._new_batch(rows, capacity)
        self._batch.clear()
        return self._batch

    def _new_batch(self, rows: int, capacity: int) -> Batch:
        return Batch(self.target, self.drafter, self.strategy, rows, capacity)

    def _rows_that_fit(self, rows: int, capacity: int) -> int:
        slots, group = self.strategy.slots, self.target.shapes[0].group
        caches = self.target.cache_bytes_per_token + (self.drafter.cache_bytes_per_token if self.drafter else 0)
        # Each node also takes a row of the mask, and a few float32 vectors over the vocabulary.
        row_bytes = capacity * caches + 4 * slots * (group * capacity + 6 * self.target.vocab_size)
        free = free_memory(self.target.device)
        fitting = int(0.8 * free) // row_bytes
        if not fitting:
            raise DraftsmithError(
                f"One row of {capacity} tokens with proposals of {slots - 1} needs {row_bytes / 2**30:.1f} GiB, "
                f"and {free / 2**30:.1f} GiB is free. Use a smaller policy, or fewer new tokens."
            )
        if fitting < rows:
            self.was_short_of_memory = True
            logger.warning("Memory holds %d rows of %d tokens, so the batch is that, not %d.", fitting, capacity, rows)
        return min(rows, fitting)


def _common_opening(prompts: list[list[int]]) -> int:
    """How many tokens are worth copying. One is held back: a drafter's state may depend on the token that follows."""
    first, last = min(prompts), max(prompts)
    length = next((place for place, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
    return length - 1 if length > 8 else 0
