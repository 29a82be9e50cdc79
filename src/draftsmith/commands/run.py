"""The commands run, train, corpus and download all start a run. They differ in where it stops."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from draftsmith.config.loader import AUTO, LoadedRecipe, load_recipe_with_origin, with_keys
from draftsmith.config.options import CorpusOptions, Goal, RunOptions
from draftsmith.errors import DraftsmithError
from draftsmith.pipeline.recipe_file import RECIPE_FILE
from draftsmith.pipeline.run_record import RUN_FILE, ResolvedRun, default_out, flatten, resolve_run
from draftsmith.utils import launcher
from draftsmith.utils.signals import exit_on_signal

if TYPE_CHECKING:
    from draftsmith.pipeline.extension import Extension
    from draftsmith.pipeline.run import Run

logger = logging.getLogger(__name__)


def start_run(options: RunOptions, goal: Goal) -> Path:
    """Return the run's folder. A mistake in the recipe is reported before torch is imported."""
    started = time.monotonic()
    options, loaded, out = _completed(options)
    if isinstance(options, CorpusOptions) and options.part:
        launcher.require_single_process("--part")
        if loaded.recipe.is_online:  # It has no corpus, but the jobs that wait for this one must go on.
            return out
    with _opened(options, loaded, out, goal, started) as run:
        run.execute(options.dry_run)
    return out


def plan_run(options: RunOptions) -> dict[str, Any]:
    with _opened(*_completed(options), "report", time.monotonic()) as run:
        run.execute(dry_run=True)
        return run.plan()


def _completed(options: RunOptions) -> tuple[RunOptions, LoadedRecipe, Path]:
    """Return the options, their recipe and the run's folder. An extension inherits what that run was given."""
    loaded = load_recipe_with_origin(options.recipe, options.recipe_overrides)
    out = options.out or default_out(loaded.recipe)
    if not options.extend:
        return options, loaded, out
    if not (out / RECIPE_FILE).exists():
        raise DraftsmithError(
            f"--extend goes on from a finished run, and {out} holds none. Name its folder with --out."
        )
    from draftsmith.pipeline.extension import inheritance

    built_in, earlier = inheritance(out)
    if not built_in and options.recipe == AUTO and (out / RUN_FILE).exists():
        raise DraftsmithError(f"The run in {out} has a recipe file that extends no built-in one. Pass it as --recipe.")
    if options.draft and options.draft != earlier.get("draft"):
        raise DraftsmithError("--extend starts from the run's own drafter. Leave out --draft, or --extend.")
    stated = {key for key, _ in flatten(loaded.user_keys)}
    inherited = {key: value for key, value in earlier.items() if key not in stated}
    recipe = built_in if built_in and options.recipe == AUTO else options.recipe
    options = options.model_copy(update={"recipe": recipe, "overrides": inherited | options.recipe_overrides})
    return options, load_recipe_with_origin(options.recipe, options.recipe_overrides), out


def _resolve(options: RunOptions, loaded: LoadedRecipe, out: Path, extension: "Extension | None") -> ResolvedRun:
    overrides = options.recipe_overrides
    start = {"draft": str(extension.folder / "drafter")} if extension else {}
    method = variant = None
    if loaded.built_in == AUTO:
        from draftsmith.pipeline.recipe_variant import method_for

        method, reason = method_for(with_keys(loaded.recipe, start))
        if launcher.rank() == 0:
            logger.info("The method is %s, because %s.", method, reason)
        overrides = {"target": loaded.recipe.target} | overrides  # Each method has a default target of its own.
        loaded = load_recipe_with_origin(options.recipe, overrides, method=method)
    if loaded.variants:
        from draftsmith.pipeline.recipe_variant import choose_variant

        variant = choose_variant(loaded, overrides, out)
    # The earlier drafter comes last, so that the recipe's variant stays the one that made it.
    recipe, _, record = resolve_run(options.recipe, overrides, out, variant, method)
    if record:
        record.recipe |= start
    return ResolvedRun(with_keys(recipe, start), out, record)


@contextmanager
def _opened(options: RunOptions, loaded: LoadedRecipe, out: Path, goal: Goal, started: float) -> Iterator["Run"]:
    with exit_on_signal():
        from draftsmith.distributed.process_group import ProcessGroup, launched_process_group
        from draftsmith.models.hardware import uses_gpus
        from draftsmith.pipeline.extended_run import open_extended
        from draftsmith.pipeline.extension import Extension
        from draftsmith.pipeline.run import Run
        from draftsmith.sizing.devices import named_devices

        devices = None if options.hardware is None else named_devices(options.hardware)
        part = None
        if isinstance(options, CorpusOptions) and options.part:
            index, count = map(int, options.part.split("/"))
            part = ProcessGroup(index, count)
        with launched_process_group(not devices and uses_gpus(loaded.recipe.runtime)) as group:

            def open_run(folder: Path, extension: Extension | None) -> Run:
                recipe, _, record = _resolve(options, loaded, folder, extension)
                return Run(recipe, folder, goal, options.corpus, group, part, record, devices, started, extension)

            if options.extend:
                yield open_extended(options, loaded, out, open_run, group)
            else:
                yield open_run(out, Extension.of(out))
