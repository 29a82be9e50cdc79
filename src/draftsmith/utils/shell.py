"""Writes the `draftsmith` commands that reports and advice quote."""

import shlex
from collections.abc import Iterable


def draftsmith_command(name: str, flags: Iterable[tuple[str, object]]) -> str:
    """Return the command, quoted for a POSIX shell. A flag that is None or False is left out."""
    words = ["draftsmith", name]
    for key, value in flags:
        flag = "--" + key.replace("_", "-")
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words.append(f"{flag}={value}")
    return shlex.join(words)
