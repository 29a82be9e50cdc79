"""A peft adapter that serves as a target. It is merged into the weights of its base model."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import safe_open
from torch import nn

from draftsmith.errors import DraftsmithError
from draftsmith.models.model_files import explain_loading_errors, find_file, where_to_load
from draftsmith.models.quantization import dequantize_bitsandbytes

CONFIG_FILE = "adapter_config.json"

_EMBEDDINGS_OR_HEAD = r"\.(embed_tokens|embed_in|embed_out|wte|lm_head)\."
_UNMERGEABLE = {
    "num_virtual_tokens": "it adds virtual tokens to each prompt",
    "alora_invocation_tokens": "it is active only after its invocation tokens",
    "layer_replication": "it repeats layers",
}


class Adapter:
    def __init__(self, name: str, config_file: Path, allow_pickle: bool) -> None:
        self.name = name
        self._allow_pickle = allow_pickle
        with explain_loading_errors(name):
            config = json.loads(config_file.read_bytes())
            self.base: str = config["base_model_name_or_path"] or ""
        reasons = [reason for key, reason in _UNMERGEABLE.items() if config.get(key)]
        if config.get("task_type") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION"):
            reasons.append(f"its task is {config['task_type']}")
        if reasons:
            raise DraftsmithError(
                f"The adapter {name} cannot be merged into a causal language model, as {reasons[0]}. "
                f"Give its base model, {self.base}, as the target."
            )

    def base_config_file(self) -> Path:
        reason = f"No model found at {self.base!r}."
        try:
            if self.base and (path := find_file(self.base, "config.json")):
                return path
        except DraftsmithError as error:
            reason = str(error)
        raise DraftsmithError(f"{reason} That is the base_model_name_or_path in the {CONFIG_FILE} of {self.name}.")

    @property
    def is_for_multimodal_class(self) -> bool:
        """Some checkpoints load with or without their vision encoder, and the two name their modules differently."""
        return any(".language_model." in key for key in self._shapes)

    @property
    def vocab_size(self) -> int | None:
        """peft saves the embeddings whole if tokens were added to them."""
        pattern = _EMBEDDINGS_OR_HEAD + r"(base_layer\.)?weight$"
        return next((shape[0] for key, shape in self._shapes.items() if re.search(pattern, key)), None)

    def merge_into(self, model: Any, has_all_layers: bool = True) -> Any:
        from peft import PeftModel  # slow to import, and seldom needed

        if not (self._allow_pickle or find_file(self.name, "adapter_model.safetensors")):
            raise OSError("no adapter_model.safetensors")
        dequantize_bitsandbytes(model, "quantizing the merged weights again would lose much of the adapter")
        if self.vocab_size and self.vocab_size != len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(self.vocab_size, mean_resizing=False)
        try:
            check: Literal["error", "ignore"] = "error" if has_all_layers else "ignore"
            adapted = PeftModel.from_pretrained(model, where_to_load(self.name), strict_adapter_check=check)
            if any(re.search(_EMBEDDINGS_OR_HEAD + "lora_", key) for key in self._shapes):
                # If the two are tied, merging into one would change the other too.
                head = model.get_output_embeddings()
                head = getattr(head, "base_layer", head)
                head.weight = nn.Parameter(head.weight.detach().clone())
            return adapted.merge_and_unload()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AttributeError) as error:  # the latter from a kind of adapter that cannot be merged
            reason = " ".join(str(error).split())[:300]
            raise DraftsmithError(f"Cannot merge the adapter {self.name} into its base model: {reason}") from error

    @cached_property
    def _shapes(self) -> dict[str, list[int]]:
        with explain_loading_errors(self.name):
            if path := find_file(self.name, "adapter_model.safetensors"):
                with safe_open(path, "pt") as file:
                    return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
            if self._allow_pickle and (path := find_file(self.name, "adapter_model.bin")):
                tensors = torch.load(path, map_location="meta", weights_only=True)
                return {key: list(tensor.shape) for key, tensor in tensors.items()}
        return {}
