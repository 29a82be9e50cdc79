"""Plain text for pre-training, read through `datasets` and packed into a corpus of full rows."""

import glob
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from draftsmith.config.recipe import TrainSettings
from draftsmith.corpus.shards import MANIFEST, Example, Manifest, shard_path, write_shard
from draftsmith.errors import DraftsmithError
from draftsmith.prompts.encoding import detect_encoding
from draftsmith.prompts.rows import BadFile
from draftsmith.utils.progress import progress

logger = logging.getLogger(__name__)

_SHARD_TOKENS = 2**20
_TABLES = {".json": "json", ".jsonl": "json", ".parquet": "parquet"}


def text_files(source: str) -> list[Path]:
    """None for a Hub data set."""
    if source.startswith("hf:"):
        return []
    path = Path(source).expanduser()
    found = [path] if path.is_file() else path.rglob("[!.]*") if path.is_dir() else map(Path, glob.glob(str(path)))
    if not (files := sorted(file for file in found if file.is_file())):
        raise DraftsmithError(
            f"train.text: no file at {source}. Give a file, folder, glob or hf:OWNER/NAME:CONFIG:SPLIT."
        )
    return files


def check_text(settings: TrainSettings) -> None:
    if not next(_pieces(settings, ""), None):
        raise DraftsmithError(f"train.text: {settings.text} holds no text.")


def pack_text(folder: Path, settings: TrainSettings, tokenizer: Any, separator: str) -> None:
    """Every token of a row but its first is to be predicted."""
    (folder / MANIFEST).unlink(missing_ok=True)
    width, sizes = settings.text_row_tokens, list[int]()
    pieces = _pieces(settings, separator)
    groups = iter(lambda: list(itertools.islice(pieces, 256)), [])
    encoded = (ids for group in groups for ids in tokenizer(group, add_special_tokens=False, verbose=False).input_ids)
    tokens = itertools.islice(itertools.chain.from_iterable(encoded), settings.text_tokens)
    total = 0
    with progress("Reading the text", settings.text_tokens) as advance:
        while len(shard := list(itertools.islice(tokens, max(1, _SHARD_TOKENS // width) * width))) > 1:
            cut = [shard[first : first + width] for first in range(0, len(shard) - 1, width)]
            write_shard(
                shard_path(folder, len(sizes)), [Example(ids, [False] + [True] * (len(ids) - 1)) for ids in cut], {}
            )
            sizes.append(len(cut))
            total += len(shard)
            advance(len(shard))
    if not sizes:
        raise DraftsmithError(f"train.text: {settings.text} holds too little text to learn from.")
    logger.info("Read %s tokens of %s.", f"{total:,}", settings.text)
    counts = {"conversations": sum(sizes), "rows": sum(sizes), "tokens": total, "reply_tokens": total - sum(sizes)}
    manifest = Manifest(
        target="", sources=[str(settings.text)], inputs={}, excluded="", shard_sizes=sizes, counts=counts
    )
    manifest.write(folder / MANIFEST)


def _pieces(settings: TrainSettings, separator: str) -> Iterator[str]:
    """A table's row is a document, and so is a text file. `separator` ends each."""
    from datasets import load_dataset  # slow to import

    source = place = str(settings.text)
    try:
        if source.startswith("hf:"):
            name, config, split = [*source.removeprefix("hf:").split(":"), "", ""][:3]
            rows = load_dataset(name, config or None, split=split or "train", streaming=True)
            yield from _column(rows, settings.text_column, separator)
        for file in text_files(source):
            place, options = str(file), {"data_files": glob.escape(str(file)), "split": "train", "streaming": True}
            if kind := _TABLES.get(Path(file.name.lower().removesuffix(".gz")).suffix):
                yield from _column(load_dataset(kind, **options), settings.text_column, separator)
            elif file.stat().st_size:
                with file.open("rb") as stream:
                    encoding = "utf-8" if file.suffix == ".gz" else detect_encoding(place, stream, mend="a UTF-8 copy")
                rows = load_dataset("text", sample_by="paragraph", encoding=encoding, **options)
                yield from _column(rows, "text", "\n\n")
                yield separator
    except DraftsmithError:
        raise
    except BadFile as error:
        raise error.within(place) from None
    except Exception as error:  # the Hub, the network and each parser fail in their own way
        reason = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise DraftsmithError(
            f"train.text: cannot read {place} ({reason}). Give text files, or JSON lines, Parquet or a Hub data set "
            "with a column of text that train.text_column names."
        ) from error


def _column(rows: Any, column: str, ending: str) -> Iterator[str]:
    for number, row in enumerate(rows, 1):
        if column not in row or not isinstance(row[column], str | None):
            raise ValueError(f"row {number} has no text in {column!r}; its columns are {', '.join(row)}")
        if text := row[column]:
            yield text + ending
