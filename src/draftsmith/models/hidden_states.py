"""The hidden states that a drafter reads from its target."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor


class HiddenStates(NamedTuple):
    last: Tensor  # [..., hidden size]: transformers' `last_hidden_state`, which the LM head reads
    aux: Tensor  # [..., layers * hidden size]: the inputs of some decoder layers, side by side

    @classmethod
    def of_layers(cls, last: Tensor, layer_inputs: Sequence[Tensor]) -> Self:
        return cls(last, torch.cat(list(layer_inputs), -1) if layer_inputs else last[..., :0])

    @classmethod
    def empty(cls, token_ids: Tensor) -> Self:
        """Return hidden states of size zero for each token, for a drafter that reads none."""
        nothing = token_ids.new_zeros(*token_ids.shape, 0)
        return cls(nothing, nothing)

    def map(self, function: Callable[[Tensor], Tensor]) -> "HiddenStates":
        return HiddenStates(function(self.last), function(self.aux))
