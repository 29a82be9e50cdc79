"""A small language model with the target's tokenizer (arXiv 2211.17192, 2302.01318).

Having read x_0..x_t it predicts x_{t+1}, so position t answers to teacher row t. It reads no target features.
"""

from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import GenerationConfig

from draftsmith.config import DrafterSettings
from draftsmith.drafters.base import Context, Guesses, Prediction, Reading, Session, TrainedDrafter
from draftsmith.drafters.tree import Tree, pick
from draftsmith.errors import DraftsmithError
from draftsmith.target.cache import Cache
from draftsmith.target.checkpoint import Checkpoint
from draftsmith.target.graphs import Graphs
from draftsmith.target.model import LanguageModel, causal


class Standalone(TrainedDrafter):
    family = "standalone"
    starts_from_draft = True

    def __init__(self, draft: LanguageModel, adapted: Any = None) -> None:
        super().__init__()
        self.draft = draft
        self.model = adapted or draft.model
        self.cache_bytes_per_token = draft.cache_bytes_per_token

    @classmethod
    def create(cls, target: LanguageModel, settings: DrafterSettings, draft: Checkpoint | None) -> Self:
        assert draft is not None
        model = _fit_vocabulary(draft.load(torch.float32), target.vocab_size).requires_grad_()
        adapted = None
        if lora := settings.lora:
            from peft import LoraConfig, get_peft_model  # slow to import

            config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.modules)
            try:
                adapted = get_peft_model(model, config)
            except ValueError as error:
                raise DraftsmithError(f"drafter.lora.modules: {error}") from error
            if hasattr(model.get_output_embeddings(), "base_layer"):
                raise DraftsmithError("drafter.lora.modules: LoRA cannot adapt the output head. Leave it out.")
        return cls(LanguageModel(model, target.hardware, draft.name, frozen=False), adapted)

    @classmethod
    def load(cls, target: LanguageModel, name: str) -> Self:
        model = _fit_vocabulary(Checkpoint(name, target.hardware).load(), target.vocab_size)
        return cls(LanguageModel(model, target.hardware, name))

    def save(self, folder: Path, target: Checkpoint, depth: int) -> None:
        model = self.model if self.model is self.draft.model else self.model.merge_and_unload()
        if (dtype := target.hardware.dtype) == torch.float32:
            # Weights that fit float16 decode about twice as fast on a CPU: see target/packing.py.
            for parameter in model.parameters():
                parameter.data.copy_(parameter.data.clamp(-65504, 65504).half())
        for parameter in model.parameters():  # not `model.to`, which would round the RoPE frequencies too
            parameter.data = parameter.data.to(dtype)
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

    def forward(self, tokens: Tensor, hidden: Tensor, features: Tensor) -> list[Prediction]:
        tokens = tokens[:, : self.draft.context]
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        return [Prediction(self.draft.read(tokens)[0], self.draft.head, positions)]

    def checkpoint_activations(self) -> None:
        self.draft.model.activation_checkpointing_enable()

    def session(self, rows: int, capacity: int, graphs: Graphs) -> Session:
        return _Session(self.draft, rows, capacity, graphs)


class _Session(Session):
    """Its cache runs one token ahead of the target's: it has read the root."""

    def __init__(self, draft: LanguageModel, rows: int, capacity: int, graphs: Graphs) -> None:
        self.draft, self.graphs = draft, graphs
        self.cache = Cache(draft.shapes, rows, capacity)
        self.roots = draft.head.weight.new_zeros(rows, draft.head.weight.shape[1], device=draft.device)

    def read(self, reading: Reading) -> None:
        tokens, start, last = reading.tokens, reading.start, reading.count
        if reading.is_own_chain:
            # Drafting left all but the chain's last token in the right slots already.
            tokens = tokens.gather(1, torch.stack([last - 1, last], 1))
            start, last = start + last - 1, torch.ones_like(last)
        elif not reading.is_prompt:
            tokens, start, last = tokens[:, 1:], start + 1, last - 1
        ancestors = causal(len(tokens), tokens.shape[1], tokens.device)
        hidden, _ = self.draft.step(
            self.cache, reading.rows, reading.span, tokens, start, ancestors, compiled=not reading.is_prompt
        )
        self.roots[reading.rows] = pick(hidden, last)

    def guess(self, context: Context, tree: Tree, width: int) -> Guesses:
        if tree.size == 1:
            return Guesses(self.draft.logits(self.roots[context.rows, None]))

        def step(*inputs: Tensor) -> tuple[Tensor]:
            tokens, start, ancestors = inputs
            hidden, _ = self.draft.step(self.cache, context.rows, context.span, tokens, start, ancestors, compiled=True)
            return (self.draft.logits(hidden),)

        inputs = tree.tokens[:, -width:], context.lengths, tree.ancestors[:, -width:]
        return Guesses(self.graphs.run(("draft", context.span), step, *inputs)[0])

    def copy(self, source: int, destination: int, length: int) -> None:
        self.cache.copy(source, destination, length)
        self.roots[destination] = self.roots[source]


def _fit_vocabulary(model: Any, size: int) -> Any:
    """Pads or cuts the draft's vocabulary to the target's. A padding token gets the mean row: an unlikely one."""
    if (known := model.get_output_embeddings().out_features) != size:
        model.resize_token_embeddings(size, mean_resizing=False)
        head = model.get_output_embeddings()
        for table in (model.get_input_embeddings().weight, head.weight, head.bias):
            if table is not None:
                table.data[known:] = table.data[:known].mean(0)
    return model
