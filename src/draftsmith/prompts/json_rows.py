"""Reads the rows of JSON Lines files and of JSON documents."""

import logging
import re
from typing import Any, TextIO

from draftsmith.prompts.columns import COMPANIONS, CONVERSATIONS, PROMPTS, RANKS, list_names, normalize_name
from draftsmith.prompts.json_scanner import JsonScanner
from draftsmith.prompts.messages import is_message
from draftsmith.prompts.rows import BLANK, BadFile, BadRow, NotAGeneration, Row, Rows, bounded_lines, parse_json

logger = logging.getLogger(__name__)

USUAL_ROW_KEYS = ("data", "rows", "items", "records", "examples", "samples", "prompts", "questions", "queries")
# vLLM's line for a request's body, or JSON after a time stamp, as SGLang and Python's `logging` write it.
LOG_LINE = re.compile(r'(?m)^(?:.{0,200} Request \S+ JSON body: |(?:\[?\d{4}-\d\d-\d\d[ T][^{\n]{0,200}))(?=\{")')


def json_lines_rows(text: TextIO) -> Rows:
    for number, line in enumerate(bounded_lines(text), 1):
        if line := line.strip(BLANK):
            try:
                yield Row(number, parse_json(line, number))
            except BadRow as error:
                yield Row(number, error)


def log_rows(text: TextIO) -> Rows:
    """Read a server's log, in which some lines end in JSON."""
    for number, line in enumerate(bounded_lines(text), 1):
        line = line.strip(BLANK)
        if prefix := LOG_LINE.match(line):
            try:
                row = parse_json(line[prefix.end() :], number)
                yield Row(number, {"request": row} if prefix[0].endswith("JSON body: ") else row)
            except BadRow as error:
                yield Row(number, error)
        elif line:
            yield Row(number, NotAGeneration("lines that hold no request"))


def json_document_rows(name: str, text: TextIO, column: str | None) -> Rows:
    """Read an array of rows, an object that has its rows under one key, or any number of single rows."""
    rows_key = _find_rows_key(JsonScanner(text), column)
    text.seek(0)
    scanner = JsonScanner(text)
    if rows_key is not None:
        logger.info(f"{name}: The rows are under {rows_key!r}.")
        # A column such as data.prompt is looked up from the top, so the rows keep their key.
        keep_key = column is not None and column.split(".")[0] == rows_key
        for key in scanner.object_keys():
            rows = scanner.array_items() if scanner.peek() == "[" else [scanner.value()]
            for row in rows:
                if key == rows_key:
                    yield Row(row.location, {key: row.value}) if keep_key else row
    while start := scanner.peek():
        if start != "[":
            yield scanner.value()
            continue
        items = scanner.array_items()
        for row in items:
            if column is None and is_message(row.value):  # The array is itself one conversation.
                yield Row(row.location, [row.value, *(item.value for item in items)])
            else:
                yield row


def _find_rows_key(scanner: JsonScanner, column: str | None) -> str | None:
    """Return the key that holds the rows, if the document is one object and that object is not a row itself."""
    if scanner.peek() != "{":
        return None
    keys = []
    first_items: dict[str, Any] = {}
    for key in scanner.object_keys():
        keys.append(key)
        if scanner.peek() != "[":
            scanner.value()
            continue
        for item in scanner.array_items():
            first_items.setdefault(key, item.value)
    if scanner.peek():
        return None
    if column is not None and (named := column.split(".")[0]) in keys:
        return named if named in first_items and not is_message(first_items[named]) else None
    candidates = [key for key, item in first_items.items() if _holds_rows(normalize_name(key), item)]
    if any(normalize_name(key) in CONVERSATIONS + PROMPTS and key not in candidates for key in keys):
        return None
    likely = [key for key in candidates if normalize_name(key) in (*USUAL_ROW_KEYS, *RANKS)] or candidates
    if len(likely) > 1:
        raise BadFile(f"The keys {list_names(likely)} are equally likely to hold the rows. Choose with --column.")
    return likely[0] if likely else None


def _holds_rows(name: str, first_item: Any) -> bool:
    """Return whether a list with this name and first item holds rows, rather than being a part of one row."""
    if is_message(first_item) or name in (*COMPANIONS["tools"], "history", "turns"):
        return False
    if isinstance(first_item, str):
        return name in USUAL_ROW_KEYS + PROMPTS
    if isinstance(first_item, list):
        return bool(first_item) and is_message(first_item[0])
    return isinstance(first_item, dict) and not (name in CONVERSATIONS and {"human", "user"} & first_item.keys())
