"""The map from hidden states to logits, apart from any model, so that the loss can apply it in chunks."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class DraftVocab(NamedTuple):
    """A part of the target's vocabulary."""

    tokens: Tensor  # their ids, ascending
    size: int  # of the whole

    def widen(self, probabilities: Tensor) -> Tensor:
        """From these tokens to all of them, with zeros for the rest."""
        return probabilities.new_zeros(*probabilities.shape[:-1], self.size).index_copy_(-1, self.tokens, probabilities)

    def places(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Where each token is among these, and whether it is."""
        places = torch.searchsorted(self.tokens, tokens).clamp(max=len(self.tokens) - 1)
        return places, self.tokens[places] == tokens


@dataclass(frozen=True)
class LMHead:
    weight: Tensor  # [vocab, width]
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    vocabulary: DraftVocab | None = None  # the tokens that its rows stand for, if not all

    @classmethod
    def of(cls, model: Any) -> "LMHead":
        config, linear = model.config.get_text_config(), model.get_output_embeddings()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return cls(linear.weight, linear.bias, scale, getattr(config, "final_logit_softcapping", None))

    def over(self, vocabulary: DraftVocab | None, device: torch.device) -> "LMHead":
        """Its rows for those tokens."""
        rows = vocabulary.tokens.to(self.weight.device) if vocabulary else slice(None)
        bias = None if self.bias is None else self.bias[rows].to(device)
        return replace(self, weight=self.weight[rows].to(device), bias=bias, vocabulary=vocabulary)

    def project(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden.to(self.weight), self.weight, self.bias)

    def finish(self, projected: Tensor) -> Tensor:
        """Scaling and soft-capping, in float32."""
        logits = projected.float() if self.scale == 1 else projected.float() * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.finish(self.project(hidden))
