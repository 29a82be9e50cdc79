"""What the families that grow on the target share: their sizes, a reduced vocabulary, saving and restoring."""

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.drafters.base import DrafterInfo, DrafterInitArgs, DraftOutput, TrainableDrafter
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.layers import Attention
from draftsmith.drafters.weights import DrafterWeights
from draftsmith.errors import DraftsmithError
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.lm_head import DraftVocab, LMHead
from draftsmith.models.model_spec import ModelSpec
from draftsmith.models.prepack import pack, prepack_linears, round_for_serving


class DraftLMHead(nn.Module):
    """The target's head over the draft vocabulary: borrowed as it is, or a copy to train."""

    def __init__(self, sizes: DrafterConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(sizes.vocab_size, sizes.width)) if sizes.train_head else None
        self._packed: Callable[[Tensor], Tensor] | None = None

    @property
    def head(self) -> LMHead:
        return self._borrowed if self.weight is None else LMHead(self.weight, vocabulary=self._vocabulary)

    def bind(self, target: LanguageModel, vocabulary: DraftVocab | None, is_new: bool) -> None:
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

    def forward(self, hidden: Tensor) -> DraftOutput:
        return DraftOutput(self.head.finish(self.project(hidden)), vocabulary=self._vocabulary, states=hidden)


class FeatureDrafter(TrainableDrafter):
    """A family builds its modules from `sizes` alone. The target's embeddings are read, never copied."""

    target: LanguageModel
    vocabulary: Tensor | None  # the draft vocabulary's token ids, ascending
    embeddings: Tensor | None  # an imported drafter's, where they are not the target's. They are never trained

    def __init__(self, sizes: DrafterConfig) -> None:
        super().__init__()
        self.sizes, self.feature_layers = sizes, sizes.feature_layers
        self.register_buffer("vocabulary", torch.arange(sizes.vocab_size) if sizes.is_reduced else None)
        table = torch.empty(sizes.target_vocab_size, sizes.width) if sizes.own_embeddings else None
        self.register_buffer("embeddings", table)

    @staticmethod
    @abstractmethod
    def defaults(target_layers: int) -> dict[str, Any]:
        """The sizes that hold where a recipe is silent."""

    @classmethod
    def outline(cls, origin: DrafterInitArgs) -> DrafterInfo:
        with torch.device("meta"):
            drafter = cls(cls._sizes(origin))
        return DrafterInfo(
            sum(weight.numel() for weight in drafter.parameters()), drafter.sizes, drafter.feature_layers
        )

    @classmethod
    def create(cls, target: LanguageModel, origin: DrafterInitArgs) -> Self:
        drafter = cls(cls._sizes(origin))
        if origin.stored:
            drafter.load_state_dict(origin.stored.tensors)
        elif drafter.vocabulary is not None:
            # Ties go to the lower id, which most tokenizers give to the commoner token.
            commonest = origin.token_counts().argsort(descending=True, stable=True)[: len(drafter.vocabulary)]
            drafter.vocabulary = commonest.sort().values
        return drafter.bind(target, torch.float32, is_new=not origin.stored)

    @classmethod
    def restore(cls, target: LanguageModel, stored: DrafterWeights) -> Self:
        drafter = cls(stored.sizes)
        drafter.load_state_dict(stored.tensors)
        return drafter.bind(target, target.hardware.dtype).eval()

    @classmethod
    def tensor_shapes(cls, sizes: DrafterConfig) -> dict[str, torch.Size]:
        with torch.device("meta"):
            return {name: tensor.shape for name, tensor in cls(sizes).state_dict().items()}

    def bind(self, target: LanguageModel, dtype: torch.dtype, is_new: bool = False) -> Self:
        if {target.width, target.model.get_input_embeddings().weight.shape[1]} != {self.sizes.width}:
            raise DraftsmithError(f"{target.name} projects its embeddings, which {self.family} cannot follow.")
        self.target = target
        self.to(target.device, dtype)
        vocabulary = None if self.vocabulary is None else DraftVocab(self.vocabulary, target.vocab_size)
        for module in self.modules():
            if isinstance(module, DraftLMHead):
                module.bind(target, vocabulary, is_new)
            elif isinstance(module, Attention):
                self.cache_bytes_per_token += 2 * module.k_proj.out_features * dtype.itemsize
        return self

    def freeze(self) -> Self:
        """Makes it faster to decode with. Its weights must not change afterwards."""
        self.eval().requires_grad_(False)
        for module, packed in prepack_linears(self).items():
            module.forward = packed
        for module in self.modules():
            if isinstance(module, DraftLMHead):
                module.pack()
        return self

    def save(self, folder: Path, target: ModelSpec, depth: int) -> None:
        round_for_serving(self.parameters(), target.hardware.dtype)
        DrafterWeights(self.family, self.sizes, self.state_dict()).write(folder)

    @property
    def state_width(self) -> int:
        return self.sizes.width

    @property
    def like(self) -> Tensor:
        """Has the drafter's device and dtype. In training that is float32, whatever the target's is."""
        return next(self.parameters())

    def embed(self, tokens: Tensor) -> Tensor:
        if self.embeddings is not None:
            return F.embedding(tokens, self.embeddings)
        return self.target.embed(tokens).to(self.like.dtype)

    @classmethod
    def _sizes(cls, origin: DrafterInitArgs) -> DrafterConfig:
        if origin.stored:
            return origin.stored.sizes
        config, mask = origin.target.config, origin.target.tokenizer.mask_token_id
        return DrafterConfig.resolve(origin.settings, cls.defaults(config.num_hidden_layers), config, mask)
