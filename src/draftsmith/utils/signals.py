"""Stops on a signal. Every file of a run is written atomically, so only training has something to save first."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

logger = logging.getLogger(__name__)

REQUEUE = 75  # This exit status, EX_TEMPFAIL in sysexits.h, asks a job script to requeue the job.

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


def stop(number: int) -> NoReturn:
    logger.warning("Stopped by %s. Run the same command again to go on from here.", signal.Signals(number).name)
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(REQUEUE)


@contextmanager
def exit_on_signal() -> Iterator[None]:
    with _handled_by(stop):
        yield


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield the list of signals received so far, for the caller to `stop` on. A second Ctrl-C stops at once."""
    received: list[int] = []

    def defer(number: int) -> None:
        if number == signal.SIGINT and number in received:
            stop(number)
        received.append(number)
        logger.info("Saving a checkpoint after this step, and then stopping.")

    with _handled_by(defer):
        yield received


@contextmanager
def _handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    """Install the handler for a while. Only the main thread can, and a signal that is ignored stays ignored."""
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, lambda received, _: handler(received))
    try:
        yield
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler)
