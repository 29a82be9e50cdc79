"""Medusa for vLLM. The authors' own checkpoints can be imported too."""

from typing import Any

from pydantic import AliasChoices, BaseModel, Field
from torch import Tensor

from draftsmith.config.recipe import DrafterSettings, ExportFormat
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.families.medusa import Medusa
from draftsmith.drafters.weights import DrafterWeights
from draftsmith.export.converters.base import Converter
from draftsmith.export.converters.tensors import (
    copy_target_lm_head,
    export_names,
    export_vocabulary_as_token_map,
    import_names,
    import_vocabulary,
    unsupported_bias_reason,
)
from draftsmith.models.model_spec import ModelSpec

_EXPORT_NAMES = {r"(blocks\.\d+)\.(\d+)\.linear": r"\1.layers.\2"}
_IMPORT_NAMES = {
    r"medusa_heads?\.": "",
    r"(blocks\.\d+)\.layers\.(\d+)": r"\1.\2.linear",
    # The authors' code numbers a Medusa head's residual blocks, and gives the next number to its LM head.
    r"(\d+\.\d+\.linear)": r"blocks.\1",
    r"(\d+)\.\d+\.weight": r"lm_heads.\1.weight",
}


class MedusaOptions(BaseModel):
    num_heads: int = Field(validation_alias=AliasChoices("medusa_num_heads", "num_heads"), ge=1, le=64)
    num_layers: int = Field(1, validation_alias=AliasChoices("medusa_num_layers", "num_hidden_layers"), ge=1, le=256)
    medusa_fc_bias: bool
    original_lm_head: bool = False


class MedusaConverter(Converter):
    family = Medusa
    formats = ("vllm",)
    vllm_method = "medusa"
    safetensors_files = (*Converter.safetensors_files, "medusa_lm_head.safetensors")
    pickle_files = (*Converter.pickle_files, "medusa_lm_head.pt")

    def unsupported_reason(self, format: ExportFormat, config: DrafterConfig, target: ModelSpec) -> str | None:
        return unsupported_bias_reason(config, target)

    def caveat(self, format: ExportFormat, config: DrafterConfig) -> str | None:
        if format == "vllm":
            return "Medusa needs vLLM 0.32 or older, which drafts a chain and no tree."
        return None

    def num_speculative_tokens(self, config: DrafterConfig, policy: str | None) -> int:
        return config.depth

    def export_config(
        self, weights: DrafterWeights, format: ExportFormat, target: ModelSpec, num_speculative_tokens: int
    ) -> dict[str, Any]:
        # vLLM would take any other key with "num" in it for the number of heads or layers.
        return {
            "model_type": "medusa",
            "architectures": ["MedusaModel"],
            "hidden_size": weights.config.hidden_size,
            "vocab_size": weights.config.target_vocab_size,
            "num_heads": weights.config.depth,
            "num_hidden_layers": weights.config.num_hidden_layers,
            "medusa_fc_bias": True,  # or vLLM silently drops the biases
        }

    def export_tensors(self, weights: DrafterWeights, format: ExportFormat, target_model: Any) -> dict[str, Tensor]:
        tensors = dict(weights.tensors)
        if not weights.config.train_head:
            for index in range(weights.config.depth):
                tensors[f"lm_heads.{index}.weight"] = copy_target_lm_head(weights, target_model)
        export_vocabulary_as_token_map(tensors, weights.config)
        return export_names(tensors, _EXPORT_NAMES)

    def recognizes(self, config_json: dict[str, Any]) -> bool:
        return config_json.get("model_type") == "medusa" or "medusa_num_heads" in config_json

    def import_weights(
        self, config_json: dict[str, Any], tensors: dict[str, Tensor], target_config: Any
    ) -> DrafterWeights:
        tensors = import_names(tensors, _IMPORT_NAMES)
        # The authors' blocks always have biases. vLLM's have none by default.
        options = MedusaOptions.model_validate({"medusa_fc_bias": "medusa_num_heads" in config_json, **config_json})
        # The authors' published configs state fewer heads than their files hold.
        stored_heads = {name.split(".")[1] for name in tensors if name.startswith("blocks.")}
        num_heads = max(options.num_heads, len(stored_heads))
        if options.original_lm_head:
            shared = tensors.pop("lm_head.weight", tensors.get("lm_heads.0.weight"))
            if shared is not None:
                tensors |= {f"lm_heads.{index}.weight": shared.clone() for index in range(num_heads)}
        if not options.medusa_fc_bias and not any(name.endswith(".bias") for name in tensors):
            for name, weight in list(tensors.items()):
                if name.endswith(".linear.weight"):
                    tensors[name.replace(".weight", ".bias")] = weight.new_zeros(len(weight))
        settings = DrafterSettings(depth=num_heads, layers=options.num_layers, train_head=True)
        config = DrafterConfig.resolve(settings, {}, target_config, None)
        weights = import_vocabulary(DrafterWeights(self.family.family, config, tensors))
        return weights.replace(weights.tensors, own_embeddings="embeddings" in tensors)
