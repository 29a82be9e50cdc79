"""What the families that grow on the target share: their sizes, a reduced vocabulary, and their files."""

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from draftsmith.drafters.architecture import Architecture
from draftsmith.drafters.base import Guesses, Origin, Outline, TrainedDrafter
from draftsmith.drafters.layers import Attention
from draftsmith.errors import DraftsmithError
from draftsmith.target.checkpoint import Checkpoint, find_file
from draftsmith.target.head import Head, Vocabulary
from draftsmith.target.model import LanguageModel
from draftsmith.target.packing import pack, pack_linears, round_for_serving

ARCHITECTURE, WEIGHTS = "architecture.json", "model.safetensors"


class Output(nn.Module):
    """The target's head over the draft vocabulary: borrowed as it is, or a copy to train."""

    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(sizes.vocab_size, sizes.width)) if sizes.train_head else None
        self._packed: Callable[[Tensor], Tensor] | None = None

    @property
    def head(self) -> Head:
        return self._borrowed if self.weight is None else Head(self.weight, vocabulary=self._vocabulary)

    def bind(self, target: LanguageModel, vocabulary: Vocabulary | None, is_new: bool) -> None:
        self._vocabulary = vocabulary
        if self.weight is None:
            self._borrowed = target.head.over(vocabulary, target.device)
            self._packed = None if vocabulary else target.project
        elif is_new:
            self.weight.data.copy_(target.head.over(vocabulary, target.device).weight * target.head.scale)

    def pack(self) -> None:
        self._packed = self._packed or pack(self.head.weight, self.head.bias)

    def project(self, hidden: Tensor) -> Tensor:
        return (self._packed or self.head.project)(hidden)

    def forward(self, hidden: Tensor) -> Guesses:
        return Guesses(self.head.finish(self.project(hidden)), vocabulary=self._vocabulary, states=hidden)


class Grown(TrainedDrafter):
    """A family builds its modules from `sizes` alone. The target's embeddings are read, never copied."""

    target: LanguageModel
    vocabulary: Tensor | None  # the draft vocabulary's token ids, ascending

    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        self.sizes, self.feature_layers = sizes, sizes.feature_layers
        is_reduced = sizes.vocab_size < sizes.target_vocab_size
        self.register_buffer("vocabulary", torch.arange(sizes.vocab_size) if is_reduced else None)

    @staticmethod
    @abstractmethod
    def defaults(target_layers: int) -> dict[str, Any]:
        """The sizes that hold where a recipe is silent."""

    @classmethod
    def outline(cls, origin: Origin) -> Outline:
        with torch.device("meta"):
            drafter = cls(cls._sizes(origin))
        return Outline(sum(weight.numel() for weight in drafter.parameters()), drafter.feature_layers)

    @classmethod
    def create(cls, target: LanguageModel, origin: Origin) -> Self:
        drafter = cls(cls._sizes(origin))
        if origin.draft:
            drafter._read_weights(origin.draft)
        elif drafter.vocabulary is not None:
            # Ties go to the lower id, which most tokenizers give to the commoner token.
            commonest = origin.token_counts().argsort(descending=True, stable=True)[: len(drafter.vocabulary)]
            drafter.vocabulary = commonest.sort().values
        return drafter.bind(target, torch.float32, is_new=not origin.draft)

    @classmethod
    def load(cls, target: LanguageModel, name: str) -> Self:
        drafter = cls(_read_sizes(name))
        drafter._read_weights(name)
        return drafter.bind(target, target.hardware.dtype).freeze()

    def bind(self, target: LanguageModel, dtype: torch.dtype, is_new: bool = False) -> Self:
        if {target.width, target.model.get_input_embeddings().weight.shape[1]} != {self.sizes.width}:
            raise DraftsmithError(f"{target.name} projects its embeddings, which {self.family} cannot follow.")
        self.target = target
        self.to(target.device, dtype)
        vocabulary = None if self.vocabulary is None else Vocabulary(self.vocabulary, target.vocab_size)
        for module in self.modules():
            if isinstance(module, Output):
                module.bind(target, vocabulary, is_new)
            elif isinstance(module, Attention):
                self.cache_bytes_per_token += 2 * module.k_proj.out_features * dtype.itemsize
        return self

    def freeze(self) -> Self:
        """Makes it faster to decode with. Its weights must not change afterwards."""
        self.eval().requires_grad_(False)
        for module, packed in pack_linears(self).items():
            module.forward = packed
        for module in self.modules():
            if isinstance(module, Output):
                module.pack()
        return self

    def save(self, folder: Path, target: Checkpoint, depth: int) -> None:
        round_for_serving(self.parameters(), target.hardware.dtype)
        folder.mkdir(parents=True, exist_ok=True)
        save_file({name: tensor.contiguous() for name, tensor in self.state_dict().items()}, folder / WEIGHTS)
        (folder / ARCHITECTURE).write_text(self.sizes.model_dump_json(indent=2) + "\n")

    @property
    def state_width(self) -> int:
        return self.sizes.width

    @property
    def like(self) -> Tensor:
        """Has the drafter's device and dtype. In training that is float32, whatever the target's is."""
        return next(self.parameters())

    def embed(self, tokens: Tensor) -> Tensor:
        return self.target.embed(tokens).to(self.like.dtype)

    @classmethod
    def _sizes(cls, origin: Origin) -> Architecture:
        if origin.draft:
            return _read_sizes(origin.draft)
        config, mask = origin.target.config, origin.target.tokenizer.mask_token_id
        return Architecture.resolve(origin.settings, cls.defaults(config.num_hidden_layers), config, mask)

    def _read_weights(self, name: str) -> None:
        try:
            self.load_state_dict(load_file(find_file(name, WEIGHTS) or Path(name, WEIGHTS)))
        except (OSError, SafetensorError, RuntimeError) as error:
            reason = " ".join(str(error).split())[:200]
            raise DraftsmithError(f"{name}: {WEIGHTS} is missing or damaged ({reason}). Restore it.") from error


def _read_sizes(name: str) -> Architecture:
    try:
        return Architecture.model_validate_json(
            (find_file(name, ARCHITECTURE) or Path(name, ARCHITECTURE)).read_bytes()
        )
    except (OSError, ValidationError) as error:
        raise DraftsmithError(f"{name}: {ARCHITECTURE} is missing or damaged. Restore it.") from error
