"""DFlash is exported for every engine, and its extensions DSpark and DFlash2 for some."""

import re
from typing import Any, ClassVar, Literal

import torch.nn.functional as F
from pydantic import AliasChoices, BaseModel, Field
from torch import Tensor, nn

from draftsmith.config.recipe import ENGINE_NAMES, DrafterSettings, ExportFormat
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.families.dflash import DFlash, DSpark
from draftsmith.drafters.families.dflash2 import DFlash2
from draftsmith.drafters.weights import DrafterWeights
from draftsmith.export.converter import Converter, ExportJob
from draftsmith.export.converters import decoder_config
from draftsmith.export.tensors import engine_tensors, import_vocabulary, rename
from draftsmith.models.model_spec import ModelSpec

_TRANSFORMERS_MODEL_TYPE = "muse_glimmer_assistant"  # the only model type that transformers runs as DFlash
_TRANSFORMERS_NAMES = {"fc": "encoder.fc", "hidden_norm": "encoder.output_norm_enc"}
_TORCHSPEC_NAMES = {"fc": "context_proj", "hidden_norm": "context_norm", "norm": "final_norm"}
_CONFIDENCE_HEAD = "confidence_head."


class _Options(decoder_config.Options):
    block_size: int | None = None
    mask_token_id: int | None = None
    sample_from_anchor: bool | None = None
    causal: bool | None = Field(None, validation_alias=AliasChoices("is_causal", "causal"))
    sliding_window_non_causal: bool = False
    markov_rank: int = 0
    markov_head_type: Literal["vanilla"] = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False

    def causal_layers(self, num_hidden_layers: int, sliding_layers: list[int]) -> tuple[int, ...]:
        if self.causal is not None:
            return tuple(range(num_hidden_layers)) if self.causal else ()
        if self.sliding_window_non_causal or self.model_type == _TRANSFORMERS_MODEL_TYPE:
            return ()
        return tuple(sliding_layers)


class DFlashConverter(Converter):
    drafter_class: ClassVar[type[DFlash]] = DFlash
    formats: ClassVar[tuple[ExportFormat, ...]] = ("transformers", "vllm", "sglang", "speculators", "gguf", "openvino")
    drafts_whole_depth = True
    vllm_method = "dflash"
    sglang_algorithm = "DFLASH"
    llama_cpp_type = "draft-dflash"
    transformers_class = "AutoModel"
    transformers_speculation_type = "dflash"
    architecture = "DFlashDraftModel"
    speculators_architecture = "DFlashSpeculator"
    whole_vocab_formats: ClassVar[tuple[ExportFormat, ...]] = ("transformers", "gguf", "openvino")
    own_fields: ClassVar[set[str]] = set()  # those of `DrafterConfig` that engines read under the same names
    import_names: ClassVar = {r"markov_head\.": ""} | {
        theirs: ours for names in (_TRANSFORMERS_NAMES, _TORCHSPEC_NAMES) for ours, theirs in names.items()
    }

    def recipe_changes(self, format: ExportFormat, settings: DrafterSettings, target: ModelSpec) -> dict[str, Any]:
        changes = {"vocab_size": None} if format in self.whole_vocab_formats and settings.vocab_size else {}
        return changes | decoder_config.window_changes(format, settings)

    def unsupported_reason(self, format: ExportFormat, config: DrafterConfig, target: ModelSpec) -> str | None:
        engine = ENGINE_NAMES[format]
        if format != "transformers" and type(target.meta_model.get_input_embeddings()) is not nn.Embedding:
            return "the target scales its embeddings, and the engine may read them unscaled"
        lacks_draft_vocab = format in self.whole_vocab_formats
        if config.train_head and (
            lacks_draft_vocab or (format in ("speculators", "gguf") and not config.has_draft_vocab)
        ):
            return "the engine would use the target's LM head in place of the drafter's own (drafter.train_head)"
        if config.has_draft_vocab and lacks_draft_vocab and format != "transformers":
            return f"{engine} has no draft vocabulary for it (--engine {format} trains a new drafter without)"
        if config.own_embeddings and format != "vllm":
            return "the engine would use the target's embeddings in place of the drafter's own"
        if config.sample_from_anchor and format not in ("vllm", "speculators"):
            return f"{engine} has no sample_from_anchor for DFlash"
        if format == "gguf" and config.rope_parameters["rope_type"] == "llama3":
            return "llama.cpp's converter would drop its llama3 RoPE"
        if not _keeps_attention(format, config):
            return f"{engine} would not keep which of its layers are causal"
        return super().unsupported_reason(format, config, target) or decoder_config.unsupported_reason(format, config)

    def caveat(self, format: ExportFormat, config: DrafterConfig) -> str | None:
        caveats = [decoder_config.window_caveat(format, config)]
        if format == "transformers" and config.has_draft_vocab:
            caveats.append(
                "transformers drafts with the target's whole LM head, but this drafter was trained on a smaller "
                "vocabulary, so fewer drafts may be accepted. To avoid that, train with --set drafter.vocab_size=null."
            )
        if format == "openvino":
            caveats.append(
                "OpenVINO GenAI 2026.4 runs DFlash only greedily and at batch size 1, and only if optimum-intel 2.2 "
                "has converted it."
            )
        return " ".join(filter(None, caveats)) or None

    def sglang_flags(self, num_tokens: int) -> str:
        return f"--speculative-dflash-block-size {num_tokens + 1}"

    def as_served(self, weights: DrafterWeights, format: ExportFormat, target: ModelSpec) -> DrafterWeights:
        weights = decoder_config.with_engines_window(weights, format)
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
            options |= config.model_dump(include=self.own_fields)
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
            options["dflash_config"] |= config.model_dump(include=self.own_fields)
            options["num_target_layers"] = job.target.config.num_hidden_layers
            options["has_own_lm_head"] = config.train_head or config.has_draft_vocab
            if config.causal_layers != config.sliding_layers:  # by default, just the sliding layers are causal
                options["is_causal"] = bool(config.causal_layers)
        return layer_config | options

    def _export_options(self, weights: DrafterWeights) -> dict[str, Any]:
        sample_from_anchor = self.drafter_class.samples_from_anchor(weights.config)
        return {
            **decoder_config.common_options(weights),
            "block_size": weights.config.depth + (not sample_from_anchor),
            "sample_from_anchor": sample_from_anchor,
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
        return is_for_transformers or bool(re.search(r"dflash(?!\d)", decoder_config.stated_architecture(config_json)))

    def import_config(self, config_json: dict[str, Any], target_config: Any) -> DrafterConfig:
        options = _Options.read(config_json)
        fields = decoder_config.import_fields(config_json, options, target_config)
        aux_layer_ids = options.aux_layer_ids(target_config.num_hidden_layers, default=[])
        if options.block_size is None or options.mask_token_id is None:
            missing = "block_size" if options.block_size is None else "mask_token_id"
            raise ValueError(f"it does not state the {missing} that it was trained with")
        if options.mask_token_id >= fields["target_vocab_size"]:
            raise ValueError(f"its mask_token_id is {options.mask_token_id}, which is past the vocabulary")
        usual = self.drafter_class.sample_from_anchor
        sample_from_anchor = options.sample_from_anchor
        if sample_from_anchor is None:  # speculators never did so before it had the key
            sample_from_anchor = usual and "speculators_model_type" not in config_json
        return DrafterConfig(
            **fields,
            aux_layer_ids=aux_layer_ids,
            depth=options.block_size - (not sample_from_anchor),
            sample_from_anchor=None if sample_from_anchor == usual else sample_from_anchor,
            mask_token_id=options.mask_token_id,
            markov_rank=options.markov_rank,
            anchors=self.drafter_class.defaults(target_config.num_hidden_layers)["anchors"],
            causal_layers=options.causal_layers(fields["num_hidden_layers"], fields["sliding_layers"]),
        )

    def import_weights(
        self, config: DrafterConfig, config_json: dict[str, Any], tensors: dict[str, Tensor]
    ) -> DrafterWeights:
        options = _Options.read(config_json)
        confidence_names = [name for name in tensors if name.startswith(_CONFIDENCE_HEAD)]
        confidence = {name.removeprefix(_CONFIDENCE_HEAD): tensors.pop(name) for name in confidence_names}
        if "proj.weight" in confidence:
            if not options.confidence_head_with_markov and confidence["proj.weight"].shape == (1, config.hidden_size):
                confidence["proj.weight"] = F.pad(confidence["proj.weight"], (0, config.markov_rank))
        elif options.enable_confidence_head:
            raise ValueError(f"it lacks the tensor {_CONFIDENCE_HEAD}proj.weight")
        weights = DrafterWeights(self.drafter_class.family, config, tensors, confidence or None)
        weights = import_vocabulary(weights, output_layers=("lm_head", "markov_w2"))
        needs_own_lm_head = weights.config.has_draft_vocab or "lm_head.weight" in tensors
        return weights.replace(weights.tensors, train_head=needs_own_lm_head)


def _keeps_attention(format: ExportFormat, config: DrafterConfig) -> bool:
    every_layer = tuple(range(config.num_hidden_layers))
    if format in ("vllm", "sglang"):
        return config.causal_layers in ((), every_layer, config.sliding_layers)
    if format == "speculators":  # Its one key makes the sliding layers causal in speculators, but all of them in vLLM.
        return not config.causal_layers or config.causal_layers == config.sliding_layers == every_layer
    return not config.causal_layers


class DSparkConverter(DFlashConverter):
    drafter_class = DSpark
    formats = ("vllm", "sglang", "speculators", "gguf")
    whole_vocab_formats = ("sglang",)
    vllm_method = "dspark"
    sglang_algorithm = "DSPARK"
    llama_cpp_type = "draft-dspark"
    architecture = "Qwen3DSparkModel"
    speculators_architecture = "DSparkSpeculator"

    def sglang_flags(self, num_tokens: int) -> str:
        return f"--speculative-dspark-block-size {num_tokens}"

    def _export_options(self, weights: DrafterWeights) -> dict[str, Any]:
        return super()._export_options(weights) | {
            "markov_rank": weights.config.markov_rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": bool(weights.confidence),
            "confidence_head_with_markov": bool(weights.confidence),
        }

    def recognizes(self, config_json: dict[str, Any]) -> bool:
        architecture = decoder_config.stated_architecture(config_json)
        has_markov_head = bool(decoder_config.flattened(config_json).get("markov_rank"))
        return "dspark" in architecture or (has_markov_head and super().recognizes(config_json))


class _DFlash2Options(BaseModel):
    conv_kernel_size: int
    conv_group_size: int
    selector_rank: int = Field(ge=1)
    selector_top_k: int
    # These variants have no tensors of their own by which they would be noticed.
    input_embedding_scale: Literal[1] = 1
    output_multiplier: Literal[1] = 1
    final_logit_softcapping: Literal[0] = 0


class DFlash2Converter(DFlashConverter):
    drafter_class = DFlash2
    formats = ("vllm", "sglang", "speculators")
    whole_vocab_formats = formats
    architecture = "DFlash2DraftModel"
    speculators_architecture = architecture
    own_fields: ClassVar = {"conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"}

    def recognizes(self, config_json: dict[str, Any]) -> bool:
        return bool(re.search("dflash2(draftmodel|$)", decoder_config.stated_architecture(config_json)))

    def import_config(self, config_json: dict[str, Any], target_config: Any) -> DrafterConfig:
        options = _DFlash2Options.model_validate(decoder_config.flattened(config_json))
        config = super().import_config(config_json, target_config)
        return DrafterConfig(**config.model_dump() | options.model_dump(include=self.own_fields))
