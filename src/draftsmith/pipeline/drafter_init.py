"""What a run's drafter starts from: nothing, a small model, or a trained drafter. Checked before the target loads."""

import logging
from collections.abc import Callable

from torch import Tensor

from draftsmith.config.recipe import Recipe
from draftsmith.drafters.base import DrafterInitArgs, TrainableDrafter
from draftsmith.drafters.families import FAMILIES
from draftsmith.drafters.weights import DrafterWeights
from draftsmith.engine.speculative_config import PolicySpec, speculative_config
from draftsmith.errors import DraftsmithError
from draftsmith.export.converters.base import CONFIG
from draftsmith.export.converters.tensors import without_copies
from draftsmith.export.engines import EngineSupport
from draftsmith.export.loading import (
    RECORD,
    attach_head_and_policy,
    check_drafter,
    family_of,
    read_record,
    read_stored,
    required_file,
)
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec, revision_of

logger = logging.getLogger(__name__)


class DrafterInit:
    def __init__(self, recipe: Recipe, target: ModelSpec, token_counts: Callable[[], Tensor]) -> None:
        self.recipe, self.draft = recipe, recipe.draft
        self.record = read_record(self.draft) if self.draft else None
        self.family = self._choose_family()
        self._drop_head_that_would_go_stale()
        self.revision = self._check_draft(self.draft, target) if self.draft else None
        self._check_options()
        self._check_stages()
        self._check_policies()
        self._origin = DrafterInitArgs(recipe.drafter, target, self.draft, token_counts, self._read_stored(target))
        self.outline = self.family.outline(self._origin)
        self._check_engine(target)

    @property
    def name(self) -> str:
        """In a report, beside the trained drafter."""
        return "frozen" if self.record or self._origin.stored else "undistilled" if self.draft else "untrained"

    def create(self, target: LanguageModel) -> TrainableDrafter:
        drafter = self.family.create(target, self._origin)
        if self.draft and self.record:
            attach_head_and_policy(drafter, self.draft, self.record, target)
        return drafter

    def _choose_family(self) -> type[TrainableDrafter]:
        stated = self.recipe.drafter.family
        if stated and stated not in FAMILIES:
            raise DraftsmithError(f"drafter.family is {stated!r}. Use one of: {', '.join(FAMILIES)}.")
        given = family_of(self.draft) if self.draft else FAMILIES["standalone"]
        family = FAMILIES[stated] if stated else given
        if self.draft and family is not given and (family.reads_target or given.reads_target):
            raise DraftsmithError(
                f"--draft {self.draft} is a {given.family} drafter, and this recipe trains a {family.family} one. "
                f"Leave out --draft, or give a trained {family.family} drafter to go on from."
            )
        return family

    def _drop_head_that_would_go_stale(self) -> None:
        record, parts = self.record, {self.recipe.stage(name).part for name in self.recipe.stages}
        if record and record.has_acceptance_head and not self.family.forecasts and parts != {"acceptance_head"}:
            logger.warning(
                "Training changes the states that the acceptance head of %s judges, so it is left out.", self.draft
            )
            record.drop_acceptance_head()

    def _check_draft(self, draft: str, target: ModelSpec) -> str:
        """Returns its revision."""
        if self.record and self.record.target_change is not None:
            raise DraftsmithError(f"--draft {draft} comes with an adapter for its target, so no run can start from it.")
        if self.record and self.record.format == "gguf":
            raise DraftsmithError(f"--draft {draft} is a GGUF file. Export it with --format draftsmith, and give that.")
        if not self.record and not self.family.reads_target:
            small = ModelSpec(draft, target.hardware)
            if not target.shares_tokenizer(small):
                raise DraftsmithError(
                    f"The draft {draft} and the target {target.name} have different tokenizers. "
                    "Pass --draft with a small model of the target's own family."
                )
            return small.revision
        check_drafter(draft, target)
        return revision_of(required_file(draft, RECORD if self.record else CONFIG).parent)

    def _read_stored(self, target: ModelSpec) -> DrafterWeights | None:
        if not (self.draft and self.family.reads_target):
            return None
        stored = read_stored(self.draft, target.config, self.recipe.runtime.allow_pickle)
        is_ours = self.record and self.record.format == "draftsmith"
        return stored if is_ours else without_copies(stored, target.load_ends())

    def _check_engine(self, target: ModelSpec) -> None:
        engine, parts = self.recipe.engine, {self.recipe.stage(name).part for name in self.recipe.stages}
        servable = EngineSupport(self.family, self.outline.sizes, target, "drafter_and_target" in parts)
        servable.check(engine)
        if engine != "draftsmith" and "acceptance_head" in parts:
            raise DraftsmithError(
                f"engine is {engine}, and only the format draftsmith holds an acceptance head. Remove its stage."
            )
        if engine != "gguf" and (caveat := servable.caveat(engine)):
            logger.warning("%s", caveat)

    def _check_options(self) -> None:
        stated = set(self.recipe.drafter.model_dump(exclude={"family"}, exclude_none=True))
        if any(self.recipe.stage(name).part == "drafter_and_target" for name in self.recipe.stages):
            stated -= {"lora"}
        if foreign := stated - self.family.options:
            raise DraftsmithError(
                f"drafter.{min(foreign)} does not apply to a {self.family.family} drafter, which takes "
                f"{', '.join(sorted(self.family.options))}. Remove it."
            )
        if self.draft and stated - {"lora"}:
            logger.info("The drafter keeps the sizes of %s, so the recipe's are not used.", self.draft)

    def _check_stages(self) -> None:
        family = self.family
        for name in self.recipe.stages:
            stage = self.recipe.stage(name)
            refusals = {
                "on_policy": stage.on_policy and family.reads_target and "cannot write without its target",
                "text": stage.text and family.reads_target and "cannot read without its target",
                "part": (
                    stage.part == "drafter_and_target" and not family.reads_target and "gains nothing by the target"
                )
                or (stage.part == "acceptance_head" and not family.reads_drafts and "has no state for each draft"),
            }
            if stage.part == "drafter_and_target" and self.recipe.runtime.device == "spread":
                raise DraftsmithError(
                    "A stage that tunes the target needs it on one device. Leave out --device spread."
                )
            for key, reason in refusals.items():
                if reason:
                    raise DraftsmithError(f"train.{key}: a {family.family} drafter {reason}. Remove that key.")

    def _check_policies(self) -> None:
        settings, stages = self.recipe.eval, map(self.recipe.stage, self.recipe.stages)
        will_forecast = (
            self.family.forecasts
            or (self.record and self.record.has_acceptance_head)
            or any(stage.part == "acceptance_head" for stage in stages)
        )
        for policy in [*settings.policies, *(policy for group in settings.rivals.values() for policy in group)]:
            spec = PolicySpec.parse(policy)
            speculative_config(spec.without("risk") if will_forecast else spec, self.family, settings)
