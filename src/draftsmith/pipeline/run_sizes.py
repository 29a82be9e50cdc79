"""Sizes a run that has a budget, and projects what any run will take."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pydantic_core import to_jsonable_python

from draftsmith.config.budget import budget_seconds
from draftsmith.config.loader import with_keys
from draftsmith.config.recipe import BY_BUDGET, Recipe
from draftsmith.corpus.reader import Corpus
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.trainable import DrafterInfo
from draftsmith.models.model_spec import ModelSpec
from draftsmith.pipeline.drafter_init import DrafterInit
from draftsmith.pipeline.run_prompts import RunPrompts
from draftsmith.pipeline.run_record import RunRecord
from draftsmith.sizing.devices import Devices, present_devices
from draftsmith.sizing.estimate import Estimate, estimate
from draftsmith.sizing.projection import Projection, TargetCosts
from draftsmith.sizing.sizes import Sizer
from draftsmith.sizing.traffic import Traffic
from draftsmith.utils.files import free_disk


class RunSizes:
    """It measures and reads nothing until it is asked. `planned_for` is hardware that is not this machine's."""

    def __init__(
        self,
        spec: ModelSpec,
        prompts: RunPrompts,
        given_corpus: Path | None,
        world_size: int,
        planned_for: Devices | None,
    ) -> None:
        self.planned_for = planned_for
        self._spec = spec
        self._prompts = prompts
        self._corpus = Corpus(given_corpus) if given_corpus else None
        self._given_prompts = len(self._corpus) if self._corpus else None
        self._world_size = world_size

    def sized(self, recipe: Recipe, record: RunRecord, out: Path) -> Recipe:
        start = self._drafter_init(recipe)
        return Sizer(
            recipe=recipe,
            method=start.family.family,
            stated=record.stated_keys,
            target=self._costs,
            traffic=self._traffic(),
            describe_drafter=lambda sized: self._drafter_init(sized).info,
            is_new=start.name == "untrained" and start.family.needs_hidden_states,
            free_disk=free_disk(out),
            given_prompts=self._given_prompts,
        ).sized()

    def projection(self, recipe: Recipe, drafter: DrafterInfo | None = None) -> Projection:
        return Projection(recipe, drafter or self._drafter_init(recipe).info, self._costs, self._traffic())

    def estimate(self, recipe: Recipe, drafter: DrafterInfo) -> Estimate:
        seconds = budget_seconds(recipe.budget, self._costs.devices.is_gpu) if recipe.budget else None
        return estimate(self.projection(recipe, drafter), seconds, self._given_prompts)

    def plan(self, recipe: Recipe, drafter_init: DrafterInit) -> dict[str, Any]:
        """Return the estimate, and the recipe with projected numbers where a budget leaves them to timing."""
        info = drafter_init.info
        found = self.estimate(recipe, info)
        keys: dict[str, Any] = {}
        if recipe.corpus.minutes == BY_BUDGET:
            keys = {"corpus.rows": found.work.prompts, "corpus.minutes": None}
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

    def _traffic(self) -> Traffic:
        return Traffic.of_corpus(self._corpus) if self._corpus else self._prompts.traffic()

    def _drafter_init(self, recipe: Recipe) -> DrafterInit:
        with _without_messages():  # The run makes its own, which says whatever there is to say.
            return DrafterInit(recipe, self._spec, lambda: torch.zeros(self._spec.config.vocab_size))


@contextmanager
def _without_messages() -> Iterator[None]:
    logger = logging.getLogger("draftsmith")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
