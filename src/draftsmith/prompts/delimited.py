"""CSV and its relatives, as spreadsheets save them and people type them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from draftsmith.prompts.header import HEADER_SEARCH_ROWS, Records, count_filled, find_header, table_rows
from draftsmith.prompts.rows import MAX_ROW_CHARACTERS, BadRow, Rows, bounded_lines, too_long

# A table of one column has no delimiter, so its commas are text. Decoding never gives this character.
NO_DELIMITER = "\ud800"
DELIMITERS = {"column": NO_DELIMITER, "csv": ",", "semicolon": ";", "tsv": "\t", "pipe": "|"}


def delimited_rows(name: str, text: TextIO, head: str, column: str | None, delimiter: str) -> Rows:
    rows = _sample(head, delimiter, padded=False)
    header = rows[find_header(rows, column) or 0]
    # Spaces after the delimiter are padding only if the header has them too.
    padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:] if cell)
    return table_rows(name, _records(text, delimiter, padded), column, delimiter)


def tell_delimited(head: str, column: str | None) -> str:
    """The container whose delimiter gives the widest header or, failing any header, even rows."""
    samples = {container: _sample(head, delimiter) for container, delimiter in DELIMITERS.items()}
    scores = {}
    for container, rows in samples.items():
        if (index := find_header(rows, column)) is not None:
            is_even = _evenness(rows[index:]) >= 0.5
            if is_even or index == 0:
                scores[container] = (is_even, len(rows[index]))
    if scores:
        return max(scores, key=scores.__getitem__)
    for container in ("tsv", "csv", "semicolon", "pipe"):
        rows = _from_bare_words(samples[container]) or samples[container]
        if len(rows[0]) > 1 and _evenness(rows) > 0.8:
            return container
    return "column"


def looks_like_table(head: str, column: str | None, least_width: int = 1) -> bool:
    """For a file whose name does not say: a header with a known name, or bare words over even rows."""
    rows = _sample(head, DELIMITERS[tell_delimited(head, column)])
    if (index := find_header(rows, column)) is None:
        return _evenness(_from_bare_words(rows)) == 1
    if len(rows[index]) < 2:
        return index == 0 and least_width == 1 and len(rows) > 1
    are_names = not any(cell.endswith((".", "?")) for cell in rows[index])
    return _from_bare_words(rows) == rows or (are_names and _evenness(rows[index:]) > 0.5)


def _from_bare_words(rows: list[list[str]]) -> list[list[str]]:
    """The rows from an early one of several single words, which is what an unknown header looks like."""
    for index, cells in enumerate(rows[:5]):
        if len(cells) > 1 and all(re.fullmatch(r"\w*", cell) for cell in cells) and count_filled(cells) > 1:
            return rows[index:]
    return []


def _evenness(rows: list[list[str]]) -> float:
    """The share of the rows below the first that have as many cells as it."""
    even = [len(cells) == len(rows[0]) for cells in rows[1:] if count_filled(cells)]
    return sum(even) / max(1, len(even))


def _sample(head: str, delimiter: str, padded: bool = True) -> list[list[str]]:
    records = islice(_records(io.StringIO(head, newline=""), delimiter, padded), HEADER_SEARCH_ROWS)
    return [[] if isinstance(cells, BadRow) else cells for _, cells in records] or [[]]


def _records(text: TextIO, delimiter: str, padded: bool) -> Records:
    """Each record's first line and cells."""
    start, size, latest = 1, 0, ""

    def lines() -> Iterator[str]:
        nonlocal size, latest
        for latest in bounded_lines(text):
            size += len(latest)
            if size > MAX_ROW_CHARACTERS:
                raise too_long(start)
            yield latest

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=padded, strict=True)
    while True:
        start, size = reader.line_num + 1, 0
        try:
            yield start, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            stray_quote = reader.line_num == start and "expected after" in str(error)
            if stray_quote and delimiter in ("\t", NO_DELIMITER):
                # Such files are often written with no quoting at all: "Hamlet" is by whom?
                yield start, latest.rstrip("\r\n").split(delimiter)
            else:
                mend = f'close the cell, and write a " inside it as "" (it runs to line {reader.line_num})'
                yield start, BadRow("unbalanced quotes", mend)
