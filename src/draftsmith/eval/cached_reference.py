"""The unmodified model on transformers' own cache, for turns whose history the turn before had too."""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from transformers import DynamicCache

from draftsmith.models.language_model import LanguageModel
from draftsmith.utils.sequences import common_prefix_len

_CHUNK_TOKENS = 256


class CachedReference:
    def __init__(self, target: LanguageModel) -> None:
        self._target = target
        self._previous: list[int] = []
        self._cache = DynamicCache(config=target.config)
        self._num_cached = 0

    def logit_chunks(self, token_ids: list[int], positions: Sequence[int]) -> Iterator[Tensor] | None:
        """Return the logits at these ascending positions, or None if the sequence shares too little with the last."""
        num_shared = min(common_prefix_len(self._previous, token_ids), positions[0])
        self._previous = token_ids
        if num_shared < self._num_cached:
            self._cache = DynamicCache(config=self._target.config)
            self._num_cached = 0
        # Some of the models that need the slow backend can add only one token at a time to their cache.
        if num_shared < max(_CHUNK_TOKENS, len(token_ids) / 2) or self._target.backend.slow_reason:
            return None
        self._prefill(self._cache, token_ids[self._num_cached : num_shared])
        self._num_cached = num_shared
        cache = copy.deepcopy(self._cache)
        self._prefill(cache, token_ids[num_shared : positions[0]])
        return self._logits_at(cache, token_ids, positions)

    def _prefill(self, cache: DynamicCache, token_ids: list[int]) -> None:
        for begin in range(0, len(token_ids), _CHUNK_TOKENS):
            self._run(cache, token_ids[begin : begin + _CHUNK_TOKENS], logits_to_keep=1)

    def _logits_at(self, cache: DynamicCache, token_ids: list[int], positions: Sequence[int]) -> Iterator[Tensor]:
        for begin in range(positions[0], len(token_ids), _CHUNK_TOKENS):
            logits = self._run(cache, token_ids[begin : begin + _CHUNK_TOKENS], logits_to_keep=0)
            yield logits[[position - begin for position in positions if 0 <= position - begin < _CHUNK_TOKENS]]

    @torch.no_grad()
    def _run(self, cache: DynamicCache, token_ids: list[int], logits_to_keep: int) -> Tensor:
        device = self._target.device
        input_ids = torch.tensor([token_ids], device=device)
        output = self._target.model(input_ids=input_ids, cache=cache, use_cache=True, logits_to_keep=logits_to_keep)
        return output.logits[0].float().to(device)
