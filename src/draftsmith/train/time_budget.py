"""Turns a time budget into a number of training steps, by timing a few steps that change no weight."""

import itertools
import logging
import statistics
import time
from collections.abc import Callable
from functools import partial

from draftsmith.corpus.shards import Example
from draftsmith.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from draftsmith.models.hardware import tf32_matmuls
from draftsmith.train.dataset import Dataset, micro_batches
from draftsmith.train.loop import summed_loss, trainable_params
from draftsmith.train.optimizer import Optimizer
from draftsmith.train.task import Task
from draftsmith.utils.timer import Timer

logger = logging.getLogger(__name__)

_TIMED_STEPS = 3
_TIMED_SHARE = 0.015  # of a stage's time. A few steps on a shared machine can be far from the mean
_MAX_TIMED_SECONDS = 30


def steps_within(minutes: float, task: Task, dataset: Dataset, group: ProcessGroup) -> int:
    # The examples of a step are of similar length, so the steps that we time say little about the average length.
    tokens_per_step = dataset.tokens_per_step
    if not tokens_per_step:
        tokens_per_step = statistics.mean(_num_tokens(dataset.examples(step)) for step in range(_TIMED_STEPS))
    local_seconds = tokens_per_step * seconds_per_token(
        task, dataset.examples, group, timed_seconds=_TIMED_SHARE * 60 * minutes
    )
    step_seconds = max(group.all_gather_object(local_seconds))
    steps = max(1, int(60 * minutes / step_seconds))
    logger.info("A training step takes %.2f s, so %.3g minutes allow %d steps.", step_seconds, minutes, steps)
    return steps


def seconds_per_token(
    task: Task,
    examples_of_step: Callable[[int], list[Example]],
    group: ProcessGroup = SINGLE_PROCESS,
    timed_steps: int = _TIMED_STEPS,
    timed_seconds: float = 0,
) -> float:
    """Return the mean over a whole stage, whose early steps may train the first depth only.

    Each kind of step is timed for `timed_seconds`, and at least `timed_steps` times.
    """
    device = task.target.device
    dummy_run = DummyRun(task, group)
    warmup_steps = 2 if device.type == "cuda" else 1  # A GPU compiles the loss for one shape, and then for any.

    def median_seconds(first_depth_only: bool) -> float:
        timings = []
        deadline = time.monotonic() + min(timed_seconds, _MAX_TIMED_SECONDS)
        for step in itertools.count():
            with Timer(device) as timer:
                examples = examples_of_step(step)  # An online stage decodes them, so this is timed too.
                dummy_run.step(examples, first_depth_only)
            timings.append(timer.seconds / _num_tokens(examples))
            if step + 1 >= warmup_steps + timed_steps and any(group.all_gather_object(time.monotonic() > deadline)):
                break
        return statistics.median(timings[warmup_steps:])

    early_fraction = task.settings.unroll_after
    early = early_fraction * median_seconds(first_depth_only=True) if early_fraction else 0.0
    return early + (1 - early_fraction) * median_seconds(first_depth_only=False)


class DummyRun:
    """Takes this rank's part of training steps at a learning rate of zero, with no backend wrapped around it."""

    def __init__(self, task: Task, group: ProcessGroup = SINGLE_PROCESS) -> None:
        self._task = task
        self._group = group
        self._params = trainable_params(task)
        self._optimizer = Optimizer(task.drafter, task.settings.model_copy(update={"learning_rate": 0.0}))

    def step(self, examples: list[Example], first_depth_only: bool = False) -> None:
        task = self._task
        with tf32_matmuls(task.target.hardware):
            for micro_batch in micro_batches(examples, [], task.settings, self._group):
                self._params(partial(summed_loss, task, micro_batch, first_depth_only)).backward()
            for parameter in self._params.parameters():
                if parameter.grad is not None:
                    parameter.grad.nan_to_num_(0, 0, 0)  # Even at a learning rate of zero, a NaN would spoil a weight.
            self._optimizer.step()
        self._optimizer.zero_grad()


def _num_tokens(examples: list[Example]) -> int:
    return sum(len(example.token_ids) for example in examples)
