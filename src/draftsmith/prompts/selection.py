"""A sequence of conversations that is kept on the disk, so that memory stays flat."""

from __future__ import annotations

import copy
import hashlib
import json
import mmap
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, overload

from pydantic_core import to_json

from draftsmith.config.prompt_source import PromptSource
from draftsmith.errors import DraftsmithError
from draftsmith.prompts.conversation import RESOLVED_IMAGE, Conversation
from draftsmith.prompts.files import STDIN, find_prompt_files, is_hub_path
from draftsmith.prompts.images import image_files
from draftsmith.utils.files import atomic_write, check_format_version, digest_files, fingerprint, reading_record

if TYPE_CHECKING:
    import numpy as np

FORMAT_VERSION = 2  # The conversations of version 1 lack the fields that come from request logs.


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
        content, rest = self._entries[start : self._entries.find(b"\0", start)].split(b"\n", 1)
        return Conversation(*json.loads(content), *json.loads(rest))

    def take(self, indices: np.ndarray | Sequence[int], **counts: int) -> Selection:
        """Return the selection of these conversations, with `counts` added to its own."""
        import numpy as np

        taken = copy.copy(self)
        taken._offsets = np.asarray(self._offsets)[np.asarray(indices, np.int64)]
        taken.counts = self.counts | {key: self.counts.get(key, 0) + count for key, count in counts.items()}
        return taken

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

    def save(self, path: Path) -> None:
        """Write the conversations atomically as JSON Lines, below a line that describes them."""
        header = {"format_version": FORMAT_VERSION, "size": len(self), "counts": self.counts, "digest": self.digest}
        with atomic_write(path) as partial, partial.open("wb") as file:
            file.write(to_json(header) + b"\n")
            file.writelines(to_json(vars(conversation)) + b"\n" for conversation in self)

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
        with new_spool() as spool:
            for conversation in conversations:
                offsets.append(spool.tell())
                write_entry(spool, conversation, digest)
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


def write_entry(spool: IO[bytes], conversation: Conversation, digest: Any) -> int:
    """Append the conversation, and return its size. Also add it to the digest, which run folders store."""
    others = [conversation.category, conversation.tools]
    content = to_json([conversation.messages, *others])
    digest.update(to_json([conversation.portable_messages, *others]) if conversation.has_content_parts else content)
    if inputs := conversation.template_inputs:
        digest.update(to_json(inputs))
    rest = [conversation.origin, conversation.template_kwargs, conversation.raw, conversation.is_request]
    return spool.write(b"%b\n%b\0" % (content, to_json(rest)))


@contextmanager
def new_spool() -> Iterator[IO[bytes]]:
    """A spool is a temporary file of conversations."""
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        raise DraftsmithError(
            f"Cannot keep the prompts in a temporary file ({error.strerror}). Free some space, or set TMPDIR."
        ) from error
