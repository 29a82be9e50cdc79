"""The one inference engine. It writes corpora, measures drafters and serves `generate`, with a drafter or without."""

import itertools
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch

from draftsmith.drafters.base import Drafter
from draftsmith.engine.hidden_state_buffer import HiddenStateBuffer
from draftsmith.engine.model_runner import ModelRunner
from draftsmith.engine.request import FollowUp, Request, RequestOutput, finished_outputs, no_follow_up
from draftsmith.engine.scheduler import Scheduler
from draftsmith.engine.speculative_config import SpeculativeConfig
from draftsmith.errors import DraftsmithError
from draftsmith.models.buckets import kv_len_bucket
from draftsmith.models.free_memory import free_memory
from draftsmith.models.language_model import LanguageModel
from draftsmith.runtime.execution import Execution

logger = logging.getLogger(__name__)

_MEMORY_UTILIZATION = 0.8  # the share of the free memory that the running sequences may take
_DISTRIBUTIONS_PER_NODE = 6  # sampling and verification hold about this many at once
# A follow-up that keeps its KV cache is prefilled by itself. With fewer tokens to keep, a batch of them is faster.
_MIN_KEPT_TOKENS = {"cpu": 32, "cuda": 256}


class Engine:
    """Each `step` either prefills waiting requests, or runs one round for the running ones.

    With `hidden_state_layers`, and no drafter, each finished output carries the target's hidden states.
    """

    def __init__(
        self,
        target: LanguageModel,
        stop_ids: Collection[int],
        config: SpeculativeConfig,
        drafter: Drafter | None = None,
        batch_size: int = 1,
        *,
        hidden_state_layers: Sequence[int] | None = None,
    ) -> None:
        assert drafter is None or hidden_state_layers is None
        if config.max_nodes == 1:  # Nothing is drafted at any batch size, so no drafter need follow the sequences.
            drafter = None
        self.target = target
        self.config = config
        self.drafter = drafter
        self.batch_size = batch_size
        self.execution = Execution()
        self.was_short_of_memory = False
        self.remembers_responses = False  # in the drafter's datastore. No measurement does, so that each is repeatable
        self._backend = target.backend  # a target that cannot be decoded is refused here
        self._backends = [self._backend, drafter.backend] if drafter and drafter.backend else [self._backend]
        if drafter and drafter.runs_target_layers and self._backend.slow_reason:
            raise DraftsmithError(
                f"{self._backend.slow_reason} So {drafter.family} cannot run only some of its layers."
            )
        self._hidden_state_layers = hidden_state_layers
        self._scheduler = Scheduler(stop_ids, target.max_model_len)
        self._runner: ModelRunner | None = None
        self._knows_all_requests = False  # Under `stream` it does, and needs no more slots than there are requests.
        self._allocated_for = 0  # the number of slots that the runner was to have, which memory may not have allowed
        self._has_passed_over = False  # The runner leaves out some long requests, which get the next one.

    @property
    def has_unfinished_requests(self) -> bool:
        return self._scheduler.has_unfinished_requests

    @property
    def num_slots(self) -> int:
        """Return how many sequences the KV cache holds at present."""
        return self._runner.num_slots if self._runner else 0

    def add_request(self, request: Request) -> RequestOutput:
        """Queue a request, and return its output, which `step` fills in."""
        longest = self.target.max_model_len - 1
        if not 1 <= len(request.prompt) <= longest:
            raise DraftsmithError(
                f"A prompt has {len(request.prompt)} tokens; {self.target.name} takes 1 to {longest}."
            )
        if not self.has_unfinished_requests:
            self._knows_all_requests = False
        return self._scheduler.add(request)

    def abort(self, output: RequestOutput) -> None:
        """End a response where it is. The next step gives its slot to a waiting request."""
        self._scheduler.abort(output)

    @torch.inference_mode()
    def remember(self, output: RequestOutput) -> None:
        """Add a finished response to the drafter's datastore."""
        if self.remembers_responses and self.drafter and self.drafter.datastore:
            self.drafter.datastore.add_response(output.request.prompt, output.token_ids)

    @torch.inference_mode()
    def step(self) -> list[RequestOutput]:
        """Return the outputs that grew. One that has ended has a `finish_reason`."""
        scheduler = self._scheduler
        if self._runner:
            scheduler.free_finished(self._runner.free_slot)
        if not scheduler.has_unfinished_requests:
            return []
        if not scheduler.running:
            self._allocate()
        runner = self._runner
        assert runner
        prefills = scheduler.resume()
        prefills += scheduler.admit(runner.num_slots, self._slot_len, runner.padded_length, runner.static_shapes)
        for prefill in prefills:
            for output, token in zip(prefill.outputs, runner.prefill(prefill), strict=True):
                scheduler.append_tokens(output, [token])
        if not prefills:
            self._run_round(runner)
        if runner.hidden_state_buffer:
            for slot, output in enumerate(scheduler.running):
                if output.finish_reason:
                    output.hidden_states = runner.hidden_state_buffer.read(slot, output.seq_len)
        return [output for prefill in prefills for output in prefill.outputs] or list(scheduler.running)

    def generate(self, requests: Sequence[Request]) -> list[RequestOutput]:
        return finished_outputs(self, requests)

    def stream(self, requests: Sequence[Request], follow_up: FollowUp = no_follow_up) -> Iterator[RequestOutput]:
        """Run just these requests, and yield an output each time it grows. The last time, it has a `finish_reason`."""
        return self.stream_groups([requests], follow_up)

    def stream_groups(self, groups: Iterable[Sequence[Request]], follow_up: FollowUp) -> Iterator[RequestOutput]:
        """As `stream`, but a group is taken only when the earlier ones no longer fill the batch."""
        self._abort_all()
        groups = iter(groups)
        indices = itertools.count()
        min_kept_tokens = _MIN_KEPT_TOKENS.get(self.target.device.type, 0)
        while True:
            while self._has_room and (group := next(groups, None)) is not None:
                for request in group:
                    self.add_request(request).index = next(indices)
                self._knows_all_requests = True
            if not self.has_unfinished_requests:
                return
            for output in self.step():
                yield output
                if output.finish_reason and (next_turn := follow_up(output)):
                    self._scheduler.add_follow_up(output, next_turn, self._slot_len, min_kept_tokens)

    def release(self) -> None:
        """Drop the KV cache, and the graphs, which hold the addresses of the weights."""
        self._abort_all()
        self._runner = None

    def new_runner(self, num_slots: int, max_seq_len: int) -> ModelRunner:
        layers = self._hidden_state_layers
        return ModelRunner(
            self.target, self.drafter, self.config, num_slots, max_seq_len, layers, self._needs_snapshots
        )

    @property
    def _slot_len(self) -> int:
        """Return the length of the longest sequence that the runner holds, with room for a tree."""
        return self._runner.max_seq_len - self.config.max_nodes if self._runner else 0

    @property
    def _has_room(self) -> bool:
        """Return whether more requests would fill idle slots, and hold up none that waits for longer slots."""
        scheduler = self._scheduler
        num_running = sum(not output.finish_reason for output in scheduler.running)
        if num_running + len(scheduler.waiting) >= self.batch_size:
            return False
        if not num_running:
            return not (scheduler.waiting and self._has_passed_over)
        return self._allocated_for == self.batch_size and scheduler.longest_waiting() <= self._slot_len

    @property
    def _needs_snapshots(self) -> bool:
        has_chats = any(output.request.final_len for output in self._scheduler.waiting)
        return has_chats and not all(backend.can_rewind for backend in self._backends)

    @torch.inference_mode()
    def _abort_all(self) -> None:
        self._scheduler.abort_all()
        if self._runner:
            self._runner.clear()

    def _run_round(self, runner: ModelRunner) -> None:
        running = self._scheduler.running
        longest = max(output.seq_len for output in running)
        with self.execution.record():
            results = runner.run_round(self.config.for_batch_size(len(running)), len(running), longest)
        for output, (token_ids, stats) in zip(running, results, strict=True):
            num_kept = self._scheduler.append_tokens(output, token_ids)
            if num_kept < len(token_ids):  # the response ended among the accepted drafts, so the rest do not count
                probs = stats.acceptance_probs[:num_kept]
                stats = stats._replace(num_accepted=num_kept, num_verified=num_kept, acceptance_probs=probs)
            output.rounds.append(stats)
            if output.finish_reason:
                self.remember(output)

    def _allocate(self) -> None:
        """Make a runner for the waiting requests. One that is large enough is kept, and its graphs with it."""
        num_requests, slot_len = self._scheduler.next_cache_size(self.batch_size)
        self._has_passed_over = num_requests < len(self._scheduler.waiting)
        is_for_all = num_requests == len(self._scheduler.waiting) and not self._knows_all_requests
        num_slots = self.batch_size if is_for_all else min(self.batch_size, num_requests)
        is_large_enough = self._slot_len >= slot_len and self._allocated_for >= num_slots
        if self._runner and is_large_enough and self._runner.has_snapshots >= self._needs_snapshots:
            return
        self._runner = None  # its memory may be needed for the next
        self._allocated_for = num_slots
        max_seq_len = slot_len + self.config.max_nodes
        if self.target.hardware.static_shapes:
            max_seq_len = kv_len_bucket(max_seq_len)
        self._runner = self.new_runner(self._slots_that_fit(num_slots, max_seq_len), max_seq_len)

    def _slots_that_fit(self, num_slots: int, max_seq_len: int) -> int:
        nodes = self.config.max_nodes
        token_bytes = self.drafter.cache_bytes_per_token if self.drafter else 0
        if self._hidden_state_layers is not None:
            token_bytes += HiddenStateBuffer.bytes_per_token(self.target, len(self._hidden_state_layers))
        sampling_bytes = _DISTRIBUTIONS_PER_NODE * nodes * self.target.vocab_size * torch.float32.itemsize
        slot_bytes = max_seq_len * token_bytes + self._backend.workspace_bytes(nodes, max_seq_len) + sampling_bytes
        slot_bytes += sum(backend.cache_bytes(max_seq_len, nodes) for backend in self._backends)
        slot_bytes *= 2 if self._needs_snapshots else 1
        free = free_memory(self.target.device)
        fitting = int(_MEMORY_UTILIZATION * free) // slot_bytes
        if not fitting:
            raise DraftsmithError(
                f"One sequence of {max_seq_len} tokens, with {nodes - 1} draft tokens a round, needs "
                f"{slot_bytes / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB is free. "
                "Use a smaller policy, or fewer new tokens."
            )
        fitting = max(1, fitting - 1)  # a batch has one more slot, for the prefix that its prompts share
        if fitting < num_slots:
            self.was_short_of_memory = True
            message = "The batch size is lowered from %d to %d, since memory holds no more sequences of %d tokens."
            logger.warning(message, num_slots, fitting, max_seq_len)
        return min(num_slots, fitting)
