"""A hash table from n-grams of responses to what the target wrote next, as in STAND (arXiv 2506.04708).

An entry holds the target's mean probabilities of its likeliest successors. The table has a fixed size and is updated
in place, so a CUDA graph can read it. Of two n-grams with one slot, the commoner stays.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.errors import DraftsmithError
from draftsmith.utils.files import atomic_write

DATASTORE_FILE = "datastore.parquet"
MAX_MATCHES = 8  # in the sequence itself
NGRAM_SIZES = (1, 2, 3, 4, 8)
MAX_NGRAM = max(NGRAM_SIZES)
NUM_SUCCESSORS = 4

# Stored keys depend on these. They are small enough that no sum overflows.
_MULTIPLIERS = (
    *(0x5851F42D4D, 0x14057B7EF7, 0x2545F4914F, 0x61C8864681),
    *(0x3C6EF372FF, 0x1B87359357, 0x4CF5AD4327, 0x27D4EB2F17),
)
_SLOTS_PER_ENTRY = 4
_MIN_SLOTS = 2**18 + 1
_MAX_SLOTS = 2**22 + 1
_COUNT_BUCKETS = 6  # powers of two


class Entries(NamedTuple):
    keys: Tensor  # [entries]; 0 marks an empty slot
    counts: Tensor  # [entries]: how often the n-gram occurred
    token_ids: Tensor  # [entries, successors]
    probs: Tensor  # [entries, successors]


class Evidence(NamedTuple):
    """What the sequence and the table say about the next token. Each field is [batch, nodes, ...]."""

    token_ids: Tensor  # that of each match in the sequence, and then the successors of each entry
    match_lengths: Tensor
    entry_counts: Tensor  # for each n-gram size; 0 if the table lacks the n-gram
    entry_probs: Tensor


class Calibration(NamedTuple):
    """The log-weights with which matches and entries vote, against 0 for a token that none of them names."""

    by_match: Tensor  # [rank among the matches, its length - 1]
    by_entry: Tensor  # [n-gram size, log2 of its count]

    @classmethod
    def default(cls) -> "Calibration":
        """Return roughly what was fitted for SmolLM2-135M."""
        by_length = torch.tensor([-0.2, 1.3, 2.0, 2.0, 2.3, 2.4, 2.4, 3.1])
        by_match = by_length - 0.3 * torch.arange(MAX_MATCHES)[:, None]
        by_entry = 0.8 * torch.arange(len(NGRAM_SIZES))[:, None] + 0.3 * torch.arange(_COUNT_BUCKETS) - 1.2
        return cls(by_match, by_entry)

    def votes(self, evidence: Evidence) -> Tensor:
        """Return the probability that each of the evidence's tokens gets from its own match or entry."""
        lengths = evidence.match_lengths
        counts = evidence.entry_counts
        ranks = torch.arange(lengths.shape[-1], device=lengths.device)
        sizes = torch.arange(counts.shape[-1], device=counts.device)
        buckets = counts.clamp(1, 2 ** (_COUNT_BUCKETS - 1)).log2().long()
        of_matches = self.by_match[ranks, lengths - 1].exp() * (lengths > 0)
        of_entries = self.by_entry[sizes, buckets].exp() * (counts > 0)
        total = 1 + of_matches.sum(-1, keepdim=True) + of_entries.sum(-1, keepdim=True)
        return torch.cat([of_matches, (of_entries[..., None] * evidence.entry_probs).flatten(-2)], -1) / total


class Datastore:
    def __init__(self, device: torch.device, num_entries: int = 0, calibration: Calibration | None = None) -> None:
        """`num_entries` is about how many it should have room for."""
        size = min(max(_SLOTS_PER_ENTRY * num_entries + 1, _MIN_SLOTS), _MAX_SLOTS)
        self.device = device
        self.calibration = Calibration(*(weights.to(device) for weights in calibration or Calibration.default()))
        self.table = Entries(
            keys=torch.zeros(size, dtype=torch.long, device=device),
            counts=torch.zeros(size, device=device),
            token_ids=torch.zeros(size, NUM_SUCCESSORS, dtype=torch.int32, device=device),
            probs=torch.zeros(size, NUM_SUCCESSORS, dtype=torch.float16, device=device),
        )
        multipliers = torch.tensor(_MULTIPLIERS)
        self._multipliers = (multipliers * (torch.arange(MAX_NGRAM) < torch.tensor(NGRAM_SIZES)[:, None])).to(device)

    @classmethod
    def read(cls, path: Path, device: torch.device, vocab_size: int) -> "Datastore":
        try:
            table = pq.read_table(path, page_checksum_verification=True)
            keys, counts = (torch.tensor(table[name].to_numpy()) for name in Entries._fields[:2])
            token_ids, probs = (
                torch.tensor(table[name].combine_chunks().flatten().to_numpy()).view(len(keys), NUM_SUCCESSORS)
                for name in Entries._fields[2:]
            )
            calibration = Calibration(*map(torch.tensor, json.loads(table.schema.metadata[b"calibration"])))
            # In a table of another size, some entries would collide. Older files do not give it.
            room = int(table.schema.metadata.get(b"room", len(keys)))
            if [part.shape for part in calibration] != [part.shape for part in Calibration.default()]:
                raise ValueError("its calibration has another shape")
            if not ((token_ids >= 0) & (token_ids < vocab_size)).all():
                raise ValueError("it has tokens that the target lacks")
        except (OSError, pa.ArrowException, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise DraftsmithError(
                f"{path} is damaged ({error}). Delete it, and run the command that trained the drafter again."
            ) from error
        datastore = cls(device, room, calibration)
        datastore.put(Entries(*(column.to(device) for column in (keys, counts, token_ids, probs))))
        return datastore

    def write(self, path: Path) -> None:
        def as_array(column: np.ndarray) -> pa.Array:
            values = pa.array(column.ravel())
            return values if column.ndim == 1 else pa.FixedSizeListArray.from_arrays(values, NUM_SUCCESSORS)

        columns = [as_array(column[self.table.keys > 0].cpu().numpy()) for column in self.table]
        metadata = {
            "calibration": json.dumps([weights.tolist() for weights in self.calibration]),
            "room": str(len(self.table.keys) // _SLOTS_PER_ENTRY),
        }
        with atomic_write(path) as partial:
            table = pa.table(columns, Entries._fields, metadata=metadata)
            pq.write_table(table, partial, compression="zstd", write_page_checksum=True)

    def find(self, ngrams: Tensor) -> Entries:
        """Return the entry for each size of `ngrams` [..., MAX_NGRAM], newest token first. A miss has the count 0."""
        keys = self._keys(ngrams)
        found = self._at(keys)
        return found._replace(counts=found.counts * (found.keys == keys))

    def add(self, ngrams: Tensor, token_ids: Tensor, probs: Tensor) -> None:
        """Note what followed each of `ngrams` [positions, MAX_NGRAM]. The others are [positions, successors]."""
        keys, owners, counts = self._keys(ngrams).unique(return_inverse=True, return_counts=True)
        old = self._at(keys)
        old_counts = old.counts * (old.keys == keys)
        counts = counts + old_counts
        size = len(NGRAM_SIZES)
        old_owners = torch.arange(len(keys), device=self.device).repeat_interleave(NUM_SUCCESSORS)
        best_ids, totals = _largest_totals(
            owners=torch.cat([owners.flatten().repeat_interleave(probs.shape[1]), old_owners]),
            token_ids=torch.cat([token_ids.repeat(1, size).flatten(), old.token_ids.flatten()]),
            values=torch.cat([probs.repeat(1, size).flatten(), (old.probs * old_counts[:, None]).flatten()]),
            num_owners=len(keys),
        )
        self.put(Entries(keys, counts, best_ids, totals / counts[:, None]))

    def add_response(self, prompt: Sequence[int], response: Sequence[int]) -> None:
        token_ids = torch.tensor([*prompt[-MAX_NGRAM:], *response], device=self.device)
        ngrams = ngrams_before(token_ids)[-len(response) :]
        self.add(ngrams, token_ids[-len(response) :, None], torch.ones(len(response), 1, device=self.device))

    def put(self, entries: Entries) -> None:
        """Write each entry whose slot no commoner n-gram has or wants."""
        slots = entries.keys % len(self.table.keys)
        by_count = entries.counts.argsort(descending=True, stable=True)
        order = by_count[slots[by_count].argsort(stable=True)]
        winners = order[F.pad(slots[order].diff() > 0, (1, 0), value=True)[: len(order)]]
        winners = winners[entries.counts[winners] >= self.table.counts[slots[winners]]]
        for column, values in zip(self.table, entries, strict=True):
            column[slots[winners]] = values[winners].to(column.dtype)

    def _keys(self, ngrams: Tensor) -> Tensor:
        return ((ngrams[..., None, :] + 1) * self._multipliers).sum(-1)

    def _at(self, keys: Tensor) -> Entries:
        slots = keys % len(self.table.keys)
        return Entries(*(column[slots] for column in self.table))


def ngrams_before(token_ids: Tensor) -> Tensor:
    """Return [tokens, MAX_NGRAM]: the tokens before each, newest first. The first token repeats to fill them."""
    offsets = torch.arange(1, MAX_NGRAM + 1, device=token_ids.device)
    return token_ids[(torch.arange(len(token_ids), device=token_ids.device)[:, None] - offsets).clamp(min=0)]


def _largest_totals(owners: Tensor, token_ids: Tensor, values: Tensor, num_owners: int) -> tuple[Tensor, Tensor]:
    """Sum the values of each owner's tokens. Return its best tokens and their totals, each [owners, successors]."""
    pairs, indices = (owners << 32 | token_ids).unique(return_inverse=True)
    totals = values.new_zeros(len(pairs)).index_add_(0, indices, values)
    by_total = totals.argsort(descending=True, stable=True)
    owners, by_owner = (pairs[by_total] >> 32).sort(stable=True)
    order = by_total[by_owner]
    ranks = torch.arange(len(order), device=order.device) - torch.searchsorted(owners, owners)
    ranks = ranks.clamp(max=NUM_SUCCESSORS)  # one more column takes the rest
    best_ids = pairs.new_zeros(num_owners, NUM_SUCCESSORS + 1).index_put_((owners, ranks), pairs[order] & 0xFFFFFFFF)
    best_totals = totals.new_zeros(best_ids.shape).index_put_((owners, ranks), totals[order])
    return best_ids[:, :-1], best_totals[:, :-1]
