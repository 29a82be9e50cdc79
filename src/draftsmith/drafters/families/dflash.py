"""DFlash (arXiv 2602.06036) and DSpark (DeepSeek's DeepSpec): a whole block of drafts from one pass.

A block is its anchor x_a, which in decoding is the root, and then mask tokens. It sees all of itself, and the fused
target features of positions before a. DFlash's slot k predicts x_{a+k}, so the anchor's slot predicts nothing.
DSpark's predicts x_{a+k+1}. DSpark also adds a low-rank bias from the token before each draft (the Markov head),
and forecasts each draft's acceptance. We do not refit that forecast's temperature for each slot, as its paper does.
"""

from dataclasses import replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from draftsmith.drafters.acceptance_head import AcceptanceHead
from draftsmith.drafters.base import (
    AcceptedTokens,
    CacheConfig,
    DecodeBatch,
    DrafterInitArgs,
    DrafterState,
    DraftOutput,
    Prediction,
    TrainingBatch,
)
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.feature_drafter import DraftLMHead, FeatureDrafter
from draftsmith.drafters.kv_cache import DraftKVCache
from draftsmith.drafters.layers import DecoderLayer, Norm, attend_in_training, rotary_cos_sin
from draftsmith.drafters.tree import Tree, batched_index
from draftsmith.drafters.weights import DrafterWeights
from draftsmith.models.buckets import length_bucket
from draftsmith.models.language_model import LanguageModel


class DFlash(FeatureDrafter):
    family = "dflash"
    options = frozenset(
        {"depth", "layers", "feature_layers", "anchors", "vocab_size", "train_head", "mlp_width", "key_value_heads"}
    )
    reads_drafts = False
    first_slot = 1  # the one that gives the first draft

    def __init__(self, sizes: DrafterConfig) -> None:
        super().__init__(sizes)
        self.max_depth, self.block_size = sizes.depth, self.first_slot + sizes.depth
        self.fc = nn.Linear(len(sizes.feature_layers) * sizes.width, sizes.width, bias=False)
        self.layers: Any = nn.ModuleList(DecoderLayer(sizes, normed=True) for _ in range(sizes.layers))
        self.hidden_norm, self.norm, self.lm_head = Norm(sizes), Norm(sizes), DraftLMHead(sizes)
        if sizes.markov_rank:
            self.markov_w1 = nn.Embedding(sizes.target_vocab_size, sizes.markov_rank)
            self.markov_w2 = nn.Linear(sizes.markov_rank, sizes.vocab_size, bias=False)
            nn.init.normal_(self.markov_w1.weight, std=0.01)
        self._recomputes = False

    @staticmethod
    def defaults(target_layers: int) -> dict[str, Any]:
        # The outputs of five layers, evenly from the second to the third last.
        low, high = min(2, target_layers - 1), max(target_layers - 2, 0)
        spaced = {round(low + (high - low) * step / 4) for step in range(5)}
        return {"depth": 15, "layers": 5, "anchors": 512, "feature_layers": sorted(spaced)}

    @property
    def state_width(self) -> int:
        return self.sizes.width + self.sizes.markov_rank

    def fuse(self, features: Tensor) -> Tensor:
        return self.hidden_norm(self.fc(features.to(self.like.dtype)))

    def embed_blocks(self, anchor_tokens: Tensor) -> Tensor:
        """[rows, anchors] to [rows, anchors * block size, width]."""
        tokens = F.pad(anchor_tokens[..., None], (0, self.block_size - 1), value=self.sizes.mask_token)
        return self.embed(tokens.flatten(1))

    def within_block(self, layer: int) -> Tensor:
        """[block size, block size]: the slots that each one sees."""
        sees = self.like.new_ones(self.block_size, self.block_size, dtype=torch.bool)
        return sees.tril() if layer in self.sizes.causal_layers else sees

    def forward(self, text: TrainingBatch) -> list[Prediction]:
        length, device = text.tokens.shape[1], text.tokens.device
        anchors = self._choose_anchors(text)
        angles = rotary_cos_sin(self.sizes, length + self.block_size, self.like)
        turned = angles[(anchors[..., None] + torch.arange(self.block_size, device=device)).flatten(1)]
        columns, starts = torch.arange(length, device=device), anchors.repeat_interleave(self.block_size, 1)[..., None]
        before = columns < starts
        context, states = self.fuse(text.features), self.embed_blocks(text.tokens.gather(1, anchors))

        def run(index: int, states: Tensor, context: Tensor) -> Tensor:
            layer, sees, visible = self.layers[index], self.within_block(index), before
            if window := self.sizes.window(index):
                visible = before & (columns >= starts + sees.sum(1, keepdim=True).repeat(anchors.shape[1], 1) - window)
            attention, inputs = layer.self_attn, layer.input_layernorm(states)
            keys, values = (
                part.unflatten(2, (-1, self.block_size)) for part in attention.keys_and_values(inputs, turned)
            )
            shared: tuple[Tensor, Tensor] = attention.keys_and_values(context, angles[:length])
            mixed = attend_in_training(attention.queries(inputs, turned), *shared, (keys, values), visible, sees)
            return layer.finish(states, attention.output(mixed))

        for index in range(self.sizes.layers):
            inputs = index, states, context
            states = checkpoint(run, *inputs, use_reentrant=False) if self._recomputes else run(*inputs)
        drafts = self.norm(states).unflatten(1, (-1, self.block_size))[:, :, self.first_slot :]
        head = self.lm_head.head
        if self.sizes.markov_rank:
            # The bias is linear too, so the shared loss sees one wider state under one wider head.
            previous = torch.stack([text.ahead(depth).gather(1, anchors) for depth in range(self.sizes.depth)], -1)
            drafts = torch.cat([drafts, self.markov_w1(previous)], -1)
            head = replace(head, weight=torch.cat([head.weight, self.markov_w2.weight], 1))
        return [Prediction(hidden, head, anchors + depth) for depth, hidden in enumerate(drafts.unbind(2))]

    def checkpoint_activations(self) -> None:
        self._recomputes = True

    def session(self, room: CacheConfig) -> DrafterState:
        return _Session(self, room)

    def default_policy(self, on_gpu: bool) -> str:
        return f"chain:{self.sizes.depth}" if on_gpu else "tree:4"

    def _choose_anchors(self, text: TrainingBatch) -> Tensor:
        """Positions that a reply token follows: a sample, or else all. The last position pads a row."""
        eligible = F.pad(text.reply_mask[:, 1:], (0, 1))
        count = max(1, int(eligible.sum(1).max()))
        if self.target.hardware.static:
            count = min(length_bucket(count), eligible.shape[1])
        chosen = torch.where(eligible, text.noise, -1).topk(
            min(count, self.sizes.anchors) if text.may_sample else count
        )
        return torch.where(chosen.values >= 0, chosen.indices, eligible.shape[1] - 1).sort().values


class DSpark(DFlash):
    family = "dspark"
    options = DFlash.options | {"markov_rank"}
    forecasts = True
    first_slot = 0

    @staticmethod
    def defaults(target_layers: int) -> dict[str, Any]:
        return DFlash.defaults(target_layers) | {"depth": 7, "markov_rank": 256}

    @classmethod
    def create(cls, target: LanguageModel, origin: DrafterInitArgs) -> Self:
        return super().create(target, origin)._with_head(origin.stored.confidence if origin.stored else None)

    @classmethod
    def restore(cls, target: LanguageModel, stored: DrafterWeights) -> Self:
        drafter = super().restore(target, stored)
        return drafter._with_head(stored.confidence) if stored.confidence else drafter

    def default_policy(self, on_gpu: bool) -> str:
        can_stop = self.acceptance_head and not on_gpu
        return f"chain:{self.sizes.depth},risk=0.6" if can_stop else super().default_policy(on_gpu)

    def _with_head(self, weights: dict[str, Tensor] | None) -> Self:
        self.acceptance_head = AcceptanceHead(self.state_width, blocks=0, looks_ahead=True).to(self.like.device)
        if weights:
            self.acceptance_head.load_state_dict(weights)
        return self


class _Session(DrafterState):
    """Only features stay in the cache. A block's own keys are overwritten by the next reading."""

    def __init__(self, drafter: DFlash, room: CacheConfig) -> None:
        sizes, self.drafter = drafter.sizes, drafter
        self.memories = [
            DraftKVCache(layer.self_attn, sizes, room, drafter.block_size, index)
            for index, layer in enumerate(drafter.layers)
        ]
        self.sees = [drafter.within_block(index) for index in range(sizes.layers)]
        self.states = drafter.like.new_zeros(room.rows, sizes.depth, sizes.width)
        self.projected = drafter.like.new_zeros(room.rows, sizes.depth, sizes.vocab_size)

    def read(self, reading: AcceptedTokens) -> None:
        context = self.drafter.fuse(reading.features)
        for memory in self.memories:
            memory.keep(context, reading)

    def guess(self, context: DecodeBatch, tree: Tree, width: int, depth: int | None) -> DraftOutput:
        drafter, head = self.drafter, self.drafter.lm_head.head
        if tree.size == 1:
            self._draft_block(context, tree)
        slots = tree.depths[:, -(width if depth is None else 1) :].clamp(max=drafter.sizes.depth - 1)
        states, projected = (
            batched_index(self.states[context.rows], slots),
            batched_index(self.projected[context.rows], slots),
        )
        if drafter.sizes.markov_rank:
            previous = drafter.markov_w1(tree.tokens[:, -width:])
            states = torch.cat([states.expand(-1, width, -1), previous], -1)
            projected = projected + drafter.markov_w2(previous)
        return DraftOutput(head.finish(projected).expand(-1, width, -1), vocabulary=head.vocabulary, states=states)

    def copy(self, source: int, destination: int, length: int) -> None:
        for memory in self.memories:
            memory.copy(source, destination, length)

    def _draft_block(self, context: DecodeBatch, root: Tree) -> None:
        drafter, size = self.drafter, self.drafter.block_size
        states, depths = drafter.embed_blocks(root.tokens), torch.arange(size, device=root.tokens.device)
        for layer, memory, sees in zip(drafter.layers, self.memories, self.sees, strict=True):
            where = context.rows, context.span + size, context.lengths, sees.expand(len(states), -1, -1), depths
            states = layer.finish(states, memory.attend(layer.input_layernorm(states), *where))
        self.states[context.rows] = states = drafter.norm(states[:, drafter.first_slot :])
        self.projected[context.rows] = drafter.lm_head.project(states)
