"""CUDA graphs as a wrapper round any function whose shapes come from a few buckets."""

import logging
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

Function = Callable[..., tuple[Tensor, ...]]


def row_bucket(rows: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    return _round_up(rows, max(1, 2 ** rows.bit_length() // 4))


def span_bucket(span: int) -> int:
    """The next multiple of 128, or for a long span of about an eighth of it."""
    return _round_up(span, max(128, 2 ** span.bit_length() // 16))


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


class Graphs:
    """Runs a function eagerly when its key is new, captures it the next time, and replays it from then on.

    The function may update tensors that outlive it, but must not sync with the host or change Python state.
    A call made from inside another is part of the outer graph.
    """

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._replays: dict[Hashable, Function | None] = {}
        self._pool: Any = None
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
            elif self._replays[key] is None:
                self._replays[key] = self._capture(function, inputs)
            return (self._replays[key] or function)(*inputs)
        finally:
            self._inside = False

    def _capture(self, function: Function, inputs: tuple[Tensor, ...]) -> Function:
        fixed_inputs = [tensor.clone() for tensor in inputs]
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, pool=self._pool):
                outputs = function(*fixed_inputs)
        except RuntimeError as error:
            logger.warning("CUDA graphs are off, so decoding is slower. The capture failed: %s", error)
            self.enabled = False
            torch.cuda.set_stream(stream)  # a failed capture leaves its own stream current
            return function
        self._pool = graph.pool()

        def replay(*values: Tensor) -> tuple[Tensor, ...]:
            for fixed, value in zip(fixed_inputs, values, strict=True):
                fixed.copy_(value)
            graph.replay()
            # The graphs share one pool, so another's replay may overwrite these.
            return tuple(output.clone() for output in outputs)

        return replay
