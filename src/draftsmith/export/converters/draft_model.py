"""A draft model is an ordinary transformers model to every engine but llama.cpp, which reads it from a GGUF file."""

import logging
import re
from pathlib import Path
from typing import Any

from draftsmith.config.recipe import ExportFormat
from draftsmith.drafters.families.draft_model import DraftModel, save_assistant
from draftsmith.drafters.trainable import TrainableDrafter
from draftsmith.export.converter import Converter
from draftsmith.export.converters.decoder_config import stated_architecture
from draftsmith.export.gguf import GGUF_FILE, unsupported_gguf_reason, write_gguf
from draftsmith.models.model_spec import ModelSpec

logger = logging.getLogger(__name__)


class DraftModelConverter(Converter):
    drafter_class = DraftModel
    formats = ("transformers", "vllm", "sglang", "gguf", "openvino")
    vllm_method = "draft_model"
    sglang_algorithm = "STANDALONE"
    llama_cpp_type = "draft-simple"
    transformers_class = "AutoModelForCausalLM"

    def converts(self, family: type[TrainableDrafter]) -> bool:
        return issubclass(family, DraftModel)  # to an engine, it does not matter how a draft model was trained

    def unsupported_reason(self, format: ExportFormat, config: Any, target: ModelSpec) -> str | None:
        return unsupported_gguf_reason(config, target.tokenizer) if format == "gguf" else None

    def recognizes(self, config_json: dict[str, Any]) -> bool:
        """Any causal language model can draft, but not a network of some other method that reads hidden states."""
        return not re.search(
            r"eagle|dflash|dspark|speculator|draftmodel|gemma4\w*assistant", stated_architecture(config_json)
        )


def write_draft_model(model: Any, format: ExportFormat, folder: Path, target: ModelSpec, num_tokens: int) -> None:
    _extend_max_model_len(model.config, target.config)
    if format == "gguf":
        write_gguf(model, target.tokenizer, folder / GGUF_FILE)
        # llama.cpp ignores these files. Draftsmith needs them to load the export.
        model.config.save_pretrained(folder)
        target.tokenizer.save_pretrained(folder)
    else:
        save_assistant(model, folder, target, num_tokens)


def _extend_max_model_len(draft_config: Any, target_config: Any) -> None:
    """Raise the draft model's limit to the target's, because engines stop drafting there or refuse to start."""
    draft_len = getattr(draft_config, "max_position_embeddings", None)
    target_len = getattr(target_config, "max_position_embeddings", None)
    if not draft_len or not target_len or draft_len >= target_len:
        return
    rope = getattr(draft_config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("default", "linear", "llama3"):  # these rotations do not depend on the limit
        draft_config.max_position_embeddings = target_len
    else:
        message = "The draft model's context is %d tokens, and the target's is %d. An engine may stop drafting early."
        logger.warning(message, draft_len, target_len)
