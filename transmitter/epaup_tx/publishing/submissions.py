"""Publishing in the background, in order for each name, where only the newest is worth sending."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from epaup.errors import WaitError, explain
from epaup.limits import LONGEST_WAIT
from epaup_tx.publishing.published import Published

log = logging.getLogger("epaup.publisher")


@dataclass(frozen=True)
class _Waiting:
    job: Callable[[], Published]
    futures: list[Future[Published]]
    """Its own last, after those of the submissions that gave way to it."""


class Submissions:
    """Each name has at most one job that runs, on a thread of its own, and one that waits.

    `when_idle` is given the name once its futures have their results and nothing waits.
    """

    def __init__(self, when_idle: Callable[[str], None]) -> None:
        self._when_idle = when_idle
        self._waiting: dict[str, _Waiting] = {}
        self._threads: dict[str, threading.Thread] = {}
        self._lock = threading.Lock()

    def add(self, name: str, job: Callable[[], Published]) -> Future[Published]:
        """The job takes the place of any that has not begun."""
        future: Future[Published] = Future()
        future.set_running_or_notify_cancel()  # Others may come to depend on it, so no cancelling.
        with self._lock:
            futures = self._waiting[name].futures if name in self._waiting else []
            futures.append(future)
            self._waiting[name] = _Waiting(job, futures)
            if name not in self._threads or not self._threads[name].is_alive():
                # Not a daemon, so that a script's last step is sent even if it never closes.
                thread = threading.Thread(None, self._run, "epaup-publish", (name,), daemon=False)
                thread.start()
                self._threads[name] = thread
        return future

    def finish(self, name: str | None = None, timeout: float | None = None) -> None:
        """Wait for what has been submitted to a name, or to any."""
        with self._lock:
            threads = [thread for own, thread in self._threads.items() if name in (None, own)]
        for thread in threads:
            if thread is threading.current_thread():  # A future's callback may publish.
                continue
            thread.join(None if timeout is None else min(timeout, LONGEST_WAIT))
            if thread.is_alive():
                raise WaitError(
                    f"after {timeout:g} s, what was submitted to {name} is still being published",
                    "wait for its future, and try again",
                )

    def _run(self, name: str) -> None:
        while self._run_next(name):
            if name not in self._waiting:
                self._when_idle(name)

    def _run_next(self, name: str) -> bool:
        with self._lock:
            waiting = self._waiting.pop(name, None)
            if waiting is None:
                del self._threads[name]
                return False
        # The newest future hears first, so a listener can tell whose result this is.
        try:
            published = waiting.job()
        except BaseException as error:
            if isinstance(error, Exception):  # No one may be looking at the future.
                log.warning("a submission to %s failed: %s", name, explain(error).line)
            for future in reversed(waiting.futures):
                future.set_exception(error)
        else:
            for future in reversed(waiting.futures):
                future.set_result(published)
        return True


def left_to_first_rank() -> Future[Published]:
    """A finished future that gives None, for a rank that does not publish."""
    future: Future[Any] = Future()
    future.set_result(None)
    return future
