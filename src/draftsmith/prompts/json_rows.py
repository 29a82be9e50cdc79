"""Rows of JSON Lines and of JSON documents, streamed, each with its line."""

import json
import logging
import re
from collections.abc import Iterator
from typing import Any, TextIO

from draftsmith.prompts.columns import COMPANIONS, RANKS, list_names, plain_name
from draftsmith.prompts.messages import is_turn
from draftsmith.prompts.rows import (
    MAX_ROW_CHARACTERS,
    BadFile,
    BadRow,
    Rows,
    bounded_lines,
    describe_json_error,
    parse_json,
    too_deep,
    too_long,
)

logger = logging.getLogger(__name__)

CHUNK_CHARACTERS = 1 << 16
BLANK = " \t\r\n\ufeff"  # Files joined with `cat` keep their byte-order marks.
SKIP_BLANK = re.compile(f"[{BLANK}]*")
USUAL_ROW_KEYS = ("data", "rows", "items", "records", "examples", "samples", "prompts", "questions", "queries")


def json_lines_rows(text: TextIO) -> Rows:
    for number, line in enumerate(bounded_lines(text), 1):
        if line := line.strip(BLANK):
            try:
                yield number, parse_json(line)
            except BadRow as error:
                yield number, error


def json_document_rows(name: str, text: TextIO, column: str | None) -> Rows:
    """An array of rows, an object with rows under one key, or any number of single rows."""
    key = _key_of_rows(Scanner(text), column)
    text.seek(0)
    scanner = Scanner(text)
    if key is not None:
        logger.info(f"{name}: the rows are under {key!r}")
        # A column such as data.prompt is looked up from the top, so the rows keep their key.
        keep_key = column is not None and column.split(".")[0] == key
        for member in scanner.members():
            for line, row in scanner.items() if scanner.peek() == "[" else [scanner.value()]:
                if member == key:
                    yield line, {key: row} if keep_key else row
    while start := scanner.peek():
        if start != "[":
            yield scanner.value()
            continue
        items = scanner.items()
        for line, row in items:
            if is_turn(row) and column is None:  # The array is itself one conversation.
                row = [row, *(turn for _, turn in items)]
            yield line, row


def _key_of_rows(scanner: "Scanner", column: str | None) -> str | None:
    """The key that holds the rows, if the document is one object and that is not a row itself."""
    if scanner.peek() != "{":
        return None
    keys = []
    firsts: dict[str, Any] = {}
    for key in scanner.members():
        keys.append(key)
        if scanner.peek() != "[":
            scanner.value()
            continue
        for _, item in scanner.items():
            firsts.setdefault(key, item)
    if scanner.peek():
        return None
    lists = [key for key, first in firsts.items() if _is_row(plain_name(key), first)]
    if column is not None and (named := column.split(".")[0]) in keys:
        return named if named in firsts and not is_turn(firsts[named]) else None
    if any(RANKS.get(plain_name(key), 2) < 2 and key not in lists for key in keys):
        return None
    likely = [key for key in lists if plain_name(key) in (*USUAL_ROW_KEYS, *RANKS)] or lists
    if len(likely) > 1:
        raise BadFile(f"{list_names(likely)} are equally likely to hold the rows: choose with --column")
    return likely[0] if likely else None


def _is_row(name: str, first: Any) -> bool:
    """Whether a list with this name and first item holds rows, rather than being a part of one."""
    if is_turn(first) or name in (*COMPANIONS["tools"], "history", "turns"):
        return False
    if isinstance(first, str):
        return name in USUAL_ROW_KEYS or RANKS.get(name) == 1
    if isinstance(first, list):
        return bool(first) and is_turn(first[0])
    return isinstance(first, dict) and not (RANKS.get(name) == 0 and {"human", "user"} & first.keys())


class Scanner:
    """Walks a document's outer levels through a sliding window, and leaves each row to `json`.

    Event parsers such as ijson give no line numbers, and refuse the NaN that Python's own dumps contain.
    """

    def __init__(self, text: TextIO) -> None:
        self.text = text
        self.window = ""
        self.position = 0
        self.line = 1
        self.decode = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        """The next character that is not blank; nothing at the end."""
        while True:
            blank = SKIP_BLANK.match(self.window, self.position)
            assert blank
            self._advance(blank.end())
            if self.position < len(self.window) or not self._extend():
                return self.window[self.position : self.position + 1]

    def value(self) -> tuple[int, Any]:
        self.peek()
        line = self.line
        while True:
            try:
                value, end = self.decode(self.window, self.position)
                if len(self.window) - end > 2 or not self._extend():  # A number may go on past the window.
                    self._advance(end)
                    return line, value
            except RecursionError:
                raise BadFile(str(too_deep()), line) from None
            except ValueError as error:
                at = getattr(error, "pos", self.position)
                may_be_cut = "Unterminated" in str(error) or len(self.window) - at < 16
                if not (may_be_cut and self._extend()):
                    self._advance(at)
                    raise BadFile(f"invalid JSON: {describe_json_error(error)}", self.line) from None

    def items(self) -> Iterator[tuple[int, Any]]:
        for _ in self._entries("]"):
            yield self.value()

    def members(self) -> Iterator[str]:
        """An object's keys. The caller takes each value before asking for the next key."""
        for _ in self._entries("}"):
            key = str(self.value()[1])
            self._expect(":")
            yield key

    def _entries(self, closer: str) -> Iterator[None]:
        self.peek()
        self.position += 1
        while self.peek() != closer:
            yield
            if self.peek() != closer:
                self._expect(",")
        self.position += 1

    def _expect(self, wanted: str) -> None:
        if (found := self.peek()) != wanted:
            fault = f"add the {wanted!r} before {found!r}" if found else "the file is cut off; close its brackets"
            raise BadFile(f"invalid JSON: {fault}", self.line)
        self.position += 1

    def _advance(self, end: int) -> None:
        self.line += self.window.count("\n", self.position, end)
        self.position = end

    def _extend(self) -> bool:
        pending = len(self.window) - self.position
        if pending > MAX_ROW_CHARACTERS:
            raise too_long(self.line)
        # Doubling keeps the retries on a long row linear in its length.
        more = self.text.read(min(max(CHUNK_CHARACTERS, pending), MAX_ROW_CHARACTERS + 1 - pending))
        if more:
            self.window, self.position = self.window[self.position :] + more, 0
        return bool(more)
