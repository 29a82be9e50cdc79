"""Medusa (arXiv 2401.10774) has a residual head for each depth, on the target's last hidden state.

From h_t the target itself gives x_{t+1}, which is the root. Head k = 1..K predicts x_{t+k+1}, and is trained on the
target's distribution at position t + k. It sees neither the root nor the other heads. Each block has its own weights,
whereas the authors' code repeats one.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.drafters.base import AcceptedTokens, CacheConfig, DecodeBatch, DrafterState, DraftOutput
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.feature_drafter import DraftLMHead, FeatureDrafter
from draftsmith.drafters.layers import ResidualBlock
from draftsmith.drafters.trainable import Prediction, TrainingBatch
from draftsmith.drafters.tree import Tree


class Medusa(FeatureDrafter):
    family = "medusa"
    options = frozenset({"depth", "layers", "vocab_size", "train_head"})
    is_autoregressive = False

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        self.max_depth = config.depth
        self.blocks = nn.ModuleList(
            nn.Sequential(*(ResidualBlock(config.hidden_size) for _ in range(config.num_hidden_layers)))
            for _ in range(config.depth)
        )
        self.lm_heads: Any = nn.ModuleList(DraftLMHead(config) for _ in range(config.depth))

    @staticmethod
    def defaults(num_target_layers: int) -> dict[str, Any]:
        return {"depth": 4, "train_head": True}

    def forward(self, batch: TrainingBatch) -> list[Prediction]:
        hidden_states = batch.hidden_states.last.to(self.dtype)
        positions = batch.positions()
        return [
            Prediction(blocks(hidden_states), self.lm_heads[depth].as_lm_head(), positions + depth + 1)
            for depth, blocks in enumerate(self.blocks)
        ]

    def new_state(self, cache_config: CacheConfig) -> DrafterState:
        return MedusaState(self, cache_config)

    def default_policy(self, on_gpu: bool) -> str:
        return "tree:63" if on_gpu else "tree:4"


class MedusaState(DrafterState):
    """One hidden state is kept for each sequence, which suits any drafter with a head for each depth."""

    def __init__(self, drafter: Any, cache_config: CacheConfig) -> None:
        self.drafter = drafter
        self.hidden_states = drafter.new_zeros(cache_config.max_batch_size, 1, drafter.config.hidden_size)

    def extend(self, accepted: AcceptedTokens) -> None:
        self.hidden_states[accepted.slots] = accepted.at_last_token(accepted.hidden_states.last)

    def draft(self, batch: DecodeBatch, tree: Tree, num_new_nodes: int, depth: int | None) -> DraftOutput:
        hidden_states = self.hidden_states[batch.slots]
        if depth is not None:
            return self.run_head(depth, hidden_states, tree, num_new_nodes)
        # The nodes lie at different depths, so every head runs and each node takes the output of its own.
        num_heads = min(self.drafter.config.depth, tree.size)
        outputs = [self.run_head(depth, hidden_states, tree, num_new_nodes) for depth in range(num_heads)]
        depths = tree.depths[:, -num_new_nodes:, None, None].clamp(max=num_heads - 1)
        logits = torch.stack([output.scores for output in outputs], 2).take_along_dim(depths, 2)[:, :, 0]
        return DraftOutput(logits, draft_vocab=outputs[0].draft_vocab)

    def run_head(self, depth: int, hidden_states: Tensor, tree: Tree, num_new_nodes: int) -> DraftOutput:
        output = self.drafter.lm_heads[depth](self.drafter.blocks[depth](hidden_states))
        return replace(output, scores=output.scores.expand(-1, num_new_nodes, -1))

    def copy_sequence(self, source: int, destination: int, seq_len: int) -> None:
        self.hidden_states[destination] = self.hidden_states[source]
