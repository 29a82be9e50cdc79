"""Tree attention over our KV cache. transformers' own model classes call it in place of their attention function."""

import importlib.util
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from draftsmith.models.execution import fall_back
from draftsmith.models.kv_cache import KVCacheSpec

IMPLEMENTATION = "draftsmith"
_PADDING_WORTH_A_CALL = 256  # attending to this many padding tokens costs about as much as one more call


class LengthGroup(NamedTuple):
    """Consecutive sequences of similar length, which attend in one call."""

    slots: slice
    kv_len: int


class DenseMask(NamedTuple):
    """What each token attends to, in the form that SDPA takes."""

    attn_mask: Tensor  # [batch, 1, queries per KV head * query_len, kv_len], of 0 and -inf
    length_groups: Sequence[LengthGroup]  # empty if the whole batch attends in one call


class SparseMask(NamedTuple):
    """What each token attends to, in the form that the Triton kernel takes."""

    seq_lens: Tensor  # [batch]
    tree_mask: Tensor  # [batch, query_len, nodes]
    first_keys: Tensor | None  # [batch, query_len]: where the sliding window begins


class AttentionMetadata(NamedTuple):
    """Where a forward pass writes its tokens, and what each attends to. Layers of one spec share it."""

    batch_indices: Tensor  # [batch, 1]
    cache_positions: Tensor  # [batch, query_len]
    mask: DenseMask | SparseMask


@cache
def has_triton_kernel(device: torch.device) -> bool:
    """Triton comes with torch's CUDA builds for Linux. It needs a C compiler too, which only a launch finds out."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if not (is_nvidia and torch.cuda.get_device_capability(device)[0] >= 8 and importlib.util.find_spec("triton")):
        return False
    try:
        from draftsmith.models.triton_attention import split_kv_attention

        kv_cache = torch.zeros(1, 1, 1, 32, dtype=torch.float16, device=device)
        seq_lens = torch.zeros(1, dtype=torch.long, device=device)
        tree_mask = torch.ones(1, 1, 1, dtype=torch.bool, device=device)
        split_kv_attention(kv_cache[..., :16], kv_cache, seq_lens, tree_mask, None, 1.0, 0.0, None)
    except Exception as error:
        fall_back("The Triton attention kernel failed", error)
        return False
    return True


def group_by_length(kv_lens: Sequence[int]) -> list[LengthGroup]:
    """Split a batch wherever padding would cost more than another call. If one call is best, return no groups."""
    groups: list[LengthGroup] = []
    for slot, kv_len in enumerate(kv_lens):
        if groups:
            last = groups[-1]
            own_padding = last.kv_len - kv_len  # if this sequence is the shorter one
            group_padding = (kv_len - last.kv_len) * (slot - last.slots.start)  # if it is the longer one
            if max(own_padding, group_padding) <= _PADDING_WORTH_A_CALL:
                groups[-1] = LengthGroup(slice(last.slots.start, slot + 1), max(last.kv_len, kv_len))
                continue
        groups.append(LengthGroup(slice(slot, slot + 1), kv_len))
    return groups if len(groups) > 1 else []


def attention_metadata(
    spec: KVCacheSpec, seq_lens: Tensor, tree_mask: Tensor, kv_len: int, length_groups: Sequence[LengthGroup] = ()
) -> AttentionMetadata:
    """Let each new token attend to its sequence's cached tokens, and to its ancestors in the tree that follows them.

    `tree_mask` is [batch, query_len, nodes]. The new tokens are the last `query_len` nodes.
    """
    seq_lens = seq_lens.to(spec.device)
    tree_mask = tree_mask.to(spec.device)
    batch_size, query_len, num_nodes = tree_mask.shape
    node_positions = seq_lens[:, None] + torch.arange(num_nodes, device=spec.device)
    first_keys = None
    if spec.sliding_window:
        # A node's place in the cache is not its position. Counting along what a token sees gives true distances.
        nodes_seen = tree_mask.cumsum(-1)
        first_keys = (seq_lens[:, None] + nodes_seen[..., -1] - spec.sliding_window).clamp(min=0)
        tree_mask = tree_mask & (nodes_seen[..., -1:] - nodes_seen < spec.sliding_window)
    mask: DenseMask | SparseMask = SparseMask(seq_lens, tree_mask, first_keys)
    if not has_triton_kernel(spec.device):
        key_positions = torch.arange(kv_len, device=spec.device)
        visible = (key_positions < seq_lens[:, None, None]).repeat(1, query_len, 1)
        if first_keys is not None:
            visible &= key_positions >= first_keys[..., None]
        visible.scatter_(2, node_positions[:, None].expand(-1, query_len, -1), tree_mask)
        attn_mask = torch.zeros_like(visible, dtype=spec.dtype).masked_fill_(~visible, -torch.inf)
        mask = DenseMask(attn_mask.repeat(1, spec.num_queries_per_kv, 1)[:, None], length_groups)
    batch_indices = torch.arange(batch_size, device=spec.device)[:, None]
    return AttentionMetadata(batch_indices, node_positions[:, -query_len:], mask)


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    kv_cache: Tensor,
    attn_metadata: AttentionMetadata,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # transformers' name for attention sinks
    **_: Any,
) -> tuple[Tensor, None]:
    """Write the new keys and values into `kv_cache` [batch, KV heads, max_seq_len, kv_head_size], and attend over it.

    The layer's cache is an argument, so that the same compiled code serves every layer.
    """
    batch_size, num_heads, query_len, head_dim = query.shape
    num_kv_heads = key.shape[1]
    new_entries = torch.cat([key, value], -1).transpose(1, 2).to(kv_cache.dtype)
    kv_cache[attn_metadata.batch_indices, :, attn_metadata.cache_positions] = new_entries
    query = query.to(kv_cache.dtype)
    scaling = scaling or head_dim**-0.5
    mask = attn_metadata.mask
    if isinstance(mask, SparseMask):
        return torch.ops.draftsmith.split_kv_attention(query, kv_cache, *mask, scaling, softcap or 0.0, s_aux), None

    # Query heads that share a KV head become more queries of that head, so no key is copied.
    query = query.reshape(batch_size, num_kv_heads, -1, head_dim)
    sinks = None if s_aux is None else s_aux.repeat_interleave(query_len).view(1, num_kv_heads, -1, 1)
    if mask.length_groups:
        outputs = [
            _attention(query[slots], kv_cache[slots], mask.attn_mask[slots, ..., :kv_len], scaling, softcap, sinks)
            for slots, kv_len in mask.length_groups
        ]
        output = torch.cat(outputs)
    else:
        output = _attention(query, kv_cache, mask.attn_mask, scaling, softcap, sinks)
    return output.reshape(batch_size, num_heads, query_len, -1).transpose(1, 2), None


def _attention(
    query: Tensor,
    kv_cache: Tensor,
    attn_mask: Tensor,
    scaling: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    kv_len = attn_mask.shape[-1]
    head_dim = query.shape[-1]
    keys = kv_cache[:, :, :kv_len, :head_dim]
    values = kv_cache[:, :, :kv_len, head_dim:]
    if not softcap and sinks is None:
        return F.scaled_dot_product_attention(query, keys, values, attn_mask, scale=scaling)
    scores = query @ keys.mT * scaling
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + attn_mask
    if sinks is not None:  # a learnt score that takes a share of the attention and adds no value
        scores = torch.cat([scores, sinks.expand(len(scores), -1, -1, -1)], -1)
    return scores.softmax(-1, dtype=torch.float32)[..., :kv_len].to(values.dtype) @ values


AttentionInterface.register(IMPLEMENTATION, tree_attention)
