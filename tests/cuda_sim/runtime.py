"""`torch.cuda` and `torch.compile`, as far as Draftsmith and its libraries call them."""

import atexit
import functools
import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch._dynamo  # it lists the functions of torch.cuda as it loads, and must find the real ones

from cuda_sim import graphs
from cuda_sim.state import device, sync

H100 = SimpleNamespace(
    name="Simulated H100",
    major=9,
    minor=0,
    total_memory=81559 * 2**20,
    is_integrated=False,
    multi_processor_count=132,
    memory_clock_rate=2619000,
    memory_bus_width=5120,
)


def patch_torch():
    memory = torch.ops.cuda_sim
    rng_state = torch.zeros(16, dtype=torch.uint8)
    # Kernels draw from the CPU's generator, which is seeded and saved by itself.
    random = {
        **dict.fromkeys(("manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all"), _returns(None)),
        "get_rng_state": _returns(rng_state),
        "get_rng_state_all": _returns([rng_state]),
    }
    functions = {
        **random,
        **dict.fromkeys(("_lazy_init", "init", "set_device", "empty_cache"), _returns(None)),
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), _returns(True)),
        **dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), _returns(0)),
        "device_count": _returns(1),
        "device": _DeviceContext,
        "get_device_properties": _returns(H100),
        "get_device_name": _returns(H100.name),
        "get_device_capability": _returns((H100.major, H100.minor)),
        "current_stream": lambda *_: torch.Stream(int(device.stream == "capture"), 0, 1),
        "set_stream": lambda stream: setattr(device, "stream", "capture" if stream.stream_id else "default"),
        "synchronize": lambda *_: sync("synchronize"),
        "set_sync_debug_mode": lambda mode: setattr(device, "warns_of_syncs", mode == "warn"),
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.graph,
        "is_current_stream_capturing": lambda: device.capture is not None,
        "mem_get_info": lambda *_: (H100.total_memory - memory.allocated_bytes(), H100.total_memory),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda *_: memory.allocated_bytes()),
        "max_memory_allocated": lambda *_: memory.peak_bytes(),
        "reset_peak_memory_stats": lambda *_: memory.reset_peak(),
    }
    vars(torch.cuda).update(functions)
    vars(torch.cuda.random).update(random)
    torch.cuda.memory._cuda_endAllocateToPool = graphs.end_allocating_to_pool

    # A CPU build has no allocator for CUDA storages, which deepcopy and torch.load ask for.
    torch.UntypedStorage.clone = lambda self: _as_bytes(self).clone().untyped_storage()
    torch.UntypedStorage.to = lambda self, *, device, non_blocking=False: _as_bytes(self).to(device).untyped_storage()
    # There is no Triton, and Dynamo cannot trace these kernels. Tests on the CPU cover the tracing.
    torch.compile = _compile
    atexit.register(_fail_on_faults)


class _DeviceContext(nullcontext):
    def __init__(self, device=None):
        super().__init__()


def _compile(function=None, **_):
    if function is None:  # as a decorator with options
        return _compile
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def _returns(value):
    return lambda *args, **kwargs: value


def _as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _fail_on_faults():
    """Even a process that caught them all."""
    if device.faults:
        sys.stdout.flush()
        print("Faults on the simulated device:", *device.faults, sep="\n  ", file=sys.stderr, flush=True)
        os._exit(1)
