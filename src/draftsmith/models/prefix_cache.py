"""Prefix caching for hidden states. The turns of an agent repeat all earlier ones, and requests share a system prompt.

Only whole blocks are reused, and every pass ends where a block does.
So a sequence's hidden states round alike whichever sequence came before it, and a resumed run repeats them.
"""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress

import torch

from draftsmith.errors import DraftsmithError
from draftsmith.models.decode_backend import ForwardBatch
from draftsmith.models.hidden_states import HiddenStates
from draftsmith.models.language_model import LanguageModel
from draftsmith.utils.sequences import common_prefix_len

BLOCK_SIZE = 256
_MIN_HIT_RATE = 2 / 3  # A pass over one block is slower, for each token, than one over a whole batch.
_WORKING_SLOT = 0
_SNAPSHOT_SLOT = 1


def count_hits(sequences: Iterable[list[int]]) -> int:
    """Return how many tokens a `PrefixCache` would reuse, if it ran these sequences in order."""
    return sum(itertools.starmap(_hit_len, itertools.pairwise(sequences)))


def pays_off(num_hits: int, num_tokens: int) -> bool:
    return num_hits >= _MIN_HIT_RATE * num_tokens


class PrefixCache:
    """Runs one sequence at a time, and reuses the blocks that it shares with the one before it."""

    def __init__(self, model: LanguageModel, aux_layer_ids: Sequence[int]) -> None:
        self._backend = model.backend
        self._device = model.device
        self._aux_layer_ids = aux_layer_ids
        self._allocate(0)

    def _allocate(self, max_seq_len: int) -> None:
        self._max_seq_len = max_seq_len
        self._token_ids: list[int] = []
        self._blocks: list[HiddenStates] = []
        self._snapshot_len = 0
        num_slots = 1 if self._backend.can_rewind else 2
        self._cache = self._backend.new_cache(num_slots, max_seq_len, max_tree_nodes=1)

    @classmethod
    def if_fast(cls, model: LanguageModel, aux_layer_ids: Sequence[int]) -> "PrefixCache | None":
        """Return None for a model that our own decode backend cannot run."""
        with suppress(DraftsmithError):
            if not model.backend.slow_reason:
                return cls(model, aux_layer_ids)
        return None

    @torch.no_grad()
    def forward(self, token_ids: list[int]) -> HiddenStates:
        """Return the hidden states of one sequence, without a batch dimension."""
        if len(token_ids) > self._max_seq_len:
            self._allocate(len(token_ids) * 3 // 2)
        hit_len = _hit_len(self._token_ids, token_ids)
        if not self._backend.can_rewind:
            # A recurrent state or a sliding window cannot go back, so a second slot stays at the shared blocks' end.
            self._run(_SNAPSHOT_SLOT, token_ids[:hit_len], self._snapshot_len if self._snapshot_len <= hit_len else 0)
            self._snapshot_len = hit_len
            self._cache.copy_sequence(_SNAPSHOT_SLOT, _WORKING_SLOT, hit_len)
        self._token_ids = token_ids
        self._blocks[hit_len // BLOCK_SIZE :] = self._run(_WORKING_SLOT, token_ids, hit_len)
        return HiddenStates(*map(torch.cat, zip(*self._blocks, strict=True)))

    def _run(self, slot: int, token_ids: list[int], num_cached: int) -> list[HiddenStates]:
        blocks = []
        for begin in range(num_cached, len(token_ids), BLOCK_SIZE):
            block = torch.tensor([token_ids[begin : begin + BLOCK_SIZE]], device=self._device)
            length = block.shape[1]
            seq_lens, prefill_lens = block.new_tensor([[begin], [length]])
            batch = ForwardBatch.causal(slice(slot, slot + 1), block, seq_lens, begin + length, prefill_lens)
            hidden_states = self._backend.forward(self._cache, batch, self._aux_layer_ids)
            blocks.append(hidden_states.map(lambda states: states[0]))
        return blocks


def _hit_len(previous: list[int], token_ids: list[int]) -> int:
    return common_prefix_len(previous, token_ids) // BLOCK_SIZE * BLOCK_SIZE
