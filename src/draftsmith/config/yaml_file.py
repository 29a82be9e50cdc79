"""Reads and writes recipe files, which are YAML 1.2."""

import io
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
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

MAX_BYTES = 1_000_000
MAX_NESTING = 100
MAX_ALIASES = 20  # Each alias can double the work of whatever walks the recipe.
TAG = "tag:yaml.org,2002:"
# The first key that occurs in the parser's message chooses the hint.
HINTS = {
    r"'\t'": "Indent with spaces, not tabs.",
    "'`'": "Remove the Markdown code fence.",
    "escape": "Put text that has backslashes in single quotes.",
    "another document": "Keep one recipe in a file.",
    "already set": "Keep only one.",
    "over the limit": "Write the settings out plainly.",
    "": "Check the indentation and brackets, and put text that has `: ` or braces in quotes.",
}


class _Constructor(SafeConstructor):
    def flatten_mapping(self, node: Any) -> None:
        """Refuse a repeated key. ruamel.yaml's own check is off in a mapping that has a merge key."""
        lines: dict[str, int] = {}
        for key, _ in node.value[len(node.merge or []) :]:
            if not isinstance(key, ScalarNode):
                raise _error("a key is not a plain name", key)
            if key.value in lines:
                raise _error(f"{key.value!r} is already set on line {lines[key.value]}", key)
            lines[key.value] = key.start_mark.line + 1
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
            raise DraftsmithError(f"{path}: The file is over the limit of {MAX_BYTES:,} bytes for a recipe.")
        text = content.decode(detect_encoding(str(path), io.BytesIO(content)), "surrogateescape")
    except UnicodeError:
        raise DraftsmithError(f"{path}: The text is damaged. Save the file again as UTF-8.") from None
    except OSError as error:
        raise DraftsmithError(f"{path}: The file cannot be read ({error.strerror}).") from None
    recipe = _load(str(path), re.sub(r"\r\n?", "\n", text))
    if not isinstance(recipe, dict):
        raise DraftsmithError(f"{path}: The file holds no settings. Write lines such as `seed: 0`.")
    return recipe


def recipe_text(content: Mapping[str, Any]) -> str:
    """Return the settings as YAML and in their order, so that `read_recipe_file` returns them unchanged."""
    yaml = _yaml()
    yaml.default_flow_style = False
    yaml.width = sys.maxsize
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(dict(content), text)
    return text.getvalue()


def parse_value(text: str) -> Any:
    """Parse the VALUE of `--set KEY=VALUE`. Only a leading quote or bracket makes structure, so prose stays whole."""
    tag = str(_yaml().resolver.resolve(ScalarNode, text.strip(), (True, False))).removeprefix(TAG)
    if tag in ("null", "bool", "int", "float") or text.lstrip().startswith(("[", "{", '"', "'")):
        return _load(f"--set value {text!r:.80}", text)
    return text


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)  # The optional C parser follows YAML 1.1.
    yaml.Constructor = _Constructor
    yaml.Representer = _Representer
    return yaml


def _load(name: str, text: str) -> Any:
    try:
        with suppress(YAMLError):  # The error is more precise in the text as it was written.
            text = _normalize_spaces(text)
        _check_and_locate_scalars(text)
        return _yaml().load(text)
    except MarkedYAMLError as error:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        hint = next(hint for words, hint in HINTS.items() if words in problem)
        # An unclosed quote or bracket is noticed at the end of the file, far from the mistake.
        is_unclosed = "end of stream" in problem or "<stream end>" in problem
        mark = error.context_mark if is_unclosed and error.context_mark else error.problem_mark
        location = f"{name}:{mark.line + 1}" if mark else name
        raise DraftsmithError(f"{location}: The YAML cannot be read ({problem}). {hint}") from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise DraftsmithError(f"{name}:{line}: The line has a control character or a broken one. Retype it.") from None
    except (ValueError, OverflowError, LookupError, TypeError, AttributeError, AssertionError) as error:
        # The constructors raise these for values such as `!!int x`.
        raise DraftsmithError(f"{name}: A value does not fit its type ({error!s:.80}). Put it in quotes.") from None


def _normalize_spaces(text: str) -> str:
    """Turn tabs and no-break spaces outside values into spaces, since ruamel.yaml does not take them for spaces.

    A tab in the indentation has no certain width, so it is left for the parser to refuse.
    """
    in_scalars = _check_and_locate_scalars(re.sub("[\t\xa0]", " ", text))
    pattern = r"(?m)(?P<indent>^ *\t[ \t]*(?=[^\s#]))|[\t\xa0]"
    return re.sub(pattern, lambda match: match[0] if match["indent"] or match.start() in in_scalars else " ", text)


def _check_and_locate_scalars(text: str) -> set[int]:
    """Check the limits before anything is built from the text, and return the positions of its keys and values."""
    positions: set[int] = set()
    depth = 0
    num_aliases = 0
    for event in _yaml().parse(text):
        match event:
            case events.ScalarEvent():
                positions.update(range(event.start_mark.index, event.end_mark.index))
            case events.CollectionStartEvent():
                depth += 1
            case events.CollectionEndEvent():
                depth -= 1
            case events.AliasEvent():
                num_aliases += 1
        if depth > MAX_NESTING:
            raise _error(f"it is nested too deeply, over the limit of {MAX_NESTING} levels", event)
        if num_aliases > MAX_ALIASES:
            raise _error(f"it is over the limit of {MAX_ALIASES} aliases", event)
    return positions


def _error(problem: str, culprit: Any) -> MarkedYAMLError:
    return MarkedYAMLError(problem=problem, problem_mark=culprit.start_mark)
