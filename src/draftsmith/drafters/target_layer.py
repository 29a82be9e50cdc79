"""One layer of the target's own class, with its RoPE and its final norm: transformers' decoder at a depth of 1."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from draftsmith.drafters.base import CacheConfig
from draftsmith.drafters.derived_models import config_with_layers
from draftsmith.drafters.layers import KeysAndValues, training_attention
from draftsmith.errors import DraftsmithError
from draftsmith.models import introspection
from draftsmith.models.attention import IMPLEMENTATION
from draftsmith.models.attention_metadata import attention_metadata
from draftsmith.models.decode_backend import ForwardBatch
from draftsmith.models.hardware import Hardware
from draftsmith.models.introspection import UnsupportedModelError, attention_patch, patched
from draftsmith.models.kv_cache import KVCache
from draftsmith.models.linear_attention import find_mixers
from draftsmith.models.tree_attention_backend import choose_experts_kernel, decoding_patches

_UNROLLED = "draftsmith_unrolled"


class Context(NamedTuple):
    """What a step of training attends to, beside its own keys."""

    earlier_steps: tuple[KeysAndValues, ...]  # the first step's at every index, and the others' at the queries'
    attn_mask: Tensor | None  # over the first step's keys


def one_layer_decoder(target_config: Any, changes: Mapping[str, Any]) -> Any:
    """Return it in float32 and without embeddings. The layer is of the kind of the target's last full attention."""
    with _explain_errors(target_config):
        kinds = getattr(target_config, "layer_types", None) or ["full_attention"] * target_config.num_hidden_layers
        layer_id = max(range(len(kinds)), key=lambda index: (kinds[index] == "full_attention", index))
        settings = config_with_layers(target_config, [layer_id]).to_dict()
        settings |= {"vocab_size": 1, **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")), **changes}
        settings.pop("auto_map", None)
        if settings.get("attn_logit_softcapping"):  # The fused kernels of training have no soft-capping.
            settings["attn_logit_softcapping"] = None
        config = AutoConfig.for_model(**settings)
        if reason := introspection.unsupported_layers(config):
            raise UnsupportedModelError(reason)
        decoder = introspection.find_decoder(AutoModelForCausalLM.from_config(config, dtype=torch.float32))
        if find_mixers(decoder):
            raise UnsupportedModelError("all of its layers are recurrent")
        decoder.set_input_embeddings(nn.Identity())
        return decoder


class TargetLayer:
    """Runs a `one_layer_decoder` with our attention functions. Its weights must be on their device by now."""

    def __init__(self, decoder: Any, hardware: Hardware, like: Tensor) -> None:
        """`like` has the dtype and the device of the inputs."""
        self._decoder = decoder
        self._last_position = introspection.context_length(decoder.config).tokens - 1
        self._decoding_patches = decoding_patches(decoder)
        choose_experts_kernel(decoder, hardware, like.device, hardware.dtype)
        probe = {"inputs_embeds": like.new_zeros(1, 2, decoder.config.hidden_size)}
        with _explain_errors(decoder.config), torch.no_grad(), hardware.autocast(), patched(self._decoding_patches):
            self.kv_spec = replace(introspection.observe_attention(decoder, probe)[0], dtype=like.dtype)

    def train_step(self, inputs: Tensor, positions: Tensor, context: Context) -> tuple[Tensor, KeysAndValues]:
        """Return the output, and the keys and values that later steps attend to."""
        found: list[KeysAndValues] = []
        with patched([attention_patch(self._decoder, _UNROLLED)]):
            return self._run(inputs, positions, context=context, keep=found.append), found[0]

    def decode(self, inputs: Tensor, batch: ForwardBatch, kv_cache: KVCache) -> Tensor:
        """Write the batch's nodes into the KV cache, and return their outputs."""
        entries = kv_cache.layers[0]
        metadata = attention_metadata(self.kv_spec, batch, entries.shape[2])
        with patched([*self._decoding_patches, attention_patch(self._decoder, IMPLEMENTATION)]):
            return self._run(inputs, batch.positions, kv_cache=entries[batch.slots], attn_metadata=metadata)

    def new_cache(self, cache_config: CacheConfig) -> KVCache:
        length = cache_config.max_seq_len  # Even a sliding window keeps the whole sequence, as in `DraftKVCache`.
        return KVCache({0: self.kv_spec}, cache_config.max_batch_size, length, max_tree_nodes=length)

    def _run(self, inputs: Tensor, positions: Tensor, **for_attention: Any) -> Tensor:
        positions = positions.clamp(max=self._last_position)  # A table of learnt positions ends there.
        output = self._decoder(inputs_embeds=inputs, position_ids=positions, use_cache=False, **for_attention)
        return output.last_hidden_state


def _unrolled_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    context: Context,
    keep: Callable[[KeysAndValues], None],
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    head_dim = query.shape[-1]
    value_dim = value.shape[-1]
    # The fused kernels want one size for both. RoPE in float32 may also have widened the dtype of two of the three.
    size = max(head_dim, value_dim)
    query, key, value = (F.pad(each.to(value.dtype), (0, size - each.shape[-1])) for each in (query, key, value))
    own = KeysAndValues(key, value)
    keep(own)
    shared, *later_steps = (*context.earlier_steps, own)
    local = KeysAndValues.stack(later_steps) if later_steps else None
    output = training_attention(query, shared, local, context.attn_mask, scale=scaling or head_dim**-0.5, sinks=s_aux)
    return output[..., :value_dim].transpose(1, 2), None


@contextmanager
def _explain_errors(config: Any) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an unknown architecture can fail in any way
        reason = str(error).strip().partition("\n")[0][:200]
        raise DraftsmithError(
            f"An MTP head cannot be built from a layer of {config.model_type}: {reason}. "
            "Train another family, such as eagle3."
        ) from error


AttentionInterface.register(_UNROLLED, _unrolled_attention)
