"""What a drafter owes the trainer and the engine. They know no family."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from torch import Tensor, nn

from draftsmith.config import DrafterSettings
from draftsmith.drafters.tree import Tree
from draftsmith.target.checkpoint import Checkpoint
from draftsmith.target.graphs import Graphs
from draftsmith.target.head import Head
from draftsmith.target.model import LanguageModel


@dataclass(frozen=True)
class Context:
    """The rows being decoded, as a round begins."""

    rows: slice
    history: Tensor  # [rows, span]: prompt and reply, up to the root; junk after it
    lengths: Tensor  # [rows]: tokens the target has read, which is the root's position

    @property
    def span(self) -> int:
        """No row reaches this slot in this round."""
        return self.history.shape[1]


@dataclass(frozen=True)
class Reading:
    """Text that the target has just read for good: a piece of the prompt, or a round's accepted path."""

    rows: slice
    span: int
    start: Tensor  # [rows]: the position of the first token
    count: Tensor  # [rows]: how many of the `width` tokens are real; at least one
    tokens: Tensor  # [rows, width + 1]: those, then the token that follows them
    hidden: Tensor  # [rows, width, target width]: the target's last hidden states
    features: Tensor  # [rows, width, layers * target width]: the inputs of the drafter's `feature_layers`
    is_prompt: bool = False
    is_own_chain: bool = False  # the path lay along a single chain that this drafter proposed


@dataclass(frozen=True)
class Guesses:
    """A drafter's view of what follows each node of a frontier."""

    scores: Tensor  # [rows, width, choices]: logits over the vocabulary, or log-probabilities of `tokens`
    tokens: Tensor | None = None  # [rows, width, choices]; a score of -inf marks an empty place

    def best(self, count: int) -> tuple[Tensor, Tensor]:
        """The likeliest tokens and their log-probabilities, each [rows, width, count]."""
        if (lacking := count - self.scores.shape[-1]) > 0:
            tokens, scores = self.best(count - lacking)
            pad = nn.functional.pad
            return pad(tokens, (0, lacking)), pad(scores, (0, lacking), value=float("-inf"))
        if self.tokens is None:
            scores, tokens = self.scores.log_softmax(-1).topk(count)
            return tokens, scores
        scores, places = self.scores.topk(count)
        return self.tokens.gather(-1, places), scores


class Session(ABC):
    """A drafter's state for one batch. It lives in tensors updated in place, so that rounds can be graphed."""

    @abstractmethod
    def guess(self, context: Context, tree: Tree, width: int) -> Guesses:
        """Guesses for the last `width` nodes. A round asks for the root alone, then as the tree grows."""

    def read(self, reading: Reading) -> None:  # noqa: B027
        """Takes in accepted text, and forgets whatever was drafted."""

    def observe(self, tree: Tree, logits: Tensor) -> None:  # noqa: B027
        """Sees the target's logits at every node of a proposal, accepted or not."""

    def copy(self, source: int, destination: int, length: int) -> None:  # noqa: B027
        """Gives `destination` the state of `source`, of whose tokens only the first `length` matter."""


class Drafter(nn.Module, ABC):
    family: ClassVar[str]
    has_probabilities: ClassVar[bool] = True  # its guesses are whole distributions, so it can sample
    max_depth: int | None = None
    feature_layers: tuple[int, ...] = ()  # the target layers whose inputs it reads
    cache_bytes_per_token: int = 0
    policy: str | None = None  # stored with an exported drafter

    @abstractmethod
    def session(self, rows: int, capacity: int, graphs: Graphs) -> Session: ...

    def default_policy(self, on_gpu: bool) -> str:
        return "chain:4"

    def forget(self) -> None:
        """Drops anything learnt from earlier replies, as a fair measurement needs."""


@dataclass(frozen=True)
class Prediction:
    """One depth of a drafter's training pass."""

    hidden: Tensor  # [rows, positions, width]
    head: Head
    teacher_rows: Tensor  # [rows, positions]: the target position whose next-token distribution is the lesson
    weight: float = 1.0


class TrainedDrafter(Drafter):
    """A drafter with weights. Its parameters are its own: the target's are never among them."""

    starts_from_draft: ClassVar[bool] = False  # `create` needs the recipe's `draft`

    @classmethod
    @abstractmethod
    def create(cls, target: LanguageModel, settings: DrafterSettings, draft: Checkpoint | None) -> Self:
        """The drafter before training, with float32 weights."""

    @classmethod
    @abstractmethod
    def load(cls, target: LanguageModel, name: str) -> Self:
        """What `save` wrote, from a folder or the Hub, ready to decode."""

    @abstractmethod
    def save(self, folder: Path, target: Checkpoint, depth: int) -> None:
        """Writes the weights for serving with drafts of `depth` tokens. Training ends here."""

    @abstractmethod
    def forward(self, tokens: Tensor, hidden: Tensor, features: Tensor) -> list[Prediction]:
        """A teacher-forced pass over right-padded rows, given the target's states for them."""

    def checkpoint_activations(self) -> None:
        """Trades compute for memory, where the drafter is deep enough for that to matter."""
