"""A stock transformers model, run over our cache with our attention. Targets and standalone drafts are both."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from draftsmith.errors import DraftsmithError
from draftsmith.models import introspection as anatomy
from draftsmith.models.attention import IMPLEMENTATION, runs_of_like_length, visibility
from draftsmith.models.compilation import Compiler
from draftsmith.models.hardware import Hardware, has_native_grouped_mm
from draftsmith.models.kv_cache import KVCache
from draftsmith.models.lm_head import LMHead
from draftsmith.models.model_spec import ModelSpec
from draftsmith.models.prepack import prepack_linears

logger = logging.getLogger(__name__)

_UNAPPLIED_SETTINGS = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "suppress_tokens": [], "bad_words_ids": []}


def causal_mask(rows: int, width: int, device: torch.device) -> Tensor:
    """The `ancestors` of plain text."""
    return torch.ones(width, width, dtype=torch.bool, device=device).tril().expand(rows, -1, -1)


class _Reached(Exception):
    """Ends a pass at a layer, from inside the model's own forward."""


class LanguageModel:
    """Not an `nn.Module`, so a drafter can hold its target without owning the weights.

    A `frozen` model's weights are packed or compiled for speed, and must not change afterwards.
    """

    def __init__(self, model: Any, hardware: Hardware, name: str = "the model", frozen: bool = True) -> None:
        self.model, self.hardware, self.name = model, hardware, name
        self._decoder = model.get_decoder()
        self.device: torch.device = model.get_input_embeddings().weight.device
        self.vocab_size: int = model.get_output_embeddings().out_features
        self.width: int = model.get_output_embeddings().in_features
        self.context, clamp_reason = anatomy.context_length(self._decoder.config)
        if clamp_reason:
            logger.warning("%s is limited to %d tokens: %s.", name, self.context, clamp_reason)
        if frozen:
            model.eval().requires_grad_(False)
        try:
            with torch.no_grad(), anatomy.patched((part, "training", False) for part in model.modules()):
                self._prepare(frozen)
                self._check_against_plain_forward()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a foreign architecture can fail in any way
            known = isinstance(error, anatomy.UnsupportedModelError)
            reason = error if known else f"it does not run on transformers' attention interface ({error!r})"
            raise DraftsmithError(f"Cannot decode with {name}: {reason}.") from error

    @classmethod
    def load(cls, checkpoint: ModelSpec, adapter: Path | None = None) -> "LanguageModel":
        model = checkpoint.load(spread=checkpoint.hardware.spread, adapter=adapter)
        for setting, neutral in _UNAPPLIED_SETTINGS.items():
            if getattr(model.generation_config, setting, None) not in (None, neutral):
                logger.warning(
                    "%s sets %s for transformers' generate. Draftsmith does not apply it.", checkpoint.name, setting
                )
        return cls(model, checkpoint.hardware, checkpoint.name)

    @property
    def head(self) -> LMHead:
        return LMHead.of(self.model)

    @property
    def cache_bytes_per_token(self) -> int:
        """On the first device: where the model is spread, the others hold a like share."""
        return sum(shape.bytes_per_token for shape in self.shapes if shape.device == self.shapes[0].device)

    def step(
        self,
        cache: KVCache,
        rows: slice,
        span: int,
        tokens: Tensor,
        start: Tensor,
        ancestors: Tensor,
        feature_layers: Sequence[int] = (),
        compiled: bool = False,
        until: int | None = None,
        resume: tuple[int, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Reads `tokens` [rows, width], the last nodes of a tree that follows `start` cached tokens.

        `ancestors` is [rows, width, nodes], and `span` bounds `start + nodes`. Returns the last hidden
        states and the features: the inputs of `feature_layers`, side by side.

        The pass can be split at a layer. With `until` it stops there, and returns that layer's input in place of
        the last hidden states. `resume` takes the layer and its input, and runs the rest.
        """
        # A node past the context is never emitted, but must not index past a table of positions.
        positions = (start[:, None] + ancestors.sum(-1) - 1).clamp(max=self.context - 1)
        runs = () if self.hardware.static else runs_of_like_length((start + ancestors.shape[-1]).tolist())
        visible = {shape: visibility(start, ancestors, span, shape, runs) for shape in self._distinct_shapes}
        inputs: dict[int, Tensor] = {}

        def run_layer(index: int, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kw: Any) -> Any:
            if resume and index < resume[0]:
                return (hidden, None) if self._layers_return_tuples else hidden
            if resume and index == resume[0]:
                hidden = resume[1].to(hidden)
            if index in feature_layers or index == until:
                inputs[index] = hidden.to(self.device)
            if index == until:
                raise _Reached
            entries = cache.layers[index][rows]
            return forward(hidden, *args, entries=entries, visible=visible[self.shapes[index]], **kw)

        compiled = compiled and bool(self._compiled_forwards)
        forwards = self._compiled_forwards if compiled else self._forwards
        routes = [
            (layer, "forward", partial(run_layer, index, forward))
            for index, (layer, forward) in enumerate(zip(self._layers, forwards, strict=True))
        ]
        with anatomy.patched(self._overrides + routes), suppress(_Reached):
            output = self._decoder(input_ids=tokens, position_ids=positions, use_cache=False)
        hidden = output.last_hidden_state.to(self.device) if until is None else inputs[until]
        return hidden, _side_by_side([inputs[index] for index in feature_layers], hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._current_head.finish(self.project(hidden))

    def project(self, hidden: Tensor) -> Tensor:
        head = self._current_head
        return (self._packed_head or head.project)(hidden.to(head.weight.dtype)).to(self.device)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(tokens)

    def read(self, tokens: Tensor, feature_layers: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        """As `step`, for whole right-padded rows, by the model's own forward. Gradients flow."""
        inputs: dict[int, Tensor] = {}

        def keep(index: int, layer: Any, arguments: tuple[Tensor, ...]) -> None:
            inputs[index] = arguments[0].to(self.device)

        with ExitStack() as hooks:  # `output_hidden_states` would hold every layer's
            for index in feature_layers:
                hooks.enter_context(self._layers[index].register_forward_pre_hook(partial(keep, index)))
            hidden = self._decoder(input_ids=tokens, use_cache=False).last_hidden_state.to(self.device)
        return hidden, _side_by_side([inputs[index] for index in feature_layers], hidden)

    @torch.no_grad()
    def plain_logits(self, tokens: Sequence[int], last: int) -> Tensor:
        """[last, vocab], with none of our code in the way: the oracle for every check of exactness."""
        ids = torch.tensor([tokens], device=self.device)
        return self.model(ids, use_cache=False, logits_to_keep=last).logits[0, -last:].float().to(self.device)

    @property
    def _current_head(self) -> LMHead:
        """In training, a wrapper may replace the weight."""
        return self._frozen_head or self.head

    def _prepare(self, frozen: bool) -> None:
        self._layers = anatomy.find_layers(self._decoder)
        probe = torch.zeros(1, 2, dtype=torch.long, device=self.device)
        outputs: list[object] = []
        with self._layers[0].register_forward_hook(lambda layer, inputs, output: outputs.append(output)):
            self.shapes = anatomy.observe_attention(self._decoder, probe)
        self._layers_return_tuples = isinstance(outputs[0], tuple)
        self._distinct_shapes = set(self.shapes)
        self._forwards = [layer.forward for layer in self._layers]
        # transformers picks graph-safe experts only when it sees a capture, and compiled code hides that from it.
        has_experts = any(type(module).__name__.endswith("Experts") for module in self._decoder.modules())
        compiles = frozen and self.hardware.compile and not has_experts
        compiler = Compiler(f"the layers of {self.name}")
        self._compiled_forwards = [compiler.compile(forward) for forward in self._forwards if compiles]
        if has_experts and self.hardware.graphs and has_native_grouped_mm(self.device, self.model.dtype):
            self._choose_grouped_mm()
        packed = prepack_linears(self.model) if frozen and not compiles else {}
        self._frozen_head = self.head if frozen else None
        self._packed_head = packed.pop(self.model.get_output_embeddings(), None)
        self._overrides: list[anatomy.Override] = [anatomy.attention_override(self._decoder, IMPLEMENTATION)]
        for module in self._decoder.modules():
            if module in packed:
                self._overrides.append((module, "forward", packed[module]))
            # Within `context` these never rescale, and asking whether to would sync with the host.
            if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
                self._overrides.append((module, "rope_type", "default"))

    def _choose_grouped_mm(self) -> None:
        """For a few tokens transformers would copy each one's experts to save kernel launches, free in a graph."""
        if self._decoder.get_experts_implementation()[""] == "auto":
            self._decoder.set_experts_implementation("grouped_mm")

    def _check_against_plain_forward(self) -> None:
        """Reads five tokens, then a tree whose path of three more passes by a decoy."""
        text = [(37 * index + 11) % self.vocab_size for index in range(8)]
        decoy = (text[6] + 1) % self.vocab_size
        tensor = partial(torch.tensor, device=self.device)
        ancestors = tensor([[[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]]).bool()
        step = partial(self.step, KVCache(self.shapes, 1, 16), slice(0, 1), 16)
        prompt, _ = step(tensor([text[:5]]), tensor([0]), causal_mask(1, 5, self.device))
        tree, _ = step(tensor([[text[5], decoy, *text[6:]]]), tensor([5]), ancestors)
        ours = self.logits(torch.cat([prompt[0], tree[0, [0, 2, 3]]]))
        plain = self.plain_logits(text, len(text))
        errors = (ours - plain).norm(dim=-1) / plain.norm(dim=-1).clamp(min=1e-6)
        # In half precision, rounding alone can send a token to another expert.
        error, limit = (errors.max(), 5e-4) if prompt.dtype == torch.float32 else (errors.median(), 0.1)
        if not error <= limit:
            raise anatomy.UnsupportedModelError(
                f"in the self-check, its logits on our cache and attention were {error:.2%} off its own"
            )


Loader = Callable[[], LanguageModel]  # for work that may turn out to need no weights


def _side_by_side(features: list[Tensor], hidden: Tensor) -> Tensor:
    return torch.cat(features, -1) if features else hidden[..., :0]
