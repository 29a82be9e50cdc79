"""Shows progress on stderr, as a bar on a terminal and as an occasional line in a log file."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10
_SECONDS_TO_SETTLE = 120


class Advance(Protocol):
    def __call__(self, amount: float, status: str = "", /) -> None:
        """Note an amount of finished work. `status` is shown beside it."""


@contextmanager
def progress(title: str, total: int, done: int = 0, transient: bool = False) -> Iterator[Advance]:
    """A transient bar is erased at the end."""
    console = Console(stderr=True)
    show_bar = console.is_terminal and logger.isEnabledFor(logging.INFO)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[left]}"),
        console=console,
        disable=not show_bar,
        transient=transient,
        redirect_stdout=False,
        refresh_per_second=1,  # Drawing takes time from whatever is being timed.
    )
    task = bar.add_task(title, total=total, completed=done, left="")
    started_at = time.monotonic()
    logged_at = started_at
    advanced = 0.0

    def advance(amount: float, status: str = "") -> None:
        nonlocal logged_at, advanced
        advanced += amount
        now = time.monotonic()
        left = "estimating the time left"
        # The first steps include the start-up time, so an estimate from them would be far too long.
        if advanced > 0.03 * (total - done) or (advanced >= 1 and now - started_at > _SECONDS_TO_SETTLE):
            left = f"about {_duration((now - started_at) * (total - done - advanced) / advanced)} left"
        left = f"{status}, {left}" if status else left
        if show_bar:
            bar.update(task, completed=done + advanced, left=left)
        elif now - logged_at > _SECONDS_BETWEEN_LINES:
            logged_at = now
            logger.info("%s: %d of %d, %s", title, done + advanced, total, left)

    if show_bar:
        bar.start()
    try:
        yield advance
        bar.update(task, completed=total, left=f"took {_duration(time.monotonic() - started_at)}")
    finally:
        if show_bar:
            bar.stop()


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=max(0, round(seconds)))
