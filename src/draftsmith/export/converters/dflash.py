"""DFlash is exported for transformers, vLLM, SGLang and speculators, and its extension DSpark for the vLLM formats."""

from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from draftsmith.config.recipe import ExportFormat
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.families.dflash import DFlash, DSpark
from draftsmith.drafters.weights import DrafterWeights
from draftsmith.export.converter import Converter, ExportJob
from draftsmith.export.converters import decoder_config
from draftsmith.export.tensors import engine_tensors, import_vocabulary, rename
from draftsmith.models.model_spec import ModelSpec

_TRANSFORMERS_MODEL_TYPE = "muse_glimmer_assistant"  # the only model type that transformers runs as DFlash
_TRANSFORMERS_NAMES = {"fc": "encoder.fc", "hidden_norm": "encoder.output_norm_enc"}
_CONFIDENCE_HEAD = "confidence_head."


class _Options(decoder_config.Options):
    block_size: int | None = decoder_config.nested_or_top("dflash_config", "block_size")
    mask_token_id: int | None = decoder_config.nested_or_top("dflash_config", "mask_token_id")
    sample_from_anchor: bool | None = decoder_config.nested_or_top("dflash_config", "sample_from_anchor")
    causal: bool | None = decoder_config.nested_or_top("dflash_config", "causal", "is_causal")
    sliding_window_non_causal: bool = False
    markov_rank: int = 0
    markov_head_type: Literal["vanilla"] = "vanilla"

    def causal_layers(self, num_hidden_layers: int, sliding_layers: list[int]) -> tuple[int, ...]:
        if self.causal is not None:
            return tuple(range(num_hidden_layers)) if self.causal else ()
        if self.sliding_window_non_causal or self.model_type == _TRANSFORMERS_MODEL_TYPE:
            return ()
        return tuple(sliding_layers)


class DFlashConverter(Converter):
    drafter_class: ClassVar[type[DFlash]] = DFlash
    formats: ClassVar[tuple[ExportFormat, ...]] = ("transformers", "vllm", "sglang", "speculators")
    drafts_whole_depth = True
    vllm_method = "dflash"
    sglang_algorithm = "DFLASH"
    transformers_class = "AutoModel"
    transformers_speculation_type = "dflash"
    architecture = "DFlashDraftModel"
    speculators_architecture = "DFlashSpeculator"
    import_names: ClassVar = {r"markov_head\.": ""} | {theirs: ours for ours, theirs in _TRANSFORMERS_NAMES.items()}

    def unsupported_reason(self, format: ExportFormat, config: DrafterConfig, target: ModelSpec) -> str | None:
        if format != "transformers" and type(target.meta_model.get_input_embeddings()) is not nn.Embedding:
            return "the target scales its embeddings, and the engine may read them unscaled"
        ignores_own_lm_head = format == "transformers" or (format == "speculators" and not config.has_draft_vocab)
        if config.train_head and ignores_own_lm_head:
            return "the engine would use the target's LM head in place of the drafter's own (drafter.train_head)"
        if config.own_embeddings and format != "vllm":
            return "the engine would use the target's embeddings in place of the drafter's own"
        return super().unsupported_reason(format, config, target) or decoder_config.unsupported_reason(format, config)

    def caveat(self, format: ExportFormat, config: DrafterConfig) -> str | None:
        if format == "transformers" and config.has_draft_vocab:
            return (
                "transformers drafts with the target's whole LM head, but this drafter was trained on a smaller "
                "vocabulary, so fewer drafts may be accepted. To avoid that, train with --set drafter.vocab_size=null."
            )
        return None

    def sglang_flags(self, num_tokens: int) -> str:
        return f"--speculative-dflash-block-size {num_tokens + 1}"

    def as_served(self, weights: DrafterWeights, format: ExportFormat) -> DrafterWeights:
        if format == "transformers" and weights.config.has_draft_vocab:
            tensors = {name: tensor for name, tensor in weights.tensors.items() if name != "vocabulary"}
            return weights.replace(tensors, draft_vocab_size=weights.config.target_vocab_size)
        return weights

    def export_config(self, job: ExportJob) -> dict[str, Any]:
        config = job.weights.config
        layer_config = decoder_config.layer_config(config, "qwen3")
        layer_ids = decoder_config.output_layer_ids(config)
        options = self._export_options(job.weights)
        if job.format == "speculators":
            options["aux_hidden_state_layer_ids"] = config.aux_layer_ids
            # Where this is false, vLLM makes even the layers without a sliding window causal.
            options["sliding_window_non_causal"] = not config.causal_layers
            return decoder_config.speculators_config(job, self.speculators_architecture, layer_config) | options
        if job.format == "transformers":
            options["model_type"] = _TRANSFORMERS_MODEL_TYPE
            options["architectures"] = ["MuseGlimmerAssistantModel"]
            options["target_layer_ids"] = layer_ids
        else:
            options["architectures"] = [self.architecture]
            options["dflash_config"] = {"mask_token_id": config.mask_token_id, "target_layer_ids": layer_ids}
            options["num_target_layers"] = job.target.config.num_hidden_layers
            options["has_own_lm_head"] = config.train_head or config.has_draft_vocab
        return layer_config | options

    def _export_options(self, weights: DrafterWeights) -> dict[str, Any]:
        block_size = self.drafter_class.first_draft_offset + weights.config.depth
        return {
            **decoder_config.common_options(weights),
            "block_size": block_size,
            "mask_token_id": weights.config.mask_token_id,
        }

    def export_tensors(self, job: ExportJob) -> dict[str, Tensor]:
        # Engines can share the target's LM head, but only over the whole vocabulary.
        lm_heads = ["lm_head.weight"] if job.weights.config.has_draft_vocab else []
        tensors = engine_tensors(job, lm_heads, use_token_map=job.format == "sglang")
        tensors |= {_CONFIDENCE_HEAD + name: tensor for name, tensor in (job.weights.confidence or {}).items()}
        tensors = rename(tensors, {"markov_": "markov_head.markov_"})
        return rename(tensors, _TRANSFORMERS_NAMES) if job.format == "transformers" else tensors

    def recognizes(self, config_json: dict[str, Any]) -> bool:
        is_for_transformers = config_json.get("model_type") == _TRANSFORMERS_MODEL_TYPE
        return is_for_transformers or "dflash" in decoder_config.stated_architecture(config_json)

    def import_weights(
        self, config_json: dict[str, Any], tensors: dict[str, Tensor], target_config: Any
    ) -> DrafterWeights:
        config = self._import_config(config_json, target_config)
        confidence_names = [name for name in tensors if name.startswith(_CONFIDENCE_HEAD)]
        confidence = {name.removeprefix(_CONFIDENCE_HEAD): tensors.pop(name) for name in confidence_names}
        if config_json.get("enable_confidence_head") and "proj.weight" not in confidence:
            raise ValueError(f"it lacks the tensor {_CONFIDENCE_HEAD}proj.weight")
        weights = DrafterWeights(self.drafter_class.family, config, tensors, confidence or None)
        weights = import_vocabulary(weights, output_layers=("lm_head", "markov_w2"))
        needs_own_lm_head = weights.config.has_draft_vocab or "lm_head.weight" in tensors
        return weights.replace(weights.tensors, train_head=needs_own_lm_head)

    def _import_config(self, config_json: dict[str, Any], target_config: Any) -> DrafterConfig:
        options = _Options.read(config_json)
        fields = decoder_config.import_fields(config_json, options, target_config)
        aux_layer_ids = options.aux_layer_ids(target_config.num_hidden_layers, default=[])
        if options.block_size is None or options.mask_token_id is None:
            raise ValueError("it lacks block_size or mask_token_id")
        if options.mask_token_id >= fields["target_vocab_size"]:
            raise ValueError(f"its mask_token_id is {options.mask_token_id}, which is past the vocabulary")
        if options.sample_from_anchor not in (None, self.drafter_class.first_draft_offset == 0):
            raise ValueError(f"sample_from_anchor is {options.sample_from_anchor}, which this family does not support")
        return DrafterConfig(
            **fields,
            aux_layer_ids=aux_layer_ids,
            depth=options.block_size - self.drafter_class.first_draft_offset,
            mask_token_id=options.mask_token_id,
            markov_rank=options.markov_rank,
            anchors=self.drafter_class.defaults(target_config.num_hidden_layers)["anchors"],
            causal_layers=options.causal_layers(fields["num_hidden_layers"], fields["sliding_layers"]),
        )


class DSparkConverter(DFlashConverter):
    drafter_class = DSpark
    formats = ("vllm", "speculators")
    vllm_method = "dspark"
    architecture = "Qwen3DSparkModel"
    speculators_architecture = "DSparkSpeculator"

    def _export_options(self, weights: DrafterWeights) -> dict[str, Any]:
        return super()._export_options(weights) | {
            "sample_from_anchor": True,
            "markov_rank": weights.config.markov_rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": bool(weights.confidence),
            "confidence_head_with_markov": bool(weights.confidence),
        }

    def recognizes(self, config_json: dict[str, Any]) -> bool:
        return "dspark" in decoder_config.stated_architecture(config_json)
