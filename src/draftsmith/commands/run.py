"""The commands run, train, corpus and download all start a run. They differ in where it stops."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from draftsmith.config.loader import AUTO, load_recipe_with_origin
from draftsmith.config.options import CorpusOptions, Goal, RunOptions
from draftsmith.pipeline.run_record import ResolvedRun, default_out, resolve_run
from draftsmith.utils import launcher
from draftsmith.utils.signals import exit_on_signal

if TYPE_CHECKING:
    from draftsmith.pipeline.run import Run

logger = logging.getLogger(__name__)


def start_run(options: RunOptions, goal: Goal) -> Path:
    """Return the run's folder. A mistake in the recipe is reported before torch is imported."""
    started = time.monotonic()
    resolved = _resolve(options)
    if isinstance(options, CorpusOptions) and options.part:
        launcher.require_single_process("--part")
        # The one has no corpus, and the other's is sized by its training job. The jobs that wait for this one go on.
        if resolved.recipe.is_online or resolved.recipe.budget:
            return resolved.out
    with _opened(options, resolved, goal, started) as run:
        run.execute(options.dry_run)
    return resolved.out


def plan_run(options: RunOptions) -> dict[str, Any]:
    with _opened(options, _resolve(options), "report", time.monotonic()) as run:
        run.execute(dry_run=True)
        return run.plan()


def _resolve(options: RunOptions) -> ResolvedRun:
    overrides = options.recipe_overrides
    loaded = load_recipe_with_origin(options.recipe, overrides)
    method = variant = None
    if loaded.built_in == AUTO:
        from draftsmith.pipeline.recipe_variant import method_for

        method, reason = method_for(loaded.recipe)
        if launcher.rank() == 0:
            logger.info("The method is %s, because %s.", method, reason)
        overrides = {"target": loaded.recipe.target} | overrides  # Each method has a default target of its own.
        loaded = load_recipe_with_origin(options.recipe, overrides, method=method)
    if loaded.variants:
        from draftsmith.pipeline.recipe_variant import choose_variant

        variant = choose_variant(loaded, overrides, options.out or default_out(loaded.recipe))
    return resolve_run(options.recipe, overrides, options.out, variant, method)


@contextmanager
def _opened(options: RunOptions, resolved: ResolvedRun, goal: Goal, started: float) -> Iterator["Run"]:
    with exit_on_signal():
        from draftsmith.distributed.process_group import ProcessGroup, launched_process_group
        from draftsmith.models.hardware import uses_gpus
        from draftsmith.pipeline.run import Run
        from draftsmith.sizing.devices import named_devices

        recipe, out, record = resolved
        devices = None if options.hardware is None else named_devices(options.hardware)
        part = None
        if isinstance(options, CorpusOptions) and options.part:
            index, count = map(int, options.part.split("/"))
            part = ProcessGroup(index, count)
        with launched_process_group(not devices and uses_gpus(recipe.runtime)) as group:
            yield Run(recipe, out, goal, options.corpus, group, part, record, devices, started)
