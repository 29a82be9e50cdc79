"""Makes a command's flags from its options model, and turns them back into keywords of the Python function."""

import inspect
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from draftsmith.config.options import RunOptions
from draftsmith.config.prompt_source import PromptSource
from draftsmith.config.yaml_file import parse_value
from draftsmith.errors import DraftsmithError

logger = logging.getLogger(__name__)

Keywords = dict[str, Any]

_RENAMED = {"overrides": "--set", "keep_text": "--no-text"}
_REPEATABLE = {"prompts", "eval_prompts", "corpus", "overrides", "drafters", "stop"}
_NUMBER_LISTS = {"batch_sizes", "concurrency"}
_METAVARS = {
    "recipe": "NAME|FILE",
    "target": "MODEL",
    "draft": "MODEL",
    "drafter": "DRAFTER",
    "prompts": "PATH",
    "eval_prompts": "PATH",
    "corpus": "DIR",
    "overrides": "KEY=VALUE",
    "part": "INDEX/COUNT",
    "batch_sizes": "N,N,...",
    "concurrency": "N,N,...",
    "engine": "ENGINE",
    "budget": "TIME",
    "hardware": "COUNTxNAME",
    "server": "URL",
    "baseline_server": "URL",
    "server_model": "NAME",
    "repo": "OWNER/NAME",
    "stop": "TEXT",
    "format": "FORMAT",
}
# These flags say how to read every prompt file of the command.
_READING_FIELDS = {name: field for name, field in PromptSource.model_fields.items() if name not in ("path", "weight")}


def with_flags(
    schema: type[BaseModel], argument: str | None = None, hidden: Collection[str] = ()
) -> Callable[[Callable[..., None]], Any]:
    """Give a command a flag for each described field of `schema`. The field named `argument` is positional.

    The flags in `hidden` are accepted, but left out of the help.
    The command's first parameter receives the flags that the user gave, as keywords. Any others are typer's.
    """

    def decorate(function: Callable[..., None]) -> Any:
        fields = _described_fields(schema)
        _, *own_parameters = inspect.signature(function).parameters.values()

        def command(context: typer.Context, **values: Any) -> None:
            sources = {name: context.get_parameter_source(name) for name in fields}
            given = {name: values[name] for name, source in sources.items() if source and source.name != "DEFAULT"}
            function(_keywords(schema, given), *(values[parameter.name] for parameter in own_parameters))

        parameters = [inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)]
        parameters += [_parameter(name, field, name == argument, name in hidden) for name, field in fields.items()]
        parameters += [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in own_parameters]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__doc__ = function.__doc__
        return command

    return decorate


def check_repeated_flags(arguments: Sequence[str]) -> None:
    """The parser keeps the last value of a flag in silence. Scripts rely on that, so a repeat only warns."""
    repeatable = {_flag(name) for name in _REPEATABLE}
    values: dict[str, set[str]] = defaultdict(set)
    for argument, following in itertools.pairwise([*arguments, "--"]):
        flag, has_value, value = argument.partition("=")
        if flag.startswith("--") and flag not in repeatable and (has_value or not following.startswith("--")):
            values[flag].add(value if has_value else following)
    for flag in (flag for flag, given in values.items() if len(given) > 1):
        logger.warning("%s is given more than once, and only its last value counts.", flag)


def _flag(name: str) -> str:
    return _RENAMED.get(name, "--" + name.replace("_", "-"))


def _described_fields(schema: type[BaseModel]) -> dict[str, FieldInfo]:
    """Return a command's own fields first, and then those that it shares with other commands."""
    names = [name for base in schema.__mro__ for name in inspect.get_annotations(base) if name in schema.model_fields]
    fields = {name: schema.model_fields[name] for name in names if schema.model_fields[name].description}
    fields.pop("weight", None)  # It means something only among a recipe's several sources.
    return fields | _READING_FIELDS if "prompts" in fields else fields


def _parameter(name: str, field: FieldInfo, is_argument: bool, is_hidden: bool) -> inspect.Parameter:
    allowed = get_args(field.annotation) or [field.annotation]
    kind: Any = next((kind for kind in (bool, int, float, Path) if kind in allowed), str)
    default = inspect.Parameter.empty if field.is_required() else field.default
    if name in _REPEATABLE:
        kind = list[str]
        default = default or None
    elif name in _NUMBER_LISTS:
        default = ",".join(map(str, field.default))
    elif kind is bool:
        default = False
    if is_argument:
        flag = typer.Argument(help=field.description, metavar=name.upper())
    else:
        flag = typer.Option(_flag(name), help=field.description, metavar=_METAVARS.get(name), hidden=is_hidden)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, flag])


def _keywords(schema: type[BaseModel], given: Keywords) -> Keywords:
    if schema is PromptSource:
        return given
    reading = {name: value for name, value in given.items() if name in _READING_FIELDS}
    keywords = {name: value for name, value in given.items() if name not in reading}
    prompt_flags = given.keys() & {"prompts", "eval_prompts"}
    if reading and not prompt_flags and issubclass(schema, RunOptions):
        raise DraftsmithError(
            f"--{min(reading).replace('_', '-')} applies to --prompts and --eval-prompts. For a file that the "
            f"recipe names, write {{path: FILE, {min(reading)}: ...}} in its place there."
        )
    for name in prompt_flags:
        keywords[name] = [{"path": path, **reading} for path in given[name]]
    if "overrides" in given:
        keywords["overrides"] = dict(map(_parse_override, given["overrides"]))
    for name in given.keys() & _NUMBER_LISTS:
        keywords[name] = _parse_numbers(name, given[name])
    if "keep_text" in given:
        keywords["keep_text"] = False
    return keywords


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise DraftsmithError(f"--set {text}: write KEY=VALUE, such as train.max_steps=100.")
    return key.strip(), parse_value(value)


def _parse_numbers(name: str, text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not all(word.isdecimal() for word in words):
        raise DraftsmithError(f"{_flag(name)} {text}: write whole numbers, such as 1,4,16.")
    return list(map(int, words))
