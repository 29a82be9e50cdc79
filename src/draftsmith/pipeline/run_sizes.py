"""Sizes a run that has a budget, and projects what any run will take."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pydantic_core import to_jsonable_python

from draftsmith.config.budget import budget_seconds
from draftsmith.config.loader import AUTO, with_keys
from draftsmith.config.recipe import BY_BUDGET, Recipe
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import MANIFEST, Manifest
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.trainable import DrafterInfo
from draftsmith.models.model_spec import ModelSpec
from draftsmith.pipeline.drafter_init import DrafterInit
from draftsmith.pipeline.extension import Extension
from draftsmith.pipeline.run_prompts import RunPrompts
from draftsmith.pipeline.run_record import RunRecord
from draftsmith.sizing.devices import Devices, present_devices
from draftsmith.sizing.estimate import Estimate, estimate
from draftsmith.sizing.projection import Projection, TargetCosts
from draftsmith.sizing.sizes import Sizer, has_fixed_corpus, is_small_job, is_small_target
from draftsmith.sizing.traffic import Traffic
from draftsmith.utils.files import free_disk
from draftsmith.utils.terminal import without_messages

logger = logging.getLogger(__name__)

_SIZED_CORPUS_KEYS = (
    "corpus.rows",
    "corpus.minutes",
    "corpus.more_prompts",
    "corpus.varied_prompts",
    "corpus.max_new_tokens",
    "corpus.shard_rows",
    "corpus.temperature",
    "corpus.top_p",
)


class RunSizes:
    """It measures and reads nothing until it is asked. `planned_for` is hardware that is not this machine's."""

    def __init__(
        self,
        spec: ModelSpec,
        prompts: RunPrompts,
        given: Sequence[Corpus],
        world_size: int,
        planned_for: Devices | None,
        extension: Extension | None,
    ) -> None:
        """`extension` is given only if its corpus is kept."""
        self._extension = extension
        self.planned_for = planned_for
        self._spec = spec
        self._prompts = prompts
        self._given = given
        self._given_prompts = sum(map(len, given)) or None
        self._world_size = world_size

    def sized(self, recipe: Recipe, stated: Sequence[str], out: Path) -> tuple[Recipe, bool]:
        """Return the recipe, and whether it was sized. A default budget leaves a small job as its recipe states it."""
        assert recipe.budget
        spent_seconds = self._spent_seconds(recipe.budget)
        if not self._given and any(out.glob("corpus/shard-*")):  # Another recipe, or a job array, has sized the corpus.
            inputs = Manifest.read(out / "corpus" / MANIFEST).inputs
            written = {key: inputs[key] for key in _SIZED_CORPUS_KEYS if key in inputs}
            recipe = with_keys(recipe, {key: value for key, value in written.items() if key not in stated})
            stated = [*stated, *_SIZED_CORPUS_KEYS]  # An older corpus lacks the newer keys, which stay unset.
        if "budget" not in stated and is_small_job(recipe, stated, self._spec.config.hidden_size, self._given_prompts):
            return with_keys(recipe, {"budget": None}), False
        start = self._drafter_init(recipe)
        sizer = Sizer(
            recipe=recipe,
            method="hydra++" if recipe.drafter.prefix_attention else start.family.family,
            stated=stated,
            target=self._costs,
            traffic=self._traffic,
            describe_drafter=lambda sized: self._drafter_init(sized).info,
            reads_hidden_states=start.family.needs_hidden_states and recipe.trained_parts != {"acceptance_head"},
            is_new=start.name == "untrained",
            free_disk=free_disk(out),
            given_prompts=self._given_prompts,
            spent_seconds=spent_seconds,
        )
        return sizer.sized(), True

    def leaves_corpus_to_training(self, recipe: Recipe, record: RunRecord) -> bool:
        """Return whether a job array must not write the corpus. It cannot time one, so it writes what is stated."""
        if not recipe.budget:
            return False
        stated = record.stated_keys
        is_too_small = not (has_fixed_corpus(recipe, stated) or is_small_target(self._spec.config.hidden_size))
        if "budget" in stated or recipe.corpus.minutes == BY_BUDGET or (is_too_small and record.built_in == AUTO):
            logger.info("A budget sizes this corpus by timing, so the job that trains will write it.")
            return True
        if is_too_small:
            logger.warning("%d prompts are few for this target. Pass --budget, or set corpus.rows.", recipe.corpus.rows)
        return False

    def seconds(self, budget: str) -> float:
        """Return what this run has of the budget."""
        return budget_seconds(budget, self._costs.devices.is_gpu) - self._spent_seconds(budget)

    def projection(self, recipe: Recipe, drafter: DrafterInfo | None = None) -> Projection:
        return Projection(recipe, drafter or self._drafter_init(recipe).info, self._costs, self._traffic)

    def estimate(self, recipe: Recipe, drafter: DrafterInfo) -> Estimate:
        seconds = self.seconds(recipe.budget) if recipe.budget else None
        return estimate(self.projection(recipe, drafter), seconds, self._given_prompts)

    def plan(self, recipe: Recipe, drafter_init: DrafterInit) -> dict[str, Any]:
        """Return the estimate, and the recipe with projected numbers where a budget leaves them to timing."""
        info = drafter_init.info
        found = self.estimate(recipe, info)
        keys: dict[str, Any] = {}
        if recipe.corpus.minutes == BY_BUDGET:
            keys = {"corpus.rows": found.work.all_prompts, "corpus.minutes": None}
        open_stages = [name for name, stage in recipe.stage_settings.items() if stage.minutes == BY_BUDGET]
        for name in open_stages:
            keys[f"stages.{name}.max_steps"] = math.ceil(found.steps / len(open_stages))
            keys[f"stages.{name}.minutes"] = None
        values = with_keys(recipe, keys).recorded_values()
        if isinstance(info.config, DrafterConfig):
            resolved = info.config.model_dump(by_alias=True)
            values["drafter"] |= {key: resolved[key] for key in drafter_init.family.options & resolved.keys()}
        figures = found.to_dict() | {"drafter_parameters": info.num_parameters}
        return to_jsonable_python({"recipe": values, "estimate": figures}, fallback=str)

    @cached_property
    def _costs(self) -> TargetCosts:
        return TargetCosts(self._spec, self.planned_for or present_devices(self._spec.hardware, self._world_size))

    @cached_property
    def _traffic(self) -> Traffic:
        if self._given:
            return Traffic.of_corpora(self._given)
        if not self._extension:
            return self._prompts.traffic(None)
        return replace(self._prompts.traffic(self._extension.corpus), spent_rows=self._extension.spent_rows)

    def _spent_seconds(self, budget: str) -> float:
        return self._extension.spent_seconds(budget, self._costs.devices.is_gpu) if self._extension else 0

    def _drafter_init(self, recipe: Recipe) -> DrafterInit:
        with without_messages():  # The run makes its own, which says whatever there is to say.
            return DrafterInit(recipe, self._spec, lambda: torch.zeros(self._spec.config.vocab_size))
