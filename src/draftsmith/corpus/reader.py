"""Reads a finished corpus a shard at a time, so that memory does not grow with its size."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from draftsmith.corpus.shards import (
    GIVEN_COLUMN,
    IMAGES_COLUMN,
    MANIFEST,
    PARTS,
    Manifest,
    read_shard,
    shard_path,
    unusable_shard,
)
from draftsmith.errors import DraftsmithError
from draftsmith.models.prefix_cache import pays_off
from draftsmith.prompts import Conversation
from draftsmith.utils.files import file_checksum, fingerprint


class Corpus:
    def __init__(self, folder: Path) -> None:
        """`folder` is a corpus, or a run that holds one."""
        self.folder = folder / "corpus" if (folder / "corpus" / MANIFEST).exists() else folder
        if not (self.folder / MANIFEST).is_file():
            raise DraftsmithError(f"{folder} holds no corpus. Write one with `draftsmith corpus`.")
        self.manifest = Manifest.read(self.folder / MANIFEST)
        if self.manifest.shard_sizes is None:
            raise DraftsmithError(f"The corpus in {folder} is unfinished. Run the command that began it again.")
        self.shard_sizes: list[int] = self.manifest.shard_sizes
        counts = self.manifest.counts
        checksums = self.manifest.shard_checksums or self.shard_sizes
        if sum(self.shard_sizes) != counts.get("rows") or len(checksums) != len(self.shard_sizes):
            raise DraftsmithError(
                f"{self.folder / MANIFEST} does not list all the examples that it counts. Restore it."
            )
        if not counts.get("reply_tokens"):
            raise DraftsmithError(
                f"Nothing to learn: the corpus in {self.folder} has no response ({counts.get('too_long', 0)} prompts "
                "were over corpus.max_prompt_tokens). Change that limit or the prompts, and pass another --out."
            )

    def __len__(self) -> int:
        return sum(self.shard_sizes)

    @property
    def digest(self) -> str:
        """Under a time limit, the same inputs can give another corpus, so this covers the shards too."""
        manifest = self.manifest
        return fingerprint([manifest.inputs, manifest.excluded, manifest.shard_checksums or manifest.counts])

    @property
    def parts(self) -> list[str]:
        """Return the digest of each corpus that was copied into this one, or into one of those."""
        return self.manifest.inputs.get(PARTS, [])

    @property
    def shares_prefixes(self) -> bool:
        """Whether most tokens repeat the beginning of the example before. Older corpora have not counted them."""
        return pays_off(self.manifest.counts.get("prefix_hits", 0), self.manifest.counts["tokens"])

    def shard(self, index: int) -> pa.Table:
        table = self.read_checked(index, ["token_ids", "reply_mask", "prompt_key", "images"])
        if "images" in table.column_names:
            return table
        return table.append_column(IMAGES_COLUMN, pa.nulls(len(table), IMAGES_COLUMN.type))

    def read_checked(self, index: int, columns: Sequence[str] | None = None) -> pa.Table:
        path = shard_path(self.folder, index)
        table = read_shard(path, columns)
        checksums = self.manifest.shard_checksums
        if len(table) != self.shard_sizes[index] or (checksums and file_checksum(path) != checksums[index]):
            raise unusable_shard(path, f"is not the shard that {MANIFEST} records")
        return table

    def prompt_keys(self, index: int) -> np.ndarray:
        return self.read_checked(index, ["prompt_key"])["prompt_key"].to_numpy()

    def is_given(self, index: int) -> np.ndarray:
        """Return which examples of a shard have the file's own answers. Older corpora marked none."""
        table = self.read_checked(index, ["prompt_key", GIVEN_COLUMN.name])
        return table[1].to_numpy() if table.num_columns > 1 else np.zeros(len(table), bool)

    def response_token_counts(self, vocab_size: int) -> np.ndarray:
        """Return how often each token of the vocabulary occurs in the responses."""
        counts = np.zeros(vocab_size, np.int64)
        for table in map(self.shard, range(len(self.shard_sizes))):
            token_ids = pc.list_flatten(table["token_ids"]).filter(pc.list_flatten(table["reply_mask"]))
            counts += np.bincount(token_ids.to_numpy(), minlength=vocab_size)
        return counts

    def find_prompts(self, conversations: Sequence[Conversation]) -> set[int]:
        """Return the keys of those conversations of which the corpus holds the whole, a beginning or a continuation."""
        wanted = {conversation.key: set(conversation.turn_keys) for conversation in conversations}
        found: set[int] = set()
        for index in range(len(self.shard_sizes)):
            table = self.read_checked(index, ["prompt_key", "earlier_keys"])
            whole = set(table["prompt_key"].to_pylist())
            earlier = set(pc.list_flatten(table[1]).to_pylist()) if table.num_columns > 1 else set()
            found.update(key for key, turn_keys in wanted.items() if key in earlier or turn_keys & whole)
        return found
