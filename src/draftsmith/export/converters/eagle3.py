"""EAGLE-3 is exported for vLLM, SGLang and speculators. The authors' own checkpoints can be imported too."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from draftsmith.config.recipe import ExportFormat
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.families.eagle3 import Eagle3
from draftsmith.drafters.weights import DrafterWeights
from draftsmith.export.converter import Converter, ExportJob
from draftsmith.export.converters import decoder_config
from draftsmith.export.tensors import engine_tensors, import_vocabulary, rename
from draftsmith.models.model_spec import ModelSpec

_NORM_OPTIONS = {"fc_norm", "norm_before_fc", "norm_before_residual", "norm_output"}


class _Options(decoder_config.Options):
    fc_norm: bool = False
    norm_before_fc: bool = decoder_config.nested_or_top("eagle_config", "norm_before_fc", default=False)
    norm_before_residual: bool
    norm_output: bool = False


class Eagle3Converter(Converter):
    drafter_class = Eagle3
    formats = ("vllm", "sglang", "speculators")
    stores_depth = False  # it is only the number of steps that training unrolls
    vllm_method = "eagle3"
    sglang_algorithm = "EAGLE3"
    import_names: ClassVar = {r"layers\.0": "midlayer"}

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
        return super().unsupported_reason(format, config, target) or decoder_config.unsupported_reason(format, config)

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
        if job.format != "speculators":
            return tensors
        if "embed_tokens.weight" not in tensors:  # without them, speculators embeds with uninitialized memory
            token_ids = torch.arange(job.weights.config.target_vocab_size)
            tensors["embed_tokens.weight"] = job.target_model.get_input_embeddings()(token_ids).to(job.weights.dtype)
        return rename(tensors, {"midlayer": "layers.0"})

    def recognizes(self, config_json: dict[str, Any]) -> bool:
        # The authors' own checkpoints call themselves plain Llamas.
        return "eagle3" in decoder_config.stated_architecture(config_json) or "draft_vocab_size" in config_json

    def import_weights(
        self, config_json: dict[str, Any], tensors: dict[str, Tensor], target_config: Any
    ) -> DrafterWeights:
        # Where this key is missing, vLLM takes it to be true in a speculators file and false in any other.
        options = _Options.read({"norm_before_residual": "transformer_layer_config" in config_json} | config_json)
        num_layers = target_config.num_hidden_layers
        config = DrafterConfig(
            **decoder_config.import_fields(config_json, options, target_config),
            **options.model_dump(include=_NORM_OPTIONS),
            aux_layer_ids=options.aux_layer_ids(num_layers, default=[2, num_layers // 2, num_layers - 3]),
            qk_norm=options.model_type == "qwen3",
            train_head=True,  # so that a file without an LM head is refused as incomplete
            mask_token_id=0,  # unused
            depth=3,  # the steps that further training unrolls; no file states them
        )
        if config.num_hidden_layers != 1:
            raise ValueError(f"it has {config.num_hidden_layers} layers, and engines agree only on an EAGLE-3 with one")
        return import_vocabulary(DrafterWeights(self.drafter_class.family, config, tensors))
