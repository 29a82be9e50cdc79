"""Reads a finished corpus a shard at a time, so that memory does not grow with its size."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from draftsmith.corpus.shards import IMAGES_COLUMN, MANIFEST, Manifest, read_shard, shard_path
from draftsmith.errors import DraftsmithError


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
        if not counts.get("reply_tokens"):
            raise DraftsmithError(
                f"Nothing to learn: the corpus in {self.folder} has no response ({counts.get('too_long', 0)} prompts "
                "were over corpus.max_prompt_tokens). Change that limit or the prompts, and pass another --out."
            )

    def __len__(self) -> int:
        return sum(self.shard_sizes)

    def shard(self, index: int) -> pa.Table:
        table = read_shard(shard_path(self.folder, index), ["token_ids", "reply_mask", "prompt_key", "images"])
        if "images" in table.column_names:
            return table
        return table.append_column(IMAGES_COLUMN, pa.nulls(len(table), IMAGES_COLUMN.type))

    def response_token_counts(self, vocab_size: int) -> np.ndarray:
        """Return how often each token of the vocabulary occurs in the responses."""
        counts = np.zeros(vocab_size, np.int64)
        for table in map(self.shard, range(len(self.shard_sizes))):
            token_ids = pc.list_flatten(table["token_ids"]).filter(pc.list_flatten(table["reply_mask"]))
            counts += np.bincount(token_ids.to_numpy(), minlength=vocab_size)
        return counts

    def find_prompts(self, keys: Collection[int]) -> set[int]:
        """Return the keys of those prompts that the corpus has a response to."""
        found: set[int] = set()
        for index in range(len(self.shard_sizes)):
            column = read_shard(shard_path(self.folder, index), ["prompt_key"])["prompt_key"]
            found.update(set(column.to_pylist()).intersection(keys))
        return found
