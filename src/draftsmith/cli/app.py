"""The commands. Each calls a public function, and prints results to stdout and everything else to stderr."""

import json
import logging
import os
import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.markdown import Markdown

from draftsmith import api
from draftsmith.cli.flags import Keywords, with_flags
from draftsmith.config import options
from draftsmith.config.loader import built_in_recipes
from draftsmith.errors import DraftsmithError
from draftsmith.prompts import PromptSource, print_prompts
from draftsmith.utils import launcher

app = typer.Typer(
    help="Train drafters for speculative decoding, and measure that they speed a model up without changing its output."
    "\n\nTo start: draftsmith run --recipe quickstart",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command("run", short_help="Train a drafter, and report on it.")
@with_flags(options.RunOptions)
def run(keywords: Keywords) -> None:
    """Have the target write a training corpus, train a drafter on it, and report how much faster decoding is.

    Run the same command again to go on after an interruption.
    """
    folder = api.run(**keywords)
    if not keywords.get("dry_run") and launcher.rank() == 0:
        _print_verdict(folder)
        drafter = shlex.quote(str(folder / "drafter"))
        print(f"Try it: draftsmith generate --drafter {drafter} --prompt 'Why is the sky blue?'")


@app.command("corpus")
@with_flags(options.CorpusOptions)
def corpus(keywords: Keywords) -> None:
    """Like run, but stop once the training corpus is written."""
    api.build_corpus(**keywords)


@app.command("train")
@with_flags(options.RunOptions)
def train(keywords: Keywords) -> None:
    """Like run, but stop before the report."""
    api.train_drafter(**keywords)


@app.command("download")
@with_flags(options.RunOptions)
def download(keywords: Keywords) -> None:
    """Fetch a run's models and data, so that it works offline."""
    api.download(**keywords)


@app.command("generate")
@with_flags(options.GenerateOptions)
def generate(
    keywords: Keywords,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each prompt.")] = False,
) -> None:
    """Answer prompts, with or without a drafter."""
    if "prompt" in keywords and not as_json:
        api.generate(on_text=lambda text: print(text, end="", flush=True), **keywords)
        print()
    elif as_json:
        print("\n".join(json.dumps(asdict(generation)) for generation in api.generate(**keywords)))
    else:
        print("\n\n".join(generation.text for generation in api.generate(**keywords)))


@app.command("eval", short_help="Measure a drafter, and write a report.")
@with_flags(options.EvalOptions)
def evaluate(keywords: Keywords) -> None:
    """Measure how many of a drafter's tokens are accepted, how fast it is, and whether the output is unchanged."""
    api.evaluate(**keywords)
    if launcher.rank() == 0:
        _print_verdict(keywords["out"])


@app.command("plan", short_help="Say whether to train a drafter, and which.")
@with_flags(options.PlanOptions)
def plan(keywords: Keywords) -> None:
    """Estimate what each kind of drafter would gain on this hardware. This takes minutes, and trains nothing."""
    result = api.plan(**keywords)
    from draftsmith.commands.plan import plan_text

    _print_markdown(plan_text(result))
    if result["command"]:
        print(f"\nNext: {result['command']}")


@app.command("tune", short_help="Find a drafter's fastest policy on this hardware.")
@with_flags(options.TuneOptions)
def tune(keywords: Keywords) -> None:
    """Find the fastest policy for each batch size in Draftsmith's engine, on this hardware.

    They are stored with the drafter if it is a local folder that Draftsmith wrote.
    A policy says how many tokens the drafter proposes in each round, and whether as a chain or a tree.
    """
    result = api.tune(**keywords)
    from draftsmith.commands.tune import tuned_text

    _print_markdown(tuned_text(result))
    print(f"\n--policy {result['policy']}")


@app.command("compare", short_help="Rank drafters, or their reports.")
@with_flags(options.CompareOptions, argument="drafters")
def compare(keywords: Keywords) -> None:
    """Rank drafters on the same prompts and baseline, and say which differences are within noise."""
    result = api.compare(**keywords)
    from draftsmith.commands.compare import comparison_text

    _print_markdown(comparison_text(result))


@app.command("export", short_help="Convert a drafter for vLLM, SGLang or another engine.")
@with_flags(options.ExportOptions, argument="drafter", hidden=("device", "dtype"))  # Exports run on the CPU.
def export(keywords: Keywords) -> None:
    """Write a drafter in a serving engine's format, and print the command that serves it."""
    print(api.export_drafter(**keywords))


@app.command("publish", short_help="Upload a drafter to the Hugging Face Hub.")
@with_flags(options.PublishOptions, argument="folder")
def publish(keywords: Keywords) -> None:
    """Upload a drafter to the Hugging Face Hub, with a model card."""
    print(api.publish(**keywords))


@app.command("prompts", short_help="Show how a prompt file is read.")
@with_flags(PromptSource, argument="path")
def prompts(keywords: Keywords) -> None:
    """Print the conversations that Draftsmith reads from a prompt file, as a line of JSON each."""
    print_prompts(PromptSource(**keywords))


@app.command("recipes")
def recipes(name: Annotated[str | None, typer.Argument(help="Print this recipe, to copy and edit.")] = None) -> None:
    """List the built-in recipes, or print one."""
    paths = built_in_recipes()
    if name is None:
        print("\n".join(f"{known:19}{description}" for known, description in api.list_recipes().items()))
    elif name in paths:
        print(paths[name].read_text(encoding="utf-8"), end="")
    else:
        raise DraftsmithError(f"There is no recipe {name!r}. The built-in ones are {', '.join(paths)}.")


def _print_markdown(markdown: str) -> None:
    if sys.stdout.isatty():
        Console().print(Markdown(markdown))
    else:
        print(markdown, end="")


def _print_verdict(folder: Path) -> None:
    from draftsmith.report.files import read_report
    from draftsmith.report.text import verdict

    print("\n".join(verdict(read_report(folder))))


class _StderrHandler(logging.Handler):
    """stderr is looked up for each message, because a progress bar replaces it with one that keeps the bar whole."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


def main(*command: str) -> None:
    """A launch script passes the name of its command. `draftsmith` itself takes that from the command line."""
    logger = logging.getLogger("draftsmith")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO if launcher.rank() == 0 else logging.ERROR)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app([*command, *sys.argv[1:]], prog_name="draftsmith")
    except DraftsmithError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
