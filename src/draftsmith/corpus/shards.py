"""The files of a corpus, which are Parquet shards of token IDs and a manifest."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field

from draftsmith.errors import DraftsmithError
from draftsmith.utils.files import Record, atomic_write

MANIFEST = "manifest.json"

SCHEMA = pa.schema(
    [
        ("token_ids", pa.list_(pa.int32())),
        ("reply_mask", pa.list_(pa.bool_())),
        ("prompt_key", pa.int64()),
        ("category", pa.string()),
    ]
)


class Location(NamedTuple):
    shard: int
    offset: int  # the number of tokens before the example in its shard


class Example(NamedTuple):
    token_ids: list[int]
    loss_mask: list[bool]  # true on the tokens of each response, including its stop token
    prompt_key: int = 0
    category: str | None = None
    location: Location | None = None  # set on an example that was read from a corpus


class Manifest(Record):
    target: str
    sources: list[str]
    inputs: dict[str, Any]  # everything that the shards depend on
    excluded: str  # a fingerprint of the evaluation prompts that were kept out
    budget_rows: int | None = None  # the number of prompts that `corpus.minutes` allowed, measured once
    server: dict[str, str] | None = None  # `ServerConnection.describe`, if a server generated the responses
    # These two are set once the last shard is written.
    shard_sizes: list[int] | None = None
    counts: dict[str, int] = Field(default_factory=dict)


def shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:05d}.parquet"


def write_shard(path: Path, examples: Sequence[Example], counts: Mapping[str, int]) -> None:
    """A shard carries its own counts, so an interrupted build can resume from the shards alone."""
    columns = {
        "token_ids": [example.token_ids for example in examples],
        "reply_mask": [example.loss_mask for example in examples],
        "prompt_key": [example.prompt_key for example in examples],
        "category": [example.category for example in examples],
    }
    table = pa.table(columns, SCHEMA.with_metadata({"counts": json.dumps(counts)}))
    with atomic_write(path) as partial:
        pq.write_table(table, partial, compression="zstd", write_page_checksum=True)


def read_shard(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            return file.read(columns, use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise DraftsmithError(
            f"{path} is missing or damaged. Delete it, and run the command that wrote the corpus again."
        ) from error


def shard_counts(path: Path) -> dict[str, int]:
    return json.loads(read_shard(path, []).schema.metadata[b"counts"])
