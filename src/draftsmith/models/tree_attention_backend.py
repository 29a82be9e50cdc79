"""The decode backend that runs an unmodified transformers decoder with our caches and our attention functions.

A 4D attention mask would be simpler, but transformers then drops sliding windows in silence.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from draftsmith.models import introspection, linear_attention
from draftsmith.models.attention import IMPLEMENTATION
from draftsmith.models.attention_metadata import AttentionMetadata, attention_metadata
from draftsmith.models.decode_backend import DecodeBackend, DecodeCache, ForwardBatch, LayerInput
from draftsmith.models.embeddings_and_head import EmbeddingsAndHead
from draftsmith.models.hardware import Hardware, has_native_grouped_mm
from draftsmith.models.hidden_states import HiddenStates
from draftsmith.models.introspection import EndOfPass, Patch, UnsupportedModelError
from draftsmith.models.kv_cache import KVCache, KVCacheSpec
from draftsmith.models.latent_attention import can_cache_latents, keep_latents
from draftsmith.models.linear_attention import LayerCache, ProbeCache, TreeMetadata
from draftsmith.models.recurrent_cache import RecurrentCache, StateKey, StateSpec
from draftsmith.models.vision import DecoderInputs, position_offset
from draftsmith.runtime.compilation import Compiler
from draftsmith.runtime.cpu_recorder import graph_break
from draftsmith.runtime.graph_runner import MAX_CPU_GRAPH_TOKENS, GraphRunner


class HybridCache(NamedTuple):
    kv: KVCache
    recurrent: RecurrentCache  # empty if every layer attends
    position_offsets: Tensor  # [slots]: a token's position less its index, which only images under M-RoPE change

    def commit(self, slots: slice, seq_lens: Tensor, path: Tensor, path_lens: Tensor, is_chain: bool) -> None:
        self.kv.commit(slots, seq_lens, path, is_chain)
        self.recurrent.commit(slots, path, path_lens)

    def copy_sequence(self, source: int, destination: int, seq_len: int) -> None:
        self.kv.copy_sequence(source, destination, seq_len)
        self.recurrent.copy_sequence(source, destination)
        self.position_offsets[destination] = self.position_offsets[source]


class _Pass(NamedTuple):
    """What a forward pass has beside its tokens and positions. A CPU graph holds none of it."""

    cache: HybridCache
    batch: ForwardBatch
    metadata: dict[KVCacheSpec, AttentionMetadata]
    trees: dict[torch.device, TreeMetadata]


class TreeAttentionBackend(DecodeBackend):
    """Each `forward` patches every decoder layer to pass it its cache, and undoes the patches when it returns."""

    def __init__(self, model: EmbeddingsAndHead, decoder_inputs: DecoderInputs) -> None:
        self._decoder_inputs = decoder_inputs
        self._decoder = introspection.find_decoder(model.model)
        self._hardware = model.hardware
        self._device = model.device
        self._max_model_len = model.max_model_len
        if reason := introspection.unsupported_layers(self._decoder.config):
            raise UnsupportedModelError(reason)
        self._layers = list(introspection.find_layers(self._decoder))
        self._mixers = {
            mixer: layer_id
            for layer_id, layer in enumerate(self._layers)
            for mixer in linear_attention.find_mixers(layer)
        }
        for layer_id, layer_type in enumerate(getattr(self._decoder.config, "layer_types", None) or ()):
            if layer_type in introspection.RECURRENT_LAYER_TYPES and layer_id not in self._mixers.values():
                raise UnsupportedModelError("it has recurrent layers of an unknown kind")
        self._mixer_devices = {mixer: next(mixer.parameters()).device for mixer in self._mixers}
        one_of_each_class = {type(mixer): mixer for mixer in self._mixers}.values()
        self._patches = [patch for mixer in one_of_each_class for patch in linear_attention.function_patches(mixer)]
        self._patches += decoding_patches(self._decoder)
        self.can_truncate = not self._mixers

        self.state_specs: dict[StateKey, StateSpec] = {}
        token_ids = torch.zeros(1, 2, dtype=torch.long, device=self._device)
        probe = ForwardBatch.causal(slice(0, 1), token_ids, token_ids[:, 0], kv_len=2)
        trees = self._tree_metadata(probe)
        probe_patches = self._mixer_patches(
            lambda layer_id, device: ProbeCache(layer_id, self.state_specs, trees[device])
        )
        layer_outputs: list[object] = []
        with (
            introspection.patched(self._patches + probe_patches),
            self._layers[0].register_forward_hook(lambda layer, inputs, output: layer_outputs.append(output)),
        ):
            self.specs = introspection.observe_attention(self._decoder, {"input_ids": token_ids})
        self.can_rewind = self.can_truncate and not any(spec.sliding_window for spec in self.specs.values())
        self._layers_return_tuples = isinstance(layer_outputs[0], tuple)
        self._one_layer_of_each_spec = {spec: layer_id for layer_id, spec in self.specs.items()}
        # Where the model is spread over several GPUs, the others hold about as much as the first.
        self._first_device = next(self._layers[0].parameters()).device

        # A CUDA graph holds a whole round, and so belongs to an engine. These CPU graphs serve all of its engines.
        self._graphs = GraphRunner("cpu" if model.is_frozen and self._hardware.use_cpu_graphs else None)
        self._forwards = [layer.forward for layer in self._layers]
        self._compiled_forwards = self._forwards
        if experts := introspection.find_experts(self._decoder):
            # These stay eager. transformers picks graph-safe experts when it sees a capture, which compiling hides.
            choose_experts_kernel(self._decoder, self._hardware, self._device, model.model.dtype)
        elif model.is_frozen and self._hardware.use_compile:
            compiler = Compiler(f"the layers of {model.name}")
            self._compiled_forwards = [
                # A mixer's cache is not an argument of its layer, so each such layer would be compiled by itself.
                forward if layer_id in self._mixers.values() else compiler.compile(forward)
                for layer_id, forward in enumerate(self._forwards)
            ]

        self._replay_runs_modules = bool(self._mixers or experts)
        self._patches.append(introspection.attention_patch(self._decoder, IMPLEMENTATION))
        for module in self._decoder.modules():
            if module in model.prepacked_linears:
                self._patches.append(Patch(module, "forward", model.prepacked_linears[module]))

    def new_cache(self, max_batch_size: int, max_seq_len: int, max_tree_nodes: int) -> HybridCache:
        kv_cache = KVCache(self.specs, max_batch_size, max_seq_len, max_tree_nodes)
        recurrent_cache = RecurrentCache(self.state_specs, max_batch_size, max_tree_nodes)
        return HybridCache(
            kv_cache, recurrent_cache, torch.zeros(max_batch_size, dtype=torch.long, device=self._device)
        )

    def cache_bytes(self, max_seq_len: int, max_tree_nodes: int) -> int:
        kv_specs = [spec for spec in self.specs.values() if spec.device == self._first_device]
        state_specs = [spec for spec in self.state_specs.values() if spec.device == self._first_device]
        kv_bytes = sum(spec.num_bytes(max_seq_len, max_tree_nodes) for spec in kv_specs)
        return kv_bytes + sum(spec.num_bytes(max_tree_nodes) for spec in state_specs)

    def workspace_bytes(self, query_len: int, kv_len: int) -> int:
        num_queries_per_kv = max((spec.num_queries_per_kv for spec in self.specs.values()), default=0)
        return 4 * num_queries_per_kv * query_len * kv_len  # the attention mask

    def forward(
        self,
        cache: DecodeCache,
        batch: ForwardBatch,
        aux_layer_ids: Sequence[int] = (),
        *,
        compiled: bool = False,
        start: LayerInput | None = None,
        end_layer: int | None = None,
        skip_layers: frozenset[int] = frozenset(),
    ) -> HiddenStates:
        assert isinstance(cache, HybridCache)
        inputs = self._inputs(batch, cache.position_offsets[batch.slots])
        metadata = {
            spec: self._attention_metadata(spec, batch, cache.kv.layers[layer_id].shape[2])
            for spec, layer_id in self._one_layer_of_each_spec.items()
        }
        self._pass = _Pass(cache, batch, metadata, self._tree_metadata(batch))
        try:
            if compiled and self._graphs.device_type and batch.token_ids.numel() <= MAX_CPU_GRAPH_TOKENS:
                with introspection.patched(self._patches if self._replay_runs_modules else ()):
                    return self._run_graph(inputs, aux_layer_ids, start, end_layer, skip_layers)
            return self._run_decoder(inputs, aux_layer_ids, start, end_layer, skip_layers, compiled)
        finally:
            del self._pass  # It would keep the cache alive.

    def _run_graph(
        self,
        inputs: dict[str, Tensor],
        aux_layer_ids: Sequence[int],
        start: LayerInput | None,
        end_layer: int | None,
        skip_layers: frozenset[int],
    ) -> HiddenStates:
        """The graph returns every layer's input, which costs next to nothing, so that it serves every drafter."""
        layer_ids = range(start.layer_id if start else 0, len(self._layers) if end_layer is None else end_layer + 1)

        def run(input_ids: Tensor, position_ids: Tensor, *start_states: Tensor) -> HiddenStates:
            own_start = LayerInput(start.layer_id, *start_states) if start else None
            inputs = {"input_ids": input_ids, "position_ids": position_ids}
            return self._run_decoder(inputs, layer_ids, own_start, end_layer, skip_layers, compiled=True)

        tensors = [inputs["input_ids"], inputs["position_ids"], *([start.hidden_states] if start else [])]
        last, all_inputs = self._graphs.run((layer_ids, end_layer, skip_layers), run, *tensors)
        by_layer = all_inputs.unflatten(-1, (len(layer_ids), -1))
        return HiddenStates.of_layers(last, [by_layer[..., layer_ids.index(each), :] for each in aux_layer_ids])

    def _run_decoder(
        self,
        inputs: dict[str, Any],
        aux_layer_ids: Sequence[int],
        start: LayerInput | None,
        end_layer: int | None,
        skip_layers: frozenset[int],
        compiled: bool,
    ) -> HiddenStates:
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
            if layer_id in skip_layers:
                return (hidden, None) if self._layers_return_tuples else hidden
            if layer_id in self.specs:
                kv_cache, metadata = self._current_cache(layer_id)
                batch = self._pass.batch
                if batch.images and (mask := kwargs.get("attention_mask")) is not None:
                    # In Gemma, the tokens of an image see each other in both directions.
                    visible = mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0
                    metadata = self._attention_metadata(
                        self.specs[layer_id], batch, kv_cache.shape[2], whole_mask=visible
                    )
                kwargs |= {"kv_cache": kv_cache, "attn_metadata": metadata}
                if compiled and self._graphs.device_type:
                    kwargs["current_cache"] = partial(self._current_cache, layer_id)
            return forward(hidden, *args, **kwargs)

        def layer_cache(layer_id: int, device: torch.device) -> LayerCache:
            return LayerCache(layer_id, self._pass.cache.recurrent, self._pass.trees[device])

        forwards = self._compiled_forwards if compiled else self._forwards
        layer_patches = [
            Patch(layer, "forward", partial(run_layer, layer_id, forwards[layer_id]))
            for layer_id, layer in enumerate(self._layers)
        ]
        with (
            introspection.patched(self._patches + layer_patches + self._mixer_patches(layer_cache)),
            suppress(EndOfPass),
        ):
            output = self._decoder(**inputs, use_cache=False)
        last = output.last_hidden_state.to(self._device) if end_layer is None else layer_inputs[end_layer]
        return HiddenStates.of_layers(last, [layer_inputs[layer_id] for layer_id in aux_layer_ids])

    def _attention_metadata(
        self, spec: KVCacheSpec, batch: ForwardBatch, cache_len: int, whole_mask: Tensor | None = None
    ) -> AttentionMetadata:
        return attention_metadata(
            spec,
            batch,
            cache_len,
            needs_sdpa=self._device.type == "cpu" and self._hardware.use_compile,  # Dynamo cannot trace the C kernel.
            groups_by_length=not self._hardware.static_shapes,
            whole_mask=whole_mask,
        )

    def _current_cache(self, layer_id: int) -> tuple[Tensor, AttentionMetadata]:
        cache, batch, metadata, _ = self._pass
        return cache.kv.layers[layer_id][batch.slots], metadata[self.specs[layer_id]]

    def _inputs(self, batch: ForwardBatch, position_offsets: Tensor) -> dict[str, Any]:
        """Return the decoder's keywords. A new sequence also sets its position offset, in place."""
        if batch.images:
            inputs = self._decoder_inputs(batch.token_ids, [batch.images])
            position_offsets[0] = position_offset(inputs)
            return inputs
        if batch.prefill_lens is not None:
            position_offsets.masked_fill_(batch.seq_lens == 0, 0)
        # A node past the context is never emitted, but must not index past a table of learnt positions.
        positions = (batch.positions + position_offsets[:, None]).clamp(max=self._max_model_len - 1)
        return {"input_ids": batch.token_ids, "position_ids": positions}

    def _tree_metadata(self, batch: ForwardBatch) -> dict[torch.device, TreeMetadata]:
        return {device: TreeMetadata(batch, device) for device in set(self._mixer_devices.values())}

    def _mixer_patches(self, layer_cache: Callable[[int, torch.device], LayerCache]) -> list[Patch]:
        def run_mixer(mixer: nn.Module, forward: Callable[..., Tensor], hidden_states: Tensor, **_: Any) -> Tensor:
            def with_cache(hidden_states: Tensor) -> Tensor:
                return forward(hidden_states, cache=layer_cache(self._mixers[mixer], self._mixer_devices[mixer]))

            return graph_break(with_cache, hidden_states)

        return [Patch(mixer, "forward", partial(run_mixer, mixer, mixer.forward)) for mixer in self._mixers]


def decoding_patches(decoder: Any) -> list[Patch]:
    """Return the patches with which a decoder caches latents unexpanded, and can be captured in a graph."""
    patches = [Patch(module, "expand_kv", keep_latents) for module in filter(can_cache_latents, decoder.modules())]
    for module in introspection.find_experts(decoder):  # On a CPU they read which tokens each expert gets.
        patches.append(Patch(module, "forward", partial(graph_break, module.forward)))
    for module in decoder.modules():
        # Within `max_model_len` these never rescale, and asking whether to would sync with the host.
        if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
            patches.append(Patch(module, "rope_type", "default"))
    return patches


def choose_experts_kernel(decoder: Any, hardware: Hardware, device: torch.device, dtype: torch.dtype) -> None:
    """In a small batch transformers copies expert weights to save kernel launches, which a graph makes free."""
    suits_graphs = hardware.use_cuda_graphs and has_native_grouped_mm(device, dtype)
    # The empty key is the decoder itself, as opposed to its sub-models.
    if suits_graphs and introspection.find_experts(decoder) and decoder.get_experts_implementation()[""] == "auto":
        decoder.set_experts_implementation("grouped_mm")
