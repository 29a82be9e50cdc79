"""Finds the encoding of a text file."""

import logging
from typing import IO

from draftsmith.errors import DraftsmithError

logger = logging.getLogger(__name__)

SAMPLE_BYTES = 1 << 14
ENCODINGS_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
# With rarer code pages to choose from, chardet gets more short files wrong.
CANDIDATES = (
    *ENCODINGS_WITH_BOM,
    *("utf-8", "utf-16-le", "utf-16-be", "mac-roman", "iso8859-9", "cp874", "cp932", "cp949", "gb18030", "big5hkscs"),
    *(f"cp{number}" for number in range(1250, 1258)),
)


def detect_encoding(name: str, file: IO[bytes], stated: str | None = None, hint: str = "save it as UTF-8") -> str:
    """Return the encoding that a byte-order mark gives, or else `stated`, or else chardet's guess.

    A guessed code page is reported in a warning that ends with `hint`. The file is left at its start.
    """
    import chardet  # It is slow to import, and `--help` does not need it.

    sample = file.read(SAMPLE_BYTES + 1) if stated else _sample(file)
    file.seek(0)
    guess = chardet.detect(
        sample, max_bytes=SAMPLE_BYTES, include_encodings=CANDIDATES, prefer_superset=True, compat_names=False
    )
    encoding = guess["encoding"] or "utf-8"
    if stated and encoding not in ENCODINGS_WITH_BOM:
        try:
            "".encode(stated)
        except (LookupError, ValueError):
            raise DraftsmithError(f"{name}: The encoding {stated!r} is unknown. Use a name such as cp1252.") from None
        return stated
    if not encoding.startswith("utf-"):
        text = sample.decode(encoding, "replace")
        first = next((index for index, character in enumerate(text) if not character.isascii()), 0)
        excerpt = text[max(0, first - 20) : first + 40].strip()
        logger.warning(f"{name} is not UTF-8, so it is read as {encoding}: {excerpt!r}. If that is garbled, {hint}.")
    return encoding


def _sample(file: IO[bytes]) -> bytes:
    """Return the first lines that are not ASCII. Only they say anything about the encoding, and they may come late."""
    sample = b""
    while len(sample) <= SAMPLE_BYTES and (block := file.read(SAMPLE_BYTES) + file.readline(1 << 20)):
        if b"\0" in block and file.tell() == len(block):
            return block  # UTF-16 and UTF-32 cannot be split into lines byte by byte.
        if not block.isascii():
            sample += b"".join(line for line in block.splitlines(keepends=True) if not line.isascii())
    return sample
