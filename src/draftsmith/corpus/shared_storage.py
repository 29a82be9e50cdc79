"""The folder into which vLLM's hidden-states connector writes a file for each request, and which its client empties.

vLLM puts a request's ID into the file's name. Our IDs begin with the name of the run, so a run knows its own files even
after a crash, and several runs may share a folder. No other file is ever read or deleted.
"""

import fcntl
import itertools
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from draftsmith.errors import DraftsmithError

logger = logging.getLogger(__name__)

_SUFFIX = ".safetensors"
_LOCK_SUFFIX = ".lock"  # The server locks this file from before its reply until the hidden states are written.
_POLL_SECONDS = 0.005
_SECONDS_TO_APPEAR = 5  # for a file that is no longer locked. A network file system may show it late
_SECONDS_TO_ABORT = 1  # The server writes the file of an aborted request too, and may only just have scheduled it.
_MAX_CLEARING_SECONDS = 30
_REQUESTS_PER_SWEEP = 32


class BadFileError(Exception):
    """The message says what is wrong with a request's file. Asking again may help."""


class SharedStorage:
    def __init__(self, folder: Path, run_name: str) -> None:
        self.folder = folder
        self.closing = threading.Event()  # It ends every wait.
        self._run_prefix = f"draftsmith-{run_name}-"
        self._own_prefix = f"{self._run_prefix}{uuid.uuid4().hex[:8]}-"  # Each rank has its own.
        self._numbers = itertools.count(1)
        self._open_requests: set[str] = set()

    @contextmanager
    def request(self) -> Iterator[str]:
        """Yield the ID for a request. Its files go some time after the block, even if its reply never came."""
        number = next(self._numbers)
        request_id = f"{self._own_prefix}{number:012d}"
        self._open_requests.add(request_id)
        try:
            yield request_id
        finally:
            self._open_requests.discard(request_id)
        if number % _REQUESTS_PER_SWEEP == 0:
            self._sweep(self._own_prefix)

    def take(self, request_id: str, returned_path: object, timeout: float) -> dict[str, Tensor]:
        """Wait for a request's file, read it and delete it. The server may see the folder under another path."""
        path = self.folder / PurePosixPath(str(returned_path)).name
        if request_id not in path.name or path.suffix != _SUFFIX or not path.name.isprintable():
            raise BadFileError("was not named after its request")
        deadline = time.monotonic() + timeout
        while _is_being_written(path):
            if time.monotonic() > deadline or self.closing.wait(_POLL_SECONDS):
                raise BadFileError(f"was still being written after {timeout:g} s")
        try:
            return self._read(path)
        finally:
            self._delete(path)

    def clear(self, has_aborted: bool = False) -> None:
        """Delete the files of all the run's ranks, and of its earlier launches, as soon as they are written."""
        started = time.monotonic()
        while not self._sweep(self._run_prefix) or (has_aborted and time.monotonic() < started + _SECONDS_TO_ABORT):
            if time.monotonic() > started + _MAX_CLEARING_SECONDS:
                logger.warning("The server is still writing to %s. The next launch deletes those files.", self.folder)
                return
            time.sleep(10 * _POLL_SECONDS)

    def _read(self, path: Path) -> dict[str, Tensor]:
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while True:
            fault = f"is missing from {self.folder}"
            try:
                if path.is_file() and not path.is_symlink():
                    return {name: tensor.clone() for name, tensor in load_file(path).items()}  # They were mapped.
            except (OSError, SafetensorError) as error:
                fault = f"cannot be read ({error})"
            if time.monotonic() > deadline or self.closing.wait(10 * _POLL_SECONDS):
                raise BadFileError(fault)

    def _sweep(self, prefix: str) -> bool:
        """Delete the files that no open request waits for. Return whether none had to stay."""
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        ours = {name.removesuffix(_LOCK_SUFFIX) for name in names if prefix in name}
        open_requests = self._open_requests.copy()
        is_clear = True
        for path in (self.folder / name for name in ours if name.endswith(_SUFFIX)):
            if any(request_id in path.name for request_id in open_requests) or _is_being_written(path):
                is_clear = False
            else:
                self._delete(path)
        return is_clear

    def _delete(self, path: Path) -> None:
        try:
            for file in (path, _lock_file(path)):
                file.unlink(missing_ok=True)
        except OSError as error:
            raise DraftsmithError(
                f"Cannot delete {path}: {error.strerror}. The folder would fill up, so run the server as your own user."
            ) from error


def _lock_file(path: Path) -> Path:
    return path.with_name(path.name + _LOCK_SUFFIX)


def _is_being_written(path: Path) -> bool:
    with suppress(OSError):  # There is no lock file if the server was told to use none.
        descriptor = os.open(_lock_file(path), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
    return False
