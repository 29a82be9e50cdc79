"""A whole causal language model. Targets and draft models are both of this class."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.errors import DraftsmithError
from draftsmith.models import introspection
from draftsmith.models.decode_backend import DecodeBackend, ForwardBatch
from draftsmith.models.embeddings_and_head import EmbeddingsAndHead
from draftsmith.models.hardware import Hardware
from draftsmith.models.hidden_states import HiddenStates
from draftsmith.models.introspection import Patch, UnsupportedModelError
from draftsmith.models.model_spec import ModelSpec
from draftsmith.models.transformers_backend import TransformersBackend, token_by_token
from draftsmith.models.tree_attention_backend import EndOfPass, TreeAttentionBackend

logger = logging.getLogger(__name__)

# The settings of a generation config that we do not apply, each with the value at which it has no effect.
_IGNORED_SETTINGS = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "suppress_tokens": [], "bad_words_ids": []}


class LanguageModel(EmbeddingsAndHead):
    """`forward` is the model's own, and is all that training needs. `backend` decodes with a cache."""

    def __init__(self, model: Any, hardware: Hardware, name: str = "the model", frozen: bool = True) -> None:
        super().__init__(model, hardware, name, frozen)
        self._decoder = introspection.find_decoder(model)
        if reason := introspection.context_length(self.config).limit_reason:
            logger.warning("%s is limited to %d tokens: %s.", name, self.max_model_len, reason)

    @classmethod
    def load(cls, spec: ModelSpec, adapter: Path | None = None) -> "LanguageModel":
        model = spec.load(spread=spec.hardware.is_spread, adapter=adapter)
        for setting, neutral in _IGNORED_SETTINGS.items():
            if getattr(model.generation_config, setting, None) not in (None, neutral):
                message = "%s sets %s for transformers' generate. Draftsmith does not apply it."
                logger.warning(message, spec.name, setting)
        return cls(model, spec.hardware, spec.name)

    @cached_property
    def backend(self) -> DecodeBackend:
        """The backend is made and checked at first use, so a model that none can decode still serves for training."""
        eval_mode = [Patch(module, "training", False) for module in self.model.modules()]
        with torch.no_grad(), introspection.patched(eval_mode):
            try:
                return self._checked(partial(TreeAttentionBackend, self))
            except UnsupportedModelError as error:
                reason = str(error)
            for forward in (self.forward, token_by_token(self.forward)):
                try:
                    backend = self._checked(partial(TransformersBackend, self, forward, reason))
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

    def forward(self, token_ids: Tensor, aux_layer_ids: Sequence[int] = (), cache: Any = None) -> HiddenStates:
        """Run whole sequences, padded on the right, or extend one of transformers' caches. Gradients flow."""
        layer_inputs: dict[int, Tensor] = {}

        def keep_input(layer_id: int, layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            layer_inputs[layer_id] = self._single_stream(arguments[0], token_ids).to(self.device)

        with ExitStack() as hooks:  # `output_hidden_states` would hold those of every layer
            for layer_id in aux_layer_ids:
                hooks.enter_context(self._layers[layer_id].register_forward_pre_hook(partial(keep_input, layer_id)))
            options = {"use_cache": False} if cache is None else {"use_cache": True, "cache": cache}
            last = self._decoder(input_ids=token_ids, **options).last_hidden_state.to(self.device)
        return HiddenStates.of_layers(last, [layer_inputs[layer_id] for layer_id in aux_layer_ids])

    def layer_input(self, token_ids: Tensor, layer_id: int) -> Tensor:
        """Return the hidden states that enter a layer, and run none of the layers from there on."""
        captured: list[Tensor] = []

        def stop(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            captured.append(self._single_stream(arguments[0], token_ids).to(self.device))
            raise EndOfPass

        with self._layers[layer_id].register_forward_pre_hook(stop), suppress(EndOfPass):
            self._decoder(input_ids=token_ids, use_cache=False)
        return captured[0]

    @torch.no_grad()
    def reference_logits(self, token_ids: Sequence[int], count: int) -> Tensor:
        """Return the last `count` logits of the unmodified model, which every check of exactness compares with."""
        input_ids = torch.tensor([token_ids], device=self.device)
        logits = self.model(input_ids, use_cache=False, logits_to_keep=count).logits
        return logits[0, -count:].float().to(self.device)

    @cached_property
    def _layers(self) -> nn.ModuleList:
        try:
            return introspection.find_layers(self._decoder)
        except UnsupportedModelError as error:
            raise DraftsmithError(f"Cannot read the hidden states of {self.name}: {error}.") from error

    def _single_stream(self, layer_input: Tensor, token_ids: Tensor) -> Tensor:
        """Hyper-connections carry several residual streams between layers, and a drafter reads their mean."""
        streams = layer_input.reshape(*token_ids.shape, -1, self.config.hidden_size)
        return streams.mean(2) if streams.shape[2] > 1 else layer_input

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
