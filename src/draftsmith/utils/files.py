"""Writes that appear whole or not at all, and records that say which inputs made them."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from draftsmith.errors import DraftsmithError

PARTIAL = ".partial"


class NewerFormatError(DraftsmithError):
    """The file may well be whole."""


class Record(BaseModel):
    """A JSON file with a format version."""

    format_version: int = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
            newest = cls.model_fields["format_version"].default
            if (version := content["format_version"]) > newest:
                raise NewerFormatError(
                    f"{path} has format version {version}, and this Draftsmith reads up to {newest}. Upgrade it."
                )
            return cls.model_validate(content)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DraftsmithError(
                f"{path} is missing, damaged or not Draftsmith's. Restore it, or remove its folder."
            ) from error

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Gives a place to write a file or folder, which takes the name `path` once it is on the disk."""
    _remove(partial := partial_name(path))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        for file in [partial, *partial.rglob("*")]:
            if file.is_file():
                with file.open("r+b") as stream:
                    os.fsync(stream.fileno())
        partial.replace(path)
    except Exception as error:
        # torch and safetensors report a full disk in exceptions of their own.
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or free_disk(path) < 2**20
        if full:
            raise DraftsmithError(
                f"The disk is full: {path} could not be written. Finished work is kept. "
                "Free some space and run the same command again."
            ) from error
        if isinstance(error, OSError):
            raise DraftsmithError(f"Cannot write {path}: {error.strerror or error}. Choose another --out.") from error
        raise
    finally:
        _remove(partial)


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


@contextmanager
def run_lock(folder: Path, part: int | None = None) -> Iterator[None]:
    """Jobs that each write a `part` of the corpus may share a folder with each other, and with nothing else."""
    try:
        with ExitStack() as held:
            held.enter_context(
                _lock(folder / ".lock", fcntl.LOCK_NB | (fcntl.LOCK_EX if part is None else fcntl.LOCK_SH))
            )
            if part is not None:
                held.enter_context(_lock(folder / f".lock-{part}", fcntl.LOCK_NB | fcntl.LOCK_EX))
            locks = held.pop_all()
    except BlockingIOError as error:
        raise DraftsmithError(f"Another run is writing to {folder}. Wait for it, or pass another --out.") from error
    with locks:
        yield


def file_lock(path: Path) -> AbstractContextManager[None]:
    """For processes that may all want to write `path`: each waits for the one before."""
    return _lock(path.parent / ".locks" / path.name, fcntl.LOCK_EX)


@contextmanager
def _lock(path: Path, mode: int) -> Iterator[None]:
    """The system holds it, so it ends with its process."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+")
    except OSError as error:
        raise DraftsmithError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
    with file:
        try:
            fcntl.flock(file, mode)
        except BlockingIOError:
            raise
        except OSError as error:
            raise DraftsmithError(
                f"The file system of {path.parent} has no locks ({error.strerror}), so nothing would keep two jobs "
                "from writing there. Choose another --out; on Lustre, mount with `flock`."
            ) from error
        yield


def free_disk(path: Path) -> int:
    return shutil.disk_usage(next(place for place in (path, *path.absolute().parents) if place.exists())).free


def fingerprint(inputs: Mapping[str, Any]) -> str:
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


def refuse_if_stale(folder: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any], mend: str = "") -> None:
    """Work made from other inputs is never reused, and never deleted."""
    changes = [
        f"{key} was {stored.get(key)!r}, is {value!r}" for key, value in wanted.items() if stored.get(key) != value
    ]
    if changes:
        raise DraftsmithError(
            f"{folder} holds work of another run ({'; '.join(changes[:4])}). "
            f"Pass another --out{mend}, or delete that folder to redo it."
        )


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()
