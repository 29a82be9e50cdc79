"""The speed and memory of the devices that a run has, or would have."""

import re
from typing import NamedTuple

import psutil
import torch

from draftsmith.errors import DraftsmithError
from draftsmith.models.hardware import Hardware
from draftsmith.utils import launcher
from draftsmith.utils.timer import seconds_of


class _Datasheet(NamedTuple):
    memory_gib: float  # that a program can use
    teraflops: float  # dense, in bfloat16
    terabytes_per_second: float


# The figures are NVIDIA's.
_GPUS = {
    "B200": _Datasheet(178, 2250, 8.0),
    "H200": _Datasheet(139, 989, 4.8),
    "H100": _Datasheet(79, 989, 3.35),
    "A100": _Datasheet(79, 312, 2.04),
    "A100-40GB": _Datasheet(39, 312, 1.56),
    "L40S": _Datasheet(44, 362, 0.86),
    "L4": _Datasheet(22, 121, 0.3),
    "RTX4090": _Datasheet(23, 165, 1.01),
}
# These shares of the peaks are assumed. No GPU has been measured.
_GPU_FLOPS_SHARE = 0.4
_GPU_BANDWIDTH_SHARE = 0.6
_MATMUL_SHARE = 0.6  # of a large matmul's measured rate


class Devices(NamedTuple):
    name: str
    world_size: int
    is_gpu: bool
    memory_bytes: float  # of each
    flops: float  # that a whole model reaches on each
    bytes_per_second: float
    itemsize: int  # of the target's dtype

    def __str__(self) -> str:
        return f"{self.world_size} x {self.name}" if self.is_gpu or self.world_size > 1 else self.name


def named_devices(text: str) -> Devices:
    """Parse `--hardware`."""
    match = re.fullmatch(r"(?:([1-9]\d{0,4}) *X *)?(.+)", text.strip().upper())
    name = match[2].replace(" ", "").removesuffix("-80GB") if match else ""
    if not match or name not in _GPUS:
        raise DraftsmithError(
            f"Cannot read --hardware {text!r}. Write COUNTxNAME, such as 8xH100, with one of: {', '.join(_GPUS)}."
        )
    sheet = _GPUS[name]
    flops = _GPU_FLOPS_SHARE * sheet.teraflops * 1e12
    bandwidth = _GPU_BANDWIDTH_SHARE * sheet.terabytes_per_second * 1e12
    return Devices(name, int(match[1] or 1), True, sheet.memory_gib * 2**30, flops, bandwidth, itemsize=2)


def present_devices(hardware: Hardware, world_size: int) -> Devices:
    """A CPU, or a GPU that we have no figures for, is timed on a matmul and a read of memory."""
    device = hardware.device
    name = str(hardware.describe()["device"])
    itemsize = hardware.dtype.itemsize
    is_gpu = device.type == "cuda"
    if is_gpu:
        memory = torch.cuda.get_device_properties(device).total_memory
        memory *= torch.cuda.device_count() if hardware.is_spread else 1
        known = next((each for each in _GPUS if re.search(rf"\b{each}\b", name)), None)
        if known and itemsize == 2:
            return named_devices(known)._replace(name=name, world_size=world_size, memory_bytes=memory)
    else:
        memory = psutil.virtual_memory().total // launcher.local_world_size()
    flops, bandwidth = _measure(device, hardware.dtype, 2048 if is_gpu else 768)
    return Devices(name, world_size, is_gpu, memory, _MATMUL_SHARE * flops, bandwidth, itemsize)


def _measure(device: torch.device, dtype: torch.dtype, size: int) -> tuple[float, float]:
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    values = torch.ones(2**26, device=device)  # larger than any cache
    matmul = min(seconds_of(lambda: matrix @ matrix, device) for _ in range(5))
    read = min(seconds_of(values.sum, device) for _ in range(3))
    return 2 * size**3 / matmul, values.nbytes / read
