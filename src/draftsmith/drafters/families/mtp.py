"""A multi-token prediction head, as in DeepSeek-V3 (arXiv 2412.19437), tuned as in FastMTP (arXiv 2509.18362).

It projects a token's embedding and the hidden state before it to one vector, and runs a layer of the target's own
class on that. It reads the target's hidden state after the final norm, and feeds back its own after its final norm,
as vLLM does. Most heads were trained for one step, so unrolling them as `unrolled.py` describes helps later drafts.
"""

import copy
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.initialization import no_init_weights

from draftsmith.config.recipe import DrafterSettings
from draftsmith.drafters.base import AcceptedTokens, CacheConfig, DrafterState, DraftOutput
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.feature_drafter import DraftLMHead, FeatureDrafter
from draftsmith.drafters.layers import KeysAndValues
from draftsmith.drafters.mtp_checkpoint import MTPCheckpoint
from draftsmith.drafters.mtp_layouts import layout_of
from draftsmith.drafters.target_layer import Context, TargetLayer, one_layer_decoder
from draftsmith.drafters.trainable import DrafterInfo, DrafterInitArgs, Prediction, TrainingBatch
from draftsmith.drafters.unrolled import UnrolledQueries, UnrolledState
from draftsmith.drafters.weights import DrafterWeights
from draftsmith.errors import DraftsmithError
from draftsmith.models.decode_backend import ForwardBatch
from draftsmith.models.embeddings_and_head import EmbeddingsAndHead
from draftsmith.models.introspection import find_experts, find_final_norm
from draftsmith.models.model_spec import ModelSpec
from draftsmith.models.tensors import batched_index

SHIPPED = "shipped"  # what a report calls the head that the target came with
_MAX_TRAINED_EXPERT_PARAMETERS = 2 * 10**9  # With AdamW's state they take 32 GB.


def checkpoint_of(target: ModelSpec) -> MTPCheckpoint:
    return MTPCheckpoint(target.base, target.config)


class MTP(FeatureDrafter):
    family = "mtp"
    is_unrolled = True
    options = frozenset({"depth", "vocab_size", "train_experts"})

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        self.layout = layout_of(config.target_config)
        self.eh_proj = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.decoder = one_layer_decoder(config.target_config, self.layout.layer_config).eval()
        self.enorm = copy.deepcopy(find_final_norm(self.decoder))
        self.hnorm = copy.deepcopy(self.enorm)
        self.lm_head = DraftLMHead(config)
        experts = nn.ModuleList(find_experts(self.decoder))
        is_affordable = sum(map(torch.numel, experts.parameters())) <= _MAX_TRAINED_EXPERT_PARAMETERS
        experts.requires_grad_(is_affordable if config.train_experts is None else config.train_experts)

    @staticmethod
    def defaults(num_target_layers: int) -> dict[str, Any]:
        return {"depth": 3}

    @classmethod
    def info(cls, args: DrafterInitArgs) -> DrafterInfo:
        shipped = checkpoint_of(args.target)
        shipped.check_model_type()
        info = super().info(args)
        if shipped.has_known_head:
            shipped.check_names(cls._meta_tensors(info.config))
        return info

    @classmethod
    def create(cls, target: EmbeddingsAndHead, args: DrafterInitArgs) -> Self:
        shipped = checkpoint_of(args.target)
        if args.weights or not shipped.has_known_head:
            return super().create(target, args)
        with no_init_weights():  # A layer with hundreds of experts would take a minute.
            drafter = super().create(target, args)
        drafter.load_state_dict(shipped.read(cls._meta_tensors(drafter.config), torch.float32), strict=False)
        return drafter

    @classmethod
    def restore(cls, target: EmbeddingsAndHead, weights: DrafterWeights) -> Self:
        with no_init_weights():
            return super().restore(target, weights)

    @classmethod
    def check_shipped(cls, shipped: MTPCheckpoint, target_config: Any) -> DrafterConfig:
        """Return the config of the head in a target's checkpoint. Only the names of its tensors are read."""
        shipped.check_model_type()
        if not shipped.has_known_head:
            raise DraftsmithError(f"{shipped.name} has no MTP head. `draftsmith run --recipe mtp` trains a new one.")
        num_layers = target_config.num_hidden_layers
        config = DrafterConfig.resolve(DrafterSettings(), cls.defaults(num_layers), target_config, num_layers, None)
        shipped.check_names(cls._meta_tensors(config))
        return config

    @classmethod
    def read_shipped(cls, shipped: MTPCheckpoint, target_config: Any, dtype: torch.dtype) -> DrafterWeights:
        config = cls.check_shipped(shipped, target_config)
        return DrafterWeights(cls.family, config, shipped.read(cls._meta_tensors(config), dtype))

    def save(self, folder: Path, target: ModelSpec, num_speculative_tokens: int) -> None:
        """A head that an export can hold is rounded to the target's dtypes now, so that the report measures those."""
        shipped = checkpoint_of(target)
        if not shipped.has_known_head:
            super().save(folder, target, num_speculative_tokens)
            return
        own = self.state_dict()
        tensors = shipped.rounded({name: own[name] for name in self._meta_tensors(self.config)})
        tensors |= {name: each.to(target.hardware.dtype) for name, each in tensors.items() if each.ndim > 1}
        if self.vocabulary is not None:
            tensors["vocabulary"] = self.vocabulary
        DrafterWeights(self.family, self.config, tensors).write(folder)

    def bind(self, target: EmbeddingsAndHead, dtype: torch.dtype, is_new: bool) -> Self:
        super().bind(target, dtype, is_new)
        self.layer = TargetLayer(self.decoder, target.hardware, self.eh_proj.weight)
        self.cache_bytes_per_token = self.layer.kv_spec.num_bytes(1, 1)
        return self

    def cast(self, dtype: torch.dtype) -> None:
        """The buffers stay in float32, as RoPE's frequencies and a router's bias must."""
        frozen_dtype = torch.bfloat16 if self.target.hardware.dtype == torch.bfloat16 else dtype
        for weight in self.parameters():
            weight.data = weight.data.to(self.device, dtype if weight.requires_grad else frozen_dtype)
        self.to(self.device)

    def train(self, mode: bool = True) -> Self:
        """The layer always runs as it is served, without dropout or noise in its router."""
        super().train(mode)
        self.decoder.eval()
        return self

    def layer_input(self, token_ids: Tensor, hidden_states: Tensor, positions: Tensor) -> Tensor:
        embeddings = self.embed(token_ids)
        if self.layout.masks_first_token:
            embeddings = embeddings * (positions > 0)[..., None]
        parts = [self.enorm(embeddings), self.hnorm(hidden_states.to(self.dtype))]
        return self.eh_proj(torch.cat(parts[::-1] if self.layout.hidden_states_first else parts, -1)).to(self.dtype)

    def forward(self, batch: TrainingBatch) -> list[Prediction]:
        lm_head = self.lm_head.as_lm_head()
        queries = UnrolledQueries(batch, self.config.depth, self.layer.kv_spec.sliding_window)
        # A layer cannot be asked for its keys alone, so the first step runs at every index.
        positions = torch.arange(batch.token_ids.shape[1], device=self.device).expand_as(batch.token_ids)
        context = Context((), queries.whole_attn_mask())
        hidden_states, kv = self._step(batch.shifted(1), batch.hidden_states.last, positions, context)
        hidden_states = batched_index(hidden_states, queries.indices)
        predictions = [Prediction(hidden_states, lm_head, queries.on_host + 1)]
        for step in range(1, queries.num_steps):
            context = Context((*context.earlier_steps, kv), queries.attn_mask(step))
            token_ids = batch.shifted(step + 1).gather(1, queries.indices)
            hidden_states, kv = self._step(token_ids, hidden_states, queries.indices + step, context)
            predictions.append(Prediction(hidden_states, lm_head, queries.on_host + step + 1))
        return predictions

    def new_state(self, cache_config: CacheConfig) -> DrafterState:
        return _State(self, cache_config)

    def default_policy(self, on_gpu: bool) -> str:
        return "chain:3"

    def _step(
        self, token_ids: Tensor, hidden_states: Tensor, positions: Tensor, context: Context
    ) -> tuple[Tensor, KeysAndValues]:
        inputs = self.layer_input(token_ids, hidden_states, positions)
        if self.gradient_checkpointing and torch.is_grad_enabled():
            return checkpoint(self.layer.train_step, inputs, positions, context, use_reentrant=False)
        return self.layer.train_step(inputs, positions, context)

    @classmethod
    def _resolve_config(cls, args: DrafterInitArgs) -> DrafterConfig:
        """These two keys shape only the training, so they also apply to a head that a run goes on from."""
        stated = args.settings.model_dump(include={"depth", "train_experts"}, exclude_none=True)
        return super()._resolve_config(args).model_copy(update=stated)

    @classmethod
    def _meta_tensors(cls, config: DrafterConfig) -> dict[str, Tensor]:
        """Return, on the meta device, the tensors that a target's checkpoint holds too."""
        shapes = cls.tensor_shapes(config)
        return {name: torch.empty(shape, device="meta") for name, shape in shapes.items() if name != "vocabulary"}


class _State(UnrolledState):
    def __init__(self, drafter: MTP, cache_config: CacheConfig) -> None:
        super().__init__(drafter, cache_config)
        self.drafter = drafter
        self.kv_cache = drafter.layer.new_cache(cache_config)

    def extend(self, accepted: AcceptedTokens) -> None:
        batch = ForwardBatch.causal(accepted.slots, accepted.token_ids[:, 1:], accepted.seq_lens, accepted.kv_len)
        hidden_states = self.run_nodes(accepted.hidden_states.last, batch)
        self.node_states[accepted.slots, :1] = accepted.at_last_token(hidden_states)

    def run_nodes(self, parent_states: Tensor, nodes: ForwardBatch) -> Tensor:
        inputs = self.drafter.layer_input(nodes.token_ids, parent_states, nodes.positions)
        return self.drafter.layer.decode(inputs, nodes, self.kv_cache)

    def predict(self, hidden_states: Tensor) -> DraftOutput:
        return self.drafter.lm_head(hidden_states)

    def copy_sequence(self, source: int, destination: int, seq_len: int) -> None:
        super().copy_sequence(source, destination, seq_len)
        self.kv_cache.copy_sequence(source, destination, seq_len)
