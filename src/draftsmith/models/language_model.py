"""A whole causal language model. Targets and draft models are both of this class."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from draftsmith.errors import DraftsmithError
from draftsmith.models import introspection
from draftsmith.models.decode_backend import DecodeBackend, ForwardBatch
from draftsmith.models.embeddings_and_head import EmbeddingsAndHead
from draftsmith.models.hardware import Hardware
from draftsmith.models.hidden_states import HiddenStates
from draftsmith.models.introspection import EndOfPass, Patch, UnsupportedModelError
from draftsmith.models.linear_attention import find_mixers
from draftsmith.models.model_spec import ModelSpec
from draftsmith.models.transformers_backend import TransformersBackend, token_by_token
from draftsmith.models.tree_attention_backend import TreeAttentionBackend
from draftsmith.models.vision import PromptImages, VisionModel
from draftsmith.runtime.compilation import Compiler

logger = logging.getLogger(__name__)

_REFERENCE_CHUNK_TOKENS = 256
_MIN_COMPILED_PARAMETERS = 10**9


class LanguageModel(EmbeddingsAndHead):
    """`forward` is the model's own, and is all that training needs. `backend` decodes with a cache."""

    def __init__(
        self,
        model: Any,
        hardware: Hardware,
        name: str = "the model",
        frozen: bool = True,
        spec: ModelSpec | None = None,
    ) -> None:
        """Images need the `spec`, which has the processor."""
        super().__init__(model, hardware, name, frozen)
        self.spec = spec
        self._decoder = introspection.find_decoder(model)
        if reason := introspection.context_length(self.config).limit_reason:
            logger.warning("%s is limited to %d tokens: %s.", name, self.max_model_len, reason)

    @classmethod
    def load(cls, spec: ModelSpec, adapter: Path | None = None) -> "LanguageModel":
        model = spec.load(spread=spec.hardware.is_spread, adapter=adapter)
        for setting in spec.ignored_settings:
            logger.warning("%s sets %s in its generation config. Draftsmith does not apply it.", spec.name, setting)
        return cls(model, spec.hardware, spec.name, spec=spec)

    @cached_property
    def backend(self) -> DecodeBackend:
        """The backend is made and checked at first use, so a model that none can decode still serves for training."""
        eval_mode = [Patch(module, "training", False) for module in self.model.modules()]
        with torch.no_grad(), introspection.patched(eval_mode):
            try:
                return self._checked(partial(TreeAttentionBackend, self, self.decoder_inputs))
            except UnsupportedModelError as error:
                reason = str(error)
            for forward in (self._run_decoder, token_by_token(self._run_decoder)):
                try:
                    backend = self._checked(partial(TransformersBackend, self, forward, self.decoder_inputs, reason))
                except UnsupportedModelError as error:
                    failure = error
                else:
                    logger.warning(
                        "%s That is exact but slow, so let a server write a large corpus.", backend.slow_reason
                    )
                    return backend
        message = f"Cannot decode with {self.name}: {reason}. On transformers' own cache, {failure}."
        raise DraftsmithError(message) from failure

    def check_can_be_timed(self) -> None:
        if reason := self.backend.slow_reason:
            raise DraftsmithError(
                f"{reason} Its timings would say nothing about a serving engine. "
                "`draftsmith run` and `draftsmith eval` still measure the accepted length."
            )

    def forward(
        self,
        token_ids: Tensor,
        aux_layer_ids: Sequence[int] = (),
        images: Sequence[PromptImages | None] = (),
        *,
        compiled: bool = False,
    ) -> HiddenStates:
        """Run whole sequences, padded on the right, each with its images. Gradients flow.

        `compiled` suits a pass without gradients that will come many times.
        """
        with introspection.patched(self._compiled_layers if compiled else ()):
            hidden_states, _ = self._run_decoder(self.decoder_inputs(token_ids, images), aux_layer_ids)
        return hidden_states

    def decoder_inputs(self, token_ids: Tensor, images: Sequence[PromptImages | None]) -> dict[str, Any]:
        """Run the vision encoder if any sequence has images, and return the decoder's keywords."""
        return self._vision.decoder_inputs(token_ids, images) if any(images) else {"input_ids": token_ids}

    def layer_input(self, token_ids: Tensor, layer_id: int) -> Tensor:
        """Return the hidden states that enter a layer, and run none of the layers from there on."""
        captured: list[Tensor] = []

        def stop(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            captured.append(self._single_stream(arguments[0], token_ids.shape))
            raise EndOfPass

        with self._layers[layer_id].register_forward_pre_hook(stop), suppress(EndOfPass):
            self._decoder(input_ids=token_ids, use_cache=False)
        return captured[0]

    def reference_logits(self, token_ids: Sequence[int], count: int, images: PromptImages | None = None) -> Tensor:
        """Return the last `count` logits of the unmodified model."""
        positions = range(len(token_ids) - count, len(token_ids))
        return torch.cat(list(self.reference_logit_chunks(token_ids, positions, images)))

    @torch.no_grad()
    def reference_logit_chunks(
        self, token_ids: Sequence[int], positions: Sequence[int], images: PromptImages | None = None
    ) -> Iterator[Tensor]:
        """Yield the unmodified model's logits at these ascending positions, a few at a time."""
        input_ids = torch.tensor([token_ids], device=self.device)
        indices = torch.tensor(positions, device=self.device)
        if not images:
            yield from self._logit_chunks(partial(self.model, use_cache=False), input_ids, indices)
            return
        # As in `generate`, the response comes in a pass of its own, where an image token in it stands for no image.
        prompt, response = input_ids.tensor_split([positions[0] + 1], 1)
        run = partial(self._vision.model, cache=DynamicCache(config=self.config), use_cache=True)
        yield run(**self._vision.inputs(prompt, [images]), logits_to_keep=1).logits[0, -1:].float().to(self.device)
        if len(positions) > 1:
            yield from self._logit_chunks(run, response, indices[1:] - prompt.shape[1])

    def _logit_chunks(self, run: Callable[..., Any], input_ids: Tensor, indices: Tensor) -> Iterator[Tensor]:
        """The model is called for each chunk, so that its own LM head is applied, but its decoder runs only once."""
        outputs: list[Any] = []
        forward = self._decoder.forward

        def forward_once(*args: Any, **kwargs: Any) -> Any:
            outputs[:] = outputs or [forward(*args, **kwargs)]
            return copy.copy(outputs[0])

        for chunk in indices.split(_REFERENCE_CHUNK_TOKENS):
            with introspection.patched([Patch(self._decoder, "forward", forward_once)]):
                logits = run(input_ids=input_ids, logits_to_keep=chunk).logits[0]
            is_whole = len(logits) != len(chunk)  # A few models ignore `logits_to_keep`.
            yield (logits.to(self.device)[chunk] if is_whole else logits).float().to(self.device)

    @cached_property
    def _vision(self) -> VisionModel:
        """Where transformers can load a checkpoint without its vision encoder, that waits for the first image."""
        assert self.spec
        if not self.spec.takes_images:
            raise DraftsmithError(f"The corpus has images, and {self.name} takes none. Leave out --corpus.")
        with torch.inference_mode(False):  # its weights may serve in training too
            return VisionModel(self.spec.with_vision_encoder(self.model), self.spec.processor, self.name)

    def _run_decoder(self, inputs: dict[str, Any], aux_layer_ids: Sequence[int]) -> tuple[HiddenStates, Any]:
        """Return the hidden states, and transformers' cache if `inputs` has that key."""
        layer_inputs: dict[int, Tensor] = {}

        def keep_input(layer_id: int, layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            layer_inputs[layer_id] = arguments[0]

        with ExitStack() as hooks:  # `output_hidden_states` would hold those of every layer
            for layer_id in aux_layer_ids:
                hooks.enter_context(self._layers[layer_id].register_forward_pre_hook(partial(keep_input, layer_id)))
            output = self._decoder(**inputs, use_cache="cache" in inputs)
        last = output.last_hidden_state.to(self.device)
        aux = [self._single_stream(layer_inputs[layer_id], last.shape[:2]) for layer_id in aux_layer_ids]
        return HiddenStates.of_layers(last, aux), output.get("cache")

    @cached_property
    def _layers(self) -> nn.ModuleList:
        try:
            return introspection.find_layers(self._decoder)
        except UnsupportedModelError as error:
            raise DraftsmithError(f"Cannot read the hidden states of {self.name}: {error}.") from error

    @cached_property
    def _compiled_layers(self) -> list[Patch]:
        """Compiling fuses the elementwise kernels. A small model would not earn back the time that it takes."""
        is_large = sum(weight.numel() for weight in self.model.parameters()) >= _MIN_COMPILED_PARAMETERS
        if not (is_large and self.is_frozen and self.hardware.use_compile):
            return []
        is_unusual = introspection.unsupported_layers(self._decoder.config) or introspection.find_experts(self._decoder)
        if is_unusual or find_mixers(self._decoder):  # Dynamo cannot trace all of these.
            return []
        compiler = Compiler(f"the forward pass of {self.name}")
        return [Patch(layer, "forward", compiler.compile(layer.forward)) for layer in self._layers]

    def _single_stream(self, layer_input: Tensor, batch_shape: torch.Size) -> Tensor:
        """Hyper-connections carry several residual streams between layers, and a drafter reads their mean."""
        streams = layer_input.reshape(*batch_shape, -1, self.config.hidden_size)
        return (streams.mean(2) if streams.shape[2] > 1 else layer_input).to(self.device)

    def _checked(self, make_backend: Callable[[], DecodeBackend]) -> DecodeBackend:
        try:
            backend = make_backend()
            self._self_check(backend)
        except (torch.OutOfMemoryError, UnsupportedModelError):
            raise
        except Exception as error:  # an unknown architecture can fail in any way
            raise UnsupportedModelError(f"it failed the self-check with {error!r}") from error
        return backend

    def _self_check(self, backend: DecodeBackend) -> None:
        """Prefill five tokens, run a tree with three more and two wrong ones, keep the three, and run three more."""
        text = [(37 * index + 11) % self.vocab_size for index in range(11)]
        wrong = (text[6] + 1) % self.vocab_size
        tensor = partial(torch.tensor, device=self.device)
        slots = slice(0, 1)
        cache = backend.new_cache(max_batch_size=1, max_seq_len=16, max_tree_nodes=5)
        prompt = ForwardBatch.causal(slots, tensor([text[:5]]), tensor([0]), kv_len=16, prefill_lens=tensor([5]))
        tree_mask = tensor([[[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [1, 0, 1, 0, 0], [1, 0, 1, 1, 0], [1, 0, 1, 1, 1]]])
        tree = ForwardBatch(slots, tensor([[text[5], wrong, *text[6:8], wrong]]), tensor([5]), tree_mask.bool(), 16)
        prompt_states = backend.forward(cache, prompt).last[0]
        path_states = backend.forward(cache, tree).last[0, [0, 2, 3]]
        cache.commit(slots, tree.seq_lens, tensor([[0, 2, 3, 4]]), tensor([3]), is_chain=False)
        next_states = backend.forward(cache, ForwardBatch.causal(slots, tensor([text[8:]]), tensor([8]), 16)).last[0]

        reference = self.reference_logits(text, len(text))
        logits = self.logits(torch.cat([prompt_states, path_states, next_states]))[:, : reference.shape[1]]
        errors = (logits - reference).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-6)
        # In half precision, rounding alone can send a token to another expert. So a pass may have a few wrong tokens.
        is_float32 = prompt_states.dtype == torch.float32
        best_of_each_pass = [of_pass.min() for of_pass in errors.split([5, 3, 3])]
        error = errors.max() if is_float32 else torch.stack([errors.median(), *best_of_each_pass]).max()
        if not error <= (5e-4 if is_float32 else 0.1):
            raise UnsupportedModelError(f"in the self-check, its decoded logits were {error:.2%} off its own")
