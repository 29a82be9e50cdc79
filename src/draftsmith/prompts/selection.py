"""A seeded sample of several sources, kept on disk so that memory stays flat."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import tempfile
import weakref
from array import array
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, overload

from pydantic_core import to_json

from draftsmith.config.prompt_source import PromptSource
from draftsmith.errors import DraftsmithError
from draftsmith.prompts.conversation import Conversation
from draftsmith.prompts.reader import Summary, read_prompts

if TYPE_CHECKING:
    import numpy as np

logger = logging.getLogger(__name__)
LENGTH_BYTES = 4


class Selection(Sequence[Conversation]):
    """Conversations in their shuffled order. `digest` covers all rows read and the weights, nothing else."""

    def __init__(self, spool: IO[bytes], offsets: np.ndarray, counts: dict[str, int], digest: str) -> None:
        self._descriptor = os.dup(spool.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._offsets = offsets
        self.counts = counts
        self.digest = digest

    def __len__(self) -> int:
        return len(self._offsets)

    @overload
    def __getitem__(self, index: int) -> Conversation: ...
    @overload
    def __getitem__(self, index: slice) -> list[Conversation]: ...
    def __getitem__(self, index: int | slice) -> Conversation | list[Conversation]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        offset = int(self._offsets[index])
        # pread moves no file position, so threads and forked workers can share the file.
        length = int.from_bytes(os.pread(self._descriptor, LENGTH_BYTES, offset))
        content, origin = os.pread(self._descriptor, length, offset + LENGTH_BYTES).split(b"\n", 1)
        messages, category, tools = json.loads(content)
        return Conversation(messages, category, tools, origin.decode(errors="surrogatepass"))


def select_prompts(
    sources: Sequence[PromptSource], rows: int | None, seed: int, exclude: Collection[int] = ()
) -> Selection:
    """Reads every source to its end, drops duplicates and keys in `exclude`, then samples and shuffles."""
    import numpy as np

    excluded = frozenset(exclude)
    counts = dict.fromkeys(["read", "skipped", "duplicates", "evaluation_prompts"], 0)
    digest = hashlib.sha256()
    offsets, identities, ends, position = array("q"), array("q"), [], 0
    with _spool() as spool:
        for source in sources:
            summary = Summary()
            digest.update(f"weight {source.weight}".encode())
            for conversation in read_prompts(source, summary):
                content = to_json([conversation.messages, conversation.category, conversation.tools])
                digest.update(content)
                if (key := conversation.key) in excluded:
                    counts["evaluation_prompts"] += 1
                    continue
                offsets.append(position)
                identities.append(key ^ conversation.setting)
                record = content + b"\n" + conversation.origin.encode(errors="surrogatepass")
                position += spool.write(len(record).to_bytes(LENGTH_BYTES) + record)
            counts["read"] += summary.shapes.total()
            counts["skipped"] += summary.skipped.total()
            ends.append(len(offsets))
        spool.flush()
        if not offsets:
            raise DraftsmithError("no prompts are left once the evaluation prompts are set aside: add others")

        keep = _first_occurrences(np.frombuffer(identities, np.int64))
        del identities
        counts["duplicates"] = len(keep) - int(keep.sum())
        per_source = zip(np.split(np.frombuffer(offsets, np.int64), ends[:-1]), np.split(keep, ends[:-1]), strict=True)
        pools = [starts[kept] for starts, kept in per_source]
        del offsets, per_source

        random = np.random.default_rng(seed % 2**64)
        if rows is not None and any(source.weight for source in sources):
            for pool in pools:
                random.shuffle(pool)
            quotas = _quotas(sources, [len(pool) for pool in pools], rows)
            pools = [pool[:quota] for pool, quota in zip(pools, quotas, strict=True)]
        chosen = np.concatenate(pools)
        del pools
        random.shuffle(chosen)
        selection = Selection(spool, chosen[:rows].copy(), counts, digest.hexdigest())
    logger.info(
        f"{len(selection):,} of {counts['read']:,} prompts chosen; {counts['duplicates']:,} duplicates and "
        f"{counts['evaluation_prompts']:,} evaluation prompts left out"
    )
    return selection


@contextmanager
def _spool() -> Iterator[IO[bytes]]:
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        raise DraftsmithError(
            f"cannot keep the prompts in a temporary file ({error.strerror}): free some space, or set TMPDIR"
        ) from error


def _first_occurrences(values: np.ndarray) -> np.ndarray:
    """A mask of each value's first occurrence. Sorts in place: `np.unique` takes twice the memory."""
    import numpy as np

    order = values.argsort(kind="stable")
    values.sort()
    first = np.ones(len(values), bool)
    first[order[1:]] = values[1:] != values[:-1]
    return first


def _quotas(sources: Sequence[PromptSource], sizes: list[int], rows: int) -> list[int]:
    """Rows by weight. A source that runs short gives all it has, and the others make up the rest."""
    weights = [source.weight or 1.0 for source in sources]
    quotas = [0] * len(sources)
    order = sorted(range(len(sources)), key=lambda index: sizes[index] / weights[index])
    for done, index in enumerate(order):
        share = round((rows - sum(quotas)) * weights[index] / sum(weights[other] for other in order[done:]))
        quotas[index] = min(share, sizes[index])
        if share > sizes[index]:
            logger.warning(f"{sources[index].path} has {sizes[index]:,} prompts for its share of {share:,}")
    return quotas
