"""The tree keeps to what the docs say about it."""

import ast
import re
from pathlib import Path

from draftsmith.config import Recipe
from draftsmith.recipe_book import _keys

ROOT = Path(__file__).parents[1]


def first_column(page):
    return re.findall(r"^\| `([\w.]+)` \| ?(.*?) ?\|", (ROOT / "docs" / page).read_text(), re.MULTILINE)


def test_a_package_imports_only_those_listed_above_it():
    order = [name for name, _ in first_column("architecture.md")]
    source = ROOT / "src/draftsmith"
    assert set(order) == {path.parent.name for path in source.glob("*/__init__.py")}
    for place, package in enumerate(order):
        for path in (source / package).glob("*.py"):
            modules = [
                node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)
            ]
            imported = {module.split(".")[1] for module in modules if module.startswith("draftsmith.")}
            assert imported <= {"config", "errors", "progress", "ranks", "signals", *order[: place + 1]}, path


def test_the_recipe_page_has_every_key_with_its_default():
    documented = dict(first_column("recipes.md"))
    sections = {"runtime", "template", "drafter", "corpus", "train", "eval"}
    assert documented.keys() == set(_keys(Recipe)) - sections
    defaults = Recipe(name="x", target="x").model_dump()
    for section in sections:
        for key, value in defaults[section].items():
            if isinstance(value, int | float | str):
                assert documented[f"{section}.{key}"] == str(value).lower(), key
