"""One line of the wide table, and the timing that the benchmarks share."""

import os
import statistics
import time
from typing import NamedTuple

import numpy as np
import psutil

from epaup.lora import WEIGHTS
from epaup.system.progress import format_bytes
from epaup.transport.channel import chunks_of

# Of each 1,514 bytes on a link, TCP carries 1,448.
_GIGABIT_BYTES = 1e9 / 8 * 1448 / 1514
_MOST_TOUCHED_BYTES = 1 << 30


class Row(NamedTuple):
    """In seconds. The peer is today's practice, and the limit what no program could beat."""

    what: str
    epaup: float
    peer: float | None = None
    limit: float | None = None
    limit_is: str = ""

    def cells(self):
        return [
            self.what,
            _time(self.epaup),
            f"{_time(self.peer)}: {self.peer / self.epaup:.2f}x" if self.peer else "-",
            f"{self.limit_is}, {_time(self.limit)}: {self.epaup / self.limit:.1f}x"
            if self.limit
            else "-",
        ]


def on_the_wire(size):
    """The limit for these bytes at 1 Gbit/s."""
    return size / _GIGABIT_BYTES, f"{format_bytes(size)} on the wire"


def settle(adapter=None):
    """So that no run pays for the last one's writes, or for memory that a hypervisor took back.

    A saved adapter is read once, so that it is in the page cache, as it is when just saved.
    """
    os.sync()
    touched = _MOST_TOUCHED_BYTES
    if adapter:
        size = sum(map(len, chunks_of(adapter / WEIGHTS)))
        touched = min(touched, 16 * size)
    time.sleep(0.2)
    np.ones(touched, np.uint8)


def cpu_seconds(process):
    """Of anything that has a `pid`."""
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def wait_until_idle(processes):
    """So that no peer is slowed by what epaup does between steps."""
    while True:
        before = sum(map(cpu_seconds, processes))
        time.sleep(0.2)
        if sum(map(cpu_seconds, processes)) - before < 0.03:
            return


def medians(works, runs, prepare=lambda: None):
    """Seconds, after one run to warm up. They take turns, so a slow spell hits all alike."""
    times = [[] for _ in works]
    for _ in range(runs + 1):
        for work, taken in zip(works, times, strict=True):
            prepare()
            began = time.perf_counter()
            work()
            taken.append(time.perf_counter() - began)
    return [statistics.median(taken[1:]) for taken in times]


def _time(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"
