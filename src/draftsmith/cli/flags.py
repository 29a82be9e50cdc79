"""The groups of flags that several commands share. Each group is the signature of a function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from typer import Context, Option

from draftsmith.config.recipe import DecodingSettings
from draftsmith.prompts import PromptSource

Command = Callable[..., None]

_DEFAULT = DecodingSettings()


def reading_flags(
    column: Annotated[str | None, Option(help="The column that holds the prompts, where that is unclear.")] = None,
    encoding: Annotated[str | None, Option(help="The prompt file's text encoding, where that is unclear.")] = None,
    container: Annotated[str | None, Option(help=PromptSource.model_fields["container"].description)] = None,
    skip_bad_rows: Annotated[bool, Option("--skip-bad-rows", help="Skip and count broken rows.")] = False,
) -> None: ...


def sampling_flags(
    max_new_tokens: Annotated[int, Option(help="The longest reply.")] = _DEFAULT.max_new_tokens,
    temperature: Annotated[float, Option(help="0 is greedy.")] = _DEFAULT.temperature,
    top_p: Annotated[float, Option(help="Sample from the likeliest tokens that hold this share.")] = _DEFAULT.top_p,
    top_k: Annotated[int, Option(help="Sample from this many tokens; 0 is all.")] = _DEFAULT.top_k,
    seed: Annotated[int, Option(help="Fixes sampling, and the choice of prompts.")] = 0,
) -> None: ...


def decoding_flags(
    batch_size: Annotated[int, Option(help="Rows decoded together.")] = _DEFAULT.batch_size,
    policy: Annotated[str | None, Option(help="The proposal's shape, such as chain:4 or tree:32.")] = None,
) -> None: ...


def runtime_flags(
    dtype: Annotated[str | None, Option(help="float32, bfloat16 or float16. Default: bfloat16 if native.")] = None,
    device: Annotated[str | None, Option(help="cpu, cuda, cuda:N or spread. Default: a GPU if there is one.")] = None,
    threads: Annotated[int | None, Option(help="CPU threads. Default: one for each core.")] = None,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run a model repository's code.")] = False,
    allow_pickle: Annotated[bool, Option("--allow-pickle", help="Load weights that are not safetensors.")] = False,
) -> None: ...


def corpus_flags(
    part: Annotated[
        str | None, Option(metavar="INDEX/COUNT", help="Write one share of it, as a job of an array.")
    ] = None,
) -> None: ...


def as_flags(values: Mapping[str, Any], sources: Sequence[PromptSource] = ()) -> list[str]:
    """The way back: settings and prompt files as the words of a command."""
    reading = inspect.signature(reading_flags).parameters
    values = {**values, **(sources[0].model_dump(include=set(reading), exclude_defaults=True) if sources else {})}
    pairs = [*(("prompts", source.path) for source in sources), *values.items()]
    stated = [(name.replace("_", "-"), value) for name, value in pairs if value is not None and value is not False]
    return [f"--{name}" + f"={value}" * (value is not True) for name, value in stated]


def with_flags(*groups: Command) -> Callable[[Command], Command]:
    """Shows typer the groups' flags in place of the command's `**_`."""

    def extend(command: Any) -> Command:
        found = [flag for function in (command, *groups) for flag in inspect.signature(function).parameters.values()]
        command.__signature__ = inspect.Signature([flag for flag in found if flag.kind is not flag.VAR_KEYWORD])
        return command

    return extend


def given(context: Context, *groups: Command) -> Any:
    """The values of those of the groups' flags that are set."""
    names = [name for group in groups for name in inspect.signature(group).parameters]
    return {name: value for name in names if (value := context.params[name]) is not None and value is not False}
