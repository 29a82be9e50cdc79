"""Reads several sources into one pool of distinct conversations, and draws seeded samples from it."""

from __future__ import annotations

import hashlib
import logging
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from draftsmith.config.prompt_source import PromptSource
from draftsmith.errors import DraftsmithError
from draftsmith.prompts.conversation import Conversation
from draftsmith.prompts.reader import ReadSummary, read_prompts
from draftsmith.prompts.selection import Selection, new_spool, write_entry

if TYPE_CHECKING:
    import numpy as np

logger = logging.getLogger(__name__)

# A few conversations that begin alike are branches of one chat. More than this share a greeting or few-shot examples.
_MAX_BRANCHES = 8


class PromptPool:
    """Requests that extend one another count as one conversation, which is the longest of them.

    `is_legacy` is for the runs that began before logs were recognized, which must choose the prompts that they did.
    """

    def __init__(
        self,
        sources: Sequence[PromptSource],
        with_images: bool = False,
        is_legacy: bool = False,
        keeps_duplicates: bool = False,
    ) -> None:
        import numpy as np

        self._sources = sources
        self._is_legacy = is_legacy
        self._source_ends: list[int] = []
        self._sampling: dict[str, Counter[float]] = defaultdict(Counter)
        counts = Counter(dict.fromkeys(["read", "skipped", "duplicates", "evaluation_prompts"], 0))
        digest = hashlib.sha256()
        offsets = array("q")
        identities = array("q")
        continued = array("q")  # the identity of every request that some row extends
        openings = array("H")  # a few bits of each row's first turn key, which spare `overlapping` most rows
        position = 0
        with new_spool() as spool:
            for source in sources:
                summary = ReadSummary()
                digest.update(f"weight {source.weight}".encode())
                for conversation in read_prompts(source, summary, with_images, finds_requests=not is_legacy):
                    offsets.append(position)
                    position += write_entry(spool, conversation, digest)
                    openings.append(_opening(conversation))
                    if is_legacy:
                        identities.append(conversation.key ^ conversation.system_digest)
                    else:
                        *earlier, identity = conversation.request_digests
                        identities.append(identity)
                        continued.extend(earlier)
                counts.update(read=summary.read.total(), skipped=summary.skipped.total())
                for name, values in summary.sampling.items():
                    self._sampling[name].update(values)
                if summary.not_generations:
                    counts.update(not_generations=summary.not_generations.total())
                self._source_ends.append(len(offsets))
            self.digest = digest.hexdigest()
            self._rows = Selection(spool, offsets, counts, self.digest)
        self._openings = np.frombuffer(openings, np.uint16)
        self._is_kept = ~np.isin(identities, continued) if continued else np.ones(len(offsets), bool)
        if num_folded := len(offsets) - len(self):
            counts["folded"] = num_folded
        if not keeps_duplicates:
            self._is_kept &= _first_occurrences(np.frombuffer(identities, np.int64))
        counts["duplicates"] = len(offsets) - num_folded - len(self)

    def __len__(self) -> int:
        return int(self._is_kept.sum())

    @property
    def sampling(self) -> dict[str, float]:
        """Return the commonest value of each sampling parameter that the requests state."""
        return {name: values.most_common(1)[0][0] for name, values in self._sampling.items()}

    def draw(self, count: int, seed: int) -> Selection:
        """Return some of the conversations, and keep them in the pool. No other sample shifts their choice."""
        import numpy as np

        rng = np.random.default_rng([seed % 2**64, 1])
        return self._rows.take(rng.choice(np.flatnonzero(self._is_kept), count, replace=False))

    def leave_out(self, evaluation: Sequence[Conversation]) -> None:
        rows = self.overlapping(evaluation)
        self._is_kept[rows] = False
        self._rows.counts["evaluation_prompts"] += len(rows)
        if not len(self):
            raise DraftsmithError("No prompts are left once the evaluation prompts are set aside. Add other prompts.")

    def overlapping(self, evaluation: Sequence[Conversation]) -> list[int]:
        """Return the rows that equal one of these conversations, or are an earlier part, a later part or a branch."""
        import numpy as np

        may_overlap = self._is_kept & np.isin(self._openings, list(map(_opening, evaluation)))
        keys_by_row = {row: self._rows[row].turn_keys for row in np.flatnonzero(may_overlap).tolist()}
        sharers = Counter(key for keys in keys_by_row.values() for key in keys)
        evaluated = [conversation.turn_keys for conversation in evaluation]
        whole_keys = {keys[-1] for keys in evaluated}
        turn_keys = {key for keys in evaluated for key in keys}
        telling_keys = whole_keys | {key for key in turn_keys if sharers[key] <= _MAX_BRANCHES}
        if self._is_legacy:
            return [row for row, keys in keys_by_row.items() if keys[-1] in whole_keys]
        return [row for row, keys in keys_by_row.items() if keys[-1] in turn_keys or not telling_keys.isdisjoint(keys)]

    def first(self, rows: int) -> Selection:
        """Return the first conversations, in the order of the files."""
        import numpy as np

        return self._rows.take(np.flatnonzero(self._is_kept)[:rows])

    def sample(self, rows: int | None, seed: int) -> Selection:
        """Return a shuffled sample, in which each source has its share if any has a weight."""
        import numpy as np

        kept = np.flatnonzero(self._is_kept)
        rng = np.random.default_rng(seed % 2**64)
        if rows is not None and any(source.weight for source in self._sources):
            pools = np.split(kept, np.searchsorted(kept, self._source_ends[:-1]))
            for pool in pools:
                rng.shuffle(pool)
            quotas = _quotas(self._sources, [len(pool) for pool in pools], rows)
            kept = np.concatenate([pool[:quota] for pool, quota in zip(pools, quotas, strict=True)])
        rng.shuffle(kept)
        selection = self._rows.take(kept[:rows])
        counts = self._rows.counts
        if "folded" in counts:
            logger.info(f"Later requests continue {counts['folded']:,} of the rows, so those are folded into them.")
        logger.info(
            f"Chose {len(selection):,} of {counts['read'] - counts.get('folded', 0):,} prompts, after leaving out "
            f"{counts['duplicates']:,} duplicates and {counts['evaluation_prompts']:,} evaluation prompts."
        )
        return selection


def select_prompts(
    sources: Sequence[PromptSource],
    rows: int | None,
    seed: int,
    exclude: Sequence[Conversation] = (),
    with_images: bool = False,
    is_legacy: bool = False,
) -> Selection:
    """Read every source to its end, drop duplicates and what overlaps `exclude`, then sample `rows` and shuffle."""
    pool = PromptPool(sources, with_images, is_legacy)
    if exclude:
        pool.leave_out(exclude)
    return pool.sample(rows, seed)


def _opening(conversation: Conversation) -> int:
    return conversation.turn_keys[0] & 0xFFFF


def _first_occurrences(values: np.ndarray) -> np.ndarray:
    """Return a mask of each value's first occurrence. This sorts in place, as `np.unique` takes twice the memory."""
    import numpy as np

    order = values.argsort(kind="stable")
    values.sort()
    is_first = np.ones(len(values), bool)
    is_first[order[1:]] = values[1:] != values[:-1]
    return is_first


def _quotas(sources: Sequence[PromptSource], sizes: list[int], rows: int) -> list[int]:
    """Share `rows` out by weight. A source that runs short gives all that it has, and the others make up the rest."""
    weights = [source.weight or 1.0 for source in sources]
    quotas = [0] * len(sources)
    order = sorted(range(len(sources)), key=lambda index: sizes[index] / weights[index])
    for done, index in enumerate(order):
        remaining_weight = sum(weights[other] for other in order[done:])
        share = round((rows - sum(quotas)) * weights[index] / remaining_weight)
        quotas[index] = min(share, sizes[index])
        if share > sizes[index]:
            logger.warning(f"{sources[index].path} has {sizes[index]:,} prompts for its share of {share:,}.")
    return quotas
