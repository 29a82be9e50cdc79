"""Rows of an xlsx workbook, from every visible sheet that has a prompt column."""

import logging
import re
import warnings
import zipfile
from datetime import datetime
from typing import IO, Any

from draftsmith.prompts.header import NoHeader, Records, table_rows
from draftsmith.prompts.rows import BadFile, Rows, check_expansion

logger = logging.getLogger(__name__)
# How xlsx spells control characters, a carriage return among them.
CONTROL_ESCAPE = re.compile("_x(00[01][0-9A-F])_")


def workbook_rows(name: str, file: IO[bytes], column: str | None) -> Rows:
    import openpyxl

    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        check_expansion(sum(each.compress_size for each in members), sum(each.file_size for each in members))
        if "xl/workbook.xml" not in archive.namelist():
            raise BadFile("a zip archive, not an xlsx workbook: unpack it, or save the table as xlsx or CSV")
    with warnings.catch_warnings(action="ignore"):  # They are about styles and other things never read here.
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
    found, refusal = False, None
    for sheet in sheets:
        rows = 0
        try:
            # Among several sheets, a lone column of sentences is more likely notes than prompts.
            table = table_rows(name, _records(sheet), column, needs_header=len(sheets) > 1)
            for line, row in table if sheet.sheet_state == "visible" else ():
                rows += 1
                yield f"{sheet.title}:{line}" if len(sheets) > 1 else line, row
        except NoHeader as error:
            refusal = refusal or error
        found = found or rows > 0
        if len(sheets) > 1:
            outcome = f"{rows:,} rows" if rows else "left out (hidden, empty or with no prompt column)"
            logger.info(f"{name}: sheet {sheet.title!r}: {outcome}")
    if refusal and not found:
        raise refusal


def _records(sheet: Any) -> Records:
    sheet.reset_dimensions()  # Some writers state a wrong size, which would cut the table short.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield number, [_shown(cell) for cell in cells]


def _shown(cell: Any) -> str:
    """A cell as Excel shows it, as near as matters: 007 and 1.10 are numbers with a format."""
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
        return f"{value * (100 if percent else 1):0{len(padded)}.{len(decimals)}f}{percent}"
    return str(value)
