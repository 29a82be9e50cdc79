"""Recipes as people save and type them: YAML, without its silent surprises."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from draftsmith.errors import DraftsmithError

# YAML 1.2's rules. PyYAML follows 1.1, where 1e-4 is text, 010 is 8, 1:30 is 90 and `no` is false.
SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+(_[0-9]+)*",
    "float": r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.inf",
    "merge": r"<<",
}


class RecipeLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be a plain name", problem_mark=key.start_mark)
            key.value = key.value.strip()  # Text copied from a web page brings no-break spaces.
            if key.value in lines:
                problem = f"{key.value!r} is already set on line {lines[key.value]}: keep one of the two"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[key.value] = key.start_mark.line + 1
        return node


for _tag, _pattern in SCALARS.items():
    RecipeLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)
RecipeLoader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


def read_recipe_file(path: Path) -> dict[str, Any]:
    try:
        return yaml.load(path.read_bytes(), RecipeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise DraftsmithError(f"{path}: {error}") from None


def parse_value(text: str) -> Any:
    try:
        return yaml.load(text, RecipeLoader)
    except yaml.YAMLError as error:
        raise DraftsmithError(f"{text!r}: {error}") from None
