"""Our attention function, which transformers' own model classes call in place of theirs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from draftsmith.models.kv_cache import KVCacheSpec

IMPLEMENTATION = "draftsmith"
_SLOTS_WORTH_A_CALL = 256

Run = tuple[int, int, int]  # its first row, the row after its last, and its span


class AttentionMetadata(NamedTuple):
    """Where a pass writes its tokens and what each sees. Layers of one shape share it."""

    rows: Tensor  # [rows, 1]
    slots: Tensor  # [rows, width]
    bias: Tensor  # [rows, 1, group * width, span]: 0 or -inf
    runs: tuple[Run, ...]  # if any, attention goes through these in turn


def runs_of_like_length(lengths: Sequence[int]) -> tuple[Run, ...]:
    """Splits consecutive rows wherever padding them to one length would cost more than another call."""
    runs: list[Run] = []
    for row, length in enumerate(lengths):
        first, _, span = runs[-1] if runs else (0, 0, length)
        if runs and max(span - length, (length - span) * (row - first)) <= _SLOTS_WORTH_A_CALL:
            runs[-1] = first, row + 1, max(span, length)
        else:
            runs.append((row, row + 1, length))
    return tuple(runs) if len(runs) > 1 else ()


def visibility(
    start: Tensor, ancestors: Tensor, span: int, shape: KVCacheSpec, runs: tuple[Run, ...]
) -> AttentionMetadata:
    """New tokens see their row's first `start` slots and, of the nodes after those, their ancestors.

    `ancestors` is [rows, width, nodes]. The new tokens are the last `width` nodes.
    """
    start, ancestors = start.to(shape.device), ancestors.to(shape.device)
    rows, width, nodes = ancestors.shape
    columns = torch.arange(span, device=shape.device)
    slots = start[:, None] + columns[:nodes]
    visible = (columns < start[:, None, None]).repeat(1, width, 1)
    visible.scatter_(2, slots[:, None].expand(-1, width, -1), ancestors)
    if shape.window and shape.window < span:
        # A node's slot is not its position. Counting along what a token sees gives true distances.
        positions = visible.cumsum(-1)
        visible &= positions[..., -1:] - positions < shape.window
    bias = torch.zeros_like(visible, dtype=shape.dtype).masked_fill_(~visible, -torch.inf)
    row_index = torch.arange(rows, device=shape.device)[:, None]
    return AttentionMetadata(row_index, slots[:, -width:], bias.repeat(1, shape.group, 1)[:, None], runs)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    entries: Tensor,
    visible: AttentionMetadata,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Writes this pass into `entries` [rows, heads, capacity, key + value], then attends over them.

    The layer's cache comes in as an argument, so compiled code serves every layer.
    """
    rows, query_heads, width, key_width = query.shape
    entries[visible.rows, :, visible.slots] = torch.cat([key, value], -1).transpose(1, 2).to(entries.dtype)
    # Query heads that share a key head become more queries of that head, and nothing is copied.
    query = query.reshape(rows, key.shape[1], -1, key_width).to(entries.dtype)
    sinks = None if s_aux is None else s_aux.repeat_interleave(width).view(1, key.shape[1], -1, 1)
    if visible.runs:
        parts = [(query[a:b], entries[a:b], visible.bias[a:b, ..., :span]) for a, b, span in visible.runs]
        output = torch.cat([_attention(*part, scaling, softcap, sinks) for part in parts])
    else:
        output = _attention(query, entries, visible.bias, scaling, softcap, sinks)
    return output.reshape(rows, query_heads, width, -1).transpose(1, 2), None


def _attention(
    query: Tensor, entries: Tensor, bias: Tensor, scaling: float | None, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    seen, key_width = entries[:, :, : bias.shape[-1]], query.shape[-1]
    keys, values = seen[..., :key_width], seen[..., key_width:]
    if not softcap and sinks is None:
        return F.scaled_dot_product_attention(query, keys, values, bias, scale=scaling)
    scores = query @ keys.mT * (scaling or key_width**-0.5)
    scores = (torch.tanh(scores / softcap) * softcap if softcap else scores) + bias
    if sinks is not None:  # a learnt score that takes a share of the attention and adds no value
        scores = torch.cat([scores, sinks.expand(len(scores), -1, -1, -1)], -1)
    return scores.softmax(-1, dtype=torch.float32)[..., : bias.shape[-1]].to(values.dtype) @ values


AttentionInterface.register(IMPLEMENTATION, attend)
