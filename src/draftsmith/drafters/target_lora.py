"""Medusa-2's second stage (arXiv 2401.10774): LoRA on the target, trained with the drafter. It changes the target."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from draftsmith.config.recipe import LoraSettings
from draftsmith.errors import DraftsmithError
from draftsmith.models.hidden_states import HiddenStates
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.vision import PromptImages


def with_lora(model: Any, lora: LoraSettings) -> Any:
    from peft import LoraConfig, get_peft_model  # slow to import

    try:
        adapted = get_peft_model(model, LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.modules))
    except ValueError as error:
        raise DraftsmithError(f"drafter.lora.modules: {error}") from error
    if any(hasattr(end, "base_layer") for end in (model.get_input_embeddings(), model.get_output_embeddings())):
        raise DraftsmithError("drafter.lora.modules: LoRA cannot adapt the embeddings or the head. Leave them out.")
    return adapted


class TargetLoRA(nn.Module):
    """The module's only parameters are the adapter's. The original target stays as it is, to be the teacher."""

    def __init__(self, target: LanguageModel, lora: LoraSettings) -> None:
        super().__init__()
        # The copy has new modules round the same weights, so it takes no memory.
        adapted = copy.deepcopy(target.model, {id(weight): weight for weight in target.model.parameters()})
        self._save_adapter = with_lora(adapted, lora).save_pretrained
        self.model = LanguageModel(adapted, target.hardware, target.name, frozen=False, spec=target.spec)
        self.adapter = nn.ParameterList(weight for weight in adapted.parameters() if weight.requires_grad)

    def forward(
        self, token_ids: Tensor, aux_layer_ids: Sequence[int], images: Sequence[PromptImages | None]
    ) -> HiddenStates:
        return self.model.forward(token_ids, aux_layer_ids, images)

    def gradient_checkpointing_enable(self) -> None:
        self.model.model.train().activation_checkpointing_enable()

    def save(self, folder: Path) -> None:
        """Write the adapter in peft's own format."""
        self._save_adapter(folder)
        (folder / "README.md").unlink(missing_ok=True)  # peft's blank model card
