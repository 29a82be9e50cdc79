"""A whole causal language model. Targets and draft models are both of this class."""

import logging
from collections.abc import Sequence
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
from draftsmith.models.tree_attention_backend import EndOfPass, TreeAttentionBackend

logger = logging.getLogger(__name__)

# The settings of a generation config that we do not apply, each with the value at which it has no effect.
_IGNORED_SETTINGS = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "suppress_tokens": [], "bad_words_ids": []}


class LanguageModel(EmbeddingsAndHead):
    """`forward` is the model's own, and is all that training needs. `backend` decodes with a cache."""

    def __init__(self, model: Any, hardware: Hardware, name: str = "the model", frozen: bool = True) -> None:
        super().__init__(model, hardware, name, frozen)
        self._decoder = model.get_decoder()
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
        try:
            with torch.no_grad(), introspection.patched(eval_mode):
                backend = TreeAttentionBackend(self)
                self._self_check(backend)
        except torch.OutOfMemoryError:
            raise
        except UnsupportedModelError as error:
            raise DraftsmithError(f"Cannot decode with {self.name}: {error}.") from error
        except Exception as error:  # an unknown architecture can fail in any way
            reason = f"it does not run on transformers' attention interface ({error!r})"
            raise DraftsmithError(f"Cannot decode with {self.name}: {reason}.") from error
        return backend

    def forward(self, token_ids: Tensor, aux_layer_ids: Sequence[int] = ()) -> HiddenStates:
        """Run whole sequences, padded on the right. Gradients flow."""
        layer_inputs: dict[int, Tensor] = {}

        def keep_input(layer_id: int, layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            layer_inputs[layer_id] = arguments[0].to(self.device)

        with ExitStack() as hooks:  # `output_hidden_states` would hold those of every layer
            for layer_id in aux_layer_ids:
                hooks.enter_context(self._layers[layer_id].register_forward_pre_hook(partial(keep_input, layer_id)))
            last = self._decoder(input_ids=token_ids, use_cache=False).last_hidden_state.to(self.device)
        return HiddenStates.of_layers(last, [layer_inputs[layer_id] for layer_id in aux_layer_ids])

    def layer_input(self, token_ids: Tensor, layer_id: int) -> Tensor:
        """Return the hidden states that enter a layer, and run none of the layers from there on."""
        captured: list[Tensor] = []

        def stop(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            captured.append(arguments[0].to(self.device))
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
    def _layers(self) -> list[nn.Module]:
        try:
            return introspection.find_layers(self._decoder)
        except UnsupportedModelError as error:
            raise DraftsmithError(f"Cannot read the hidden states of {self.name}: {error}.") from error

    def _self_check(self, backend: DecodeBackend) -> None:
        """Prefill five tokens, then run a tree with three more and a wrong sibling, and compare the logits."""
        text = [(37 * index + 11) % self.vocab_size for index in range(8)]
        wrong_sibling = (text[6] + 1) % self.vocab_size
        tensor = partial(torch.tensor, device=self.device)
        cache = backend.new_cache(max_batch_size=1, max_seq_len=16)
        prompt = ForwardBatch.causal(slice(0, 1), tensor([text[:5]]), seq_lens=tensor([0]), kv_len=16)
        tree = prompt._replace(
            token_ids=tensor([[text[5], wrong_sibling, *text[6:]]]),
            seq_lens=tensor([5]),
            tree_mask=tensor([[[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]]).bool(),
        )
        prompt_states = backend.forward(cache, prompt).last[0]
        path_states = backend.forward(cache, tree).last[0, [0, 2, 3]]
        logits = self.logits(torch.cat([prompt_states, path_states]))
        reference = self.reference_logits(text, len(text))
        errors = (logits - reference).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-6)
        # In half precision, rounding alone can send a token to another expert.
        is_float32 = prompt_states.dtype == torch.float32
        error = errors.max() if is_float32 else errors.median()
        if not error <= (5e-4 if is_float32 else 0.1):
            raise UnsupportedModelError(
                f"in the self-check, its logits with our KV cache and attention were {error:.2%} off its own"
            )
