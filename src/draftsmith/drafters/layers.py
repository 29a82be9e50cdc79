"""The parts that drafters are built from. Their weights are named as in Llama, which is what serving engines read."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from draftsmith.drafters.config import DrafterConfig

_SPARE_COLUMNS = 8  # fused attention kernels want a head width that is a multiple of this


class Norm(nn.RMSNorm):
    def __init__(self, sizes: DrafterConfig, width: int | None = None) -> None:
        super().__init__(width or sizes.width, sizes.rms_norm_eps)

    def forward(self, x: Tensor) -> Tensor:
        """Under autocast its input may be narrower than its weight."""
        return super().forward(x.to(self.weight.dtype))


class ResidualBlock(nn.Module):
    """x + SiLU(Ax + b), with A starting at zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)
        nn.init.zeros_(self.linear.weight)

    def forward(self, x: Tensor) -> Tensor:
        return x + F.silu(self.linear(x))


class MLP(nn.Module):
    def __init__(self, sizes: DrafterConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(sizes.width, sizes.mlp_width, bias=False)
        self.up_proj = nn.Linear(sizes.width, sizes.mlp_width, bias=False)
        self.down_proj = nn.Linear(sizes.mlp_width, sizes.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Attention(nn.Module):
    """The projections alone, since training and decoding keep their keys in different ways.

    Inputs are [rows, tokens, width], and queries, keys and values [rows, heads, tokens, head width].
    """

    def __init__(self, sizes: DrafterConfig, input_width: int | None = None, normed: bool = False) -> None:
        super().__init__()
        inputs, self.head_width = input_width or sizes.width, sizes.head_width
        self.q_proj = nn.Linear(inputs, sizes.attention_heads * sizes.head_width, bias=False)
        self.k_proj = nn.Linear(inputs, sizes.key_value_heads * sizes.head_width, bias=False)
        self.v_proj = nn.Linear(inputs, sizes.key_value_heads * sizes.head_width, bias=False)
        self.o_proj = nn.Linear(sizes.attention_heads * sizes.head_width, sizes.width, bias=False)
        self.q_norm, self.k_norm = (Norm(sizes, sizes.head_width) if normed else nn.Identity() for _ in range(2))

    def queries(self, x: Tensor, angles: Tensor) -> Tensor:
        return _rotate(self.q_norm(self._heads(self.q_proj(x))), angles)

    def keys_and_values(self, x: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        return _rotate(self.k_norm(self._heads(self.k_proj(x))), angles), self._heads(self.v_proj(x))

    def output(self, mixed: Tensor) -> Tensor:
        return self.o_proj(mixed.transpose(1, 2).flatten(2))

    def causal(self, x: Tensor, angles: Tensor) -> Tensor:
        """Over whole rows."""
        return self.output(attend_in_training(self.queries(x, angles), *self.keys_and_values(x, angles)))

    def _heads(self, projected: Tensor) -> Tensor:
        return projected.unflatten(-1, (-1, self.head_width)).transpose(1, 2)


class DecoderLayer(nn.Module):
    """Each family feeds the attention in its own way, and then calls `finish`."""

    def __init__(self, sizes: DrafterConfig, input_width: int | None = None, normed: bool = False) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = Norm(sizes), Norm(sizes)
        self.self_attn, self.mlp = Attention(sizes, input_width, normed), MLP(sizes)

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        residual = residual + attended
        return residual + self.mlp(self.post_attention_layernorm(residual))


def rotary_cos_sin(sizes: DrafterConfig, length: int, like: Tensor) -> Tensor:
    """[length, 2 * head width]: for each position its cosines, then its sines with the first half negated."""
    config = LlamaConfig(head_dim=sizes.head_width, rope_parameters=sizes.rope, max_position_embeddings=sizes.context)
    cos, sin = LlamaRotaryEmbedding(config).to(like.device)(like, torch.arange(length, device=like.device)[None])
    first, second = sin[0].chunk(2, -1)
    return torch.cat([cos[0], -first, second], -1)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.unsqueeze(-3).chunk(2, -1)
    return (x * cos + x.roll(x.shape[-1] // 2, -1) * sin).to(x.dtype)


def attend_in_training(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    own: tuple[Tensor, Tensor] | None = None,
    visible: Tensor | None = None,
    own_visible: Tensor | None = None,
) -> Tensor:
    """One softmax over the keys that all queries share, and over a few that are each query's `own`.

    The queries fall into equal groups, and `own` holds keys and values [rows, heads, groups, count, head width].
    `visible` is [rows, queries, keys]. Without it the queries stand at the last keys' places, and look back.
    `own_visible` is [queries in a group, count]. Without it a query sees all of its group's keys.

    A mask over both kinds of key would grow with the square of the length. Instead the own keys become one
    extra shared key, scored at their log-sum-exp, whose value measures the share of attention that they win.
    """
    rows, heads, count, width = queries.shape
    scale, group = width**-0.5, heads // keys.shape[1]
    if own:
        grouped = queries.reshape(rows, -1, group, own[0].shape[2], count // own[0].shape[2], width)
        scores = _small_product(grouped, own[0][:, :, None].mT).float() * scale
        scores = scores if own_visible is None else scores.masked_fill(~own_visible, -torch.inf)
        among_own = _small_product(scores.softmax(-1).to(own[1].dtype), own[1][:, :, None]).reshape(queries.shape)
        total = scores.logsumexp(-1).reshape(rows, heads, count, 1) / scale
        coarse = total.detach().bfloat16()  # the kernel may run in 16 bits, so the score goes in as two terms
        terms = torch.cat([coarse, total - coarse], -1).to(queries.dtype)
        queries = torch.cat([queries, F.pad(terms, (0, _SPARE_COLUMNS - 2))], -1)
        keys, values = (F.pad(shared, (0, _SPARE_COLUMNS, 1, 0)) for shared in (keys, values))
        keys[..., 0, width : width + 2] = values[..., 0, width] = 1
        visible = None if visible is None else F.pad(visible, (1, 0), value=True)
    keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
    if visible is None:
        queries = F.pad(queries, (0, 0, keys.shape[2] - count, 0))
        mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale)[:, :, -count:]
    else:
        mixed = F.scaled_dot_product_attention(queries, keys, values, visible[:, None], scale=scale)
    return mixed[..., :width] + mixed[..., width, None] * among_own if own else mixed


def _small_product(left: Tensor, right: Tensor) -> Tensor:
    """A batched matmul is slow where each matrix is a single row."""
    return (left.mT * right).sum(-2, keepdim=True) if left.shape[-2] == 1 else left @ right
