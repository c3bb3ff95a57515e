"""numpy's BLAS held to one thread, for work that is made of many small products."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

_LOCK = threading.RLock()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """On small products OpenBLAS's threads only wait for each other: 20 times slower if busy."""
    with _LOCK, _openblas().limit(limits=1):
        yield


@functools.cache
def _openblas() -> Any:
    return ThreadpoolController().select(internal_api="openblas")
