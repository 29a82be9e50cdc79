"""A Llama model as one GGUF file, for llama.cpp. No weight is rounded."""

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

GGUF = "model.gguf"

# llama.cpp knows each way of splitting text by a name. The first of these marks in the tokenizer's rules picks it.
_SPLITTERS = {r"|\\p{N}{1,3}|": "llama-bpe", r"|\\p{N}|": "qwen2", '"Digits"': "smollm", '"use_regex": true': "gpt-2"}


def gguf_obstacle(config: Any, tokenizer: Any) -> str | None:
    if config.model_type not in ("llama", "mistral") or config.hidden_act != "silu":
        return f"it is a {config.model_type} model, and only the Llama family is converted"
    if getattr(config, "sliding_window", None):
        return "llama.cpp's Llama has no sliding window"
    if (rope := config.rope_parameters["rope_type"]) in ("dynamic", "longrope"):
        return f"its {rope} RoPE changes with the length of the text"
    if not _tokenizer_kind(_rules(tokenizer)):
        return "its tokenizer is neither byte-level BPE nor SentencePiece BPE"
    return None


def write_gguf(model: Any, tokenizer: Any, path: Path) -> None:
    config, rotary = model.config, model.model.rotary_emb
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    head_width = 2 * len(rotary.inv_freq)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(head_width)
    writer.add_rope_freq_base(theta := config.rope_parameters["rope_theta"])
    if config.rope_parameters["rope_type"] != "default":
        # Linear, llama3 and YaRN scaling each come to a divisor for every frequency, and one factor on the result.
        unscaled = theta ** -(torch.arange(0, head_width, 2) / head_width)
        writer.add_tensor("rope_freqs.weight", (unscaled / rotary.inv_freq.float()).numpy())
        writer.add_rope_scaling_attn_factors(rotary.attention_scaling)
    _add_tokenizer(writer, tokenizer, config.vocab_size)
    for name, weight in _weights(model).items():
        weight = _reorder(name, weight.data, (-1, 2, head_width // 2)).contiguous()
        if weight.ndim == 2 and torch.equal(weight.half().to(weight.dtype), weight):
            writer.add_tensor(name, weight.half().numpy())
        elif weight.ndim == 2 and torch.equal(weight.bfloat16().to(weight.dtype), weight):
            writer.add_tensor(name, weight.bfloat16().view(torch.uint8).numpy(), raw_dtype=GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_gguf(path: Path, config: Any, dtype: torch.dtype) -> Any:
    """The model that `write_gguf` was given. `config` is that model's."""
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    pairs = len(model.model.rotary_emb.inv_freq)
    try:
        stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        for name, weight in _weights(model).items():
            values = torch.tensor(gguf.dequantize(stored[name].data, stored[name].tensor_type))
            weight.data.copy_(_reorder(name, values.view(weight.shape), (-1, pairs, 2)))
    except (OSError, ValueError, LookupError, RuntimeError) as error:
        raise DraftsmithError(f"{path} is damaged ({error!r}). Export it again.") from error
    return model


def _weights(model: Any) -> dict[str, Tensor]:
    """Under llama.cpp's names. A tied head is not listed, and llama.cpp then uses the embeddings."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    return {str(names.get_name(name, (".weight", ".bias"))): weight for name, weight in model.named_parameters()}


def _reorder(name: str, weight: Tensor, heads: tuple[int, int, int]) -> Tensor:
    """transformers rotates a head's two halves against each other, and llama.cpp rotates neighbours."""
    is_rotated = ".attn_q." in name or ".attn_k." in name
    return weight.unflatten(0, heads).transpose(1, 2).flatten(0, 2) if is_rotated else weight


def _rules(tokenizer: Any) -> dict[str, Any]:
    return json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {"model": {"type": None}}


def _tokenizer_kind(rules: dict[str, Any]) -> str | None:
    if rules["model"]["type"] != "BPE":
        return None
    return "llama" if rules["model"]["byte_fallback"] else "gpt2" if "ByteLevel" in str(rules["decoder"]) else None


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any, size: int) -> None:
    """llama.cpp refuses a draft unless its tokens, and whether it adds BOS, are the target's."""
    rules, added = _rules(tokenizer), tokenizer.added_tokens_decoder
    kind, known = _tokenizer_kind(rules), {index: token for token, index in tokenizer.get_vocab().items()}

    def token_type(index: int) -> TokenType:
        if index in added:
            return TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
        if index not in known:
            return TokenType.UNUSED
        return TokenType.BYTE if kind == "llama" and re.fullmatch("<0x..>", known[index]) else TokenType.NORMAL

    writer.add_tokenizer_model(str(kind))
    writer.add_token_list([known.get(index, f"[PAD{index}]") for index in range(size)])
    writer.add_token_types([token_type(index) for index in range(size)])
    if kind == "llama":
        writer.add_token_scores([-float(index) for index in range(size)])  # SentencePiece numbers them by rank
    else:
        splitting = json.dumps(rules["pre_tokenizer"])
        splitter = next((name for mark, name in _SPLITTERS.items() if mark in splitting), "default")
        if splitter == "default":
            logger.warning("llama.cpp may split text otherwise than this tokenizer. A draft never has to split any.")
        writer.add_tokenizer_pre(splitter)
        writer.add_token_merges([" ".join(pair) for pair in rules["model"]["merges"]])
    for role in ("bos", "eos", "unk"):
        if (index := getattr(tokenizer, f"{role}_token_id")) is not None:
            getattr(writer, f"add_{role}_token_id")(index)
    writer.add_add_bos_token(tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)
    if isinstance(tokenizer.chat_template, str):
        writer.add_chat_template(tokenizer.chat_template)
