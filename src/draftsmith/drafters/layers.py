"""The modules that drafters are built from. Their weights are named as in Llama, which is what serving engines read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from draftsmith.drafters.config import DrafterConfig

_EXTRA_DIMS = 8  # fused attention kernels want a head_dim that is a multiple of this


class KeysAndValues(NamedTuple):
    keys: Tensor
    values: Tensor

    @classmethod
    def stack(cls, steps: Sequence["KeysAndValues"]) -> "KeysAndValues":
        """Return the `local_kv` in which each query has its own key of each of these steps."""
        return cls(*(torch.stack(parts, 3) for parts in zip(*steps, strict=True)))


class RMSNorm(nn.RMSNorm):
    def __init__(self, config: DrafterConfig, size: int | None = None) -> None:
        super().__init__(size or config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))  # under autocast, the input may be in half precision


class ResidualBlock(nn.Module):
    """The block computes x + SiLU(Ax + b), with A starting at zero."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.linear = nn.Linear(size, size)
        nn.init.zeros_(self.linear.weight)

    def forward(self, x: Tensor) -> Tensor:
        return x + F.silu(self.linear(x))


class MLP(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Attention(nn.Module):
    """Only the projections are here, since training and decoding keep their keys in different ways.

    Inputs are [batch, tokens, input size]. Queries, keys and values are [batch, heads, tokens, head_dim].
    """

    def __init__(self, config: DrafterConfig, input_size: int | None = None, qk_norm: bool = False) -> None:
        super().__init__()
        input_size = input_size or config.hidden_size
        self.head_dim = config.head_dim
        self.q_proj = nn.Linear(input_size, config.num_attention_heads * config.head_dim, bias=False)
        self.k_proj = nn.Linear(input_size, config.num_key_value_heads * config.head_dim, bias=False)
        self.v_proj = nn.Linear(input_size, config.num_key_value_heads * config.head_dim, bias=False)
        self.o_proj = nn.Linear(config.num_attention_heads * config.head_dim, config.hidden_size, bias=False)
        self.q_norm = RMSNorm(config, config.head_dim) if qk_norm else nn.Identity()
        self.k_norm = RMSNorm(config, config.head_dim) if qk_norm else nn.Identity()

    def queries(self, x: Tensor, cos_sin: Tensor) -> Tensor:
        return _apply_rope(self.q_norm(self._split_heads(self.q_proj(x))), cos_sin)

    def keys_and_values(self, x: Tensor, cos_sin: Tensor) -> KeysAndValues:
        keys = _apply_rope(self.k_norm(self._split_heads(self.k_proj(x))), cos_sin)
        return KeysAndValues(keys, self._split_heads(self.v_proj(x)))

    def output(self, attn_output: Tensor) -> Tensor:
        return self.o_proj(attn_output.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, cos_sin: Tensor) -> Tensor:
        """Run causal attention over whole sequences."""
        return self.output(training_attention(self.queries(x, cos_sin), self.keys_and_values(x, cos_sin)))

    def _split_heads(self, projected: Tensor) -> Tensor:
        return projected.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)


class DecoderLayer(nn.Module):
    """Each family runs the attention in its own way, and then calls `residual_and_mlp`."""

    def __init__(self, config: DrafterConfig, input_size: int | None = None, qk_norm: bool = False) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config)
        self.post_attention_layernorm = RMSNorm(config)
        self.self_attn = Attention(config, input_size, qk_norm)
        self.mlp = MLP(config)

    def residual_and_mlp(self, residual: Tensor, attn_output: Tensor) -> Tensor:
        residual = residual + attn_output
        return residual + self.mlp(self.post_attention_layernorm(residual))


def rotary_cos_sin(config: DrafterConfig, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return [length, 2 * head_dim]: each position's cosines, and then its sines with the first half negated."""
    llama_config = LlamaConfig(
        head_dim=config.head_dim,
        rope_parameters=config.rope_parameters,
        max_position_embeddings=config.max_position_embeddings,
    )
    rotary_emb = LlamaRotaryEmbedding(llama_config).to(device)
    cos, sin = rotary_emb(torch.empty(0, dtype=dtype, device=device), torch.arange(length, device=device)[None])
    first_half, second_half = sin[0].chunk(2, -1)
    return torch.cat([cos[0], -first_half, second_half], -1)


def _apply_rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin.unsqueeze(-3).chunk(2, -1)
    return (x * cos + x.roll(x.shape[-1] // 2, -1) * sin).to(x.dtype)


def training_attention(
    queries: Tensor,
    shared_kv: KeysAndValues,
    local_kv: KeysAndValues | None = None,
    attn_mask: Tensor | None = None,
    local_mask: Tensor | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Take one softmax over the keys that all queries share, and over a few keys that are local to each.

    The queries fall into blocks of equal size, and `local_kv` is [batch, KV heads, blocks, local keys, head_dim].
    `attn_mask` is [batch, queries, shared keys]. Without it, attention is causal and the queries are the last tokens.
    `local_mask` is [queries in a block, local keys]. Without it, a query attends to all keys of its block.
    `sinks` is [heads]. Each is the score of one more local key, which has no value.

    A mask over both kinds of key would grow with the square of the length. Instead the local keys become one extra
    shared key, which scores their log-sum-exp and whose value measures the share of the attention that they win.
    """
    keys, values = shared_kv
    batch_size, num_heads, query_len, head_dim = queries.shape
    scale = scale or head_dim**-0.5
    if sinks is not None and not local_kv:
        local_kv = KeysAndValues(*[keys.new_zeros(*keys.shape[:2], query_len, 0, head_dim)] * 2)
    num_queries_per_kv = num_heads // keys.shape[1]
    if local_kv:
        num_blocks = local_kv.keys.shape[2]
        blocks = queries.reshape(batch_size, -1, num_queries_per_kv, num_blocks, query_len // num_blocks, head_dim)
        local_scores = _small_matmul(blocks, local_kv.keys[:, :, None].mT).float() * scale
        if local_mask is not None:
            local_scores = local_scores.masked_fill(~local_mask, -torch.inf)
        if sinks is not None:
            sink_scores = sinks.float().view(-1, num_queries_per_kv, 1, 1, 1).expand(*local_scores.shape[:-1], 1)
            local_scores = torch.cat([local_scores, sink_scores], -1)
        local_probs = local_scores.softmax(-1)[..., : local_kv.keys.shape[3]].to(local_kv.values.dtype)
        local_output = _small_matmul(local_probs, local_kv.values[:, :, None]).reshape(queries.shape)

        extra_score = local_scores.logsumexp(-1).reshape(batch_size, num_heads, query_len, 1) / scale
        coarse = extra_score.detach().bfloat16()  # the kernel may run in 16 bits, so the score goes in as two terms
        score_terms = torch.cat([coarse, extra_score - coarse], -1).to(queries.dtype)
        queries = torch.cat([queries, F.pad(score_terms, (0, _EXTRA_DIMS - 2))], -1)
        keys = F.pad(keys, (0, _EXTRA_DIMS, 1, 0))
        keys[..., 0, head_dim : head_dim + 2] = 1
        values = F.pad(values, (0, _EXTRA_DIMS, 1, 0))
        values[..., 0, head_dim] = 1
        if attn_mask is not None:
            attn_mask = F.pad(attn_mask, (1, 0), value=True)

    keys = keys.repeat_interleave(num_queries_per_kv, 1)
    values = values.repeat_interleave(num_queries_per_kv, 1)
    if attn_mask is None:
        queries = F.pad(queries, (0, 0, keys.shape[2] - query_len, 0))
        output = _sdpa(queries, keys, values, is_causal=True, scale=scale)[:, :, -query_len:]
    else:
        output = _sdpa(queries, keys, values, attn_mask=attn_mask[:, None], scale=scale)
    if local_kv:
        return output[..., :head_dim] + output[..., head_dim, None] * local_output
    return output


def _sdpa(queries: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Tensor:
    """On a CPU, the backward pass is faster in float32 than in bfloat16."""
    if queries.device.type != "cpu":
        return F.scaled_dot_product_attention(queries, keys, values, **options)
    with torch.autocast("cpu", enabled=False):
        return F.scaled_dot_product_attention(queries.float(), keys.float(), values.float(), **options).to(values.dtype)


def _small_matmul(left: Tensor, right: Tensor) -> Tensor:
    """A batched matmul is slow where each left matrix is a single vector."""
    return (left.mT * right).sum(-2, keepdim=True) if left.shape[-2] == 1 else left @ right
