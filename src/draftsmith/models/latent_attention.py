"""Multi-head latent attention (arXiv 2405.04434) over the cached latents, which are never expanded.

transformers expands a token's latent into a key and a value for each head. That is linear, so the keys' half of the
projection can be applied to the queries instead, and the values' half to the output.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

AttentionFunction = Callable[..., tuple[Tensor, None]]


def can_cache_latents(module: Any) -> bool:
    """A projection that is quantized, or has an adapter in training, cannot be split."""
    return hasattr(module, "expand_kv") and type(module.kv_b_proj) is nn.Linear and module.kv_b_proj.bias is None


def keep_latents(latents: Tensor, rope_keys: Tensor) -> tuple[Tensor, Tensor]:
    """Stand in for a module's `expand_kv`. All heads share one key, which is the part with RoPE, and one value."""
    return rope_keys, latents


def over_latents(attend: AttentionFunction) -> AttentionFunction:
    """Extend an attention function to the modules whose `expand_kv` is replaced by `keep_latents`."""

    def attention(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        _, num_heads, _, head_dim = query.shape
        nope_size = head_dim - key.shape[-1]
        if not nope_size:
            return attend(module, query, key, value, attention_mask, **options)
        projection = module.kv_b_proj.weight.unflatten(0, (num_heads, -1))
        latent_query = torch.einsum("bhqd,hdl->bhql", query[..., :nope_size], projection[:, :nope_size])
        query = torch.cat([query[..., nope_size:], latent_query], -1)
        options["scaling"] = options.get("scaling") or head_dim**-0.5
        latent_output, _ = attend(module, query, key, value, attention_mask, **options)
        return torch.einsum("bqhl,hdl->bqhd", latent_output, projection[:, nope_size:]), None

    return attention
