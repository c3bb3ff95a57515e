"""Working memory that is kept from one frame to the next."""

import threading
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


class Buffers(threading.local):
    """Each thread's own arrays, by name.

    A fresh array of a frame's size comes from the system, whose page faults cost more than the
    arithmetic. One job makes one `Buffers`, and the memory goes when the job does.
    """

    def __init__(self) -> None:
        self._by_name: dict[str, NDArray[np.uint8]] = {}

    def take(self, name: str, count: int, dtype: DTypeLike = np.uint8) -> NDArray[Any]:
        """An array with any contents, which lasts until this thread takes that name again."""
        size = count * np.dtype(dtype).itemsize
        buffer = self._by_name.get(name)
        if buffer is None or len(buffer) < size:
            buffer = self._by_name[name] = np.empty(size, np.uint8)
        return buffer[:size].view(dtype)
