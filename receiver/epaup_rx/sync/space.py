"""How much of the disk each name takes, and making room for one more release."""

import asyncio
import contextlib
import math
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sized

from epaup.errors import UnavailableError
from epaup.formats.release import Release
from epaup.system.progress import format_bytes
from epaup_rx.sync.shared import Need, Shared, run_on

_MARGIN = 0.05
_MOST_MARGIN_BYTES = 10 << 30
_MOST_HEADROOM = 0.25
_NOTES_BYTES = 64 << 10  # Its folders, record, ledger and report.
_ENGINE_TIDY_SECONDS = 5
_PATIENCE_SECONDS = 30
_POLL_SECONDS = 0.005


Shed = Callable[[bool], Awaitable[None]]
"""Deletes a name's earlier versions, and if told to, its live one too."""


class NoRoomError(Exception):
    """A release that no one waits for would not fit."""


class Space:
    def __init__(
        self,
        shared: Shared,
        limit: int | None,
        few: int,
        known: Sized,
        evict_one: Callable[[str, Need], bool],
    ) -> None:
        """With no limit, nothing is evicted while only `few` names are `known`, and that many may
        take the disk's margin too. `evict_one` makes room for a name.
        """
        self.sizes: dict[str, int] = {}
        """Of the names that have anything on disk, the least recently used first."""
        self.reserved: Counter[str] = Counter()
        self.leaving: set[str] = set()
        self.is_full = False
        self.is_measured = asyncio.Event()
        self._shared = shared
        self._limit = limit
        self._few = few
        self._known = known
        self._evict_one = evict_one
        self._total = self._in_engine = self._headroom = 0
        self._waiting = 0

    async def measure_all(self) -> None:
        """Without a limit of its own, the disk's free space says enough."""
        for name in list(self.sizes) if self._limit else []:
            await self.measure(name)
        self.is_measured.set()
        self.trim()

    async def measure(self, name: str) -> None:
        size = await run_on(self._shared.disk, self._shared.store.size_of, name)
        self._total += size - self.sizes.get(name, 0)
        self.sizes[name] = size
        if not size:
            del self.sizes[name]

    def trim(self) -> None:
        """Get within the limit, and make room for the next download before anyone waits for it."""
        headroom = max(self._headroom - self.reserved.total(), 0)
        leftovers = self._in_engine  # They go by themselves.
        while (self._limit or self._headroom) and self._lack(
            "", headroom
        ) > leftovers + self._leaving():
            if not self._evict_one("", Need.NOW):
                return

    def has_room(self, name: str, size: int) -> bool:
        """For a draft of files of this size, with nothing evicted."""
        return self.is_measured.is_set() and self._lack(name, 2 * size + _NOTES_BYTES) <= 0

    @contextlib.asynccontextmanager
    async def reserving(self, release: Release, need: Need, shed: Shed) -> AsyncIterator[None]:
        """Room for its files, and as much again for its download or an engine's converted copy."""
        size = 2 * sum(file.size for file in release.manifest.files) + _NOTES_BYTES
        await self.is_measured.wait()
        self._waiting += 1
        try:
            await self._make_room(release, size, need, shed)
        finally:
            self._waiting -= 1
        self.reserved[release.name] += size
        try:
            yield
        finally:
            self.reserved -= Counter({release.name: size})

    async def _make_room(self, release: Release, size: int, need: Need, shed: Shed) -> None:
        name, began, limit = release.name, time.monotonic(), self._limit or math.inf
        while True:
            in_engine = await self._in_engines_folders()
            self._in_engine = in_engine.total()
            lack = self._lack(name, size)
            if lack <= 0:
                return
            if need is Need.SPARE:
                self.is_full = True
                raise NoRoomError
            if self._in_engine:
                self._shared.tidy_engine()
            if self._shared.drafts.make_way_for(name):
                continue
            waited = time.monotonic() - began
            leaving = self._leaving()
            if waited < _ENGINE_TIDY_SECONDS:
                leaving += sum(size for each, size in in_engine.items() if each not in self.sizes)
            can_fit = size + self.sizes.get(name, 0) <= limit
            if can_fit and leaving < lack and self._evict_one(name, need):
                self._headroom = size if size < self._total * _MOST_HEADROOM else 0
                continue
            is_stuck = not (leaving or self.reserved)
            has_others = len(self.sizes) > (name in self.sizes) or self.reserved
            if can_fit and has_others and not leaving and need is Need.START:
                raise NoRoomError
            if is_stuck and self._limit is None and self._waiting == 1:
                return  # It may fit after all, and the disk will say if not.
            if size > limit or waited > (_PATIENCE_SECONDS if can_fit else _ENGINE_TIDY_SECONDS):
                raise UnavailableError(
                    f"{name}@{release.version} needs {format_bytes(size)} while it is fetched, "
                    "and what is in use leaves too little",
                    "raise --disk" if self._limit else "free some space on that disk",
                )
            if is_stuck or not can_fit:
                # Names that each wait for the others' room must give up their own.
                await shed(can_fit and self._waiting > 1)
                await self.measure(name)
            await asyncio.sleep(_POLL_SECONDS + waited / 10)

    async def _in_engines_folders(self) -> Counter[str]:
        """A server's links to a release keep its bytes on disk until the server has done with it."""
        if self._limit is None:
            return Counter()
        return await run_on(self._shared.disk, self._shared.store.sizes_in_engine)

    def _leaving(self) -> float:
        """One that has not been measured may free any amount."""
        return sum(self.sizes[name] or math.inf for name in self.leaving if name in self.sizes)

    def _lack(self, name: str, size: int) -> float:
        if self._limit is None and len(self._known) <= self._few:
            return 0
        size += self.reserved.total() + 2 * self._shared.drafts.size_besides(name)
        usage = shutil.disk_usage(self._shared.store.root)
        margin = 0.0
        if self._limit is None and len(self.sizes) > self._few:
            margin = min(usage.total * _MARGIN, _MOST_MARGIN_BYTES)
        over_limit = self._total + self._in_engine + size - (self._limit or math.inf)
        return max(size + margin - usage.free, over_limit)
