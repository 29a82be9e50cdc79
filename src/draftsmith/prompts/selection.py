"""Draws a seeded sample from several sources, and keeps it on the disk so that memory stays flat."""

from __future__ import annotations

import hashlib
import json
import logging
import mmap
import tempfile
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, overload

from pydantic_core import to_json

from draftsmith.config.prompt_source import PromptSource
from draftsmith.errors import DraftsmithError
from draftsmith.prompts.conversation import RESOLVED_IMAGE, Conversation
from draftsmith.prompts.files import STDIN, find_prompt_files, is_hub_path
from draftsmith.prompts.images import image_files
from draftsmith.prompts.reader import ReadSummary, read_prompts
from draftsmith.utils.files import atomic_write, check_format_version, digest_files, fingerprint, reading_record

if TYPE_CHECKING:
    import numpy as np

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SPOOL_ENTRY = b"%b\n%b\0"  # The spool is a temporary file with each conversation's JSON and origin.


class Selection(Sequence[Conversation]):
    """A selection holds conversations in shuffled order. `digest` covers only the rows read and the weights."""

    def __init__(self, spool: IO[bytes], offsets: np.ndarray | array[int], counts: dict[str, int], digest: str) -> None:
        spool.write(b"\n")  # An empty file cannot be mapped.
        spool.flush()
        self._entries = mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_READ)  # The map outlives the file.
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
        start = self._offsets[index]
        content, origin = self._entries[start : self._entries.find(b"\0", start)].split(b"\n", 1)
        messages, category, tools = json.loads(content)
        return Conversation(messages, category, tools, origin.decode())

    def has_changed_images(self) -> bool:
        """Return whether an image's file is gone, or is no longer the one that was read."""
        if self._entries.find(RESOLVED_IMAGE.encode(), 0) < 0:
            return False
        try:
            for conversation in self:
                for file in image_files(conversation.messages):
                    file.read_bytes()
        except DraftsmithError:
            return True
        return False

    def save(self, path: Path, count: int) -> None:
        """Write the first `count` conversations atomically as JSON Lines, below a line that describes them."""
        size = min(count, len(self))
        header = {"format_version": FORMAT_VERSION, "size": size, "counts": self.counts, "digest": self.digest}
        with atomic_write(path) as partial, partial.open("wb") as file:
            file.write(to_json(header) + b"\n")
            file.writelines(to_json(vars(self[index])) + b"\n" for index in range(size))

    @classmethod
    def load(cls, path: Path) -> Selection:
        with reading_record(path), path.open("rb") as file:
            header = json.loads(file.readline())
            check_format_version(path, header["format_version"], FORMAT_VERSION)
            lines = (file.readline() for _ in range(header["size"]))
            selection = cls.from_conversations(Conversation(**json.loads(line)) for line in lines)
            selection.counts = header["counts"]
            selection.digest = header["digest"]
        return selection

    @classmethod
    def from_conversations(cls, conversations: Iterable[Conversation]) -> Selection:
        """Return a selection of all the conversations, in their given order."""
        digest = hashlib.sha256()
        offsets = array("q")
        with _spool() as spool:
            for conversation in conversations:
                content = _content(conversation, digest)
                offsets.append(spool.tell())
                spool.write(SPOOL_ENTRY % (content, conversation.origin.encode()))
            return cls(spool, offsets, {}, digest.hexdigest())


def files_digest(sources: Sequence[PromptSource]) -> str | None:
    """Return a digest of the sources' options and of their files' bytes, but not of their paths.

    Unlike `Selection.digest`, it does not depend on how the files are parsed. It is None if any source is
    standard input, a pipe or on the Hub, since those cannot be read twice, or not cheaply.
    """
    inputs = []
    for source in sources:
        if source.path in (STDIN, "/dev/stdin") or is_hub_path(source.path):
            return None
        files = list(map(Path, find_prompt_files(source.path, warn=False)))
        if not all(file.is_file() for file in files):
            return None
        # Defaults are left out so that an option added in a later release changes no digest.
        options = source.model_dump(exclude={"path"}, exclude_defaults=True)
        inputs.append({"options": options, "files": digest_files(files)})
    return fingerprint({"sources": inputs})


def select_prompts(
    sources: Sequence[PromptSource],
    rows: int | None,
    seed: int,
    exclude: Collection[int] = (),
    with_images: bool = False,
) -> Selection:
    """Read every source to its end, drop duplicates and the keys in `exclude`, then sample `rows` and shuffle."""
    import numpy as np

    excluded = frozenset(exclude)
    counts = dict.fromkeys(["read", "skipped", "duplicates", "evaluation_prompts"], 0)
    digest = hashlib.sha256()
    offsets = array("q")
    identities = array("q")
    source_ends = []
    position = 0
    with _spool() as spool:
        for source in sources:
            summary = ReadSummary()
            digest.update(f"weight {source.weight}".encode())
            for conversation in read_prompts(source, summary, with_images):
                content = _content(conversation, digest)
                key = conversation.key
                if key in excluded:
                    counts["evaluation_prompts"] += 1
                    continue
                offsets.append(position)
                identities.append(key ^ conversation.system_digest)
                position += spool.write(SPOOL_ENTRY % (content, conversation.origin.encode()))
            counts["read"] += summary.read.total()
            counts["skipped"] += summary.skipped.total()
            source_ends.append(len(offsets))
        if not offsets:
            raise DraftsmithError("No prompts are left once the evaluation prompts are set aside. Add other prompts.")

        # Each array is deleted as soon as possible, since together they set the peak memory.
        is_first = _first_occurrences(np.frombuffer(identities, np.int64))
        del identities
        counts["duplicates"] = len(is_first) - int(is_first.sum())
        pools = np.split(np.frombuffer(offsets, np.int64), source_ends[:-1])
        pools = [pool[mask] for pool, mask in zip(pools, np.split(is_first, source_ends[:-1]), strict=True)]
        del offsets

        rng = np.random.default_rng(seed % 2**64)
        if rows is not None and any(source.weight for source in sources):
            for pool in pools:
                rng.shuffle(pool)
            quotas = _quotas(sources, [len(pool) for pool in pools], rows)
            pools = [pool[:quota] for pool, quota in zip(pools, quotas, strict=True)]
        chosen = np.concatenate(pools)
        del pools
        rng.shuffle(chosen)
        selection = Selection(spool, chosen[:rows].copy(), counts, digest.hexdigest())
    logger.info(
        f"Chose {len(selection):,} of {counts['read']:,} prompts, after leaving out {counts['duplicates']:,} "
        f"duplicates and {counts['evaluation_prompts']:,} evaluation prompts."
    )
    return selection


def _content(conversation: Conversation, digest: Any) -> bytes:
    """Return the bytes for the spool, and add the conversation to the digest. Run folders store that digest."""
    others = [conversation.category, conversation.tools]
    content = to_json([conversation.messages, *others])
    digest.update(to_json([conversation.portable_messages, *others]) if conversation.has_content_parts else content)
    return content


@contextmanager
def _spool() -> Iterator[IO[bytes]]:
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        raise DraftsmithError(
            f"Cannot keep the prompts in a temporary file ({error.strerror}). Free some space, or set TMPDIR."
        ) from error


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
