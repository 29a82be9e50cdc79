"""Reads the rows of an xlsx workbook, from every visible sheet that has a prompt column."""

import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from datetime import datetime
from typing import IO, Any

from draftsmith.prompts.header import NoHeader, Record, table_rows
from draftsmith.prompts.rows import BadFile, Row, Rows, check_expansion

logger = logging.getLogger(__name__)

# This is how xlsx spells control characters, such as a carriage return.
CONTROL_ESCAPE = re.compile("_x(00[01][0-9A-F])_")


def workbook_rows(name: str, file: IO[bytes], column: str | None) -> Rows:
    import openpyxl

    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        check_expansion(sum(each.compress_size for each in members), sum(each.file_size for each in members))
        if "xl/workbook.xml" not in archive.namelist():
            raise BadFile("This zip archive is not an xlsx workbook. Unpack it, or save the table as xlsx or CSV.")
    with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles and other things that are not read here.
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
    has_several = len(sheets) > 1
    total_rows = 0
    first_error = None
    for sheet in sheets:
        num_rows = 0
        if sheet.sheet_state == "visible":
            try:
                # Among several sheets, a lone column of sentences is more likely to be notes than prompts.
                for row in table_rows(name, _records(sheet), column, needs_header=has_several):
                    num_rows += 1
                    yield Row(f"{sheet.title}:{row.location}", row.value) if has_several else row
            except NoHeader as error:
                first_error = first_error or error
        total_rows += num_rows
        if has_several:
            outcome = (
                f"has {num_rows:,} rows" if num_rows else "is left out: it is hidden, empty or has no prompt column"
            )
            logger.info(f"{name}: The sheet {sheet.title!r} {outcome}.")
    if first_error and not total_rows:
        raise first_error


def _records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # Some writers state a wrong size, which would cut the table short.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield Record(number, [_displayed_text(cell) for cell in cells])


def _displayed_text(cell: Any) -> str:
    """Return a cell much as Excel shows it. Excel stores 007 and 1.10 as numbers with a format."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, str):
        return CONTROL_ESCAPE.sub(lambda match: chr(int(match[1], 16)), value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, int | float) and (digits := re.fullmatch(r"(0+(?:\.(0+))?)(%?)", cell.number_format)):
        padded, decimals, percent = digits.groups("")
        number = value * 100 if percent else value
        return f"{number:0{len(padded)}.{len(decimals)}f}{percent}"
    return str(value)
