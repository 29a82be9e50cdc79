"""The rows that every file format yields, the errors that reading them raises, and the limits on their size."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from draftsmith.errors import DraftsmithError

MAX_ROW_CHARACTERS = 32_000_000
MAX_ROW_VALUES = 1_000_000
MAX_NESTING = 100
MAX_EXPANSION = 200
FREE_EXPANSION_BYTES = 256_000_000
BLANK = " \t\r\n\ufeff"  # Files joined with `cat` keep their byte-order marks.


class Row(NamedTuple):
    """The location is usually a line number. A broken row's value is a BadRow, so that reading can go on after it."""

    location: int | str
    value: Any


Rows = Iterator[Row]


class BadRow(Exception):
    """A row cannot be used. Skipped rows are counted by `reason`, so the particulars belong in `hint`."""

    def __init__(self, reason: str, hint: str) -> None:
        super().__init__(f"{reason}. {hint}")
        self.reason = reason


class NotAGeneration(BadRow):
    """A line of a log that asks for no text. It is always skipped, and counted under `reason`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, "")


class BadFile(DraftsmithError):
    """Skipping a row would not get past this error. The reader puts the file's name in front of the message."""

    def __init__(self, message: str, location: int | str | None = None) -> None:
        super().__init__(message)
        self.location = location


def too_long(line: int | str | None = None) -> BadFile:
    return BadFile(f"A row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split or remove it.", line)


def too_many_values(line: int | str | None = None) -> BadFile:
    return BadFile(f"A row is over the limit of {MAX_ROW_VALUES:,} values. Split or remove it.", line)


def check_num_values(json_text: str, line: int | None = None) -> None:
    """An empty object is three characters of text, and seventy bytes once it is parsed."""
    if len(json_text) > MAX_ROW_VALUES and _count_values(json_text) > MAX_ROW_VALUES:
        without_strings = re.sub(r'"(?:[^"\\]++|\\.)*+"?', "", json_text)
        if _count_values(without_strings) > MAX_ROW_VALUES:
            raise too_many_values(line)


def _count_values(json_text: str) -> int:
    return sum(map(json_text.count, ",[{"))


def too_deep() -> BadRow:
    return BadRow("The row is nested too deeply", f"Flatten it to the limit of {MAX_NESTING} levels.")


def invalid_json(error: ValueError) -> BadRow:
    if not isinstance(error, json.JSONDecodeError):
        return BadRow("The JSON is invalid", "A number has thousands of digits, so put it in quotes.")
    excerpt = error.doc[max(0, error.pos - 25) : error.pos + 25].strip()
    return BadRow(
        "The JSON is invalid",
        f"The parser reports {error.msg.removesuffix(' at')!r} near {excerpt!r}. "
        "Complete the row if it was cut off, and remove any comment, stray comma or single quotes.",
    )


def check_expansion(compressed_bytes: int, decompressed_bytes: int) -> None:
    if decompressed_bytes > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * compressed_bytes):
        raise BadFile(
            f"The file decompresses to over the limit of {MAX_EXPANSION} times its size. "
            "If that is intended, save it uncompressed, as JSON Lines or CSV."
        )


def bounded_lines(text: TextIO) -> Iterator[str]:
    """Yield lines with their line endings. Unlike in `str.splitlines`, only CR and LF end a line."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(number)
        yield line


def parse_json(text: str, line: int | None = None) -> Any:
    check_num_values(text, line)
    try:
        return json.loads(text)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise invalid_json(error) from None
