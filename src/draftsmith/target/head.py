"""The map from hidden states to logits, apart from any model, so that the loss can apply it in chunks."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Head:
    weight: Tensor  # [vocab, width]
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, model: Any) -> "Head":
        config, linear = model.config.get_text_config(), model.get_output_embeddings()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return cls(linear.weight, linear.bias, scale, getattr(config, "final_logit_softcapping", None))

    def project(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden.to(self.weight), self.weight, self.bias)

    def finish(self, projected: Tensor) -> Tensor:
        """Scaling and soft-capping, in float32."""
        logits = projected.float() if self.scale == 1 else projected.float() * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.finish(self.project(hidden))
