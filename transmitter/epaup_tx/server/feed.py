"""The server's picture of the catalog, and the watchers who are told when it changes."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from epaup.errors import RefusedError, TokenError, UnavailableError
from epaup.limits import LIMITS
from epaup.names import NameFilter
from epaup.status import format_time
from epaup.trust.rules import claimed_sequence
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.trust_pb2 import Envelope, Head
from epaup_tx.storage.access import Grant, Tls
from epaup_tx.storage.catalog import Catalog, reading
from epaup_tx.storage.database.base import Database
from epaup_tx.storage.retention import COLLECT_AFTER_HEADS

# A new head brings its record along if that costs little, even to a watcher that will not use it.
_RECORD_BYTES = 32 << 10
_MOST_RECORDS = 8
_PAGE_BYTES = 256 << 10  # A new head waits for no more than this.


@dataclass(frozen=True)
class Access:
    keyrings: list[Envelope]
    grants: dict[str, Grant]
    tls: Tls


class _Entry(NamedTuple):
    order: int
    """Higher for each head that the feed has read since."""
    state: bytes
    """A State of this head alone. Joined, they make a page. A message takes several times as much."""


@dataclass(eq=False, slots=True)
class Watcher:
    patterns: NameFilter
    since: int
    """Heads of a higher order are new to it."""
    # Names, not messages: a watcher that reads slowly skips to the newest, in bounded memory.
    changed: set[str] = field(default_factory=set)
    takes_drafts: bool = False
    drafts: dict[str, Envelope] = field(default_factory=dict)
    wake: asyncio.Event = field(default_factory=asyncio.Event)

    def offer(self, name: str, opening: Envelope) -> None:
        """One that has stopped reading hears only of the first few."""
        if self.takes_drafts and len(self.drafts) < LIMITS.drafts:
            self.drafts[name] = opening
            self.wake.set()


@dataclass(frozen=True)
class _Update:
    """What one read of the catalog found."""

    change: int
    access_change: int
    heads: dict[str, bytes] = field(default_factory=dict)
    """Each as in _Entry, oldest first."""
    records: dict[str, bytes] = field(default_factory=dict)
    access: Access | None = None
    is_whole: bool = False
    """It has every head, and not only those that changed."""


class Feed:
    """Used on the event loop. Only `_read` runs on a thread, one at a time."""

    def __init__(self, database: Database) -> None:
        self.access = Access([], {}, Tls(b"", b"", b""))
        self.heads: dict[str, _Entry] = {}
        """Oldest first."""
        self.watchers: set[Watcher] = set()
        self.uncollected = Counter[str]()
        """The new heads that each name has had since it was collected."""
        self.collection_due = asyncio.Event()
        self._database = database
        self._records: dict[str, bytes] = {}  # What the heads of the last change introduce.
        self._order = 0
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
        if grant.has_expired:
            raise TokenError(
                f"this invite expired at {format_time(grant.expires_at)}",
                "get a new one from `epaup-tx invite`",
            )
        return grant

    @contextlib.contextmanager
    def watching(self, patterns: Sequence[str]) -> Iterator[Watcher]:
        watcher = Watcher(NameFilter(patterns), self._order)
        self.watchers.add(watcher)
        try:
            yield watcher
        finally:
            self.watchers.discard(watcher)

    async def states(
        self, grant: Grant, watcher: Watcher, in_pages: bool = True
    ) -> AsyncGenerator[pb.State, None]:
        """The whole state, then each change, for as long as the token holds."""
        unsent = self._candidates(watcher.patterns)
        keyrings: list[Envelope] = []
        while not self._closed:
            self.grant(grant.hash)
            watcher.wake.clear()
            is_of_whole = bool(unsent) or not keyrings
            room = _PAGE_BYTES if in_pages else LIMITS.message_bytes * 7 // 8
            state = self._new_heads(watcher, room)
            state.MergeFromString(self._page(watcher, unsent, room))
            state.has_more = bool(unsent)
            if unsent and not in_pages:
                raise too_many_names()
            if keyrings != self.access.keyrings:
                keyrings = self.access.keyrings
                state.keyrings.extend(keyrings)
            while watcher.drafts:
                name, opening = watcher.drafts.popitem()
                state.drafts.add(name=name, opening=opening)
            if is_of_whole or state.heads or state.keyrings or state.drafts:
                yield state
            if not unsent and not watcher.changed:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(grant.seconds_left):
                        await watcher.wake.wait()

    def watchers_of(self, name: str) -> list[Watcher]:
        return [watcher for watcher in self.watchers if name in watcher.patterns]

    def sequence(self, name: str) -> int:
        entry = self.heads.get(name)
        return claimed_sequence(pb.State.FromString(entry.state).heads[0].head) if entry else 0

    def _candidates(self, wanted: NameFilter) -> list[str]:
        """Oldest first. They are matched later, a page at a time."""
        if wanted.prefixes:
            return list(self.heads)
        return sorted(filter(self.heads.__contains__, wanted.exact), key=self.heads.__getitem__)

    def _new_heads(self, watcher: Watcher, room: int) -> pb.State:
        state = pb.State()
        while watcher.changed and room > 0:
            name = watcher.changed.pop()
            if name in self.heads:
                room -= state.MergeFromString(self.heads[name].state)
                state.heads[-1].is_new = True
                state.heads[-1].record = self._records.get(name, b"")
        return state

    def _page(self, watcher: Watcher, unsent: list[str], room: int) -> bytes:
        """Take the newest names that fit."""
        parts = []
        while unsent and room > 0:
            name = unsent.pop()
            entry = self.heads.get(name)
            if entry and entry.order <= watcher.since and name in watcher.patterns:
                parts.append(entry.state)
                room -= len(entry.state)
        return b"".join(parts)

    def _read(self) -> _Update:
        with reading(self._database) as catalog:
            change, _ = catalog.counters()
            # After an outage this may be a standby or a restored copy, with other changes than ours.
            is_whole = bool(self._fault) or change < self._change or self._change < 0
            if change == self._change and not is_whole:
                return _Update(change, self._access_change)
            changed = catalog.changed_since(-1 if is_whole else self._change)
            heads = {named.name: pb.State(heads=[named]).SerializeToString() for named in changed}
            records = {}
            if len(heads) <= _MOST_RECORDS and not is_whole:
                records = {name: _introduced_by(state, catalog) for name, state in heads.items()}
            # Asked after the heads, so that the keyring is no older than any of them.
            _, access_change = catalog.counters()
            if access_change == self._access_change and not is_whole:
                return _Update(change, access_change, heads, records)
            keyrings = list(catalog.keyring().line.keyrings)
            grants = {grant.hash: grant for grant in catalog.grants()}
            access = Access(keyrings, grants, catalog.tls())
            return _Update(change, access_change, heads, records, access, is_whole)

    def _apply(self, update: _Update) -> None:
        if update.heads or update.is_whole:
            self._records = update.records
        if update.is_whole:
            for name in self.heads.keys() - update.heads.keys():
                del self.heads[name]
        changed = []
        for name, state in update.heads.items():
            if name not in self.heads or self.heads[name].state != state:
                self._order += 1
                self.heads.pop(name, None)
                self.heads[name] = _Entry(self._order, state)
                changed.append(name)
        if self._reads:
            self.uncollected.update(changed)
        if any(self.uncollected[name] >= COLLECT_AFTER_HEADS for name in changed):
            self.collection_due.set()
        self._change = update.change
        self._access_change = update.access_change
        self.access = update.access or self.access
        if not changed and not update.access:
            return
        for watcher in self.watchers:
            watcher.changed.update([name for name in changed if name in watcher.patterns])
            if watcher.changed or update.access:
                watcher.wake.set()


def too_many_names() -> RefusedError:
    return RefusedError(
        "this fleet has more names than one message can hold",
        "upgrade this epaup, which then asks for them in pages, or ask for fewer names",
    )


def _introduced_by(state: bytes, catalog: Catalog) -> bytes:
    head = Head.FromString(pb.State.FromString(state).heads[0].head.payload)
    for pointer in (head.stable, head.canary):
        if pointer.version == head.sequence:
            record = catalog.record(head.name, pointer.record) or b""
            return record if len(record) <= _RECORD_BYTES else b""
    return b""
