"""Finds a table's header under whatever stands above it, and names the cells below by it."""

import logging
from collections.abc import Iterator
from itertools import chain, dropwhile, islice

from draftsmith.prompts.columns import RANKS, list_names, plain_name
from draftsmith.prompts.rows import BadFile, BadRow, Rows

logger = logging.getLogger(__name__)

HEADER_SEARCH_ROWS = 30
TITLES = ("prompts", "questions", "queries")  # As likely above a header as in it.
Records = Iterator[tuple[int, list[str] | BadRow]]


class NoHeader(BadFile):
    """No row names a column of prompts."""


def count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(rows: list[list[str]], column: str | None) -> int | None:
    """The index of the widest row that names a prompt column, with only a title or notes above it."""
    wanted = RANKS if column is None else {plain_name(column), plain_name(column.split(".")[0])}
    widths = [count_filled(cells) for cells in rows]
    candidates: list[tuple[int, bool, int]] = []
    for index, cells in enumerate(rows):
        names = [name for cell in cells if len(cell) < 200 and (name := plain_name(cell)) in wanted]
        if not names:
            continue
        # "question" may be a value in some column rather than the name of one.
        above = max(widths[:index], default=0)
        is_data = above > 0 and any(cell.strip().isdecimal() for cell in cells)
        if column is None:
            is_data |= above >= max(2 if widths[index - 1] else 3, widths[index])
            is_data |= "prompt" not in names and any(map(_is_sentence, cells))
        if is_data and (candidates or column is None):
            continue
        candidates.append((-widths[index], names[0] in TITLES, index))
    return min(candidates)[-1] if candidates else None


def table_rows(
    name: str, records: Records, column: str | None, delimiter: str | None = None, needs_header: bool = False
) -> Rows:
    """`delimiter` is given for text tables, where a wrong count of cells means that the quoting is wrong."""
    records = dropwhile(lambda record: isinstance(record[1], list) and not count_filled(record[1]), records)
    head = list(islice(records, HEADER_SEARCH_ROWS))
    rows = [[] if isinstance(cells, BadRow) else cells for _, cells in head]
    if not any(map(count_filled, rows)):
        if head:
            raise BadFile(str(head[0][1]), head[0][0])
        return
    index = find_header(rows, column)
    if index is None:
        names, index = _names_without_header(name, rows, column, needs_header), -1
    else:
        names = _column_names(rows[index], head[index][0])
        if titles := sum(bool(count_filled(cells)) for cells in rows[:index]):
            logger.warning(f"{name}:{head[index][0]}: the header; rows left out above it: {titles}")
    first_short = None
    for line, cells in chain(head[index + 1 :], records):
        if isinstance(cells, BadRow):
            yield line, cells
        elif delimiter and len(cells) > len(names) and count_filled(cells[len(names) :]):
            yield line, BadRow("more cells than the header", f"put quotes around text that has {delimiter!r}")
        elif any(map(str.strip, cells)) and (index < 0 or cells != rows[index]):  # Joined files repeat it.
            if len(cells) < len(names):
                first_short = first_short or line
                cells = cells + [""] * (len(names) - len(cells))
            yield line, dict(zip(names, cells, strict=False))
    if first_short and delimiter:
        logger.warning(f"{name}:{first_short}: fewer cells than the header; the rest are read as empty")


def _is_sentence(cell: str) -> bool:
    return len(cell.split(maxsplit=5)) > 4 or cell.rstrip().endswith(("?", "!", "\u3002", "\uff1f"))


def _column_names(cells: list[str], line: int) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    for name in names:
        if plain_name(name) in RANKS and names.count(name) > 1:
            raise BadFile(f"two columns are named {name!r}: rename the one without the prompts", line)
    return [name or f"column {number}" for number, name in enumerate(names, 1)]


def _names_without_header(name: str, rows: list[list[str]], column: str | None, needs_header: bool) -> list[str]:
    width = max(map(len, rows))
    if column is not None and column.isdecimal() and 1 <= int(column) <= width:
        return [str(number) for number in range(1, width + 1)]
    widest = max(rows, key=count_filled)
    if column is None and width == 1 and (_is_sentence(widest[0]) or widest[0].endswith(".")) and not needs_header:
        logger.warning(f"{name}: no header; the first row is read as a prompt: {widest[0]!r:.60}")
        return ["prompt"]
    raise NoHeader(
        f"no {'prompt column' if column is None else f'column {column!r}'} among {list_names(widest)}: "
        "name it with --column (by its number if there is no header), or pass --container text"
    )
