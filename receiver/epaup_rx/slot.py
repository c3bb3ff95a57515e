"""What the lease table holds: a slot for each version, and for each name its slots' roles."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from epaup.errors import EpaupError
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.release_pb2 import Pointer
from epaup_rx.engines.protocol import StoredRelease


class SlotState(enum.Enum):
    """A slot goes round these in order. With no engine, it stays ON_DISK."""

    ON_DISK = enum.auto()
    QUEUED = enum.auto()
    """It waits for a place in the engine."""
    LOADING = enum.auto()
    """It is being loaded and probed."""
    LOADED = enum.auto()
    """The only state in which it is lent."""
    DRAINING = enum.auto()
    """It is unloaded when its last lease ends."""
    UNLOADING = enum.auto()


@dataclass(eq=False)
class Slot:
    """Any thread may read it. Only `Slots` and its `Places` change it. Times are monotonic."""

    release: StoredRelease
    pointer: Pointer
    keyid: str
    """Of the key whose head names it."""
    state: SlotState = SlotState.ON_DISK
    loaded: Any = None
    """The engine's handle on it."""
    failure: EpaupError | None = None
    """Why its last load failed."""
    must_load: bool = False
    """It is to be loaded even if no request asks for it."""
    leases: int = 0
    waiters: int = 0
    """Requests that wait for it to be loaded."""
    used_at: float = -math.inf
    asked_by_number_at: float = -math.inf
    grace_until: float = -math.inf
    """Once it has been replaced, it can be asked for by number at least until then."""
    unload_at: float = math.inf
    """When it leaves the engine, if its place is not needed before. Never, while it is current."""
    retry_at: float = -math.inf
    """Unloading it failed, and is not tried again before then."""


@dataclass(frozen=True)
class Outlook:
    """What a request can expect of a name, as its updater last said."""

    report: pb.NameReport = field(default_factory=pb.NameReport)
    newest: int = 0
    """Any version up to this one has been published, or never will be."""
    coming: frozenset[int] = frozenset()
    """Those among them that may yet go live here."""
    refusals: Mapping[int, str] = field(default_factory=dict)
    """The reason for each version that was refused here."""
    canary: int = 0

    def has_passed(self, version: int) -> bool:
        return version in self.refusals or (version <= self.newest and version not in self.coming)

    def refuses(self, version: int) -> bool:
        """Whether a head that might have brought this version or a later one was refused."""
        is_refused = self.report.phase in (pb.PHASE_REFUSED, pb.PHASE_OTHER_BASE)
        return is_refused and self.report.sequence >= version


@dataclass
class Versions:
    """One name's slots. One that is in `all` and has none of the three roles is withdrawn."""

    all: list[Slot] = field(default_factory=list)
    candidate: Slot | None = None
    current: Slot | None = None
    replaced: list[Slot] = field(default_factory=list)
    """Those that can still be asked for by number, oldest first."""
    outlook: Outlook = field(default_factory=Outlook)

    def usable(self) -> list[Slot]:
        if self.current is None:
            return list(self.replaced)
        return [*self.replaced, self.current]

    def find(self, version: int | None) -> Slot | None:
        if version is None:
            return self.current
        # After a restore, an older slot with this number may hold other weights.
        newest_first = reversed(self.usable())
        return next((slot for slot in newest_first if slot.release.version == version), None)

    def has_role(self, slot: Slot) -> bool:
        return slot is self.current or slot is self.candidate or slot in self.replaced

    def switch(self) -> Slot | None:
        """Make the candidate current, and give the slot that it replaces."""
        before = self.current
        if self.candidate in self.replaced:
            self.replaced.remove(self.candidate)
        if before:
            self.replaced.append(before)
        self.current = self.candidate
        self.candidate = None
        return before

    def withdraw(self, slot: Slot) -> None:
        if slot is self.current:
            self.current = None
        if slot is self.candidate:
            self.candidate = None
        if slot in self.replaced:
            self.replaced.remove(slot)

    def forget_unused(self) -> None:
        self.all = [
            slot
            for slot in self.all
            if self.has_role(slot) or slot.leases or slot.state is not SlotState.ON_DISK
        ]
