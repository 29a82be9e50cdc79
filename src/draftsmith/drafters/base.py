"""What a drafter owes the engine and the trainer. They know no family."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor, nn

from draftsmith.config.recipe import DrafterSettings
from draftsmith.drafters.acceptance_head import AcceptanceHead
from draftsmith.drafters.target_lora import TargetLoRA
from draftsmith.drafters.tree import Tree
from draftsmith.drafters.weights import DrafterWeights
from draftsmith.models.kv_cache import KVCache
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.lm_head import DraftVocab, LMHead
from draftsmith.models.model_spec import ModelSpec

DEFAULT_CHAIN = 4  # drafts a round, where nothing says otherwise


@dataclass(frozen=True)
class CacheConfig:
    """What a session is made for."""

    rows: int
    capacity: int  # slots in a row
    nodes: int  # the most that it is shown in a round
    target_cache: KVCache  # for a drafter that runs the target's first layers itself


@dataclass(frozen=True)
class DecodeBatch:
    """The rows being decoded, as a round begins."""

    rows: slice
    history: Tensor  # [rows, span]: prompt and reply, up to the root; junk after it
    lengths: Tensor  # [rows]: tokens the target has read, which is the root's position

    @property
    def span(self) -> int:
        """No row reaches this slot in this round."""
        return self.history.shape[1]


@dataclass(frozen=True)
class AcceptedTokens:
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
class DraftOutput:
    """A drafter's view of what follows each node of a frontier."""

    scores: Tensor  # [rows, width, choices]: logits over the vocabulary, or log-probabilities of `tokens`
    tokens: Tensor | None = None  # [rows, width, choices]; a score of -inf marks an empty place
    vocabulary: DraftVocab | None = None  # the part of it that the logits cover, if not all
    states: Tensor | None = None  # [rows, width, any]: what the logits were made from, for an acceptance head

    def best(self, count: int) -> tuple[Tensor, Tensor]:
        """The likeliest tokens and their log-probabilities, each [rows, width, count]."""
        if (lacking := count - self.scores.shape[-1]) > 0:
            tokens, scores = self.best(count - lacking)
            pad = nn.functional.pad
            return pad(tokens, (0, lacking)), pad(scores, (0, lacking), value=float("-inf"))
        if self.tokens is not None:
            scores, places = self.scores.topk(count)
            return self.tokens.gather(-1, places), scores
        # Heads that ignore the path give all nodes a view of the same logits, which need ranking only once.
        logits = self.scores[:, :1] if self.scores.stride(1) == 0 else self.scores
        scores, places = logits.log_softmax(-1).topk(count)
        tokens = self.vocabulary.tokens[places] if self.vocabulary else places
        return tokens.expand(-1, self.scores.shape[1], -1), scores.expand(-1, self.scores.shape[1], -1)


class DrafterState(ABC):
    """A drafter's state for one batch. It lives in tensors updated in place, so that rounds can be graphed."""

    @abstractmethod
    def guess(self, context: DecodeBatch, tree: Tree, width: int, depth: int | None) -> DraftOutput:
        """Guesses for the last `width` nodes, which all lie at `depth` if that is given.

        A round asks for the root alone, then for each node that it adds to this tree.
        """

    def read(self, reading: AcceptedTokens) -> None:  # noqa: B027
        """Takes in accepted text, and forgets whatever was drafted."""

    def observe(self, tree: Tree, logits: Tensor) -> None:  # noqa: B027
        """Sees the target's logits at every node of a proposal, accepted or not."""

    def copy(self, source: int, destination: int, length: int) -> None:  # noqa: B027
        """Gives `destination` the state of `source`, of whose tokens only the first `length` matter."""

    def shared_states(self, context: DecodeBatch, chain: Tree) -> Tensor:
        """For a drafter with `shared_layers`: their output at each node of the chain it has just drafted."""
        raise NotImplementedError


class Silent(DrafterState):
    def guess(self, context: DecodeBatch, tree: Tree, width: int, depth: int | None) -> DraftOutput:
        raise AssertionError("plain decoding proposes nothing")


class Drafter(nn.Module, ABC):
    family: ClassVar[str]
    has_probabilities: ClassVar[bool] = True  # its guesses are whole distributions, so it can sample
    reads_target: ClassVar[bool] = True  # it needs the target's states, and so fits targets of one shape only
    observes: ClassVar[bool] = False  # its session needs `observe`, so its rounds cannot be replayed on a text
    max_depth: int | None = None
    feature_layers: tuple[int, ...] = ()  # the target layers whose inputs it reads
    shared_layers: int = 0  # it runs this many of the target's first layers, in the target's cache
    cache_bytes_per_token: int = 0
    policy: str | None = None  # stored with an exported drafter

    def __init__(self) -> None:
        super().__init__()
        self.acceptance_head: AcceptanceHead | None = None

    @abstractmethod
    def session(self, room: CacheConfig) -> DrafterState: ...

    def default_policy(self, on_gpu: bool) -> str:
        return f"chain:{DEFAULT_CHAIN}"

    def forget(self) -> None:
        """Drops anything learnt from earlier replies, as a fair measurement needs."""


@dataclass(frozen=True)
class TrainingBatch:
    """Right-padded rows to learn from, with the target's states for them."""

    tokens: Tensor  # [rows, length]
    reply_mask: Tensor  # [rows, length]: the tokens that are to be predicted
    hidden: Tensor  # [rows, length, target width]
    features: Tensor  # [rows, length, layers * target width]
    noise: Tensor  # [rows, length]: uniform numbers that follow from the seed, the step and the row
    may_sample: bool = False  # a drafter may predict from just some positions, chosen by that noise
    first_depth_only: bool = False  # a drafter that unrolls may leave out its later steps

    def ahead(self, steps: int) -> Tensor:
        """At each position, the token that many steps on."""
        return nn.functional.pad(self.tokens, (0, steps))[:, steps:]

    def positions(self) -> Tensor:
        return self.tokens.new_ones(self.tokens.shape).cumsum(1) - 1


@dataclass(frozen=True)
class Prediction:
    """One depth of a drafter's training pass."""

    hidden: Tensor  # [rows, positions, width]
    head: LMHead
    teacher_rows: Tensor  # [rows, positions]: the target position whose next-token distribution is the lesson


class DrafterInfo(NamedTuple):
    """What is known of a drafter before any weights are loaded."""

    parameters: int
    sizes: Any  # its `Architecture`, or a standalone draft's transformers config
    feature_layers: tuple[int, ...] = ()


@dataclass(frozen=True)
class DrafterInitArgs:
    """What a drafter is made from."""

    settings: DrafterSettings
    target: ModelSpec
    draft: str | None  # a small model, or a trained drafter of the family
    token_counts: Callable[[], Tensor]  # [vocab]: how often the corpus's replies hold each
    stored: DrafterWeights | None = None  # what `draft` holds, if it grew on the target


class TrainableDrafter(Drafter):
    """A drafter with weights. Its parameters are its own: the target's are never among them."""

    options: ClassVar[frozenset[str]]  # the `drafter` keys of a recipe that apply to it
    reads_drafts: ClassVar[bool] = True  # it has a state for each draft, which an acceptance head can judge
    forecasts: ClassVar[bool] = False  # it comes with an acceptance head, which is trained with it

    def __init__(self) -> None:
        super().__init__()
        self.tuned_target: TargetLoRA | None = None

    @classmethod
    @abstractmethod
    def outline(cls, origin: DrafterInitArgs) -> DrafterInfo:
        """Refuses settings that do not fit the target."""

    @classmethod
    @abstractmethod
    def create(cls, target: LanguageModel, origin: DrafterInitArgs) -> Self:
        """The drafter before training, with float32 weights."""

    @abstractmethod
    def save(self, folder: Path, target: ModelSpec, depth: int) -> None:
        """Writes the weights for serving with drafts of `depth` tokens. Training ends here."""

    @abstractmethod
    def forward(self, text: TrainingBatch) -> list[Prediction]:
        """A teacher-forced pass. A single prediction stands for every depth."""

    @property
    @abstractmethod
    def state_width(self) -> int:
        """Of the `hidden` in its predictions, and the `states` in its guesses."""

    def checkpoint_activations(self) -> None:
        """Trades compute for memory, where the drafter is deep enough for that to matter."""
