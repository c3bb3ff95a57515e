"""How much of the disk each name takes, and making room for one more release."""

import asyncio
import contextlib
import math
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable

from epaup.errors import UnavailableError
from epaup.formats.release import Release
from epaup.system.progress import format_bytes
from epaup_rx.sync.shared import Need, Shared, run_on

_MARGIN = 0.05
_MOST_MARGIN_BYTES = 10 << 30
_NOTES_BYTES = 64 << 10  # Its folders, record, ledger and report.
_ENGINE_TIDY_SECONDS = 5
_PATIENCE_SECONDS = 30
_POLL_SECONDS = 0.05


class NoRoomError(Exception):
    """A release that no one waits for would not fit."""


class Space:
    def __init__(
        self, shared: Shared, limit: int | None, few: int, evict_one: Callable[[str, Need], bool]
    ) -> None:
        """Up to `few` names may take the disk's margin too. `evict_one` makes room for a name."""
        self.sizes: dict[str, int] = {}
        """Of the names that have anything on disk, the least recently used first."""
        self.reserved: Counter[str] = Counter()
        self.leaving: set[str] = set()
        self.is_full = False
        self.is_measured = asyncio.Event()
        self._shared = shared
        self._limit = limit
        self._few = few
        self._evict_one = evict_one
        self._total = 0
        self._changed = asyncio.Event()
        self._making_room = asyncio.Lock()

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
        self._changed.set()

    def can_fit(self, release: Release) -> bool:
        """Whether it would, if no other name were on disk."""
        return _room_for(release) + self.sizes.get(release.name, 0) <= (self._limit or math.inf)

    def trim(self) -> None:
        """For when the limit has been lowered, or an engine has converted what it loaded."""
        while self._limit and self._total - self._leaving() > self._limit:
            if not self._evict_one("", Need.NOW):
                return

    @contextlib.asynccontextmanager
    async def reserving(self, release: Release, need: Need) -> AsyncIterator[None]:
        size = _room_for(release)
        await self.is_measured.wait()
        async with self._making_room:
            await self._make_room(release, size, need)
        self.reserved[release.name] += size
        try:
            yield
        finally:
            try:
                await self.measure(release.name)
            finally:
                self.reserved -= Counter({release.name: size})

    async def _make_room(self, release: Release, size: int, need: Need) -> None:
        name, began = release.name, time.monotonic()
        while True:
            in_engine = await self._in_engines_folders()
            lack = self._lack(size, in_engine.total())
            if lack <= 0:
                return
            if need is Need.SPARE:
                self.is_full = True
                raise NoRoomError
            waited = time.monotonic() - began
            leaving = self._leaving()
            if waited < _ENGINE_TIDY_SECONDS:
                leaving += sum(size for each, size in in_engine.items() if each not in self.sizes)
            can_fit = self.can_fit(release)
            if can_fit and leaving < lack and self._evict_one(name, need):
                continue
            has_others = len(self.sizes) > (name in self.sizes) or self.reserved
            if can_fit and has_others and not leaving and need is Need.START:
                raise NoRoomError
            may_clear = leaving or self.reserved or (has_others and self._limit)
            if not (can_fit and may_clear) or waited > _PATIENCE_SECONDS:
                if self._limit is None or self._total + size <= self._limit:
                    return  # It may fit after all, and the disk will say if not.
                raise UnavailableError(
                    f"{name}@{release.version} needs {format_bytes(size)} while it is fetched, "
                    f"and what is in use leaves too little of {format_bytes(self._limit)}",
                    "raise --disk",
                )
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _POLL_SECONDS)

    async def _in_engines_folders(self) -> Counter[str]:
        """A server's links to a release keep its bytes on disk until the server has done with it."""
        if self._limit is None:
            return Counter()
        return await run_on(self._shared.disk, self._shared.store.sizes_in_engine)

    def _leaving(self) -> int:
        return sum(self.sizes.get(name, 0) for name in self.leaving)

    def _lack(self, size: int, in_engine: int) -> float:
        size += self.reserved.total()
        usage = shutil.disk_usage(self._shared.store.root)
        margin = 0.0
        if self._limit is None and len(self.sizes) > self._few:
            margin = min(usage.total * _MARGIN, _MOST_MARGIN_BYTES)
        over_limit = self._total + in_engine + size - (self._limit or math.inf)
        return max(size + margin - usage.free, over_limit)


def _room_for(release: Release) -> int:
    """Its files, and as much again for its download or an engine's converted copy."""
    return 2 * sum(file.size for file in release.manifest.files) + _NOTES_BYTES
