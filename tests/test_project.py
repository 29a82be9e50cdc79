"""The tree keeps to what the docs say about it."""

import ast
import graphlib
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from draftsmith.config.loader import _keys
from draftsmith.config.recipe import Recipe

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
            assert imported <= {"config", "errors", "progress", "ranks", "signals", "version", *order[: place + 1]}, (
                path
            )


def imports():
    """Each module of the package, with all that it imports, at the top or later."""
    found = {}
    for path in (ROOT / "src").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        for node in (node for node in nodes if isinstance(node, ast.ImportFrom)):
            parts = {f"{node.module}.{alias.name}" for alias in node.names}
            is_module = {part: (ROOT / "src" / part.replace(".", "/")).with_suffix(".py").exists() for part in parts}
            names |= {part if is_module[part] else node.module for part in parts}
        found[".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")] = names
    return found


def test_no_modules_import_each_other_in_a_circle():
    order = list(graphlib.TopologicalSorter(imports()).static_order())  # raises on a circle
    assert order.index("draftsmith.errors") < order.index("draftsmith.pipeline.run") < order.index("draftsmith.cli.app")


def test_the_dependencies_are_exactly_what_the_source_imports():
    def normal(name):
        return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")

    project, known = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"], packages_distributions()
    modules = {name.split(".")[0] for names in imports().values() for name in names} - sys.stdlib_module_names
    imported = {normal(known.get(module, [module])[0]) for module in modules - {"draftsmith", "pydantic_core"}}
    extras = [name for extra, names in project["optional-dependencies"].items() if extra != "dev" for name in names]
    assert imported == set(map(normal, project["dependencies"] + extras))


def test_the_recipe_page_has_every_key_with_its_default():
    documented = dict(first_column("recipes.md"))
    sections = {"runtime", "template", "drafter", "corpus", "train", "eval"}
    assert documented.keys() == set(_keys(Recipe)) - sections
    defaults = Recipe(name="x", target="x").model_dump()
    for section in sections:
        for key, value in defaults[section].items():
            if isinstance(value, int | float | str):
                assert documented[f"{section}.{key}"] == str(value).lower(), key
