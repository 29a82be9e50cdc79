"""Kangaroo (arXiv 2404.18911) is the target's own first layers, an attention adapter, and the target's LM head.

From the early hidden states up to position t it predicts x_{t+1}, and is trained on the target's distribution at t.
Drafting fills the target's KV cache for the shared layers, so a chain is verified by the remaining layers alone.
A tree's leaves would need a pass through the shared layers in any case, so a tree is verified by the whole target.
"""

from typing import Any

from torch import Tensor

from draftsmith.drafters.base import AcceptedTokens, CacheConfig, DecodeBatch, DrafterState, DraftOutput
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.feature_drafter import DraftLMHead, FeatureDrafter
from draftsmith.drafters.kv_cache import DraftKVCache
from draftsmith.drafters.layers import Attention, RMSNorm
from draftsmith.drafters.trainable import Prediction, TrainingBatch
from draftsmith.drafters.tree import Tree


class Kangaroo(FeatureDrafter):
    family = "kangaroo"
    options = frozenset({"exit_layer", "vocab_size", "train_head", "key_value_heads"})

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        (self.num_shared_layers,) = config.aux_layer_ids
        self.input_layernorm = RMSNorm(config)
        self.self_attn = Attention(config)
        self.norm = RMSNorm(config)
        self.lm_head = DraftLMHead(config)

    @staticmethod
    def defaults(num_target_layers: int) -> dict[str, Any]:
        return {"exit_layer": max(1, round(num_target_layers / 14))}  # the paper has 2 of 32, and 3 of 40

    def forward(self, batch: TrainingBatch) -> list[Prediction]:
        early_states = batch.hidden_states.aux
        attn_output = self.self_attn(self.input_layernorm(early_states), self.cos_sin(early_states.shape[1]))
        return [Prediction(self.norm(early_states + attn_output), self.lm_head.as_lm_head(), batch.positions())]

    def new_state(self, cache_config: CacheConfig) -> DrafterState:
        return _State(self, cache_config)

    def default_policy(self, on_gpu: bool) -> str:
        return "chain:6,confidence=0.6"


class _State(DrafterState):
    def __init__(self, drafter: Kangaroo, cache_config: CacheConfig) -> None:
        self.drafter = drafter
        self.target_backend = cache_config.target_backend
        self.target_cache = cache_config.target_cache
        self.kv_cache = DraftKVCache(drafter.self_attn, drafter.config, cache_config)
        shape = (cache_config.max_batch_size, cache_config.max_tree_nodes, drafter.config.hidden_size)
        self.early_states = drafter.new_zeros(*shape).to(drafter.target.lm_head.weight.dtype)

    def extend(self, accepted: AcceptedTokens) -> None:
        self.kv_cache.write(self.drafter.input_layernorm(accepted.hidden_states.aux), accepted)

    def draft(self, batch: DecodeBatch, tree: Tree, num_new_nodes: int, depth: int | None) -> DraftOutput:
        drafter = self.drafter
        early_states = self._run_shared_layers(batch, tree, num_new_nodes)
        attn_output = self.kv_cache.attend(drafter.input_layernorm(early_states), batch.last_nodes(tree, num_new_nodes))
        return drafter.lm_head(drafter.norm(early_states + attn_output))

    def shared_layers_output(self, batch: DecodeBatch, chain: Tree) -> Tensor:
        self._run_shared_layers(batch, chain, 1)  # nothing was drafted from the last node, so it has not run yet
        return self.early_states[batch.slots, : chain.size]

    def copy_sequence(self, source: int, destination: int, seq_len: int) -> None:
        self.kv_cache.copy_sequence(source, destination, seq_len)

    def _run_shared_layers(self, batch: DecodeBatch, tree: Tree, num_new_nodes: int) -> Tensor:
        nodes = batch.last_nodes(tree, num_new_nodes)
        end_layer = self.drafter.num_shared_layers
        early_states = self.target_backend.forward(self.target_cache, nodes, compiled=True, end_layer=end_layer).last
        self.early_states[batch.slots, tree.size - num_new_nodes : tree.size] = early_states
        return early_states
