"""Hydra and Hydra++ (arXiv 2402.05109) are Medusa's heads, each of which also reads the tokens on its path.

Head k = 1..K reads the target's last hidden state h_t and the tokens x_{t+1}..x_{t+k}. It predicts x_{t+k+1}, and is
trained on the target's distribution at position t + k. Hydra++ has deeper heads, and a decoder layer over h_0..h_t
whose output takes the place of h_t.

Unlike in the authors' code, each block has its own weights, and the inputs are normalized. Embeddings are often a
tenth of the size of hidden states, and a short training would hardly notice them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.drafters.base import AcceptedTokens, CacheConfig, DrafterState, DraftOutput
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.families.medusa import MedusaState
from draftsmith.drafters.feature_drafter import DraftLMHead, FeatureDrafter
from draftsmith.drafters.kv_cache import DraftKVCache
from draftsmith.drafters.layers import DecoderLayer, ResidualBlock
from draftsmith.drafters.trainable import Prediction, TrainingBatch
from draftsmith.drafters.tree import Tree
from draftsmith.models.tensors import argsort_true_first, batched_index


class _HydraHead(nn.Module):
    def __init__(self, config: DrafterConfig, path_length: int) -> None:
        super().__init__()
        input_size = (path_length + 1) * config.hidden_size
        self.shortcut = nn.Linear(input_size, config.hidden_size, bias=False)
        self.linear = nn.Linear(input_size, config.hidden_size)
        nn.init.zeros_(self.linear.weight)
        self.blocks = nn.Sequential(*(ResidualBlock(config.hidden_size) for _ in range(config.num_hidden_layers - 1)))

    def forward(self, hidden_states: Tensor, path_embeddings: Tensor) -> Tensor:
        """`hidden_states` is [..., hidden size], and `path_embeddings` [..., path length, hidden size], root first."""
        stacked = torch.cat([hidden_states[..., None, :], path_embeddings], -2)
        inputs = F.rms_norm(stacked, stacked.shape[-1:], eps=1e-6).flatten(-2)
        return self.blocks(self.shortcut(inputs) + F.silu(self.linear(inputs)))


class Hydra(FeatureDrafter):
    family = "hydra"
    options = frozenset({"depth", "layers", "vocab_size", "train_head", "prefix_attention", "mlp_width"})

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        self.max_depth = config.depth
        self.blocks = nn.ModuleList(_HydraHead(config, depth + 1) for depth in range(config.depth))
        self.lm_heads: Any = nn.ModuleList(DraftLMHead(config) for _ in range(config.depth))
        self.prefix = DecoderLayer(config) if config.prefix_attention else None

    @staticmethod
    def defaults(num_target_layers: int) -> dict[str, Any]:
        return {"depth": 4, "train_head": True}

    def forward(self, batch: TrainingBatch) -> list[Prediction]:
        hidden_states = batch.hidden_states.last.to(self.dtype)
        if self.prefix:
            cos_sin = self.cos_sin(hidden_states.shape[1])
            attn_output = self.prefix.self_attn(self.prefix.input_layernorm(hidden_states), cos_sin)
            hidden_states = self.prefix.residual_and_mlp(hidden_states, attn_output)
        path_embeddings = self.embed(torch.stack([batch.shifted(step + 1) for step in range(self.config.depth)], -1))
        positions = batch.positions()
        predictions = []
        for depth, hydra_head in enumerate(self.blocks):
            output = hydra_head(hidden_states, path_embeddings[:, :, : depth + 1])
            predictions.append(Prediction(output, self.lm_heads[depth].as_lm_head(), positions + depth + 1))
        return predictions

    def new_state(self, cache_config: CacheConfig) -> DrafterState:
        return _State(self, cache_config)

    def default_policy(self, on_gpu: bool) -> str:
        return "tree:63" if on_gpu else "tree:4"


class _State(MedusaState):
    def __init__(self, drafter: Hydra, cache_config: CacheConfig) -> None:
        super().__init__(drafter, cache_config)
        self.kv_cache = DraftKVCache(drafter.prefix.self_attn, drafter.config, cache_config) if drafter.prefix else None

    def extend(self, accepted: AcceptedTokens) -> None:
        super().extend(accepted)
        if self.kv_cache:
            layer = self.drafter.prefix
            attn_output = self.kv_cache.write_and_attend(layer.input_layernorm(accepted.hidden_states.last), accepted)
            self.hidden_states[accepted.slots] = layer.residual_and_mlp(self.hidden_states[accepted.slots], attn_output)

    def run_head(self, depth: int, hidden_states: Tensor, tree: Tree, num_nodes: int) -> DraftOutput:
        paths = argsort_true_first(tree.mask[:, -num_nodes:])[..., : depth + 1]
        path_embeddings = self.drafter.embed(batched_index(tree.token_ids, paths.flatten(1)).view_as(paths))
        output = self.drafter.blocks[depth](hidden_states.expand(-1, num_nodes, -1), path_embeddings)
        return self.drafter.lm_heads[depth](output)

    def copy_sequence(self, source: int, destination: int, seq_len: int) -> None:
        super().copy_sequence(source, destination, seq_len)
        if self.kv_cache:
            self.kv_cache.copy_sequence(source, destination, seq_len)
