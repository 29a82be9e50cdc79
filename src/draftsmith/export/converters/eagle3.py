"""EAGLE-3 for vLLM, SGLang and speculators. The authors' own checkpoints can be imported too."""

from typing import Any

import torch
from torch import Tensor

from draftsmith.config.recipe import ExportFormat
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.families.eagle3 import Eagle3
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
    import_names,
    import_vocabulary,
    unsupported_bias_reason,
)
from draftsmith.models.model_spec import ModelSpec

_NORM_OPTIONS = {"fc_norm", "norm_before_fc", "norm_before_residual", "norm_output"}


class Eagle3Options(DecoderOptions):
    fc_norm: bool = False
    norm_before_fc: bool = nested_or_top("eagle_config", "norm_before_fc", default=False)
    norm_before_residual: bool
    norm_output: bool = False


class Eagle3Converter(Converter):
    family = Eagle3
    formats = ("vllm", "sglang", "speculators")
    vllm_method = "eagle3"
    sglang_algorithm = "EAGLE3"
    stores_depth = False  # it is only the number of steps that training unrolls

    def unsupported_reason(self, format: ExportFormat, config: DrafterConfig, target: ModelSpec) -> str | None:
        if format == "sglang":
            if config.own_embeddings:
                return "SGLang would use the target's embeddings in place of the drafter's own"
            if len(set(config.aux_layer_ids)) < 2:
                return "SGLang's EAGLE-3 needs the hidden states of two layers or more (drafter.feature_layers)"
            if config.norm_before_residual:
                return "SGLang does not support norm_before_residual"
            if config.qk_norm:
                return "SGLang's EAGLE-3 has no Qwen3 layer"
        return unsupported_bias_reason(config, target) or unsupported_decoder_reason(format, config)

    def export_config(
        self, weights: DrafterWeights, format: ExportFormat, target: ModelSpec, num_speculative_tokens: int
    ) -> dict[str, Any]:
        config = weights.config
        decoder = decoder_config(config, "qwen3" if config.qk_norm else "llama")
        options = common_options(weights) | config.model_dump(include=_NORM_OPTIONS)
        if format == "speculators":
            decoder["num_aux_hidden_states"] = len(config.aux_layer_ids)  # or vLLM assumes three
            return {
                **speculators_header("Eagle3Speculator", "eagle3", target, num_speculative_tokens),
                "transformer_layer_config": decoder,
                **options,
                "eagle_aux_hidden_state_layer_ids": config.aux_layer_ids,
            }
        return {
            **decoder,
            **options,
            "architectures": ["Eagle3Qwen3ForCausalLM" if config.qk_norm else "LlamaForCausalLMEagle3"],
            # vLLM captures the layers in the top-level list, and takes their number from the nested one.
            # SGLang reads only the nested list, and adds one to each id.
            "eagle_aux_hidden_state_layer_ids": config.aux_layer_ids,
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": output_layer_ids(config)},
        }

    def export_tensors(self, weights: DrafterWeights, format: ExportFormat, target_model: Any) -> dict[str, Tensor]:
        config = weights.config
        tensors = dict(weights.tensors)
        if not config.train_head:  # an engine expects EAGLE-3 to bring its own LM head
            tensors["lm_head.weight"] = copy_target_lm_head(weights, target_model)
        export_vocabulary_as_d2t(tensors, config)
        if format != "speculators":
            return export_names(tensors, {})
        if not config.own_embeddings:  # without them, speculators loads the file and embeds with uninitialized memory
            embeddings = target_model.get_input_embeddings()(torch.arange(config.target_vocab_size))
            tensors["embeddings"] = embeddings.to(weights.dtype)
        return export_names(tensors, {"midlayer": "layers.0"})

    def recognizes(self, config_json: dict[str, Any]) -> bool:
        # The authors' own checkpoints call themselves plain Llamas.
        return "eagle3" in stated_architecture(config_json) or "draft_vocab_size" in config_json

    def import_weights(
        self, config_json: dict[str, Any], tensors: dict[str, Tensor], target_config: Any
    ) -> DrafterWeights:
        tensors = import_names(tensors, {r"layers\.0": "midlayer"})
        # Where this key is missing, vLLM takes it to be true in a speculators file and false in any other.
        defaults = {"norm_before_residual": "transformer_layer_config" in config_json}
        options = Eagle3Options.model_validate(defaults | flatten_config(config_json))
        num_target_layers = target_config.num_hidden_layers
        papers_layer_ids = [2, num_target_layers // 2, num_target_layers - 3]
        config = DrafterConfig(
            **read_decoder(config_json, options, target_config),
            **options.model_dump(include=_NORM_OPTIONS),
            aux_layer_ids=tuple(options.aux_layer_ids(num_target_layers, default=papers_layer_ids)),
            qk_norm=options.model_type == "qwen3",
            own_embeddings="embeddings" in tensors,
            train_head=True,  # so that a file without an LM head is refused as incomplete
            mask_token_id=0,  # unused
            depth=3,
        )
        if config.num_hidden_layers != 1:
            raise ValueError(f"it has {config.num_hidden_layers} layers, and engines agree only on an EAGLE-3 with one")
        return import_vocabulary(DrafterWeights(self.family.family, config, tensors))
