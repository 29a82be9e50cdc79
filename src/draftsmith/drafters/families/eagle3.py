"""EAGLE-3 (arXiv 2503.01840): one decoder layer over fused target features, fed its own output to go deeper.

At step j, row t reads x_{t+1+j} with the fused feature g_t (j = 0) or its own last output. It stands at position
t + j and answers to teacher row t + 1 + j. It sees the step-0 keys of rows up to t, and its own row's later ones.

Each feature is normalised before they are fused, and the state that is fed back is the normalised one. vLLM, SGLang
and speculators call these options `fc_norm` and `norm_output`. An imported drafter may have their others.
"""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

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
from draftsmith.drafters.induction_heads import init_induction_heads
from draftsmith.drafters.kv_cache import DraftKVCache
from draftsmith.drafters.layers import DecoderLayer, Norm, attend_in_training, rotary_cos_sin
from draftsmith.drafters.tree import Tree, batched_index
from draftsmith.models.language_model import LanguageModel


class _Layer(DecoderLayer):
    def __init__(self, sizes: DrafterConfig) -> None:
        super().__init__(sizes, 2 * sizes.width, sizes.qk_norm)
        self.hidden_norm, self._norms_residual = Norm(sizes), sizes.norm_before_residual

    def inputs(self, embeddings: Tensor, states: Tensor) -> Tensor:
        return torch.cat([self.input_layernorm(embeddings), self.hidden_norm(states)], -1)

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        return super().finish(self.hidden_norm(residual) if self._norms_residual else residual, attended)


class Eagle3(FeatureDrafter):
    family = "eagle3"
    options = frozenset(
        {"depth", "feature_layers", "vocab_size", "train_head", "mlp_width", "key_value_heads", "wired"}
    )

    def __init__(self, sizes: DrafterConfig) -> None:
        super().__init__(sizes)
        features = len(sizes.feature_layers) * sizes.width
        self.input_norm = Norm(sizes, features) if sizes.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(Norm(sizes) if sizes.fc_norm else nn.Identity() for _ in sizes.feature_layers)
        self.fc = nn.Linear(features, sizes.width, bias=False)
        self.midlayer, self.norm, self.lm_head = _Layer(sizes), Norm(sizes), DraftLMHead(sizes)
        self._recomputes = False

    @staticmethod
    def defaults(target_layers: int) -> dict[str, Any]:
        # The paper has 2, N / 2 and N - 3. Later layers know more of what comes next, and did better here.
        layers = [min(2, target_layers // 4), target_layers * 7 // 10, max(target_layers - 2, target_layers // 2)]
        return {"depth": 7, "feature_layers": layers, "vocab_size": 32000}

    @classmethod
    def create(cls, target: LanguageModel, origin: DrafterInitArgs) -> Self:
        drafter = super().create(target, origin)
        if not origin.draft and origin.settings.wired is not False:
            init_induction_heads(drafter, drafter.fc, drafter.midlayer.self_attn, drafter.lm_head.head.weight)
        return drafter

    def fuse(self, features: Tensor) -> Tensor:
        parts = self.input_norm(features.to(self.like.dtype)).chunk(len(self.fc_norm), -1)
        return self.fc(torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], -1))

    def finish(self, states: Tensor, attended: Tensor) -> Tensor:
        """The state that is fed back."""
        if self._recomputes and torch.is_grad_enabled():
            states = checkpoint(self.midlayer.finish, states, attended, use_reentrant=False)
        else:
            states = self.midlayer.finish(states, attended)
        return self.norm(states) if self.sizes.norm_output else states

    def for_head(self, states: Tensor) -> Tensor:
        return states if self.sizes.norm_output else self.norm(states)

    def forward(self, text: TrainingBatch) -> list[Prediction]:
        attention, head, length = self.midlayer.self_attn, self.lm_head.head, text.tokens.shape[1]
        steps = 1 if text.first_depth_only else self.sizes.depth
        angles = rotary_cos_sin(self.sizes, length + steps, self.like)
        states = self.fuse(text.features)
        inputs = self.midlayer.inputs(self.embed(text.ahead(1)), states)
        keys, values = attention.keys_and_values(inputs, angles[:length])
        # Rows before this predict no reply token at any step. They are needed as keys, and for nothing else.
        first = max(0, int(text.reply_mask.any(0).byte().argmax()) - 1 - steps)
        states, inputs, positions = states[:, first:], inputs[:, first:], text.positions()[:, first:]
        later: list[tuple[Tensor, Tensor]] = []
        predictions = []
        for step in range(steps):
            turned, own, visible = angles[first + step : length + step], None, None
            if window := self.sizes.window(0):
                behind = positions[..., None] - text.positions()[:, None]
                visible = (behind >= 0) & (behind + step < window)
            if step:
                inputs = self.midlayer.inputs(self.embed(text.ahead(step + 1)[:, first:]), states)
                later.append(attention.keys_and_values(inputs, turned))
                own = torch.stack([key for key, _ in later], 3), torch.stack([value for _, value in later], 3)
            mixed = attend_in_training(attention.queries(inputs, turned), keys, values, own, visible)
            states = self.finish(states, attention.output(mixed))
            predictions.append(Prediction(self.for_head(states), head, positions + step + 1))
        return predictions

    def checkpoint_activations(self) -> None:
        self._recomputes = True

    def session(self, room: CacheConfig) -> DrafterState:
        return _Session(self, room)

    def default_policy(self, on_gpu: bool) -> str:
        return "tree:48,depth=6" if on_gpu else "tree:5"


class _Session(DrafterState):
    """Slot t holds the key of g_t with x_{t+1}, so the root lies one slot earlier than in the target's cache."""

    def __init__(self, drafter: Eagle3, room: CacheConfig) -> None:
        self.drafter, self.memory = drafter, DraftKVCache(drafter.midlayer.self_attn, drafter.sizes, room)
        self.states = drafter.like.new_zeros(room.rows, room.nodes, drafter.sizes.width)

    def read(self, reading: AcceptedTokens) -> None:
        """Even an accepted draft is read again: its key was made from a predicted state, not a true feature."""
        drafter = self.drafter
        fused = drafter.fuse(reading.features)
        inputs = drafter.midlayer.inputs(drafter.embed(reading.tokens[:, 1:]), fused)
        attended = self.memory.keep_and_attend(inputs, reading)
        self.states[reading.rows, :1] = drafter.finish(batched_index(fused, reading.count[:, None] - 1), attended)

    def guess(self, context: DecodeBatch, tree: Tree, width: int, depth: int | None) -> DraftOutput:
        drafter, states = self.drafter, self.states[context.rows]
        if tree.size == 1:
            return drafter.lm_head(drafter.for_head(states[:, :1]))
        parents = batched_index(states, tree.parents[:, -width:])
        inputs = drafter.midlayer.inputs(drafter.embed(tree.tokens[:, -width:]), parents)
        root = (context.lengths - 1).clamp(min=0)  # a row that only pads the batch has no length
        attended = self.memory.attend(inputs, context.rows, context.span, root, tree.ancestors[:, -width:])
        states[:, tree.size - width : tree.size] = outputs = drafter.finish(parents, attended)
        return drafter.lm_head(drafter.for_head(outputs))

    def copy(self, source: int, destination: int, length: int) -> None:
        self.memory.copy(source, destination, length)
        self.states[destination, 0] = self.states[source, 0]
