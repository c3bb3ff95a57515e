"""One line of the wide table, and the timing that its quick lines share."""

import statistics
import time
from typing import NamedTuple

from epaup.system.progress import format_bytes

# Of each 1,514 bytes on a link, TCP carries 1,448.
_GIGABIT_BYTES = 1e9 / 8 * 1448 / 1514


class Row(NamedTuple):
    """In seconds. The peer is today's practice, and the limit what no program could beat."""

    what: str
    epaup: float
    peer: float | None = None
    limit: float | None = None
    limit_is: str = ""

    def cells(self):
        is_met = (self.peer or 0) > self.epaup or self.epaup <= 1.5 * (self.limit or 0)
        return [
            self.what,
            _time(self.epaup),
            f"{_time(self.peer)}: {self.peer / self.epaup:.2f}x" if self.peer else "-",
            f"{self.limit_is}, {_time(self.limit)}: {self.epaup / self.limit:.1f}x"
            if self.limit
            else "-",
            "yes" if is_met else "no",
        ]


def on_the_wire(size):
    """The limit for these bytes at 1 Gbit/s."""
    return size / _GIGABIT_BYTES, f"{format_bytes(size)} on the wire"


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
