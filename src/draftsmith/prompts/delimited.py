"""CSV and its relatives, as spreadsheets save them and people type them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from draftsmith.prompts.header import HEADER_SEARCH_ROWS, Records, count_filled, find_header, table_rows
from draftsmith.prompts.rows import MAX_ROW_CHARACTERS, BadRow, Rows, bounded_lines, too_long

DELIMITERS = {"csv": ",", "semicolon": ";", "tsv": "\t", "pipe": "|"}
# A table of one column has no delimiter, so its commas are text. Decoding never gives this character.
NO_DELIMITER = "\ud800"


def delimited_rows(name: str, text: TextIO, head: str, column: str | None, delimiter: str | None) -> Rows:
    delimiter = delimiter or _choose_delimiter(head, column)
    rows = _sample(head, delimiter)
    header = rows[find_header(rows, column) or 0] if rows else []
    # Spaces after the delimiter are padding only if the header has them too.
    padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:] if cell)
    return table_rows(name, _records(text, delimiter, padded), column, delimiter)


def looks_like_table(head: str, column: str | None) -> bool:
    """For a file whose name does not say: a header with a known name, or bare words over even rows."""
    rows = _sample(head, _choose_delimiter(head, column))
    index = find_header(rows, column)
    header, *body = [cells for cells in rows[index or 0 :] if count_filled(cells)] or [[]]
    if len(header) == 1:
        return index == 0 and bool(body)
    even = [len(cells) == len(header) for cells in body]
    bare_words = all(re.fullmatch(r"\w+", cell) for cell in header)
    if index is None:
        return bare_words and bool(even) and all(even)
    return bare_words or sum(even) > len(even) / 2


def _choose_delimiter(head: str, column: str | None) -> str:
    samples = {delimiter: _sample(head, delimiter) for delimiter in (NO_DELIMITER, *DELIMITERS.values())}
    headers = {
        delimiter: len(rows[index])
        for delimiter, rows in samples.items()
        if (index := find_header(rows, column)) is not None
    }
    if headers:
        return max(headers, key=headers.__getitem__)
    # Without a known header: whichever splits most rows into the same number of cells, and the first too.
    for delimiter in "\t,;|":
        widths = [len(cells) for cells in samples[delimiter] if cells]
        if widths and widths[0] > 1 and widths.count(widths[0]) > 0.8 * len(widths):
            return delimiter
    return NO_DELIMITER


def _sample(head: str, delimiter: str) -> list[list[str]]:
    records = islice(_records(io.StringIO(head, newline=""), delimiter, padded=False), HEADER_SEARCH_ROWS)
    return [[] if isinstance(cells, BadRow) else cells for _, cells in records]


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
            if (
                delimiter in ("\t", NO_DELIMITER)
                and reader.line_num == start
                and "expected after" in str(error)
            ):
                # Such files are often written with no quoting at all: "Hamlet" is by whom?
                yield start, latest.rstrip("\r\n").split(delimiter)
            else:
                mend = f'close the cell, and write a " inside it as "" (it runs to line {reader.line_num})'
                yield start, BadRow("unbalanced quotes", mend)
