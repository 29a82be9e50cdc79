"""Prompt lookup: what followed this n-gram earlier in the prompt or the reply? No training, no state.

The usual form copies from the earliest match. Here every match votes, a longer one with more weight, which
gives the ranked guesses and rough probabilities that trees and confidence stops need.
"""

import torch
import torch.nn.functional as F

from draftsmith.drafters.base import CacheConfig, DecodeBatch, Drafter, DrafterState, DraftOutput
from draftsmith.drafters.tree import Tree

_LONGEST_NGRAM = 4
_VOTERS = 8
# A match of n tokens weighs 3^n, against this much for "none of them": a lone bigram is trusted about half.
_DOUBT = 10.0


class Lookup(Drafter):
    family = "lookup"
    has_probabilities = reads_target = False

    def session(self, room: CacheConfig) -> DrafterState:
        return LookupSession()

    def default_policy(self, on_gpu: bool) -> str:
        return "chain:10" if on_gpu else "chain:5"


class LookupSession(DrafterState):
    def guess(self, context: DecodeBatch, tree: Tree, width: int, depth: int | None) -> DraftOutput:
        history, span = context.history, context.span
        ends = torch.arange(span, device=history.device)
        earlier = F.pad(history, (_LONGEST_NGRAM, 0), value=-1)[:, None]
        # Walk back from each node, first up the tree and then through the history.
        node = torch.arange(tree.size - width, tree.size, device=history.device).expand(len(history), -1)
        position = context.lengths[:, None].expand_as(node)
        matching = ends < position[..., None]  # [rows, width, span]: an n-gram ending here still agrees
        matched = torch.zeros_like(matching, dtype=torch.float32)
        for back in range(_LONGEST_NGRAM):
            in_tree = node > 0
            token = torch.where(in_tree, tree.tokens.gather(1, node), history.gather(1, position.clamp(min=0)))
            matching = matching & (earlier.narrow(2, _LONGEST_NGRAM - back, span) == token[..., None])
            matched += matching
            node, position = tree.parents.gather(1, node), torch.where(in_tree, position, position - 1)

        # Among matches of one length the latest wins. The tilt must not depend on the batch's span.
        recency = 0.1 * ends / context.lengths.clamp(min=1)[:, None, None]
        weights, places = ((3**matched + recency) * (matched > 0)).topk(min(_VOTERS, span))
        tokens = history.gather(1, (places.flatten(1) + 1).clamp(max=span - 1)).view_as(places)
        same = tokens[..., None] == tokens[..., None, :]
        votes = (same * weights[..., None, :]).sum(-1) * ~same.tril(-1).any(-1)
        return DraftOutput((votes / (weights.sum(-1, keepdim=True) + _DOUBT)).log(), tokens)
