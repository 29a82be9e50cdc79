"""Projects a recipe's speed and memory from configs alone, by counting its FLOPs and bytes."""

from dataclasses import dataclass
from functools import cached_property

from draftsmith.config.recipe import BY_BUDGET, Recipe, TrainSettings
from draftsmith.corpus.time_budget import PROMPT_WRITING_TOKENS
from draftsmith.distributed.placement import MAX_MEMORY_FRACTION
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.trainable import DrafterInfo
from draftsmith.models.introspection import RECURRENT_LAYER_TYPES, find_experts
from draftsmith.models.model_spec import ModelSpec
from draftsmith.sizing.devices import Devices
from draftsmith.sizing.traffic import Traffic
from draftsmith.sizing.work import Rates
from draftsmith.train.loss import LOGITS_PER_CHUNK

USABLE_MEMORY = 0.9  # The rest is for the allocator and for NCCL.
_SET_UP_SECONDS = {"cuda": 240, "cpu": 15}  # A GPU compiles the target, the loss and the engine's rounds.
_LOADED_BYTES_PER_SECOND = 1e9
_GPUS_PER_MACHINE = 8
# These are in bytes.
_PER_TRAINED_PARAMETER = 18  # its value, gradient and two moments in float32, and the copy that autocast makes
_PER_DDP_PARAMETER = 4
_OPTIMIZER_TRAFFIC = 40  # for each parameter in a step
_PER_LOGIT = 16
_SAVED_PER_MLP_UNIT = 8  # for each token of a layer's pass, until the backward pass
_SAVED_PER_HIDDEN_UNIT = 48


@dataclass(frozen=True)
class TargetCosts:
    spec: ModelSpec
    devices: Devices

    @cached_property
    def weight_bytes(self) -> float:
        return self.spec.parameter_count * self.devices.itemsize

    @property
    def table_parameters(self) -> int:
        """Return the size of the embeddings, which is that of the LM head too."""
        return self.spec.config.vocab_size * self.spec.config.hidden_size

    @cached_property
    def _expert_parameters(self) -> int:
        return sum(weight.numel() for each in find_experts(self.spec.meta_model) for weight in each.parameters())

    @cached_property
    def _expert_share(self) -> float:
        """Return the share of the experts that one token uses."""
        experts = find_experts(self.spec.meta_model)
        num_experts = len(next(experts[0].parameters())) if experts else 1
        return min(1, (getattr(self.spec.config, "num_experts_per_tok", None) or 1) / num_experts)

    def active_parameters(self, num_tokens: int = 1) -> float:
        """Return those that a pass over so many tokens reads. The embeddings are only looked up."""
        unread_experts = self._expert_parameters * (1 - self._expert_share) ** num_tokens
        is_tied = getattr(self.spec.config, "tie_word_embeddings", False)
        return self.spec.parameter_count - unread_experts - (0 if is_tied else self.table_parameters)

    @property
    def is_too_large_for_one_device(self) -> bool:
        return self.weight_bytes > MAX_MEMORY_FRACTION * self.devices.memory_bytes

    @property
    def devices_per_copy(self) -> int:
        """Return the number of devices over which decoding spreads the target."""
        return min(self.devices.world_size, _GPUS_PER_MACHINE) if self.is_too_large_for_one_device else 1

    def cache_bytes(self, seq_len: float) -> float:
        """Return what one sequence takes of the KV cache, with its recurrent states."""
        config = self.spec.config
        config = config.per_layer_config[0] if config.is_heterogeneous else config
        num_heads = getattr(config, "num_attention_heads", 1)
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
        per_token = 2 * (getattr(config, "num_key_value_heads", None) or num_heads) * head_dim
        if getattr(config, "kv_lora_rank", None):
            per_token = config.kv_lora_rank + config.qk_rope_head_dim
        window = getattr(config, "sliding_window", None) or seq_len
        total = 0.0
        for kind in getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers:
            if kind in RECURRENT_LAYER_TYPES:
                total += 4 * config.hidden_size * getattr(config, "linear_key_head_dim", head_dim)  # in float32
            else:
                tokens = min(seq_len, window) if kind == "sliding_attention" else seq_len
                total += tokens * per_token * self.devices.itemsize
        return total

    def step_seconds(self, batch_size: int, seq_len: float) -> float:
        devices = self.devices
        read = self.active_parameters(batch_size) * devices.itemsize + batch_size * self.cache_bytes(seq_len)
        return read / devices.bytes_per_second + 2 * self.active_parameters() * batch_size / devices.flops

    @property
    def forward_token_seconds(self) -> float:
        return 2 * (self.active_parameters() - self.table_parameters) / self.devices.flops


@dataclass(frozen=True)
class Projection:
    recipe: Recipe
    drafter: DrafterInfo
    target: TargetCosts
    traffic: Traffic

    @property
    def corpus_traffic(self) -> Traffic:
        """The report's prompts never have the follow-up turns that the corpus may have."""
        is_varied = self.recipe.corpus.varied_prompts and not self.traffic.num_prompts
        return self.traffic.with_follow_ups() if is_varied else self.traffic

    @property
    def tokens_per_prompt(self) -> float:
        return self.corpus_traffic.tokens(self.recipe.corpus.max_new_tokens)

    @property
    def longest_sequence(self) -> int:
        corpus = self.recipe.corpus
        traffic = self.corpus_traffic
        dropped = max(0, traffic.longest_prompt - (corpus.max_prompt_tokens or traffic.longest_prompt))
        return traffic.longest(corpus.max_new_tokens) - dropped

    @property
    def state_bytes_per_token(self) -> int:
        return 2 * (len(set(self.drafter.aux_layer_ids)) + 1) * self.target.spec.config.hidden_size

    @property
    def most_prompts(self) -> int:
        corpus = self.recipe.corpus
        own = self.corpus_traffic.num_prompts
        rows = corpus.rows - self.traffic.spent_rows
        most = rows if not own or corpus.more_prompts else min(rows, own)
        stages = self.recipe.stage_settings.values()
        if corpus.minutes == BY_BUDGET and all(stage.max_steps for stage in stages):  # More would never be read.
            most = min(most, max((stage.max_steps or 0) * stage.batch_rows + stage.heldout_rows for stage in stages))
        return most

    @property
    def fixed_epochs(self) -> float | None:
        """Return their sum over the stages, if nothing else ends any stage."""
        stages = self.recipe.stage_settings.values()
        return None if any(each.minutes or each.max_steps for each in stages) else sum(each.epochs for each in stages)

    @property
    def num_trained(self) -> int:
        return self.drafter.num_parameters - self.drafter.num_frozen

    def rates(self, is_cached: bool) -> Rates:
        target = self.target
        devices = target.devices
        corpus = self.recipe.corpus
        batch_size = corpus.server.concurrency if corpus.server else corpus.batch_size
        step = target.step_seconds(batch_size, self.tokens_per_prompt)
        decoded = self.corpus_traffic.response_tokens(corpus.max_new_tokens)
        num_writers = devices.world_size // target.devices_per_copy
        prompt = decoded * step / batch_size + self.corpus_traffic.prompt_tokens * target.forward_token_seconds
        trained = self._training_seconds(self.recipe.last_stage)
        if not (is_cached or self.recipe.has_served_target):
            trained += self.tokens_per_prompt * target.forward_token_seconds
        return Rates(
            prompt=prompt / num_writers,
            trained_prompt=trained / devices.world_size,
            decode_step=target.step_seconds(1, self.tokens_per_prompt),
            forward_token=target.forward_token_seconds,
            set_up=_SET_UP_SECONDS[self._device_type] + target.weight_bytes / _LOADED_BYTES_PER_SECOND,
            writing=PROMPT_WRITING_TOKENS * step / batch_size / num_writers,
        )

    def training_bytes(self) -> float:
        """Return the peak on each device, under DDP."""
        settings = self.recipe.last_stage
        target = self.target
        config = target.spec.config
        world_size = target.devices.world_size
        tables = 2 * target.table_parameters * target.devices.itemsize
        weights = target.weight_bytes
        if self.recipe.has_served_target:
            weights = tables
        elif target.is_too_large_for_one_device and world_size > 1:  # Two layers are gathered at a time.
            weights = tables + (weights - tables) * (1 / world_size + 2 / config.num_hidden_layers)
        per_parameter = _PER_TRAINED_PARAMETER + _PER_DDP_PARAMETER * (world_size > 1)
        drafter = per_parameter * self.num_trained + target.devices.itemsize * self.drafter.num_frozen
        length = self.longest_sequence
        micro_batch_size = min(settings.micro_batch_rows, -(-settings.batch_rows // world_size))
        per_sequence = length * 3 * self.state_bytes_per_token + self._saved_bytes(settings, length)
        return weights + drafter + micro_batch_size * per_sequence + _PER_LOGIT * LOGITS_PER_CHUNK[self._device_type]

    def decoding_bytes(self) -> float:
        """Return the peak on each device while the corpus is written."""
        if self.recipe.corpus.server:
            return 0
        cache = self.recipe.corpus.batch_size * self.target.cache_bytes(self.longest_sequence)
        return (self.target.weight_bytes + cache) / self.target.devices_per_copy

    @property
    def _device_type(self) -> str:
        return "cuda" if self.target.devices.is_gpu else "cpu"

    def _positions(self, num_tokens: float, num_responded: float, depth: float) -> float:
        """Return how many positions of a sequence pass through the drafter's layers."""
        config = self.drafter.config
        if not isinstance(config, DrafterConfig):
            return num_tokens
        if config.anchors:
            return min(config.anchors, num_responded) * (config.depth + 1)
        return num_tokens + (depth - 1) * num_responded if self.drafter.is_unrolled else num_tokens

    def _training_seconds(self, settings: TrainSettings) -> float:
        """Return the time of one rank for one conversation, without the target's own pass."""
        config = self.drafter.config
        devices = self.target.devices
        responded = self.corpus_traffic.response_tokens(self.recipe.corpus.max_new_tokens)
        depth: float = getattr(config, "depth", 1)
        if self.drafter.is_unrolled:
            depth = settings.unroll_after + (1 - settings.unroll_after) * depth
        target_config = self.target.spec.config
        vocab_size = getattr(config, "draft_vocab_size", target_config.vocab_size)
        has_own_head = getattr(config, "train_head", True)
        body = self.drafter.num_parameters - has_own_head * vocab_size * config.hidden_size
        body *= self.target.active_parameters() / self.target.spec.parameter_count if self.drafter.has_experts else 1
        predicted = min(getattr(config, "anchors", 0) or responded, responded) * depth
        head = (6 if has_own_head else 4) * config.hidden_size + 2 * target_config.hidden_size
        flops = 6 * body * self._positions(self.tokens_per_prompt, responded, depth)
        flops += predicted * head * min(vocab_size, settings.vocab_size or vocab_size)
        optimizer = _OPTIMIZER_TRAFFIC * self.num_trained / devices.bytes_per_second
        return flops / devices.flops + optimizer * devices.world_size / settings.batch_rows

    def _saved_bytes(self, settings: TrainSettings, length: int) -> float:
        """Return the activations of one sequence, as if all of it were a response."""
        config = self.drafter.config
        mlp_size = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
        per_position = _SAVED_PER_HIDDEN_UNIT * config.hidden_size
        per_position += 0 if settings.gradient_checkpointing else _SAVED_PER_MLP_UNIT * mlp_size
        return config.num_hidden_layers * per_position * self._positions(length, length, getattr(config, "depth", 1))
