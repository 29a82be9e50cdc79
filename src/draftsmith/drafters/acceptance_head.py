"""A head that forecasts whether a draft will be accepted, so that a chain can stop when a rejection is likely.

SpecDec++'s (arXiv 2405.19715) judges the state that has just read a draft. DSpark's looks ahead: it judges the
state that the draft is about to be drawn from.

SpecDec++ weighs rejections by w, so its score tends to a / (a + w (1 - a)) and not to the chance a. We undo that
in `chance`, which makes the policy's threshold a probability.
"""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.drafters.layers import ResidualBlock


class AcceptanceHead(nn.Module):
    def __init__(self, width: int, blocks: int, looks_ahead: bool, rejection_weight: float = 1.0) -> None:
        super().__init__()
        self.looks_ahead, self.rejection_weight = looks_ahead, rejection_weight
        self.blocks = nn.Sequential(*(ResidualBlock(width) for _ in range(blocks)))
        self.proj = nn.Linear(width, 1)
        nn.init.zeros_(self.proj.weight)

    def forward(self, states: Tensor) -> Tensor:
        return self.proj(self.blocks(states.to(self.proj.weight.dtype)))[..., 0].float()

    def chance(self, states: Tensor) -> Tensor:
        return (self(states) + math.log(self.rejection_weight)).sigmoid()

    def loss(self, states: Tensor, accepted: Tensor) -> Tensor:
        """For each state. `accepted` may be a probability."""
        logits = self(states)
        return -(accepted * F.logsigmoid(logits) + self.rejection_weight * (1 - accepted) * F.logsigmoid(-logits))
