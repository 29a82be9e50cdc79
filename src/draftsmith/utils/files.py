"""Atomic writes, file locks, and the fingerprints that tell whether stored work is stale."""

import errno
import hashlib
import itertools
import json
import logging
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel

from draftsmith.errors import DraftsmithError, StaleWorkError

logger = logging.getLogger(__name__)

PARTIAL_SUFFIX = ".partial"

_STAMP = "Draftsmith replaces this file unless you edit it. Its checksum is {}."


class NewerFormatError(DraftsmithError):
    """A newer release wrote the file, so it must not be treated as damaged."""


class Record(BaseModel):
    """A record is a JSON file that states its format version."""

    format_version: int = 1
    newest_version: ClassVar[int | None] = None  # if it is above the default, and written only where it is needed

    @classmethod
    def read(cls, path: Path) -> Self:
        with reading_record(path):
            content = json.loads(path.read_bytes())
            newest = cls.newest_version or cls.model_fields["format_version"].default
            check_format_version(path, content["format_version"], newest)
            return cls.model_validate(content)

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=2) + "\n")


@contextmanager
def reading_record(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DraftsmithError(
            f"{path} is missing, damaged or not Draftsmith's. Restore it, or remove its folder."
        ) from error


def check_format_version(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise NewerFormatError(
            f"{path} has format version {version}, and this Draftsmith reads up to {newest}. Upgrade it."
        )


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def stamped(text: str, comment: str) -> str:
    """Append a line by which `is_unedited` knows the text. `comment` is a format, such as "# {}"."""
    return f"{text}{comment.format(_STAMP.format(fingerprint(text)))}\n"


def is_unedited(path: Path, comment: str) -> bool:
    """Return whether the file is absent, or is a `stamped` text as it was written."""
    if not path.exists():
        return True
    text = path.read_text(encoding="utf-8", errors="replace")
    return text == stamped("".join(text.splitlines(keepends=True)[:-1]), comment)


def write_script(path: Path, commands: str) -> None:
    """The run may have been moved, or have come from someone else, so its scripts are always written anew."""
    if not is_unedited(path, "# {}"):
        logger.info("Your edited %s is now in %s.", path.name, set_aside(path.parent, [path.name]))
    write_text(path, stamped(commands + "\n", "# {}"))


def set_aside(folder: Path, filenames: Iterable[str]) -> Path | None:
    """Move those of the files that exist into a new subfolder, and return it."""
    existing = [name for name in filenames if os.path.lexists(folder / name)]
    if not existing:
        return None
    candidates = (folder / f"earlier-{number}" for number in itertools.count(1))
    earlier = next(path for path in candidates if not os.path.lexists(path))
    earlier.mkdir()
    for name in existing:
        (folder / name).rename(earlier / name)
    return earlier


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or folder, and rename it to `path` once its content is on the disk."""
    partial = partial_name(path)
    try:
        _remove(partial)
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        for file in [partial, *partial.rglob("*")]:
            if file.is_file() and file.stat().st_nlink == 1:  # A hard link is to a file that we must not write.
                with file.open("r+b") as stream:
                    os.fsync(stream.fileno())
        partial.replace(path)
    except Exception as error:
        # torch and safetensors report a full disk in exceptions of their own.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or free_disk(path) < 2**20:
            raise DraftsmithError(
                f"The disk is full: {path} could not be written. Finished work is kept. "
                "Free some space and run the same command again."
            ) from error
        if isinstance(error, OSError):
            raise DraftsmithError(f"Cannot write {path}: {error.strerror or error}. Choose another --out.") from error
        raise
    finally:
        with suppress(OSError):
            _remove(partial)


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL_SUFFIX}")


@contextmanager
def run_lock(folder: Path, part: int | None = None) -> Iterator[None]:
    """Keep other runs out of the folder. Jobs that each write a different `part` of the corpus may share it."""
    # filelock has no shared flock. Instead, jobs enter one at a time, and each tries the locks that rule it out.
    with _lock(folder / ".entry.lock", blocking=True):
        for path in folder.glob(".lock-*") if part is None else [folder / ".lock"]:
            with _lock(path, blocking=False):
                pass
        held = _lock(folder / (".lock" if part is None else f".lock-{part}"), blocking=False)
    with held:
        yield


def file_lock(path: Path) -> AbstractContextManager[object]:
    """Wait until no other process holds the lock on writing `path`, and take it until the `with` block ends."""
    return _lock(path.parent / ".locks" / path.name, blocking=True)


def _lock(path: Path, blocking: bool) -> AbstractContextManager[object]:
    from filelock import FileLock, Timeout  # It is slow to import, and `--help` does not need it.

    try:
        # The operating system releases a flock when its process ends. A soft lock could outlive a killed job.
        return FileLock(path, blocking=blocking, fallback_to_soft=False).acquire()
    except Timeout as error:
        raise DraftsmithError(f"Another run is writing to {path.parent}. Wait, or pass another --out.") from error
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise DraftsmithError(
                f"The file system of {path.parent} has no locks ({error.strerror}), so nothing would keep two jobs "
                "from writing there. Choose another --out; on Lustre, mount with `flock`."
            ) from error
        raise DraftsmithError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error


def free_disk(path: Path) -> int:
    """Return the free bytes of the disk on which `path` is, or would be created."""
    existing = next(candidate for candidate in (path, *path.absolute().parents) if candidate.exists())
    return shutil.disk_usage(existing).free


def fingerprint(inputs: Any) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:16]


def digest_files(paths: Iterable[Path]) -> str:
    digests = []
    for path in paths:
        try:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            raise DraftsmithError(f"Cannot read {path}: {error.strerror}.") from error
    return fingerprint({"files": digests})


def file_checksum(path: Path) -> int:
    """Return the file's CRC-32."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def go_on_hint(run: Path) -> str:
    """Return the hint of `refuse_if_stale` for a run that may have a drafter, to go on from."""
    return ", or --extend to go on from this run's drafter" if (run / "drafter").is_dir() else ""


def refuse_if_stale(
    folder: Path,
    stored: Mapping[str, Any],
    wanted: Mapping[str, Any],
    hint: str = "",
    names: Mapping[str, str] | None = None,
) -> None:
    """Raise if the folder's work was made from other inputs. Such work is never reused, and never deleted.

    A digest would tell the user nothing, so `names` may say what the one under a key stands for.
    """

    def describe(key: str) -> str:
        if not re.search("[0-9a-f]{16}", f"{stored.get(key)} {wanted[key]}"):
            return f"{key} was {stored.get(key)!r}, is {wanted[key]!r}"
        return f"{key} has changed" + (f": {names[key]}" if names and key in names else "")

    if changes := [describe(key) for key, value in wanted.items() if stored.get(key) != value]:
        raise StaleWorkError(
            f"{folder} holds work of another run ({'; '.join(changes[:4])}). "
            f"Pass another --out{hint}, or delete that folder to redo it."
        )


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):  # Writing would follow a link, even one that leads nowhere yet.
        path.unlink()
