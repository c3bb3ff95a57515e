"""The one lease table: which release each name means, who is using it, and what is loaded.

It keeps the order that makes a swap safe: load, probe, switch, drain, unload. Deleting comes
last, and only for what `needed` no longer lists.
"""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from epaup.errors import UnavailableError
from epaup_proto.v1.release_pb2 import Pointer
from epaup_rx.engines.protocol import Engine, StoredRelease

log = logging.getLogger("epaup.receiver")

_DRAIN_SECONDS = 30  # For one release to go idle, when its place in the engine is needed.
_PINNED_SECONDS = 30  # That a replaced version stays loaded after it is asked for by number.


@dataclass(eq=False)
class Slot:
    """One version of one name."""

    release: StoredRelease
    pointer: Pointer
    keyid: str
    loaded: Any = None
    leases: int = 0
    used_at: float = 0.0
    keep_until: float = 0.0
    withdrawn: bool = False
    """It takes no more requests."""
    leaving: bool = False
    """It is being unloaded, so a new request waits and loads it again."""
    wanted: bool = False
    """The engine lost it, or was down. It is loaded again without waiting for a request."""
    mapped: dict[str, Any] = field(default_factory=dict)


class Slots:
    def __init__(self, engine: Engine[Any] | None, max_loaded: int, grace: float) -> None:
        self.changed = threading.Condition()
        """Guards the table, and is notified at each switch and each end of a lease."""
        self.on_idle: Callable[[str], None] = lambda name: None
        """Told of a name that has something to tidy, or whose place in the engine changed."""
        self._engine, self._max_loaded, self._grace = engine, max_loaded, grace
        self._engine_turn = threading.Lock()
        self._current: dict[str, Slot] = {}
        self._replaced: dict[str, list[Slot]] = {}  # Oldest first.
        self._loaded: set[Slot] = set()

    def current(self, name: str) -> Slot | None:
        return self._current.get(name)

    def live(self) -> dict[str, Slot]:
        with self.changed:
            return dict(self._current)

    def counts(self) -> tuple[int, int]:
        """The releases in the engine, and the leases on all."""
        with self.changed:
            slots = [*self._current.values(), *(s for old in self._replaced.values() for s in old)]
            return len(self._loaded), sum(slot.leases for slot in slots)

    def find(self, name: str, version: int | None) -> Slot | None:
        """The current version; or by number, the one before it or any still in its grace."""
        with self.changed:
            current = self._current.get(name)
            if version is None or current is None or current.release.version == version:
                return current
            old = [slot for slot in self._replaced.get(name, []) if not slot.withdrawn]
            usable = (s for s in old if s is old[-1] or time.monotonic() < s.keep_until)
            return next((slot for slot in usable if slot.release.version == version), None)

    def lease(self, name: str, version: int | None) -> Slot | None:
        """A lease, if one can be had without loading. End it with `release`."""
        with self.changed:
            slot = self.find(name, version)
            if slot is None or slot.leaving or (self._engine and slot.loaded is None):
                return None
            slot.leases += 1
            slot.used_at = time.monotonic()
            return slot

    def load_and_lease(self, name: str, version: int | None) -> Slot | None:
        with self._engine_turn:
            while (slot := self.find(name, version)) and not (leased := self.lease(name, version)):
                self._load(slot)
                if slot is not self.current(name):
                    slot.keep_until = max(slot.keep_until, time.monotonic() + _PINNED_SECONDS)
                self.on_idle(name)
            return slot and leased

    def release(self, slot: Slot) -> None:
        with self.changed:
            slot.leases -= 1
            drained = not slot.leases and slot is not self._current.get(slot.release.name)
            self.changed.notify_all()
        if drained:
            self.on_idle(slot.release.name)

    def switch(self, candidate: Slot, still_wanted: Callable[[], None], *, proven: bool) -> None:
        """Make a release current. One not `proven` by an earlier run is first loaded and probed."""
        name = candidate.release.name
        old = self.current(name)
        if old and old.pointer == candidate.pointer and not old.wanted:
            old.keyid = candidate.keyid
            return
        with self._engine_turn:
            slot = self._slot_for(candidate)
            if not proven or slot.wanted or len(self._loaded) < self._max_loaded:
                self._load(slot)
            with self.changed:
                still_wanted()
                if slot is not (old := self._current.get(name)):
                    self._replaced[name].remove(slot)
                    if old:
                        old.keep_until = time.monotonic() + self._grace
                        slot.used_at = old.used_at
                        self._replaced[name].append(old)
                slot.withdrawn, slot.keyid = False, candidate.keyid
                self._current[name] = slot
                self.changed.notify_all()

    def withdraw(self, name: str, which: Callable[[Slot], bool] = lambda slot: True) -> None:
        """Stop versions from taking requests. Those under way finish."""
        with self.changed:
            old = self._replaced.setdefault(name, [])
            if (current := self._current.get(name)) and which(current):
                old.append(self._current.pop(name))
            for slot in filter(which, old):
                slot.withdrawn, slot.keep_until = True, 0
            self.changed.notify_all()

    def tidy(self, name: str) -> float | None:
        """Unload and forget what has drained. Gives the seconds until more can go, if any can."""
        waits = []
        old = list(self._replaced.get(name, []))
        previous = next((slot for slot in reversed(old) if not slot.withdrawn), None)
        for place, slot in enumerate(old):
            # However fast versions come, grace holds no more of them than the engine could.
            if len(old) - place > self._max_loaded:
                slot.keep_until = 0
            if (wait := slot.keep_until - time.monotonic()) > 0:
                waits.append(wait)
            elif not slot.leases and (slot.loaded is not None or slot is not previous):
                try:
                    self._retire(slot, forget=slot is not previous)
                except UnavailableError as error:
                    log.info("%s stays loaded for now: %s", slot.release.label, error.message)
                    waits.append(2.0)
        return min(waits, default=None)

    def needed(self, name: str) -> list[Pointer]:
        """The releases whose folders must stay."""
        with self.changed:
            slots = [self._current.get(name), *self._replaced.get(name, [])]
            return [slot.pointer for slot in slots if slot]

    def find_lost(self) -> set[str]:
        """Ask the engine what it has forgotten, and give the names that need loading again."""
        assert self._engine
        with self._engine_turn:
            gone = {id(lost) for lost in self._engine.lost([slot.loaded for slot in self._loaded])}
            with self.changed:
                lost = [slot for slot in self._loaded if id(slot.loaded) in gone]
                for slot in lost:
                    slot.loaded, slot.wanted = None, True
                self._loaded.difference_update(lost)
        return {slot.release.name for slot in lost}

    def _slot_for(self, candidate: Slot) -> Slot:
        """The slot that this release already has, or else the new one, listed so that it is tidied."""
        name = candidate.release.name
        with self.changed:
            old = self._replaced.setdefault(name, [])
            known = [*filter(None, [self._current.get(name)]), *old]
            slot = next((slot for slot in known if slot.pointer == candidate.pointer), None)
            if slot is None:
                candidate.withdrawn = True
                old.append(candidate)
                return candidate
        if slot.withdrawn:  # Its files may have been repaired since they were loaded.
            self._unload(slot, _DRAIN_SECONDS)
            slot.mapped.clear()
        return slot

    def _load(self, slot: Slot) -> None:
        if self._engine is None or slot.loaded is not None:
            return
        while len(self._loaded) >= self._max_loaded:
            self._evict(sparing=self.current(slot.release.name))
        slot.leaving = True  # No request reaches it before the probe has passed.
        try:
            slot.loaded = self._engine.load(slot.release)
            self._loaded.add(slot)
            self._engine.probe(slot.loaded)
        except BaseException:
            self._discard_unproven(slot)
            raise
        slot.leaving = slot.wanted = False

    def _discard_unproven(self, slot: Slot) -> None:
        try:
            self._unload(slot, 0)
        except UnavailableError:
            with self.changed:  # Still in the engine. Withdrawn, it is unloaded by `tidy`.
                self.withdraw(slot.release.name, lambda other: other is slot)
        slot.leaving = False

    def _evict(self, sparing: Slot | None) -> None:
        def worth(slot: Slot) -> tuple[bool, bool, float, float]:
            is_current = slot is self.current(slot.release.name)
            return bool(slot.leases), is_current, 0 if is_current else slot.keep_until, slot.used_at

        with self.changed:
            victim = min(self._loaded - {sparing}, key=worth)
        self._unload(victim, _DRAIN_SECONDS)
        self.on_idle(victim.release.name)

    def _retire(self, slot: Slot, *, forget: bool) -> None:
        with self._engine_turn:
            if slot.leases or time.monotonic() < slot.keep_until:
                return
            self._unload(slot, 0)
            with self.changed:
                if forget and not slot.leases:
                    self._replaced[slot.release.name].remove(slot)

    def _unload(self, slot: Slot, patience: float) -> None:
        if self._engine is None or slot.loaded is None:
            return
        try:
            with self.changed:
                slot.leaving = True
                if not self.changed.wait_for(lambda: not slot.leases, patience):
                    raise UnavailableError(
                        f"{slot.release.label} is still in use, and its place is needed",
                        "raise --max-loaded",
                    )
            self._engine.unload(slot.loaded)
            slot.loaded = None
            self._loaded.discard(slot)
        finally:
            slot.leaving = False
