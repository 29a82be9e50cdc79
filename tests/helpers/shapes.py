"""The shapes of some published targets, whole or scaled down."""

from transformers import AutoConfig

_QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_DELTA = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}

# Qwen3-8B, Qwen3-30B-A3B, Llama 3 70B and Qwen3.5-9B, each with its hidden size, MLP size, layers and KV heads.
SHAPES = {
    "8B": ("qwen3", (4096, 12288, 36, 8), _QWEN3),
    "30B MoE": ("qwen3_moe", (2048, 6144, 48, 4), _QWEN3 | _EXPERTS),
    "70B": ("llama", (8192, 28672, 80, 8), {"vocab_size": 128256, "num_attention_heads": 64, "head_dim": 128}),
    "hybrid": (
        "qwen3_5_text",
        (4096, 12288, 32, 4),
        {"vocab_size": 248320, "num_attention_heads": 16, "head_dim": 256, **_DELTA},
    ),
}


def config(name, scale=1):
    """`scale` is a square. Each size is divided by it, so that the bytes of a matrix are divided by its square."""
    model_type, sizes, others = SHAPES[name]
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_key_value_heads")
    settings = dict(zip(keys, sizes, strict=True)) | others
    for key in settings:
        settings[key] //= scale if key.endswith("_size") else round(scale**0.5) if "head" in key else 1
    return AutoConfig.for_model(
        model_type, **settings, max_position_embeddings=32768, bos_token_id=None, eos_token_id=None
    )
