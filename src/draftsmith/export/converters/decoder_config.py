"""The config.json of an EAGLE-3, DFlash or DSpark drafter, as each engine spells it, in both directions.

Our feature layer k is the input of the target's layer k. Some keys mean that. Others mean a layer's output, and so
hold k - 1. A file that gets this wrong loads, and then has almost nothing accepted.
"""

from typing import Any, Literal

from pydantic import AliasChoices, AliasPath, BaseModel, Field
from transformers import AutoConfig

from draftsmith.drafters.config import PORTABLE_ROPE, DrafterConfig
from draftsmith.drafters.families import DFlash, DSpark
from draftsmith.drafters.weights import DrafterWeights
from draftsmith.models.model_spec import ModelSpec

MUSE = "muse_glimmer_assistant"  # the one model type under which transformers runs DFlash

_LAYER_KEYS = {
    "width": "hidden_size",
    "target_vocab_size": "vocab_size",
    "attention_heads": "num_attention_heads",
    "key_value_heads": "num_key_value_heads",
    "head_width": "head_dim",
    "mlp_width": "intermediate_size",
    "layers": "num_hidden_layers",
    "context": "max_position_embeddings",
    "rope": "rope_parameters",
    "rms_norm_eps": "rms_norm_eps",
}
_EAGLE_OPTIONS = {"fc_norm", "norm_before_fc", "norm_before_residual", "norm_output"}
_FIRST_SLOT = {family.family: family.first_slot for family in (DFlash, DSpark)}


def native_config(stored: DrafterWeights, target: ModelSpec) -> dict[str, Any]:
    """For vLLM and SGLang."""
    sizes, outputs = stored.sizes, [layer - 1 for layer in stored.sizes.feature_layers]
    config = _layer_config(stored) | _options(stored)
    if stored.family == "eagle3":
        # vLLM captures by the top-level ids, but counts them in the nested ones, which are all that SGLang reads.
        return config | {
            "architectures": ["Eagle3Qwen3ForCausalLM" if sizes.qk_norm else "LlamaForCausalLMEagle3"],
            "eagle_aux_hidden_state_layer_ids": sizes.feature_layers,
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": outputs},
        }
    return config | {
        "architectures": ["Qwen3DSparkModel" if stored.family == "dspark" else "DFlashDraftModel"],
        "dflash_config": {"mask_token_id": sizes.mask_token, "target_layer_ids": outputs},
        "num_target_layers": target.config.num_hidden_layers,
        "has_own_lm_head": sizes.train_head or sizes.is_reduced,
    }


def transformers_config(stored: DrafterWeights) -> dict[str, Any]:
    outputs = [layer - 1 for layer in stored.sizes.feature_layers]
    names = {"model_type": MUSE, "architectures": ["MuseGlimmerAssistantModel"]}
    return _layer_config(stored) | _options(stored) | names | {"target_layer_ids": outputs}


def speculators_config(stored: DrafterWeights, target: ModelSpec, drafts: int) -> dict[str, Any]:
    family, sizes = stored.family, stored.sizes
    decoder = _layer_config(stored)
    if family == "eagle3":
        own: dict[str, Any] = {"eagle_aux_hidden_state_layer_ids": sizes.feature_layers}
        decoder["num_aux_hidden_states"] = len(sizes.feature_layers)  # or vLLM makes room for three
    else:
        # If false, vLLM makes even the layers without a window causal.
        own = {"aux_hidden_state_layer_ids": sizes.feature_layers, "sliding_window_non_causal": not sizes.causal_layers}
    return {
        "architectures": [{"eagle3": "Eagle3", "dflash": "DFlash", "dspark": "DSpark"}[family] + "Speculator"],
        "speculators_model_type": family,
        "speculators_config": {
            "algorithm": family,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": drafts}],
            "verifier": {"name_or_path": target.location, "architectures": target.config.architectures or []},
        },
        "transformer_layer_config": decoder,
        **_options(stored),
        **own,
    }


def _layer_config(stored: DrafterWeights) -> dict[str, Any]:
    sizes, rope = stored.sizes, stored.sizes.rope
    config = {theirs: getattr(sizes, ours) for ours, theirs in _LAYER_KEYS.items()} | {
        "model_type": "llama" if stored.family == "eagle3" and not sizes.qk_norm else "qwen3",
        "hidden_act": "silu",
        # An engine on transformers 4 reads only these two, and would fall back to its defaults in silence.
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
        "layer_types": ["sliding_attention" if sizes.window(k) else "full_attention" for k in range(sizes.layers)],
        "tie_word_embeddings": False,  # or SGLang takes the embeddings for the head
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    window = {"sliding_window": sizes.sliding_window, "use_sliding_window": True}
    return config | window if sizes.sliding_layers else config


def _options(stored: DrafterWeights) -> dict[str, Any]:
    sizes, dtype = stored.sizes, str(stored.dtype).removeprefix("torch.")
    options = {"dtype": dtype, "draft_vocab_size": sizes.vocab_size}
    if stored.family == "eagle3":
        return options | sizes.model_dump(include=_EAGLE_OPTIONS)
    options |= {"block_size": _FIRST_SLOT[stored.family] + sizes.depth, "mask_token_id": sizes.mask_token}
    if stored.family == "dspark":
        options |= {"sample_from_anchor": True, "markov_rank": sizes.markov_rank, "markov_head_type": "vanilla"}
        options |= dict.fromkeys(("enable_confidence_head", "confidence_head_with_markov"), bool(stored.confidence))
    return options


def _either(section: str, key: str, *others: str | AliasPath, default: Any = None) -> Any:
    """A key that may stand in a section or at the top."""
    return Field(default, validation_alias=AliasChoices(AliasPath(section, key), key, *others))


class _Stated(BaseModel):
    """What a file may say beyond an ordinary decoder's config, with the engines' defaults."""

    model_type: Literal["llama", "qwen3", "muse_glimmer_assistant"]
    hidden_act: Literal["silu"] = "silu"
    draft_vocab_size: int | None = None
    inputs: list[int] | None = Field(
        None, validation_alias=AliasChoices("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids")
    )
    outputs: list[int] | None = _either(
        "dflash_config", "target_layer_ids", AliasPath("eagle_config", "eagle_aux_hidden_state_layer_ids")
    )
    fc_norm: bool = False
    norm_before_fc: bool = _either("eagle_config", "norm_before_fc", default=False)
    norm_before_residual: bool = False
    norm_output: bool = False
    block_size: int | None = _either("dflash_config", "block_size")
    mask_token_id: int | None = _either("dflash_config", "mask_token_id")
    sample_from_anchor: bool | None = _either("dflash_config", "sample_from_anchor")
    causal: bool | None = _either("dflash_config", "causal", "is_causal")
    sliding_window_non_causal: bool = False
    markov_rank: int = 0
    # Variants that have no tensors of their own to give them away.
    markov_head_type: Literal["vanilla"] = "vanilla"
    is_neox_style: Literal[True] = True
    use_gemma_norm: Literal[False] = False
    use_swa: Literal[False] = _either("dflash_config", "use_swa", default=False)
    attention_value_scale: None = _either("dflash_config", "attention_value_scale")


def read_config(family: str, content: dict[str, Any], target: Any) -> DrafterConfig:
    """From any of the three spellings. `target` is the target's config. A ValueError says what is wrong."""
    decoder = content.get("transformer_layer_config", content)
    # Without this key, vLLM takes a speculators file to mean true.
    stated = _Stated.model_validate({"norm_before_residual": decoder is not content, **content, **decoder})
    config = AutoConfig.for_model(**decoder)  # fills in the model type's defaults, and reads both spellings of RoPE
    sizes = {ours: getattr(config, theirs) for ours, theirs in _LAYER_KEYS.items()}
    rope = sizes["rope"] = {key: value for key, value in sizes["rope"].items() if key != "type"}
    is_whole = rope.pop("partial_rotary_factor", None) in (None, 1) and "mrope_section" not in rope
    if rope["rope_type"] not in ("default", *PORTABLE_ROPE) or not is_whole:
        raise ValueError(f"its RoPE is {config.rope_parameters}, and only default, linear, llama3 and YaRN are run")
    sliding = [k for k, kind in enumerate(getattr(config, "layer_types", None) or ()) if kind == "sliding_attention"]
    sizes |= {
        "vocab_size": stated.draft_vocab_size or config.vocab_size,
        # Many state the length that they were trained at, which an engine would take for a limit.
        "context": max(sizes["context"], getattr(target, "max_position_embeddings", None) or 0),
        "feature_layers": _feature_layers(family, stated, target.num_hidden_layers),
        "sliding_layers": sliding,
        "sliding_window": decoder.get("sliding_window", getattr(config, "sliding_window", None)) if sliding else None,
    }
    if family == "eagle3":
        if sizes["layers"] != 1:
            raise ValueError(f"it has {sizes['layers']} layers, and engines agree only on an EAGLE-3 of one")
        options = stated.model_dump(include=_EAGLE_OPTIONS)
        return DrafterConfig(**sizes, **options, qk_norm=stated.model_type == "qwen3", mask_token=0, depth=3)
    if stated.block_size is None or stated.mask_token_id is None:
        raise ValueError("it lacks block_size or mask_token_id")
    if stated.mask_token_id >= config.vocab_size:
        raise ValueError(f"its mask_token_id is {stated.mask_token_id}, past the vocabulary")
    if stated.sample_from_anchor not in (None, family == "dspark"):
        raise ValueError(f"sample_from_anchor is {stated.sample_from_anchor}, which Draftsmith's {family} lacks")
    causal = [] if stated.sliding_window_non_causal or stated.model_type == MUSE else sliding
    return DrafterConfig(
        **sizes,
        depth=stated.block_size - _FIRST_SLOT[family],
        mask_token=stated.mask_token_id,
        markov_rank=stated.markov_rank,
        anchors=DFlash.defaults(target.num_hidden_layers)["anchors"],
        causal_layers=tuple(causal if stated.causal is None else range(sizes["layers"] * stated.causal)),
    )


def _feature_layers(family: str, stated: _Stated, count: int) -> list[int]:
    shifted = [layer + 1 for layer in stated.outputs or ()]
    if stated.inputs and shifted and stated.inputs != shifted:
        raise ValueError(
            f"vLLM would read layers {stated.inputs} by its top-level ids, and SGLang {shifted} by its nested ones. "
            "Remove the list that it was not trained with"
        )
    if not (layers := stated.inputs or shifted or ([2, count // 2, count - 3] if family == "eagle3" else [])):
        raise ValueError("it names no target_layer_ids")
    if not all(0 <= layer < count for layer in layers):
        raise ValueError(f"it reads the inputs of layers {layers}, and the target's run from 0 to {count - 1}")
    return layers
