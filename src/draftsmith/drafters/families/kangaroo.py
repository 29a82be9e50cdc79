"""Kangaroo (arXiv 2404.18911): the target's own first layers, an attention adapter, and the target's head.

From the shallow states up to t it predicts x_{t+1}, so position t answers to teacher row t. Drafting fills the
target's cache for those layers, and a chain is verified by the remaining ones alone. A tree's leaves need a shallow
pass in any case, so a tree is verified whole.
"""

from typing import Any

from torch import Tensor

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
from draftsmith.drafters.kv_cache import DraftKVCache
from draftsmith.drafters.layers import Attention, Norm, rotary_cos_sin
from draftsmith.drafters.tree import Tree


class Kangaroo(FeatureDrafter):
    family = "kangaroo"
    options = frozenset({"exit_layer", "vocab_size", "train_head", "key_value_heads"})

    def __init__(self, sizes: DrafterConfig) -> None:
        super().__init__(sizes)
        (self.shared_layers,) = sizes.feature_layers
        self.input_layernorm, self.self_attn, self.norm = Norm(sizes), Attention(sizes), Norm(sizes)
        self.lm_head = DraftLMHead(sizes)

    @staticmethod
    def defaults(target_layers: int) -> dict[str, Any]:
        return {"exit_layer": max(1, round(target_layers / 14))}  # the paper's 2 of 32, and 3 of 40

    def forward(self, text: TrainingBatch) -> list[Prediction]:
        angles = rotary_cos_sin(self.sizes, text.tokens.shape[1], self.like)
        attended = self.self_attn.causal(self.input_layernorm(text.features), angles)
        return [Prediction(self.norm(text.features + attended), self.lm_head.head, text.positions())]

    def session(self, room: CacheConfig) -> DrafterState:
        return _Session(self, room)

    def default_policy(self, on_gpu: bool) -> str:
        return "chain:6,confidence=0.6"


class _Session(DrafterState):
    def __init__(self, drafter: Kangaroo, room: CacheConfig) -> None:
        self.drafter, self.target_cache = drafter, room.target_cache
        self.memory = DraftKVCache(drafter.self_attn, drafter.sizes, room)
        dtype = drafter.target.head.weight.dtype
        self.shallow = drafter.like.new_zeros(room.rows, room.nodes, drafter.sizes.width, dtype=dtype)

    def read(self, reading: AcceptedTokens) -> None:
        self.memory.keep(self.drafter.input_layernorm(reading.features), reading)

    def guess(self, context: DecodeBatch, tree: Tree, width: int, depth: int | None) -> DraftOutput:
        drafter, states = self.drafter, self._run_shared_layers(context, tree, width)
        attended = self.memory.attend(
            drafter.input_layernorm(states), context.rows, context.span, context.lengths, tree.ancestors[:, -width:]
        )
        return drafter.lm_head(drafter.norm(states + attended))

    def shared_states(self, context: DecodeBatch, chain: Tree) -> Tensor:
        self._run_shared_layers(context, chain, 1)  # nothing was drafted from the last node
        return self.shallow[context.rows, : chain.size]

    def copy(self, source: int, destination: int, length: int) -> None:
        self.memory.copy(source, destination, length)

    def _run_shared_layers(self, context: DecodeBatch, tree: Tree, width: int) -> Tensor:
        nodes = tree.tokens[:, -width:], context.lengths, tree.ancestors[:, -width:]
        states, _ = self.drafter.target.step(
            self.target_cache, context.rows, context.span, *nodes, compiled=True, until=self.drafter.shared_layers
        )
        self.shallow[context.rows, tree.size - width : tree.size] = states
        return states
