"""A disk cache of the target's hidden states for a corpus, so that a small run need not compute them in every epoch.

It has a file for each shard and layer, which holds the shard's examples end to end. Any file may be deleted.
Its metadata holds a CRC-32 of its name, the shard's tokens and the states, so a file of another shard fails it too.
"""

import logging
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from draftsmith.corpus.hidden_states import source_for
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import Example, stored_images
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.errors import DraftsmithError
from draftsmith.models.hidden_states import HiddenStates
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.utils.files import atomic_write, file_lock
from draftsmith.utils.progress import progress

logger = logging.getLogger(__name__)

_DTYPE = torch.bfloat16  # The first token's residual stream can exceed the range of float16.
_FOLDER = "states-v1"


class HiddenStateCache:
    def __init__(self, corpus_folder: Path, spec: ModelSpec, aux_layer_ids: Sequence[int], max_bytes: float) -> None:
        self.folder = corpus_folder / _FOLDER / spec.revision
        self.aux_layer_ids = tuple(aux_layer_ids)
        self.max_bytes = max_bytes
        self._names = [*(f"layer-{layer_id}" for layer_id in aux_layer_ids), "last"]
        self._hidden_size = spec.config.hidden_size
        self.bytes_per_token: int = len(set(self._names)) * self._hidden_size * _DTYPE.itemsize

    def fits(self, num_tokens: int) -> bool:
        return num_tokens * self.bytes_per_token <= self.max_bytes

    def has(self, shard: int) -> bool:
        return all(path.exists() for path in self._paths(shard))

    def fill(self, corpus: Corpus, target: LanguageModel, group: ProcessGroup) -> None:
        """Compute the shards that are missing or damaged. Every rank must call this."""
        source = source_for(target, self.aux_layer_ids, corpus)
        shards = group.shard(range(len(corpus.shard_sizes)))
        for shard in shards:
            self._delete_damaged(shard, corpus.shard(shard)["token_ids"].to_pylist())
        missing = [shard for shard in shards if not self.has(shard)]
        with progress("Caching hidden states", sum(corpus.shard_sizes[shard] for shard in missing)) as advance:
            for shard in missing:
                computed = []
                rows = corpus.shard(shard).select(["token_ids", "images"]).to_pylist()
                examples = [
                    Example(row["token_ids"], [], images=stored_images(row["images"], corpus.folder)) for row in rows
                ]
                for hidden_states in source.read_each(examples):
                    computed.append(hidden_states.map(lambda tensor: tensor.to("cpu", _DTYPE)))
                    advance(1)
                self.write(shard, [row["token_ids"] for row in rows], computed)
        group.barrier()

    def write(self, shard: int, sequences: Sequence[list[int]], hidden_states: Sequence[HiddenStates]) -> None:
        """`hidden_states` holds those of each example of the shard, on the CPU."""
        nearest_existing = next(filter(Path.exists, (self.folder, *self.folder.parents)))
        if not os.access(nearest_existing, os.W_OK):
            raise DraftsmithError(
                f"Cannot cache hidden states in {self.folder}: it is read-only. Set corpus.keep_states_gb=0."
            )
        with file_lock(self.folder / str(shard)):  # Runs that share a corpus may get here together.
            for index, path in enumerate(self._paths(shard)):
                if path.exists():
                    continue
                is_last = index == len(self.aux_layer_ids)
                parts = [
                    each.last if is_last else each.aux.split(self._hidden_size, -1)[index] for each in hidden_states
                ]
                states = torch.cat(parts).to(_DTYPE) if parts else torch.zeros(0, dtype=_DTYPE)
                with atomic_write(path) as partial:
                    save_file({"states": states}, partial, {"crc32": _checksum(path, sequences, states)})

    def read(self, example: Example) -> HiddenStates | None:
        """Return None for an example that is not from the corpus."""
        if not example.location:
            return None
        shard, offset = example.location
        parts = []
        for path in self._paths(shard):
            try:
                with safe_open(path, "pt") as file:
                    parts.append(file.get_slice("states")[offset : offset + len(example.token_ids)])
            except (OSError, SafetensorError) as error:
                raise DraftsmithError(f"{path} is damaged. Delete it, and run the same command again.") from error
        *layer_inputs, last = parts
        return HiddenStates.of_layers(last, layer_inputs)

    def _delete_damaged(self, shard: int, sequences: Sequence[list[int]]) -> None:
        for path in filter(Path.exists, self._paths(shard)):
            if not _is_intact(path, sequences):
                logger.warning("%s is damaged, so it is computed again.", path)
                with suppress(OSError):
                    path.unlink()
                if path.exists():
                    raise DraftsmithError(f"{path} is damaged and read-only. Set corpus.keep_states_gb=0.")

    def _paths(self, shard: int) -> list[Path]:
        return [self.folder / f"shard-{shard:05d}.{name}.safetensors" for name in self._names]


def _checksum(path: Path, sequences: Sequence[list[int]], states: torch.Tensor) -> str:
    checksum = zlib.crc32(path.name.encode())
    for token_ids in sequences:
        checksum = zlib.crc32(np.array(token_ids, "<i4").tobytes(), checksum)
    return str(zlib.crc32(states.contiguous().view(torch.uint8).numpy().data, checksum))


def _is_intact(path: Path, sequences: Sequence[list[int]]) -> bool:
    """A file of the first release has no checksum, so only its length can be checked."""
    try:
        with safe_open(path, "pt") as file:
            states = file.get_tensor("states")
            recorded = (file.metadata() or {}).get("crc32")
    except (OSError, SafetensorError):
        return False
    return len(states) == sum(map(len, sequences)) and recorded in (None, _checksum(path, sequences, states))


def delete_cached_states(corpus_folder: Path, shard: int | None = None) -> None:
    """Delete the files of one shard, or of all, for every target."""
    pattern = "shard-*" if shard is None else f"shard-{shard:05d}.*"
    for path in corpus_folder.glob(f"{_FOLDER}/*/{pattern}"):
        path.unlink(missing_ok=True)


def move_cached_states(corpus_folder: Path, destination: Path) -> None:
    """They stay valid in a corpus that begins with the same shards."""
    if (corpus_folder / _FOLDER).is_dir() and not (destination / _FOLDER).exists():
        (corpus_folder / _FOLDER).rename(destination / _FOLDER)
