"""Keys and values for a batch whose rows have lengths of their own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class KVCacheSpec:
    """What one layer's attention needs, as observed in a forward pass."""

    heads: int  # key-value heads
    group: int  # query heads for each of those
    width: int  # a key and a value, side by side
    window: int | None
    dtype: torch.dtype
    device: torch.device

    @property
    def bytes_per_token(self) -> int:
        return self.heads * self.width * self.dtype.itemsize


class KVCache:
    """Holds no lengths: the engine does. Whatever lies past a row's length is masked, then overwritten."""

    def __init__(self, shapes: Sequence[KVCacheSpec], rows: int, capacity: int) -> None:
        # Like layers share a tensor, so that one kernel moves the entries of them all.
        # Zeros, because a masked NaN would still poison the softmax.
        blocks = {
            shape: torch.zeros(count, rows, shape.heads, capacity, shape.width, dtype=shape.dtype, device=shape.device)
            for shape, count in Counter(shapes).items()
        }
        unused = {shape: iter(block) for shape, block in blocks.items()}
        self._blocks = list(blocks.values())
        self.layers = [next(unused[shape]) for shape in shapes]  # each [rows, heads, capacity, width]

    def keep_path(self, rows: slice, start: Tensor, path: Tensor) -> None:
        """Closes up the accepted nodes `path` [rows, nodes] of a tree that was written from slot `start`."""
        for block in self._blocks:
            first, nodes = start[:, None].to(block.device), path.to(block.device)
            row = torch.arange(rows.start, rows.stop, device=block.device)[:, None]
            closed_up = torch.arange(nodes.shape[1], device=block.device)
            block[:, row, :, first + closed_up] = block[:, row, :, first + nodes]

    def copy(self, source: int, destination: int, length: int) -> None:
        for block in self._blocks:
            block[:, destination, :, :length] = block[:, source, :, :length]
