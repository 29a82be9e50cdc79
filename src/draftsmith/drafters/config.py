"""The sizes of a drafter that grows on its target: a recipe's keys, and the rest taken from the target's config."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field

from draftsmith.config.recipe import DrafterSettings, Section
from draftsmith.errors import DraftsmithError

# The others rescale with the length of the text, or need a config of their model's own.
PORTABLE_ROPE = ("linear", "llama3", "yarn")


class DrafterConfig(Section):
    width: int = Field(ge=1)
    target_vocab_size: int = Field(ge=1)
    attention_heads: int = Field(ge=1)
    key_value_heads: int = Field(ge=1)
    head_width: int = Field(ge=2)
    rope: dict[str, Any]
    context: int = Field(ge=1)
    mlp_width: int = Field(ge=1)
    vocab_size: int = Field(ge=1)
    mask_token: int = Field(ge=0)
    train_head: bool = False
    depth: int = Field(default=1, ge=1)
    layers: int = Field(default=1, ge=1)
    feature_layers: tuple[int, ...] = ()
    prefix_attention: bool = False
    markov_rank: int = Field(default=0, ge=0)
    anchors: int = Field(default=0, ge=0)
    # No recipe sets these. They differ only in drafters that other tools made, and keep the engines' names.
    rms_norm_eps: float = Field(default=1e-6, gt=0)
    fc_norm: bool = True
    norm_before_fc: bool = False
    norm_before_residual: bool = False
    norm_output: bool = True
    qk_norm: bool = False  # in EAGLE-3. DFlash always has it
    own_embeddings: bool = False
    sliding_window: int | None = Field(default=None, ge=1)
    sliding_layers: tuple[int, ...] = ()
    causal_layers: tuple[int, ...] = ()  # those in which a slot of DFlash's block sees no later one

    @property
    def is_reduced(self) -> bool:
        return self.vocab_size < self.target_vocab_size

    def window(self, layer: int) -> int | None:
        return self.sliding_window if layer in self.sliding_layers else None

    @classmethod
    def resolve(cls, settings: DrafterSettings, defaults: Mapping[str, Any], config: Any, mask: int | None) -> Self:
        """`config` is the target's. The vocabulary and the key-value heads shrink to fit it."""
        heads, last = config.num_attention_heads, config.num_hidden_layers - 1
        sizes = {
            "width": config.hidden_size,
            "target_vocab_size": config.vocab_size,
            "attention_heads": heads,
            "key_value_heads": getattr(config, "num_key_value_heads", None) or heads,
            "head_width": (getattr(config, "head_dim", None) or config.hidden_size // heads) // 2 * 2,
            "rope": _rope(config),
            "context": getattr(config, "max_position_embeddings", None) or 2**20,
            "mlp_width": getattr(config, "intermediate_size", None) or 4 * config.hidden_size,
            "vocab_size": config.vocab_size,
            "mask_token": config.vocab_size - 1 if mask is None else mask,
            **defaults,
            **settings.model_dump(exclude={"family", "lora", "wired"}, exclude_none=True),
        }
        if (exit_layer := sizes.pop("exit_layer", None)) is not None:
            if not 1 <= exit_layer <= last:
                raise DraftsmithError(
                    f"drafter.exit_layer is {exit_layer}, and the target has {last + 1} layers. The drafter and the "
                    f"verification need at least one each, so set it from 1 to {last}."
                )
            sizes["feature_layers"] = [exit_layer]
        if outside := [layer for layer in sizes.get("feature_layers", ()) if not 0 <= layer <= last]:
            raise DraftsmithError(f"drafter.feature_layers has {outside[0]}, and the target's run from 0 to {last}.")
        sizes["key_value_heads"] = max(n for n in range(1, min(sizes["key_value_heads"], heads) + 1) if not heads % n)
        return cls(**sizes | {"vocab_size": min(sizes["vocab_size"], config.vocab_size)})


def _rope(config: Any) -> dict[str, Any]:
    """The target's, over the whole of each head. One with learnt positions has none to lend."""
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention") or rope
    if rope.get("rope_type") in PORTABLE_ROPE:
        return {key: value for key, value in rope.items() if key != "partial_rotary_factor"}
    return {"rope_type": "default", "rope_theta": rope.get("rope_theta", 10000.0)}
