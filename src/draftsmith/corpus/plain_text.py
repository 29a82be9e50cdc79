"""Packs plain text for pre-training into a corpus of full-length examples."""

import io
import logging
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import fsspec

from draftsmith.config.prompt_source import PromptSource
from draftsmith.config.recipe import TrainSettings
from draftsmith.corpus.shards import MANIFEST, Example, Manifest, shard_path, write_shard
from draftsmith.errors import DraftsmithError
from draftsmith.prompts.files import HUB_SYNTAX, find_hub_files, find_local_files, format_suffix, is_hub_path
from draftsmith.prompts.formats import JSON_LINES_SUFFIXES, read_rows
from draftsmith.prompts.messages import to_text
from draftsmith.prompts.rows import BadFile, BadRow, Rows
from draftsmith.utils.encoding import detect_encoding
from draftsmith.utils.progress import progress

logger = logging.getLogger(__name__)

_SHARD_TOKENS = 2**20
_PIECES_PER_BATCH = 256
_TABLE_SUFFIXES = (".json", *JSON_LINES_SUFFIXES, ".parquet", ".arrow")


def text_files(source: str) -> list[Path]:
    """Return the local files that `train.text` names. A Hub dataset has none."""
    if is_hub_path(source):
        return []
    files = sorted(map(Path, find_local_files(source)))
    if not files:
        raise DraftsmithError(f"train.text: There is no file at {source}. Give a file, folder, glob or {HUB_SYNTAX}.")
    return files


def check_text(settings: TrainSettings) -> None:
    if not next(_read_text(settings, separator=""), None):
        raise DraftsmithError(f"train.text: {settings.text} holds no text.")


def pack_text(folder: Path, settings: TrainSettings, tokenizer: Any, separator: str) -> None:
    """Write the text as a corpus in which every token of an example but the first is trained on."""
    (folder / MANIFEST).unlink(missing_ok=True)
    seq_len = settings.text_row_tokens
    shard_tokens = max(1, _SHARD_TOKENS // seq_len) * seq_len
    token_ids = islice(_tokenize(_read_text(settings, separator), tokenizer), settings.text_tokens)
    shard_sizes: list[int] = []
    num_tokens = 0
    with progress("Reading the text", settings.text_tokens) as advance:
        while len(shard := list(islice(token_ids, shard_tokens))) > 1:
            sequences = [shard[start : start + seq_len] for start in range(0, len(shard) - 1, seq_len)]
            examples = [Example(ids, [False] + [True] * (len(ids) - 1)) for ids in sequences]
            write_shard(shard_path(folder, len(shard_sizes)), examples, {})
            shard_sizes.append(len(examples))
            num_tokens += len(shard)
            advance(len(shard))
    if not shard_sizes:
        raise DraftsmithError(f"train.text: {settings.text} holds too little text to learn from.")
    logger.info("Read %s tokens of %s.", f"{num_tokens:,}", settings.text)
    num_examples = sum(shard_sizes)
    counts = {
        "conversations": num_examples,
        "rows": num_examples,
        "tokens": num_tokens,
        "reply_tokens": num_tokens - num_examples,
    }
    manifest = Manifest(
        target="", sources=[str(settings.text)], inputs={}, excluded="", shard_sizes=shard_sizes, counts=counts
    )
    manifest.write(folder / MANIFEST)


def _tokenize(pieces: Iterator[str], tokenizer: Any) -> Iterator[int]:
    while batch := list(islice(pieces, _PIECES_PER_BATCH)):
        for token_ids in tokenizer(batch, add_special_tokens=False, verbose=False).input_ids:
            yield from token_ids


def _read_text(settings: TrainSettings, separator: str) -> Iterator[str]:
    """Yield the text in pieces. A table's row is a document, as is a local text file, and `separator` ends each."""
    path = str(settings.text)
    for name in find_hub_files(path) if is_hub_path(path) else map(str, text_files(path)):
        suffix = format_suffix(name)
        try:
            with fsspec.open(name, compression="infer", expand=False) as file:
                if is_hub_path(path) or suffix in _TABLE_SUFFIXES:
                    container = "text" if suffix == ".txt" else None
                    source = PromptSource(path=path, column=settings.text_column, encoding="utf-8", container=container)
                    for document in _documents(read_rows(name, file, source), settings.text_column):
                        yield document + separator
                elif Path(name).stat().st_size:
                    yield from _paragraphs(name, file)
                    yield separator
        except Exception as error:  # The Hub, the network and each decompressor fail in their own way.
            reason = str(error).strip().partition("\n")[0].partition(". ")[0][:200]
            location = f"{name}:{error.location}" if isinstance(error, BadFile) and error.location else name
            raise DraftsmithError(
                f"train.text: {location} cannot be read ({reason}). Give text files, or JSON Lines, Parquet or a Hub "
                "dataset with a column of text that train.text_column names."
            ) from error


def _documents(rows: Rows, column: str) -> Iterator[str]:
    head = list(islice(rows, 100))
    first = head[0].value if head else None
    if isinstance(first, dict) and not any(isinstance(row, dict) and column in row for _, row in head):
        raise BadFile(f"it has no column {column!r}; its columns are {', '.join(first)}")
    for location, row in chain(head, rows):
        text = row.get(column) if isinstance(row, dict) else row
        if not isinstance(text, str | None):
            raise BadFile(str(row) if isinstance(row, BadRow) else f"the row has no text in {column!r}", location)
        if text:
            yield to_text(text)


def _paragraphs(name: str, file: IO[bytes]) -> Iterator[str]:
    unfinished = ""
    with io.TextIOWrapper(file, detect_encoding(name, file)) as text:
        while block := text.read(10 << 20):
            *paragraphs, unfinished = (unfinished + block).split("\n\n")
            yield from (paragraph + "\n\n" for paragraph in paragraphs if paragraph)
    if unfinished:
        yield unfinished + "\n\n"
