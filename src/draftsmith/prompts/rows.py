"""What a container hands to the reader: numbered rows, within limits."""

import json
from collections.abc import Iterator
from typing import Any, TextIO

from draftsmith.errors import DraftsmithError

MAX_ROW_CHARACTERS = 32_000_000
MAX_NESTING = 100
MAX_EXPANSION = 200
FREE_EXPANSION_BYTES = 256_000_000

# A place (usually a line number) and the row there. A broken row is yielded as a BadRow, not raised, so that
# the container can go on to the next one.
Rows = Iterator[tuple[int | str, Any]]


class BadRow(Exception):
    """A row that cannot be used. The summary counts rows by `reason`, so particulars go in `mend`."""

    def __init__(self, reason: str, mend: str) -> None:
        super().__init__(f"{reason}: {mend}")
        self.reason = reason


class BadFile(DraftsmithError):
    """A fault that skipping a row would not get past. The reader puts the file's name in front."""

    def __init__(self, message: str, place: int | str | None = None) -> None:
        super().__init__(message)
        self.place = place

    def within(self, name: str) -> DraftsmithError:
        return DraftsmithError(f"{name}:{self.place}: {self}" if self.place else f"{name}: {self}")


def too_long(place: int | None = None) -> BadFile:
    return BadFile(f"a row is over the limit of {MAX_ROW_CHARACTERS:,} characters: split or remove it", place)


def too_deep() -> BadRow:
    return BadRow("nested too deeply", f"flatten it to the limit of {MAX_NESTING} levels")


def check_expansion(packed: int, unpacked: int) -> None:
    if unpacked > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * packed):
        raise BadFile(
            f"it decompresses to over the limit of {MAX_EXPANSION} times its size: "
            "if that is meant, save it uncompressed, as JSON Lines or CSV"
        )


def bounded_lines(text: TextIO) -> Iterator[str]:
    """Lines with their ends. Unlike `str.splitlines`, only CR and LF end one."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(number)
        yield line


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise BadRow("invalid JSON", describe_json_error(error)) from None


def describe_json_error(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "a number has thousands of digits; put it in quotes"
    near = error.doc[max(0, error.pos - 25) : error.pos + 25].strip()
    return (
        f"{error.msg.removesuffix(' at')} near {near!r}; "
        "complete the row if it was cut off, and remove any comment, stray comma or single quotes"
    )
