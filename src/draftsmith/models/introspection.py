"""Finds a transformers decoder's layers, attention shapes and context length, with no code for any architecture."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from draftsmith.models.kv_cache import KVCacheSpec
from draftsmith.models.latent_attention import over_latents

UNLIMITED_LENGTH = 2**20  # stands for the context length of a model that states none
RECURRENT_LAYER_TYPES = {"linear_attention", "conv", "hybrid"}

_PROBE = "draftsmith_probe"
_KNOWN_TENSOR_ARGUMENTS = {"position_ids", "cache_position", "s_aux"}
_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "hybrid"}
_KNOWN_LAYER_TYPES = {*_ATTENTION_LAYER_TYPES, *RECURRENT_LAYER_TYPES, "moe", "mlp"}
_ABSENT = object()


class UnsupportedModelError(Exception):
    """The message says why a model cannot be run in the way that was asked for."""


class EndOfPass(Exception):
    """Raised inside a transformers model's forward, to skip the rest of it."""


class Patch(NamedTuple):
    owner: object
    name: str
    value: object


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Set attributes inside this block only, so that outside our forward passes the model is unmodified."""
    originals = []
    try:
        for owner, name, value in patches:
            attributes = vars(owner)
            originals.append((attributes, name, attributes.get(name, _ABSENT)))
            attributes[name] = value
        yield
    finally:
        for attributes, name, original in reversed(originals):
            if original is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = original


def attention_patch(decoder: Any, implementation: str) -> Patch:
    return Patch(decoder.config, "_attn_implementation_internal", implementation)


def find_decoder(model: Any) -> Any:
    decoder = model.get_decoder()
    return decoder.model if hasattr(decoder, "lm_head") else decoder  # Llama 4 returns its whole language model


def find_layers(decoder: Any) -> nn.ModuleList:
    if isinstance(getattr(decoder, "layers", None), nn.ModuleList):
        return decoder.layers
    for module in decoder.modules():
        if isinstance(module, nn.ModuleList) and len(module) == decoder.config.num_hidden_layers:
            return module
    raise UnsupportedModelError("it has no plain list of decoder layers")


def find_final_norm(decoder: nn.Module) -> nn.Module:
    """Return the norm between the last layer and the LM head."""
    return next((each for each in reversed([*decoder.children()]) if "Norm" in type(each).__name__), nn.Identity())


def find_experts(decoder: nn.Module) -> list[nn.Module]:
    return [module for module in decoder.modules() if type(module).__name__.endswith("Experts")]


def unsupported_layers(config: Any) -> str | None:
    """Say why our attention would be wrong for a model, even if it passed a check on a few tokens."""
    if others := set(getattr(config, "layer_types", None) or ()) - _KNOWN_LAYER_TYPES:
        return f"it has layers of the type {min(others)}"
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales its queries by the length of transformers' cache"
    return None


def observe_attention(decoder: Any, inputs: dict[str, Tensor]) -> dict[int, KVCacheSpec]:
    """Run the decoder once, and return what each layer that attends needs from a KV cache."""
    specs: dict[int, KVCacheSpec] = {}
    layers_begun: list[nn.Module] = []

    def observe(spec: KVCacheSpec) -> None:
        layer_id = len(layers_begun) - 1
        if layer_id in specs:
            raise UnsupportedModelError("a layer of it attends twice")
        specs[layer_id] = spec

    with patched([attention_patch(decoder, _PROBE)]), ExitStack() as hooks:
        for layer in find_layers(decoder):
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: layers_begun.append(layer)))
        decoder(**inputs, use_cache=False, observe=observe)
    if len(layers_begun) != len(find_layers(decoder)):
        raise UnsupportedModelError("it does not run each of its layers once")
    layer_types = getattr(decoder.config, "layer_types", None) or ["full_attention"] * len(layers_begun)
    if any(kind in _ATTENTION_LAYER_TYPES and layer_id not in specs for layer_id, kind in enumerate(layer_types)):
        raise UnsupportedModelError("its layers do not call transformers' attention interface")
    return specs


class ContextLength(NamedTuple):
    tokens: int
    limit_reason: str | None = None  # why we stop there, if the model itself could go further


def context_length(config: Any) -> ContextLength:
    length = getattr(config, "max_position_embeddings", None) or UNLIMITED_LENGTH
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    for rope in [parameters, *by_layer_type]:
        rope_type = rope.get("rope_type")
        original_length = rope.get("original_max_position_embeddings")
        if rope_type == "longrope" and original_length:
            length = original_length
        if rope_type in ("dynamic", "longrope"):
            reason = f"past that, its {rope_type} RoPE would change the rotation of tokens already cached"
            return ContextLength(length, reason)
        if rope_type == "yarn" and original_length:
            length = max(length, int(original_length * (rope.get("factor") or 1)))
    return ContextLength(length)


def _probe_mask(local_size: int | None = None, **_: Any) -> Tensor:
    """Return the size of the sliding window as the mask, because some architectures state it nowhere else."""
    return torch.full((1, 1, 1, 1), local_size or 0)


def _probe_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    # In half precision the self-check is too coarse to notice every term that we would leave out.
    tensor_arguments = {name for name, argument in options.items() if isinstance(argument, Tensor)}
    if unknown := tensor_arguments - _KNOWN_TENSOR_ARGUMENTS:
        raise UnsupportedModelError(f"its attention takes {min(unknown)}, which ours lacks")
    spec = KVCacheSpec(
        num_kv_heads=key.shape[1],
        num_queries_per_kv=query.shape[1] // key.shape[1],
        kv_head_size=key.shape[-1] + value.shape[-1],
        sliding_window=int(attention_mask) or None,
        dtype=value.dtype,
        device=key.device,
    )
    options["observe"](spec)
    return value.repeat_interleave(spec.num_queries_per_kv, 1).transpose(1, 2), None


AttentionInterface.register(_PROBE, over_latents(_probe_attention))
AttentionMaskInterface.register(_PROBE, _probe_mask)
