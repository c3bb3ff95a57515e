"""Publishing in the background, in order for each name, where only the newest is worth sending."""

import functools
import logging
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from epaup.errors import EpaupError, WaitError, explain
from epaup.limits import LONGEST_WAIT
from epaup.secrecy import hide_secrets
from epaup_tx.publishing.published import Published

log = logging.getLogger("epaup.publisher")

_PATIENCE_SECONDS = 3
_POLL_SECONDS = 0.1
_SETTLE_SECONDS = 0.1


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
        self._given_up: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._hurried: set[str] = set()
        """The names whose threads a caller may be waiting for."""
        self._lock = threading.Condition()

    def add(self, name: str, job: Callable[[], Published]) -> Future[Published]:
        """The job takes the place of any that has not begun."""
        future: Future[Published] = Future()
        future.set_running_or_notify_cancel()  # Others may come to depend on it, so no cancelling.
        with self._lock:
            futures = self._waiting[name].futures if name in self._waiting else []
            futures.append(future)
            self._waiting[name] = _Waiting(job, futures)
            self._lock.notify_all()
            if name not in self._threads or not self._threads[name].is_alive():
                thread = threading.Thread(None, self._run, "epaup-publish", (name,), daemon=True)
                thread.start()
                self._threads[name] = thread
                guard = functools.partial(self._hold_up_exit, name, thread)
                threading.Thread(None, guard, "epaup-publish-exit", daemon=False).start()
        return future

    def finish(self, name: str, timeout: float | None = None) -> None:
        """Wait for what has been submitted to a name."""
        thread = self._hurry().get(name)
        if thread is None:
            return
        thread.join(None if timeout is None else min(timeout, LONGEST_WAIT))
        if thread.is_alive():
            raise WaitError(
                f"after {timeout:g} s, what was submitted to {name} is still being published",
                "wait for its future, and try again",
            )

    def close(self, *, is_interrupted: bool = False) -> None:
        """Wait for all that has been submitted. After Ctrl-C, give up what does not end soon."""
        running = self._hurry()
        patience_ends = time.monotonic() + _PATIENCE_SECONDS
        try:
            for name, thread in running.items():
                if thread in self._given_up:
                    continue
                thread.join(max(0, patience_ends - time.monotonic()))
                if thread.is_alive() and not is_interrupted:
                    log.warning("waiting until %s is published; Ctrl-C gives it up", name)
                    thread.join()
        finally:
            for name, thread in running.items():
                self._give_up(name, thread)

    def _hurry(self) -> dict[str, threading.Thread]:
        """Gives the threads that there are to wait for."""
        caller = threading.current_thread()  # A future's callback may publish.
        with self._lock:
            self._hurried.update(self._threads)
            self._lock.notify_all()
            return {name: thread for name, thread in self._threads.items() if thread is not caller}

    def _hold_up_exit(self, name: str, thread: threading.Thread) -> None:
        """So that a script's last step is sent even if it never closes, unless Ctrl-C ended it."""
        while thread.is_alive() and thread not in self._given_up:
            thread.join(_POLL_SECONDS)
            is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
            if is_interrupted and not threading.main_thread().is_alive():
                thread.join(_PATIENCE_SECONDS)
                self._give_up(name, thread)

    def _give_up(self, name: str, thread: threading.Thread) -> None:
        with self._lock:
            if self._threads.get(name) is not thread or thread in self._given_up:
                return
            self._given_up.add(thread)
            waiting = self._waiting.pop(name, None)
        error = WaitError(
            f"interrupted: the last step submitted to {name} may not be published",
            f"see `epaup-tx versions {name}`",
        )
        log.error("%s", error.line)
        for future in waiting.futures if waiting else ():
            future.set_exception(error)

    def _run(self, name: str) -> None:
        while self._run_next(name):
            with self._lock:
                # The step is still on its way to receivers, which may share this machine's cores.
                self._lock.wait_for(
                    lambda: name in self._waiting or name in self._hurried, _SETTLE_SECONDS
                )
            if name not in self._waiting:
                self._when_idle(name)

    def _run_next(self, name: str) -> bool:
        with self._lock:
            waiting = self._waiting.pop(name, None)
            if waiting is None:
                del self._threads[name]
                self._hurried.discard(name)
                return False
        # The newest future hears first, so a listener can tell whose result this is.
        try:
            published = waiting.job()
        except BaseException as error:
            if isinstance(error, Exception):  # No one may be looking at the future.
                log.error("a submission to %s failed: %s", name, explain(error).line)
            _let_go_of_frames(error)
            for future in reversed(waiting.futures):
                future.set_exception(error)
        else:
            for future in reversed(waiting.futures):
                future.set_result(published)
        return True


def _let_go_of_frames(error: BaseException) -> None:
    """A traceback's frames hold the snapshot, for as long as the caller keeps the future."""
    if not isinstance(error, EpaupError):
        error.add_note(hide_secrets("".join(traceback.format_exception(error))))
    error.__traceback__ = error.__context__ = error.__cause__ = None


def left_to_first_rank() -> Future[Published]:
    """A finished future that gives None, for a rank that does not publish."""
    future: Future[Any] = Future()
    future.set_result(None)
    return future
