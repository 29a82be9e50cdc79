"""Tells a file's container."""

import io
from typing import IO

from draftsmith.prompts.rows import BadRow, Rows, bounded_lines, parse_json
from draftsmith.prompts.source import Source


def read_rows(name: str, file: IO[bytes], source: Source) -> Rows:
    for number, line in enumerate(bounded_lines(io.TextIOWrapper(file, "utf-8-sig", newline="")), 1):
        if line.strip():
            try:
                yield number, parse_json(line)
            except BadRow as error:
                yield number, error
