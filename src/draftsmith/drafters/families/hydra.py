"""Hydra and Hydra++ (arXiv 2402.05109): Medusa's heads, each also reading the tokens on its path.

Head k = 1..K reads h_t and x_{t+1}..x_{t+k}, predicts x_{t+k+1}, and answers to teacher row t + k. Hydra++ has
deeper heads, and a decoder layer over h_0..h_t whose output takes the place of h_t.

Unlike the reference, each block has its own weights, and the inputs are normalised: embeddings are often a tenth
the size of hidden states, and a short training would hardly notice them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.drafters.base import AcceptedTokens, CacheConfig, DrafterState, DraftOutput, Prediction, TrainingBatch
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.families.medusa import HeadsSession
from draftsmith.drafters.feature_drafter import DraftLMHead, FeatureDrafter
from draftsmith.drafters.kv_cache import DraftKVCache
from draftsmith.drafters.layers import DecoderLayer, ResidualBlock, rotary_cos_sin
from draftsmith.drafters.tree import Tree, argsort_true_first, batched_index


class _Head(nn.Module):
    def __init__(self, sizes: DrafterConfig, tokens: int) -> None:
        super().__init__()
        self.shortcut = nn.Linear((tokens + 1) * sizes.width, sizes.width, bias=False)
        self.linear = nn.Linear((tokens + 1) * sizes.width, sizes.width)
        nn.init.zeros_(self.linear.weight)
        self.blocks = nn.Sequential(*(ResidualBlock(sizes.width) for _ in range(sizes.layers - 1)))

    def forward(self, states: Tensor, path: Tensor) -> Tensor:
        """`states` is [..., width], and `path` the embeddings [..., tokens, width], root first."""
        inputs = F.rms_norm(torch.cat([states[..., None, :], path], -2), path.shape[-1:], eps=1e-6).flatten(-2)
        return self.blocks(self.shortcut(inputs) + F.silu(self.linear(inputs)))


class Hydra(FeatureDrafter):
    family = "hydra"
    options = frozenset({"depth", "layers", "vocab_size", "train_head", "prefix_attention", "mlp_width"})

    def __init__(self, sizes: DrafterConfig) -> None:
        super().__init__(sizes)
        self.max_depth = sizes.depth
        self.blocks = nn.ModuleList(_Head(sizes, depth + 1) for depth in range(sizes.depth))
        self.lm_heads: Any = nn.ModuleList(DraftLMHead(sizes) for _ in range(sizes.depth))
        self.prefix = DecoderLayer(sizes) if sizes.prefix_attention else None

    @staticmethod
    def defaults(target_layers: int) -> dict[str, Any]:
        return {"depth": 4, "train_head": True}

    def forward(self, text: TrainingBatch) -> list[Prediction]:
        states, positions = text.hidden.to(self.like.dtype), text.positions()
        if layer := self.prefix:
            angles = rotary_cos_sin(self.sizes, states.shape[1], states)
            states = layer.finish(states, layer.self_attn.causal(layer.input_layernorm(states), angles))
        path = self.embed(torch.stack([text.ahead(step + 1) for step in range(self.sizes.depth)], -1))
        return [
            Prediction(head(states, path[:, :, : depth + 1]), output.head, positions + depth + 1)
            for depth, (head, output) in enumerate(zip(self.blocks, self.lm_heads, strict=True))
        ]

    def session(self, room: CacheConfig) -> DrafterState:
        return _Session(self, room)

    def default_policy(self, on_gpu: bool) -> str:
        return "tree:63" if on_gpu else "tree:4"


class _Session(HeadsSession):
    def __init__(self, drafter: Hydra, room: CacheConfig) -> None:
        super().__init__(drafter, room)
        self.memory = DraftKVCache(drafter.prefix.self_attn, drafter.sizes, room) if drafter.prefix else None

    def read(self, reading: AcceptedTokens) -> None:
        super().read(reading)
        if self.memory:
            layer = self.drafter.prefix
            attended = self.memory.keep_and_attend(layer.input_layernorm(reading.hidden), reading)
            self.states[reading.rows] = layer.finish(self.states[reading.rows], attended)

    def guess_at(self, depth: int, states: Tensor, tree: Tree, width: int) -> DraftOutput:
        nodes = argsort_true_first(tree.ancestors[:, -width:])[..., : depth + 1]
        path = self.drafter.embed(batched_index(tree.tokens, nodes.flatten(1)).view_as(nodes))
        return self.drafter.lm_heads[depth](self.drafter.blocks[depth](states.expand(-1, width, -1), path))

    def copy(self, source: int, destination: int, length: int) -> None:
        super().copy(source, destination, length)
        if self.memory:
            self.memory.copy(source, destination, length)
