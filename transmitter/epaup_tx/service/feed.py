"""The server's picture of the catalog, and the watchers who are told when it changes."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass, field

from epaup.errors import TokenError
from epaup.names import matches
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.trust_pb2 import Envelope
from epaup_tx.certificates import Tls
from epaup_tx.service.catalog import reading
from epaup_tx.service.schema import Database
from epaup_tx.tokens import Grant


@dataclass(frozen=True)
class Access:
    keyrings: list[Envelope]
    grants: dict[str, Grant]
    tls: Tls


@dataclass(eq=False)
class Watcher:
    patterns: Sequence[str]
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
        self._change = self._access_change = -1
        self._reads = 0
        self._closed = False
        self._reading = asyncio.Lock()

    async def refresh(self) -> None:
        """Catch up with the catalog. Callers who come together share one read."""
        asked_during = self._reads
        async with self._reading:
            if self._reads > asked_during + 1:
                return
            change, access_change, heads, access = await asyncio.to_thread(self._read)
            self._change, self._access_change = change, access_change
            self._reads += 1
            self.access = access or self.access
            names = [named.name for named in heads if self.heads.get(named.name) != named]
            self.heads.update((named.name, named) for named in heads)
            self.uncollected.update(names if self._reads > 1 else ())
            for watcher in self.watchers if names or access else ():
                watcher.changed.update(name for name in names if matches(watcher.patterns, name))
                if watcher.changed or access:
                    watcher.wake.set()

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
                heads = [self.heads[name] for name in sorted(watcher.changed)]
                watcher.changed.clear()
                watcher.wake.clear()
                if heads or keyrings != sent:
                    yield pb.State(heads=heads, keyrings=keyrings if keyrings != sent else [])
                sent = keyrings
                await watcher.wake.wait()

    @contextlib.contextmanager
    def _watching(self, patterns: Sequence[str]) -> Iterator[Watcher]:
        exact = not any(pattern.endswith("*") for pattern in patterns)
        names = (
            self.heads.keys() & patterns
            if exact
            else {n for n in self.heads if matches(patterns, n)}
        )
        self.watchers.add(watcher := Watcher(patterns, names))
        try:
            yield watcher
        finally:
            self.watchers.discard(watcher)

    def _read(self) -> tuple[int, int, list[pb.NamedHead], Access | None]:
        with reading(self._database) as catalog:
            change, _ = catalog.counters()
            if change == self._change:
                return change, self._access_change, [], None
            heads = catalog.current(["*"], since=self._change)
            # Asked after the heads, so that the keyring is no older than any of them.
            _, access_change = catalog.counters()
            if access_change == self._access_change:
                return change, access_change, heads, None
            grants = {grant.hash: grant for grant in catalog.grants()}
            return change, access_change, heads, Access(catalog.keyrings(), grants, catalog.tls())
