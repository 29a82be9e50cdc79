"""The decode backend that runs an unmodified transformers decoder with our KV cache and our attention function.

A 4D attention mask would be simpler, but transformers then drops sliding windows in silence.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from draftsmith.models import introspection
from draftsmith.models.attention import IMPLEMENTATION, attention_metadata, group_by_length
from draftsmith.models.compilation import Compiler
from draftsmith.models.decode_backend import DecodeBackend, DecodeCache, ForwardBatch, LayerInput
from draftsmith.models.embeddings_and_head import EmbeddingsAndHead
from draftsmith.models.hardware import has_native_grouped_mm
from draftsmith.models.hidden_states import HiddenStates
from draftsmith.models.introspection import Patch
from draftsmith.models.kv_cache import KVCache


class EndOfPass(Exception):
    """Raised inside a transformers model's forward, to skip its remaining layers."""


class TreeAttentionBackend(DecodeBackend):
    """Each `forward` patches every decoder layer to pass it its KV cache, and undoes the patches when it returns."""

    def __init__(self, model: EmbeddingsAndHead) -> None:
        self._decoder = model.model.get_decoder()
        self._hardware = model.hardware
        self._device = model.device
        self._max_model_len = model.max_model_len
        introspection.check_has_only_attention(self._decoder)
        self._layers = introspection.find_layers(self._decoder)

        layer_outputs: list[object] = []
        with self._layers[0].register_forward_hook(lambda layer, inputs, output: layer_outputs.append(output)):
            probe = torch.zeros(1, 2, dtype=torch.long, device=self._device)
            self.specs = introspection.observe_attention(self._decoder, probe)
        self._layers_return_tuples = isinstance(layer_outputs[0], tuple)
        self._distinct_specs = set(self.specs)
        # Where the model is spread over several GPUs, the others hold about as much as the first.
        first_device = self.specs[0].device
        self.cache_bytes_per_token = sum(spec.bytes_per_token for spec in self.specs if spec.device == first_device)

        self._forwards = [layer.forward for layer in self._layers]
        self._compiled_forwards = self._forwards
        if any(type(module).__name__.endswith("Experts") for module in self._decoder.modules()):
            # These stay eager. transformers picks graph-safe experts when it sees a capture, which compiling hides.
            self._choose_experts_kernel(model.model.dtype)
        elif model.is_frozen and self._hardware.use_compile:
            compiler = Compiler(f"the layers of {model.name}")
            self._compiled_forwards = [compiler.compile(forward) for forward in self._forwards]

        self._patches = [introspection.attention_patch(self._decoder, IMPLEMENTATION)]
        for module in self._decoder.modules():
            if module in model.prepacked_linears:
                self._patches.append(Patch(module, "forward", model.prepacked_linears[module]))
            # Within `max_model_len` these never rescale, and asking whether to would sync with the host.
            if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
                self._patches.append(Patch(module, "rope_type", "default"))

    def new_cache(self, max_batch_size: int, max_seq_len: int) -> KVCache:
        return KVCache(self.specs, max_batch_size, max_seq_len)

    def workspace_bytes(self, query_len: int, kv_len: int) -> int:
        return 4 * self.specs[0].num_queries_per_kv * query_len * kv_len  # the attention mask

    def forward(
        self,
        cache: DecodeCache,
        batch: ForwardBatch,
        aux_layer_ids: Sequence[int] = (),
        *,
        compiled: bool = False,
        start: LayerInput | None = None,
        end_layer: int | None = None,
    ) -> HiddenStates:
        assert isinstance(cache, KVCache)
        # A node past the context is never emitted, but must not index past a table of learnt positions.
        positions = batch.positions.clamp(max=self._max_model_len - 1)
        length_groups = []
        if not self._hardware.static_shapes:
            length_groups = group_by_length((batch.seq_lens + batch.tree_mask.shape[-1]).tolist())
        metadata = {
            spec: attention_metadata(spec, batch.seq_lens, batch.tree_mask, batch.kv_len, length_groups)
            for spec in self._distinct_specs
        }
        layer_inputs: dict[int, Tensor] = {}

        def run_layer(layer_id: int, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            if start and layer_id < start.layer_id:
                return (hidden, None) if self._layers_return_tuples else hidden
            if start and layer_id == start.layer_id:
                hidden = start.hidden_states.to(hidden)
            if layer_id in aux_layer_ids or layer_id == end_layer:
                layer_inputs[layer_id] = hidden.to(self._device)
            if layer_id == end_layer:
                raise EndOfPass
            kv_cache = cache.layers[layer_id][batch.slots]
            return forward(hidden, *args, kv_cache=kv_cache, attn_metadata=metadata[self.specs[layer_id]], **kwargs)

        forwards = self._compiled_forwards if compiled else self._forwards
        layer_patches = [
            Patch(layer, "forward", partial(run_layer, layer_id, forwards[layer_id]))
            for layer_id, layer in enumerate(self._layers)
        ]
        with introspection.patched(self._patches + layer_patches), suppress(EndOfPass):
            output = self._decoder(input_ids=batch.token_ids, position_ids=positions, use_cache=False)
        last = output.last_hidden_state.to(self._device) if end_layer is None else layer_inputs[end_layer]
        return HiddenStates.of_layers(last, [layer_inputs[layer_id] for layer_id in aux_layer_ids])

    def _choose_experts_kernel(self, dtype: torch.dtype) -> None:
        """In a small batch transformers copies expert weights to save kernel launches, which a graph makes free."""
        suits_graphs = self._hardware.use_cuda_graphs and has_native_grouped_mm(self._device, dtype)
        # The empty key is the decoder itself, as opposed to its sub-models.
        if suits_graphs and self._decoder.get_experts_implementation()[""] == "auto":
            self._decoder.set_experts_implementation("grouped_mm")
