"""Drafters whose every guess is known beforehand."""

import torch
import torch.nn.functional as F

from draftsmith.drafters.base import Drafter, DrafterState, DraftOutput


class Scripted(Drafter, DrafterState):
    """Proposes `text[position]`, whatever came before. The right token is at `rank` among its guesses."""

    family = "scripted"

    def __init__(self, text, vocab, rank=0):
        super().__init__()
        self.text, self.vocab, self.rank = F.pad(torch.tensor(text), (0, 64)), vocab, rank

    def session(self, room):
        return self

    def guess(self, context, tree, width, depth):
        right = self.text[context.lengths[:, None] + tree.depths[:, -width:] + 1]
        ranks = (torch.arange(self.vocab) - right[..., None] + self.rank) % self.vocab
        return DraftOutput(-ranks.float(), states=right[..., None])
