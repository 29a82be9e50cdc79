"""Stopping on request. All that a run writes is whole or absent, so only training has something to save first."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

logger = logging.getLogger(__name__)

REQUEUE = 75  # EX_TEMPFAIL of sysexits.h

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


def stop(number: int) -> NoReturn:
    logger.warning("Stopped by %s. Run the same command again to go on from here.", signal.Signals(number).name)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(REQUEUE)


@contextmanager
def exit_on_signal() -> Iterator[None]:
    with _handled_by(stop):
        yield


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Gives the list of signals that have come, for the caller to `stop` on. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int) -> None:
        if number == signal.SIGINT and number in received:
            stop(number)
        received.append(number)
        logger.info("Saving a checkpoint after this step, and then stopping.")

    with _handled_by(note):
        yield received


@contextmanager
def _handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    """Only the main thread can handle signals, and one that the caller ignores stays ignored."""
    is_main = threading.current_thread() is threading.main_thread()
    ours = [number for number in _SIGNALS if is_main and signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, lambda number, _: handler(number)) for number in ours}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
