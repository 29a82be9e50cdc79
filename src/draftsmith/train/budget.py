"""Turns a time budget into a number of steps, by timing a few. The weights are as they were afterwards."""

import logging
import statistics
from functools import partial

from draftsmith.eval.timing import seconds
from draftsmith.ranks import Team
from draftsmith.train.batches import Batches, own_micro_batches
from draftsmith.train.optimizer import Optimizer
from draftsmith.train.stream import Stream
from draftsmith.train.task import Task

logger = logging.getLogger(__name__)

_TIMED_STEPS = 3


def steps_within(minutes: float, task: Task, feed: Batches | Stream, team: Team) -> int:
    settings, device = task.settings, task.target.device
    optimizer = Optimizer(task.drafter, settings.model_copy(update={"learning_rate": 0.0}))

    def rehearse(step: int, first_depth_only: bool) -> int:
        """Returns the tokens that it read."""
        rows = feed.rows(step)
        for batch in own_micro_batches(rows, [], settings, team):
            with task.autocast():
                loss = task.train()(first_depth_only, **{key: value.to(device) for key, value in batch.items()})
            loss.backward()
        for weight in task.parameters():
            if weight.grad is not None:
                weight.grad.nan_to_num_(0, 0, 0)  # even at a rate of zero, one would spoil the weights
        optimizer.step()
        optimizer.zero_grad()
        return sum(len(row.token_ids) for row in rows)

    step_seconds = 0.0
    for share, first_depth_only in ((settings.unroll_after, True), (1 - settings.unroll_after, False)):
        if share:
            # The first two warm up: a GPU compiles the loss for one shape, and then again for any.
            timed = [seconds(partial(rehearse, step, first_depth_only), device) for step in range(2 + _TIMED_STEPS)][2:]
            # A step's rows are of like length, so a few steps say little about the average one.
            tokens = feed.tokens_per_step or statistics.mean(count for count, _ in timed)
            step_seconds += share * tokens * statistics.median(elapsed / count for count, elapsed in timed)
    step_seconds = max(team.gather(step_seconds))
    steps = max(1, int(60 * minutes / step_seconds))
    logger.info("A step takes %.2f s, so %g minutes allow %d.", step_seconds, minutes, steps)
    return steps
