"""The architecture of a drafter that reads its target's hidden states: a recipe's keys, and the target's sizes."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import ConfigDict, Field

from draftsmith.config.recipe import DrafterSettings, Section
from draftsmith.errors import DraftsmithError
from draftsmith.models.introspection import UNLIMITED_LENGTH

# The other types rescale with the sequence length, or need a config class of their model's own.
PORTABLE_ROPE = ("linear", "llama3", "yarn")
_TARGET_ONLY_ROPE_KEYS = ("partial_rotary_factor", "mrope_section", "mrope_interleaved", "llama_4_scaling_beta")
_MAX_SIZE = 2**24

_RECIPE_KEYS = {
    "layers": "num_hidden_layers",
    "vocab_size": "draft_vocab_size",
    "feature_layers": "aux_layer_ids",
    "mlp_width": "intermediate_size",
    "key_value_heads": "num_key_value_heads",
    "width": "hidden_size",
}
# architecture.json has the recipe's names, and these.
_STORED_KEYS = {name: key for key, name in _RECIPE_KEYS.items()} | {
    "num_attention_heads": "attention_heads",
    "head_dim": "head_width",
    "rope_parameters": "rope",
    "max_position_embeddings": "context",
    "mask_token_id": "mask_token",
}


class DrafterConfig(Section):
    model_config = ConfigDict(alias_generator=lambda name: _STORED_KEYS.get(name, name), validate_by_name=True)

    hidden_size: int = Field(ge=1, le=_MAX_SIZE)
    target_vocab_size: int = Field(ge=1)
    num_attention_heads: int = Field(ge=1, le=_MAX_SIZE)
    num_key_value_heads: int = Field(ge=1, le=_MAX_SIZE)
    head_dim: int = Field(ge=2)
    rope_parameters: dict[str, Any]
    max_position_embeddings: int = Field(ge=1)
    intermediate_size: int = Field(ge=1, le=_MAX_SIZE)
    draft_vocab_size: int = Field(ge=1, le=_MAX_SIZE)
    mask_token_id: int = Field(ge=0)
    train_head: bool = False
    depth: int = Field(default=1, ge=1)
    num_hidden_layers: int = Field(default=1, ge=1)
    aux_layer_ids: tuple[int, ...] = ()
    prefix_attention: bool = False
    markov_rank: int = Field(default=0, ge=0, le=_MAX_SIZE)
    selector_rank: int = Field(default=0, ge=0, le=_MAX_SIZE)
    anchors: int = Field(default=0, ge=0)
    fc_norm: bool = True
    norm_output: bool = True
    sliding_window: int | None = Field(default=None, ge=1)
    sliding_layers: tuple[int, ...] = ()
    train_experts: bool | None = None
    # An MTP head's layer is built from this. It is not stored, so a drafter's files never choose a class to run.
    target_config: Any = Field(default=None, exclude=True, repr=False)
    # No recipe sets these. They differ only in drafters that other tools made, and keep the engines' names.
    rms_norm_eps: float = Field(default=1e-6, gt=0)
    norm_before_fc: bool = False
    norm_before_residual: bool = False
    qk_norm: bool = False  # for EAGLE-3; DFlash always has it
    own_embeddings: bool = False
    selector_top_k: int = Field(default=16, ge=1)
    conv_kernel_size: int = Field(default=2, ge=1, le=256)
    conv_group_size: int = Field(default=16, ge=1)
    causal_layers: tuple[int, ...] = ()  # those in which a token of DFlash's block attends to no later one
    sample_from_anchor: bool | None = None  # set if it differs from the family's

    @property
    def has_draft_vocab(self) -> bool:
        return self.draft_vocab_size < self.target_vocab_size

    def layer_window(self, layer_id: int) -> int | None:
        return self.sliding_window if layer_id in self.sliding_layers else None

    @classmethod
    def resolve(
        cls,
        settings: DrafterSettings,
        defaults: Mapping[str, Any],
        target_config: Any,
        num_target_layers: int,
        mask_token_id: int | None,
    ) -> Self:
        """Take each size from the recipe, or else from the family's `defaults`, or else from the target."""
        whole_config = target_config
        if target_config.is_heterogeneous:  # its layers differ in size
            target_config = target_config.per_layer_config[0]
        num_heads = target_config.num_attention_heads
        vocab_size = target_config.vocab_size
        stated = settings.model_dump(exclude={"family", "lora", "wired", "rope_theta"}, exclude_none=True)
        fields = {
            "hidden_size": target_config.hidden_size,
            "target_vocab_size": vocab_size,
            "num_attention_heads": num_heads,
            "num_key_value_heads": getattr(target_config, "num_key_value_heads", None) or num_heads,
            "head_dim": (getattr(target_config, "head_dim", None) or target_config.hidden_size // num_heads) // 2 * 2,
            "rope_parameters": _portable_rope(target_config),
            "max_position_embeddings": getattr(target_config, "max_position_embeddings", None) or UNLIMITED_LENGTH,
            "intermediate_size": getattr(target_config, "intermediate_size", None) or 4 * target_config.hidden_size,
            "draft_vocab_size": vocab_size,
            "mask_token_id": vocab_size - 1 if mask_token_id is None else mask_token_id,
            **defaults,
            **{_RECIPE_KEYS.get(key, key): value for key, value in stated.items()},
        }
        last_layer = num_target_layers - 1
        exit_layer = fields.pop("exit_layer", None)
        if exit_layer is not None:
            if not 1 <= exit_layer <= last_layer:
                raise DraftsmithError(
                    f"drafter.exit_layer is {exit_layer}, and the target has {last_layer + 1} layers. The drafter and "
                    f"the verification need at least one each, so set it from 1 to {last_layer}."
                )
            fields["aux_layer_ids"] = [exit_layer]
        for layer_id in fields.get("aux_layer_ids", ()):
            if not 0 <= layer_id <= last_layer:
                raise DraftsmithError(
                    f"drafter.feature_layers has {layer_id}, and the target's run from 0 to {last_layer}."
                )
        # A recipe states upper bounds for these two, so that it suits any target.
        divisors = [count for count in range(1, num_heads + 1) if num_heads % count == 0]
        fields["num_key_value_heads"] = max(count for count in divisors if count <= fields["num_key_value_heads"])
        fields["draft_vocab_size"] = min(fields["draft_vocab_size"], vocab_size)
        if settings.rope_theta:
            fields["rope_parameters"] = {"rope_type": "default", "rope_theta": settings.rope_theta}
        if settings.sliding_window:
            fields["sliding_layers"] = range(fields.get("num_hidden_layers", 1))
        return cls(**fields, target_config=whole_config)


def _portable_rope(target_config: Any) -> dict[str, Any]:
    """Return the target's RoPE over the whole of each head, or the default one where a drafter cannot share it."""
    rope = getattr(target_config, "rope_parameters", None) or {}
    rope = rope.get("full_attention") or rope
    if rope.get("rope_type") in PORTABLE_ROPE:
        return {key: value for key, value in rope.items() if key not in _TARGET_ONLY_ROPE_KEYS}
    return {"rope_type": "default", "rope_theta": rope.get("rope_theta", 10000.0)}
