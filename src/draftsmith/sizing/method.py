"""Chooses the method of the recipe `auto`."""

from typing import NamedTuple

from draftsmith.config.recipe import ENGINE_NAMES, ExportFormat
from draftsmith.drafters.families.eagle3 import Eagle3
from draftsmith.drafters.families.mtp import MTP, checkpoint_of
from draftsmith.errors import DraftsmithError
from draftsmith.export.converters import converter_for
from draftsmith.export.engine_support import engine_without_hidden_states
from draftsmith.export.loading import family_of
from draftsmith.models.model_spec import ModelSpec


class Method(NamedTuple):
    recipe: str  # a built-in one
    reason: str


def choose_method(target: ModelSpec, engine: ExportFormat, draft: str | None) -> Method:
    """Starting from trained weights beats any budget's worth of training from scratch."""
    engine_name = ENGINE_NAMES[engine]
    if draft:
        family = family_of(draft)
        return Method(family.family if family.needs_hidden_states else "distillspec", f"it goes on from {draft}")
    if _can_tune_own_head(target, engine):
        return Method(MTP.family, "the target ships with an MTP head, which tuning starts from")
    if engine not in ("draftsmith", *converter_for(Eagle3).formats):
        return Method("dflash", f"{engine_name} does not run EAGLE-3")
    if engine_without_hidden_states(target, engine, converter_for(Eagle3).sglang_algorithm):
        return Method("distillspec", f"{engine_name} gives a drafter none of this target's hidden states")
    return Method(Eagle3.family, f"it learns the most from scratch, of the drafters that {engine_name} runs")


def _can_tune_own_head(target: ModelSpec, engine: ExportFormat) -> bool:
    if engine != "draftsmith" and (engine not in converter_for(MTP).formats or target.base != target.name):
        return False
    try:
        MTP.check_shipped(checkpoint_of(target), target.config)
    except DraftsmithError:
        return False
    return True
