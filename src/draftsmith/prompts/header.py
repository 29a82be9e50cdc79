"""Finds a table's header below any title rows, and names the cells of the other rows by it."""

import logging
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from typing import NamedTuple

from draftsmith.prompts.columns import RANKS, list_names, normalize_name
from draftsmith.prompts.rows import BadFile, BadRow, Row, Rows

logger = logging.getLogger(__name__)

HEADER_SEARCH_ROWS = 30
TITLE_WORDS = ("prompts", "questions", "queries")  # These are as likely to stand above a header as in it.


class Record(NamedTuple):
    """A record is a table's row before its cells have names. One that could not be parsed has an error instead."""

    line: int
    cells: list[str]
    error: BadRow | None = None


class NoHeader(BadFile):
    """No row names a column of prompts."""


def count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(rows: list[list[str]], column: str | None) -> int | None:
    """Return the index of the widest row that names a prompt column and has only a title or notes above it."""
    wanted = RANKS if column is None else {normalize_name(column), normalize_name(column.split(".")[0])}
    filled = [count_filled(cells) for cells in rows]
    scores: dict[int, tuple[int, bool]] = {}
    for index, cells in enumerate(rows):
        names = [name for name in (normalize_name(cell) for cell in cells if len(cell) < 200) if name in wanted]
        # Beside text, the number of a column is an id or a label. pandas names columns by numbers alone.
        is_position = column is not None and column.isdecimal() and int(column) <= len(cells)
        if not names or (is_position and not "".join(cells).isdecimal()):
            continue
        # A word such as "question" may be a value in some column, rather than the name of one.
        filled_above = max(filled[:index], default=0)
        is_data = filled_above > 0 and any(cell.strip().isdecimal() for cell in cells)
        if column is None:
            is_data |= filled_above >= max(2 if filled[index - 1] else 3, filled[index])
            is_data |= "prompt" not in names and any(map(_is_sentence, cells))
        if not is_data or (column is not None and not scores):
            scores[index] = (filled[index], names[0] not in TITLE_WORDS)
    return max(scores, key=scores.__getitem__, default=None)


def table_rows(
    name: str, records: Iterator[Record], column: str | None, delimiter: str | None = None, needs_header: bool = False
) -> Rows:
    """Yield each record as a dict. `delimiter` is given for text tables, where a wrong cell count means bad quoting."""
    records = dropwhile(lambda record: not record.error and not count_filled(record.cells), records)
    head = list(islice(records, HEADER_SEARCH_ROWS))
    if not head:
        return
    rows = [record.cells for record in head]
    if not any(map(count_filled, rows)):
        raise BadFile(str(head[0].error), head[0].line)
    index = find_header(rows, column)
    if index is None:
        header = None
        names = _names_without_header(name, rows, column, needs_header)
    else:
        header = rows[index]
        names = _column_names(head[index])
        if num_titles := sum(bool(count_filled(cells)) for cells in rows[:index]):
            logger.warning(f"{name}:{head[index].line}: This is the header. Rows left out above it: {num_titles}.")
        head = head[index + 1 :]
    first_short_line = None
    for line, cells, error in chain(head, records):
        if error:
            yield Row(line, error)
        elif delimiter and len(cells) > len(names) and count_filled(cells[len(names) :]):
            hint = f"Put quotes around text that has {delimiter!r}."
            yield Row(line, BadRow("The row has more cells than the header", hint))
        elif any(map(str.strip, cells)) and cells != header:  # Files joined with `cat` repeat the header.
            if len(cells) < len(names):
                first_short_line = first_short_line or line
                cells = cells + [""] * (len(names) - len(cells))
            yield Row(line, dict(zip(names, cells, strict=False)))
    if first_short_line and delimiter:
        logger.warning(
            f"{name}:{first_short_line}: The row has fewer cells than the header. The rest are read as empty."
        )


def _is_sentence(cell: str) -> bool:
    return len(cell.split(maxsplit=5)) > 4 or cell.rstrip().endswith(("?", "!", "\u3002", "\uff1f"))


def _column_names(header: Record) -> list[str]:
    names = [cell.strip() for cell in header.cells]
    while not names[-1]:
        names.pop()
    for name in names:
        if normalize_name(name) in RANKS and names.count(name) > 1:
            raise BadFile(
                f"Two columns are named {name!r}. Rename the one that does not hold the prompts.", header.line
            )
    return [name or f"column {number}" for number, name in enumerate(names, 1)]


def _names_without_header(name: str, rows: list[list[str]], column: str | None, needs_header: bool) -> list[str]:
    num_columns = max(map(len, rows))
    if column is not None and column.isdecimal() and 1 <= int(column) <= num_columns:
        return [str(number) for number in range(1, num_columns + 1)]
    widest = max(rows, key=count_filled)
    is_prose = num_columns == 1 and (_is_sentence(widest[0]) or widest[0].endswith("."))
    if column is None and is_prose and not needs_header:
        logger.warning(f"{name}: The table has no header, so its first row is read as a prompt: {widest[0]!r:.60}")
        return ["prompt"]
    missing = "prompt column" if column is None else f"column {column!r}"
    raise NoHeader(
        f"There is no {missing} among {list_names(widest)}. "
        "Name it with --column (by its number if there is no header), or pass --container text."
    )
