"""Finds a recipe, applies the user's overrides, and explains what the schema refuses."""

import difflib
import itertools
import re
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from draftsmith.config.recipe import Recipe
from draftsmith.config.yaml_file import read_recipe_file
from draftsmith.errors import DraftsmithError

Model = TypeVar("Model", bound=BaseModel)

AUTO = "auto"
VARIANTS = ("default_pair", "swapped_draft", "pruned_draft", "new_head")


class LoadedRecipe(NamedTuple):
    recipe: Recipe
    built_in: str | None  # the built-in recipe that it is, or extends
    user_keys: dict[str, Any]  # what the user's own files say, on top of that
    variants: dict[str, Any]  # sets of keys, of which `pipeline.recipe_variant` may choose one


def built_in_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # The wheel holds the checkout's `recipes/` inside the package.
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parents[1] / "recipes"
    paths = [*sorted(folder.glob("*.yaml")), *sorted(folder.glob("large/*.yaml"))]
    return {path.relative_to(folder).as_posix().removesuffix(".yaml"): path for path in paths}


def load_recipe(name: str | Path, overrides: Mapping[str, Any], variant: str | None = None) -> Recipe:
    """`name` is a built-in recipe or a file. `overrides` maps dotted keys to values."""
    return load_recipe_with_origin(name, overrides, variant).recipe


def load_recipe_with_origin(
    name: str | Path, overrides: Mapping[str, Any], variant: str | None = None, method: str | None = None
) -> LoadedRecipe:
    """`method` is the built-in recipe that `auto` extends."""
    content, built_in, user_keys = _read(str(name), Path(), "--recipe", (), variant, method)
    variants = content.pop("variants", None) or {}
    recipe = validated(Recipe, _overridden(content, overrides), f"Recipe {name}: ")
    # Every key is set, so that a run records defaults too. A stage keeps only the keys that it overrides.
    stages = {name: stage.recorded_values() for name, stage in recipe.stages.items()}
    return LoadedRecipe(Recipe.model_validate(recipe.model_dump() | {"stages": stages}), built_in, user_keys, variants)


def with_keys(recipe: Recipe, keys: Mapping[str, Any]) -> Recipe:
    """`keys` maps dotted keys to values."""
    return validated(Recipe, _overridden(recipe.recorded_values(), keys), f"Recipe {recipe.name}: ")


def _overridden(content: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in overrides.items():
        *sections, last = key.split(".")
        place = content
        for section in sections:
            # This is a copy, because YAML aliases share one mapping between sections.
            place[section] = dict(place[section]) if isinstance(place.get(section), dict) else {}
            place = place[section]
        place[last] = value
    return content


def _read(
    name: str, folder: Path, named_by: str, extending: tuple[Path, ...], variant: str | None, method: str | None
) -> tuple[dict[str, Any], str | None, dict[str, Any]]:
    """Return a file's keys on top of those of the recipe that it `extends`, then `built_in` and `user_keys`."""
    built_in_paths = built_in_recipes()
    path = built_in_paths.get(name, folder / name)
    if not path.is_file():
        raise DraftsmithError(
            f"{named_by} {name}: no such file or built-in recipe.{_suggestion(name, list(built_in_paths))} "
            f"The built-in ones are {', '.join(built_in_paths)}."
        )
    if path.resolve() in extending:
        raise DraftsmithError(f"{named_by} {name}: the recipes extend each other in a circle. Remove that key.")
    own_keys = {"name": path.stem} | read_recipe_file(path)
    base = own_keys.pop("extends", None)
    if name == AUTO and method:
        base = method
    content: dict[str, Any] = {}
    user_keys: dict[str, Any] = {}
    built_in = None
    if base is not None:
        content, built_in, user_keys = _read(
            str(base), path.parent, f"{path}: extends", (*extending, path.resolve()), variant, method
        )
        if str(base) in built_in_paths and base != AUTO:  # A recipe that extends another keeps the sizes that it gives.
            content.pop("budget", None)
    variants = own_keys.get("variants") or {}
    if not (
        isinstance(variants, dict) and all(key in VARIANTS and isinstance(variants[key], dict) for key in variants)
    ):
        raise DraftsmithError(f"{path}: variants may hold only {', '.join(VARIANTS)}, each with recipe keys.")
    stated = {key: value for key, value in own_keys.items() if key != "variants"}
    own_keys = _merged(own_keys, variants.get(variant, {}))
    if name in built_in_paths:
        return _merged(content, own_keys), name, {}
    return _merged(content, own_keys), built_in, _merged(user_keys, stated)


def _merged(base: Any, changes: Any, key: str = "") -> Any:
    """Merge mappings key by key. A weighted sum of objectives is one value, so it is replaced whole."""
    if not (isinstance(base, dict) and isinstance(changes, dict)) or key == "objective":
        return changes
    return base | {key: _merged(base.get(key), value, key) for key, value in changes.items()}


def validated(schema: type[Model], content: Mapping[str, Any], prefix: str = "") -> Model:
    """Validate the content, and report its first problem in one sentence."""
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        problems = error.errors()
    # A misspelt key also leaves the right one missing, and the misspelling is the cause.
    problem = min(problems, key=lambda found: found["type"] != "extra_forbidden")
    # Under a key that takes several types, pydantic adds the name of each that it tried.
    key = ".".join(itertools.takewhile(lambda part: "[" not in part, map(str, problem["loc"])))
    if problem["type"] == "extra_forbidden":
        raise DraftsmithError(f"{prefix}unknown key {key}.{_suggest_key(schema, key)}")
    if problem["type"] == "missing":
        raise DraftsmithError(f"{prefix}{key} is missing. Add it.")
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    message = message.replace("String should", "it should")
    value = re.sub(r"[^\s/'\"]*:[^\s/'\"]*@", "...@", repr(problem["input"]))  # An address may hold a password.
    raise DraftsmithError(f"{prefix}{key} is {value}, but {message}." if key else f"{prefix}{message}.")


def dotted_keys(schema: type[BaseModel]) -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield name
        section = _section_of(field.annotation)
        if section and typing.get_origin(field.annotation) not in (list, dict):
            yield from (f"{name}.{key}" for key in dotted_keys(section))


def _suggest_key(schema: type[BaseModel], key: str) -> str:
    """Prefer a similar key in the same section, and then the same key in another section."""
    *path, last = key.split(".")
    section = schema
    for part in path:
        if part in section.model_fields:  # A stage's name or a list's index is no field.
            section = _section_of(section.model_fields[part].annotation) or section
    if sibling := _suggestion(last, list(section.model_fields), prefix=key.removesuffix(last)):
        return sibling
    elsewhere = [known for known in dotted_keys(schema) if known.rpartition(".")[2] == last]
    return _suggestion(key, elsewhere or list(dotted_keys(schema)), cutoff=0)


def _suggestion(word: str, choices: list[str], prefix: str = "", cutoff: float = 0.6) -> str:
    close = difflib.get_close_matches(word, choices, 1, cutoff)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def _section_of(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_of, typing.get_args(annotation))), None)
