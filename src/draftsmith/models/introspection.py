"""Learns a decoder's layers, attention shapes and context by watching it run, with no code for any family."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from draftsmith.models.kv_cache import KVCacheSpec

_PROBE = "draftsmith_probe"
_KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}
_ABSENT = object()

Override = tuple[object, str, object]


class UnsupportedModelError(Exception):
    """Why our cache and attention cannot run a model."""


@contextmanager
def patched(overrides: Iterable[Override]) -> Iterator[None]:
    """Sets attributes for a while, so that outside our passes the model is entirely stock."""
    saved = [(vars(owner), name, vars(owner).get(name, _ABSENT), value) for owner, name, value in overrides]
    try:
        for attributes, name, _, value in saved:
            attributes[name] = value
        yield
    finally:
        for attributes, name, original, _ in saved:
            if original is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = original


def attention_override(decoder: Any, implementation: str) -> Override:
    return decoder.config, "_attn_implementation_internal", implementation


def find_layers(decoder: Any) -> list[nn.Module]:
    kinds = set(getattr(decoder.config, "layer_types", None) or ())
    if getattr(decoder, "_is_stateful", False) or kinds & {"linear_attention", "mamba", "conv"}:
        raise UnsupportedModelError("it has recurrent layers, whose state cannot forget a rejected draft")
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise UnsupportedModelError(f"it has layers of the type {min(others)}")
    for module in decoder.modules():
        if isinstance(module, nn.ModuleList) and len(module) == decoder.config.num_hidden_layers:
            return list(module)
    raise UnsupportedModelError("it has no plain list of decoder layers")


def observe_attention(decoder: Any, tokens: Tensor) -> list[KVCacheSpec]:
    shapes: list[KVCacheSpec] = []
    with patched([attention_override(decoder, _PROBE)]):
        decoder(input_ids=tokens, use_cache=False, observe=shapes.append)
    if len(shapes) != decoder.config.num_hidden_layers:
        raise UnsupportedModelError("its layers do not each call transformers' attention interface once")
    return shapes


def context_length(config: Any) -> tuple[int, str | None]:
    """The longest sequence we run and, if the model could go further, why we do not."""
    length = getattr(config, "max_position_embeddings", None) or 2**20
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
        if kind in ("dynamic", "longrope"):
            length = original if original and kind == "longrope" else length
            return length, f"past that, its {kind} RoPE would change the rotation of tokens already cached"
        if kind == "yarn" and original:
            length = max(length, int(original * (rope.get("factor") or 1)))
    return length, None


def _window_as_mask(local_size: int | None = None, **_: Any) -> Tensor:
    """Some families state a sliding window only through their mask, so the probe's mask is that number."""
    return torch.full((1, 1, 1, 1), local_size or 0)


def _record(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    # In half precision the self-check is too coarse to notice every term that we would leave out.
    if unknown := {name for name, value in options.items() if isinstance(value, Tensor)} - _KNOWN_TENSORS:
        raise UnsupportedModelError(f"its attention takes {min(unknown)}, which ours lacks")
    group, width = query.shape[1] // key.shape[1], key.shape[-1] + value.shape[-1]
    window = int(attention_mask) or None
    options["observe"](KVCacheSpec(key.shape[1], group, width, window, value.dtype, key.device))
    return value.repeat_interleave(group, 1).transpose(1, 2), None


AttentionInterface.register(_PROBE, _record)
AttentionMaskInterface.register(_PROBE, _window_as_mask)
