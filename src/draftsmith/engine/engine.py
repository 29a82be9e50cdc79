"""The one inference loop: requests in, replies out, finished rows giving their place to waiting ones."""

import logging
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import torch

from draftsmith.drafters.base import Drafter
from draftsmith.engine.model_runner import PREFILL_TOKENS, ModelRunner
from draftsmith.engine.speculative_config import SpeculativeConfig
from draftsmith.errors import DraftsmithError
from draftsmith.models.buckets import batch_size_bucket, kv_len_bucket
from draftsmith.models.execution import Execution
from draftsmith.models.hardware import free_memory
from draftsmith.models.language_model import LanguageModel

logger = logging.getLogger(__name__)

_SHORTEST_SHARED_PREFIX = 9  # a shorter one is not worth a copy


class Request(NamedTuple):
    prompt: list[int]
    max_new_tokens: int
    seed: int = 0


class RoundStats(NamedTuple):
    accepted: int  # drafts that made it into the reply
    judged: int  # those, and the first rejected position if there was one
    drafted: int
    node: int  # where in the proposal the accepted path ended
    forecasts: Sequence[float] = ()  # an acceptance head's chances for the first of those judged


@dataclass
class RequestOutput:
    index: int
    request: Request
    token_ids: list[int] = field(default_factory=list)  # the stop token included
    rounds: list[RoundStats] = field(default_factory=list)
    finish: Literal["stop", "length", "context", "abort"] | None = None
    row: int = 0  # its place in the batch, until the engine goes on

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.token_ids)


class EngineClient(Protocol):
    """An engine: ours, or a server's."""

    def stream(self, requests: Sequence[Request]) -> Iterator[RequestOutput]: ...


def finished_outputs(writer: EngineClient, requests: Sequence[Request]) -> list[RequestOutput]:
    return sorted((reply for reply in writer.stream(requests) if reply.finish), key=lambda reply: reply.index)


class Engine:
    """Continuous batching. Each `step` either prefills waiting requests or decodes one round for the running ones."""

    def __init__(
        self,
        target: LanguageModel,
        stop_ids: Collection[int],
        strategy: SpeculativeConfig,
        drafter: Drafter | None = None,
        batch_size: int = 1,
    ) -> None:
        self.target, self.stop_ids, self.strategy = target, stop_ids, strategy
        self.drafter, self.batch_size = drafter, batch_size
        self._batch: ModelRunner | None = None
        self.execution = Execution()  # what its rounds have run with
        self.was_short_of_memory = False
        self._asked_rows = 0  # more than the batch has, if memory was short
        self._waiting: deque[RequestOutput] = deque()
        self._running: list[RequestOutput] = []  # in the order of their slots in the batch
        # These describe the requests that were added since the engine was last idle.
        self._needed_rows = batch_size
        self._request_count = 0
        self._needed_capacity = 0
        self._common_prefix: list[int] = []

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self._waiting) or any(not reply.finish for reply in self._running)

    def add_request(self, request: Request) -> RequestOutput:
        """Queues a request, and returns its reply, which `step` fills in."""
        context = self.target.context
        if not 0 < len(request.prompt) < context:
            raise DraftsmithError(
                f"A prompt has {len(request.prompt)} tokens; {self.target.name} takes 1 to {context - 1}."
            )
        if not self.has_unfinished_requests:
            self._request_count = self._needed_capacity = 0
            self._needed_rows = self.batch_size  # more requests may follow
            self._common_prefix = request.prompt
        self._needed_capacity = max(self._needed_capacity, self._capacity_for(request))
        self._common_prefix = _common_prefix(self._common_prefix, request.prompt)
        reply = RequestOutput(self._request_count, request)
        self._request_count += 1
        self._waiting.append(reply)
        return reply

    def abort(self, reply: RequestOutput) -> None:
        """Ends a reply where it is. The next step gives its slot to a waiting request."""
        if not (reply.finish or reply.token_ids):
            self._waiting = deque(other for other in self._waiting if other is not reply)
            self._needed_capacity = max((self._capacity_for(other.request) for other in self._waiting), default=0)
        reply.finish = reply.finish or "abort"

    @torch.inference_mode()
    def step(self) -> list[RequestOutput]:
        """Returns the replies that grew. One that has ended has a `finish`, and keeps its slot until the next step."""
        self._free_finished_slots()
        if not (self._running or self._waiting):
            return []
        if not self._running:
            self._reserve(self._needed_rows)
        batch = self._batch
        assert batch
        # If a request needs a longer KV cache, none is admitted until the running ones have ended.
        free_slots = batch.rows - len(self._running) if self._has_capacity else 0
        # Prefills go in groups, since a small one costs about as much as a round for everyone.
        if self._waiting and free_slots >= min(len(self._waiting), max(1, batch.rows // 8)):
            admitted = [self._waiting.popleft() for _ in range(min(len(self._waiting), free_slots))]
            self._admit(batch, admitted)
            return admitted
        self._advance(batch)
        return list(self._running)

    def generate(self, requests: Sequence[Request]) -> list[RequestOutput]:
        return finished_outputs(self, requests)

    def stream(self, requests: Sequence[Request]) -> Iterator[RequestOutput]:
        """Runs just these requests, and yields a reply each time it grows. The last time, it has a `finish`."""
        self._abort_all()
        for request in requests:
            self.add_request(request)
        self._needed_rows = min(self.batch_size, len(requests))
        while self.has_unfinished_requests:
            yield from self.step()

    def release(self) -> None:
        """Drops its cache and its graphs, which hold the addresses of the weights."""
        self._abort_all()
        self._batch = None

    @property
    def rows(self) -> int:
        """How many rows it has room for at present."""
        return self._batch.rows if self._batch else 0

    @property
    def _has_capacity(self) -> bool:
        return self._batch is not None and self._batch.capacity >= self._needed_capacity

    def _capacity_for(self, request: Request) -> int:
        return min(self.target.context, len(request.prompt) + request.max_new_tokens) + self.strategy.slots

    @torch.inference_mode()
    def _abort_all(self) -> None:
        for reply in (*self._waiting, *self._running):
            reply.finish = reply.finish or "abort"
        self._waiting.clear()
        self._running.clear()
        if self._batch:
            self._batch.clear()

    def _free_finished_slots(self) -> None:
        """The last running sequence fills each gap, so that they always hold the first slots."""
        running = self._running
        for slot in reversed(range(len(running))):
            if running[slot].finish:
                assert self._batch
                self._batch.release(slot, len(running) - 1, running[-1].length)
                running[slot] = running[-1]
                running[slot].row = slot
                running.pop()

    def _admit(self, batch: ModelRunner, admitted: list[RequestOutput]) -> None:
        running = self._running
        # One token is held back, because a drafter's state may depend on the token that follows.
        common = len(self._common_prefix) - 1 if len(self._common_prefix) >= _SHORTEST_SHARED_PREFIX else 0
        queue = deque(sorted(admitted, key=lambda reply: -reply.length))
        while queue:
            group = [queue.popleft()]
            # What all prompts begin with, such as a system prompt, is read once and then copied from a live row.
            shared = common if running else 0
            longest, padding = group[0].length, 0
            padded_length = batch.padded_length(longest - shared)
            while queue and shared == common and (len(group) + 1) * padded_length <= PREFILL_TOKENS:
                # A CPU pays for every padding token. A GPU has room for them.
                padding += longest - queue[0].length
                if padding > 32 and not batch.static:
                    break
                group.append(queue.popleft())
            prompts, seeds = [reply.request.prompt for reply in group], [reply.request.seed for reply in group]
            for reply, token in zip(group, batch.prefill(len(running), prompts, seeds, shared), strict=True):
                self._extend(reply, [token])
                reply.row = len(running)
                running.append(reply)

    def _advance(self, batch: ModelRunner) -> None:
        rows = len(self._running)
        strategy = self.strategy.at(rows)
        span = max(reply.length for reply in self._running) + strategy.policy.slots
        if batch.static:
            rows, span = min(batch_size_bucket(rows), batch.rows), min(kv_len_bucket(span), batch.capacity)
        with self.execution.record():
            outcomes = batch.round(strategy, rows, span)
        for reply, (outcome, forecasts) in zip(self._running, outcomes, strict=False):
            accepted, judged, drafted, node, *tokens = outcome
            if (kept := self._extend(reply, tokens[: accepted + 1])) <= accepted:
                accepted = judged = kept  # the reply ended inside the run, and the rest counts for nothing
            reply.rounds.append(RoundStats(accepted, judged, drafted, node, tuple(forecasts[:judged])))

    def _extend(self, reply: RequestOutput, tokens: list[int]) -> int:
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

    def _reserve(self, rows: int) -> None:
        """Makes a batch for the waiting requests. One that is large enough is kept, and its graphs with it."""
        if not self._has_capacity or self._asked_rows < rows:
            self._batch = None  # its memory may be needed for the next
            self._asked_rows = rows
            capacity = kv_len_bucket(self._needed_capacity) if self.target.hardware.static else self._needed_capacity
            self._batch = self._new_batch(self._rows_that_fit(rows, capacity), capacity)

    def _new_batch(self, rows: int, capacity: int) -> ModelRunner:
        return ModelRunner(self.target, self.drafter, self.strategy, rows, capacity)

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


def _common_prefix(first: list[int], second: list[int]) -> list[int]:
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return first[: next(differences, len(second))]
