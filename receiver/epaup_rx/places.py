"""Which releases get the engine's places, and which give them up.

Loads take turns in two queues, so that a request or an update does not wait behind thousands of
first loads. In a full engine, an idle release makes room: a replaced one, or else the least
recently used. If none becomes idle, one is drained.

There is no lock and no I/O here. `Slots` calls this under its own lock.
"""

import math

from epaup_rx.slot import Slot, SlotState

_DRAIN_AFTER_SECONDS = 0.5
_GIVE_UP_SECONDS = 30
_UNLOAD_RETRY_SECONDS = 2
_FIRST_LOADS_AT_ONCE = 4


class Places:
    def __init__(self, size: int) -> None:
        self.size = size
        self.occupants: set[Slot] = set()
        self._urgent: dict[Slot, None] = {}
        self._patient: dict[Slot, None] = {}
        self._was_urgent = False
        self._full_since: float | None = None
        self._drained_for_room: Slot | None = None
        self._spoiled: set[Slot] = set()

    @property
    def queued(self) -> int:
        return len(self._urgent) + len(self._patient)

    def count(self, state: SlotState) -> int:
        return sum(slot.state is state for slot in self.occupants)

    def enqueue(self, slot: Slot, *, urgent: bool) -> None:
        slot.state = SlotState.QUEUED
        if urgent:
            self._patient.pop(slot, None)
            self._urgent[slot] = None
        elif slot not in self._urgent:
            self._patient[slot] = None

    def dequeue(self, slot: Slot) -> None:
        slot.state = SlotState.ON_DISK
        self._urgent.pop(slot, None)
        self._patient.pop(slot, None)
        if not self.queued:
            self._stop_making_room()

    def vacate(self, slot: Slot) -> None:
        slot.state = SlotState.ON_DISK
        self.occupants.discard(slot)
        self._spoiled.discard(slot)
        if slot is self._drained_for_room:
            self._drained_for_room = None

    def spoil(self, slot: Slot) -> None:
        """What the engine holds of this slot must never be lent again."""
        if slot in self.occupants:
            self._spoiled.add(slot)
        if slot.state is SlotState.LOADED:
            slot.state = SlotState.DRAINING

    def rest(self, slot: Slot) -> None:
        """The slot is in the engine, and no call for it is under way."""
        slot.state = SlotState.DRAINING if slot in self._spoiled else SlotState.LOADED

    def retry_unloading(self, slot: Slot, now: float) -> None:
        self.rest(slot)
        slot.retry_at = now + _UNLOAD_RETRY_SECONDS
        if slot is self._drained_for_room:
            self._drained_for_room = None

    def next_call(self, now: float) -> Slot | None:
        """The slot that the engine should now load or unload. Its new state says which."""
        waiting = self._next_in_line()
        if waiting and len(self.occupants) < self.size:
            self._was_urgent = waiting in self._urgent
            self.dequeue(waiting)
            self._stop_making_room()
            self.occupants.add(waiting)
            waiting.state = SlotState.LOADING
            return waiting
        leaving = next((slot for slot in self.occupants if _is_due(slot, now)), None)
        if leaving is None and waiting and self.count(SlotState.UNLOADING) < self.queued:
            leaving = self._make_room(waiting, now)
        if leaving:
            leaving.state = SlotState.UNLOADING
        return leaving

    def give_up(self, now: float) -> Slot | None:
        """The slot that has waited too long for a place, now taken out of its queue."""
        waiting = self._next_in_line()
        if not waiting or self._full_since is None or now < self._full_since + _GIVE_UP_SECONDS:
            return None
        if self._drained_for_room:
            self._drained_for_room.used_at = now  # So that another is tried next.
        self.dequeue(waiting)
        self._stop_making_room()
        return waiting

    def spare(self, slot: Slot) -> bool:
        """Stop draining a slot to make room, since it is wanted again. False if it was not."""
        if slot is not self._drained_for_room or slot.state is not SlotState.DRAINING:
            return False
        self.rest(slot)
        self._drained_for_room = None
        return True

    def next_change(self, now: float) -> float:
        """When there may be something to do, if nothing else happens before."""
        times = [time for slot in self.occupants for time in (slot.unload_at, slot.retry_at)]
        if self._full_since is not None:
            times.append(self._full_since + _DRAIN_AFTER_SECONDS)
            times.append(self._full_since + _GIVE_UP_SECONDS)
        return min((time for time in times if time > now), default=math.inf)

    def _next_in_line(self) -> Slot | None:
        queues = [self._urgent]
        if self.count(SlotState.LOADING) < _FIRST_LOADS_AT_ONCE:
            queues.append(self._patient)
        if self._was_urgent:
            queues.reverse()
        return next((slot for queue in queues for slot in queue), None)

    def _make_room(self, waiting: Slot, now: float) -> Slot | None:
        """An idle slot to unload. If there is none for a while, one starts to drain."""
        movable = [slot for slot in self.occupants if _may_give_way(slot, waiting)]
        idle = [slot for slot in movable if not slot.leases and slot.retry_at <= now]
        if idle:
            return min(idle, key=_worth)
        if self._full_since is None:
            self._full_since = now
        has_waited = now >= self._full_since + _DRAIN_AFTER_SECONDS
        if has_waited and movable and self._drained_for_room is None:
            self._drained_for_room = min(movable, key=_worth)
            self._drained_for_room.state = SlotState.DRAINING
        return None

    def _stop_making_room(self) -> None:
        slot = self._drained_for_room
        if slot and slot.state is SlotState.DRAINING:
            self.rest(slot)
        self._drained_for_room = None
        self._full_since = None


def _is_due(slot: Slot, now: float) -> bool:
    if slot.leases or now < slot.retry_at:
        return False
    if slot.state is SlotState.DRAINING:
        return True
    return slot.state is SlotState.LOADED and not slot.waiters and slot.unload_at <= now


def _may_give_way(slot: Slot, waiting: Slot) -> bool:
    """A name's current version must serve until the next one has passed its probe."""
    is_own_current = slot.release.name == waiting.release.name and slot.unload_at == math.inf
    return slot.state is SlotState.LOADED and not slot.waiters and not is_own_current


def _worth(slot: Slot) -> tuple[float, float]:
    return slot.unload_at, slot.used_at
