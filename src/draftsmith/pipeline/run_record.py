"""Keeps a run's recipe the same from one release to the next, so that only the user's changes count as changes.

A release may change defaults and built-in recipes, and may add keys. An added key's default must mean what runs did
before it existed.
"""

import logging
from collections.abc import Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from draftsmith.config.budget import DEFAULT
from draftsmith.config.loader import load_recipe_with_origin, validated
from draftsmith.config.recipe import TRAINING_LIMITS, Recipe
from draftsmith.config.yaml_file import read_recipe_file
from draftsmith.pipeline.recipe_file import RECIPE_FILE, is_resolved_recipe
from draftsmith.utils.files import Record, go_on_hint, refuse_if_stale

logger = logging.getLogger(__name__)

RUN_FILE = "run.json"

_SINGLE_VALUES = (
    "objective",
    "options",
    "mm_processor_kwargs",
    "rivals",
)  # These keys hold mappings, yet are not sections.
# A folder may come from someone else, so it must not decide which code runs, or where prompts and keys are sent.
NEVER_KEPT = ("runtime.trust_remote_code", "runtime.allow_pickle", "corpus.server")
_CORPUS_SECTIONS = {"target", "seed", "template", "corpus"}
_TRAINING_SECTIONS = _CORPUS_SECTIONS | {"draft", "engine", "drafter", "train", "stages"}


class RunRecord(Record):
    built_in: str | None  # the built-in recipe that the run's recipe is, or extends
    stated: dict[str, Any]  # what the user's flags and files said, by dotted key
    recipe: dict[str, Any]  # what that resolved to
    is_sized: bool = False  # its sizes have been filled in for its budget

    @property
    def stated_keys(self) -> list[str]:
        """An override may be a whole section."""
        return [key for key, _ in flatten(self.stated)]


class ResolvedRun(NamedTuple):
    recipe: Recipe
    out: Path
    record: RunRecord | None  # None leaves the folder's record as it is


def resolve_run(
    name: str, overrides: Mapping[str, Any], out: Path | None, variant: str | None = None, method: str | None = None
) -> ResolvedRun:
    """Load the recipe. If the folder holds a run of it, keep that run's value for each key that the user left alone."""
    recipe, built_in, user_keys, _ = load_recipe_with_origin(name, overrides, variant, method)
    out = out or default_out(recipe)
    stated = to_jsonable_python(dict(flatten(user_keys)) | dict(overrides), fallback=str)
    if stated.get("budget") == DEFAULT:  # as in a copy of a built-in recipe
        del stated["budget"]
    latest = recipe.recorded_values()
    record = RunRecord(built_in=built_in, stated=stated, recipe=latest)
    earlier = RunRecord.read(out / RUN_FILE) if (out / RUN_FILE).exists() else _infer_record(out, record)
    has_work = any(out.glob("corpus/[!.]*")) or any(out.glob("stages/*/checkpoint-*")) or (out / "drafter").exists()
    if not earlier or (earlier.is_sized and not has_work):
        return ResolvedRun(recipe, out, record)
    if (earlier.is_sized or (out / "drafter").exists()) and earlier.stated.get("budget") != stated.get("budget"):
        refuse_if_stale(out, earlier.recipe, {"budget": recipe.budget}, go_on_hint(out))

    is_own_recipe_file = is_resolved_recipe(Path(name), out)
    content = latest
    has_other_method = method and earlier.recipe["drafter"].get("family") != latest["drafter"].get("family")
    if earlier.built_in == built_in and not (is_own_recipe_file or has_other_method):
        content = _apply_changes(earlier, record)
        record = record.model_copy(update={"is_sized": earlier.is_sized})
        if not has_work:  # Whether a default budget applies is decided anew.
            content["budget"] = latest["budget"]
    content = _without_new_keys(content, earlier.recipe, out)
    if record.is_sized:
        logger.info("%s keeps the sizes that it was started with.", out)
    else:
        _log_kept_values(out, content, latest)
    recipe = Recipe.model_validate(content)
    # The folder's own recipe.yaml states every key. Recording that would hide which of them the user chose.
    record = record.model_copy(update={"recipe": recipe.recorded_values()})
    return ResolvedRun(recipe, out, None if is_own_recipe_file else record)


def default_out(recipe: Recipe) -> Path:
    return Path("runs", recipe.name)


def _infer_record(out: Path, latest: RunRecord) -> RunRecord | None:
    """The first release wrote no run.json. What its user stated is unknown, so keep only what its work rests on."""
    if (out / "drafter").exists() or any(out.glob("stages/*/checkpoint-*")):
        kept_sections = _TRAINING_SECTIONS
    elif any(out.glob("corpus/[!.]*")):
        kept_sections = _CORPUS_SECTIONS
    else:
        return None
    recorded = read_recipe_file(out / RECIPE_FILE) if (out / RECIPE_FILE).exists() else {}
    if not recorded.keys() >= {"name", "runtime", *_TRAINING_SECTIONS}:  # No run wrote this file.
        return None
    content = recorded | {key: latest.recipe[key] for key in (recorded.keys() & latest.recipe.keys()) - kept_sections}
    built_in = latest.built_in if recorded["name"] == latest.recipe["name"] else recorded["name"]
    return RunRecord(built_in=built_in, stated={}, recipe=_without_new_keys(content, recorded, out))


def _apply_changes(earlier: RunRecord, latest: RunRecord) -> dict[str, Any]:
    """Return the earlier recipe, with the latest value of each key that the user has added, changed or removed."""
    unchanged = [key for key, value in latest.stated.items() if (key, value) in earlier.stated.items()]
    changed = [key for key in earlier.stated | latest.stated if key not in unchanged]
    content = deepcopy(earlier.recipe)
    if any(key.startswith("stages.") for key in changed):  # Stages may have been added, removed or reordered.
        content["stages"] = {name: content["stages"].get(name, keys) for name, keys in latest.recipe["stages"].items()}
    if earlier.is_sized and any(f"train.{key}" in changed for key in TRAINING_LIMITS):  # Sizing set them in each stage.
        changed += [f"stages.{name}.{key}" for name in content["stages"] for key in TRAINING_LIMITS]
        changed += [f"train.{key}" for key in TRAINING_LIMITS]
    for key in [*changed, *NEVER_KEPT]:
        _copy_key(latest.recipe, content, key.split("."))
    return content


def _copy_key(source: dict[str, Any], destination: dict[str, Any], path: list[str]) -> None:
    key, *rest = path
    if key not in source:
        destination.pop(key, None)
    elif rest and isinstance(source[key], dict) and isinstance(destination.get(key), dict):
        _copy_key(source[key], destination[key], rest)
    else:
        destination[key] = deepcopy(source[key])


def _without_new_keys(content: dict[str, Any], recorded: dict[str, Any], out: Path) -> dict[str, Any]:
    """Drop the keys that the run did not record and that stand at their defaults."""

    def prune(section: Any, recorded: Any, non_default: Any) -> Any:
        if not (isinstance(section, dict) and isinstance(recorded, dict)):
            return section
        keys = [key for key in section if key in recorded or key in non_default]
        return {key: prune(section[key], recorded.get(key), non_default.get(key, {})) for key in keys}

    recipe = validated(Recipe, content, f"With the recipe that {out} recorded, ")
    # In a stage, even a default value overrides `train`.
    return prune(content, recorded, recipe.model_dump(exclude_defaults=True)) | {"stages": content["stages"]}


def flatten(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        if isinstance(value, dict) and value and key not in _SINGLE_VALUES:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _log_kept_values(out: Path, content: dict[str, Any], latest: dict[str, Any]) -> None:
    latest_values = dict(flatten(latest | {key: content.get(key) for key in ("description", "budget")}))
    kept = [f"{key}={value}" for key, value in flatten(content) if latest_values.get(key) != value]
    if kept:
        logger.info("%s keeps the values that it was started with: %s.", out, ", ".join(kept))
