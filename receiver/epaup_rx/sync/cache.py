"""Which names get an updater, and room on the disk.

A name that is only known costs the bytes of its head. One that is on disk costs a number more.
One that is awake has an updater and its slots. The least recently used of those are put to rest,
and are woken again as after a restart.
"""

import asyncio
import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

from epaup.errors import EpaupError, TrustError
from epaup.formats.release import parse
from epaup.names import is_name
from epaup.trust.drafts import TrustedDraft
from epaup.trust.rules import claimed_sequence
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.trust_pb2 import Envelope, Head
from epaup_rx.engines.protocol import BaseChecker
from epaup_rx.sync.shared import Link, Need, Shared
from epaup_rx.sync.space import Space
from epaup_rx.sync.updater import Updater

_AWAKE = 1000  # Besides those in the engine.
_SWEPT_AT_ONCE = 2


class Cache:
    """Only the event loop's thread changes it."""

    def __init__(
        self, shared: Shared, held_at: Mapping[str, int], max_loaded: int, disk: int | None
    ) -> None:
        self.heads: dict[str, bytes] = {}
        """As the transmitter offers them, unchecked."""
        self.awake: dict[str, Updater] = {}
        self.starting: set[str] = set()
        """The names without which the receiver is not ready."""
        self.space = Space(shared, disk, max_loaded, self.heads, self._evict_one)
        self._shared = shared
        self._held_at = held_at
        self._max_loaded = max_loaded
        self._most_awake = _AWAKE + max_loaded
        self._due: dict[str, Need] = {}
        self._unswept: deque[str] = deque()
        self._sweeping: set[str] = set()
        self._swept = 0
        self._is_tending = False

    def wake(self, name: str, need: Need = Need.NONE, *, is_news: bool = False) -> None:
        """With `is_news`, the transmitter hears how it goes."""
        if self._shared.slots.is_requested(name):
            need = Need.NOW
        is_known = name in self.heads or name in self.space.sizes
        if name in self.awake or (is_known and (need > Need.NONE or is_news)):
            updater = self._updater(name)
            updater.standing.is_quiet &= not is_news
            updater.wake(need)

    def start_with(self, names: Iterable[str]) -> None:
        for name in names:
            self.starting.add(name)
            self._updater(name).standing.has_caught_up = False
            self.wake(name, Need.START, is_news=True)

    def newest_live(self, heads: Iterable[pb.NamedHead]) -> list[str]:
        """As many as fit the engine, of heads that come newest first."""
        live = (named.name for named in heads if _claimed(named.head).HasField("stable"))
        held = (name for name in self._held_at if name in self.heads)
        return [*itertools.islice(live, self._max_loaded), *held]

    def on_request(self, only: str | None) -> dict[str, Head]:
        """From any thread: what the heads claim of the live names that have no slot."""
        heads = {}
        for name in list(self.heads) if only is None else [only]:
            outlook = self._shared.slots.outlook(name)
            if self._shared.slots.current(name) is None and outlook.busy_until == math.inf:
                heads[name] = _claimed(Envelope.FromString(self.heads.get(name, b"")))
        return {name: head for name, head in heads.items() if head.HasField("stable")}

    def hear(self, named: pb.NamedHead, *, is_new: bool) -> None:
        """A head that is not new may still differ from the one that the store last heard."""
        name, encoded = named.name, named.head.SerializeToString()
        before = self.heads.get(name)
        if encoded == before:
            return
        if before and claimed_sequence(named.head) <= claimed_sequence(Envelope.FromString(before)):
            self.wake(name, is_news=True)  # So that the earlier head is a floor for this one.
        self.heads[name] = encoded
        if name in self.awake:
            self.awake[name].offered = named.head
            self.awake[name].record_at_hand = named.record
        elif not is_new and not self._differs_on_disk(named):
            return
        need = Need.NOW if is_new else Need.SPARE
        if name not in self.awake and len(self.awake) >= 2 * self._most_awake:
            self._due[name], need = need, Need.NONE
            if name not in self.space.sizes:
                return
        self._updater(name).record_at_hand = named.record
        self.wake(name, need, is_news=True)

    def hear_draft(self, named: pb.NamedDraft) -> None:
        """Start on a version whose head is still to come, if that takes room from nothing."""
        shared, name = self._shared, named.name
        if shared.keyring is None or not is_name(name) or name in self._held_at:
            return
        with contextlib.suppress(EpaupError, OSError):
            draft = TrustedDraft(shared.keyring, name, named.opening)
            is_ahead = draft.sequence > claimed_sequence(
                Envelope.FromString(self.heads.get(name, b""))
            )
            check_base = None
            if isinstance(shared.engine, BaseChecker) and not shared.slots.current(name):
                check_base = shared.engine.check_base
            if is_ahead and self.space.has_room(name, draft.size):
                shared.drafts.begin(draft, check_base)

    def lose(self, names: Iterable[str]) -> None:
        """The transmitter offers no head of these, and should hear of any that was accepted here."""
        for name in names:
            self.heads.pop(name, None)
            if name in self.awake:
                self.awake[name].offered = None
            self.wake(name, is_news=True)

    def sweep(self) -> None:
        """Look at every stored name, and then fetch the others for as long as there is room."""
        stored = list(self.space.sizes)
        self._unswept = deque(stored[::-1])
        self._unswept.extend(name for name in self.heads if name not in self.space.sizes)
        self._swept = 0
        self.space.is_full = False
        self._tend_soon()

    def try_again(self, *, forgive: bool = False) -> None:
        for updater in list(self.awake.values()):
            updater.try_again(forgive=forgive)
        self._tend_soon()

    def _updater(self, name: str) -> Updater:
        if name not in self.awake:
            held_at = self._held_at.get(name)
            updater = Updater(self._shared, self.space, name, held_at, self._note_progress)
            if name in self.heads:
                updater.offered = Envelope.FromString(self.heads[name])
            self.awake[name] = updater
        return self.awake[name]

    def _differs_on_disk(self, named: pb.NamedHead) -> bool:
        if named.name not in self.space.sizes:
            return False
        return self._shared.store.ledger(named.name).floors[-1:] != [named.head]

    def _note_progress(self, updater: Updater) -> None:
        name, standing = updater.name, updater.standing
        if standing.has_caught_up or standing.is_evicted:
            self.starting.discard(name)
        if not standing.is_evicted or not (updater.is_busy or self._shared.slots.needed(name)):
            self.space.leaving.discard(name)
        if updater.is_busy:
            return
        self._sweeping.discard(name)
        is_deleted = self._shared.slots.outlook(name).is_deleted
        if is_deleted or standing.is_quiet or standing.is_evicted:
            self._put_to_rest(updater)
        self._tend_soon()

    def _tend_soon(self) -> None:
        if not self._is_tending:
            self._is_tending = True
            asyncio.get_running_loop().call_soon(self._tend)

    def _tend(self) -> None:
        """Put names to rest if too many are awake, and wake those whose turn has come."""
        self._is_tending = False
        shared = self._shared
        self.space.trim()
        if len(self.awake) > self._most_awake:
            for name in self._least_used_first():
                if len(self.awake) <= self._most_awake - _AWAKE // 10:
                    break
                self._put_to_rest(self.awake[name])
        while self._due and shared.link is Link.UP and len(self.awake) < 2 * self._most_awake:
            self.wake(*self._due.popitem(), is_news=True)
        while self._unswept and len(self._sweeping) < _SWEPT_AT_ONCE and not self.starting:
            name = self._unswept[0]
            if name not in self.space.sizes and (shared.link is not Link.UP or shared.engine_fault):
                return
            self._unswept.popleft()
            if name not in self.awake and (name in self.space.sizes or not self.space.is_full):
                self._swept += 1
                self.wake(name, Need.SPARE, is_news=self._swept <= _AWAKE)
                if name in self.awake and self.awake[name].is_busy:
                    self._sweeping.add(name)

    def _least_used_first(self) -> Iterator[str]:
        yield from sorted(self.awake, key=self._shared.slots.used_at)

    def _put_to_rest(self, updater: Updater) -> None:
        name, shared = updater.name, self._shared
        is_busy = updater.is_busy or updater.serving.has_leftovers or name in self.starting
        was_used = shared.slots.used_at(name) > 0
        if is_busy or self.awake.get(name) is not updater or not shared.slots.forget(name):
            return
        updater.close()
        del self.awake[name]
        shared.reporter.forget(name)
        shared.store.forget_hashes(name)
        if was_used and name in self.space.sizes:
            self.space.sizes[name] = self.space.sizes.pop(name)

    def _evict_one(self, spared: str, need: Need) -> bool:
        """Those at rest go first. None goes unless the transmitter has a head to bring it back."""
        if self._shared.link is not Link.UP:
            return False
        sizes = self.space.sizes
        names: Iterable[str] = (name for name in sizes if name not in self.awake)
        if need is Need.NOW:
            names = itertools.chain(names, self._least_used_first())
        empty, victim = [], None
        for name in names:
            if name == spared or name in self._held_at or name in self.space.leaving:
                continue
            if name not in self.heads or not self._shared.store.held(name):
                empty.append(name)
            elif self._updater(name).evict():
                victim = name
                self.space.leaving.add(name)
                break
        for name in sizes.keys() & empty:  # Or every search would begin with them.
            sizes[name] = sizes.pop(name)
        return victim is not None


def _claimed(envelope: Envelope) -> Head:
    """Unverified."""
    try:
        return parse(Head, envelope.payload)
    except TrustError:
        return Head()
