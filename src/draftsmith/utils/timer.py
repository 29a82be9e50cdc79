"""Wall-clock timing that includes the work queued on a GPU."""

import time
from collections.abc import Callable
from typing import Self

import torch


class Timer:
    """`seconds` adds up the time spent in all of the timer's `with` blocks."""

    def __init__(self, device: torch.device) -> None:
        self.seconds = 0.0
        self._device = device

    def __enter__(self) -> Self:
        synchronize(self._device)
        self._start = time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        synchronize(self._device)
        self.seconds += time.perf_counter() - self._start


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    with Timer(device) as timer:
        work()
    return timer.seconds


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
