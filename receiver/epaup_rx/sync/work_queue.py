"""Work for threads: names that need attention at some time, and jobs that may take long."""

import heapq
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from epaup.limits import LONGEST_WAIT

log = logging.getLogger("epaup.receiver")

_AHEAD_OF_ALL = -1.0


class WorkQueue:
    """Which names need attention, and when. A name goes to one worker at a time."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[str, float] = {}
        self._soonest: list[tuple[float, int, str]] = []  # A heap, in which entries may be stale.
        self._arrivals = itertools.count()
        self._taken: set[str] = set()
        self._is_closed = False

    def add(self, name: str, delay: float = 0) -> None:
        self._add(name, time.monotonic() + delay)

    def add_urgent(self, name: str) -> None:
        """Put a name before all that are merely due."""
        self._add(name, _AHEAD_OF_ALL)

    def take(self) -> str | None:
        """Wait for a name that is due, and say `done` after. None once the queue is closed."""
        with self._changed:
            while not self._is_closed:
                if not self._soonest:
                    self._changed.wait()
                    continue
                when, _, name = self._soonest[0]
                seconds = when - time.monotonic()
                if self._due.get(name) != when or name in self._taken:
                    heapq.heappop(self._soonest)
                elif seconds > 0:
                    self._changed.wait(min(seconds, LONGEST_WAIT))
                else:
                    heapq.heappop(self._soonest)
                    del self._due[name]
                    self._taken.add(name)
                    if self._soonest:
                        self._changed.notify()  # Someone else must now mind the next.
                    return name
            return None

    def done(self, name: str) -> None:
        with self._changed:
            self._taken.discard(name)
            if name in self._due:
                self._push(name)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _add(self, name: str, when: float) -> None:
        with self._changed:
            if name in self._due and self._due[name] <= when:
                return
            self._due[name] = when
            if name not in self._taken:
                self._push(name)

    def _push(self, name: str) -> None:
        heapq.heappush(self._soonest, (self._due[name], next(self._arrivals), name))
        self._changed.notify()


class JobPool:
    """Runs jobs in order, a few at a time.

    Unlike those of `concurrent.futures`, its threads do not hold up the program's exit.
    """

    def __init__(self, size: int, name: str) -> None:
        self._size = size
        self._name = name
        self._changed = threading.Condition()
        self._jobs: deque[Callable[[], object]] = deque()
        self._threads: list[threading.Thread] = []
        self._idle = 0
        self._is_closed = False

    def submit(self, job: Callable[[], object]) -> None:
        with self._changed:
            if self._is_closed:
                return
            self._jobs.append(job)
            if self._idle < len(self._jobs) and len(self._threads) < self._size:
                self._threads.append(start_thread(self._work, self._name))
            self._changed.notify()

    def close(self) -> None:
        """Drop the jobs that have not begun, and wait for the others."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        join_threads(self._threads)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._idle += 1
                self._changed.wait_for(lambda: self._jobs or self._is_closed)
                self._idle -= 1
                if self._is_closed:
                    return
                job = self._jobs.popleft()
            try:
                job()
            except Exception:
                log.exception("a %s failed", self._name)
            del job  # It may hold a release's buffers.


def start_thread(work: Callable[[], object], name: str) -> threading.Thread:
    thread = threading.Thread(target=work, name=f"epaup-{name}", daemon=True)
    thread.start()
    return thread


def join_threads(threads: Iterable[threading.Thread]) -> None:
    for thread in threads:
        if thread is not threading.current_thread():  # A callback may close its receiver.
            thread.join()
