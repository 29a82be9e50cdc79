"""A disk cache of the target's hidden states for a corpus, so that a small run need not compute them in every epoch.

It has a file for each shard and layer, which holds the shard's examples end to end. Any file may be deleted.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from draftsmith.corpus.hidden_states import LiveSource
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import Example, stored_images
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.errors import DraftsmithError
from draftsmith.models.hidden_states import HiddenStates
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.utils.files import atomic_write, file_lock
from draftsmith.utils.progress import progress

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
        """Compute the shards that are missing. Every rank must call this."""
        live = LiveSource(target, self.aux_layer_ids)
        missing = [shard for shard in group.shard(range(len(corpus.shard_sizes))) if not self.has(shard)]
        with progress("Caching hidden states", sum(corpus.shard_sizes[shard] for shard in missing)) as advance:
            for shard in missing:
                computed = []
                for row in corpus.shard(shard).select(["token_ids", "images"]).to_pylist():
                    example = Example(row["token_ids"], [], images=stored_images(row["images"], corpus.folder))
                    computed.append(live.read_one(example).map(lambda tensor: tensor.to("cpu", _DTYPE)))
                    advance(1)
                self.write(shard, computed)
        group.barrier()

    def write(self, shard: int, hidden_states: Sequence[HiddenStates]) -> None:
        """`hidden_states` holds those of each example of the shard, in bfloat16 on the CPU."""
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
                with atomic_write(path) as partial:
                    save_file({"states": torch.cat(parts) if parts else torch.zeros(0)}, partial)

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

    def _paths(self, shard: int) -> list[Path]:
        return [self.folder / f"shard-{shard:05d}.{name}.safetensors" for name in self._names]


def delete_cached_states(corpus_folder: Path, shard: int | None = None) -> None:
    """Delete the files of one shard, or of all, for every target."""
    pattern = "shard-*" if shard is None else f"shard-{shard:05d}.*"
    for path in corpus_folder.glob(f"{_FOLDER}/*/{pattern}"):
        path.unlink(missing_ok=True)
