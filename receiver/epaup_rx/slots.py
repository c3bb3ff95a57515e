"""The lease table: which release each name means, who is using it, and what is loaded.

A swap goes in one order. The updater proposes a release, and the loader loads and probes it. The
updater switches it in, and the version before drains and is unloaded. Only then does `needed`
stop listing it, so that its folder can be deleted. A request leases the current version, or a
replaced one by its number, and has it loaded again if it was evicted. One that finds no slot
wakes the name's updater, and waits for as long as that has something on its way.

Any thread may call any method. One private lock guards the table, and nothing is done under it
but bookkeeping: the loader's threads ask `next_call` what to do, call the engine with no lock
held, and say how it went. Every wait ends at its caller's deadline.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Protocol

from epaup.errors import EpaupError, RefusedError, UnavailableError
from epaup.limits import LONGEST_WAIT
from epaup_proto.v1.release_pb2 import Pointer
from epaup_rx.places import Places
from epaup_rx.slot import Ask, Choice, Outlook, Slot, SlotState, Versions

_ASKED_SECONDS = 30  # How long a replaced version stays loaded after it is asked for by number.
_PINNED_SECONDS = 600  # And how long a pinned one stays on disk.
_LEAST_LOAD_SECONDS = 1  # So that a timeout of 0 still gets an adapter that was evicted.
_FULL_HINT = "raise --max-loaded, or end some requests"
_NO_OUTLOOK = Outlook()


class Judged(Protocol):
    def vouch(self, choice: Choice, *, by_number: bool) -> Choice | None: ...

    def splits_requests_with(self, pointer: Pointer) -> bool: ...


class Slots:
    def __init__(self, max_loaded: int, keep_versions: int, grace: float, has_engine: bool) -> None:
        self.on_change: Callable[[str], None] = lambda name: None
        """Told of a name whose updater has something to do. It must not block."""
        self.may_exist: Callable[[str], bool] = lambda name: False
        """Whether a name that has no updater would have something to serve if it had one."""
        self._keep_versions = keep_versions
        self._grace = grace
        self._has_engine = has_engine
        self._lock = threading.RLock()
        self._for_requests = threading.Condition(self._lock)
        self._for_loaders = threading.Condition(self._lock)
        self._names: dict[str, Versions] = {}
        self._places = Places(max_loaded)
        self._to_load_again: set[Slot] = set()
        self._leases = 0
        self._is_closed = False

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._for_requests.notify_all()
            self._for_loaders.notify_all()

    # For anyone.

    def current(self, name: str) -> Slot | None:
        versions = self._names.get(name)
        return versions.current if versions else None

    def live(self) -> dict[str, Slot]:
        with self._lock:
            return {name: each.current for name, each in self._names.items() if each.current}

    def usable(self, name: str) -> list[Slot]:
        """The slots that a request can get."""
        with self._lock:
            return self._versions(name).usable()

    def outlook(self, name: str) -> Outlook:
        return self._versions(name).outlook or _NO_OUTLOOK

    def canary(self, name: str) -> Slot | None:
        return self._versions(name).canary

    def counts(self) -> tuple[int, int]:
        """The releases in the engine, and the leases on all."""
        with self._lock:
            return len(self._places.occupants), self._leases

    def is_reloading(self) -> bool:
        """Whether a live version is on its way back into the engine."""
        return any(slot.must_load and not slot.failure for slot in self.live().values())

    # For requests.

    def lease_at_once(self, name: str, version: int | None, session: str) -> Slot | None:
        """A lease, if there is nothing to wait for. End it with `end_lease`."""
        with self._lock:
            slot = self._versions(name).find(version, session)
            is_decided = version is not None or self.outlook(name).busy_until <= time.monotonic()
            if slot and is_decided and self._can_lend(slot):
                return self._lend(slot, version)
            return None

    @contextlib.contextmanager
    def asking(self, name: str, version: int | None = None) -> Iterator[Ask]:
        """Have a name fetched, and kept for the block. `lease` and `wait_for_version` need it."""
        with self._lock:
            versions = self._names.setdefault(name, Versions())
            versions.requests += 1
            versions.used_at = time.monotonic()
            ask = Ask() if version is None else versions.asks.setdefault(version, Ask())
            ask.requests += 1
        self.on_change(name)
        try:
            yield ask
        finally:
            with self._lock:
                versions.requests -= 1
                ask.requests -= 1
                if version is not None and not ask.requests and ask.is_open:
                    del versions.asks[version]
                if not versions.requests and versions.outlook is None and not versions.all:
                    del self._names[name]
                elif versions.current is None:
                    self.on_change(name)  # It may be put to rest.

    def lease(
        self,
        name: str,
        version: int | None,
        session: str,
        ask: Ask,
        live_by: float,
        load_seconds: float | None,
    ) -> Slot | None:
        """A lease, or None if the version is not live by the deadline.

        Raises if it is not loaded by then either, or within `load_seconds` more if those are given.
        """
        with self._lock:
            ready_by = max(live_by, time.monotonic() + _LEAST_LOAD_SECONDS)
            if load_seconds is not None:
                ready_by = live_by + load_seconds
            while slot := self._wait_for_slot(name, version, session, ask, live_by, ready_by):
                now = time.monotonic()
                load_by = max(live_by, now + _LEAST_LOAD_SECONDS)
                if load_seconds is not None:
                    load_by = now + load_seconds
                if self._can_lend(slot) or self._wait_until_loaded(slot, version, session, load_by):
                    return self._lend(slot, version)
            return None

    def is_on_its_way(self, name: str) -> bool:
        outlook = self._versions(name).outlook
        return time.monotonic() < outlook.busy_until if outlook else self.may_exist(name)

    def end_lease(self, slot: Slot) -> None:
        with self._lock:
            slot.leases -= 1
            self._leases -= 1
            if slot.leases:
                return
            if self._places.queued or slot.unload_at < math.inf or slot.state is SlotState.DRAINING:
                self._for_loaders.notify()
            if not self._versions(slot.release.name).has_role(slot):
                self.on_change(slot.release.name)

    def wait_for_version(self, name: str, version: int, deadline: float) -> Slot | None:
        """The current slot once it has at least this version. None on a refusal or a timeout."""

        def reached() -> Slot | None:
            slot = self.current(name)
            return slot if slot and slot.release.version >= version else None

        with self._lock:
            self._wait_for(lambda: reached() or self.outlook(name).refuses(version), deadline)
            return reached()

    # For the follower and the updaters.

    def requested(self) -> list[str]:
        """The names for which a request waits."""
        with self._lock:
            self._for_requests.notify_all()  # What `may_exist` says may have changed.
            return [name for name, versions in self._names.items() if versions.requests]

    def is_requested(self, name: str) -> bool:
        return self._versions(name).requests > 0

    def used_at(self, name: str) -> float:
        return self._versions(name).used_at

    def has_room(self) -> bool:
        with self._lock:
            return len(self._places.occupants) + self._places.queued < self._places.size

    def set_outlook(self, name: str, outlook: Outlook) -> list[int]:
        """Gives the versions that are asked for, and will not come by themselves."""
        with self._lock:
            versions = self._names.setdefault(name, Versions())
            versions.outlook = outlook
            self._for_requests.notify_all()
            absent = (version for version in versions.asks if not versions.find(version, ""))
            return [version for version in absent if outlook.has_passed(version)]

    def answer(self, name: str, version: int, error: EpaupError | None = None) -> None:
        """End the wait of those who ask for a version."""
        with self._lock:
            if ask := self._versions(name).asks.pop(version, None):
                ask.is_open, ask.error = False, error
            self._for_requests.notify_all()

    def obey(self, name: str, judged: Judged, is_held: bool, best: Pointer | None) -> list[Pointer]:
        """Withdraw and give what no head vouches for. If that leaves nothing, switch to `best`."""
        with self._lock:
            versions = self._versions(name)
            forbidden = []
            for slot in filter(versions.has_role, versions.all):
                by_number = is_held or slot.is_pinned
                if allowed := judged.vouch(Choice(slot.head, slot.pointer), by_number=by_number):
                    slot.head = allowed.head
                else:
                    forbidden.append(slot)
            self.withdraw(forbidden)
            for slot in versions.usable():
                if slot.pointer == best and (versions.current is None or slot is versions.canary):
                    self.load(self.propose(slot))
                    self.switch(slot)
            if (canary := versions.canary) and not judged.splits_requests_with(canary.pointer):
                versions.canary = None
                self._replace(canary)
            return [slot.pointer for slot in forbidden]

    def evict(self, name: str) -> bool:
        """Withdraw all of a name, unless it is in use."""
        with self._lock:
            versions = self._versions(name)
            if versions.is_in_use():
                return False
            self.withdraw(versions.all)
            return True

    def forget(self, name: str) -> bool:
        """Drop a name that no request and no engine has any part of."""
        with self._lock:
            versions = self._versions(name)
            is_in_engine = any(slot.state is not SlotState.ON_DISK for slot in versions.all)
            if versions.is_in_use() or is_in_engine:
                return False
            for slot in versions.all:
                slot.must_load = False
            self._names.pop(name, None)
            return True

    def add_pinned(self, new: Slot) -> None:
        with self._lock:
            versions = self._names[new.release.name]
            slot = self._slot_for(new)
            if not versions.has_role(slot):
                slot.is_pinned = True
                slot.grace_until = time.monotonic() + _PINNED_SECONDS
                slot.unload_at = time.monotonic() + _ASKED_SECONDS
                versions.replaced.insert(0, slot)

    def propose(self, new: Slot) -> Slot:
        """Make a release its name's candidate, in the slot that it already has or in this one."""
        with self._lock:
            versions = self._names.setdefault(new.release.name, Versions())
            slot = self._slot_for(new)
            if versions.current:
                slot.used_at = versions.current.used_at
            versions.candidate = slot
            slot.is_pinned = False
            slot.failure = None
            slot.unload_at = math.inf
            return slot

    def load(self, slot: Slot, *, urgent: bool = True) -> None:
        """Have a slot loaded and probed. Once that has succeeded, its `must_load` is false."""
        with self._lock:
            if self._places.spare(slot):
                self._notify()
            if self._can_lend(slot):
                return
            slot.must_load = True
            if slot.state in (SlotState.ON_DISK, SlotState.QUEUED):
                self._enqueue(slot, urgent=urgent)

    def load_if_there_is_room(self, slot: Slot) -> None:
        with self._lock:
            taken = len(self._places.occupants - {slot}) + self._places.queued
            if taken < self._places.size:
                self.load(slot, urgent=False)

    def switch(self, slot: Slot, *, as_canary: bool = False) -> None:
        """Put the candidate in service."""
        with self._lock:
            before = self._names[slot.release.name].switch(slot, as_canary=as_canary)
            if before:
                self._replace(before)
            self.tidy(slot.release.name)
            self._notify()

    def drop_candidate(self, name: str) -> None:
        with self._lock:
            versions = self._versions(name)
            slot = versions.candidate
            if slot:
                versions.candidate = None
                if slot is not versions.canary:
                    self._set_aside(slot)

    def withdraw(self, slots: Iterable[Slot], *, damaged: bool = False) -> None:
        """Stop versions from taking requests. Those under way finish.

        One that is `damaged` is loaded afresh if it returns.
        """
        with self._lock:
            for slot in slots:
                self._versions(slot.release.name).withdraw(slot)
                self._set_aside(slot)
                slot.unload_at = -math.inf
                if damaged:
                    self._places.spoil(slot)

    def tidy(self, name: str) -> float:
        """Drop the versions that are past keeping. Gives the seconds until another will be."""
        with self._lock:
            versions = self._versions(name)
            now = time.monotonic()
            pinned = [slot for slot in versions.replaced if slot.is_pinned]
            newest_first = [slot for slot in reversed(versions.replaced) if not slot.is_pinned]
            beyond = newest_first[self._keep_versions - 1 :]
            # However fast versions come, grace holds no more of them than the engine could.
            graced = beyond[: self._places.size] + pinned
            in_grace = [slot for slot in graced if now < slot.grace_until]
            self.withdraw({*beyond, *pinned} - {*in_grace, versions.candidate})
            versions.forget_unused()
            return min((slot.grace_until - now for slot in in_grace), default=math.inf)

    def needed(self, name: str) -> list[Pointer]:
        """The releases whose folders must stay."""
        with self._lock:
            return [slot.pointer for slot in self._versions(name).all]

    # For the loader.

    def next_call(self, deadline: float = math.inf) -> Slot | None:
        """Wait for a slot to load or to unload, as its state says. None at the deadline or close."""
        with self._lock:
            while not self._is_closed and time.monotonic() < deadline:
                now = time.monotonic()
                slot = self._places.next_call(now)
                if slot:
                    self._notify()  # Another loader may have work, and a drain may have ended.
                    return slot
                stuck = self._places.give_up(now)
                if stuck:
                    problem = f"{stuck.release.label} cannot be loaded: every place is in use"
                    self._note_failure(stuck, UnavailableError(problem, _FULL_HINT))
                    continue
                until = min(deadline, self._places.next_change(now))
                self._for_loaders.wait(min(until - now, LONGEST_WAIT))
            return None

    def load_succeeded(self, slot: Slot, loaded: object) -> None:
        with self._lock:
            slot.loaded = loaded
            slot.failure = None
            slot.is_tested = True
            self._places.rest(slot)
            if slot.state is SlotState.LOADED:
                slot.must_load = False
            self._changed(slot)

    def load_failed(self, slot: Slot, error: EpaupError, left_behind: object | None) -> None:
        """`left_behind` is the engine's handle, if the probe failed and so did unloading."""
        with self._lock:
            if left_behind is None:
                self._places.vacate(slot)
            else:
                slot.loaded = left_behind
                self._places.spoil(slot)
                self._places.retry_unloading(slot, time.monotonic())
            self._note_failure(slot, error)

    def unload_ended(self, slot: Slot, *, succeeded: bool) -> None:
        with self._lock:
            if succeeded:
                slot.loaded = None
                self._vacate(slot)
            else:
                self._places.retry_unloading(slot, time.monotonic())
            self._changed(slot)

    def handles(self) -> list[object]:
        """The engine's handles on all that it should be holding."""
        with self._lock:
            return [slot.loaded for slot in self._in_engine()]

    def load_again(self, lost: Collection[object]) -> None:
        """The engine is up, and has forgotten these. Queue them, and the loads that failed."""
        identities = {id(handle) for handle in lost}
        with self._lock:
            for slot in self._in_engine():
                if id(slot.loaded) in identities:
                    slot.must_load = slot.must_load or slot is self.current(slot.release.name)
                    self._vacate(slot)
                    self._changed(slot)
            self._to_load_again = {slot for slot in self._to_load_again if slot.must_load}
            for slot in self._to_load_again:
                if slot.state is SlotState.ON_DISK:
                    self._enqueue(slot, urgent=False)

    # All that follow need the lock, or only read.

    def _versions(self, name: str) -> Versions:
        return self._names.get(name) or Versions()

    def _in_engine(self) -> list[Slot]:
        at_rest = (SlotState.LOADED, SlotState.DRAINING)
        return [slot for slot in self._places.occupants if slot.state in at_rest]

    def _slot_for(self, new: Slot) -> Slot:
        slots = self._names[new.release.name].all
        slot = next((each for each in slots if each.pointer == new.pointer), new)
        if slot is new:
            slots.append(slot)
        slot.head = new.head
        return slot

    def _replace(self, slot: Slot) -> None:
        self._names[slot.release.name].replaced.append(slot)
        slot.grace_until = time.monotonic() + self._grace
        self._set_aside(slot)

    def _wait_for_slot(
        self,
        name: str,
        version: int | None,
        session: str,
        ask: Ask,
        live_by: float,
        ready_by: float,
    ) -> Slot | None:
        """Wait until `live_by` for what may be published, and `ready_by` for what is on its way."""
        while True:
            slot = self._names[name].find(version, session)
            outlook = self.outlook(name)
            until = min(outlook.busy_until, ready_by) if self.is_on_its_way(name) else -math.inf
            if version is None:
                until = until if slot else max(until, live_by)
            elif slot or not ask.is_open:
                return slot
            elif outlook.has_passed(version):
                until = ready_by
            else:
                until = max(until, live_by)
            seconds = until - time.monotonic()
            if seconds <= 0 or self._is_closed:
                return slot
            self._for_requests.wait(min(seconds, LONGEST_WAIT))

    def _can_lend(self, slot: Slot) -> bool:
        return slot.state is SlotState.LOADED or not self._has_engine

    def _lend(self, slot: Slot, version: int | None) -> Slot:
        slot.leases += 1
        self._leases += 1
        slot.used_at = self._names[slot.release.name].used_at = time.monotonic()
        if slot.is_pinned:
            slot.grace_until = slot.used_at + _PINNED_SECONDS
        if version is not None:
            slot.asked_by_number_at = slot.used_at
            slot.unload_at = max(slot.unload_at, slot.used_at + _ASKED_SECONDS)
        return slot

    def _wait_for(self, condition: Callable[[], object], deadline: float) -> None:
        seconds = min(deadline - time.monotonic(), LONGEST_WAIT)
        self._for_requests.wait_for(lambda: self._is_closed or condition(), seconds)

    def _wait_until_loaded(
        self, slot: Slot, version: int | None, session: str, deadline: float
    ) -> bool:
        """False if the request comes to mean another slot meanwhile."""
        versions = self._names[slot.release.name]
        earlier_failure = slot.failure
        slot.waiters += 1
        try:
            while versions.find(version, session) is slot:
                if self._can_lend(slot):
                    return True
                # The updater takes a refused version out of service, and finds another.
                gives_way = version is None and isinstance(slot.failure, RefusedError)
                if slot.failure and slot.failure is not earlier_failure and not gives_way:
                    raise type(slot.failure)(slot.failure.message, slot.failure.hint)
                seconds = deadline - time.monotonic()
                if seconds <= 0 or self._is_closed:
                    raise _not_loaded(slot)
                if slot.state in (SlotState.ON_DISK, SlotState.QUEUED) and not gives_way:
                    self._enqueue(slot, urgent=True)
                self._for_requests.wait(min(seconds, LONGEST_WAIT))
            return False
        finally:
            slot.waiters -= 1
            self._dequeue_if_unwanted(slot)
            self._for_loaders.notify()

    def _enqueue(self, slot: Slot, *, urgent: bool) -> None:
        self._places.enqueue(slot, urgent=urgent)
        self._for_loaders.notify()

    def _dequeue_if_unwanted(self, slot: Slot) -> None:
        if slot.state is SlotState.QUEUED and not (slot.must_load or slot.waiters):
            self._places.dequeue(slot)
            self._notify()

    def _set_aside(self, slot: Slot) -> None:
        """It is no longer current, nor about to be."""
        slot.must_load = False
        slot.unload_at = max(slot.grace_until, slot.asked_by_number_at + _ASKED_SECONDS)
        self._dequeue_if_unwanted(slot)
        self._notify()

    def _vacate(self, slot: Slot) -> None:
        self._places.vacate(slot)
        if slot.must_load and slot.failure is None:
            self._enqueue(slot, urgent=False)

    def _note_failure(self, slot: Slot, error: EpaupError) -> None:
        slot.failure = error
        if slot.must_load and not isinstance(error, RefusedError):
            self._to_load_again.add(slot)
        self._changed(slot)

    def _changed(self, slot: Slot) -> None:
        self._notify()
        self.on_change(slot.release.name)

    def _notify(self) -> None:
        self._for_requests.notify_all()
        self._for_loaders.notify()


def _not_loaded(slot: Slot) -> UnavailableError:
    problem = f"{slot.release.label} was not loaded in time"
    if slot.state is SlotState.LOADING:
        return UnavailableError(problem, "it is still loading: try again")
    return UnavailableError(f"{problem}: the engine is full or busy", _FULL_HINT)
