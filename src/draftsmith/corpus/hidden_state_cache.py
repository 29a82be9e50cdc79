"""The target's states for a corpus, kept beside it so that a small run need not compute them at every epoch.

There is a file for each shard and layer, with the shard's rows end to end. They are only a cache.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from draftsmith.errors import DraftsmithError
from draftsmith.models.model_spec import ModelSpec
from draftsmith.utils.files import atomic_write, file_lock

# Not float16: a residual stream's first token can pass its range.
DTYPE = torch.bfloat16
_FOLDER = "states-v1"


class HiddenStateCache:
    """A token's states are the inputs of `layers`, then the last hidden state, side by side."""

    def __init__(self, corpus: Path, target: ModelSpec, layers: Sequence[int], limit: float) -> None:
        """`limit` is the most bytes that they may take."""
        self.folder, self.layers, self.limit = corpus / _FOLDER / target.revision, tuple(layers), limit
        self._names = [*(f"layer-{layer}" for layer in layers), "last"]
        self.bytes_per_token: int = len(set(self._names)) * target.config.hidden_size * DTYPE.itemsize

    def fits(self, tokens: int) -> bool:
        return tokens * self.bytes_per_token <= self.limit

    def has(self, shard: int) -> bool:
        return all(path.exists() for path in self._paths(shard))

    def write(self, shard: int, rows: Sequence[Tensor]) -> None:
        if not os.access(next(filter(Path.exists, (self.folder, *self.folder.parents))), os.W_OK):
            raise DraftsmithError(f"Cannot keep states in {self.folder}: it is read-only. Set corpus.keep_states_gb=0.")
        with file_lock(self.folder / str(shard)):  # runs that share a corpus may get here together
            for place, path in enumerate(self._paths(shard)):
                if not path.exists():
                    parts = [row.chunk(len(self._names), -1)[place] for row in rows]
                    with atomic_write(path) as partial:
                        save_file({"states": torch.cat(parts) if parts else torch.zeros(0)}, partial)

    def read(self, shard: int, first: int, count: int) -> Tensor:
        """The states of `count` tokens, from the shard's token number `first`."""
        parts = []
        for path in self._paths(shard):
            try:
                with safe_open(path, "pt") as file:
                    parts.append(file.get_slice("states")[first : first + count])
            except (OSError, SafetensorError) as error:
                raise DraftsmithError(f"{path} is damaged. Delete it, and run the same command again.") from error
        return torch.cat(parts, -1)

    def _paths(self, shard: int) -> list[Path]:
        return [self.folder / f"shard-{shard:05d}.{name}.safetensors" for name in self._names]


def drop_states(corpus: Path, shard: int | None = None) -> None:
    for path in corpus.glob(f"{_FOLDER}/*/shard-{'' if shard is None else f'{shard:05d}.'}*"):
        path.unlink(missing_ok=True)
