"""Token Recycling (arXiv 2408.08696) drafts, after each token, the target's top tokens from when it last saw it.

The paper fills a fixed tree from ranks alone. We keep the probabilities too, so the tree can be dynamic.
The table starts empty and carries over from one response to the next, so acceptance depends on what came before.
"""

import torch
from torch import Tensor

from draftsmith.drafters.base import CacheConfig, DecodeBatch, Drafter, DrafterState, DraftOutput
from draftsmith.drafters.tree import Tree
from draftsmith.models.embeddings_and_head import EmbeddingsAndHead

_NUM_SUCCESSORS = 8


class Recycling(Drafter, DrafterState):
    """The drafter is its own state, because the table belongs to no sequence and outlives any batch."""

    family = "recycling"
    has_probabilities = False
    needs_target_logits = True

    def __init__(self, target: EmbeddingsAndHead) -> None:
        super().__init__()
        self._padding_id = target.vocab_size  # an extra entry, which takes the writes of padding nodes
        shape = (target.vocab_size + 1, min(_NUM_SUCCESSORS, target.vocab_size))
        self.successors = torch.zeros(shape, dtype=torch.long, device=target.device)
        self.logprobs = torch.full(shape, -torch.inf, device=target.device)

    def new_state(self, cache_config: CacheConfig) -> DrafterState:
        return self

    def default_policy(self, on_gpu: bool) -> str:
        return "tree:63" if on_gpu else "tree:5"

    def draft(self, batch: DecodeBatch, tree: Tree, num_new_nodes: int, depth: int | None) -> DraftOutput:
        token_ids = tree.token_ids[:, -num_new_nodes:]
        return DraftOutput(self.logprobs[token_ids], self.successors[token_ids])

    def observe(self, tree: Tree, target_logits: Tensor) -> None:
        token_ids = torch.where(tree.valid, tree.token_ids, self._padding_id).flatten()
        top = DraftOutput(target_logits).topk(self.logprobs.shape[1])
        # Where a token occurs twice, both writes must carry the same values, or they would race.
        nodes = torch.arange(len(token_ids), device=token_ids.device)
        table = torch.zeros_like(self.successors[:, 0])
        first_nodes = table.scatter_reduce(0, token_ids, nodes, "amin", include_self=False)[token_ids]
        self.successors[token_ids] = top.token_ids.flatten(0, 1)[first_nodes]
        self.logprobs[token_ids] = top.logprobs.flatten(0, 1)[first_nodes]

    def reset(self) -> None:
        self.logprobs.fill_(-torch.inf)
