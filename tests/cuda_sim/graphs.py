"""CUDA graphs. A capture runs its kernels, records them with their very memory, and then undoes what they wrote."""

import weakref
from contextlib import contextmanager

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from cuda_sim.state import caller, device, fault, tensors_in


class _Pool:
    def __init__(self):
        self.graphs = weakref.WeakSet()


class CUDAGraph:
    # cuBLAS has one workspace for all captures. It lies in the pool that first needs it, until any graph is freed.
    workspace_pool = None

    def __init__(self):
        self.kernels = []
        self.is_invalid = False
        self._pool = None
        self._is_captured = False
        self._workspace_pool = None
        self._own = {}  # the storages that the capture allocated, each with its host memory
        self._outside = {}  # those that it found, each with the line that first used it
        self._overwritten = []

    def pool(self):
        if not self._is_captured:
            fault("Called CUDAGraph::pool() without a preceding successful capture")
        return self._pool

    def replay(self):
        for storage, line in self._outside.values():
            if storage.expired():
                fault(f"a graph was replayed over freed memory, which it first used at {line}")
        if self._workspace_pool and not self._workspace_pool.graphs:
            fault("a graph was replayed over a cuBLAS workspace that was freed with another graph's pool")
        with torch.inference_mode():
            for other in self._pool.graphs - {self}:
                other._spoil_outputs()
            for function, args, kwargs, outputs in self.kernels:
                for recorded, fresh in zip(outputs, tensors_in([function(*args, **kwargs)]), strict=True):
                    if recorded is not None:
                        recorded.copy_(fresh)

    def allocated(self, tensor, host):
        storage = tensor.untyped_storage()
        self._own[storage._cdata] = StorageWeakRef(storage), host

    def before_kernel(self, name, tensors, written):
        if name in ("mm", "bmm", "addmm"):
            self._workspace_pool = CUDAGraph.workspace_pool = CUDAGraph.workspace_pool or self._pool
        for storage in (tensor.untyped_storage() for tensor in tensors if tensor.is_cuda):
            if storage._cdata not in self._own and storage._cdata not in self._outside:
                self._outside[storage._cdata] = StorageWeakRef(storage), caller()
        for tensor, host in written:
            if tensor.untyped_storage()._cdata not in self._own:
                self._overwritten.append((host, host.clone()))

    def _spoil_outputs(self):
        """Graphs in one pool reuse each other's memory, so what one returned is junk once another has run."""
        for _, host in self._own.values():
            host.untyped_storage().fill_(255)

    def _begin(self, pool):
        if device.capture:
            fault("a capture began inside another")
        self._pool = pool or _Pool()
        self._pool.graphs.add(self)
        device.allocating_to_pools.append(self._pool)
        device.capture = self
        device.stream = "capture"
        device.generator_is_capturing = True

    def _end(self):
        device.capture = None
        with torch.inference_mode():
            while self._overwritten:
                host, before = self._overwritten.pop()
                host.copy_(before)
        self._own = {key: (storage, host) for key, (storage, host) in self._own.items() if not storage.expired()}
        if self.is_invalid:  # as in torch 2.11, none of the clean-up below happens
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        end_allocating_to_pool(0, self._pool)
        device.stream = "default"
        device.generator_is_capturing = False
        self._is_captured = True

    def __del__(self):
        type(self).workspace_pool = None
        if device and device.capture:  # as Python exits, `device` may be gone already
            device.capture.is_invalid = True
            device.faults.append("a graph was freed during another's capture")


@contextmanager
def graph(captured, pool=None, capture_error_mode="global"):
    captured._begin(pool)
    try:
        yield
    finally:
        captured._end()


def end_allocating_to_pool(index, pool):
    if pool not in device.allocating_to_pools:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    device.allocating_to_pools.remove(pool)
