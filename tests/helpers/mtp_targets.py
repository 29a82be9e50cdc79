"""Tiny targets with a random MTP head, in the layouts of the published checkpoints. The names are vLLM's."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from helpers import tiny

_MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, **_MOE}
_ROUTED |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_QWEN_MOE = {"num_experts": 4, "shared_expert_intermediate_size": 16, **_MOE}
_QWEN = {"head_dim": 32, "linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
_QWEN |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention", "full_attention"]}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "partial_rotary_factor": 0.5}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 16}
_LATENT |= {"num_key_value_heads": 4, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
_MIMO_V2 = {"head_dim": 48, "v_head_dim": 32, "num_key_value_heads": 1, "sliding_window": 9, **_ROUTED}
_MIMO_V2 |= {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
# vLLM reads the published config's own keys.
_MIMO_V2 |= {"layernorm_epsilon": 1e-5, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 48}
_MIMO_V2 |= {"swa_v_head_dim": 32, "swa_rope_theta": 1e4, "partial_rotary_factor": 0.334, "sliding_window_size": 8}
_MIMO_V2 |= {"add_swa_attention_sink_bias": True, "hybrid_layer_pattern": [1, 0], "moe_layer_freq": [0, 1]}
_MIMO_V2 |= {"mlp_layer_types": ["dense", "sparse", "dense"]}

# The head's layer, and then its norms for the embedding and the hidden state, its projection and its final norm.
_QWEN_NAMES = ["mtp." + name for name in ("layers.0", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")]
_DEEPSEEK_NAMES = ["model.layers.2" + name for name in ("", ".enorm", ".hnorm", ".eh_proj", ".shared_head.norm")]
_MIMO_PARTS = ("", ".token_layernorm", ".hidden_layernorm", ".input_proj", ".final_layernorm")
_MIMO_V2_NAMES = ["model.mtp.layers.0" + name for name in ("", ".enorm", ".hnorm", ".eh_proj", ".final_layernorm")]

# Each is built with three layers, and the last becomes the head's.
TARGETS = {
    "qwen3-next": ("qwen3_next", _QWEN | _QWEN_MOE, _QWEN_NAMES),
    "qwen3.5": ("qwen3_5_text", _QWEN | {"rope_parameters": _MROPE}, _QWEN_NAMES),
    "qwen3.5-moe": ("qwen3_5_moe_text", _QWEN | _QWEN_MOE | {"rope_parameters": _MROPE}, _QWEN_NAMES),
    "deepseek-v3": ("deepseek_v3", _LATENT | _ROUTED, _DEEPSEEK_NAMES),
    "glm-4.5": (
        "glm4_moe",
        {"head_dim": 32, "attention_bias": True, "use_qk_norm": True, "num_nextn_predict_layers": 1, **_ROUTED},
        _DEEPSEEK_NAMES,
    ),
    "glm-4.7-flash": ("glm4_moe_lite", _LATENT | _ROUTED, _DEEPSEEK_NAMES),
    "mimo": ("qwen2", {"hidden_size": 128}, ["model.mtp_layers.0" + name for name in _MIMO_PARTS]),
    "mimo-v2": ("mimo_v2_flash", _MIMO_V2, _MIMO_V2_NAMES),
}
SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]

_MIMO_CODE = """from transformers import Qwen2Config, Qwen2ForCausalLM


class MiMoConfig(Qwen2Config):
    model_type = "mimo"


class MiMoForCausalLM(Qwen2ForCausalLM):
    config_class = MiMoConfig
"""


def save(folder, name, dtype=torch.float32, **settings):
    """The first shard has none of the head, the second holds it beside the LM head, and the third has its experts."""
    model_type, defaults, (layer, *norms_and_projection) = TARGETS[name]
    model = tiny.model(model_type, **defaults | {"num_hidden_layers": 3} | settings)
    for tensor in model.state_dict().values():  # As initialized, all norms are alike, and all biases are zero.
        if tensor.ndim == 1:
            tensor += 0.2 * torch.randn(tensor.shape)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    stored = load_file(folder / "model.safetensors")
    stored = {key.replace("model.language_model.", "model."): tensor for key, tensor in stored.items()}
    (folder / "model.safetensors").unlink()

    head = {layer + key.removeprefix("model.layers.2"): stored.pop(key) for key in list(stored) if "layers.2." in key}
    size = model.config.hidden_size
    for part in norms_and_projection:
        is_projection = part.endswith(("proj", "fc"))
        head[f"{part}.weight"] = 0.2 * torch.randn(size, 2 * size) if is_projection else 1 + 0.2 * torch.randn(size)
    if layer == "model.layers.2":
        head[f"{layer}.embed_tokens.weight"] = stored["model.embed_tokens.weight"].clone()
        head[f"{layer}.shared_head.head.weight"] = stored["lm_head.weight"].clone()
    if name == "mimo-v2":
        head = {key.replace("post_attention_", "pre_mlp_"): tensor for key, tensor in head.items()}
        head |= {key.replace("layers.0", "layers.1"): tensor.clone() for key, tensor in head.items()}
    write_tensors(folder, {k: v if "correction_bias" in k else v.to(dtype) for k, v in (stored | head).items()}, head)

    config = json.loads((folder / "config.json").read_text())
    config |= {key: config[key][:2] for key in ("layer_types", "mlp_layer_types") if config.get(key)}
    config |= {"num_hidden_layers": 2, "dtype": str(dtype).removeprefix("torch.")}
    if name == "mimo":
        (folder / "mimo.py").write_text(_MIMO_CODE)
        config |= {"model_type": "mimo", "architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
        config["auto_map"] = {"AutoConfig": "mimo.MiMoConfig", "AutoModelForCausalLM": "mimo.MiMoForCausalLM"}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def read_tensors(folder):
    return {key: each.clone() for path in Path(folder).glob("*.safetensors") for key, each in load_file(path).items()}


def write_tensors(folder, tensors, head=None):
    head = head or [key for key in tensors if "mtp" in key or "layers.2." in key]
    shard_of = dict.fromkeys(tensors, SHARDS[0]) | {"lm_head.weight": SHARDS[1]}
    shard_of |= {key: SHARDS[2 if ".experts." in key else 1] for key in head}
    for shard in set(shard_of.values()):
        own = {key: tensor for key, tensor in tensors.items() if shard_of[key] == shard}
        save_file(own, Path(folder, shard), {"format": "pt"})
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))


def edited(source, folder, *removed, **changes):
    shutil.copytree(source, folder)
    write_tensors(folder, {key: each for key, each in read_tensors(source).items() if key not in removed} | changes)
    return str(folder)
