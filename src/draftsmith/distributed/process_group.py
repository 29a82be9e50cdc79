"""The processes that a launcher started together: how they share work, wait for each other, and end together.

Waiting is polling the launcher's key-value store, never a collective, so a long corpus or report times nobody out.
"""

import atexit
import itertools
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from draftsmith.errors import DraftsmithError
from draftsmith.utils import launcher

Item = TypeVar("Item")
Result = TypeVar("Result")

_PIECE_BYTES = 2**22  # the store refuses values of 8 MB
_WATCH_SECONDS = 0.25
_SILENCE_SECONDS = 600


@dataclass(frozen=True)
class ProcessGroup:
    """Every member must make the same calls, in the same order. By default, a process on its own."""

    rank: int = 0
    world_size: int = 1
    store: Any = None
    _calls: Iterator[int] = field(default_factory=itertools.count, compare=False)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.world_size]

    def all_gather_object(self, value: Item) -> list[Item]:
        """Waits for every member, and returns their values in order."""
        if self.world_size == 1:
            return [value]
        store: Any = dist.PrefixStore(str(next(self._calls)), self.store)
        content = pickle.dumps(value)
        pieces = [content[first : first + _PIECE_BYTES] for first in range(0, len(content), _PIECE_BYTES)]
        for number, piece in enumerate(pieces):
            store.set(f"{self.rank}/{number}", piece)
        store.set(str(self.rank), str(len(pieces)))
        members, pause = list(map(str, range(self.world_size))), 0.001
        while not store.check(members):
            time.sleep(pause := min(1.5 * pause, _WATCH_SECONDS))
        keys = [[f"{member}/{n}" for n in range(int(store.get(member)))] for member in members]
        values = [pickle.loads(b"".join(map(store.get, own))) for own in keys]
        if store.add("readers", 1) == self.world_size:
            for key in [*members, *itertools.chain(*keys), "readers"]:
                store.delete_key(key)
        return values

    def barrier(self) -> None:
        self.all_gather_object(None)

    def run_on_main(self, work: Callable[[], Result]) -> Result:
        """The others wait, and get its result."""
        return self.all_gather_object(work() if self.is_main else None)[0]  # type: ignore[return-value]

    def map(self, items: Sequence[Item], work: Callable[[Sequence[Item]], Sequence[Result]]) -> list[Result]:
        """A result for each item, in order. Each member works on its own share."""
        shares = self.all_gather_object(list(work(self.shard(items))))
        return [shares[place % self.world_size][place // self.world_size] for place in range(len(items))]

    def new_group(self, takes_part: bool) -> "ProcessGroup | None":
        """A team of those members that take part. The rest get None."""
        members = [index for index, takes in enumerate(self.all_gather_object(takes_part)) if takes]
        store = self.store and dist.PrefixStore(f"team-{next(self._calls)}", self.store)
        return ProcessGroup(members.index(self.rank), len(members), store) if takes_part else None


SINGLE_PROCESS = ProcessGroup()


@contextmanager
def launched_process_group(on_gpus: bool) -> Iterator[ProcessGroup]:
    """All processes of this launch. If one of them fails inside this block, each ends with its message."""
    if "LOCAL_RANK" not in os.environ:
        if launcher.world_size() > 1:
            raise DraftsmithError(
                f"{launcher.world_size()} processes were started without a launcher, so each would do all the work. "
                "Start them with `accelerate launch --config_file recipes/accelerate/ddp.yaml`."
            )
        yield SINGLE_PROCESS
        return
    team = _join(on_gpus)
    finished = threading.Event()
    watcher = threading.Thread(target=_watch, args=(team, finished), daemon=True)
    watcher.start()
    atexit.unregister(dist.destroy_process_group)  # after a failure, it could wait on the others
    try:
        yield team
        team.barrier()
    except BaseException as error:
        finished.set()
        watcher.join()
        if team.world_size > 1:
            _tell_the_others(team, error)
        raise
    finished.set()
    watcher.join()
    dist.all_reduce(torch.zeros(1))  # the first process may host the store, and must not leave before the rest
    atexit.register(dist.destroy_process_group)


@cache
def _join(on_gpus: bool) -> ProcessGroup:
    """accelerate and DeepSpeed adopt the process group that they find."""
    store, index, count = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"draftsmith-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    dist.init_process_group(backend, store=dist.PrefixStore("group", store), rank=index, world_size=count)
    return ProcessGroup(index, count, store)


def _tell_the_others(team: ProcessGroup, error: BaseException) -> None:
    if isinstance(error, DraftsmithError):
        status, message = 2, f"error: {error}"
    elif isinstance(error, SystemExit | KeyboardInterrupt):
        status, message = int(getattr(error, "code", 130)), "was stopped."
    else:
        status, message = 1, "failed:\n" + "".join(traceback.format_exception(error))
    notice = f"{status} Process {team.rank} {message}"
    # A collective also fails on those that are left behind, and only the first failure is the cause.
    if (first := team.store.compare_set("failure", "", notice).decode()) != notice:
        _end(first)


def _watch(team: ProcessGroup, finished: threading.Event) -> None:
    """A thread of its own, because the main one may be stuck in a collective with a process that is gone."""
    neighbour, heard, heard_at = (team.rank + 1) % team.world_size, 0, time.monotonic()
    while not finished.wait(_WATCH_SECONDS):
        try:
            if team.store.check(["failure"]):
                _end(team.store.get("failure").decode())
            team.store.add(f"pulse/{team.rank}", 1)
            if (pulse := team.store.add(f"pulse/{neighbour}", 0)) != heard:
                heard, heard_at = pulse, time.monotonic()
            elif time.monotonic() - heard_at > _SILENCE_SECONDS:
                team.store.compare_set("failure", "", f"1 Process {neighbour} gives no sign of life.")
        except dist.DistError:
            _end("1 The first machine's launcher is gone.")


def _end(notice: str) -> NoReturn:
    status, _, message = notice.partition(" ")
    print(message, file=sys.stderr, flush=True)
    os._exit(int(status))
