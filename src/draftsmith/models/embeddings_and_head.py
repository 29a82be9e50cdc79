"""The two ends of a model, which are all that most drafters and the loss need of their target."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.models.hardware import Hardware
from draftsmith.models.introspection import context_length
from draftsmith.models.lm_head import LMHead
from draftsmith.models.model_spec import ModelSpec
from draftsmith.models.prepack import Linear, prepack_linears


class EmbeddingsAndHead:
    """A transformers model's config, input embeddings and LM head. It never runs a decoder layer.

    It is not an `nn.Module`, so a drafter can hold its target without owning the weights.
    The weights of a frozen model may be prepacked or compiled for speed, and must not change afterwards.
    """

    spec: ModelSpec | None = None  # set if it was loaded from a folder or the Hub

    def __init__(self, model: Any, hardware: Hardware, name: str = "the model", frozen: bool = False) -> None:
        self.model = model
        self.hardware = hardware
        self.name = name
        self.is_frozen = frozen
        self.config = model.config.get_text_config()
        self.device: torch.device = model.get_input_embeddings().weight.device
        self.vocab_size: int = model.get_output_embeddings().out_features
        self.hidden_size: int = model.get_output_embeddings().in_features
        self.max_model_len = context_length(self.config).tokens
        self._lm_head_module = model.get_output_embeddings()
        self._frozen_lm_head = LMHead.of(model) if frozen else None
        if frozen:
            model.eval().requires_grad_(False)

    @property
    def lm_head(self) -> LMHead:
        # In training, a wrapper such as FSDP may replace the weight at any time.
        return self._frozen_lm_head or LMHead.of(self.model)

    @cached_property
    def prepacked_linears(self) -> dict[nn.Module, Linear]:
        return prepack_linears(self.model) if self.is_frozen and not self.hardware.use_compile else {}

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(token_ids)

    def project(self, hidden_states: Tensor) -> Tensor:
        """Apply the LM head's linear layer, without its scaling and soft-capping."""
        lm_head = self.lm_head
        linear = self.prepacked_linears.get(self._lm_head_module, lm_head.project)
        return linear(hidden_states.to(lm_head.weight.dtype)).to(self.device)

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.lm_head.scale_and_cap(self.project(hidden_states))
