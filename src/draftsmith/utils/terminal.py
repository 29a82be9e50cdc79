"""Writes to stderr so that no message can end a command, and no text from a file can steer the terminal."""

import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_SECONDS_OF_SILENCE = 12
# These are the control characters but tab and line feed, the marks that reorder text, and undecodable bytes.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_last_written = time.monotonic()


def printable(text: str) -> str:
    """Show each character that a terminal would obey as its escape sequence."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def write_line(text: str) -> None:
    """stderr is looked up for each line, because a progress bar replaces it with one that keeps the bar whole."""
    global _last_written
    _last_written = time.monotonic()
    try:
        print(printable(text), file=sys.stderr, flush=True)
    except OSError:
        # Ctrl-C has also ended `tee`, or the log's disk is full. No later write must fail, not even a library's.
        with suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stderr.fileno())


@contextmanager
def signs_of_life() -> Iterator[None]:
    """Write a line whenever nothing has been written for a while, so that a log shows that the command is running."""
    started = time.monotonic()
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(1):
            if time.monotonic() - max(started, _last_written) > _SECONDS_OF_SILENCE:
                write_line(f"Still working, {time.monotonic() - started:.0f} s after the start.")

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


@contextmanager
def without_messages() -> Iterator[None]:
    """For work that is only a trial, and will be done again aloud."""
    logger = logging.getLogger("draftsmith")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
