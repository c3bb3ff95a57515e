"""Working memory that is kept from one frame to the next."""

import threading
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from epaup.limits import MIB

MOST_CODERS = 10
"""Threads for one job. Each takes about 11 MB, so that a process stays under 200 MB."""

# Arrays are cut from blocks, since numpy asks for huge pages only for 4 MiB or more.
_BLOCK_BYTES = 12 * MIB
_LEAST_IN_A_BLOCK = 128 << 10  # So that a small adapter takes no block.


class Buffers(threading.local):
    """Each thread's own arrays, by name.

    A fresh array of a frame's size comes from the system, whose page faults cost more than the
    arithmetic. One job makes one `Buffers`, and the memory goes when the job does.
    """

    def __init__(self) -> None:
        self._by_name: dict[str, NDArray[np.uint8]] = {}
        self._spare = np.empty(0, np.uint8)

    def take(self, name: str, count: int, dtype: DTypeLike = np.uint8) -> NDArray[Any]:
        """An array with any contents, which lasts until this thread takes that name again."""
        size = count * np.dtype(dtype).itemsize
        buffer = self._by_name.get(name)
        if buffer is None or len(buffer) < size:
            buffer = self._by_name[name] = self._allocate(size)
        return buffer[:size].view(dtype)

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        if not _LEAST_IN_A_BLOCK <= size <= _BLOCK_BYTES // 2:
            return np.empty(size, np.uint8)
        size = 1 << (size - 1).bit_length()  # So that it seldom has to grow.
        if size > len(self._spare):
            self._spare = np.empty(_BLOCK_BYTES, np.uint8)
        buffer = self._spare[:size]
        self._spare = self._spare[size:]
        return buffer
