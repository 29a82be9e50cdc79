"""Continuous batching: which requests wait, which run in which slot, and when each one ends. It holds no tensors."""

from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from draftsmith.engine.request import Request, RequestOutput

MAX_PREFILL_TOKENS = 1024  # in one forward pass, over all of its sequences
_MIN_FREE_FRACTION = 1 / 8  # admission waits for this many slots, as a small prefill costs as much as a round
_MIN_SHARED_PREFIX = 9  # a shorter one is not worth a copy
_MAX_CPU_PADDING = 32  # a CPU pays for every padding token of a prefill, and a GPU has room for them


class Prefill(NamedTuple):
    """Requests that are prefilled together, into consecutive slots."""

    first_slot: int
    outputs: list[RequestOutput]
    prefix_len: int  # this many of their first tokens are computed once for all requests, and then copied


class Scheduler:
    """Running requests always hold the first slots, so every forward pass works on a view of the KV cache."""

    def __init__(self, stop_ids: Collection[int], max_model_len: int) -> None:
        self._stop_ids = stop_ids
        self._max_model_len = max_model_len
        self.waiting: deque[RequestOutput] = deque()
        self.running: list[RequestOutput] = []  # in the order of their slots
        self.max_seq_len = 0  # a KV cache of this length holds any waiting request
        # These describe the requests that were added since the scheduler was last idle.
        self._num_requests = 0
        self._num_text_requests = 0
        self._common_prefix: list[int] = []  # of those without images, whose tokens say all that is in them

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self.waiting) or any(not output.finish_reason for output in self.running)

    def add(self, request: Request) -> RequestOutput:
        if not self.has_unfinished_requests:
            self.max_seq_len = 0
            self._num_requests = 0
            self._num_text_requests = 0
        self.max_seq_len = max(self.max_seq_len, self._max_seq_len_of(request))
        if not request.images:
            earlier = self._common_prefix if self._num_text_requests else request.prompt
            self._common_prefix = _common_prefix(earlier, request.prompt)
            self._num_text_requests += 1
        output = RequestOutput(self._num_requests, request)
        self._num_requests += 1
        self.waiting.append(output)
        return output

    def abort(self, output: RequestOutput) -> None:
        if output.finish_reason:
            return
        output.finish_reason = "abort"
        is_waiting = not output.token_ids  # the prefill gives a request its first token
        if is_waiting:
            self.waiting = deque(other for other in self.waiting if other is not output)
            self.max_seq_len = max((self._max_seq_len_of(other.request) for other in self.waiting), default=0)

    def abort_all(self) -> None:
        for output in (*self.waiting, *self.running):
            output.finish_reason = output.finish_reason or "abort"
        self.waiting.clear()
        self.running.clear()

    def free_finished(self, free_slot: Callable[[int, int, int], None]) -> None:
        """Move the last running request into each finished one's slot. `free_slot` does the same to the tensors."""
        for slot in reversed(range(len(self.running))):
            if self.running[slot].finish_reason:
                free_slot(slot, len(self.running) - 1, self.running[-1].seq_len)
                self.running[slot] = self.running[-1]
                self.running.pop()

    def admit(self, num_slots: int, padded_length: Callable[[int], int], static_shapes: bool) -> list[Prefill]:
        """Move waiting requests into the free slots, and return their prefills.

        A prefix that all prompts share, such as a system prompt, is computed once and then copied.
        """
        num_free = num_slots - len(self.running)
        if num_free < min(len(self.waiting), max(1, int(_MIN_FREE_FRACTION * num_slots))):
            return []
        admitted = [self.waiting.popleft() for _ in range(min(len(self.waiting), num_free))]

        is_shared = num_slots > 1 and self._num_text_requests > 1 and len(self._common_prefix) >= _MIN_SHARED_PREFIX
        # One token is held back, because a drafter's state may depend on the token that follows.
        prefix_len = len(self._common_prefix) - 1 if is_shared else 0
        prefills = []
        for output in admitted:
            if output.request.images:
                prefills.append(Prefill(len(self.running), [output], prefix_len=0))
                self.running.append(output)
        text_only = [output for output in admitted if not output.request.images]
        queue = deque(sorted(text_only, key=lambda output: -output.seq_len))
        while queue:  # requests of similar length are prefilled together
            group = [queue.popleft()]
            longest = group[0].seq_len
            max_group_size = MAX_PREFILL_TOKENS // padded_length(longest - prefix_len)
            padding = 0
            while queue and len(group) < max_group_size:
                padding += longest - queue[0].seq_len
                if padding > _MAX_CPU_PADDING and not static_shapes:
                    break
                group.append(queue.popleft())
            prefills.append(Prefill(len(self.running), group, prefix_len))
            self.running += group
        return prefills

    def append_tokens(self, output: RequestOutput, token_ids: list[int]) -> int:
        """Append tokens until the response ends, and return how many that was."""
        for count, token in enumerate(token_ids, 1):
            output.token_ids.append(token)
            if token in self._stop_ids:
                output.finish_reason = "stop"
            elif len(output.token_ids) == output.request.max_new_tokens:
                output.finish_reason = "length"
            elif output.seq_len == self._max_model_len:
                output.finish_reason = "context"
            if output.finish_reason:
                return count
        return len(token_ids)

    def _max_seq_len_of(self, request: Request) -> int:
        return min(self._max_model_len, len(request.prompt) + request.max_new_tokens)


def _common_prefix(first: list[int], second: list[int]) -> list[int]:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return first[: next(differences, len(second))]
