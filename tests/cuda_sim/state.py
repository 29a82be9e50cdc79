"""What the simulated device is doing, and the faults that it has seen."""

import sys
import warnings
from dataclasses import dataclass, field

import torch


@dataclass
class Device:
    capture: object = None  # the graph being captured
    stream: str = "default"
    warns_of_syncs: bool = False
    faults: list[str] = field(default_factory=list)  # kept as well as raised, since the caller may catch the error
    # After an invalidated capture, torch 2.11 leaves these two as they were during it.
    allocating_to_pools: list = field(default_factory=list)
    generator_is_capturing: bool = False


device = Device()


def fault(message):
    device.faults.append(f"{message}, at {caller()}")
    raise RuntimeError(message)


def sync(cause):
    """The host waits for the device."""
    if device.capture:
        device.capture.is_invalid = True
        fault(f"CUDA error: operation not permitted when stream is capturing ({cause})")
    if device.warns_of_syncs:
        warnings.warn(f"called a synchronizing CUDA operation ({cause}, at {caller()})", stacklevel=1)


def caller():
    """The innermost line of Draftsmith on the stack."""
    frame = sys._getframe()
    while frame:
        _, is_ours, file = frame.f_code.co_filename.rpartition("/draftsmith/")
        if is_ours and not file.startswith((".venv/", "tests/")):
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return "a line outside Draftsmith"


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found
