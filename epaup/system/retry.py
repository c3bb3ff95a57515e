"""Trying again after a passing fault."""

import math
import random
import time
from collections.abc import Callable
from typing import TypeVar

from epaup.errors import EpaupError, UnavailableError

T = TypeVar("T")


def backoff(failures: int, longest: float) -> float:
    """Seconds to pause after so many failures. Jittered, so that a fleet does not return at once."""
    doubled = 0.025 * 2.0 ** min(failures, 20)
    return min(longest, doubled) * random.uniform(0.5, 1)


def retry(
    call: Callable[[], T],
    seconds: float,
    *,
    on: type[EpaupError] = UnavailableError,
    longest_pause: float = 1.0,
    before_pause: Callable[[EpaupError], object] | None = None,
) -> T:
    """Repeat a call that fails with `on`, for up to `seconds`. Then its last error is raised."""
    deadline = time.monotonic() + seconds
    failures = 0
    while True:
        try:
            return call()
        except on as error:
            left = deadline - time.monotonic()
            if left <= 0:
                raise
            if before_pause:
                before_pause(error)
            failures += 1
            time.sleep(min(left, backoff(failures, longest_pause)))


class Reconnection:
    """Pauses between attempts on a link, until it has given nothing for `seconds`.

    One that has never worked is given up at once, since its address is more likely wrong.
    """

    def __init__(self, seconds: float, fewest_attempts: int = 1) -> None:
        self._seconds = seconds
        self._fewest_attempts = fewest_attempts
        self._failures = 0
        self._give_up_at = -math.inf

    def note_progress(self) -> None:
        self._failures = 0
        self._give_up_at = math.inf

    def pause_or_raise(self, error: EpaupError) -> None:
        self._failures += 1
        self._give_up_at = min(self._give_up_at, time.monotonic() + self._seconds)
        if self._failures >= self._fewest_attempts and time.monotonic() >= self._give_up_at:
            raise error
        time.sleep(backoff(self._failures, 1))
