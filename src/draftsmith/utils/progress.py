"""Progress on stderr: a bar on a terminal, and a line now and then in a log file."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30
_SECONDS_TO_SETTLE = 120


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with each amount of work finished."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    shown = console.is_terminal and logger.isEnabledFor(logging.INFO)
    bar = Progress(
        *columns,
        TextColumn("{task.fields[left]}"),
        console=console,
        disable=not shown,
        redirect_stdout=False,
        refresh_per_second=1,  # drawing takes time from whatever is being timed
    )
    task = bar.add_task(title, total=total, completed=done, left="")
    began = last_line = time.monotonic()
    gained = 0.0

    def advance(amount: float) -> None:
        nonlocal last_line, gained
        gained, now = gained + amount, time.monotonic()
        left = "estimating the time left"
        # The first steps carry the start-up, and would promise days.
        if gained > 0.03 * (total - done) or (gained >= 1 and now - began > _SECONDS_TO_SETTLE):
            left = f"about {_clock((now - began) * (total - done - gained) / gained)} left"
        if shown:
            bar.update(task, completed=done + gained, left=left)
        elif now - last_line > _SECONDS_BETWEEN_LINES:
            last_line = now
            logger.info("%s: %d of %d, %s", title, done + gained, total, left)

    if shown:
        bar.start()
    try:
        yield advance
        bar.update(task, completed=total, left=f"took {_clock(time.monotonic() - began)}")
    finally:
        if shown:
            bar.stop()


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=max(0, round(seconds)))
