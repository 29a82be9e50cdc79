"""Which encoding a text file was saved in."""

import codecs
import logging
import re
from typing import IO

from draftsmith.prompts.rows import BadFile

logger = logging.getLogger(__name__)

SAMPLE_BYTES = 1 << 16
# The UTF-32 marks come first because the little-endian one starts like UTF-16's.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
OTHER_SCRIPTS = ["cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gb18030", "euc_kr", "cp950"]
# charset-normalizer cannot tell Latin code pages apart in mostly English text (it reads naïve as naďve).
# A right reading spells the accented letters of one language.
WESTERN = ["àâæçéèêëîïôœùûüÿ", "äöüßé", "áéíñóúü", "áàâãçéêíóôõú", "àèéìòù", "åäæéöø", "áæðéíóöúýþ"]
ALPHABETS = {
    "cp1252": WESTERN,
    "cp1250": ["ąćęłńóśźż", "áčďéěíňóřšťúůýž", "áäčďéíĺľňóôŕšťúýž", "áéíóöőúüű", "ăâîşţ", "čćđšž"],
    "cp1254": ["âçğıîöşûüİ"],
    "cp1257": ["ąčęėįšųūž", "āčēģīķļņšūž"],
    "mac_roman": WESTERN,
}
# A wrong one puts symbols and capitals inside words.
GARBLED = re.compile(r"[a-z][\u0192\u02c6\u02dc†‡‰¡¢£¤¥¦§¨©ª¬¯±³¶\xb8¹º¼½¾¿]+[a-z]|[a-z][À-ÖØ-ÞŠŒŽŸ]|\ufffd")


def detect_encoding(name: str, file: IO[bytes], stated: str | None = None, mend: str = "--encoding") -> str:
    """A byte-order mark decides, then `stated`, then the content. Leaves the file at its start."""
    head = file.read(SAMPLE_BYTES)
    file.seek(0)
    if marked := next((encoding for mark, encoding in MARKS.items() if head.startswith(mark)), None):
        return marked
    if stated:
        try:
            "".encode(stated)
        except (LookupError, ValueError):
            raise BadFile(f"unknown encoding {stated!r}: use a name such as utf-8 or cp1252") from None
        return stated
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 40 + 4 * min(even, odd):
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        if len(head) % 2 == 0 and b"\0\0\0" not in head and re.search("[ \n]", head.decode(encoding, "ignore")):
            return encoding
    refuse_binary(head.decode("latin-1"))
    sample = _unless_utf8(file)
    file.seek(0)
    if not sample:
        return "utf-8"
    guess = _other_script(sample) or _latin_page(sample)
    start = max(0, next(index for index, byte in enumerate(sample) if byte > 127) - 20)
    shown = sample[start : start + 60].decode(guess or "cp1252", "replace").strip()
    if guess is None:
        raise BadFile(f"not UTF-8, and its code page is unclear near {shown!r}: settle it with {mend}")
    logger.warning(f"{name}: not UTF-8, so read as {guess}: {shown!r}. If that is garbled, use {mend}")
    return guess


def refuse_binary(head: str) -> None:
    controls = len(re.findall("[\0-\x08\x0e-\x1a\x1c-\x1f]", head))
    if controls > 2 + len(head) / 50 or (controls and controls == len(head)) or head.startswith("%PDF-"):
        raise BadFile("a binary file: save the prompts as JSON Lines, JSON, CSV, xlsx, Parquet or text")


def _unless_utf8(file: IO[bytes]) -> bytes:
    """Lines that show a code page; none for UTF-8. Reads on to the end, as the first accent may come late."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    sample, valid, invalid = b"", 0, 0
    while len(sample) < SAMPLE_BYTES and (chunk := file.read(SAMPLE_BYTES) + file.readline(SAMPLE_BYTES)):
        if not (text := decoder.decode(chunk, final=len(chunk) < SAMPLE_BYTES)).isascii():
            broken = len(re.findall("[\udc80-\udcff]", text))
            invalid += broken
            valid += len(text) - len(text.encode("ascii", "ignore")) - broken
            if broken:
                sample += b"".join(line for line in chunk.splitlines(keepends=True) if not line.isascii())
    # UTF-8 with a few damaged rows stays UTF-8, and those rows are reported.
    return sample if invalid > valid else b""


def _other_script(sample: bytes) -> str | None:
    from charset_normalizer import from_bytes

    accents = sum(byte > 127 for byte in sample)
    if sum(map(len, re.findall(rb"[\x80-\xff]{3,}", sample))) < accents / 3:
        return None
    # Only the foreign words: the keys and English around them mislead the statistics.
    words = b" ".join(re.findall(rb"(?:[\x80-\xff][\x40-\x7e]?)+", sample)) + b" "
    matches = list(from_bytes(words * (1 + 400 // len(words)), cp_isolation=OTHER_SCRIPTS))
    if not matches or (matches[1:] and matches[1].chaos == matches[0].chaos and not matches[0].coherence):
        return None
    return matches[0].encoding.replace("euc_kr", "cp949")


def _latin_page(sample: bytes) -> str | None:
    western = sample.decode("cp1252", "replace")
    garbled = len(GARBLED.findall(western)) > len(re.findall("[^\0-\x7f]", western)) / 20
    garbled = garbled or re.search(r"[À-ÿ]{4}", western) is not None
    for page, alphabets in ALPHABETS.items():
        text = sample.decode(page, "replace")
        letters = [letter for letter in text if letter > "\xbf" and letter.isalpha()]
        fit = max(sum(letter in each + each.upper() for letter in letters) for each in alphabets)
        # A few loan words from different languages can spell another page's alphabet by chance.
        is_prose = len(set(letters)) >= (4 if len(letters) > len(text) / 50 else 10)
        credible = not garbled if page == "cp1252" else garbled or is_prose
        if credible and fit >= 0.97 * len(letters) and not GARBLED.search(text):
            return page
    return None if garbled else "cp1252"
