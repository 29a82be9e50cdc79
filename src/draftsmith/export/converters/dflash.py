"""DFlash for transformers, vLLM, SGLang and speculators, and DSpark, its extension, for vLLM and speculators."""

from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from draftsmith.config.recipe import ExportFormat
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.families.dflash import DFlash, DSpark
from draftsmith.drafters.weights import DrafterWeights
from draftsmith.export.converters.base import Converter
from draftsmith.export.converters.decoder import (
    DecoderOptions,
    common_options,
    decoder_config,
    flatten_config,
    nested_or_top,
    output_layer_ids,
    read_decoder,
    speculators_header,
    stated_architecture,
    unsupported_decoder_reason,
)
from draftsmith.export.converters.tensors import (
    copy_target_lm_head,
    export_names,
    export_vocabulary_as_d2t,
    export_vocabulary_as_token_map,
    import_names,
    import_vocabulary,
    unsupported_bias_reason,
)
from draftsmith.models.model_spec import ModelSpec

_TRANSFORMERS_MODEL_TYPE = "muse_glimmer_assistant"  # the only model type that transformers runs as DFlash
_TRANSFORMERS_NAMES = {"fc": "encoder.fc", "hidden_norm": "encoder.output_norm_enc"}
_CONFIDENCE_HEAD = "confidence_head."


class DFlashOptions(DecoderOptions):
    block_size: int | None = nested_or_top("dflash_config", "block_size")
    mask_token_id: int | None = nested_or_top("dflash_config", "mask_token_id")
    sample_from_anchor: bool | None = nested_or_top("dflash_config", "sample_from_anchor")
    causal: bool | None = nested_or_top("dflash_config", "causal", "is_causal")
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
    family: ClassVar[type[DFlash]] = DFlash
    formats: ClassVar[tuple[ExportFormat, ...]] = ("transformers", "vllm", "sglang", "speculators")
    vllm_method = "dflash"
    sglang_algorithm = "DFLASH"
    transformers_class = "AutoModel"
    transformers_speculation_type = "dflash"
    architecture = "DFlashDraftModel"
    speculators_architecture = "DFlashSpeculator"

    def unsupported_reason(self, format: ExportFormat, config: DrafterConfig, target: ModelSpec) -> str | None:
        if format != "transformers":  # which calls the target's own modules
            if reason := unsupported_bias_reason(config, target):
                return reason
            if type(target.meta_model.get_input_embeddings()) is not nn.Embedding:
                return "the target scales its embeddings, and the engine may read them unscaled"
        ignores_own_lm_head = format == "transformers" or (format == "speculators" and not config.is_reduced)
        if config.train_head and ignores_own_lm_head:
            return "the engine would use the target's LM head in place of the drafter's own (drafter.train_head)"
        if config.own_embeddings and format != "vllm":
            return "the engine would use the target's embeddings in place of the drafter's own"
        return unsupported_decoder_reason(format, config)

    def caveat(self, format: ExportFormat, config: DrafterConfig) -> str | None:
        if _loses_draft_vocabulary(format, config):
            return (
                "transformers drafts with the target's whole LM head, but this drafter was trained on a smaller "
                "vocabulary, so fewer drafts may be accepted. To avoid that, train with --set drafter.vocab_size=null."
            )
        return None

    def num_speculative_tokens(self, config: DrafterConfig, policy: str | None) -> int:
        return config.depth

    def sglang_flags(self, num_speculative_tokens: int) -> dict[str, int]:
        return {"--speculative-dflash-block-size": num_speculative_tokens + 1}

    def as_served(self, weights: DrafterWeights, format: ExportFormat) -> DrafterWeights:
        if not _loses_draft_vocabulary(format, weights.config):
            return weights
        tensors = {name: tensor for name, tensor in weights.tensors.items() if name != "vocabulary"}
        return weights.replace(tensors, draft_vocab_size=weights.config.target_vocab_size)

    def export_config(
        self, weights: DrafterWeights, format: ExportFormat, target: ModelSpec, num_speculative_tokens: int
    ) -> dict[str, Any]:
        config = weights.config
        decoder = decoder_config(config, "qwen3")
        options = self._export_options(weights)
        if format == "speculators":
            return {
                **speculators_header(self.speculators_architecture, weights.family, target, num_speculative_tokens),
                "transformer_layer_config": decoder,
                **options,
                "aux_hidden_state_layer_ids": config.aux_layer_ids,
                # Where this is false, vLLM makes even the layers without a sliding window causal.
                "sliding_window_non_causal": not config.causal_layers,
            }
        if format == "transformers":
            return {
                **decoder,
                **options,
                "model_type": _TRANSFORMERS_MODEL_TYPE,
                "architectures": ["MuseGlimmerAssistantModel"],
                "target_layer_ids": output_layer_ids(config),
            }
        return {
            **decoder,
            **options,
            "architectures": [self.architecture],
            "dflash_config": {"mask_token_id": config.mask_token_id, "target_layer_ids": output_layer_ids(config)},
            "num_target_layers": target.config.num_hidden_layers,
            "has_own_lm_head": config.train_head or config.is_reduced,
        }

    def _export_options(self, weights: DrafterWeights) -> dict[str, Any]:
        return {
            **common_options(weights),
            "block_size": self.family.first_slot + weights.config.depth,
            "mask_token_id": weights.config.mask_token_id,
        }

    def export_tensors(self, weights: DrafterWeights, format: ExportFormat, target_model: Any) -> dict[str, Tensor]:
        config = weights.config
        tensors = dict(weights.tensors)
        if config.is_reduced and not config.train_head:  # engines can share only the target's whole LM head
            tensors["lm_head.weight"] = copy_target_lm_head(weights, target_model)
        if format == "sglang":
            export_vocabulary_as_token_map(tensors, config)
        else:
            export_vocabulary_as_d2t(tensors, config)
        for name, tensor in (weights.confidence or {}).items():
            tensors[_CONFIDENCE_HEAD + name] = tensor
        rules = {"markov_": "markov_head.markov_"}
        if format == "transformers":
            rules |= _TRANSFORMERS_NAMES
        return export_names(tensors, rules)

    def recognizes(self, config_json: dict[str, Any]) -> bool:
        return "dflash" in stated_architecture(config_json) or config_json.get("model_type") == _TRANSFORMERS_MODEL_TYPE

    def import_weights(
        self, config_json: dict[str, Any], tensors: dict[str, Tensor], target_config: Any
    ) -> DrafterWeights:
        rules = {theirs: ours for ours, theirs in _TRANSFORMERS_NAMES.items()}
        tensors = import_names(tensors, {r"markov_head\.": "", **rules})
        config = self._import_config(config_json, target_config)
        confidence_names = [name for name in tensors if name.startswith(_CONFIDENCE_HEAD)]
        confidence = {name.removeprefix(_CONFIDENCE_HEAD): tensors.pop(name) for name in confidence_names}
        if config_json.get("enable_confidence_head") and "proj.weight" not in confidence:
            raise ValueError(f"it lacks the tensor {_CONFIDENCE_HEAD}proj.weight")
        weights = DrafterWeights(self.family.family, config, tensors, confidence or None)
        weights = import_vocabulary(weights, output_layers=("lm_head", "markov_w2"))
        # A file without an LM head shares the target's, which is possible only over the whole vocabulary.
        has_lm_head = weights.config.is_reduced or "lm_head.weight" in tensors
        return weights.replace(weights.tensors, train_head=has_lm_head, own_embeddings="embeddings" in tensors)

    def _import_config(self, config_json: dict[str, Any], target_config: Any) -> DrafterConfig:
        options = DFlashOptions.model_validate(flatten_config(config_json))
        decoder = read_decoder(config_json, options, target_config)
        aux_layer_ids = options.aux_layer_ids(target_config.num_hidden_layers)
        if options.block_size is None or options.mask_token_id is None:
            raise ValueError("it lacks block_size or mask_token_id")
        if options.mask_token_id >= decoder["target_vocab_size"]:
            raise ValueError(f"its mask_token_id is {options.mask_token_id}, which is past the vocabulary")
        samples_from_anchor = self.family.first_slot == 0
        if options.sample_from_anchor not in (None, samples_from_anchor):
            raise ValueError(f"sample_from_anchor is {options.sample_from_anchor}, which this family does not support")
        return DrafterConfig(
            **decoder,
            aux_layer_ids=tuple(aux_layer_ids),
            depth=options.block_size - self.family.first_slot,
            mask_token_id=options.mask_token_id,
            markov_rank=options.markov_rank,
            anchors=self.family.defaults(target_config.num_hidden_layers)["anchors"],
            causal_layers=options.causal_layers(decoder["num_hidden_layers"], decoder["sliding_layers"]),
        )


class DSparkConverter(DFlashConverter):
    family = DSpark
    formats = ("vllm", "speculators")
    vllm_method = "dspark"
    architecture = "Qwen3DSparkModel"
    speculators_architecture = "DSparkSpeculator"

    def _export_options(self, weights: DrafterWeights) -> dict[str, Any]:
        return {
            **super()._export_options(weights),
            "sample_from_anchor": True,
            "markov_rank": weights.config.markov_rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": bool(weights.confidence),
            "confidence_head_with_markov": bool(weights.confidence),
        }

    def recognizes(self, config_json: dict[str, Any]) -> bool:
        return "dspark" in stated_architecture(config_json)


def _loses_draft_vocabulary(format: ExportFormat, config: DrafterConfig) -> bool:
    return format == "transformers" and config.is_reduced
