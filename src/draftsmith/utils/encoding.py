"""Finds the encoding of a text file."""

import logging
from typing import IO

from draftsmith.errors import DraftsmithError

logger = logging.getLogger(__name__)

SAMPLE_BYTES = 1 << 16
ENCODINGS_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")


def detect_encoding(name: str, file: IO[bytes], hint: str, stated: str | None = None) -> str:
    """Return the encoding that a byte-order mark gives, or else `stated`, or else chardet's guess.

    A guessed code page is reported in a warning that ends with `hint`. The file is left at its start.
    """
    import chardet  # It is slow to import, and `--help` does not need it.

    sample = _sample(file, head_only=stated is not None)
    file.seek(0)
    detected = chardet.detect(sample, max_bytes=SAMPLE_BYTES, prefer_superset=True, compat_names=False)
    encoding = detected["encoding"] or "utf-8"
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


def _sample(file: IO[bytes], head_only: bool) -> bytes:
    """Return the first lines that are not ASCII. Only they say anything about the encoding, and they may come late."""
    sample = b""
    while len(sample) <= SAMPLE_BYTES and (block := file.read(SAMPLE_BYTES) + file.readline(SAMPLE_BYTES)):
        if b"\0" in block and file.tell() == len(block):
            return block  # UTF-16 and UTF-32 cannot be split into lines byte by byte.
        if not block.isascii():
            sample += b"".join(line for line in block.splitlines(keepends=True) if not line.isascii())
        if head_only:
            break
    return sample
