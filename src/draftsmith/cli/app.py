"""The commands: flags in, a call to the public functions, results on stdout and all else on stderr."""

import json
import logging
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from rich.console import Console
from rich.markdown import Markdown
from typer import Option

from draftsmith import api
from draftsmith.cli.flags import (
    Command,
    corpus_flags,
    decoding_flags,
    given,
    reading_flags,
    runtime_flags,
    sampling_flags,
    with_flags,
)
from draftsmith.config.loader import built_in_recipes
from draftsmith.config.recipe import EvalSettings, ExportFormat
from draftsmith.config.yaml_file import parse_value
from draftsmith.errors import DraftsmithError
from draftsmith.prompts import PromptSource, print_prompts

app = typer.Typer(
    help="Train drafters for speculative decoding, and measure that they are faster and change nothing.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Target = Annotated[str | None, Option(metavar="MODEL", help="The model to speed up: a Hub id or a folder.")]
NoText = Annotated[bool, Option("--no-text", help="Leave prompts and replies out of the report.")]
SomePrompts = Annotated[
    list[str] | None, Option(help="A file, folder, glob, - or hf:OWNER/NAME. Default: the built-in set.")
]
_SIZES = ",".join(map(str, EvalSettings().batch_sizes))
_DRAFTER = "An exported drafter, any causal language model, lookup or recycling."
_PROMPTS = "A file, folder, glob, - or hf:OWNER/NAME:CONFIG:SPLIT."


def _add_run_command(name: str, function: Callable[..., Path], summary: str, *groups: Command) -> None:
    @app.command(name, help=summary)
    @with_flags(*groups, reading_flags, runtime_flags)
    def command(
        context: typer.Context,
        recipe: Annotated[str, Option(metavar="NAME|FILE", help="See `draftsmith recipes`.")],
        target: Target = None,
        draft: Annotated[
            str | None, Option(metavar="MODEL", help="A small model or a trained drafter to start from.")
        ] = None,
        prompts: Annotated[list[str] | None, Option(help=f"For the corpus; may be repeated. {_PROMPTS}")] = None,
        eval_prompts: Annotated[list[str] | None, Option(help="For the report. Default: the built-in set.")] = None,
        corpus: Annotated[Path | None, Option(help="Use this finished corpus where it lies.")] = None,
        out: Annotated[Path | None, Option(help="The run's folder. Default: runs/RECIPE.")] = None,
        settings: Annotated[
            list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a recipe key.")
        ] = None,
        no_text: NoText = False,
        dry_run: Annotated[bool, Option("--dry-run", help="Check the inputs, print the plan and stop.")] = False,
        **_: Any,
    ) -> None:
        overrides: dict[str, Any] = {f"runtime.{key}": value for key, value in given(context, runtime_flags).items()}
        overrides |= {"eval.keep_text": False} if no_text else {}
        for setting in settings or ():
            key, equals, value = setting.partition("=")
            if not (key and equals):
                raise DraftsmithError(f"--set {setting}: write KEY=VALUE, such as train.max_steps=100.")
            overrides[key.strip()] = parse_value(value)
        if (reading := given(context, reading_flags)) and not (prompts or eval_prompts):
            raise DraftsmithError(
                f"--{min(reading).replace('_', '-')} applies to --prompts and --eval-prompts. For a file that the "
                f"recipe names, write {{path: FILE, {min(reading)}: ...}} in its place there."
            )
        folder = function(
            recipe,
            target=target,
            draft=draft,
            prompts=_sources(context, prompts),
            eval_prompts=_sources(context, eval_prompts),
            corpus=corpus,
            out=out,
            overrides=overrides,
            dry_run=dry_run,
            **given(context, *groups),
        )
        if name == "run" and not dry_run and _is_first_process():
            _print_verdict(folder)
            drafter = shlex.quote(str(folder / "drafter"))
            print(f"Try it: draftsmith generate --drafter {drafter} --prompt 'Why is the sky blue?'")


_add_run_command("run", api.run, "Write a corpus, train and export a drafter, and report on it.")
_add_run_command("corpus", api.build_corpus, "As run, but stop once the corpus is written.", corpus_flags)
_add_run_command("download", api.download, "Fetch all that a run needs, for machines without internet.")
_add_run_command("train", api.train_drafter, "As run, but stop once the drafter is exported.")


@app.command()
@with_flags(decoding_flags, sampling_flags, reading_flags, runtime_flags)
def generate(
    context: typer.Context,
    target: Target = None,
    drafter: Annotated[str | None, Option(help=_DRAFTER)] = None,
    prompt: Annotated[str | None, Option(help="One prompt. Its reply is streamed.")] = None,
    prompts: Annotated[str | None, Option(help=_PROMPTS)] = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each prompt.")] = False,
    **_: Any,
) -> None:
    """Answer prompts, with or without a drafter."""
    streams = prompt is not None and prompts is None and not as_json
    generations = api.generate(
        target,
        drafter,
        prompt=prompt,
        prompts=_sources(context, [prompts])[0] if prompts else None,
        on_text=(lambda text: print(text, end="", flush=True)) if streams else None,
        **given(context, decoding_flags, sampling_flags, runtime_flags),
    )
    if as_json:
        print("\n".join(json.dumps(asdict(generation)) for generation in generations))
    else:
        print("" if streams else "\n\n".join(generation.text for generation in generations))


@app.command("eval")
@with_flags(decoding_flags, sampling_flags, reading_flags, runtime_flags)
def evaluate(
    context: typer.Context,
    drafter: Annotated[str, Option(help=_DRAFTER)],
    out: Annotated[Path, Option(help="The folder for the report.")],
    target: Target = None,
    prompts: SomePrompts = None,
    rows: Annotated[int | None, Option(help="Measure a seeded sample of this many prompts.")] = None,
    timed_rows: Annotated[int, Option(help="Time this many of them.")] = EvalSettings().timed_rows,
    batch_sizes: Annotated[str, Option(help="Also project the speed at these sizes; '' for none.")] = _SIZES,
    no_text: NoText = False,
    **_: Any,
) -> None:
    """Measure a drafter: how much is accepted, how fast it is, and whether the output is unchanged."""
    options = given(context, decoding_flags, sampling_flags, runtime_flags) | {"rows": rows, "timed_rows": timed_rows}
    sources, sizes = _sources(context, prompts), _numbers(batch_sizes)
    api.evaluate(target, drafter, out=out, prompts=sources, batch_sizes=sizes, keep_text=not no_text, **options)
    _print_verdict(out)


@app.command()
@with_flags(sampling_flags, reading_flags, runtime_flags)
def plan(
    context: typer.Context,
    target: Annotated[str, Option(metavar="MODEL", help="The model to speed up: a Hub id or a folder.")],
    draft: Annotated[str | None, Option(metavar="MODEL", help="A small model of its family, to try too.")] = None,
    prompts: SomePrompts = None,
    rows: Annotated[int, Option(help="Measure a seeded sample of this many prompts.")] = EvalSettings().tuning_rows,
    batch_size: Annotated[int, Option(help="The batch size that you will serve at.")] = 1,
    batch_sizes: Annotated[str, Option(help="Also time the target at these.")] = _SIZES,
    **_: Any,
) -> None:
    """Say whether a drafter would pay on this hardware, and which to train. It takes minutes, and trains nothing."""
    options = given(context, sampling_flags, runtime_flags) | {"batch_size": batch_size}
    sources, sizes = _sources(context, prompts), _numbers(batch_sizes)
    result = api.plan(target, draft=draft, prompts=sources, rows=rows, batch_sizes=sizes, **options)
    from draftsmith.commands.plan import plan_text

    _show(plan_text(result))
    if result["command"]:
        print(f"\nNext: {result['command']}")


@app.command()
@with_flags(sampling_flags, reading_flags, runtime_flags)
def tune(
    context: typer.Context,
    drafter: Annotated[str, Option(help=_DRAFTER)],
    target: Target = None,
    prompts: SomePrompts = None,
    rows: Annotated[int, Option(help="Choose on this many prompts, or on half of them if that is fewer.")] = 24,
    timed_rows: Annotated[int, Option(help="Time each choice on this many others, or on two batches.")] = 6,
    batch_sizes: Annotated[str, Option(help="The sizes to find a policy for.")] = _SIZES,
    **_: Any,
) -> None:
    """Find the best policy for each batch size on this hardware, and store them with the drafter."""
    options = given(context, sampling_flags, runtime_flags) | {"rows": rows, "timed_rows": timed_rows}
    result = api.tune(target, drafter, prompts=_sources(context, prompts), batch_sizes=_numbers(batch_sizes), **options)
    from draftsmith.tune.policy_search import tuned_text

    _show(tuned_text(result))
    print(f"\n--policy {result['policy']}")


@app.command()
@with_flags(decoding_flags, sampling_flags, reading_flags, runtime_flags)
def compare(
    context: typer.Context,
    drafters: Annotated[list[str], typer.Argument(help="Drafters to measure; or reports, or the runs that hold them.")],
    target: Target = None,
    out: Annotated[Path | None, Option(help="A folder for comparison.json and comparison.md.")] = None,
    prompts: SomePrompts = None,
    rows: Annotated[int | None, Option(help="Measure a seeded sample of this many prompts.")] = None,
    timed_rows: Annotated[int, Option(help="Time this many of them.")] = EvalSettings().timed_rows,
    **_: Any,
) -> None:
    """Rank drafters on the same prompts and baseline, and say which differences are within noise."""
    options = given(context, decoding_flags, sampling_flags, runtime_flags) | {"rows": rows, "timed_rows": timed_rows}
    result = api.compare(drafters, target=target, out=out, prompts=_sources(context, prompts), **options)
    from draftsmith.commands.compare import comparison_text

    _show(comparison_text(result))


@app.command()
@with_flags(runtime_flags)
def export(
    context: typer.Context,
    drafter: Annotated[str, typer.Argument(help="A run's drafter, an export, or one that another tool made.")],
    format: Annotated[str, Option(help=f"One of {', '.join(get_args(ExportFormat))}.")],
    out: Annotated[Path, Option(help="A new or empty folder.")],
    target: Target = None,
    **_: Any,
) -> None:
    """Write a drafter in a serving engine's layout, and print the command that serves it."""
    print(api.export_drafter(drafter, format=format, out=out, target=target, **given(context, runtime_flags)))


@app.command()
def publish(
    folder: Annotated[Path, typer.Argument(help="A run's drafter, or any export.")],
    repo: Annotated[str, Option(metavar="OWNER/NAME", help="The repository on the Hugging Face Hub.")],
    public: Annotated[bool, Option("--public", help="Let anyone see it. Default: private.")] = False,
    report: Annotated[Path | None, Option(help="The report that the card quotes. Default: the run's own.")] = None,
    as_dataset: Annotated[
        bool, Option("--as-dataset", help="FOLDER is a corpus. Upload it, with its prompts and replies.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the files and the card, and send nothing.")] = False,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="For the target's config.")] = False,
) -> None:
    """Upload a drafter to the Hugging Face Hub, with a model card."""
    print(
        api.publish(
            folder,
            repo=repo,
            public=public,
            report=report,
            as_dataset=as_dataset,
            dry_run=dry_run,
            trust_remote_code=trust_remote_code,
        )
    )


@app.command("prompts")
@with_flags(reading_flags)
def show_prompts(context: typer.Context, file: Annotated[str, typer.Argument(help=_PROMPTS)], **_: Any) -> None:
    """Show the conversations that Draftsmith reads from a file, a line of JSON each."""
    print_prompts(PromptSource(**_sources(context, [file])[0]))


@app.command()
def recipes(name: Annotated[str | None, typer.Argument(help="Print this one, to copy and edit.")] = None) -> None:
    """List the built-in recipes."""
    if name is None:
        print("\n".join(f"{known:19}{description}" for known, description in api.list_recipes().items()))
    elif path := built_in_recipes().get(name):
        print(path.read_text(encoding="utf-8"), end="")
    else:
        raise DraftsmithError(f"There is no recipe {name!r}. The built-in ones are {', '.join(built_in_recipes())}.")


def _sources(context: typer.Context, paths: list[str] | None) -> list[dict[str, Any]]:
    return [{"path": path, **given(context, reading_flags)} for path in paths or ()]


def _numbers(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not all(word.isdecimal() for word in words):
        raise DraftsmithError(f"--batch-sizes {text}: write whole numbers, such as {_SIZES}.")
    return list(map(int, words))


def _show(markdown: str) -> None:
    """Laid out on a terminal, and as it is for a file."""
    if sys.stdout.isatty():
        Console().print(Markdown(markdown))
    else:
        print(markdown, end="")


def _print_verdict(folder: Path) -> None:
    from draftsmith.report.files import read_report, verdict

    if _is_first_process():
        print("\n".join(read_report(folder, verdict)))


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


class _Stderr(logging.Handler):
    """Looks up stderr at each message, because a progress bar swaps it for one that keeps the bar whole."""

    def emit(self, record: logging.LogRecord) -> None:
        print(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), file=sys.stderr)


def main(*command: str) -> None:
    """The launch scripts name their command; `draftsmith` takes it from the command line."""
    logger = logging.getLogger("draftsmith")
    logger.handlers = [_Stderr()]
    logger.setLevel(logging.INFO if _is_first_process() else logging.ERROR)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app([*command, *sys.argv[1:]], prog_name="draftsmith")
    except DraftsmithError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
