"""Tree attention over our KV cache. transformers' own model classes call it in place of their attention function."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from draftsmith.models.kv_cache import KVCacheSpec

IMPLEMENTATION = "draftsmith"
_PADDING_WORTH_A_CALL = 256  # attending to this many padding tokens costs about as much as one more call


class LengthGroup(NamedTuple):
    """Consecutive sequences of similar length, which attend in one call."""

    slots: slice
    kv_len: int


class AttentionMetadata(NamedTuple):
    """Where a forward pass writes its tokens, and what each attends to. Layers of one spec share it."""

    batch_indices: Tensor  # [batch, 1]
    cache_positions: Tensor  # [batch, query_len]
    attn_mask: Tensor  # [batch, 1, queries per KV head * query_len, kv_len], of 0 and -inf
    length_groups: Sequence[LengthGroup]  # empty if the whole batch attends in one call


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
    key_positions = torch.arange(kv_len, device=spec.device)
    node_positions = seq_lens[:, None] + key_positions[:num_nodes]
    visible = (key_positions < seq_lens[:, None, None]).repeat(1, query_len, 1)
    visible.scatter_(2, node_positions[:, None].expand(-1, query_len, -1), tree_mask)
    if spec.sliding_window and spec.sliding_window < kv_len:
        # A node's place in the cache is not its position. Counting along what a token sees gives true distances.
        positions = visible.cumsum(-1)
        visible &= positions[..., -1:] - positions < spec.sliding_window
    attn_mask = torch.zeros_like(visible, dtype=spec.dtype).masked_fill_(~visible, -torch.inf)
    return AttentionMetadata(
        batch_indices=torch.arange(batch_size, device=spec.device)[:, None],
        cache_positions=node_positions[:, -query_len:],
        attn_mask=attn_mask.repeat(1, spec.num_queries_per_kv, 1)[:, None],
        length_groups=length_groups,
    )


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
    # Query heads that share a KV head become more queries of that head, so no key is copied.
    query = query.reshape(batch_size, num_kv_heads, -1, head_dim).to(kv_cache.dtype)
    sinks = None if s_aux is None else s_aux.repeat_interleave(query_len).view(1, num_kv_heads, -1, 1)
    attn_mask = attn_metadata.attn_mask
    if attn_metadata.length_groups:
        outputs = [
            _attention(query[slots], kv_cache[slots], attn_mask[slots, ..., :kv_len], scaling, softcap, sinks)
            for slots, kv_len in attn_metadata.length_groups
        ]
        output = torch.cat(outputs)
    else:
        output = _attention(query, kv_cache, attn_mask, scaling, softcap, sinks)
    return output.reshape(batch_size, num_heads, query_len, -1).transpose(1, 2), None


def _attention(
    query: Tensor,
    kv_cache: Tensor,
    attn_mask: Tensor,
    scaling: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    kv_len = attn_mask.shape[-1]
    head_dim = query.shape[-1]
    keys = kv_cache[:, :, :kv_len, :head_dim]
    values = kv_cache[:, :, :kv_len, head_dim:]
    if not softcap and sinks is None:
        return F.scaled_dot_product_attention(query, keys, values, attn_mask, scale=scaling)
    scores = query @ keys.mT * (scaling or head_dim**-0.5)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + attn_mask
    if sinks is not None:  # a learnt score that takes a share of the attention and adds no value
        scores = torch.cat([scores, sinks.expand(len(scores), -1, -1, -1)], -1)
    return scores.softmax(-1, dtype=torch.float32)[..., :kv_len].to(values.dtype) @ values


AttentionInterface.register(IMPLEMENTATION, tree_attention)
