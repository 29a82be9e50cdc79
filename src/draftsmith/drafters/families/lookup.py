"""Prompt lookup, which vLLM calls `ngram`, drafts what followed the same n-gram earlier in the sequence.

It needs no training and keeps no state. The usual form copies from the earliest match. Here every match votes, a longer
one with more weight, which gives the ranked candidates and rough probabilities that trees and confidence stops need.
"""

import torch
import torch.nn.functional as F

from draftsmith.drafters.base import CacheConfig, DecodeBatch, Drafter, DrafterState, DraftOutput
from draftsmith.drafters.tree import Tree

_MAX_NGRAM = 4
_MAX_VOTERS = 8
# A match of n tokens weighs 3^n, against this much for "none of them". So a lone bigram is trusted about half.
_NO_MATCH_WEIGHT = 10.0


class Lookup(Drafter):
    family = "lookup"
    has_probabilities = False
    needs_hidden_states = False

    def new_state(self, cache_config: CacheConfig) -> DrafterState:
        return LookupState()

    def default_policy(self, on_gpu: bool) -> str:
        return "chain:10" if on_gpu else "chain:5"


class LookupState(DrafterState):
    def draft(self, batch: DecodeBatch, tree: Tree, num_new_nodes: int, depth: int | None) -> DraftOutput:
        history = batch.token_ids
        match_ends = torch.arange(batch.kv_len, device=history.device)
        padded_history = F.pad(history, (_MAX_NGRAM, 0), value=-1)[:, None]
        # Walk back from each node, first up the tree and then through the history.
        node = torch.arange(tree.size - num_new_nodes, tree.size, device=history.device).expand(len(history), -1)
        position = batch.seq_lens[:, None].expand_as(node)
        still_matches = match_ends < position[..., None]  # [batch, nodes, kv_len]
        match_lengths = torch.zeros_like(still_matches, dtype=torch.float32)
        for distance in range(_MAX_NGRAM):
            in_tree = node > 0
            token = torch.where(in_tree, tree.token_ids.gather(1, node), history.gather(1, position.clamp(min=0)))
            earlier_tokens = padded_history.narrow(2, _MAX_NGRAM - distance, batch.kv_len)
            still_matches = still_matches & (earlier_tokens == token[..., None])
            match_lengths += still_matches
            node = tree.parents.gather(1, node)
            position = torch.where(in_tree, position, position - 1)

        # Among matches of one length the latest wins. This bonus must not depend on the rest of the batch.
        recency = 0.1 * match_ends / batch.seq_lens.clamp(min=1)[:, None, None]
        weights, voters = ((3**match_lengths + recency) * (match_lengths > 0)).topk(min(_MAX_VOTERS, batch.kv_len))
        token_ids = history.gather(1, (voters.flatten(1) + 1).clamp(max=batch.kv_len - 1)).view_as(voters)
        same_token = token_ids[..., None] == token_ids[..., None, :]
        is_first_voter = ~same_token.tril(-1).any(-1)
        votes = (same_token * weights[..., None, :]).sum(-1) * is_first_voter
        return DraftOutput((votes / (weights.sum(-1, keepdim=True) + _NO_MATCH_WEIGHT)).log(), token_ids)
