"""FastDraft (arXiv 2411.11055): a small Llama with the target's vocabulary, made from nothing.

It is a standalone draft in every other way. It is wide rather than deep, because each layer adds latency.
"""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from draftsmith.drafters.base import DrafterInfo, DrafterInitArgs
from draftsmith.drafters.families.draft_model import DraftModel
from draftsmith.errors import DraftsmithError

_HEAD_WIDTH = 64


class FastDraft(DraftModel):
    family = "fastdraft"
    options = frozenset({"width", "layers", "mlp_width"})

    @classmethod
    def outline(cls, origin: DrafterInitArgs) -> DrafterInfo:
        if origin.draft:
            return super().outline(origin)
        with torch.device("meta"):
            model = cls.initial_model(origin)
        return DrafterInfo(model.num_parameters(), model.config)

    @classmethod
    def initial_model(cls, origin: DrafterInitArgs) -> Any:
        if origin.draft:
            return super().initial_model(origin)
        settings, target = origin.settings, origin.target.config
        width = settings.width or 512
        if width % _HEAD_WIDTH:
            raise DraftsmithError(f"drafter.width is {width}, but it should be a multiple of {_HEAD_WIDTH}.")
        config = LlamaConfig(
            vocab_size=target.vocab_size,
            hidden_size=width,
            intermediate_size=settings.mlp_width or 3 * width,
            num_hidden_layers=settings.layers or 6,
            num_attention_heads=width // _HEAD_WIDTH,
            max_position_embeddings=getattr(target, "max_position_embeddings", None) or 2**20,
            tie_word_embeddings=True,
            bos_token_id=origin.target.tokenizer.bos_token_id,
            eos_token_id=origin.target.tokenizer.eos_token_id,
        )
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)
