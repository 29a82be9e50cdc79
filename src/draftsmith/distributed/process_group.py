"""The processes that a launcher started together: how they share work, wait for each other and fail together."""

import atexit
import gc
import os
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist

from draftsmith.errors import DraftsmithError
from draftsmith.utils import launcher
from draftsmith.utils.terminal import write_line

Item = TypeVar("Item")
Result = TypeVar("Result")

# A rank may wait for days while others write a corpus, far longer than training's collectives are allowed to.
_TIMEOUT = timedelta(days=14)
_FAILURE_KEY = "failure"
_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class ProcessGroup:
    """Ranks that exchange Python objects. Every rank must make the same calls in the same order."""

    rank: int = 0
    world_size: int = 1
    gloo_group: dist.ProcessGroup | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.world_size]

    def all_gather_object(self, value: Item) -> list[Item]:
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, self.gloo_group)
        return values

    def barrier(self) -> None:
        self.all_gather_object(None)

    def run_on_main(self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank 0, and return its result on every rank."""
        result: Any = function() if self.is_main else None
        return self.all_gather_object(result)[0]

    def map(self, items: Sequence[Item], function: Callable[[Sequence[Item]], Sequence[Result]]) -> list[Result]:
        """Call `function` on this rank's shard of `items`, and return the results of all ranks in the items' order."""
        shards = self.all_gather_object(list(function(self.shard(items))))
        return [shards[index % self.world_size][index // self.world_size] for index in range(len(items))]

    def new_group(self, is_member: bool) -> "ProcessGroup | None":
        """Return a group of the ranks that pass True, and None to the rest. Call it on the group of a whole launch."""
        members = [rank for rank, joins in enumerate(self.all_gather_object(is_member)) if joins]
        if len(members) == self.world_size:
            return self
        gloo_group = dist.new_group(members, _TIMEOUT, "gloo")
        return ProcessGroup(members.index(self.rank), len(members), gloo_group) if is_member else None


SINGLE_PROCESS = ProcessGroup()


@contextmanager
def launched_process_group(on_gpus: bool) -> Iterator[ProcessGroup]:
    """Yield all ranks of this launch. If one of them fails inside the block, the others exit with its message."""
    if not launcher.is_launched():
        if launcher.world_size() > 1:
            raise DraftsmithError(
                f"{launcher.world_size()} processes were started without a launcher, so each would do all the work. "
                "Start them with `accelerate launch --config_file recipes/accelerate/ddp.yaml`."
            )
        yield SINGLE_PROCESS
        return
    group, store = _init_process_group(on_gpus)
    atexit.unregister(_destroy_process_group)  # After a failure it could wait for the other ranks.
    try:
        with _exit_when_another_rank_fails(store):
            yield group
            group.barrier()
    except BaseException as error:
        if group.world_size > 1:
            _report_failure(store, group.rank, error)
        raise
    group.barrier()  # Rank 0 may host the store, so it must stay until no rank polls that any more.
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    """Gloo's threads end only with the last reference to their group, and abort Python if they outlive it."""
    dist.destroy_process_group()
    _init_process_group.cache_clear()
    gc.collect()


@cache
def _init_process_group(on_gpus: bool) -> tuple[ProcessGroup, dist.Store]:
    """Also set up torch's default process group, which Accelerate and DeepSpeed adopt for training."""
    store, rank, world_size = next(dist.rendezvous("env://"))
    # The launcher's store outlives a restart, and would still hold the failure that caused it.
    store = dist.PrefixStore(f"draftsmith-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    return ProcessGroup(rank, world_size, dist.new_group(timeout=_TIMEOUT, backend="gloo")), store


@contextmanager
def _exit_when_another_rank_fails(store: dist.Store) -> Iterator[None]:
    """Poll the launcher's store from a thread.

    Gloo alone would not do. It notices a failed rank only in a collective, only once that process has closed its
    sockets, and cannot pass on the error message or the exit status.
    """
    finished = threading.Event()

    def poll() -> None:
        try:
            while not finished.wait(_POLL_SECONDS):
                if store.check([_FAILURE_KEY]):
                    _exit_with(store.get(_FAILURE_KEY).decode())
        except dist.DistError:
            _exit_with("1 The launcher on the first machine has exited, so this process stops too.")

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _report_failure(store: dist.Store, rank: int, error: BaseException) -> None:
    if isinstance(error, DraftsmithError):
        notice = f"2 Process {rank} error: {error}"
    elif isinstance(error, SystemExit | KeyboardInterrupt):
        notice = f"{int(getattr(error, 'code', 130))} Process {rank} was stopped."
    else:
        notice = f"1 Process {rank} failed:\n{''.join(traceback.format_exception(error))}"
    # One failure breaks the other ranks' collectives too, and only the first failure is the cause.
    first_notice = store.compare_set(_FAILURE_KEY, "", notice).decode()
    if first_notice != notice:
        _exit_with(first_notice)


def _exit_with(notice: str) -> NoReturn:
    """A notice is an exit status, a space and a message."""
    status, _, message = notice.partition(" ")
    write_line(message)
    os._exit(int(status))
