"""Reads CSV and its relatives, as spreadsheets save them and people type them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from draftsmith.prompts.header import HEADER_SEARCH_ROWS, Record, count_filled, find_header, table_rows
from draftsmith.prompts.rows import MAX_ROW_CHARACTERS, BadRow, Rows, bounded_lines, too_long

# A table of one column has no delimiter, so its commas are text. Decoding never produces this character.
NO_DELIMITER = "\ud800"
DELIMITERS = {"column": NO_DELIMITER, "csv": ",", "semicolon": ";", "tsv": "\t", "pipe": "|"}


def delimited_rows(name: str, text: TextIO, head: str, column: str | None, delimiter: str) -> Rows:
    rows = _first_rows(head, delimiter, padded=False)
    header = rows[find_header(rows, column) or 0]
    # Spaces after the delimiter are padding only if the header has them too.
    padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:] if cell)
    return table_rows(name, _records(text, delimiter, padded), column, delimiter)


def detect_table_format(head: str, column: str | None) -> str:
    """Return the format whose delimiter gives the widest header or, where there is no header, rows of even length.

    `csv.Sniffer` and CleverCSV know no column names, and prose misleads them in about one table of prompts in five.
    """
    parsed = {name: _first_rows(head, delimiter) for name, delimiter in DELIMITERS.items()}
    scores = {}
    for name, rows in parsed.items():
        index = find_header(rows, column)
        if index is not None:
            is_even = _evenness(rows[index:]) >= 0.5
            if is_even or index == 0:
                scores[name] = (is_even, len(rows[index]))
    if scores:
        return max(scores, key=scores.__getitem__)
    for name in ("tsv", "csv", "semicolon", "pipe"):
        rows = _from_unknown_header(parsed[name]) or parsed[name]
        if len(rows[0]) > 1 and _evenness(rows) > 0.8:
            return name
    return "column"


def looks_like_table(head: str, column: str | None, allow_one_column: bool) -> bool:
    """Return whether the text has a header with a known name, or an unknown header over rows of even length."""
    rows = _first_rows(head, DELIMITERS[detect_table_format(head, column)])
    index = find_header(rows, column)
    if index is None:
        return _evenness(_from_unknown_header(rows)) == 1
    if len(rows[index]) < 2:
        return allow_one_column and index == 0 and len(rows) > 1
    are_names = not any(cell.endswith((".", "?")) for cell in rows[index])
    return _from_unknown_header(rows) == rows or (are_names and _evenness(rows[index:]) > 0.5)


def _from_unknown_header(rows: list[list[str]]) -> list[list[str]]:
    """Return the rows from an early one that consists of several single words, or none if there is no such row."""
    for index, cells in enumerate(rows[:5]):
        if count_filled(cells) > 1 and all(re.fullmatch(r"\w*", cell) for cell in cells):
            return rows[index:]
    return []


def _evenness(rows: list[list[str]]) -> float:
    """Return the share of the rows below the first that have as many cells as the first."""
    are_even = [len(cells) == len(rows[0]) for cells in rows[1:] if count_filled(cells)]
    return sum(are_even) / max(1, len(are_even))


def _first_rows(head: str, delimiter: str, padded: bool = True) -> list[list[str]]:
    records = _records(io.StringIO(head, newline=""), delimiter, padded)
    return [record.cells for record in islice(records, HEADER_SEARCH_ROWS)] or [[]]


def _records(text: TextIO, delimiter: str, padded: bool) -> Iterator[Record]:
    first_line = 1
    record_characters = 0
    latest_line = ""

    def lines() -> Iterator[str]:
        nonlocal record_characters, latest_line
        for latest_line in bounded_lines(text):
            record_characters += len(latest_line)
            if record_characters > MAX_ROW_CHARACTERS:
                raise too_long(first_line)
            yield latest_line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=padded, strict=True)
    while True:
        first_line = reader.line_num + 1
        record_characters = 0
        try:
            yield Record(first_line, next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            has_stray_quote = reader.line_num == first_line and "expected after" in str(error)
            if has_stray_quote and delimiter in ("\t", NO_DELIMITER):
                # Such files are often written with no quoting at all, as in: "Hamlet" is by whom?
                yield Record(first_line, latest_line.rstrip("\r\n").split(delimiter))
            else:
                hint = f'Close the cell, which runs to line {reader.line_num}, and write a " inside it as "".'
                yield Record(first_line, [], BadRow("The quotes are unbalanced", hint))
