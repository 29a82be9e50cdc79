"""Token Recycling (arXiv 2408.08696): for each token, the target's best successors when it last saw it.

The paper fills a fixed tree from ranks alone. We keep the probabilities too, so the tree can be dynamic.
The table starts empty and carries over from reply to reply, so acceptance depends on what came before.
"""

import torch
from torch import Tensor

from draftsmith.drafters.base import CacheConfig, DecodeBatch, Drafter, DrafterState, DraftOutput
from draftsmith.drafters.tree import Tree
from draftsmith.models.language_model import LanguageModel

_SUCCESSORS = 8


class Recycling(Drafter, DrafterState):
    """It is its own session: the table belongs to no row, and outlives any batch."""

    family = "recycling"
    has_probabilities = False
    observes = True

    def __init__(self, target: LanguageModel) -> None:
        super().__init__()
        # The extra last row takes the writes of padding nodes.
        shape = target.vocab_size + 1, min(_SUCCESSORS, target.vocab_size)
        self.successors = torch.zeros(shape, dtype=torch.long, device=target.device)
        self.scores = torch.full(shape, -torch.inf, device=target.device)

    def session(self, room: CacheConfig) -> DrafterState:
        return self

    def default_policy(self, on_gpu: bool) -> str:
        return "tree:63" if on_gpu else "tree:5"

    def guess(self, context: DecodeBatch, tree: Tree, width: int, depth: int | None) -> DraftOutput:
        frontier = tree.tokens[:, -width:]
        return DraftOutput(self.scores[frontier], self.successors[frontier])

    def observe(self, tree: Tree, logits: Tensor) -> None:
        tokens = torch.where(tree.live, tree.tokens, len(self.scores) - 1).flatten()
        successors, scores = DraftOutput(logits).best(self.scores.shape[1])
        # Where a token occurs twice, both writes must carry the same values, or they would race.
        order = torch.arange(len(tokens), device=tokens.device)
        firsts = torch.zeros_like(self.successors[:, 0])
        first = firsts.scatter_reduce(0, tokens, order, "amin", include_self=False)[tokens]
        self.successors[tokens] = successors.flatten(0, 1)[first]
        self.scores[tokens] = scores.flatten(0, 1)[first]

    def forget(self) -> None:
        self.scores.fill_(-torch.inf)
