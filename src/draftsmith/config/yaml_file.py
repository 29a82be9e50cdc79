"""Reads and writes recipe files, which are YAML 1.2."""

import io
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.representer import SafeRepresenter

from draftsmith.errors import DraftsmithError
from draftsmith.utils.encoding import detect_encoding
from draftsmith.utils.files import write_text

MAX_BYTES = 1_000_000
MAX_NESTING = 100
MAX_ALIASES = 20  # Each alias can double the work of whatever walks the recipe.
TAG = "tag:yaml.org,2002:"
# The keys are words from the parser's messages.
HINTS = {
    r"'\t'": "Indent with spaces, not tabs.",
    "'`'": "Remove the Markdown code fence.",
    "escape": "Put text that has backslashes in single quotes.",
    "another document": "Keep one recipe in a file.",
}


class _InvalidYaml(Exception):
    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class _Constructor(SafeConstructor):
    def flatten_mapping(self, node: Any) -> None:
        """Refuse a repeated key. ruamel.yaml's own check is off in a mapping that has a merge key."""
        lines: dict[str, int] = {}
        for key, _ in node.value[len(node.merge or []) :]:
            line = key.start_mark.line + 1
            if not isinstance(key, ScalarNode):
                raise _InvalidYaml("A key must be a plain name. Put text that has braces in quotes.", line)
            if key.value in lines:
                raise _InvalidYaml(f"{key.value!r} is already set on line {lines[key.value]}. Keep only one.", line)
            lines[key.value] = line
        super().flatten_mapping(node)


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> ScalarNode:
        # Double quotes spell out line breaks, tabs and no-break spaces, so that reading cannot change them.
        return self.represent_scalar(f"{TAG}str", data, style=None if data.isprintable() else '"')


# ruamel.yaml keeps two types from YAML 1.1, dates and a lone "=". In YAML 1.2 both are text.
_Constructor.add_constructor(f"{TAG}timestamp", SafeConstructor.construct_yaml_str)
_Constructor.add_constructor(f"{TAG}value", SafeConstructor.construct_yaml_str)
_Representer.add_representer(str, _Representer.represent_str)


def read_recipe_file(path: Path) -> dict[str, Any]:
    """Return the file's settings, which are not yet checked against the schema."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise _InvalidYaml(f"The file is over the limit of {MAX_BYTES:,} bytes. Check that it is a recipe.")
        encoding = detect_encoding(str(path), io.BytesIO(content), hint="save the file as UTF-8")
        recipe = _load(_normalize_spaces(content.decode(encoding, "surrogateescape")))
        if not isinstance(recipe, dict):
            raise _InvalidYaml("The file holds no settings. Write lines such as `seed: 0`.")
    except _InvalidYaml as error:
        location = f"{path}:{error.line}" if error.line else path
        raise DraftsmithError(f"{location}: {error}") from None
    except UnicodeError:
        raise DraftsmithError(f"{path}: The text is damaged. Save the file again as UTF-8.") from None
    except OSError as error:
        raise DraftsmithError(f"{path}: The file cannot be read ({error.strerror}).") from None
    return recipe


def write_recipe_file(path: Path, content: Mapping[str, Any]) -> None:
    """Write the settings atomically and in their order, so that `read_recipe_file` returns them unchanged."""
    yaml = _yaml()
    yaml.default_flow_style = False
    yaml.width = sys.maxsize
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(dict(content), text)
    write_text(path, text.getvalue())


def parse_value(text: str) -> Any:
    """Parse the VALUE of `--set KEY=VALUE`. Only a leading quote or bracket makes structure, so prose stays whole."""
    tag = str(_yaml().resolver.resolve(ScalarNode, text.strip(), (True, False))).removeprefix(TAG)
    if tag not in ("null", "bool", "int", "float") and not text.lstrip().startswith(("[", "{", '"', "'")):
        return text
    try:
        return _load(text)
    except _InvalidYaml as error:
        raise DraftsmithError(f"--set value {text!r:.80}: {error}") from None


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)  # The optional C parser follows YAML 1.1.
    yaml.Constructor = _Constructor
    yaml.Representer = _Representer
    return yaml


def _normalize_spaces(text: str) -> str:
    """Turn tabs and no-break spaces outside values into spaces, since ruamel.yaml does not take them for spaces.

    A tab in the indentation has no certain width, so it is left for the parser to refuse.
    """
    text = re.sub(r"\r\n?", "\n", text)
    try:
        scalars = _parse_scalars(re.sub("[\t\xa0]", " ", text))
    except (YAMLError, ValueError, OverflowError, AssertionError):
        return text
    in_values = {index for scalar in scalars for index in range(scalar.start_mark.index, scalar.end_mark.index)}
    pattern = r"(?m)(?P<indentation>^ *\t[ \t]*(?=[^\s#]))|[\t\xa0]"
    return re.sub(pattern, lambda match: match[0] if match["indentation"] or match.start() in in_values else " ", text)


def _parse_scalars(text: str) -> list[Any]:
    """Return the text's scalars, and check the limits on the way, before anything is built from it."""
    scalars = []
    depth = 0
    aliases = 0
    for event in _yaml().parse(text):
        match event:
            case events.ScalarEvent():
                scalars.append(event)
            case events.CollectionStartEvent():
                depth += 1
            case events.CollectionEndEvent():
                depth -= 1
            case events.AliasEvent():
                aliases += 1
        if depth > MAX_NESTING:
            message = f"The settings are nested too deeply. Flatten them to the limit of {MAX_NESTING} levels."
            raise _InvalidYaml(message, event.start_mark.line + 1)
        if aliases > MAX_ALIASES:
            raise _InvalidYaml(f"The recipe is over the limit of {MAX_ALIASES} aliases. Write the values out.")
    return scalars


def _load(text: str) -> Any:
    try:
        _parse_scalars(text)
        return _yaml().load(text)
    except MarkedYAMLError as error:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        default_hint = "Check the indentation and brackets, and put text that has `: ` in quotes."
        hint = next((hint for words, hint in HINTS.items() if words in problem), default_hint)
        # An unclosed quote or bracket is noticed at the end of the file, far from the mistake.
        is_unclosed = "end of stream" in problem or "<stream end>" in problem
        mark = error.context_mark if is_unclosed and error.context_mark else error.problem_mark
        raise _InvalidYaml(f"The YAML is invalid ({problem}). {hint}", mark.line + 1 if mark else None) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _InvalidYaml("The line has a control character or a broken one. Retype it.", line) from None
    except (ValueError, OverflowError, LookupError, TypeError, AttributeError, AssertionError) as error:
        # The constructors raise these for values such as `!!int x`.
        raise _InvalidYaml(f"A value does not fit its type ({error!s:.80}). Put it in quotes.") from None
