"""How much memory is left on a device, within whatever limit a container, SLURM or `ulimit` has set."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# For each version of cgroups: the limit, the usage, and the key in memory.stat for the page cache that can be dropped.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return max(0, min(psutil.virtual_memory().available, *_free_in_cgroups(), *_free_in_process(), sys.maxsize))


def _free_in_cgroups() -> Iterator[int]:
    """The limit may be on any ancestor of this process's group. SLURM puts it on the job, and not on the step."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, cache_key = _CGROUP_FILES[controller]
        for ancestor in (Path(group), *Path(group).parents):
            folder = _CGROUP_ROOT / controller / ancestor.relative_to("/")
            with suppress(OSError, ValueError):  # There is no such group in this container, or the limit is "max".
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = int((folder / usage_file).read_text()) - int(statistics.get(cache_key, 0))
                yield int((folder / limit_file).read_text()) - used


def _free_in_process() -> Iterator[int]:
    """Without cgroups, SLURM polls a job's memory, and kills it once that is over what it asked for."""
    process = psutil.Process()
    used = process.memory_info()
    megabytes = int(os.environ.get("SLURM_MEM_PER_NODE") or 0)
    megabytes = megabytes or int(os.environ.get("SLURM_MEM_PER_CPU") or 0) * int(
        os.environ.get("SLURM_CPUS_ON_NODE") or 0
    )
    if megabytes:
        yield megabytes * 2**20 - used.rss
    if sys.platform == "linux":
        for resource, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                yield limit - size
