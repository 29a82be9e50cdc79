"""Turns a time budget into a number of steps, by timing a few. The weights are as they were afterwards."""

import logging
import statistics
from collections.abc import Callable
from functools import partial

from draftsmith.corpus.shards import Example
from draftsmith.distributed.data_parallel import TrainableParams
from draftsmith.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from draftsmith.eval.timing import seconds
from draftsmith.models.hardware import tf32_matmuls
from draftsmith.train.dataset import CorpusDataset, own_micro_batches
from draftsmith.train.online_dataset import OnlineDataset
from draftsmith.train.optimizer import Optimizer
from draftsmith.train.task import Task

logger = logging.getLogger(__name__)

_TIMED_STEPS = 3


def steps_within(minutes: float, task: Task, feed: CorpusDataset | OnlineDataset, team: ProcessGroup) -> int:
    # A step's rows are of like length, so a few steps say little about the average one.
    tokens = feed.tokens_per_step or statistics.mean(_tokens(feed.rows(step)) for step in range(_TIMED_STEPS))
    step_seconds = max(team.all_gather_object(tokens * seconds_per_token(task, feed.rows, team)))
    steps = max(1, int(60 * minutes / step_seconds))
    logger.info("A step takes %.2f s, so %g minutes allow %d.", step_seconds, minutes, steps)
    return steps


def seconds_per_token(
    task: Task,
    rows_of: Callable[[int], list[Example]],
    team: ProcessGroup = SINGLE_PROCESS,
    timed_steps: int = _TIMED_STEPS,
) -> float:
    settings, device = task.settings, task.target.device
    rehearsal = Rehearsal(task, team)

    def rehearse(step: int, first_depth_only: bool) -> int:
        """Returns the tokens that it read."""
        rows = rows_of(step)
        rehearsal.step(rows, first_depth_only)
        return _tokens(rows)

    # A GPU compiles the loss for one shape, and then again for any.
    warm_ups, total = 2 if device.type == "cuda" else 1, 0.0
    for share, first_depth_only in ((settings.unroll_after, True), (1 - settings.unroll_after, False)):
        if share:
            timed = [seconds(partial(rehearse, n, first_depth_only), device) for n in range(warm_ups + timed_steps)]
            total += share * statistics.median(elapsed / count for count, elapsed in timed[warm_ups:])
    return total


class Rehearsal:
    """Steps as the trainer takes them, at a learning rate of zero."""

    def __init__(self, task: Task, team: ProcessGroup = SINGLE_PROCESS) -> None:
        self._task = task
        self._team = team
        self._weights = TrainableParams(task)
        self._optimizer = Optimizer(task.drafter, task.settings.model_copy(update={"learning_rate": 0.0}))

    def step(self, rows: list[Example], first_depth_only: bool = False) -> None:
        target = self._task.target
        with tf32_matmuls(target.hardware):
            for batch in own_micro_batches(rows, [], self._task.settings, self._team):
                inputs = {key: value.to(target.device) for key, value in batch.items()}
                self._weights(first_depth_only=first_depth_only, **inputs).backward()
            for weight in self._weights.parameters():
                if weight.grad is not None:
                    weight.grad.nan_to_num_(0, 0, 0)  # even at a rate of zero, one would spoil the weights
            self._optimizer.step()
        self._optimizer.zero_grad()


def _tokens(rows: list[Example]) -> int:
    return sum(len(row.token_ids) for row in rows)
