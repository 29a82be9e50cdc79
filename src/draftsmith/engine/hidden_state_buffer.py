"""Keeps the hidden states that the target computes anyway as it generates, so that training need not run it again."""

import torch
import torch.nn.functional as F

from draftsmith.drafters.base import AcceptedTokens
from draftsmith.models.embeddings_and_head import EmbeddingsAndHead
from draftsmith.models.hidden_states import HiddenStates

_DTYPE = torch.bfloat16


class HiddenStateBuffer:
    def __init__(self, target: EmbeddingsAndHead, num_aux_layers: int, num_slots: int, max_seq_len: int) -> None:
        last = torch.zeros(num_slots, max_seq_len, target.hidden_size, dtype=_DTYPE, device=target.device)
        self._states = HiddenStates(last, last.repeat(1, 1, num_aux_layers))

    @staticmethod
    def bytes_per_token(target: EmbeddingsAndHead, num_aux_layers: int) -> int:
        return (num_aux_layers + 1) * target.hidden_size * _DTYPE.itemsize

    def extend(self, accepted: AcceptedTokens) -> None:
        batch_size, query_len, _ = accepted.hidden_states.last.shape
        device = accepted.seq_lens.device
        sequences = torch.arange(batch_size, device=device)[:, None]
        positions = accepted.seq_lens[:, None] + torch.arange(query_len, device=device)
        for buffer, values in zip(self._states, accepted.hidden_states, strict=True):
            buffer[accepted.slots][sequences, positions] = values.to(_DTYPE)

    def copy_sequence(self, source: int, destination: int, seq_len: int) -> None:
        for buffer in self._states:
            buffer[destination, :seq_len] = buffer[source, :seq_len]

    def read(self, slot: int, seq_len: int) -> HiddenStates:
        """Return a sequence's states on the CPU. The target never ran its last token, whose states are zero."""
        return self._states.map(lambda buffer: F.pad(buffer[slot, : seq_len - 1], (0, 0, 0, 1)).cpu())
