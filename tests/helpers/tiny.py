"""Tiny random models and tokenizers, made without a network."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from draftsmith.config.recipe import DrafterSettings, RuntimeSettings, SamplingParams
from draftsmith.drafters.families import FAMILIES
from draftsmith.drafters.families.draft_model import DraftModel
from draftsmith.drafters.trainable import DrafterInitArgs
from draftsmith.engine.engine import Engine
from draftsmith.engine.policy import PolicySpec
from draftsmith.engine.speculative_config import autoregressive_config, speculative_config
from draftsmith.models.hardware import choose_hardware
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
BOS, START, END = range(3)
VOCAB = 100
GREEDY = SamplingParams()


def hardware(**settings):
    return choose_hardware(RuntimeSettings(**{"device": "cpu", "dtype": "float32", "threads": 1} | settings))


def tokenizer(template=CHATML, reverse=False):
    """One token for each printable ASCII character; it adds BOS unless told not to."""
    characters = [chr(code) for code in range(32, 127)] + ["\n"]
    tokens = ["<|bos|>", "<|start|>", "<|end|>", "<|unk|>", *(characters[::-1] if reverse else characters)]
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "<|unk|>"))
    core.pre_tokenizer = pre_tokenizers.FixedLength(1)
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<|bos|>",
        eos_token="<|end|>",
        unk_token="<|unk|>",
        extra_special_tokens=["<|start|>"],
        chat_template=template,
    )


def model(family="llama", seed=0, **settings):
    """Its weights are large enough that the output depends on the context."""
    defaults = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **defaults | settings)).eval()


def noisy_copy(original, noise=0.02):
    """A draft that is often right and often wrong."""
    copy = AutoModelForCausalLM.from_config(type(original.config).from_dict(original.config.to_dict()))
    torch.manual_seed(1)
    copy.load_state_dict({k: v.cpu() + noise * torch.randn(v.shape) for k, v in original.state_dict().items()})
    return copy.to(original.device).eval()


def wrap(transformers_model, **settings):
    return LanguageModel(transformers_model, hardware(**settings))


def draft_model(transformers_model, **settings):
    return DraftModel(wrap(transformers_model, **settings))


def feature_drafter(family, target, scramble=True, **sizes):
    """Untrained, with the first `vocab_size` tokens. Scrambled, no weight is zero and every path matters."""
    spec = SimpleNamespace(config=target.config, num_layers=target.config.num_hidden_layers)
    spec.base = str(Path(__file__).parent)  # a folder without weights, and so without an MTP head
    spec.tokenizer = SimpleNamespace(mask_token_id=None)
    sizes = {
        key: value
        for key, value in ({"depth": 3, "markov_rank": 4, "selector_rank": 4} | sizes).items()
        if key in FAMILIES[family].options
    }
    torch.manual_seed(0)
    drafter = FAMILIES[family].create(
        target, DrafterInitArgs(DrafterSettings(**sizes), spec, None, lambda: torch.zeros(VOCAB))
    )
    if scramble:
        for weight in drafter.parameters():
            weight.data += 0.1 * torch.randn(weight.shape).to(weight)
    return drafter


def engine(target, drafter=None, policy=None, sampling=GREEDY, batch_size=1, stop_ids=()):
    config = (
        speculative_config(PolicySpec.parse(policy), drafter, sampling) if drafter else autoregressive_config(sampling)
    )
    return Engine(target, stop_ids, config, drafter, batch_size)


def reference_greedy(transformers_model, prompt, count, stop_ids=None):
    ids = torch.tensor([prompt], device=transformers_model.device)
    output = transformers_model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, eos_token_id=stop_ids
    )
    return output[0, len(prompt) :].tolist()


def save(folder, template=CHATML, reverse=False, **settings):
    model(**settings).save_pretrained(folder)
    tokenizer(template, reverse).save_pretrained(folder)
    return str(folder)


def forbid_loading(monkeypatch):
    monkeypatch.setattr(ModelSpec, "load", lambda *args, **kwargs: pytest.fail("weights were loaded"))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **settings}}


_WINDOW = {"sliding_window": 6}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], **_WINDOW}
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 16}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 12}
_LATENT |= {"num_key_value_heads": 4, "first_k_dense_replace": 3}

# Windows and original RoPE lengths are short, so that every test decodes past them.
ARCHITECTURES = {
    "llama": ("llama", {}),
    "llama-linear": ("llama", _rope("linear", factor=4.0)),
    "llama-llama3": ("llama", _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_SCALED)),
    "llama-yarn": ("llama", _rope("yarn", **_SCALED) | {"max_position_embeddings": 64}),
    "llama-dynamic": ("llama", _rope("dynamic", factor=2.0)),
    "mistral": ("mistral", _WINDOW),
    "qwen2": ("qwen2", {"use_sliding_window": True, **_MIXED}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3-moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    "gemma2": ("gemma2", {"head_dim": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0, **_MIXED}),
    "gemma3": ("gemma3_text", {"head_dim": 8, **_MIXED}),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 8, **_MIXED}),
    "gpt-neox": ("gpt_neox", {}),
    "gpt2": ("gpt2", {}),
    # The source names none of these.
    "cohere": ("cohere", {"logit_scale": 0.5}),
    "granite": ("granite", {"logits_scaling": 2.0, "attention_multiplier": 0.3}),
    "olmo2": ("olmo2", {}),
    "phi3": ("phi3", _WINDOW),
    "opt": ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.2}),
    "deepseek-v3": ("deepseek_v3", _LATENT),
}

_HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3}
_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 6, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 8}
_MROPE = _rope("default", mrope_section=[2, 1, 1], partial_rotary_factor=0.5)

# One of each kind of recurrent layer.
RECURRENT = {
    "qwen3.5": ("qwen3_5_text", {"head_dim": 16, **_HYBRID, **_DELTA, **_MROPE}),
    "kimi-linear": (
        "kimi_linear",
        {"linear_head_dim": 8, "linear_num_heads": 4, **_HYBRID, **_LATENT, "mlp_layer_types": ["dense"] * 3},
    ),
    "falcon-h1": ("falcon_h1", {"mamba_d_ssm": 32, "mamba_d_head": 8, **_MAMBA}),  # Each layer also attends.
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16}),
}

# Chunks and sparse budgets are short too.
ON_TRANSFORMERS_CACHE = {
    "llama4": (
        "llama4_text",
        {"attention_chunk_size": 6, "moe_layers": [], "intermediate_size_mlp": 64, "head_dim": 8},
    ),
    "deepseek-v3.2": ("deepseek_v32", {"index_topk": 8, "index_head_dim": 16, "index_n_heads": 16, **_LATENT}),
    "mamba": ("mamba", {}),
    "minimax-01": ("minimax", {"num_local_experts": 2, "head_dim": 8, "block_size": 4}),  # It has its own cache class.
    "gpt-neo": ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 6}),
}

UNDECODABLE = {"family": "openai-gpt"}  # It has no cache at all.

POLICIES = [
    "chain:1",
    "chain:4",
    "chain:6,confidence=0.08",
    "chains:3x2",
    "fixed:3x2x1",
    "paths:0/1/2/0.0/1.0/1.1/1.1.0",
    "tree:12",
    "tree:8,confidence=0.02",
    "dyspec:6",
    "tree:6,lookup=3",
    "chain:2,lookup=4",
    "tree:6,depth=2,context=8,suffix=4",
]


def architecture(name, **changes):
    family, settings = (ARCHITECTURES | RECURRENT | ON_TRANSFORMERS_CACHE)[name]
    built = model(family, **settings | changes)
    for key, weight in built.named_parameters():  # As initialized, a recurrent state forgets within a few tokens.
        if key.endswith("A_log"):
            weight.data.uniform_(-4, -2)
        elif key.endswith("dt_bias"):
            weight.data.uniform_(-1, 0)
        elif "conv" in key or key.endswith("in_proj.weight"):
            weight.data.normal_(0, 0.3)
    return built


def ragged_prompts(lengths=(1, 3, 19, 8, 12)):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(VOCAB, (length,), generator=generator).tolist() for length in lengths]
