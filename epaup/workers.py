"""Work on frames in parallel, in order, in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# One thread hashes the results in order, and about this many keep it fed.
_THREADS = min(6, os.cpu_count() or 1)


def in_order(work: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Like `map`, on threads. If `items` fails, the results already under way come out first."""
    pending: deque[Future[R]] = deque()
    source = iter(items)
    with ThreadPoolExecutor(_THREADS, "epaup-frames") as pool:
        while True:
            try:
                item = next(source)
            except StopIteration:
                break
            except Exception:
                yield from (future.result() for future in pending)
                raise
            pending.append(pool.submit(work, item))
            while pending and (pending[0].done() or len(pending) > 2 * _THREADS):
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
