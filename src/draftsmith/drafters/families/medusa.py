"""Medusa (arXiv 2401.10774): a residual head for each depth, on the target's last hidden state.

From h_t the target itself gives x_{t+1}, the root. Head k = 1..K predicts x_{t+k+1} and answers to teacher row
t + k. It sees neither the root nor the other heads. Each block has its own weights; the reference code repeats one.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.drafters.base import (
    AcceptedTokens,
    CacheConfig,
    DecodeBatch,
    DrafterState,
    DraftOutput,
    Prediction,
    TrainingBatch,
)
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.feature_drafter import DraftLMHead, FeatureDrafter
from draftsmith.drafters.layers import ResidualBlock
from draftsmith.drafters.tree import Tree, batched_index


class Medusa(FeatureDrafter):
    family = "medusa"
    options = frozenset({"depth", "layers", "vocab_size", "train_head"})
    reads_drafts = False

    def __init__(self, sizes: DrafterConfig) -> None:
        super().__init__(sizes)
        self.max_depth = sizes.depth
        self.blocks = nn.ModuleList(
            nn.Sequential(*(ResidualBlock(sizes.width) for _ in range(sizes.layers))) for _ in range(sizes.depth)
        )
        self.lm_heads: Any = nn.ModuleList(DraftLMHead(sizes) for _ in range(sizes.depth))

    @staticmethod
    def defaults(target_layers: int) -> dict[str, Any]:
        return {"depth": 4, "train_head": True}

    def forward(self, text: TrainingBatch) -> list[Prediction]:
        hidden, positions = text.hidden.to(self.like.dtype), text.positions()
        return [
            Prediction(blocks(hidden), output.head, positions + depth + 1)
            for depth, (blocks, output) in enumerate(zip(self.blocks, self.lm_heads, strict=True))
        ]

    def session(self, room: CacheConfig) -> DrafterState:
        return HeadsSession(self, room)

    def default_policy(self, on_gpu: bool) -> str:
        return "tree:63" if on_gpu else "tree:4"


class HeadsSession(DrafterState):
    """For drafters with a head for each depth. Its state is one vector a row."""

    def __init__(self, drafter: Any, room: CacheConfig) -> None:
        self.drafter = drafter
        self.states = drafter.like.new_zeros(room.rows, 1, drafter.sizes.width)

    def read(self, reading: AcceptedTokens) -> None:
        self.states[reading.rows] = batched_index(reading.hidden, reading.count[:, None] - 1)

    def guess(self, context: DecodeBatch, tree: Tree, width: int, depth: int | None) -> DraftOutput:
        if depth is not None:
            return self.guess_at(depth, self.states[context.rows], tree, width)
        # The rows' nodes lie at different depths, so every head runs and each node takes its own.
        depths = range(min(self.drafter.sizes.depth, tree.size))
        every = [self.guess_at(depth, self.states[context.rows], tree, width) for depth in depths]
        own = tree.depths[:, -width:, None, None].clamp(max=len(every) - 1)
        scores = torch.stack([guesses.scores for guesses in every], 2).take_along_dim(own, 2)[:, :, 0]
        return DraftOutput(scores, vocabulary=every[0].vocabulary)

    def guess_at(self, depth: int, states: Tensor, tree: Tree, width: int) -> DraftOutput:
        guesses = self.drafter.lm_heads[depth](self.drafter.blocks[depth](states))
        return replace(guesses, scores=guesses.scores.expand(-1, width, -1))

    def copy(self, source: int, destination: int, length: int) -> None:
        self.states[destination] = self.states[source]
