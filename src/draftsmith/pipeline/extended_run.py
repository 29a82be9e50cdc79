"""Opens a run with --extend. The earlier run moves aside only once the new inputs have been checked."""

from collections.abc import Callable, Sequence
from pathlib import Path

from draftsmith.config.loader import LoadedRecipe
from draftsmith.config.options import RunOptions
from draftsmith.config.recipe import Recipe
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.errors import DraftsmithError, StaleWorkError
from draftsmith.pipeline.extension import TRIAL_FOLDER, Extension
from draftsmith.pipeline.run import Run
from draftsmith.pipeline.run_record import flatten
from draftsmith.prompts.files import STDIN
from draftsmith.utils.terminal import without_messages


def open_extended(
    options: RunOptions,
    loaded: LoadedRecipe,
    out: Path,
    open_run: Callable[[Path, Extension | None], Run],
    group: ProcessGroup,
) -> Run:
    """Only a changed input begins an extension, so that the same command also resumes one."""
    _check_can_extend(loaded.recipe, options.corpus, out)
    try:
        with without_messages():
            return open_run(out, Extension.of(out))
    except StaleWorkError as error:
        if not (out / "drafter").exists():
            raise DraftsmithError(f"{error} --extend needs a finished run, and this one has no drafter yet.") from error
    extension = Extension.planned(out, dict(flatten(loaded.user_keys)) | options.recipe_overrides)
    if options.dry_run:
        return open_run(out / TRIAL_FOLDER, extension)
    with without_messages():
        open_run(out / TRIAL_FOLDER, extension).execute(dry_run=True)
    return open_run(out, group.run_on_main(extension.begin))


def _check_can_extend(recipe: Recipe, corpora: Sequence[Path], out: Path) -> None:
    for source in [*recipe.corpus.prompts, *recipe.eval.prompts]:
        if source.path == STDIN or Path(source.path).is_fifo():
            raise DraftsmithError(f"--extend reads {source.path} more than once, so save those prompts to a file.")
    for corpus in corpora:
        if corpus.resolve() in (out.resolve(), (out / "corpus").resolve()):
            raise DraftsmithError(f"--extend keeps the run's own corpus anyway. Leave out --corpus {corpus}.")
