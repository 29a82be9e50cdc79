"""Finds a recipe, applies the user's overrides, and explains what the schema refuses."""

import difflib
import itertools
import logging
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from draftsmith.config.recipe import Recipe
from draftsmith.config.yaml_file import read_recipe_file
from draftsmith.errors import DraftsmithError

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=BaseModel)

# The `drafter` keys that built-in recipes stated otherwise in earlier releases. Runs trained with them keep them.
_EARLIER_SIZES = {name: {"vocab_size": None} for name in ("large/medusa", "large/hydra++")}


def built_in_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # The wheel holds the checkout's `recipes/` inside the package.
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parents[1] / "recipes"
    paths = [*sorted(folder.glob("*.yaml")), *sorted(folder.glob("large/*.yaml"))]
    return {path.relative_to(folder).as_posix().removesuffix(".yaml"): path for path in paths}


def load_recipe(name: str | Path, overrides: Mapping[str, Any], earlier_sizes: bool = False) -> Recipe:
    """`name` is a built-in recipe or a file. `overrides` maps dotted keys to values."""
    content = _read(str(name), Path(), "--recipe", (), earlier_sizes)
    for key, value in overrides.items():
        *sections, last = key.split(".")
        place = content
        for section in sections:
            # A copy, because YAML aliases share one mapping between sections.
            place[section] = dict(place[section]) if isinstance(place.get(section), dict) else {}
            place = place[section]
        place[last] = value
    return validated(Recipe, content, f"Recipe {name}: ")


def load_recipe_for_run(name: str | Path, overrides: Mapping[str, Any], out: str | Path | None) -> tuple[Recipe, Path]:
    """Returns the run's folder too. A run that has trained a drafter of a recipe's earlier sizes keeps them."""
    recipe = load_recipe(name, overrides)
    folder = Path(out or Path("runs") / recipe.name)
    has_trained = (folder / "drafter").exists() or any(folder.glob("stages/*/checkpoint-*"))
    if not has_trained:
        return recipe, folder
    earlier = load_recipe(name, overrides, earlier_sizes=True)
    if earlier != recipe and load_recipe(folder / "recipe.yaml", {}).drafter == earlier.drafter:
        logger.info("%s was trained when the recipe %s had other drafter sizes, and keeps them.", folder, name)
        return earlier, folder
    return recipe, folder


def _read(name: str, beside: Path, key: str, extending: tuple[Path, ...], earlier_sizes: bool) -> dict[str, Any]:
    """A file's keys, on top of those of the recipe that it `extends`."""
    known = built_in_recipes()
    if not (path := known.get(name, beside / name)).is_file():
        raise DraftsmithError(
            f"{key} {name}: no such file or built-in recipe.{_nearest(name, list(known))} "
            f"The built-in ones are {', '.join(known)}."
        )
    if path.resolve() in extending:
        raise DraftsmithError(f"{key} {name}: the recipes extend each other in a circle. Remove that key.")
    content = {"name": path.stem} | read_recipe_file(path)
    if earlier_sizes and name in _EARLIER_SIZES:
        content = _merged(content, {"drafter": _EARLIER_SIZES[name]})
    if (base := content.pop("extends", None)) is None:
        return content
    extended = _read(str(base), path.parent, f"{path}: extends", (*extending, path.resolve()), earlier_sizes)
    return _merged(extended, content)


def _merged(base: Any, changes: Any, key: str = "") -> Any:
    """Mappings merge key by key, but for a blend of objectives, which is one value."""
    if not (isinstance(base, dict) and isinstance(changes, dict)) or key == "objective":
        return changes
    return base | {key: _merged(base.get(key), value, key) for key, value in changes.items()}


def validated(schema: type[Model], content: Mapping[str, Any], prefix: str = "") -> Model:
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        problems = error.errors()
    # A misspelt key also leaves the right one missing, and the misspelling is the cause.
    problem = min(problems, key=lambda found: found["type"] != "extra_forbidden")
    # Under a key that takes several types, pydantic adds the name of each that it tried.
    key = ".".join(itertools.takewhile(lambda part: "[" not in part, map(str, problem["loc"])))
    if problem["type"] == "extra_forbidden":
        *section, last = key.split(".")
        siblings = [".".join([*section, name]) for name in _section_at(schema, section).model_fields]
        elsewhere = [known for known in _keys(schema) if known.rpartition(".")[2] == last]
        hint = _nearest(key, siblings, len(key) - len(last)) or _nearest(
            key, elsewhere or list(_keys(schema)), cutoff=0
        )
        raise DraftsmithError(f"{prefix}unknown key {key}.{hint}")
    if problem["type"] == "missing":
        raise DraftsmithError(f"{prefix}{key} is missing. Add it.")
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    raise DraftsmithError(f"{prefix}{key} is {problem['input']!r}, but {message}." if key else f"{prefix}{message}.")


def _nearest(word: str, choices: list[str], shared: int = 0, cutoff: float = 0.6) -> str:
    """Compares what follows the first `shared` characters, which would make everything look close."""
    close = difflib.get_close_matches(word[shared:], [choice[shared:] for choice in choices], 1, cutoff)
    return f" Did you mean {word[:shared]}{close[0]}?" if close else ""


def _section_of(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_of, typing.get_args(annotation))), None)


def _section_at(schema: type[BaseModel], path: list[str]) -> type[BaseModel]:
    for part in path:  # a stage's name or a list's index is no field, and changes nothing
        if field := schema.model_fields.get(part):
            schema = _section_of(field.annotation) or schema
    return schema


def _keys(schema: type[BaseModel]) -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield name
        if typing.get_origin(field.annotation) not in (list, dict) and (section := _section_of(field.annotation)):
            yield from (f"{name}.{key}" for key in _keys(section))
