"""The lease table: which release each name means, who is using it, and what is loaded.

A swap goes in one order. The updater proposes a release, and the loader loads and probes it. The
updater switches it in, and the version before drains and is unloaded. Only then does `needed`
stop listing it, so that its folder can be deleted. A request leases the current version, or a
replaced one by its number, and has it loaded again if it was evicted.

Any thread may call any method. One private lock guards the table, and nothing is done under it
but bookkeeping: the loader's threads ask `next_call` what to do, call the engine with no lock
held, and say how it went. Every wait ends at its caller's deadline.
"""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterable

from epaup.errors import EpaupError, RefusedError, UnavailableError
from epaup.limits import LONGEST_WAIT
from epaup.trust.rules import TrustedKeyring
from epaup_proto.v1.release_pb2 import Pointer
from epaup_rx.places import Places
from epaup_rx.slot import Outlook, Slot, SlotState, Versions

_ASKED_SECONDS = 30  # How long a replaced version stays loaded after it is asked for by number.
_LEAST_LOAD_SECONDS = 1  # So that a timeout of 0 still gets an adapter that was evicted.
_FULL_HINT = "raise --max-loaded, or end some requests"


class Slots:
    def __init__(self, max_loaded: int, keep_versions: int, grace: float, has_engine: bool) -> None:
        self.on_change: Callable[[str], None] = lambda name: None
        """Told of a name whose updater has something to do. It must not block."""
        self._keep_versions = keep_versions
        self._grace = grace
        self._has_engine = has_engine
        self._lock = threading.RLock()
        self._for_requests = threading.Condition(self._lock)
        self._for_loaders = threading.Condition(self._lock)
        self._names: dict[str, Versions] = {}
        self._places = Places(max_loaded)
        self._unsettled: set[str] = set()
        self._to_load_again: set[Slot] = set()
        self._keyring: TrustedKeyring | None = None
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
        return self._versions(name).outlook

    def counts(self) -> tuple[int, int]:
        """The releases in the engine, and the leases on all."""
        with self._lock:
            return len(self._places.occupants), self._leases

    def is_settled(self) -> bool:
        """Whether every name has been brought up to what was first heard of it."""
        return not self._unsettled

    def is_reloading(self) -> bool:
        """Whether a live version is on its way back into the engine."""
        return any(slot.must_load and not slot.failure for slot in self.live().values())

    # For requests.

    def lease_at_once(self, name: str, version: int | None) -> Slot | None:
        """A lease, if there is nothing to wait for. End it with `end_lease`."""
        with self._lock:
            slot = self._versions(name).find(version)
            if slot and self._is_decided(name, version) and self._can_lend(slot):
                return self._lend(slot, version)
            return None

    def lease(
        self, name: str, version: int | None, live_by: float, load_seconds: float | None
    ) -> Slot | None:
        """A lease, or None if the version is not live by the deadline.

        Raises if it is not loaded by then either, or within `load_seconds` if those are given.
        """
        with self._lock:
            self._wait_for(lambda: self._is_decided(name, version), live_by)
            if load_seconds is None:
                load_seconds = max(live_by - time.monotonic(), _LEAST_LOAD_SECONDS)
            load_by = time.monotonic() + load_seconds
            while slot := self._versions(name).find(version):
                if self._can_lend(slot) or self._wait_until_loaded(slot, version, load_by):
                    return self._lend(slot, version)
                self._wait_for(lambda: self._is_decided(name, version), live_by)
            return None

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

    def unsettle(self, names: Iterable[str]) -> None:
        """Make requests for these names wait, since what they mean may be about to change."""
        with self._lock:
            self._unsettled.update(names)

    def set_outlook(self, name: str, outlook: Outlook, *, settled: bool) -> None:
        with self._lock:
            self._names.setdefault(name, Versions()).outlook = outlook
            if settled:
                self._unsettled.discard(name)
            self._for_requests.notify_all()

    def set_keyring(self, keyring: TrustedKeyring) -> None:
        """Stop at once whatever a revoked key put in service, and let none of it back."""
        with self._lock:
            self._keyring = keyring
            for name, versions in self._names.items():
                self.withdraw(slot for slot in versions.all if not keyring.allows(slot.keyid, name))

    def set_signer(self, slot: Slot, keyid: str) -> None:
        """Note that another key's head now names the slot."""
        with self._lock:
            slot.keyid = keyid

    def propose(self, new: Slot) -> Slot:
        """Make a release its name's candidate, in the slot that it already has or in this one."""
        with self._lock:
            versions = self._names.setdefault(new.release.name, Versions())
            slot = next((each for each in versions.all if each.pointer == new.pointer), new)
            if slot is new:
                versions.all.append(slot)
            if versions.current:
                slot.used_at = versions.current.used_at
            versions.candidate = slot
            slot.keyid = new.keyid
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

    def switch(self, slot: Slot) -> bool:
        """Make the candidate current. False if it was withdrawn, or its key revoked, meanwhile."""
        name = slot.release.name
        with self._lock:
            versions = self._names[name]
            is_allowed = self._keyring is None or self._keyring.allows(slot.keyid, name)
            if slot is not versions.candidate or not is_allowed:
                return False
            before = versions.switch()
            if before:
                before.grace_until = time.monotonic() + self._grace
                self._set_aside(before)
            self.tidy(name)
            self._notify()
            return True

    def drop_candidate(self, name: str) -> None:
        with self._lock:
            versions = self._versions(name)
            slot = versions.candidate
            if slot:
                versions.candidate = None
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

    def withdraw_all(self, name: str) -> None:
        with self._lock:
            self.withdraw(self._versions(name).all)

    def tidy(self, name: str) -> float:
        """Drop the versions that are past keeping. Gives the seconds until another will be."""
        with self._lock:
            versions = self._versions(name)
            now = time.monotonic()
            newest_first = versions.replaced[::-1]
            beyond = newest_first[self._keep_versions - 1 :]
            # However fast versions come, grace holds no more of them than the engine could.
            in_grace = [slot for slot in beyond[: self._places.size] if now < slot.grace_until]
            self.withdraw(set(beyond) - {*in_grace, versions.candidate})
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

    def _is_decided(self, name: str, version: int | None) -> bool:
        """Whether a request can stop waiting: its version is here, or will never come."""
        versions = self._versions(name)
        is_settled = name not in self._unsettled
        if version is None:
            return is_settled and versions.current is not None
        return bool(versions.find(version)) or versions.outlook.has_passed(version)

    def _can_lend(self, slot: Slot) -> bool:
        return slot.state is SlotState.LOADED or not self._has_engine

    def _lend(self, slot: Slot, version: int | None) -> Slot:
        slot.leases += 1
        self._leases += 1
        slot.used_at = time.monotonic()
        if version is not None:
            slot.asked_by_number_at = slot.used_at
            slot.unload_at = max(slot.unload_at, slot.used_at + _ASKED_SECONDS)
        return slot

    def _wait_for(self, condition: Callable[[], object], deadline: float) -> None:
        seconds = min(deadline - time.monotonic(), LONGEST_WAIT)
        self._for_requests.wait_for(lambda: self._is_closed or condition(), seconds)

    def _wait_until_loaded(self, slot: Slot, version: int | None, deadline: float) -> bool:
        """False if the request comes to mean another slot meanwhile."""
        versions = self._names[slot.release.name]
        earlier_failure = slot.failure
        slot.waiters += 1
        try:
            while versions.find(version) is slot:
                if self._can_lend(slot):
                    return True
                if slot.failure and slot.failure is not earlier_failure:
                    raise type(slot.failure)(slot.failure.message, slot.failure.hint)
                seconds = deadline - time.monotonic()
                if seconds <= 0 or self._is_closed:
                    raise _not_loaded(slot)
                if slot.state in (SlotState.ON_DISK, SlotState.QUEUED):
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
