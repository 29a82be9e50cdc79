"""The KV cache: one slot for each sequence of the batch, all of the same length.

The slots of a sliding-window layer may be shorter than a sequence. They are then ring buffers.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class KVCacheSpec:
    """What one attention layer needs from the cache."""

    num_kv_heads: int
    num_queries_per_kv: int
    kv_head_size: int  # a head's key and value are stored side by side
    sliding_window: int | None
    dtype: torch.dtype
    device: torch.device

    def cache_len(self, max_seq_len: int, max_tree_nodes: int) -> int:
        """Beside a sliding window there must be room for a tree, and for the token by which a draft model is ahead."""
        return min(max_seq_len, self.sliding_window + max_tree_nodes + 1) if self.sliding_window else max_seq_len

    def num_bytes(self, max_seq_len: int, max_tree_nodes: int) -> int:
        return self.cache_len(max_seq_len, max_tree_nodes) * self.num_kv_heads * self.kv_head_size * self.dtype.itemsize


class KVCache:
    """The caller keeps the sequence lengths. Whatever lies past a sequence's length is masked, then overwritten."""

    def __init__(
        self, specs: Mapping[int, KVCacheSpec], max_batch_size: int, max_seq_len: int, max_tree_nodes: int
    ) -> None:
        # Layers of one spec share a tensor, so that one kernel moves the entries of them all.
        self._groups: list[Tensor] = []
        unassigned = {}
        for spec, num_layers in Counter(specs.values()).items():
            cache_len = spec.cache_len(max_seq_len, max_tree_nodes)
            shape = (num_layers, max_batch_size, spec.num_kv_heads, cache_len, spec.kv_head_size)
            group = torch.zeros(shape, dtype=spec.dtype, device=spec.device)  # a masked NaN would spoil the softmax
            self._groups.append(group)
            unassigned[spec] = iter(group)
        # Each is [batch, KV heads, cache_len, kv_head_size].
        self.layers = {layer_id: next(unassigned[spec]) for layer_id, spec in specs.items()}

    def commit(self, slots: slice, seq_lens: Tensor, path: Tensor, is_chain: bool) -> None:
        """Compact the entries of the accepted nodes, so that they follow the sequence's earlier tokens."""
        if is_chain:  # they already lie in order
            return
        for group in self._groups:
            tree_start = seq_lens[:, None].to(group.device)
            slot_ids = torch.arange(slots.start, slots.stop, device=group.device)[:, None]
            sources = tree_start + path.to(group.device)
            destinations = tree_start + torch.arange(path.shape[1], device=group.device)
            cache_len = group.shape[3]
            group[:, slot_ids, :, destinations % cache_len] = group[:, slot_ids, :, sources % cache_len]

    def copy_sequence(self, source: int, destination: int, seq_len: int) -> None:
        for group in self._groups:
            group[:, destination, :, :seq_len] = group[:, source, :, :seq_len]
