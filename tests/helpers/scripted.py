"""A drafter whose every prediction is known beforehand."""

import torch
import torch.nn.functional as F

from draftsmith.drafters.base import Drafter, DrafterState, DraftOutput


class Scripted(Drafter, DrafterState):
    """It predicts `text[position]`, whatever came before, and gives that token the rank `rank`."""

    family = "scripted"

    def __init__(self, text, vocab, rank=0):
        super().__init__()
        self.text = F.pad(torch.tensor(text), (0, 64))
        self.vocab = vocab
        self.rank = rank

    def new_state(self, cache_config):
        return self

    def draft(self, batch, tree, num_new_nodes, depth):
        right = self.text[batch.seq_lens[:, None] + tree.depths[:, -num_new_nodes:] + 1]
        ranks = (torch.arange(self.vocab) - right[..., None] + self.rank) % self.vocab
        return DraftOutput(-ranks.float(), hidden_states=right[..., None])
