"""The commands. Each imports what it needs when it runs, so that `--help` answers at once."""

import sys
from typing import Annotated

import typer

from draftsmith.errors import DraftsmithError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def describe() -> None:
    """Train drafters for speculative decoding."""


@app.command()
def prompts(
    file: str,
    column: Annotated[str | None, typer.Option()] = None,
    encoding: Annotated[str | None, typer.Option()] = None,
    container: Annotated[str | None, typer.Option()] = None,
    skip_bad_rows: Annotated[bool, typer.Option("--skip-bad-rows")] = False,
) -> None:
    """Show the conversations that Draftsmith reads from a file."""
    from draftsmith.prompts import Source, print_prompts

    print_prompts(
        Source(path=file, column=column, encoding=encoding, container=container, skip_bad_rows=skip_bad_rows)
    )


def main() -> None:
    import logging

    logging.basicConfig(format="%(message)s")
    logging.getLogger("draftsmith").setLevel(logging.INFO)
    try:
        app()
    except DraftsmithError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
