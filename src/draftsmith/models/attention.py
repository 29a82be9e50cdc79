"""Tree attention over our KV cache. transformers' own model classes call it in place of their attention function."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from draftsmith.models.attention_metadata import AttentionMetadata
from draftsmith.models.latent_attention import over_latents

IMPLEMENTATION = "draftsmith"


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
    """Write the new keys and values into `kv_cache` [batch, KV heads, length, kv_head_size], and attend over it.

    The layer's cache is an argument, so that the same compiled code serves every layer.
    A query that is wider than the key is multiplied with the value too, as latent attention needs.
    """
    batch_size, num_heads, query_len, head_dim = query.shape
    num_kv_heads = key.shape[1]
    key_size = key.shape[-1]
    kv_cache = _write(kv_cache, torch.cat([key, value], -1).transpose(1, 2).to(kv_cache.dtype), attn_metadata)
    query = query.to(kv_cache.dtype)
    scaling = scaling or head_dim**-0.5
    attn_mask = attn_metadata.attn_mask
    # Query heads that share a KV head become more queries of that head, so no key is copied.
    query = query.reshape(batch_size, num_kv_heads, -1, head_dim)
    sinks = None if s_aux is None else s_aux.repeat_interleave(query_len).view(1, num_kv_heads, -1, 1)

    def attend(slots: slice, kv_len: int) -> Tensor:
        keys = kv_cache[slots, :, :kv_len, :head_dim]
        values = kv_cache[slots, :, :kv_len, key_size:]
        return _attention(query[slots], keys, values, attn_mask[slots, ..., :kv_len], scaling, softcap, sinks)

    if attn_metadata.length_groups:
        output = torch.cat([attend(*group) for group in attn_metadata.length_groups])
    else:
        output = attend(slice(None), attn_mask.shape[-1])
    return output.reshape(batch_size, num_heads, query_len, -1).transpose(1, 2), None


def _write(kv_cache: Tensor, new_entries: Tensor, metadata: AttentionMetadata) -> Tensor:
    """Write `new_entries` [batch, query_len, KV heads, kv_head_size], and return the cache to attend over."""
    sequences = metadata.batch_indices
    if metadata.unrolling is None:
        kv_cache[sequences, :, metadata.cache_indices] = new_entries
        return kv_cache
    unrolled = torch.cat([kv_cache[sequences, :, metadata.unrolling.oldest_first], new_entries], 1)
    kv_cache[sequences, :, metadata.cache_indices] = unrolled[sequences, metadata.unrolling.kept]
    return unrolled.transpose(1, 2)


def _attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    attn_mask: Tensor,
    scaling: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    if not softcap and sinks is None:
        return F.scaled_dot_product_attention(query, keys, values, attn_mask, scale=scaling)
    scores = query @ keys.mT * scaling
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + attn_mask
    if sinks is not None:  # a learnt score that takes a share of the attention and adds no value
        scores = torch.cat([scores, sinks.expand(len(scores), -1, -1, -1)], -1)
    return scores.softmax(-1, dtype=torch.float32)[..., : keys.shape[2]].to(values.dtype) @ values


AttentionInterface.register(IMPLEMENTATION, over_latents(tree_attention))
