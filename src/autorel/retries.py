"""Trying a request again after a temporary fault, and pausing for as long as a server asks."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_random_exponential

LOOPBACK = ("localhost", "127.0.0.1", "::1")
BACKOFF_SECONDS, LONGEST_BACKOFF, LONGEST_PAUSE = 0.5, 30, 600


class Stopped(Exception):
    """Another request has ended the run."""


class Retries:
    """The retries of all threads that call one server. Setting ``stop`` ends their waits with ``Stopped``."""

    def __init__(self, retries: int, passing: type[Exception]) -> None:
        self.retries, self.passing, self.stop = retries, passing, threading.Event()
        self._lock, self._resume = threading.Lock(), 0.0

    def call[T](self, attempt: Callable[[], T]) -> T:
        """Call until no ``passing`` error is raised, with a growing, random wait between tries."""
        retrying = Retrying(
            retry=retry_if_exception_type(self.passing),
            stop=stop_after_attempt(self.retries + 1),
            wait=wait_random_exponential(BACKOFF_SECONDS, LONGEST_BACKOFF),
            sleep=self._sleep,
            reraise=True,
        )
        return retrying(attempt)

    def pause(self, seconds: float) -> None:
        """Hold back every thread, since a rate limit counts all of their requests."""
        with self._lock:
            self._resume = max(self._resume, time.monotonic() + seconds)

    def wait(self) -> None:
        """Call before each request, to wait out any pause."""
        self._sleep(0)
        while (pause := self._resume - time.monotonic()) > 0:
            self._sleep(pause)

    def _sleep(self, seconds: float) -> None:
        if self.stop.wait(max(seconds, 0)):
            raise Stopped


def is_passing(status: int) -> bool:
    """Whether another try may get another HTTP status."""
    return status in (408, 409, 429) or status >= 500


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a server asks to be left alone, which it may give as a date."""
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) / per_second) < 1e9:
                return seconds
    with suppress(KeyError, ValueError):
        return max(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(), 0)
    return 0
