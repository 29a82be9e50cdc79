"""Medusa's config.json: vLLM's in both directions, and the original code's to read."""

from typing import Any

from pydantic import AliasChoices, BaseModel, Field
from torch import Tensor

from draftsmith.config.recipe import DrafterSettings
from draftsmith.drafters.config import DrafterConfig


def medusa_config(sizes: DrafterConfig) -> dict[str, Any]:
    """vLLM takes any other key with "num" in it for the count of heads or layers."""
    return {
        "model_type": "medusa",
        "architectures": ["MedusaModel"],
        "hidden_size": sizes.width,
        "vocab_size": sizes.target_vocab_size,
        "num_heads": sizes.depth,
        "num_hidden_layers": sizes.layers,
        "medusa_fc_bias": True,  # or vLLM drops the biases in silence
    }


class _Stated(BaseModel):
    heads: int = Field(validation_alias=AliasChoices("medusa_num_heads", "num_heads"), ge=1, le=64)
    layers: int = Field(1, validation_alias=AliasChoices("medusa_num_layers", "num_hidden_layers"), ge=1, le=256)
    medusa_fc_bias: bool = False
    original_lm_head: bool = False


def read_medusa(content: dict[str, Any], tensors: dict[str, Tensor], target: Any) -> DrafterConfig:
    """`target` is the target's config. Adds to `tensors` what the config implies: a shared head, and zero biases."""
    stated = _Stated.model_validate({"medusa_fc_bias": "medusa_num_heads" in content, **content})
    # A config can state fewer heads than the file holds.
    depth = max(stated.heads, len({name.split(".")[1] for name in tensors if name.startswith("blocks.")}))
    head = tensors.pop("lm_head.weight", tensors.get("lm_heads.0.weight")) if stated.original_lm_head else None
    if head is not None:
        tensors |= {f"lm_heads.{k}.weight": head.clone() for k in range(depth)}
    if not (stated.medusa_fc_bias or any(name.endswith(".bias") for name in tensors)):
        blocks = {name: weight for name, weight in tensors.items() if name.endswith(".linear.weight")}
        tensors |= {name.replace(".weight", ".bias"): weight.new_zeros(len(weight)) for name, weight in blocks.items()}
    return DrafterConfig.resolve(DrafterSettings(depth=depth, layers=stated.layers), {}, target, None)
