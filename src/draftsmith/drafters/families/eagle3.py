"""EAGLE-3 (arXiv 2503.01840) is one decoder layer. It reads the target's fused hidden states, and then its own outputs.

Training unrolls it as `unrolled.py` describes, which the paper calls training-time test.

By default, each aux hidden state is normalized before they are fused (`fc_norm`), and the output that is fed back is
the normalized one (`norm_output`). That is known as EAGLE-3.1. An imported drafter may have the engines' other options.
"""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from draftsmith.drafters.base import AcceptedTokens, CacheConfig, DrafterState, DraftOutput
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.feature_drafter import DraftLMHead
from draftsmith.drafters.fusing_drafter import FusingDrafter, decoder_for_wiring
from draftsmith.drafters.induction_heads import init_induction_heads
from draftsmith.drafters.kv_cache import DraftKVCache
from draftsmith.drafters.layers import DecoderLayer, KeysAndValues, RMSNorm, training_attention
from draftsmith.drafters.trainable import DrafterInitArgs, Prediction, TrainingBatch
from draftsmith.drafters.unrolled import UnrolledQueries, UnrolledState
from draftsmith.models.decode_backend import ForwardBatch
from draftsmith.models.embeddings_and_head import EmbeddingsAndHead
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.tensors import batched_index


class Eagle3DecoderLayer(DecoderLayer):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config, 2 * config.hidden_size, config.qk_norm)
        self.hidden_norm = RMSNorm(config)
        self.norm_before_residual = config.norm_before_residual

    def attention_input(self, embeddings: Tensor, hidden_states: Tensor) -> Tensor:
        return torch.cat([self.input_layernorm(embeddings), self.hidden_norm(hidden_states)], -1)

    def residual_and_mlp(self, residual: Tensor, attn_output: Tensor) -> Tensor:
        if self.norm_before_residual:
            residual = self.hidden_norm(residual)
        return super().residual_and_mlp(residual, attn_output)


class Eagle3(FusingDrafter):
    family = "eagle3"
    is_unrolled = True
    options = frozenset(
        {"depth", "feature_layers", "vocab_size", "train_head", "mlp_width", "key_value_heads", "wired"}
        | {"fc_norm", "norm_output", "sliding_window", "rope_theta"}
    )

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        aux_size = len(config.aux_layer_ids) * config.hidden_size
        self.input_norm = RMSNorm(config, aux_size) if config.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(RMSNorm(config) if config.fc_norm else nn.Identity() for _ in config.aux_layer_ids)
        self.fc = nn.Linear(aux_size, config.hidden_size, bias=False)
        self.midlayer = Eagle3DecoderLayer(config)
        self.norm = RMSNorm(config)
        self.lm_head = DraftLMHead(config)

    @staticmethod
    def defaults(num_target_layers: int) -> dict[str, Any]:
        # The paper reads layers 2, N / 2 and N - 3. Later layers know more of the next tokens.
        low = min(2, num_target_layers // 4)
        middle = num_target_layers * 7 // 10
        high = max(num_target_layers - 2, num_target_layers // 2)
        return {"depth": 7, "aux_layer_ids": [low, middle, high], "draft_vocab_size": 32000}

    @classmethod
    def create(cls, target: EmbeddingsAndHead, args: DrafterInitArgs) -> Self:
        drafter = super().create(target, args)
        if args.draft:
            return drafter
        if not drafter.config.fc_norm and isinstance(target, LanguageModel):
            drafter.measure_aux_scales(target)
        if args.settings.wired is not False:
            lm_head = drafter.lm_head.as_lm_head()
            attention = drafter.midlayer.self_attn
            decoder = decoder_for_wiring(target)
            init_induction_heads(drafter, decoder, drafter.fc, attention, lm_head.weight, drafter._as_fc_input)
        return drafter

    def _as_fc_input(self, hidden_states: Tensor, aux_index: int) -> Tensor:
        """Scale one aux layer's hidden states as an untrained `fuse` does."""
        if self.aux_scales is None:
            return F.rms_norm(hidden_states, (self.config.hidden_size,))
        return hidden_states * self.aux_scales[aux_index * self.config.hidden_size]

    def fuse(self, aux_hidden_states: Tensor) -> Tensor:
        by_layer = self.input_norm(self.scaled(aux_hidden_states)).chunk(len(self.fc_norm), -1)
        return self.fc(torch.cat([norm(part) for norm, part in zip(self.fc_norm, by_layer, strict=True)], -1))

    def next_hidden_states(self, residual: Tensor, attn_output: Tensor) -> Tensor:
        """Run the rest of the layer, and return the hidden states that are fed back into it."""
        if self.gradient_checkpointing and torch.is_grad_enabled():
            hidden_states = checkpoint(self.midlayer.residual_and_mlp, residual, attn_output, use_reentrant=False)
        else:
            hidden_states = self.midlayer.residual_and_mlp(residual, attn_output)
        return self.norm(hidden_states) if self.config.norm_output else hidden_states

    def lm_head_input(self, hidden_states: Tensor) -> Tensor:
        return hidden_states if self.config.norm_output else self.norm(hidden_states)

    def forward(self, batch: TrainingBatch) -> list[Prediction]:
        attention = self.midlayer.self_attn
        lm_head = self.lm_head.as_lm_head()
        length = batch.token_ids.shape[1]
        queries = UnrolledQueries(batch, self.config.depth, self.config.layer_window(0))
        cos_sin = self.cos_sin(length + queries.num_steps)
        hidden_states = self.fuse(batch.hidden_states.aux)
        inputs = self.midlayer.attention_input(self.embed(batch.shifted(1)), hidden_states)
        shared_kv = attention.keys_and_values(inputs, cos_sin[:length])

        hidden_states = batched_index(hidden_states, queries.indices)
        inputs = batched_index(inputs, queries.indices)
        later_steps_kv: list[KeysAndValues] = []
        local_kv = None
        predictions = []
        for step in range(queries.num_steps):
            step_cos_sin = cos_sin[queries.indices + step]
            if step > 0:
                token_ids = batch.shifted(step + 1).gather(1, queries.indices)
                inputs = self.midlayer.attention_input(self.embed(token_ids), hidden_states)
                later_steps_kv.append(attention.keys_and_values(inputs, step_cos_sin))
                local_kv = KeysAndValues.stack(later_steps_kv)
            attn_mask = queries.attn_mask(step)
            attn_output = training_attention(attention.queries(inputs, step_cos_sin), shared_kv, local_kv, attn_mask)
            hidden_states = self.next_hidden_states(hidden_states, attention.output(attn_output))
            predictions.append(Prediction(self.lm_head_input(hidden_states), lm_head, queries.on_host + step + 1))
        return predictions

    def new_state(self, cache_config: CacheConfig) -> DrafterState:
        return _State(self, cache_config)

    def default_policy(self, on_gpu: bool) -> str:
        return "tree:48,depth=6" if on_gpu else "tree:5"


class _State(UnrolledState):
    def __init__(self, drafter: Eagle3, cache_config: CacheConfig) -> None:
        super().__init__(drafter, cache_config)
        self.drafter = drafter
        self.kv_cache = DraftKVCache(drafter.midlayer.self_attn, drafter.config, cache_config)

    def extend(self, accepted: AcceptedTokens) -> None:
        drafter = self.drafter
        fused = drafter.fuse(accepted.hidden_states.aux)
        inputs = drafter.midlayer.attention_input(drafter.embed(accepted.token_ids[:, 1:]), fused)
        attn_output = self.kv_cache.write_and_attend(inputs, accepted)
        self.node_states[accepted.slots, :1] = drafter.next_hidden_states(accepted.at_last_token(fused), attn_output)

    def run_nodes(self, parent_states: Tensor, nodes: ForwardBatch) -> Tensor:
        drafter = self.drafter
        inputs = drafter.midlayer.attention_input(drafter.embed(nodes.token_ids), parent_states)
        return drafter.next_hidden_states(parent_states, self.kv_cache.attend(inputs, nodes))

    def predict(self, hidden_states: Tensor) -> DraftOutput:
        return self.drafter.lm_head(self.drafter.lm_head_input(hidden_states))

    def copy_sequence(self, source: int, destination: int, seq_len: int) -> None:
        super().copy_sequence(source, destination, seq_len)
        self.kv_cache.copy_sequence(source, destination, seq_len)
