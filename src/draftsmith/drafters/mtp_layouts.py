"""Where each family of targets keeps its MTP head, and how vLLM runs it."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class MTPLayout(NamedTuple):
    prefix: str  # of the head's tensors. `{}` stands for the number of the target's layers
    names: Mapping[str, str]  # the beginning of each of our names, and what the checkpoint has there. The first holds
    unused: str | None = None  # a pattern for the tensors of the head that engines do not draft with
    layer_config: Mapping[str, Any] = {}  # where the head's layer differs from the target's last attention layer
    hidden_states_first: bool = False  # in the input of `eh_proj`
    masks_first_token: bool = False  # vLLM zeroes the embedding at position 0


_QWEN = MTPLayout(
    "mtp.",
    {"enorm.": "pre_fc_norm_embedding.", "hnorm.": "pre_fc_norm_hidden.", "eh_proj.": "fc.", "decoder.": ""},
)
_DEEPSEEK = MTPLayout(
    "model.layers.{}.",
    {"decoder.norm.": "shared_head.norm.", "decoder.layers.0.": ""},
    unused=r"model\.layers\.\d+\.(embed_tokens|shared_head\.head)\.",  # copies of the target's
    layer_config={"first_k_dense_replace": 0},
    masks_first_token=True,
)
_MIMO = MTPLayout(
    "model.mtp_layers.0.",
    {
        "enorm.": "token_layernorm.",
        "hnorm.": "hidden_layernorm.",
        "eh_proj.": "input_proj.",
        "decoder.norm.": "final_layernorm.",
        "decoder.layers.0.": "",
    },
    layer_config={"model_type": "qwen2"},  # MiMo-7B's own code only adds the head to Qwen2.
    hidden_states_first=True,
    masks_first_token=True,
)
_MIMO_V2 = MTPLayout(
    "model.mtp.layers.0.",
    {
        "decoder.norm.": "final_layernorm.",
        "decoder.layers.0.post_attention_layernorm.": "pre_mlp_layernorm.",
        "decoder.layers.0.self_attn.sinks": "self_attn.attention_sink_bias",
        "decoder.layers.0.": "",
    },
    unused=r"model\.mtp\.layers\.[1-9]",  # vLLM repeats the first of its three layers.
    layer_config={"layer_types": ["sliding_attention"], "mlp_layer_types": ["dense"]},
)

# The keys are the `model_type` of a target's text config.
LAYOUTS = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _QWEN),
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite"), _DEEPSEEK),
    "mimo": _MIMO,
    "mimo_v2_flash": _MIMO_V2,
}
_WITHOUT_HEAD = MTPLayout("", {})


def layout_of(target_config: Any) -> MTPLayout:
    return LAYOUTS.get(target_config.model_type, _WITHOUT_HEAD)
