"""The examples that each step trains on. They are a pure function of the corpus, the seed and the step."""

import bisect
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from draftsmith.config.recipe import TrainSettings
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import Example, Location, stored_images
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.errors import DraftsmithError

_WINDOW_EXAMPLES = 8192  # These are shuffled together, and so held in memory together.
_STEPS_SORTED_TOGETHER = 32


class ExamplesUnavailableError(DraftsmithError):
    """Every rank raises this together, between two steps. So training can still save a checkpoint."""


class Dataset(ABC):
    steps_per_epoch: int
    tokens_per_step: float | None = None  # the mean, if it is known beforehand
    metrics: Mapping[str, float] = {}  # what to log about the last call of `examples`

    @abstractmethod
    def examples(self, step: int) -> list[Example]:
        """Return the whole step's examples. They are the same on every rank."""

    def heldout(self) -> list[Example]:
        return []

    def stop(self) -> None:  # noqa: B027
        """Release whatever lies outside this process, because the process is about to exit."""


class _Window(NamedTuple):
    epoch: int
    number: int
    table: pa.Table
    steps: list[np.ndarray]  # each step's indices in the table


class CorpusDataset(Dataset):
    """An epoch visits windows of shards in a seeded order. In a window, examples of similar length share a step.

    If the examples share long prefixes, a conversation's turns follow one another instead, for the prefix cache.
    """

    def __init__(self, corpus: Corpus, batch_size: int, heldout_size: int, seed: int, responses: str = "all") -> None:
        self.corpus = corpus
        self.batch_size = batch_size
        self.seed = seed
        sizes = corpus.shard_sizes
        counts = corpus.manifest.counts

        starts = [0, *itertools.accumulate(sizes)]
        num_heldout = heldout_count(min(len(corpus), counts["conversations"]), heldout_size)
        self._heldout: list[list[int]] = [[] for _ in sizes]
        first = counts.get("earlier_examples", 0)  # The drafter of an extended run has been trained on those.
        first = first if len(corpus) - first >= 2 * num_heldout else 0
        chosen = first + np.random.default_rng([seed, 0]).choice(len(corpus) - first, num_heldout, replace=False)
        for index in sorted(chosen.tolist()):
            shard = bisect.bisect_right(starts, index) - 1
            self._heldout[shard].append(index - starts[shard])

        self._left_out = self._heldout
        if corpus.manifest.corpus_id and len(corpus) > counts["conversations"]:  # Older runs keep their order.
            self._left_out = _with_other_turns(corpus, self._heldout)

        if responses != "all":
            unwanted = (np.flatnonzero(corpus.is_given(shard) != (responses == "given")) for shard in range(len(sizes)))
            self._left_out = [
                sorted({*ours, *others.tolist()}) for ours, others in zip(self._left_out, unwanted, strict=True)
            ]
            if sum(map(len, self._left_out)) == len(corpus):
                raise DraftsmithError(
                    f"train.responses is {responses}, and the corpus in {corpus.folder} has no such response to train "
                    "on. Set corpus.given_answers between 0 and 1, and pass another --out."
                )

        shard_order = np.random.default_rng([seed, 1]).permutation(len(sizes))
        self._windows = [window.tolist() for window in _split(shard_order, max(1, _WINDOW_EXAMPLES // max(sizes)))]
        self._window_steps = [
            math.ceil(sum(sizes[shard] - len(self._left_out[shard]) for shard in window) / batch_size)
            for window in self._windows
        ]
        self.steps_per_epoch = sum(self._window_steps)
        self.tokens_per_step = counts["tokens"] / len(corpus) * min(batch_size, len(corpus))
        self._loaded: _Window | None = None

    def examples(self, step: int) -> list[Example]:
        """The shortest come first, unless they are turns in order, so that a micro-batch needs little padding."""
        epoch, step = divmod(step, self.steps_per_epoch)
        for number in np.random.default_rng([self.seed, 2, epoch]).permutation(len(self._windows)).tolist():
            if step < self._window_steps[number]:
                break
            step -= self._window_steps[number]
        window = self._loaded
        if not window or window.epoch != epoch or window.number != number:
            window = self._loaded = self._load_window(epoch, number)
        return self._to_examples(window.table.take(window.steps[step]))

    def heldout(self) -> list[Example]:
        examples = []
        for shard, indices in enumerate(self._heldout):
            if indices:
                examples += self._to_examples(self._read_shard(shard).take(indices))
        return sorted(examples, key=lambda example: len(example.token_ids))

    def _to_examples(self, table: pa.Table) -> list[Example]:
        return [
            Example(
                token_ids=row["token_ids"],
                loss_mask=row["reply_mask"],
                prompt_key=row["prompt_key"],
                location=Location(row["shard"], row["offset"]),
                images=stored_images(row["images"], self.corpus.folder),
            )
            for row in table.to_pylist()
        ]

    def _read_shard(self, shard: int) -> pa.Table:
        """Return the shard with two more columns, which hold each example's `Location`."""
        table = self.corpus.shard(shard)
        lengths = pc.list_value_length(table["token_ids"]).to_numpy().astype(np.int64)
        offsets = np.cumsum(lengths) - lengths
        return table.append_column("shard", [np.full_like(offsets, shard)]).append_column("offset", [offsets])

    def _load_window(self, epoch: int, number: int) -> _Window:
        tables = []
        for shard in self._windows[number]:
            table = self._read_shard(shard)
            tables.append(table.take(np.delete(np.arange(len(table)), self._left_out[shard])))
        table = pa.concat_tables(tables).combine_chunks()
        lengths = pc.list_value_length(table["token_ids"]).to_numpy()
        rng = np.random.default_rng([self.seed, 3, epoch, number])
        if self.corpus.shares_prefixes:
            keys = table["prompt_key"].to_numpy()
            conversations = np.split(np.arange(len(table)), np.flatnonzero(keys[1:] != keys[:-1]) + 1)
            order = np.concatenate([conversations[index] for index in rng.permutation(len(conversations))])
            return _Window(epoch, number, table, _split(order, self.batch_size))
        steps = []
        for indices in _split(rng.permutation(len(table)), self.batch_size * _STEPS_SORTED_TOGETHER):
            steps += _split(indices[np.argsort(lengths[indices], kind="stable")], self.batch_size)
        return _Window(epoch, number, table, [steps[index] for index in rng.permutation(len(steps))])


def _with_other_turns(corpus: Corpus, heldout: list[list[int]]) -> list[list[int]]:
    """Return, for each shard, the examples of every conversation that has one among those held out."""
    whole = []
    for shard, indices in enumerate(heldout):
        keys = corpus.prompt_keys(shard) if indices else np.zeros(0)
        whole.append(np.flatnonzero(np.isin(keys, keys[indices])).tolist())
    # Many runs of an agent may share one task, and so one key.
    return whole if sum(map(len, whole)) <= len(corpus) / 2 else heldout


def heldout_count(num_examples: int, requested: int) -> int:
    return min(requested, num_examples // 10)


class MicroBatch(NamedTuple):
    examples: list[Example]
    seeds: list[int]
    whole_step: list[Example]


def micro_batch_size(settings: TrainSettings, group: ProcessGroup) -> int:
    """The size shrinks if a rank would be idle, except for AdaSPEC, whose loss depends on it."""
    per_rank = math.ceil(settings.batch_rows / group.world_size)
    return settings.micro_batch_rows if settings.reference else min(settings.micro_batch_rows, per_rank)


def micro_batches_per_step(settings: TrainSettings, group: ProcessGroup) -> int:
    return math.ceil(settings.batch_rows / micro_batch_size(settings, group) / group.world_size)


def micro_batches(
    examples: list[Example], seeds: list[int], settings: TrainSettings, group: ProcessGroup
) -> list[MicroBatch]:
    """Return this rank's part of a step. Every rank gets as many micro-batches, because each runs collectives."""
    count = micro_batches_per_step(settings, group) * group.world_size
    # An online step has an example for each turn, and so may have more than `batch_rows`.
    size = max(micro_batch_size(settings, group), math.ceil(len(examples) / count))
    placeholder = Example(examples[0].token_ids[:1], [False], location=examples[0].location)
    parts = [slice(index * size, (index + 1) * size) for index in group.shard(range(count))]
    return [MicroBatch(examples[part] or [placeholder], seeds[part], examples) for part in parts]


def _split(indices: np.ndarray, size: int) -> list[np.ndarray]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
