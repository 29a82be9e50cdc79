"""The commands. Each calls a public function, and prints results to stdout and everything else to stderr."""

import json
import logging
import os
import shlex
import sys
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.markdown import Markdown

from draftsmith import api
from draftsmith.cli.flags import Keywords, check_repeated_flags, with_flags
from draftsmith.config import options
from draftsmith.config.loader import built_in_recipes, validated
from draftsmith.engine.policy import parse_schedule
from draftsmith.errors import DraftsmithError
from draftsmith.prompts import PromptSource, print_prompts
from draftsmith.utils import launcher
from draftsmith.utils.terminal import printable, signs_of_life, write_line
from draftsmith.utils.version import VERSION

app = typer.Typer(
    help="Train drafters for speculative decoding, and measure that they speed a model up without changing its output."
    "\n\nTo start: draftsmith run --target MODEL --engine vllm --budget 4h",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _examples(*commands: str) -> str:
    """A paragraph that begins with a backspace is not wrapped again."""
    return "\b\nExamples:\n" + "\n".join(f"  draftsmith {command}" for command in commands)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"draftsmith {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(
    "run",
    short_help="Train a drafter, and report on it.",
    epilog=_examples(
        "run --target MODEL --prompts traffic.jsonl --engine vllm --budget 4h",
        "run --target MODEL --budget 4h --dry-run --hardware 1xH100",
        "run --extend --budget 8h",
    ),
)
@with_flags(options.RunOptions)
def run(
    keywords: Keywords,
    as_json: Annotated[bool, typer.Option("--json", help="With --dry-run, print the sizes and the estimate.")] = False,
) -> None:
    """Have the target write a training corpus, train a drafter on it, and report how much faster decoding is.

    Run the same command again to go on after an interruption.
    """
    if as_json:
        if not keywords.get("dry_run"):
            raise DraftsmithError("--json prints what a run would do. Pass --dry-run too.")
        print(json.dumps(api.estimate(**keywords), indent=2))
        return
    folder = api.run(**keywords)
    if not keywords.get("dry_run") and launcher.rank() == 0:
        _print_verdict(folder)
        drafter = shlex.quote(str(folder / "drafter"))
        print(_for_stdout(f"Try it: draftsmith generate --drafter {drafter} --prompt 'Why is the sky blue?'"))
        _print_serve_command(folder)


@app.command("corpus", epilog=_examples("corpus --recipe eagle3 --prompts traffic.jsonl --part 0/8"))
@with_flags(options.CorpusOptions)
def corpus(keywords: Keywords) -> None:
    """Like run, but stop once the training corpus is written."""
    api.build_corpus(**keywords)


@app.command("train", epilog=_examples("train --recipe dflash --corpus runs/eagle3/corpus"))
@with_flags(options.RunOptions)
def train(keywords: Keywords) -> None:
    """Like run, but stop before the report."""
    folder = api.train_drafter(**keywords)
    if not keywords.get("dry_run") and launcher.rank() == 0:
        _print_serve_command(folder)


@app.command("download", epilog=_examples("download --recipe large/eagle3"))
@with_flags(options.RunOptions)
def download(keywords: Keywords) -> None:
    """Fetch a run's models and data, so that it works offline."""
    api.download(**keywords)


@app.command("generate", epilog=_examples("generate --drafter runs/eagle3/drafter --prompt 'Why is the sky blue?'"))
@with_flags(options.GenerateOptions)
def generate(
    keywords: Keywords,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each prompt.")] = False,
) -> None:
    """Answer prompts, with or without a drafter."""
    if "prompt" in keywords and not as_json:
        api.generate(on_text=lambda text: print(_for_stdout(text), end="", flush=True), **keywords)
        print()
    elif as_json:
        print("\n".join(json.dumps(asdict(generation)) for generation in api.generate(**keywords)))
    else:
        print(_for_stdout("\n\n".join(generation.text for generation in api.generate(**keywords))))


@app.command(
    "eval",
    short_help="Measure a drafter or a running server, and write a report.",
    epilog=_examples(
        "eval --drafter runs/eagle3/drafter --policy tree:16 --out runs/tree-16",
        "eval --server http://localhost:8000 --prompts traffic.jsonl --concurrency 1,8 --out runs/served",
    ),
)
@with_flags(options.EvalOptions)
def evaluate(keywords: Keywords, check_flags: Annotated[bool, typer.Option(hidden=True)] = False) -> None:
    """Measure how many of a drafter's tokens are accepted, how fast it is, and whether the output is unchanged."""
    if not keywords.keys() & {"drafter", "server"}:
        raise DraftsmithError("Pass --drafter DRAFTER, or --server URL.")
    if check_flags:  # slurm/submit.sh asks this on the login node, before the drafter exists.
        if policy := validated(options.EvalOptions, keywords).policy:
            parse_schedule(policy)
        return
    api.evaluate(**keywords)
    if "server" in keywords:
        _print_markdown((keywords["out"] / "report.md").read_text(encoding="utf-8").partition("\n## How")[0])
    elif launcher.rank() == 0:
        _print_verdict(keywords["out"])


@app.command(
    "plan",
    short_help="Say whether to train a drafter, and which.",
    epilog=_examples("plan --target MODEL --prompts traffic.jsonl"),
)
@with_flags(options.PlanOptions)
def plan(keywords: Keywords) -> None:
    """Estimate what each kind of drafter would gain on this hardware. This takes minutes, and trains nothing."""
    result = api.plan(**keywords)
    from draftsmith.commands.plan import plan_text

    _print_markdown(plan_text(result))
    if result["command"]:
        print(_for_stdout(f"\nNext: {result['command']}"))


@app.command(
    "tune",
    short_help="Find a drafter's fastest policy on this hardware.",
    epilog=_examples("tune --drafter runs/eagle3/drafter --batch-sizes 1,8 --engine vllm"),
)
@with_flags(options.TuneOptions)
def tune(keywords: Keywords) -> None:
    """Find the fastest policy for each batch size in Draftsmith's engine, on this hardware.

    They are stored with the drafter if it is a local folder that Draftsmith wrote.
    With --engine only chains are tried, and that engine's export then drafts them.
    A policy says how many tokens the drafter proposes in each round, and whether as a chain or a tree.
    """
    result = api.tune(**keywords)
    from draftsmith.commands.tune import tuned_text

    _print_markdown(tuned_text(result))
    found = "" if result["drafter"] == str(keywords["drafter"]) else f"--drafter {result['drafter']} "
    print(f"\n{found}--policy {result['policy']}")


@app.command(
    "compare", short_help="Rank drafters, or their reports.", epilog=_examples("compare runs/eagle3/drafter lookup")
)
@with_flags(options.CompareOptions, argument="drafters")
def compare(keywords: Keywords) -> None:
    """Rank drafters on the same prompts and baseline, and say which differences are within noise."""
    result = api.compare(**keywords)
    from draftsmith.commands.compare import comparison_text

    _print_markdown(comparison_text(result))


@app.command(
    "export",
    short_help="Convert a drafter for vLLM, SGLang or another engine.",
    epilog=_examples("export runs/eagle3/drafter --format vllm --out eagle3-vllm"),
)
@with_flags(options.ExportOptions, argument="drafter", hidden=("device", "dtype"))  # Exports run on the CPU.
def export(keywords: Keywords) -> None:
    """Write a drafter in a serving engine's format, and print the command that serves it."""
    print(_for_stdout(api.export_drafter(**keywords)))


@app.command(
    "publish",
    short_help="Upload a drafter to the Hugging Face Hub.",
    epilog=_examples("publish runs/eagle3/drafter --repo OWNER/NAME --dry-run"),
)
@with_flags(options.PublishOptions, argument="folder")
def publish(keywords: Keywords) -> None:
    """Upload a drafter to the Hugging Face Hub, with a model card."""
    print(api.publish(**keywords))


@app.command(
    "prompts", short_help="Show how a prompt file is read.", epilog=_examples("prompts tickets.csv --column Question")
)
@with_flags(PromptSource, argument="path")
def prompts(keywords: Keywords) -> None:
    """Print the conversations that Draftsmith reads from a prompt file, as a line of JSON each."""
    print_prompts(PromptSource(**keywords))


@app.command("recipes", epilog=_examples("recipes eagle3"))
def recipes(name: Annotated[str | None, typer.Argument(help="Print this recipe, to copy and edit.")] = None) -> None:
    """List the built-in recipes, or print one."""
    paths = built_in_recipes()
    if name is None:
        print("\n".join(f"{known:19}{description}" for known, description in api.list_recipes().items()))
    elif name in paths:
        print(paths[name].read_text(encoding="utf-8"), end="")
    else:
        raise DraftsmithError(f"There is no recipe {name!r}. The built-in ones are {', '.join(paths)}.")


def _for_stdout(text: str) -> str:
    """A pipe gets the text as it is."""
    return printable(text) if sys.stdout.isatty() else text


def _print_markdown(markdown: str) -> None:
    if sys.stdout.isatty():
        Console().print(Markdown(markdown))
    else:
        print(markdown, end="")


def _print_verdict(folder: Path) -> None:
    from draftsmith.report.files import read_report
    from draftsmith.report.text import for_serving, training_gain, verdict

    report = read_report(folder)
    print(printable("\n".join([*verdict(report), *for_serving(report), *training_gain(report)])))


def _print_serve_command(folder: Path) -> None:
    from draftsmith.pipeline.run_export import stored_serve_command

    if command := stored_serve_command(folder):
        print(_for_stdout(f"Serve it:\n{command}"), end="")


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        write_line(prefix + record.getMessage())


def main(*command: str) -> None:
    """A launch script passes the name of its command. `draftsmith` itself takes that from the command line."""
    if sys.stderr is None:  # It was closed. The first file that we open must not get its descriptor.
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    logger = logging.getLogger("draftsmith")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO if launcher.rank() == 0 else logging.ERROR)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    is_log = not sys.stderr.isatty()
    if is_log:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        check_repeated_flags(sys.argv[1:])
        with signs_of_life() if is_log and launcher.rank() == 0 else nullcontext():
            app([*command, *sys.argv[1:]], prog_name="draftsmith")
    except DraftsmithError as error:
        write_line(f"error: {error}")
        sys.exit(2)
