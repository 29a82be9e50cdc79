"""Streams a JSON document, one row at a time.

ijson would refuse the NaN that `json.dump` writes for an empty pandas cell. It also gives no line numbers,
and silently turns half of a surrogate pair into "?".
"""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from draftsmith.prompts.rows import (
    BLANK,
    MAX_ROW_CHARACTERS,
    MAX_ROW_VALUES,
    BadFile,
    Row,
    Rows,
    check_num_values,
    invalid_json,
    too_deep,
    too_long,
)

CHUNK_CHARACTERS = 1 << 16
NOT_BLANK = re.compile(f"[^{BLANK}]")


class JsonScanner:
    """The scanner walks a document's outer levels through a sliding window, and leaves each value to `json`."""

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._window = ""
        self._position = 0
        self._line = 1
        self._decode = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        """Return the next character that is not blank, or "" at the end of the file."""
        while not (match := NOT_BLANK.search(self._window, self._position)):
            self._advance(len(self._window))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match[0]

    def value(self) -> Row:
        self.peek()
        line = self._line
        while True:
            try:
                value, end = self._decode(self._window, self._position)
                if len(self._window) - end > 2 or not self._read_more():  # A number may go on past the window.
                    if end - self._position > MAX_ROW_VALUES:
                        check_num_values(self._window[self._position : end], line)
                    self._advance(end)
                    return Row(line, value)
            except RecursionError:
                raise BadFile(str(too_deep()), line) from None
            except ValueError as error:
                position = getattr(error, "pos", self._position)
                may_go_on = "Unterminated" in str(error) or len(self._window) - position < 16
                check_num_values(self._window[self._position : position], line)
                if not (may_go_on and self._read_more()):
                    self._advance(position)
                    raise BadFile(str(invalid_json(error)), self._line) from None

    def array_items(self) -> Rows:
        for _ in self._entries("]"):
            yield self.value()

    def object_keys(self) -> Iterator[str]:
        """Yield an object's keys. The caller must take each value before it asks for the next key."""
        for _ in self._entries("}"):
            key = str(self.value().value)
            self._expect(":")
            yield key

    def _entries(self, closing_bracket: str) -> Iterator[None]:
        self.peek()
        self._position += 1
        while self.peek() != closing_bracket:
            yield
            if self.peek() != closing_bracket:
                self._expect(",")
        self._position += 1

    def _expect(self, expected: str) -> None:
        found = self.peek()
        if found != expected:
            hint = f"Add the {expected!r} before {found!r}." if found else "The file is cut off, so close its brackets."
            raise BadFile(f"The JSON is invalid. {hint}", self._line)
        self._position += 1

    def _advance(self, end: int) -> None:
        self._line += self._window.count("\n", self._position, end)
        self._position = end

    def _read_more(self) -> bool:
        pending = len(self._window) - self._position
        if pending > MAX_ROW_CHARACTERS:
            raise too_long(self._line)
        # Doubling the window keeps the retries on a long row linear in its length.
        more = self._text.read(min(max(CHUNK_CHARACTERS, pending), MAX_ROW_CHARACTERS + 1 - pending))
        if more:
            self._window = self._window[self._position :] + more
            self._position = 0
        return bool(more)
