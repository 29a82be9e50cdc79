"""A run writes its resolved recipe into its folder, but never over a recipe that the user wrote or edited."""

import logging
from pathlib import Path

from draftsmith.config.recipe import Recipe
from draftsmith.config.yaml_file import read_recipe_file, recipe_text
from draftsmith.errors import DraftsmithError
from draftsmith.utils.files import is_unedited, set_aside, stamped, write_text

logger = logging.getLogger(__name__)

RECIPE_FILE = "recipe.yaml"
_SECOND_FILE = "recipe-resolved.yaml"
_COMMENT = "# {}"


def resolved_recipe_path(out: Path) -> Path:
    path = out / RECIPE_FILE
    return path if is_unedited(path, _COMMENT) or _is_of_older_release(path) else out / _SECOND_FILE


def write_resolved_recipe(out: Path, recipe: Recipe) -> None:
    path = resolved_recipe_path(out)
    if path.name == _SECOND_FILE:
        logger.info("%s is yours, so the recipe with every key filled in goes to %s.", out / RECIPE_FILE, path)
        if not is_unedited(path, _COMMENT):
            logger.info("Your edited %s is now in %s.", _SECOND_FILE, set_aside(out, [_SECOND_FILE]))
    write_text(path, resolved_text(recipe))


def resolved_text(recipe: Recipe) -> str:
    return stamped(recipe_text(recipe.recorded_values()), _COMMENT)


def is_resolved_recipe(path: Path, out: Path) -> bool:
    """Return whether a run wrote this file into its folder. The user may have edited it since."""
    return path.resolve() in ((out / name).resolve() for name in (RECIPE_FILE, _SECOND_FILE)) and _has_every_section(
        path
    )


def _has_every_section(path: Path) -> bool:
    try:
        return read_recipe_file(path).keys() >= {
            "name",
            "target",
            "seed",
            "runtime",
            "corpus",
            "train",
            "stages",
            "eval",
        }
    except DraftsmithError:
        return False


def _is_of_older_release(path: Path) -> bool:
    """Those added no checksum. But no user writes out every section, and then not one comment."""
    return _has_every_section(path) and b"# " not in path.read_bytes()
