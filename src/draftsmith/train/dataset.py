"""Which rows each step trains on: a pure function of the corpus, the seed and the step."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from draftsmith.config.recipe import TrainSettings
from draftsmith.corpus.hidden_state_cache import HiddenStateCache
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import Example
from draftsmith.distributed.process_group import ProcessGroup

_WINDOW_ROWS = 8192  # shuffled together, and so held in memory together
_STEPS_SORTED_TOGETHER = 32


class _Window(NamedTuple):
    epoch: int
    number: int
    rows: pa.Table
    steps: list[np.ndarray]


def heldout_count(rows: int, asked: int) -> int:
    return min(asked, rows // 10)


class CorpusDataset:
    """An epoch visits windows of shards in a seeded order. In a window, rows of like length share a step."""

    def __init__(
        self, corpus: Corpus, batch_rows: int, heldout_rows: int, seed: int, states: HiddenStateCache | None = None
    ) -> None:
        self.corpus, self.batch_rows, self.seed, self.states = corpus, batch_rows, seed, states
        self.facts: dict[str, float] = {}  # a `Stream` has some to log
        sizes = corpus.shard_sizes
        starts = [0, *itertools.accumulate(sizes)]
        count = heldout_count(min(len(corpus), corpus.manifest.counts["conversations"]), heldout_rows)
        self._heldout: list[list[int]] = [[] for _ in sizes]
        for row in sorted(np.random.default_rng([seed, 0]).choice(len(corpus), count, replace=False).tolist()):
            shard = bisect.bisect_right(starts, row) - 1
            self._heldout[shard].append(row - starts[shard])
        shards = np.random.default_rng([seed, 1]).permutation(len(sizes)).tolist()
        together = max(1, _WINDOW_ROWS // max(sizes))
        self._windows = [shards[first : first + together] for first in range(0, len(shards), together)]
        self._window_steps = [
            math.ceil(sum(sizes[shard] - len(self._heldout[shard]) for shard in window) / batch_rows)
            for window in self._windows
        ]
        self.steps_per_epoch = sum(self._window_steps)
        self.tokens_per_step = corpus.manifest.counts["tokens"] / len(corpus) * min(batch_rows, len(corpus))
        self._loaded: _Window | None = None

    def heldout(self) -> list[Example]:
        tables = (self._shard(shard).take(rows) for shard, rows in enumerate(self._heldout) if rows)
        return sorted((row for table in tables for row in self._rows(table)), key=lambda row: len(row.token_ids))

    def rows(self, step: int) -> list[Example]:
        """Shortest first, so that consecutive rows pad well together."""
        epoch, step = divmod(step, self.steps_per_epoch)
        for index in np.random.default_rng([self.seed, 2, epoch]).permutation(len(self._windows)).tolist():
            if step < self._window_steps[index]:
                break
            step -= self._window_steps[index]
        if not self._loaded or self._loaded[:2] != (epoch, index):
            self._loaded = self._load(epoch, index)
        return self._rows(self._loaded.rows.take(self._loaded.steps[step]))

    def _shard(self, shard: int) -> pa.Table:
        """With each row's place, by which its states are found."""
        table = self.corpus.shard(shard)
        lengths = pc.list_value_length(table["token_ids"]).to_numpy().astype(np.int64)
        firsts = np.cumsum(lengths) - lengths
        return table.append_column("shard", [np.full_like(firsts, shard)]).append_column("first", [firsts])

    def _rows(self, table: pa.Table) -> list[Example]:
        rows = []
        for row in table.to_pylist():
            place = row.pop("shard"), row.pop("first"), len(row["token_ids"])
            rows.append(Example(**row, states=self.states.read(*place) if self.states else None))
        return rows

    def _load(self, epoch: int, index: int) -> _Window:
        tables = []
        for shard in self._windows[index]:
            table = self._shard(shard)
            tables.append(table.take(np.delete(np.arange(len(table)), self._heldout[shard])))
        table = pa.concat_tables(tables).combine_chunks()
        lengths = pc.list_value_length(table["token_ids"]).to_numpy()
        random = np.random.default_rng([self.seed, 3, epoch, index])
        steps = []
        for group in _split(random.permutation(len(table)), self.batch_rows * _STEPS_SORTED_TOGETHER):
            steps += _split(group[np.argsort(lengths[group], kind="stable")], self.batch_rows)
        return _Window(epoch, index, table, [steps[place] for place in random.permutation(len(steps))])


def collate(rows: list[Example], seeds: Sequence[int] = ()) -> dict[str, Tensor]:
    """Pads on the right, where causal attention needs no mask and no pad token."""
    batch = {
        "tokens": pad_sequence([torch.tensor(row.token_ids) for row in rows], batch_first=True),
        "reply_mask": pad_sequence([torch.tensor(row.reply_mask) for row in rows], batch_first=True),
        "seeds": torch.tensor(seeds or [row.prompt_key for row in rows]),
    }
    if all(row.states is not None for row in rows):
        batch["states"] = pad_sequence([row.states for row in rows], batch_first=True)
    return batch


def micro_batch_rows(settings: TrainSettings, team: ProcessGroup) -> int:
    """Smaller if a process would be idle, but not where tokens are selected within each: that would change the loss."""
    even_share = math.ceil(settings.batch_rows / team.world_size)
    return settings.micro_batch_rows if settings.reference else min(settings.micro_batch_rows, even_share)


def passes_per_step(settings: TrainSettings, team: ProcessGroup) -> int:
    return math.ceil(settings.batch_rows / micro_batch_rows(settings, team) / team.world_size)


def own_micro_batches(
    rows: list[Example], seeds: list[int], settings: TrainSettings, team: ProcessGroup
) -> list[dict[str, Tensor]]:
    """This process's parts of a step. Every process gets as many, since each pass is a collective."""
    count = passes_per_step(settings, team) * team.world_size
    # An online step has a row for each turn, and so may have more than `batch_rows`.
    size = max(micro_batch_rows(settings, team), math.ceil(len(rows) / count))
    states = rows[0].states
    idle = Example(rows[0].token_ids[:1], [False], states=None if states is None else states[:1])
    parts = [slice(index * size, (index + 1) * size) for index in team.shard(range(count))]
    return [collate(rows[part] or [idle], seeds[part]) for part in parts]


def _split(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[first : first + size] for first in range(0, len(rows), size)]
