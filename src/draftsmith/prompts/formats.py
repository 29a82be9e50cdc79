"""Detects a file's format, by its content first and then by its name, and reads its rows."""

import io
import logging
import re
from typing import IO

from draftsmith.config.prompt_source import PromptSource
from draftsmith.prompts.columnar import columnar_rows
from draftsmith.prompts.delimited import DELIMITERS, delimited_rows, detect_table_format, looks_like_table
from draftsmith.prompts.files import format_suffix, is_hub_path
from draftsmith.prompts.json_rows import LOG_LINE, json_document_rows, json_lines_rows, log_rows
from draftsmith.prompts.rows import BLANK, BadFile, BadRow, Row, Rows, bounded_lines, parse_json
from draftsmith.prompts.workbook import workbook_rows
from draftsmith.utils.encoding import detect_encoding

logger = logging.getLogger(__name__)

HEAD_CHARACTERS = 1 << 18
BINARY_FORMATS = {b"PAR1": "parquet", b"PK\x03\x04": "xlsx", b"\xff\xff\xff\xff": "arrow"}
OLD_OFFICE_SIGNATURE = b"\xd0\xcf\x11\xe0"
FORMATS = ("jsonl", "json", "log", *DELIMITERS, "text", *BINARY_FORMATS.values())
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
NOT_TEXT_SUFFIXES = (".xlsx", ".xls", ".parquet", ".arrow", ".yaml", ".yml", ".toml", ".xml", ".html")
STARTS_LIKE_JSON = re.compile(r"""\{\s*["'}]|\[\s*[\[{"\]]""")
# Files that start like this would otherwise be read as one prompt a line.
NOT_PROMPTS = {
    "version https://git-lfs": "The file is a Git LFS pointer. Fetch its content with `git lfs pull`.",
    "```": "The file starts with a Markdown code fence. Remove the fence.",
    r"<\?xml|<!doctype|<html|\{\\rtf": "The file is a web page or a document. Save it as JSON Lines, CSV or text.",
}
# These are servers' logs that lack the requests, each with the way to log them.
INCOMPLETE_LOGS = {
    r"(?m)^.{0,100}INFO \d\d-\d\d [\d:]+ .*Received request ": "vLLM with --enable-log-requests and "
    "VLLM_REQUEST_BODY_LOG_LEVEL=INFO",
    r"(?m)^\[\d{4}-[^\]]*\] Receive(?: OpenAI)?: obj=": "SGLang with --log-requests-level 3 --log-requests-format json",
}
TEXT_HINT = "If each line is a prompt, pass --container text."


def read_rows(name: str, file: IO[bytes], source: PromptSource, finds_logs: bool = True) -> Rows:
    if source.container not in (None, *FORMATS):
        raise BadFile(f"The format {source.container!r} is unknown. Give --container one of {', '.join(FORMATS)}.")
    magic = file.read(4)
    file.seek(0)
    if magic == OLD_OFFICE_SIGNATURE:
        raise BadFile("This is an old or password-protected Office file. Save it as a plain xlsx, or as CSV.")
    file_format = source.container or BINARY_FORMATS.get(magic)
    if file_format and file_format in BINARY_FORMATS.values():
        return _binary_rows(name, file, file_format, source.column)
    # Detecting the encoding may read the whole file, which would download a file on the Hub twice.
    stated = source.encoding or ("utf-8" if is_hub_path(source.path) else None)
    encoding = detect_encoding(name, file, stated, hint="name its encoding with --encoding")
    return _text_rows(name, io.TextIOWrapper(file, encoding, "surrogateescape", newline=""), source, finds_logs)


def _binary_rows(name: str, file: IO[bytes], file_format: str, column: str | None) -> Rows:
    logger.info(f"Reading {name} (format {file_format}).")
    try:
        yield from workbook_rows(name, file, column) if file_format == "xlsx" else columnar_rows(file, file_format)
    except BadFile:
        raise
    except Exception as error:  # The zip, XML and Arrow libraries report damage with a dozen unrelated types.
        raise BadFile(f"This is not a readable {file_format} file ({error!s:.200}). Save or copy it again.") from None


def _text_rows(name: str, text: io.TextIOWrapper, source: PromptSource, finds_logs: bool) -> Rows:
    try:
        head = text.read(HEAD_CHARACTERS)
        text.seek(0)
        if not head.strip(BLANK):
            raise BadFile("The file is empty, or starts with a long blank stretch. Add prompts, or leave it out.")
        file_format = source.container or _detect_text_format(head, format_suffix(name), source.column, finds_logs)
        logger.info(f"Reading {name} (format {file_format}, encoding {text.encoding}).")
        if file_format == "jsonl":
            yield from json_lines_rows(text)
        elif file_format == "log":
            yield from log_rows(text)
        elif file_format == "json":
            text.reconfigure(newline=None)  # Every line then ends with LF, which the scanner counts.
            yield from json_document_rows(name, text, source.column)
        elif file_format == "text":
            for number, line in enumerate(bounded_lines(text), 1):
                if not line.isspace():
                    yield Row(number, line.rstrip(" \t\r\n"))
        else:
            yield from delimited_rows(name, text, head, source.column, DELIMITERS[file_format])
    except UnicodeError as error:
        raise BadFile(f"The text is not valid {text.encoding} ({error}). Copy it again, or pass --encoding.") from None
    finally:
        text.close()


def _detect_text_format(head: str, suffix: str, column: str | None, finds_logs: bool) -> str:
    controls = len(re.findall("[\0-\x08\x0e-\x1a\x1c-\x1f]", head))
    if controls > 2 + len(head) / 50 or controls == len(head) or head.startswith("%PDF-"):
        raise BadFile("This is a binary file. Save the prompts as JSON Lines, JSON, CSV, xlsx, Parquet or text.")
    start = head.lstrip(BLANK)
    for pattern, problem in NOT_PROMPTS.items():
        if re.match(pattern, start, re.IGNORECASE):
            raise BadFile(f"{problem} {TEXT_HINT}")
    if finds_logs and _is_log(start, suffix):
        return "log"
    table_head = head.lstrip("\r\n")
    is_table = looks_like_table(table_head, column, allow_one_column=suffix != ".txt")
    if json_format := _detect_json_format(start, suffix, is_table):
        return json_format
    if is_table or suffix in (".csv", ".tsv"):
        return detect_table_format(table_head, column)
    if suffix in NOT_TEXT_SUFFIXES:
        raise BadFile(f"The content is not a table or JSON. {TEXT_HINT}")
    return "text"


def _is_log(start: str, suffix: str) -> bool:
    """A table's rows may also begin with a time, and hold JSON in a cell."""
    if suffix in (".csv", ".tsv") or STARTS_LIKE_JSON.match(start):
        return False
    if any(not re.search("[\t;|]|,[^\\d]|,$", prefix[0]) for prefix in LOG_LINE.finditer(start.replace("\r", "\n"))):
        return True
    for pattern, mend in INCOMPLETE_LOGS.items():
        if re.search(pattern, start):
            raise BadFile(f"This log does not hold the requests as JSON. Start {mend}. {TEXT_HINT}")
    return False


def _detect_json_format(start: str, suffix: str, is_table: bool) -> str | None:
    lines = [line for line in re.split("[\r\n]+", start, maxsplit=8)[:8] if line.strip()] or [""]
    json_lines = [line for line in lines if _is_json(line)]
    num_objects = sum(line.startswith("{") for line in json_lines)
    opens_document = lines[0].rstrip().endswith(("{", "[", ",")) or start.startswith("[")
    if STARTS_LIKE_JSON.match(start):
        # A prompt in a text file may itself begin with JSON.
        is_json = suffix != ".txt" or len(lines) == 1 or opens_document or num_objects >= len(lines) / 2
    elif suffix in (".json", *JSON_LINES_SUFFIXES):
        is_json = not is_table
    else:
        # A quoted line may also be a row of CSV, or a prompt that quotes something.
        are_strings = json_lines == lines and suffix not in (".csv", ".tsv", ".txt")
        is_json = not is_table and (are_strings or num_objects > len(lines) / 2)
    if not is_json:
        return None
    if len(lines) == 1:  # The line may be longer than the head, so that it cannot be parsed here.
        return "jsonl" if suffix in JSON_LINES_SUFFIXES and not opens_document else "json"
    # A broken first line does not make the rest one document.
    return "jsonl" if lines[0] in json_lines or (num_objects and not opens_document) else "json"


def _is_json(line: str) -> bool:
    try:
        return isinstance(parse_json(line), dict | list | str)
    except BadRow:
        return False
