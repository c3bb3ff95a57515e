"""Work on frames in parallel, in order, in bounded memory."""

import itertools
import math
import os
import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from epaup.limits import MIB

T = TypeVar("T")
R = TypeVar("R")

# Hashing a file is serial, and about this many keep it fed.
_THREADS = min(6, os.cpu_count() or 1)

# glibc gives freed memory back to the system, to be faulted in again for the next frame, until it
# has once seen a block this large freed. Its pages are never touched, so it costs nothing.
bytes(16 << 20)


def in_order(
    work: Callable[[T], R],
    items: Iterable[T],
    finish: Callable[[R], object],
    size: float = math.inf,
) -> None:
    """Call `work` on several items at once, and `finish` on each result, in the items' order.

    One thread takes an item from start to finish, so its bytes stay in that core's cache.
    After a failure, every item before it is still finished, and none after it. `size` is the
    bytes in all: a thread is worth starting only for a MiB or more.
    """
    line = _Line(work, items, finish)
    count = int(min(_THREADS - 1, size / MIB))
    helpers = [threading.Thread(None, line.run, "epaup-frames", daemon=True) for _ in range(count)]
    for helper in helpers:
        helper.start()
    line.run()
    for helper in helpers:
        helper.join()
    if line.failure:
        raise line.failure


class _Line(Generic[T, R]):
    def __init__(
        self, work: Callable[[T], R], items: Iterable[T], finish: Callable[[R], object]
    ) -> None:
        self.failure: BaseException | None = None
        self._work, self._items, self._finish = work, iter(items), finish
        self._taking, self._turn = threading.Lock(), threading.Condition()
        self._taken = self._finished = 0

    def run(self) -> None:
        try:
            while not self.failure and self._do_one():
                pass
        except BaseException as error:
            with self._turn:
                self.failure = self.failure or error
                self._turn.notify_all()

    def _do_one(self) -> bool:
        place = None
        try:
            with self._taking:
                place, self._taken = self._taken, self._taken + 1
                taken = list(itertools.islice(self._items, 1))
            if not taken:
                return False
            result = self._work(taken[0])
        except Exception:
            self._wait_for_turn(place)
            raise
        if not self._wait_for_turn(place):
            return False
        self._finish(result)
        with self._turn:
            self._finished += 1
            self._turn.notify_all()
        return True

    def _wait_for_turn(self, place: int | None) -> bool:
        with self._turn:
            self._turn.wait_for(lambda: self._finished == place or self.failure)
            return not self.failure
