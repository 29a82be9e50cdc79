"""A recipe's `variants` hold the keys for the cases that its other keys do not suit.

A distillation recipe suits a draft of the target's own family, and `mtp` suits a target that has an MTP head.

- `default_pair` is for a run that names neither model.
- `swapped_draft` is for a draft model that the user named, and which has another tokenizer.
- `pruned_draft` is for a run without a draft model that fits, which then cuts one from the target.
- `new_head` is for a target without an MTP head.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from draftsmith.config.loader import LoadedRecipe
from draftsmith.config.recipe import Recipe
from draftsmith.config.yaml_file import read_recipe_file
from draftsmith.drafters.families.mtp import checkpoint_of
from draftsmith.errors import DraftsmithError
from draftsmith.models.hardware import Hardware
from draftsmith.models.model_spec import ModelSpec
from draftsmith.pipeline.recipe_file import resolved_recipe_path
from draftsmith.sizing.method import Method, choose_method


def method_for(recipe: Recipe) -> Method:
    return choose_method(_spec(recipe.target, recipe), recipe.engine, recipe.draft)


def choose_variant(loaded: LoadedRecipe, overrides: Mapping[str, Any], out: Path) -> str | None:
    recipe = loaded.recipe
    if "new_head" in loaded.variants:
        return None if checkpoint_of(_spec(recipe.target, recipe)).shard_of else "new_head"
    named = {"target", "draft"} & {*overrides, *loaded.user_keys}
    if not named and "default_pair" in loaded.variants:
        recorded = resolved_recipe_path(out)
        draft = loaded.variants["default_pair"].get("draft")
        has_other_pair = recorded.is_file() and read_recipe_file(recorded).get("draft", draft) != draft
        return None if has_other_pair else "default_pair"
    if loaded.variants.keys() <= {"default_pair"} or (recipe.draft and _shares_tokenizer(recipe.draft, recipe)):
        return None
    return "swapped_draft" if recipe.draft and "draft" in named else "pruned_draft"


def _shares_tokenizer(draft: str, recipe: Recipe) -> bool:
    target = _spec(recipe.target, recipe)
    with suppress(DraftsmithError):  # The run will say what is wrong with a draft that the user named.
        return target.shares_tokenizer(_spec(draft, recipe))
    return False


def _spec(name: str, recipe: Recipe) -> ModelSpec:
    return ModelSpec(name, Hardware(recipe.runtime, torch.device("cpu"), torch.float32))
