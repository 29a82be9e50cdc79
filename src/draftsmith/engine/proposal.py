"""What passes between a proposer and a verifier."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

from torch import Tensor

from draftsmith.config.recipe import SamplingParams
from draftsmith.drafters.base import DecodeBatch
from draftsmith.drafters.tree import Tree
from draftsmith.engine.sampling import CounterRNG


class DraftSampling(Enum):
    """How a proposal's drafts were chosen. That alone decides which verifiers are exact."""

    RANKED = "picked by rank or by score"
    CHAIN = "sampled as one chain"
    DISTINCT = "sampled without replacement"
    INDEPENDENT = "sampled as independent chains"


@dataclass(frozen=True)
class Proposal:
    tree: Tree
    depth: int  # no valid node lies deeper
    draft_sampling: DraftSampling
    # For sampled drafts: from a node's index to the distribution [batch, vocab] that its children were drawn from.
    draft_probs: dict[int, Tensor] = field(default_factory=dict)
    acceptance_probs: Tensor | None = None  # [batch, count]: an acceptance head's, for a chain's first drafts

    def tensors(self) -> list[Tensor]:
        """Return all that a verifier reads, as the inputs of a CUDA graph. `with_tensors` puts them back."""
        return [*self.draft_probs.values(), *vars(self.tree).values()]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Proposal":
        draft_probs = dict(zip(self.draft_probs, tensors, strict=False))
        return replace(self, draft_probs=draft_probs, tree=Tree(*tensors[len(draft_probs) :]))


@dataclass(frozen=True)
class StepContext:
    batch: DecodeBatch
    sampling: SamplingParams
    rng: CounterRNG
    static_shapes: bool  # shapes and control flow may not depend on any value, as in a CUDA graph

    def can_skip(self, is_needed: Tensor) -> bool:
        """Return whether it is known that no sequence needs some work. Doing the work anyway must be harmless."""
        return not self.static_shapes and not is_needed.any()

    def root(self) -> Tree:
        return Tree.from_roots(self.batch.token_ids.gather(1, self.batch.seq_lens[:, None])[:, 0])


class Verdict(NamedTuple):
    last_node: Tensor  # [batch]: where the accepted path ends
    bonus_token: Tensor  # [batch]: the target's own token, which follows the path


# Its second argument is the target's logits at every node, [batch, nodes, vocab].
Verifier = Callable[[Proposal, Tensor, StepContext], Verdict]
