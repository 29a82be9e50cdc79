"""A small language model with the target's tokenizer (arXiv 2211.17192, 2302.01318).

Having read x_0..x_t it predicts x_{t+1}, so position t answers to teacher row t. It reads no target features.
"""

from pathlib import Path
from typing import Any, Self

import torch
from transformers import GenerationConfig

from draftsmith.drafters.base import (
    AcceptedTokens,
    CacheConfig,
    DecodeBatch,
    DrafterInfo,
    DrafterInitArgs,
    DrafterState,
    DraftOutput,
    Prediction,
    TrainableDrafter,
    TrainingBatch,
)
from draftsmith.drafters.target_lora import with_lora
from draftsmith.drafters.tree import Tree, batched_index
from draftsmith.errors import DraftsmithError
from draftsmith.models.kv_cache import KVCache
from draftsmith.models.language_model import LanguageModel, causal_mask
from draftsmith.models.model_spec import ModelSpec
from draftsmith.models.prepack import round_for_serving


class DraftModel(TrainableDrafter):
    family = "standalone"
    options = frozenset({"lora"})
    reads_target = False

    def __init__(self, draft: LanguageModel, adapted: Any = None) -> None:
        super().__init__()
        self.draft = draft
        self.model = adapted or draft.model
        self.cache_bytes_per_token = draft.cache_bytes_per_token

    @classmethod
    def outline(cls, origin: DrafterInitArgs) -> DrafterInfo:
        if not origin.draft:
            raise DraftsmithError("This recipe starts from a small model, and names none. Pass --draft MODEL.")
        draft = ModelSpec(origin.draft, origin.target.hardware)
        return DrafterInfo(draft.parameter_count, draft.config)

    @classmethod
    def initial_model(cls, origin: DrafterInitArgs) -> Any:
        assert origin.draft
        return ModelSpec(origin.draft, origin.target.hardware).load(torch.float32)

    @classmethod
    def create(cls, target: LanguageModel, origin: DrafterInitArgs) -> Self:
        model = fit_vocabulary(cls.initial_model(origin), target.vocab_size).to(target.device).requires_grad_()
        adapted = with_lora(model, origin.settings.lora) if origin.settings.lora else None
        return cls(LanguageModel(model, target.hardware, origin.draft or cls.family, frozen=False), adapted)

    def save(self, folder: Path, target: ModelSpec, depth: int) -> None:
        model = self.model if self.model is self.draft.model else self.model.merge_and_unload()
        round_for_serving(model.parameters(), target.hardware.dtype)
        save_assistant(model, folder, target, depth)

    def forward(self, text: TrainingBatch) -> list[Prediction]:
        readable = slice(None), slice(self.draft.context)
        return [Prediction(self.draft.read(text.tokens[readable])[0], self.draft.head, text.positions()[readable])]

    @property
    def state_width(self) -> int:
        return self.draft.width

    def checkpoint_activations(self) -> None:
        self.draft.model.activation_checkpointing_enable()

    def session(self, room: CacheConfig) -> DrafterState:
        return _Session(self.draft, room)


class _Session(DrafterState):
    """Its cache runs one token ahead of the target's: it has read the root."""

    def __init__(self, draft: LanguageModel, room: CacheConfig) -> None:
        self.draft = draft
        self.cache = KVCache(draft.shapes, room.rows, room.capacity)
        self.roots = draft.head.weight.new_zeros(room.rows, draft.width, device=draft.device)

    def read(self, reading: AcceptedTokens) -> None:
        tokens, start, last = reading.tokens, reading.start, reading.count
        if reading.is_own_chain:
            # Drafting left all but the chain's last token in the right slots already.
            tokens = tokens.gather(1, torch.stack([last - 1, last], 1))
            start, last = start + last - 1, torch.ones_like(last)
        elif not reading.is_prompt:
            tokens, start, last = tokens[:, 1:], start + 1, last - 1
        ancestors = causal_mask(len(tokens), tokens.shape[1], tokens.device)
        hidden, _ = self.draft.step(
            self.cache, reading.rows, reading.span, tokens, start, ancestors, compiled=not reading.is_prompt
        )
        self.roots[reading.rows] = batched_index(hidden, last)

    def guess(self, context: DecodeBatch, tree: Tree, width: int, depth: int | None) -> DraftOutput:
        if tree.size == 1:
            hidden = self.roots[context.rows, None]
        else:
            nodes = tree.tokens[:, -width:], context.lengths, tree.ancestors[:, -width:]
            hidden, _ = self.draft.step(self.cache, context.rows, context.span, *nodes, compiled=True)
        return DraftOutput(self.draft.logits(hidden), states=hidden)

    def copy(self, source: int, destination: int, length: int) -> None:
        self.cache.copy(source, destination, length)
        self.roots[destination] = self.roots[source]


def save_assistant(model: Any, folder: Path, target: ModelSpec, depth: int) -> None:
    model.config.use_cache = True
    # transformers' assisted generation reads these from the draft, and ignores them as arguments.
    model.generation_config = GenerationConfig(
        use_cache=True,
        num_assistant_tokens=depth,
        num_assistant_tokens_schedule="constant",
        bos_token_id=target.tokenizer.bos_token_id,
        eos_token_id=sorted(target.stop_ids) or None,
    )
    model.save_pretrained(folder)
    target.tokenizer.save_pretrained(folder)


def fit_vocabulary(model: Any, size: int) -> Any:
    """Pads or cuts the draft's vocabulary to the target's. A padding token gets the mean row: an unlikely one."""
    if (known := model.get_output_embeddings().out_features) != size:
        model.resize_token_embeddings(size, mean_resizing=False)
        head = model.get_output_embeddings()
        for table in (model.get_input_embeddings().weight, head.weight, head.bias):
            if table is not None:
                table.data[known:] = table.data[:known].mean(0)
    return model
