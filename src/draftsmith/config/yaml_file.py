"""Recipes as people save and type them: YAML, without its silent surprises."""

import io
import re
from pathlib import Path
from typing import Any

import yaml

from draftsmith.errors import DraftsmithError
from draftsmith.prompts.encoding import detect_encoding
from draftsmith.prompts.rows import MAX_NESTING, BadFile, too_deep

MAX_BYTES = 1_000_000
MAX_ALIASES = 20  # Each can double the work of whatever walks the recipe.
# YAML 1.2's rules. PyYAML follows 1.1, where 1e-4 is text, 010 is 8, 1:30 is 90 and `no` is false.
SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+(_[0-9]+)*",
    "float": r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.inf",
    "merge": r"<<",
}
OPENERS = (
    yaml.FlowSequenceStartToken,
    yaml.FlowMappingStartToken,
    yaml.BlockSequenceStartToken,
    yaml.BlockMappingStartToken,
)
CLOSERS = (yaml.FlowSequenceEndToken, yaml.FlowMappingEndToken, yaml.BlockEndToken)
MENDS = {
    r"'\\t'": "indent with spaces, not tabs",
    "'`'": "remove the Markdown code fence",
    "escape": "put text with backslashes in single quotes",
    "another document": "keep one recipe in a file",
}


class RecipeLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise BadFile("a key must be a plain name: put text that has braces in quotes", line)
            if key.value in lines:
                raise BadFile(f"{key.value!r} is already set on line {lines[key.value]}: keep one", line)
            lines[key.value] = line
        return node


for _tag, _pattern in SCALARS.items():
    RecipeLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)
RecipeLoader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


def read_recipe_file(path: Path) -> dict[str, Any]:
    """The file's settings, not yet checked against the schema."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise BadFile(f"over the limit of {MAX_BYTES:,} bytes: is it a recipe?")
        encoding = detect_encoding(str(path), io.BytesIO(content), mend="a copy saved as UTF-8")
        recipe = _load(_with_plain_spaces(content.decode(encoding, "surrogateescape")))
        if not isinstance(recipe, dict):
            raise BadFile("it holds no settings: write lines such as `seed: 0`")
    except BadFile as error:
        raise error.within(str(path)) from None
    except UnicodeError:
        raise DraftsmithError(f"{path}: its text is damaged: save it again as UTF-8") from None
    except OSError as error:
        raise DraftsmithError(f"{path}: cannot be read: {error.strerror}") from None
    return recipe


def parse_value(text: str) -> Any:
    """The VALUE of `--set KEY=VALUE`. Only quotes and brackets make structure; other text stays whole."""
    if not text.lstrip().startswith(("[", "{", '"', "'")):
        is_scalar = any(re.fullmatch(SCALARS[tag], text.strip()) for tag in ("null", "bool", "int", "float"))
        if not is_scalar:
            return text
    try:
        return _load(text)
    except BadFile as error:
        raise DraftsmithError(f"--set value {text!r:.80}: {error}") from None


def _with_plain_spaces(text: str) -> str:
    """Mends the tabs and no-break spaces that have one meaning. A tab in indentation has several."""
    text = re.sub(r"\r\n?", "\n", text)
    try:
        tokens = _tokens(re.sub("[\t\xa0]", " ", text))
    except (yaml.YAMLError, ValueError, OverflowError):
        return text
    values = [token for token in tokens if isinstance(token, yaml.ScalarToken)]
    inside = {index for token in values for index in range(token.start_mark.index, token.end_mark.index)}
    indent_or_blank = r"(?m)^( *\t[ \t]*(?=[^\s#]))|[\t\xa0]"
    return re.sub(indent_or_blank, lambda at: at[0] if at[1] or at.start() in inside else " ", text)


def _tokens(text: str) -> list[Any]:
    """Checks the limits while scanning, which deep nesting would otherwise make very slow."""
    tokens, depth, aliases = [], 0, 0
    for token in yaml.scan(text):
        tokens.append(token)
        depth += isinstance(token, OPENERS) - isinstance(token, CLOSERS)
        aliases += isinstance(token, yaml.AliasToken)
        if depth > MAX_NESTING:
            raise BadFile(str(too_deep()), token.start_mark.line + 1)
        if aliases > MAX_ALIASES:
            raise BadFile(f"over the limit of {MAX_ALIASES} aliases: write the values out")
    return tokens


def _load(text: str) -> Any:
    try:
        _tokens(text)
        return yaml.load(text, RecipeLoader)
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        mends = (mend for pattern, mend in MENDS.items() if re.search(pattern, problem))
        mend = next(mends, "check the indentation and brackets, and put text that has `: ` in quotes")
        # An unclosed quote or bracket is noticed at the end of the file, far from the mistake.
        opened = error.context_mark if "end of stream" in problem or "<stream end>" in problem else None
        mark = opened or error.problem_mark
        raise BadFile(f"{problem}: {mend}", mark.line + 1 if mark else None) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise BadFile("a control character or a broken one: retype the line", line) from None
    except (ValueError, OverflowError, LookupError, TypeError, AttributeError) as error:  # Such as `!!int x`.
        raise BadFile(f"a value does not fit its type ({error!s:.80}): put it in quotes") from None
