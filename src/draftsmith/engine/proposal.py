"""What passes between a policy and a verifier."""

from dataclasses import dataclass, field
from enum import Enum

from torch import Tensor

from draftsmith.config.recipe import SamplingParams
from draftsmith.drafters.base import DecodeBatch
from draftsmith.drafters.tree import Tree
from draftsmith.engine.sampling import CounterRNG


class DraftSampling(Enum):
    """How a proposal's candidates were chosen. That alone decides which verifiers are exact."""

    RANKED = "picked by rank or by score"
    CHAIN = "sampled as one chain"
    DISTINCT = "sampled without replacement"
    INDEPENDENT = "sampled as independent chains"


@dataclass(frozen=True)
class Proposal:
    tree: Tree
    depth: int  # no live node lies deeper
    choice: DraftSampling
    # For sampled candidates: a node's index, to the distribution [rows, vocab] its children were drawn from.
    distributions: dict[int, Tensor] = field(default_factory=dict)
    forecasts: Tensor | None = None  # [rows, count]: an acceptance head's chances for a chain's first drafts


@dataclass(frozen=True)
class StepContext:
    context: DecodeBatch
    sampling: SamplingParams
    dice: CounterRNG
    static: bool  # shapes and control flow may not depend on any value, as in a CUDA graph

    def none(self, mask: Tensor) -> bool:
        """Whether work for the rows in `mask` can be skipped. Doing it anyway must be harmless."""
        return not self.static and not mask.any()

    def root(self) -> Tree:
        return Tree.from_roots(self.context.history.gather(1, self.context.lengths[:, None])[:, 0])
