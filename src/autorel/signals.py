"""Stopping on SIGTERM and SIGHUP as on Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Stopped(KeyboardInterrupt):
    """A signal asked the command to stop. Whatever cleans up after Ctrl-C also handles this."""

    def __init__(self, number: int) -> None:
        self.number = number


def set_handler(number: int, handler: Any) -> None:
    """Only the main thread can set a handler, and one that Python did not set (None) cannot be put back."""
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(number, handler)


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Raise ``Stopped`` on a stop signal, even if a library turns the interruption into another error."""
    received = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        raise Stopped(number)

    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        for number, handler in before.items():
            if handler != signal.SIG_IGN:  # As under nohup.
                set_handler(number, stop)
        yield
    except BaseException:
        if received:
            raise Stopped(received[0]) from None
        raise
    finally:
        for number, handler in before.items():
            set_handler(number, handler)


@contextmanager
def sigterm_kept() -> Iterator[None]:
    """Put the SIGTERM handler back after a library has replaced it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        set_handler(signal.SIGTERM, handler)
