"""Engines read an MTP head from the target's own checkpoint, so its export is a copy of the target."""

from typing import Any

import torch

from draftsmith.config.recipe import DrafterSettings, ExportFormat
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.families.mtp import MTP, checkpoint_of
from draftsmith.drafters.weights import DrafterWeights
from draftsmith.export.converter import Converter
from draftsmith.models.model_spec import ModelSpec

_BFLOAT16_ROUNDING = 2**-7


class MTPConverter(Converter):
    drafter_class = MTP
    formats = ("vllm", "sglang")
    replaces_target = True
    stores_depth = False
    vllm_method = "mtp"
    sglang_algorithm = "EAGLE"

    def recipe_changes(self, format: ExportFormat, settings: DrafterSettings, target: ModelSpec) -> dict[str, None]:
        return {"vocab_size": None} if format in self.formats and settings.vocab_size else {}

    def unsupported_reason(self, format: ExportFormat, config: DrafterConfig, target: ModelSpec) -> str | None:
        if target.base != target.name:
            return "the target is an adapter, and the export would be a copy of its base model"
        if not checkpoint_of(target).has_known_head:
            return "the target comes with no MTP head for it to replace"
        return None

    def recognizes(self, config_json: dict[str, Any]) -> bool:
        return False  # Its config is the target's.

    def as_served(self, weights: DrafterWeights, format: ExportFormat, target: ModelSpec) -> DrafterWeights:
        """Engines draft from the whole vocabulary. The target may also have coarser dtypes than the one in training."""
        if format == "draftsmith":
            return weights
        tensors = checkpoint_of(target).rounded({k: v for k, v in weights.tensors.items() if k != "vocabulary"})
        is_same = (torch.allclose(each, weights.tensors[name], _BFLOAT16_ROUNDING) for name, each in tensors.items())
        if not weights.config.has_draft_vocab and all(is_same):
            return weights
        return weights.replace(tensors, draft_vocab_size=weights.config.target_vocab_size)
