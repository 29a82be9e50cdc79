"""A head that predicts whether a draft will be accepted, so that a chain can stop when a rejection is likely.

SpecDec++'s (arXiv 2405.19715) reads the hidden state that the drafter computed from a draft token. DSpark's confidence
head looks ahead: it reads the hidden state that the draft token is about to be sampled from.

SpecDec++ weighs rejections by w, so its score tends to a / (a + w (1 - a)) and not to the acceptance probability a.
`acceptance_prob` undoes that, which makes the policy's threshold a probability.
"""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.drafters.layers import ResidualBlock


class AcceptanceHead(nn.Module):
    def __init__(self, input_size: int, blocks: int, looks_ahead: bool, rejection_weight: float = 1.0) -> None:
        super().__init__()
        self.looks_ahead = looks_ahead
        self.rejection_weight = rejection_weight
        self.blocks = nn.Sequential(*(ResidualBlock(input_size) for _ in range(blocks)))
        self.proj = nn.Linear(input_size, 1)
        nn.init.zeros_(self.proj.weight)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.proj(self.blocks(hidden_states.to(self.proj.weight.dtype)))[..., 0].float()

    def acceptance_prob(self, hidden_states: Tensor) -> Tensor:
        return (self(hidden_states) + math.log(self.rejection_weight)).sigmoid()

    def loss(self, hidden_states: Tensor, accepted: Tensor) -> Tensor:
        """Return the loss of each draft. `accepted` may be a probability."""
        logits = self(hidden_states)
        return -(accepted * F.logsigmoid(logits) + self.rejection_weight * (1 - accepted) * F.logsigmoid(-logits))
