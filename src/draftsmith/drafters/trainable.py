"""What training needs from a drafter. The training loop knows no family."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.config.recipe import DrafterSettings
from draftsmith.drafters.base import Drafter
from draftsmith.drafters.target_lora import TargetLoRA
from draftsmith.drafters.weights import DrafterWeights
from draftsmith.models.embeddings_and_head import EmbeddingsAndHead
from draftsmith.models.hidden_states import HiddenStates
from draftsmith.models.lm_head import DraftVocab, LMHead
from draftsmith.models.model_spec import ModelSpec
from draftsmith.models.vision import PromptImages


@dataclass(frozen=True)
class TrainingBatch:
    """Examples, padded on the right, with the target's hidden states for them.

    All that decides which positions are trained stays on the host, so that choosing them never waits for a GPU.
    """

    token_ids: Tensor  # [batch, length]
    loss_mask: Tensor  # [batch, length], on the host: the tokens that are to be predicted
    hidden_states: HiddenStates  # each [batch, length, ...]
    noise: Tensor  # [batch, length], on the host: uniform numbers that follow from the seed, step and example
    seeds: Tensor | None = None  # [batch]: those that the noise was drawn from
    images: Sequence[PromptImages | None] = ()  # for the target alone: a drafter sees the image tokens, as in vLLM
    may_sample: bool = False  # a drafter may predict from just some positions, which it chooses by the noise
    first_depth_only: bool = False  # a drafter that is unrolled may leave out its later steps
    loss_vocab: DraftVocab | None = None  # set if the loss covers only these tokens

    def shifted(self, steps: int) -> Tensor:
        """Return, at each position, the token that many steps later."""
        return F.pad(self.token_ids, (0, steps))[:, steps:]

    def positions(self) -> Tensor:
        """Return [batch, length], on the host."""
        return torch.arange(self.token_ids.shape[1]).expand(self.token_ids.shape)


@dataclass(frozen=True)
class Prediction:
    """One depth of a drafter's forward pass in training. The loss applies the LM head, a chunk at a time."""

    hidden_states: Tensor  # [batch, positions, output size]
    lm_head: LMHead
    teacher_positions: Tensor  # [batch, positions], on the host: where the target predicts the same token


class DrafterInfo(NamedTuple):
    """What is known of a drafter before any weights are loaded."""

    num_parameters: int
    config: Any  # its `DrafterConfig`, or a draft model's transformers config
    aux_layer_ids: tuple[int, ...] = ()
    num_frozen: int = 0  # of those parameters
    runs_target_layers: bool = False
    is_unrolled: bool = False  # its layers run once for each depth
    has_experts: bool = False


@dataclass(frozen=True)
class DrafterInitArgs:
    settings: DrafterSettings
    target: ModelSpec
    draft: str | None  # a small model, or a trained drafter of the family, to start from
    token_counts: Callable[[], Tensor]  # [vocab]: how often each token occurs in the corpus's responses
    weights: DrafterWeights | None = None  # those of `draft`, if it reads the target's hidden states


class TrainableDrafter(Drafter):
    """A drafter with weights. Its parameters are its own: the target's are never among them."""

    options: ClassVar[frozenset[str]]  # the `drafter` keys of a recipe that apply to it
    is_autoregressive: ClassVar[bool] = True  # it has a hidden state for each draft, which an acceptance head can read
    has_confidence_head: ClassVar[bool] = False  # it comes with an acceptance head, which is trained with it
    is_unrolled: ClassVar[bool] = False
    vocabulary: Tensor | None  # the draft vocabulary's token IDs, ascending

    def __init__(self) -> None:
        super().__init__()
        self.target_lora: TargetLoRA | None = None

    @classmethod
    @abstractmethod
    def info(cls, args: DrafterInitArgs) -> DrafterInfo:
        """Describe the drafter that `create` would make, or refuse settings that do not fit the target."""

    @classmethod
    @abstractmethod
    def create(cls, target: EmbeddingsAndHead, args: DrafterInitArgs) -> Self:
        """Return the drafter before training, with float32 weights."""

    @abstractmethod
    def save(self, folder: Path, target: ModelSpec, num_speculative_tokens: int) -> None:
        """Write the weights for serving, without any acceptance head or target LoRA. Training cannot go on after it."""

    @abstractmethod
    def forward(self, batch: TrainingBatch) -> list[Prediction]:
        """Return a teacher-forced prediction for each depth. A single one stands for every depth."""

    @property
    @abstractmethod
    def output_size(self) -> int:
        """Return the size of the hidden states that the drafter gives its LM head."""

    def gradient_checkpointing_enable(self) -> None:
        """Trade compute for memory, where the drafter is deep enough for that to matter."""
