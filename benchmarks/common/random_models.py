"""Targets and drafters with random weights, for figures that do not depend on what is accepted."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from draftsmith.config.recipe import DrafterSettings
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.families import FAMILIES
from draftsmith.models.hardware import Hardware
from draftsmith.models.language_model import LanguageModel

_LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_TINY = {"vocab_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA_SHAPES = {
    "8B": {**_LLAMA_3, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "1B": {**_LLAMA_3, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "tiny": {**_TINY, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2},
}


def random_llama(shape: str, hardware: Hardware, dtype: torch.dtype | None = None) -> Any:
    config = LlamaConfig(**LLAMA_SHAPES[shape], max_position_embeddings=16384, bos_token_id=None, eos_token_id=None)
    with hardware.device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype or hardware.dtype).eval()


def random_drafter(family_name: str, target: LanguageModel, dtype: torch.dtype, **recipe_keys: Any) -> Any:
    family = FAMILIES[family_name]
    settings = DrafterSettings(**{"vocab_size": 32000} | recipe_keys)
    num_layers = target.config.num_hidden_layers
    config = DrafterConfig.resolve(settings, family.defaults(num_layers), target.config, num_layers, None)
    with target.device:
        drafter = family(config)
    return drafter.bind(target, dtype, is_new=True)
