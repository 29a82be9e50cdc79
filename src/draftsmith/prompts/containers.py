"""Tells a file's container, by its content first and then by its name, and reads its rows."""

import io
import logging
import re
from typing import IO, TextIO

from draftsmith.config.prompt_source import PromptSource
from draftsmith.prompts.columnar import columnar_rows
from draftsmith.prompts.delimited import DELIMITERS, delimited_rows, looks_like_table, tell_delimited
from draftsmith.prompts.encoding import detect_encoding, refuse_binary
from draftsmith.prompts.files import suffix
from draftsmith.prompts.json_rows import BLANK, json_document_rows, json_lines_rows
from draftsmith.prompts.rows import BadFile, BadRow, Rows, bounded_lines, parse_json
from draftsmith.prompts.workbook import workbook_rows

logger = logging.getLogger(__name__)

HEAD_CHARACTERS = 1 << 18
SIGNATURES = {"parquet": b"PAR1", "xlsx": b"PK\x03\x04", "arrow": b"\xff\xff\xff\xff"}
CONTAINERS = ("jsonl", "json", *DELIMITERS, "text", *SIGNATURES)
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
STARTS_LIKE_JSON = re.compile(r"""\{\s*["'}]|\[\s*[\[{"\]]""")
# Text that would otherwise be read, a line at a time, as prompts.
NOT_PROMPTS = {
    "version https://git-lfs": "a Git LFS pointer: fetch the file itself with `git lfs pull`",
    "```": "it starts with a Markdown code fence: remove the fence",
    r"<\?xml|<!doctype|<html|\{\\rtf": "a web page or a document: save it as JSON Lines, CSV or text",
}


def read_rows(name: str, file: IO[bytes], source: PromptSource) -> Rows:
    if source.container not in (None, *CONTAINERS):
        raise BadFile(f"unknown container {source.container!r}: use one of {', '.join(CONTAINERS)}")
    magic = file.read(4)
    file.seek(0)
    if magic == b"\xd0\xcf\x11\xe0":
        raise BadFile("an old or password-protected Office file: save it as a plain xlsx, or as CSV")
    container = source.container or next((each for each in SIGNATURES if SIGNATURES[each] == magic), None)
    if container in SIGNATURES:
        return _binary_rows(name, file, container, source.column)
    # Looking for a code page reads the whole file, which for the Hub would download it twice.
    stated = source.encoding or ("utf-8" if source.path.startswith("hf:") else None)
    encoding = detect_encoding(name, file, stated)
    return _text_rows(name, io.TextIOWrapper(file, encoding, "surrogateescape", newline=""), source)


def _binary_rows(name: str, file: IO[bytes], container: str, column: str | None) -> Rows:
    logger.info(f"{name}: {container}")
    try:
        yield from (workbook_rows(name, file, column) if container == "xlsx" else columnar_rows(file, container))
    except BadFile:
        raise
    except Exception as error:  # Damage surfaces from zip, XML and Arrow code as a dozen unrelated types.
        raise BadFile(f"not a readable {container} file ({error!s:.200}): save or copy it again") from None


def _text_rows(name: str, text: io.TextIOWrapper, source: PromptSource) -> Rows:
    try:
        head = text.read(HEAD_CHARACTERS)
        text.seek(0)
        if not head.strip(BLANK):
            raise BadFile("it is empty, or blank for a long way: add prompts, or leave the file out")
        if source.container is None:
            refuse_binary(head)
        container = source.container or _tell_text(head, suffix(name), source.column)
        logger.info(f"{name}: {container}, {text.encoding}")
        if container == "jsonl":
            yield from json_lines_rows(text)
        elif container == "json":
            text.reconfigure(newline=None)  # So that counting LF counts lines, whatever ends them.
            yield from json_document_rows(name, text, source.column)
        elif container == "text":
            yield from _plain_rows(text)
        else:
            yield from delimited_rows(name, text, head, source.column, DELIMITERS[container])
    except UnicodeError as error:
        raise BadFile(f"not valid {text.encoding} ({error}): copy it again, or name its --encoding") from None
    finally:
        text.close()


def _plain_rows(text: TextIO) -> Rows:
    for number, line in enumerate(bounded_lines(text), 1):
        if not line.isspace():
            yield number, line.rstrip(" \t\r\n")


def _tell_text(head: str, ending: str, column: str | None) -> str:
    start = head.lstrip(BLANK)
    for pattern, fault in NOT_PROMPTS.items():
        if re.match(pattern, start, re.IGNORECASE):
            raise BadFile(f"{fault}. If each line is a prompt, pass --container text")
    is_table = looks_like_table(head.lstrip("\r\n"), column, least_width=2 if ending == ".txt" else 1)
    if container := _tell_json(start, ending, is_table):
        return container
    if is_table or ending in (".csv", ".tsv"):
        return tell_delimited(head.lstrip("\r\n"), column)
    if ending in (".xlsx", ".xls", ".parquet", ".arrow", ".yaml", ".yml", ".toml", ".xml", ".html"):
        raise BadFile("its content is not a table or JSON. If each line is a prompt, pass --container text")
    return "text"


def _tell_json(start: str, ending: str, is_table: bool) -> str | None:
    lines = [line for line in re.split("[\r\n]+", start, maxsplit=8)[:8] if line.strip()] or [""]
    whole = [line for line in lines if _is_json(line)]
    objects = sum(line.startswith("{") for line in whole)
    opens_document = lines[0].rstrip().endswith(("{", "[", ",")) or start.startswith("[")
    if STARTS_LIKE_JSON.match(start):
        # A prompt in a text file may itself begin with JSON.
        is_json = ending != ".txt" or not lines[1:] or opens_document or objects >= len(lines) / 2
    elif ending in (".json", *JSON_LINES_SUFFIXES):
        is_json = not is_table
    else:
        # A quoted line is also a row of CSV, or a prompt that quotes something.
        quoted = whole == lines and ending not in (".csv", ".tsv", ".txt")
        is_json = not is_table and (quoted or objects > len(lines) / 2)
    if not is_json:
        return None
    if not lines[1:]:  # The line may be too long to see whole.
        return "jsonl" if ending in JSON_LINES_SUFFIXES and not opens_document else "json"
    # A broken first line does not make the rest one document.
    return "jsonl" if lines[0] in whole or (objects and not opens_document) else "json"


def _is_json(line: str) -> bool:
    try:
        return isinstance(parse_json(line), dict | list | str)
    except BadRow:
        return False
