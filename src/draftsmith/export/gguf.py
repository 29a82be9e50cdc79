"""A Llama model is written as one GGUF file for llama.cpp, and read back from it. No weight is rounded."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType, TokenType
from torch import Tensor
from transformers import AutoModelForCausalLM

from draftsmith.errors import DraftsmithError

logger = logging.getLogger(__name__)

GGUF_FILE = "model.gguf"

# llama.cpp knows each pre-tokenizer by a name. The first of these marks that occurs in its JSON gives that name.
_PRE_TOKENIZERS = {
    r"|\\p{N}{1,3}|": "llama-bpe",
    r"|\\p{N}|": "qwen2",
    '"Digits"': "smollm",
    '"use_regex": true': "gpt-2",
}


def unsupported_gguf_reason(config: Any, tokenizer: Any) -> str | None:
    if config.model_type not in ("llama", "mistral") or config.hidden_act != "silu":
        return f"it is a {config.model_type} model, and only the Llama family is converted"
    if getattr(config, "sliding_window", None):
        return "llama.cpp's Llama has no sliding window"
    rope_type = config.rope_parameters["rope_type"]
    if rope_type in ("dynamic", "longrope"):
        return f"its {rope_type} RoPE changes with the sequence length"
    if not tokenizer.is_fast or not _tokenizer_model(_tokenizer_json(tokenizer)):
        return "its tokenizer is neither byte-level BPE nor SentencePiece BPE"
    return None


def write_gguf(model: Any, tokenizer: Any, path: Path) -> None:
    config = model.config
    rotary = model.model.rotary_emb
    head_dim = 2 * len(rotary.inv_freq)
    rope_theta = config.rope_parameters["rope_theta"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(rope_theta)
    if config.rope_parameters["rope_type"] != "default":
        # Linear, llama3 and YaRN scaling each come to a divisor for every frequency, and one factor on the result.
        unscaled = rope_theta ** -(torch.arange(0, head_dim, 2) / head_dim)
        writer.add_tensor("rope_freqs.weight", (unscaled / rotary.inv_freq.float()).numpy())
        writer.add_rope_scaling_attn_factors(rotary.attention_scaling)
    _add_tokenizer(writer, tokenizer, config.vocab_size)
    for name, weight in _named_weights(model).items():
        _add_weight(writer, name, _permute_for_rope(name, weight.data, (-1, 2, head_dim // 2)).contiguous())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_gguf(path: Path, config: Any, dtype: torch.dtype) -> Any:
    """Return the model that `write_gguf` was given, whose transformers config is `config`."""
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    head_dim = 2 * len(model.model.rotary_emb.inv_freq)
    try:
        stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        for name, weight in _named_weights(model).items():
            values = torch.tensor(gguf.dequantize(stored[name].data, stored[name].tensor_type))
            weight.data.copy_(_permute_for_rope(name, values.view(weight.shape), (-1, head_dim // 2, 2)))
    except (OSError, ValueError, LookupError, RuntimeError) as error:
        raise DraftsmithError(f"{path} is damaged ({error!r}). Export it again.") from error
    return model


def _named_weights(model: Any) -> dict[str, Tensor]:
    """Return the weights under llama.cpp's names. A tied LM head is left out, as llama.cpp expects."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    return {str(names.get_name(name, (".weight", ".bias"))): weight for name, weight in model.named_parameters()}


def _permute_for_rope(name: str, weight: Tensor, head_shape: tuple[int, int, int]) -> Tensor:
    """transformers rotates the two halves of an attention head against each other, and llama.cpp rotates neighbors."""
    is_rotated = ".attn_q." in name or ".attn_k." in name
    return weight.unflatten(0, head_shape).transpose(1, 2).flatten(0, 2) if is_rotated else weight


def _add_weight(writer: gguf.GGUFWriter, name: str, weight: Tensor) -> None:
    """Store a matrix in 16 bits where that loses nothing."""
    if weight.ndim == 2 and torch.equal(weight.half().to(weight.dtype), weight):
        writer.add_tensor(name, weight.half().numpy())
    elif weight.ndim == 2 and torch.equal(weight.bfloat16().to(weight.dtype), weight):
        writer.add_tensor(name, weight.bfloat16().view(torch.uint8).numpy(), raw_dtype=GGMLQuantizationType.BF16)
    else:
        writer.add_tensor(name, weight.float().numpy())


def _tokenizer_json(tokenizer: Any) -> dict[str, Any]:
    return json.loads(tokenizer.backend_tokenizer.to_str())


def _tokenizer_model(tokenizer_json: dict[str, Any]) -> str | None:
    """Return llama.cpp's name for the kind of tokenizer: "llama" for SentencePiece, or "gpt2" for byte-level BPE."""
    if tokenizer_json["model"]["type"] != "BPE":
        return None
    if tokenizer_json["model"]["byte_fallback"]:
        return "llama"
    return "gpt2" if "ByteLevel" in str(tokenizer_json["decoder"]) else None


def _pre_tokenizer(tokenizer_json: dict[str, Any]) -> str:
    stated = json.dumps(tokenizer_json["pre_tokenizer"])
    for mark, name in _PRE_TOKENIZERS.items():
        if mark in stated:
            return name
    logger.warning(
        "llama.cpp does not know this pre-tokenizer, and may split text differently. That does not affect a draft "
        "model, which is given token ids."
    )
    return "default"


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any, vocab_size: int) -> None:
    """llama.cpp refuses a draft model unless it has the target's tokens, and adds BOS just as the target does."""
    tokenizer_json = _tokenizer_json(tokenizer)
    tokenizer_model = _tokenizer_model(tokenizer_json)
    is_sentencepiece = tokenizer_model == "llama"
    added = tokenizer.added_tokens_decoder
    tokens = {token_id: token for token, token_id in tokenizer.get_vocab().items()}

    def token_type(token_id: int) -> TokenType:
        if token_id in added:
            return TokenType.CONTROL if added[token_id].special else TokenType.USER_DEFINED
        if token_id not in tokens:
            return TokenType.UNUSED
        return TokenType.BYTE if is_sentencepiece and re.fullmatch("<0x..>", tokens[token_id]) else TokenType.NORMAL

    token_ids = range(vocab_size)
    writer.add_tokenizer_model(str(tokenizer_model))
    writer.add_token_list([tokens.get(token_id, f"[PAD{token_id}]") for token_id in token_ids])
    writer.add_token_types([token_type(token_id) for token_id in token_ids])
    if is_sentencepiece:
        writer.add_token_scores([-float(token_id) for token_id in token_ids])  # SentencePiece numbers tokens by rank
    else:
        writer.add_tokenizer_pre(_pre_tokenizer(tokenizer_json))
        writer.add_token_merges([" ".join(pair) for pair in tokenizer_json["model"]["merges"]])
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    if tokenizer.eos_token_id is not None:
        writer.add_eos_token_id(tokenizer.eos_token_id)
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)
    writer.add_add_bos_token(tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)
    if isinstance(tokenizer.chat_template, str):
        writer.add_chat_template(tokenizer.chat_template)
