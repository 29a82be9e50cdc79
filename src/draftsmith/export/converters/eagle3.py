"""EAGLE-3 is exported for every engine but transformers. The authors' own checkpoints can be imported too."""

import re
from typing import Any, ClassVar

import torch
from pydantic import AliasChoices, AliasPath, Field
from torch import Tensor

from draftsmith.config.recipe import ENGINE_NAMES, DrafterSettings, ExportFormat
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.families.eagle3 import Eagle3
from draftsmith.drafters.weights import DrafterWeights
from draftsmith.export.converter import Converter, ExportJob
from draftsmith.export.converters import decoder_config
from draftsmith.export.tensors import engine_tensors, import_vocabulary, rename
from draftsmith.models.model_spec import ModelSpec

_NORM_OPTIONS = {"fc_norm", "norm_before_fc", "norm_before_residual", "norm_output"}
_LACKING_OPTIONS = {
    "sglang": ("norm_before_residual", "qk_norm"),
    "gguf": ("fc_norm", "norm_output", "qk_norm"),
    "openvino": ("fc_norm", "norm_output", "norm_before_fc", "norm_before_residual", "qk_norm"),
}
_OPENVINO_MIN_LAYERS = 10  # for a smaller target it has no default layers
# SGLang adds one to the layer ids of these targets only if the first id is 1.
_SGLANG_DEEPSEEK_CLASSES = ("DeepseekV2", "DeepseekV3", "Glm4MoeLite", "GlmMoeDsa", "KimiK25", "MistralLarge")


class _Options(decoder_config.Options):
    fc_norm: bool = False
    norm_before_fc: bool = Field(
        False, validation_alias=AliasChoices(AliasPath("eagle_config", "norm_before_fc"), "norm_before_fc")
    )
    norm_before_residual: bool
    norm_output: bool = False


class Eagle3Converter(Converter):
    drafter_class = Eagle3
    formats = ("vllm", "sglang", "speculators", "gguf", "openvino")
    stores_depth = False  # it is only the number of steps that training unrolls
    vllm_method = "eagle3"
    sglang_algorithm = "EAGLE3"
    llama_cpp_type = "draft-eagle3"
    import_names: ClassVar = {r"layers\.0": "midlayer"}

    def recipe_changes(self, format: ExportFormat, settings: DrafterSettings, target: ModelSpec) -> dict[str, Any]:
        lacking = _LACKING_OPTIONS.get(format, ())
        defaults: dict[str, Any] = {key: False for key in lacking if key in self.drafter_class.options}
        if format == "openvino":
            defaults["feature_layers"] = _openvino_default_layers(target)
        changes = {
            key: value for key, value in defaults.items() if getattr(settings, key) is None and value is not None
        }
        return changes | decoder_config.window_changes(format, settings)

    def caveat(self, format: ExportFormat, config: DrafterConfig) -> str | None:
        return decoder_config.window_caveat(format, config)

    def as_served(self, weights: DrafterWeights, format: ExportFormat, target: ModelSpec) -> DrafterWeights:
        return decoder_config.with_engines_window(weights, format)

    def unsupported_reason(self, format: ExportFormat, config: DrafterConfig, target: ModelSpec) -> str | None:
        engine = ENGINE_NAMES[format]
        layer_ids = sorted(set(config.aux_layer_ids))
        if lacking := [option for option in _LACKING_OPTIONS.get(format, ()) if getattr(config, option)]:
            return f"{engine} has no {' or '.join(lacking)} (--engine {format} trains a new drafter without)"
        if config.own_embeddings and format in ("sglang", "openvino"):
            return f"{engine} would use the target's embeddings in place of the drafter's own"
        if format in ("gguf", "openvino") and len(layer_ids) != 3:
            return f"{engine} reads exactly three different layers (drafter.feature_layers)"
        if format == "sglang":
            if len(layer_ids) < 2:
                return "SGLang's EAGLE-3 needs the hidden states of two layers or more (drafter.feature_layers)"
            if layer_ids[0] != 2 and any(name.startswith(_SGLANG_DEEPSEEK_CLASSES) for name in target.architectures):
                return "SGLang reads this target's layers one too low, unless the lowest is 2 (drafter.feature_layers)"
        return super().unsupported_reason(format, config, target) or decoder_config.unsupported_reason(format, config)

    def openvino_layers(self, config: DrafterConfig, target: ModelSpec) -> list[int] | None:
        layer_ids = sorted(set(config.aux_layer_ids))
        return None if layer_ids == _openvino_default_layers(target) else [layer - 1 for layer in layer_ids]

    def sglang_window(self, config: DrafterConfig) -> int | None:
        return config.layer_window(0)

    def export_config(self, job: ExportJob) -> dict[str, Any]:
        config = job.weights.config
        layer_config = decoder_config.layer_config(config, "qwen3" if config.qk_norm else "llama")
        options = decoder_config.common_options(job.weights) | config.model_dump(include=_NORM_OPTIONS)
        if job.format == "speculators":
            layer_config["num_aux_hidden_states"] = len(config.aux_layer_ids)  # or vLLM assumes three
            options["eagle_aux_hidden_state_layer_ids"] = config.aux_layer_ids
            return decoder_config.speculators_config(job, "Eagle3Speculator", layer_config) | options
        return {
            **layer_config,
            **options,
            "architectures": ["Eagle3Qwen3ForCausalLM" if config.qk_norm else "LlamaForCausalLMEagle3"],
            # vLLM captures the layers in the top-level list, and takes their number from the nested one.
            # SGLang reads only the nested list, and adds one to each id: [1, 14, 26] there means [2, 15, 27].
            "eagle_aux_hidden_state_layer_ids": config.aux_layer_ids,
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": decoder_config.output_layer_ids(config)},
        }

    def export_tensors(self, job: ExportJob) -> dict[str, Tensor]:
        tensors = engine_tensors(job, lm_heads=["lm_head.weight"], use_token_map=False)
        if job.format == "openvino":  # its converter leaves a missing d2t uninitialized
            tensors.setdefault("d2t", torch.zeros(job.weights.config.draft_vocab_size, dtype=torch.long))
        if job.format != "speculators":
            return tensors
        if "embed_tokens.weight" not in tensors:  # without them, speculators embeds with uninitialized memory
            token_ids = torch.arange(job.weights.config.target_vocab_size)
            tensors["embed_tokens.weight"] = job.target_model.get_input_embeddings()(token_ids).to(job.weights.dtype)
        return rename(tensors, {"midlayer": "layers.0"})

    def recognizes(self, config_json: dict[str, Any]) -> bool:
        architecture = decoder_config.stated_architecture(config_json)
        # The authors' own checkpoints call themselves plain Llamas.
        is_original = "draft_vocab_size" in config_json and re.fullmatch(r"((?!\w*eagle)\w*forcausallm)?", architecture)
        return "eagle3" in architecture or bool(is_original)

    def import_config(self, config_json: dict[str, Any], target_config: Any) -> DrafterConfig:
        is_speculators = "transformer_layer_config" in config_json
        # Where this key is missing, vLLM takes it to be true in a speculators file and false in any other.
        options = _Options.read({"norm_before_residual": is_speculators} | config_json)
        layer_kind = options.model_type if is_speculators else decoder_config.stated_architecture(config_json)
        num_layers = target_config.num_hidden_layers
        config = DrafterConfig(
            **decoder_config.import_fields(config_json, options, target_config),
            **options.model_dump(include=_NORM_OPTIONS),
            aux_layer_ids=options.aux_layer_ids(num_layers, default=[2, num_layers // 2, num_layers - 3]),
            qk_norm="qwen3" in layer_kind,
            train_head=True,  # so that a file without an LM head is refused as incomplete
            mask_token_id=0,  # unused
            depth=3,  # the steps that further training unrolls; no file states them
        )
        if config.num_hidden_layers != 1:
            raise ValueError(f"it has {config.num_hidden_layers} layers, and engines agree only on an EAGLE-3 with one")
        return config

    def import_weights(
        self, config: DrafterConfig, config_json: dict[str, Any], tensors: dict[str, Tensor]
    ) -> DrafterWeights:
        weights = DrafterWeights(self.drafter_class.family, config, tensors)
        qk_norm = config.qk_norm or "midlayer.self_attn.q_norm.weight" in tensors
        return import_vocabulary(weights.replace(tensors, qk_norm=qk_norm))


def _openvino_default_layers(target: ModelSpec) -> list[int] | None:
    """OpenVINO GenAI ignores the ids in config.json. It reads the outputs of layers 2, N / 2 and N - 3."""
    num_layers = target.num_layers
    return [3, num_layers // 2 + 1, num_layers - 2] if num_layers >= _OPENVINO_MIN_LAYERS else None
