"""What a transmitter does in the background: collecting, checking blobs, and forgetting."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from datetime import UTC, datetime, timedelta
from typing import Any

from epaup.errors import EpaupError, NotFoundError, explain
from epaup.system.threads import Workers
from epaup_tx.fleet import certificates
from epaup_tx.server.feed import Feed
from epaup_tx.server.transfers import on_blob_thread
from epaup_tx.storage import presence, retention, whole_copies
from epaup_tx.storage.repository import Repository

log = logging.getLogger("epaup.transmitter")

Loop = Coroutine[Any, Any, None]

_COLLECT_SECONDS = 30
_EXAMINE_AGAIN_SECONDS = 600
_HOUR = 3600
_REST = 9  # So the daily round takes a tenth of the server's time, however many names there are.
_QUIET_SECONDS = 0.5
_COPYING_REST = 3


class Upkeep:
    def __init__(self, repository: Repository, feed: Feed) -> None:
        self.complaints: set[tuple[str, str]] = set()
        """The names and records that receivers say are damaged, until they are examined."""
        self._stepped: dict[str, float] = {}
        """The names with a new head from this server, and when the first of those came."""
        self._collectors = Workers(2, "epaup-collect")  # A stop does not wait for them.
        self._repository = repository
        self._feed = feed
        self._examined: dict[tuple[str, str], float] = {}

    def loops(self) -> list[Loop]:
        return [
            every(_COLLECT_SECONDS, self._collect_changed, self._feed.collection_due),
            every(_QUIET_SECONDS / 2, self._copy_stepped),
            every(1, self._examine),
            # At once too, for what was published while no server ran.
            every(24 * _HOUR, self._collect_all, at_once=True),
            every(_HOUR, self._tidy, at_once=True),
        ]

    def note_head(self, name: str) -> None:
        self._stepped.setdefault(name, time.monotonic())

    async def _copy_stepped(self) -> None:
        """Keep a whole copy near each stable version, once its step has been delivered."""
        delivered = time.monotonic() - _QUIET_SECONDS
        for name in [name for name, at in self._stepped.items() if at < delivered]:
            del self._stepped[name]
            began = time.monotonic()
            if await asyncio.to_thread(whole_copies.is_due, self._repository.database, name):
                await self._collect([name])
                await asyncio.sleep(_COPYING_REST * (time.monotonic() - began))

    async def _collect_changed(self) -> None:
        names = sorted(self._feed.uncollected)
        self._feed.uncollected.clear()
        if names:
            await self._collect(names)

    async def _collect_all(self) -> None:
        # In parts, so that a server that is told to stop need not finish them all.
        names = await on_blob_thread(self._repository.blobs.names)
        for start in range(0, len(names), 20):
            began = time.monotonic()
            await self._collect(names[start : start + 20])
            await asyncio.sleep(_REST * (time.monotonic() - began))

    async def _collect(self, names: list[str]) -> None:
        repository = self._repository
        done = await asyncio.wrap_future(
            self._collectors.submit(retention.collect, repository.database, repository.blobs, names)
        )
        if done.releases:
            log.info("collected %d releases and %d blobs", done.releases, done.blobs)

    async def _examine(self) -> None:
        now = time.monotonic()
        recent = now - _EXAMINE_AGAIN_SECONDS
        self._examined = {key: at for key, at in self._examined.items() if at > recent}
        while self.complaints:
            name, record = self.complaints.pop()
            if (name, record) in self._examined:
                continue
            self._examined[name, record] = now
            with contextlib.suppress(NotFoundError):  # It has been collected.
                if not await on_blob_thread(self._repository.examine, name, record):
                    log.error(
                        "a blob of %s is damaged; its next publish will not build on it", name
                    )

    async def _tidy(self) -> None:
        expires = certificates.expiry(self._feed.access.tls.tls_chain)
        if expires < datetime.now(UTC) + timedelta(30):
            log.warning(
                "the TLS certificate ends on %s; run `epaup-tx keys renew-tls`", expires.date()
            )
        await asyncio.to_thread(presence.forget_absent, self._repository.database)
        await asyncio.to_thread(self._repository.database.scrub)
        await on_blob_thread(self._repository.blobs.sweep)


async def every(
    seconds: float,
    job: Callable[[], Awaitable[None]],
    sooner: asyncio.Event | None = None,
    *,
    at_once: bool = False,
) -> None:
    """Repeat a job, and also whenever `sooner` is set. A fault is logged once, and does not end it."""
    sooner = sooner or asyncio.Event()
    if at_once:
        sooner.set()
    last_fault = ""
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await sooner.wait()
        sooner.clear()
        try:
            await job()
            last_fault = ""
        except Exception as error:
            fault = explain(error).line
            if fault != last_fault:
                is_expected = isinstance(error, EpaupError | OSError)
                log.warning("%s", fault, exc_info=not is_expected)
            last_fault = fault
