"""Images in prompts, with no code for any architecture.

The target's own processor and vision encoder run, and its forward is stopped where it calls the text decoder.
The arguments of that call then stand in for the token IDs.
"""

import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from draftsmith.errors import DraftsmithError
from draftsmith.models.introspection import EndOfPass, find_decoder
from draftsmith.prompts.images import ImageFile

# These concern the prompt's own tokens. Anything else, such as states for cross-attention, later tokens may need too.
_PROMPT_ARGUMENTS = {"input_ids", "inputs_embeds", "position_ids", "attention_mask", "per_layer_inputs"}
_PROMPT_ARGUMENTS |= {"visual_pos_masks", "deepstack_visual_embeds"}
_TOKEN_TYPE_ARGUMENTS = ("mm_token_type_ids", "token_type_ids")


class PromptImages(NamedTuple):
    """The images that a prompt's image tokens stand for."""

    files: tuple[ImageFile, ...]
    end: int  # the index after the last image token. One that a response holds stands for nothing
    processor_kwargs: str  # in JSON


# It takes token IDs [batch, length] and each sequence's images, and returns keywords for the decoder.
DecoderInputs = Callable[[Tensor, Sequence[PromptImages | None]], dict[str, Any]]


def run_processor(processor: Any, text: str, files: Sequence[ImageFile], processor_kwargs: str) -> Any:
    images = [file.load() for file in files]
    options = json.loads(processor_kwargs) | {"add_special_tokens": False, "return_tensors": "pt"}
    return processor(images=[images], text=[text], **options)


class VisionModel:
    """A multimodal transformers model with its processor."""

    def __init__(self, model: Any, processor: Any, name: str) -> None:
        self.model = model
        self._processor = processor
        self._name = name

    def inputs(self, token_ids: Tensor, images: Sequence[PromptImages | None]) -> dict[str, Any]:
        """Return the keywords for the whole model."""
        present = [one for one in images if one]
        files = [file for one in present for file in one.files]
        # The token IDs are stored, so the processor gets no real text. Models take a batch's images as one list.
        text = self._processor.image_token * len(files)
        processed = run_processor(self._processor, text, files, present[0].processor_kwargs)
        processed = processed.to(device=token_ids.device, dtype=self.model.dtype)
        per_token = {"input_ids", "attention_mask", *_TOKEN_TYPE_ARGUMENTS}
        inputs = {key: value for key, value in processed.items() if key not in per_token}

        is_image_token = token_ids == self.model.config.image_token_id
        ends = torch.tensor([one.end if one else 0 for one in images], device=token_ids.device)
        is_stray = is_image_token & (torch.arange(token_ids.shape[1], device=token_ids.device) >= ends[:, None])
        inputs["input_ids"] = token_ids.masked_fill(is_stray, 0)  # the model counts them, to check the images' sizes
        for key in inspect.signature(self.model.forward).parameters.keys() & _TOKEN_TYPE_ARGUMENTS:
            inputs[key] = (is_image_token & ~is_stray).long()
        return inputs

    def decoder_inputs(self, token_ids: Tensor, images: Sequence[PromptImages | None]) -> dict[str, Any]:
        captured: dict[str, Any] = {}

        def stop(decoder: nn.Module, arguments: tuple[()], keywords: dict[str, Any]) -> None:
            captured.update({key: value for key, value in keywords.items() if isinstance(value, Tensor | list | dict)})
            raise EndOfPass

        # The hook goes before FSDP's, which would begin a pass that never ends.
        hook = find_decoder(self.model).register_forward_pre_hook(stop, prepend=True, with_kwargs=True)
        with hook, suppress(EndOfPass):
            self.model(**self.inputs(token_ids, images), use_cache=False)
        if unknown := captured.keys() - _PROMPT_ARGUMENTS:
            raise DraftsmithError(
                f"Cannot give images to {self._name}: its decoder takes them as {min(unknown)}, and not among its "
                "input embeddings. Use prompts without images."
            )
        return captured


def position_offset(decoder_inputs: dict[str, Any]) -> Tensor | int:
    """Return what M-RoPE adds to the index of each later token, as an image takes fewer positions than tokens."""
    position_ids = decoder_inputs.get("position_ids")
    return 0 if position_ids is None else position_ids.max() + 1 - position_ids.shape[-1]
