"""Captures and replays CUDA graphs for any function whose shapes come from a few buckets."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from draftsmith.models.execution import fall_back, record_use

Function = Callable[..., tuple[Tensor, ...]]


class CUDAGraphRunner:
    """A function runs eagerly when its key is new, is captured the next time, and is replayed from then on.

    The function may update tensors that outlive it, but must not sync with the host or change Python state.
    A call made from inside another is part of the outer graph.
    """

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._replays: dict[Hashable, Function | None] = {}
        self._failure: str | None = None
        self._inside = False

    def run(self, key: Hashable, function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
        if not self.enabled or self._inside:
            return function(*inputs)
        key = (key, *(tensor.shape for tensor in inputs))
        self._inside = True
        try:
            if key not in self._replays:
                # Compilation and cuBLAS's set-up happen here; they cannot during a capture.
                self._replays[key] = None
                return function(*inputs)
            if not (self._replays[key] or self._failure):
                try:
                    self._replays[key] = self._capture(function, inputs)
                except RuntimeError as error:
                    self._failure = fall_back("A CUDA graph capture failed", error)
            record_use("cuda_graphs", self._failure)
            replay = None if self._failure else self._replays[key]
            return (replay or function)(*inputs)
        finally:
            self._inside = False

    def _capture(self, function: Function, inputs: tuple[Tensor, ...]) -> Function:
        fixed_inputs = [tensor.clone() for tensor in inputs]
        pool = _MemoryPool.shared()
        with pool.capture() as graph:
            outputs = function(*fixed_inputs)
        return _CapturedGraph(graph, pool, fixed_inputs, outputs)


@dataclass
class _CapturedGraph:
    graph: torch.cuda.CUDAGraph
    pool: "_MemoryPool"
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]

    def __call__(self, *values: Tensor) -> tuple[Tensor, ...]:
        for fixed, value in zip(self.inputs, values, strict=True):
            fixed.copy_(value)
        self.graph.replay()
        # The graphs share one pool, so another's replay may overwrite these.
        return tuple(output.clone() for output in self.outputs)


class _MemoryPool:
    """One pool holds the memory of all engines' graphs on a device, and is freed with the last graph.

    A pool for each engine would be unsafe. All graphs use one cuBLAS workspace, which lies in the pool of the first,
    and recent versions of torch free it with that pool (pytorch#193402).
    """

    def __init__(self) -> None:
        # A graph names its pool only after a successful capture, and the name is needed after a failed one.
        self._owner = torch.cuda.CUDAGraph()
        with _capturing(self._owner):
            torch.zeros(1, device="cuda")

    @classmethod
    def shared(cls) -> "_MemoryPool":
        device = torch.cuda.current_device()
        return _pools.setdefault(device, _pools.get(device) or cls())

    @contextmanager
    def capture(self) -> Iterator[torch.cuda.CUDAGraph]:
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.current_stream()
        try:
            with _capturing(graph, self._owner.pool()):
                yield graph
        except RuntimeError as error:
            if torch.cuda.current_stream() == stream:
                raise
            # CUDA invalidated the capture, so torch failed to end it. The error before that one is the cause.
            torch.cuda.set_stream(stream)
            self._abandon(graph)
            raise (error.__context__ if isinstance(error.__context__, RuntimeError) else error) from None

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        """Take the allocator and the random generator out of the capture that they believe to be still under way."""
        device = torch.cuda.current_device()
        # torch 2.11 would never again release cached memory (pytorch#180395). Later versions need no help, and raise.
        with suppress(RuntimeError):
            torch.cuda.memory._cuda_endAllocateToPool(device, self._owner.pool())
        _abandoned.append((self, graph))
        del _pools[device]
        _MemoryPool()  # a capture that succeeds resets the generator


_pools: WeakValueDictionary[int, _MemoryPool] = WeakValueDictionary()
_abandoned: list[tuple[_MemoryPool, torch.cuda.CUDAGraph]] = []  # torch still points at these, so they are never freed


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any = None) -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()  # freeing a dead graph would invalidate the capture (pytorch#161037)
    try:
        # In the default mode, so would a CUDA call from another thread, such as NCCL's watchdog.
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            yield
    finally:
        if was_enabled:
            gc.enable()
