"""The files of a corpus, which are Parquet shards of token IDs and a manifest."""

import json
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field

from draftsmith.errors import DraftsmithError
from draftsmith.models.vision import PromptImages
from draftsmith.prompts.images import ImageFile
from draftsmith.utils.files import Record, atomic_write, file_lock

BYTES_PER_TOKEN = 4  # on disk, roughly
MANIFEST = "manifest.json"
PARTS = "corpora"  # the key of `Corpus.parts` in a manifest's inputs

SCHEMA = pa.schema(
    [
        ("token_ids", pa.list_(pa.int32())),
        ("reply_mask", pa.list_(pa.bool_())),
        ("prompt_key", pa.int64()),
        ("category", pa.string()),
    ]
)
# Only a shard with images has this column. A path is absolute, or relative to the corpus.
IMAGES_COLUMN = pa.field(
    "images",
    pa.struct(
        {
            "files": pa.list_(pa.struct({"path": pa.string(), "sha256": pa.string()})),
            "end": pa.int32(),
            "processor_kwargs": pa.string(),
        }
    ),
)
# Only a shard with chats of several turns has this column.
EARLIER_KEYS_COLUMN = pa.field("earlier_keys", pa.list_(pa.int64()))
# Only a shard with any of the file's own answers has this column.
GIVEN_COLUMN = pa.field("is_given", pa.bool_())
VERSION_WITH_IMAGES = 2  # An older release would train on image tokens without their images.


class Location(NamedTuple):
    shard: int
    offset: int  # the number of tokens before the example in its shard


class Example(NamedTuple):
    token_ids: list[int]
    loss_mask: list[bool]  # true on the tokens of each response, including its stop token
    prompt_key: int = 0
    category: str | None = None
    location: Location | None = None  # set on an example that was read from a corpus
    images: PromptImages | None = None
    earlier_keys: tuple[int, ...] = ()  # the `prompt_key` that the conversation had at each earlier user turn
    is_given: bool = False  # its responses are the prompt file's own

    @property
    def target_input(self) -> Hashable:
        """Examples that agree in this have the same hidden states."""
        return tuple(self.token_ids), self.images


class Manifest(Record):
    newest_version = VERSION_WITH_IMAGES

    target: str
    sources: list[str]
    inputs: dict[str, Any]  # everything that the shards depend on
    excluded: str  # a fingerprint of the evaluation prompts that were kept out
    budget_rows: int | None = None  # the number of prompts that `corpus.minutes` allowed, measured once
    server: dict[str, str] | None = None  # `ServerConnection.describe`, if a server generated the responses
    corpus_id: str | None = None  # Each shard states it too. Older corpora have none.
    # These are set once the last shard is written.
    shard_checksums: list[int] | None = None  # the CRC-32 of each file
    shard_sizes: list[int] | None = None
    counts: dict[str, int] = Field(default_factory=dict)


def shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:05d}.parquet"


def shard_id(path: Path, corpus_id: str | None) -> str:
    return f"{corpus_id}/{path.name}" if corpus_id else ""


def write_shard(
    path: Path, examples: Sequence[Example], counts: Mapping[str, int], corpus_id: str | None = None
) -> None:
    """A shard carries its own counts, so an interrupted build can resume from the shards alone."""
    columns = {
        "token_ids": [example.token_ids for example in examples],
        "reply_mask": [example.loss_mask for example in examples],
        "prompt_key": [example.prompt_key for example in examples],
        "category": [example.category for example in examples],
    }
    table = pa.table(columns, SCHEMA.with_metadata({"counts": json.dumps(counts), "id": shard_id(path, corpus_id)}))
    if any(example.earlier_keys for example in examples):
        keys = pa.array([example.earlier_keys for example in examples], EARLIER_KEYS_COLUMN.type)
        table = table.append_column(EARLIER_KEYS_COLUMN, keys)
    if any(example.is_given for example in examples):
        table = table.append_column(GIVEN_COLUMN, pa.array([example.is_given for example in examples]))
    if any(example.images for example in examples):
        stored = [example.images and _store_images(example.images, path.parent) for example in examples]
        table = table.append_column(IMAGES_COLUMN, pa.array(stored, IMAGES_COLUMN.type))
    write_table(table, path)


def write_table(table: pa.Table, path: Path) -> None:
    with atomic_write(path) as partial:
        pq.write_table(table, partial, compression="zstd", write_page_checksum=True)


def _store_images(images: PromptImages, folder: Path) -> dict[str, Any]:
    """An image that has a file is only referred to. The others get one in the corpus."""
    files = []
    for file in images.files:
        path = file.location
        if file.is_inline:
            path = f"images/{file.sha256}"
            with file_lock(folder / "images"), atomic_write(folder / path) as partial:  # Shards may share an image.
                partial.write_bytes(file.read_bytes())
        files.append({"path": path, "sha256": file.sha256})
    return images._asdict() | {"files": files}


def stored_images(stored: dict[str, Any] | None, folder: Path) -> PromptImages | None:
    """Convert a value of the images column."""
    if stored is None:
        return None
    files = tuple(ImageFile(str(folder.absolute() / file["path"]), file["sha256"]) for file in stored["files"])
    return PromptImages(files, stored["end"], stored["processor_kwargs"])


def read_shard(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            return file.read(columns, use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise unusable_shard(path, "is missing or damaged") from error


def shard_counts(path: Path, corpus_id: str | None = None) -> dict[str, int]:
    metadata = read_shard(path, []).schema.metadata or {}
    if b"counts" not in metadata or (corpus_id and metadata.get(b"id", b"").decode() != shard_id(path, corpus_id)):
        raise unusable_shard(path, "is not the shard that this corpus wrote there")
    return json.loads(metadata[b"counts"])


def unusable_shard(path: Path, fault: str) -> DraftsmithError:
    return DraftsmithError(f"{path} {fault}. Delete it, and run the command that wrote the corpus again.")
