"""The one parallel map: on the cores that this process may use, in order, in bounded memory."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Generic, TypeVar

from epaup.limits import MIB

T = TypeVar("T")
R = TypeVar("R")

# Past this, threads mostly wait for the interpreter's lock.
MOST_THREADS = 12

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def thread_count() -> int:
    """How many threads are worth running: affinity and a container's CPU limit both count."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    return math.ceil(min(cores, _cpu_limit(), MOST_THREADS))


def in_order(
    work: Callable[[T], R],
    items: Iterable[T],
    finish: Callable[[R], object],
    size: float = math.inf,
    *,
    most_threads: int = MOST_THREADS,
) -> None:
    """Call `work` on several items at once, and `finish` on each result, in the items' order.

    One thread takes an item from start to finish before it takes another. So at most one result
    for each thread is in memory, and a result may live in a buffer that its thread reuses.
    After a failure, every item before it is still finished, and none after it. `size` is the
    bytes in all: a thread is worth starting only for a MiB or more.
    """
    run = _OrderedRun(work, items, finish)
    count = int(min(thread_count(), most_threads, 1 + size / MIB))
    helpers = [
        threading.Thread(target=run.take_part, name="epaup-parallel", daemon=True)
        for _ in range(count - 1)
    ]
    for helper in helpers:
        helper.start()
    run.take_part()
    for helper in helpers:
        helper.join()
    if run.failure:
        raise run.failure


def map_in_order(
    work: Callable[[T], R],
    items: Iterable[T],
    size: float = math.inf,
    *,
    most_threads: int = MOST_THREADS,
) -> list[R]:
    """`in_order`, for results that are all to be kept."""
    results: list[R] = []
    in_order(work, items, results.append, size, most_threads=most_threads)
    return results


class _OrderedRun(Generic[T, R]):
    """What the threads of one `in_order` share."""

    def __init__(
        self, work: Callable[[T], R], items: Iterable[T], finish: Callable[[R], object]
    ) -> None:
        self.failure: BaseException | None = None
        self._work = work
        self._items = iter(items)
        self._finish = finish
        self._taking = threading.Lock()
        self._taken = 0
        self._turn = threading.Condition()
        self._finished = 0

    def take_part(self) -> None:
        try:
            while not self.failure and self._do_one():
                pass
        except BaseException as error:
            with self._turn:
                self.failure = self.failure or error
                self._turn.notify_all()

    def _do_one(self) -> bool:
        """False once there is no more to do."""
        try:
            with self._taking:
                place = self._taken
                self._taken += 1
                try:
                    item = next(self._items)
                except StopIteration:
                    return False
            result = self._work(item)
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

    def _wait_for_turn(self, place: int) -> bool:
        """False if an earlier item has failed."""
        with self._turn:
            self._turn.wait_for(lambda: self._finished == place or self.failure)
            return not self.failure


@functools.cache
def _cpu_limit() -> float:
    """The tightest CPU quota, in cores, of this process's control groups and their parents."""
    try:
        memberships = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return math.inf
    limits = [math.inf]
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container sees its own group at the root, whatever path the host gives it.
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            limits.append(_quota_of(_CGROUPS / controllers / folder))
    return min(limits)


def _quota_of(group: Path) -> float:
    """Version 2 has one file, with "max" for no limit. Version 1 has two, with -1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            words = " ".join((group / name).read_text() for name in names).split()
            quota, period = map(int, words)
            if quota > 0:
                return quota / period
    return math.inf
