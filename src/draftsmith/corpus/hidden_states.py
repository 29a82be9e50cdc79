"""The sources from which training gets the target's hidden states: the live target, a server, or a cache."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.served_model import ServedModel
from draftsmith.corpus.shards import Example
from draftsmith.errors import DraftsmithError
from draftsmith.models.hidden_states import HiddenStates
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.prefix_cache import PrefixCache
from draftsmith.models.tensors import to_device


class HiddenStateSource(Protocol):
    def read(self, examples: Sequence[Example], token_ids: Tensor) -> HiddenStates:
        """`token_ids` is the padded batch of the examples. The result has its device, batch size and length."""


@dataclass(frozen=True)
class LiveSource:
    """Runs the target on each batch, or with a prefix cache on each example in turn."""

    target: LanguageModel
    aux_layer_ids: Sequence[int]
    prefix_cache: PrefixCache | None = None

    @torch.no_grad()
    def read(self, examples: Sequence[Example], token_ids: Tensor) -> HiddenStates:
        # The target runs in its own dtype, as it does when it verifies drafts.
        with torch.autocast(token_ids.device.type, enabled=False):
            images = [example.images for example in examples]
            if self.prefix_cache and not any(images):
                return _to_batch([self.prefix_cache.forward(example.token_ids) for example in examples], token_ids)
            return self.target.forward(token_ids, self.aux_layer_ids, images, compiled=not any(images))

    def read_one(self, example: Example) -> HiddenStates:
        batch = torch.tensor([example.token_ids], device=self.target.device)
        return self.read([example], batch).map(lambda hidden_states: hidden_states[0])

    def read_each(self, examples: Sequence[Example]) -> Iterator[HiddenStates]:
        return map(self.read_one, examples)


class ServerSource:
    """Asks a server for each example. What `prefetch` has named is on its way, or in memory, until it is not named."""

    def __init__(self, target: ServedModel, aux_layer_ids: Sequence[int]) -> None:
        self.target = target
        self.seconds_waited = 0.0
        self._aux_layer_ids = aux_layer_ids
        self._requests: dict[Hashable, Future[HiddenStates]] = {}

    def prefetch(self, examples: Sequence[Example]) -> None:
        earlier, self._requests = self._requests, {}
        for example in examples:
            key = example.target_input
            self._requests[key] = self._requests.get(key) or earlier.pop(key, None) or self._request(example)
        for future in earlier.values():
            future.cancel()

    def wait_for(self, examples: Sequence[Example]) -> list[HiddenStates]:
        started = time.perf_counter()
        for example in examples:
            if example.target_input not in self._requests:
                self._requests[example.target_input] = self._request(example)
        found = [self._requests[example.target_input].result() for example in examples]
        self.seconds_waited += time.perf_counter() - started
        return found

    def read(self, examples: Sequence[Example], token_ids: Tensor) -> HiddenStates:
        return _to_batch(self.wait_for(examples), token_ids).map(lambda states: states.to(self.target.hardware.dtype))

    def read_each(self, examples: Sequence[Example]) -> Iterator[HiddenStates]:
        futures = deque(map(self._request, examples))
        while futures:
            yield futures.popleft().result()

    def _request(self, example: Example) -> Future[HiddenStates]:
        return self.target.request(example.token_ids, self._aux_layer_ids)


def source_for(target: LanguageModel, aux_layer_ids: Sequence[int], corpus: Corpus | None) -> LiveSource | ServerSource:
    """Return the source that computes hidden states. It keeps a prefix cache if that pays for `corpus`."""
    if isinstance(target, ServedModel):
        return ServerSource(target, aux_layer_ids)
    has_prefix_cache = corpus and corpus.shares_prefixes
    return LiveSource(target, aux_layer_ids, PrefixCache.if_fast(target, aux_layer_ids) if has_prefix_cache else None)


@dataclass(frozen=True)
class CachedSource:
    """Looks up hidden states that were computed earlier. If any of a batch's are missing, it asks `fallback`."""

    lookup: Callable[[Example], HiddenStates | None]
    dtype: torch.dtype
    fallback: HiddenStateSource | None = None

    @classmethod
    def in_memory(cls, target: LanguageModel, aux_layer_ids: Sequence[int], examples: Sequence[Example]) -> Self:
        live = LiveSource(target, aux_layer_ids)
        computed = {example.target_input: live.read_one(example) for example in examples}
        return cls(lambda example: computed.get(example.target_input), target.hardware.dtype, live)

    def read(self, examples: Sequence[Example], token_ids: Tensor) -> HiddenStates:
        found = [hidden_states for hidden_states in map(self.lookup, examples) if hidden_states is not None]
        if len(found) < len(examples):
            if not self.fallback:
                raise DraftsmithError("The hidden states of an example are not cached, and the target is not loaded.")
            return self.fallback.read(examples, token_ids)
        return _to_batch(found, token_ids).map(lambda states: states.to(self.dtype))


def _to_batch(sequences: Sequence[HiddenStates], token_ids: Tensor) -> HiddenStates:
    def pad(tensors: Sequence[Tensor]) -> Tensor:
        batch = to_device(pad_sequence(list(tensors), batch_first=True), token_ids.device)
        return F.pad(batch, (0, 0, 0, token_ids.shape[1] - batch.shape[1]))

    return HiddenStates(*map(pad, zip(*sequences, strict=True)))
