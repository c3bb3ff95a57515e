"""The server's picture of the catalog, and the watchers who are told when it changes."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass, field

from epaup.errors import TokenError, UnavailableError
from epaup.names import NameFilter
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.trust_pb2 import Envelope, Head
from epaup_tx.storage.access import Grant, Tls
from epaup_tx.storage.catalog import Catalog, reading
from epaup_tx.storage.schema import Database

# A new head brings its record along if that costs little, even to a watcher that will not use it.
_RECORD_BYTES, _RECORDS = 16 << 10, 8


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


class Feed:
    def __init__(self, database: Database) -> None:
        self.access = Access([], {}, Tls(b"", b"", b""))
        self.heads: dict[str, pb.NamedHead] = {}
        self.watchers: set[Watcher] = set()
        self.uncollected: set[str] = set()
        self._database = database
        self._latest: dict[str, pb.NamedHead] = {}  # Those of the last change, with their records.
        self._change = self._access_change = -1
        self._reads = 0
        self._fault: UnavailableError | None = None
        self._closed = False
        self._reading = asyncio.Lock()

    async def refresh(self) -> None:
        """Catch up with the catalog. Callers who come together share one read."""
        asked_during = self._reads
        async with self._reading:
            if self._reads <= asked_during + 1:
                try:
                    self._apply(*await asyncio.to_thread(self._read))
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
                heads = [
                    latest.get(n) or self.heads[n]
                    for n in sorted(watcher.changed)
                    if n in self.heads
                ]
                watcher.changed.clear()
                watcher.wake.clear()
                if heads or keyrings != sent:
                    yield pb.State(heads=heads, keyrings=keyrings if keyrings != sent else [])
                sent = keyrings
                await watcher.wake.wait()

    @contextlib.contextmanager
    def _watching(self, patterns: Sequence[str]) -> Iterator[Watcher]:
        wanted = NameFilter(patterns)
        names = {name for name in (self.heads if wanted.prefixes else patterns) if name in wanted}
        self.watchers.add(watcher := Watcher(wanted, names))
        try:
            yield watcher
        finally:
            self.watchers.discard(watcher)

    def _read(self) -> tuple[int, int, bool, list[pb.NamedHead], Access | None]:
        with reading(self._database) as catalog:
            change, _ = catalog.counters()
            # After an outage this may be a standby or a restored copy, with other changes than ours.
            whole = bool(self._fault) or change < self._change or self._change < 0
            if change == self._change and not whole:
                return change, self._access_change, False, [], None
            heads = catalog.current(["*"], since=-1 if whole else self._change)
            for named in heads if len(heads) <= _RECORDS and not whole else ():
                named.record = _introduced_by(named, catalog)
            # Asked after the heads, so that the keyring is no older than any of them.
            _, access_change = catalog.counters()
            if access_change == self._access_change and not whole:
                return change, access_change, False, heads, None
            catalog.keyring()  # Fails if the catalog is empty.
            grants = {grant.hash: grant for grant in catalog.grants()}
            access = Access(catalog.keyrings(), grants, catalog.tls())
            return change, access_change, whole, heads, access

    def _apply(
        self,
        change: int,
        access_change: int,
        whole: bool,
        heads: list[pb.NamedHead],
        access: Access | None,
    ) -> None:
        if heads or whole:
            self._latest = {named.name: named for named in heads if named.record}
        heads = [pb.NamedHead(name=named.name, head=named.head) for named in heads]
        names = [named.name for named in heads if self.heads.get(named.name) != named]
        self.uncollected.update(names if self._reads else ())
        self._change, self._access_change = change, access_change
        self.access = access or self.access
        if whole:
            self.heads.clear()
        self.heads.update((named.name, named) for named in heads)
        for watcher in self.watchers if names or access else ():
            watcher.changed.update([name for name in names if name in watcher.patterns])
            if watcher.changed or access:
                watcher.wake.set()


def _introduced_by(named: pb.NamedHead, catalog: Catalog) -> bytes:
    head = Head.FromString(named.head.payload)
    new = [pointer for pointer in (head.stable, head.canary) if pointer.version == head.sequence]
    record = catalog.record(named.name, new[0].record) if new else None
    return record if record and len(record) <= _RECORD_BYTES else b""
