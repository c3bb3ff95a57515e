"""The server's picture of the catalog, and the watchers who are told when it changes."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass, field

from epaup.errors import TokenError, UnavailableError
from epaup.names import NameFilter
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.trust_pb2 import Envelope, Head
from epaup_tx.storage.access import Grant, Tls
from epaup_tx.storage.catalog import Catalog, reading
from epaup_tx.storage.database.base import Database
from epaup_tx.storage.retention import COLLECT_AFTER_HEADS

# A new head brings its record along if that costs little, even to a watcher that will not use it.
_RECORD_BYTES = 32 << 10
_MOST_RECORDS = 8


@dataclass(frozen=True)
class Access:
    keyrings: list[Envelope]
    grants: dict[str, Grant]
    tls: Tls


@dataclass(eq=False, slots=True)
class Watcher:
    patterns: NameFilter
    # Names, not messages: a watcher that reads slowly skips to the newest, in bounded memory.
    changed: set[str] = field(default_factory=set)
    wake: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(frozen=True)
class _Update:
    """What one read of the catalog found."""

    change: int
    access_change: int
    heads: list[pb.NamedHead] = field(default_factory=list)
    access: Access | None = None
    is_whole: bool = False
    """It has every head, and not only those that changed."""


class Feed:
    """Used on the event loop. Only `_read` runs on a thread, one at a time."""

    def __init__(self, database: Database) -> None:
        self.access = Access([], {}, Tls(b"", b"", b""))
        self.heads: dict[str, pb.NamedHead] = {}
        self.watchers: set[Watcher] = set()
        self.uncollected = Counter[str]()
        """The new heads that each name has had since it was collected."""
        self.collection_due = asyncio.Event()
        self._database = database
        self._latest: dict[str, pb.NamedHead] = {}  # Those of the last change, with their records.
        self._change = -1
        self._access_change = -1
        self._reads = 0
        self._fault: UnavailableError | None = None
        self._closed = False
        self._reading = asyncio.Lock()

    async def refresh(self) -> None:
        """Catch up with the catalog. Callers who come together share one read."""
        asked_during = self._reads
        async with self._reading:
            # A read that was under way when we asked may be stale, so only the next one counts.
            if self._reads <= asked_during + 1:
                try:
                    self._apply(await asyncio.to_thread(self._read))
                    self._fault = None
                except UnavailableError as error:
                    self._fault = error
                self._reads += 1
            if self._fault:
                raise UnavailableError(self._fault.message, self._fault.hint)

    def close(self) -> None:
        """End every watcher's stream."""
        self._closed = True
        for watcher in self.watchers:
            watcher.wake.set()

    def grant(self, token_hash: str) -> Grant:
        grant = self.access.grants.get(token_hash)
        if grant is None or grant.revoked:
            raise TokenError(
                f"this invite is {'revoked' if grant else 'not known to the transmitter'}",
                "get a new one from `epaup-tx invite`",
            )
        return grant

    async def states(self, grant: Grant, patterns: Sequence[str]) -> AsyncGenerator[pb.State, None]:
        """The full state, then each change, for as long as the token holds."""
        with self._watching(patterns) as watcher:
            sent: list[Envelope] = []
            while not self._closed:
                self.grant(grant.hash)
                keyrings = self.access.keyrings
                latest = self._latest if sent else {}
                changed = sorted(name for name in watcher.changed if name in self.heads)
                heads = [latest.get(name) or self.heads[name] for name in changed]
                watcher.changed.clear()
                watcher.wake.clear()
                if heads or keyrings != sent:
                    yield pb.State(heads=heads, keyrings=keyrings if keyrings != sent else [])
                sent = keyrings
                await watcher.wake.wait()

    @contextlib.contextmanager
    def _watching(self, patterns: Sequence[str]) -> Iterator[Watcher]:
        wanted = NameFilter(patterns)
        candidates = self.heads if wanted.prefixes else patterns
        watcher = Watcher(wanted, {name for name in candidates if name in wanted})
        self.watchers.add(watcher)
        try:
            yield watcher
        finally:
            self.watchers.discard(watcher)

    def _read(self) -> _Update:
        with reading(self._database) as catalog:
            change, _ = catalog.counters()
            # After an outage this may be a standby or a restored copy, with other changes than ours.
            is_whole = bool(self._fault) or change < self._change or self._change < 0
            if change == self._change and not is_whole:
                return _Update(change, self._access_change)
            heads = catalog.current(["*"], -1 if is_whole else self._change, with_deleted=True)
            if len(heads) <= _MOST_RECORDS and not is_whole:
                for named in heads:
                    named.record = _introduced_by(named, catalog)
            # Asked after the heads, so that the keyring is no older than any of them.
            _, access_change = catalog.counters()
            if access_change == self._access_change and not is_whole:
                return _Update(change, access_change, heads)
            keyrings = list(catalog.keyring().line.keyrings)
            grants = {grant.hash: grant for grant in catalog.grants()}
            access = Access(keyrings, grants, catalog.tls())
            return _Update(change, access_change, heads, access, is_whole)

    def _apply(self, update: _Update) -> None:
        if update.heads or update.is_whole:
            self._latest = {named.name: named for named in update.heads if named.record}
        heads = {n.name: pb.NamedHead(name=n.name, head=n.head) for n in update.heads}
        changed = [name for name, named in heads.items() if self.heads.get(name) != named]
        if self._reads:
            self.uncollected.update(changed)
        if any(self.uncollected[name] >= COLLECT_AFTER_HEADS for name in changed):
            self.collection_due.set()
        self._change = update.change
        self._access_change = update.access_change
        self.access = update.access or self.access
        if update.is_whole:
            self.heads.clear()
        self.heads.update(heads)
        if not changed and not update.access:
            return
        for watcher in self.watchers:
            watcher.changed.update([name for name in changed if name in watcher.patterns])
            if watcher.changed or update.access:
                watcher.wake.set()


def _introduced_by(named: pb.NamedHead, catalog: Catalog) -> bytes:
    head = Head.FromString(named.head.payload)
    for pointer in (head.stable, head.canary):
        if pointer.version == head.sequence:
            record = catalog.record(named.name, pointer.record) or b""
            return record if len(record) <= _RECORD_BYTES else b""
    return b""
