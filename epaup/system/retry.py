"""Trying again after a passing fault."""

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
