"""A drafter's own keys and values while it decodes, in the same kind of cache as the target's."""

import torch
from torch import Tensor

from draftsmith.drafters.base import AcceptedTokens, CacheConfig
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.layers import Attention, rotary_cos_sin
from draftsmith.drafters.tree import batched_index
from draftsmith.models.attention import attend, visibility
from draftsmith.models.kv_cache import KVCache, KVCacheSpec
from draftsmith.models.language_model import causal_mask


class DraftKVCache:
    """For one attention layer. `spare` slots follow each row's capacity."""

    def __init__(
        self, attention: Attention, sizes: DrafterConfig, room: CacheConfig, spare: int = 0, layer: int = 0
    ) -> None:
        like, group = attention.o_proj.weight, sizes.attention_heads // sizes.key_value_heads
        self._attention, width, window = attention, 2 * sizes.head_width, sizes.window(layer)
        self._shape = KVCacheSpec(sizes.key_value_heads, group, width, window, like.dtype, like.device)
        self._cache = KVCache([self._shape], room.rows, room.capacity + spare)
        self._angles = rotary_cos_sin(sizes, room.capacity + spare, like)
        self.copy = self._cache.copy

    def keep(self, inputs: Tensor, reading: AcceptedTokens) -> None:
        """Writes the keys and values of accepted text, over whatever drafting left in their slots."""
        slots = reading.start[:, None] + torch.arange(inputs.shape[1], device=inputs.device)
        entries = torch.cat(self._attention.keys_and_values(inputs, self._angles[slots]), -1).transpose(1, 2)
        self._cache.layers[0][reading.rows][torch.arange(len(slots), device=slots.device)[:, None], :, slots] = entries

    def keep_and_attend(self, inputs: Tensor, reading: AcceptedTokens) -> Tensor:
        """As `keep`, and gives the attention's output [rows, 1, width] at the last of that text."""
        sees = causal_mask(len(inputs), inputs.shape[1], inputs.device)
        return batched_index(
            self.attend(inputs, reading.rows, reading.span, reading.start, sees), reading.count[:, None] - 1
        )

    def attend(
        self, inputs: Tensor, rows: slice, span: int, start: Tensor, sees: Tensor, depths: Tensor | None = None
    ) -> Tensor:
        """Writes and attends from the last nodes of a tree that follows `start` slots, as the target does.

        `sees` is [rows, width, nodes]. Unless `depths` is given, a node lies as deep as the nodes it sees.
        """
        angles = self._angles[start[:, None] + (sees.sum(-1) - 1 if depths is None else depths)]
        mixed, _ = attend(
            self._attention,
            self._attention.queries(inputs, angles),
            *self._attention.keys_and_values(inputs, angles),
            attention_mask=None,
            entries=self._cache.layers[0][rows],
            visible=visibility(start, sees, span, self._shape, ()),
        )
        return self._attention.o_proj(mixed.flatten(2))
