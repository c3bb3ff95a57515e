"""An executor that works for as long as its process lives.

The standard one, which asyncio uses too, refuses all work once the main thread has ended, though
the user's other threads may go on for days. It also holds up the exit until its work is done.
"""

import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_IDLE_SECONDS = 10

_Job = tuple[Future[Any], Callable[[], Any]]


class Workers(Executor):
    """Up to `size` daemon threads, which take work in order, and end when they have none.

    From a coroutine, `await asyncio.wrap_future(workers.submit(...))`.
    """

    def __init__(self, size: int, name: str) -> None:
        self._size = size
        self._name = name
        self._is_shut = False
        self._begin_empty()
        _all_workers.add(self)

    def _begin_empty(self) -> None:
        self._changed = threading.Condition()  # Re-entrant, so that a finalizer may submit.
        self._jobs: deque[_Job] = deque()
        self._threads: set[threading.Thread] = set()
        self._idle = 0

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        future: Future[R] = Future()
        with self._changed:
            if self._is_shut:
                raise RuntimeError(f"{self._name} has been shut down")
            if len(self._jobs) >= self._idle and len(self._threads) < self._size:
                self._threads.add(start_thread(self._work, self._name))
            self._jobs.append((future, functools.partial(fn, *args, **kwargs)))
            self._changed.notify()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._changed:
            self._is_shut = True
            self._changed.notify_all()
            threads = list(self._threads)
            queued = [future for future, _ in self._jobs]
        if cancel_futures:
            for future in queued:
                future.cancel()
        if wait:
            join_threads(threads)

    def _work(self) -> None:
        while job := self._next_job():
            _run(*job)
            del job  # An idle thread must not keep its arguments or its result alive.

    def _next_job(self) -> _Job | None:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._jobs or self._is_shut, _IDLE_SECONDS)
            self._idle -= 1
            if self._jobs:
                return self._jobs.popleft()
            self._threads.discard(threading.current_thread())
            return None


def start_thread(work: Callable[[], object], name: str) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread


def join_threads(threads: Iterable[threading.Thread]) -> None:
    for thread in threads:
        if thread is not threading.current_thread():  # A callback may close what called it.
            thread.join()


def _run(future: Future[R], work: Callable[[], R]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        result = work()
    except BaseException as error:
        future.set_exception(error)
        del future, work  # The error's traceback holds this frame.
    else:
        future.set_result(result)


def _forget_parents_threads() -> None:
    for workers in _all_workers:
        workers._begin_empty()


_all_workers: weakref.WeakSet[Workers] = weakref.WeakSet()
os.register_at_fork(after_in_child=_forget_parents_threads)
