"""What the lease table holds: a slot for each version, and for each name its slots' roles."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from epaup.errors import EpaupError
from epaup.trust.rules import TrustedHead
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.release_pb2 import Pointer
from epaup_rx.engines.protocol import StoredRelease


@dataclass(frozen=True)
class Choice:
    """A release, and a head that answers for it."""

    head: TrustedHead
    pointer: Pointer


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
    """Any thread may read it. `Slots` and its `Places` change it. Times are monotonic."""

    release: StoredRelease
    pointer: Pointer
    head: TrustedHead
    """The one that answers for it."""
    is_flushed: bool = False
    """It would last through a power cut. The name's updater sets this."""
    is_pinned: bool = False
    """It is here only because it was asked for by number."""
    is_tested: bool = False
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
    is_deleted: bool = False
    busy_until: float = math.inf
    """Until then, what the name means is on its way, and a request for it waits."""

    def has_passed(self, version: int) -> bool:
        return version in self.refusals or (version <= self.newest and version not in self.coming)

    def refuses(self, version: int) -> bool:
        """Whether a head that might have brought this version or a later one was refused."""
        is_refused = self.report.phase in (pb.PHASE_REFUSED, pb.PHASE_OTHER_BASE)
        return is_refused and self.report.sequence >= version


@dataclass
class Ask:
    """For a version by its number. If that has passed, it may be pinned."""

    requests: int = 0
    is_open: bool = True
    error: EpaupError | None = None


@dataclass
class Versions:
    """One name's slots. One that is in `all` and has none of the four roles is withdrawn."""

    all: list[Slot] = field(default_factory=list)
    candidate: Slot | None = None
    current: Slot | None = None
    canary: Slot | None = None
    """It takes a share of the requests that name no version."""
    replaced: list[Slot] = field(default_factory=list)
    """Those that can still be asked for by number, oldest first."""
    outlook: Outlook | None = None
    """None while the name has no updater."""
    requests: int = 0
    """Those that wait."""
    asks: dict[int, Ask] = field(default_factory=dict)
    used_at: float = -math.inf

    def usable(self) -> list[Slot]:
        return [slot for slot in (*self.replaced, self.canary, self.current) if slot]

    def find(self, version: int | None, session: str) -> Slot | None:
        if version is not None:
            # After a restore, an older slot with this number may hold other weights.
            newest_first = reversed(self.usable())
            return next((slot for slot in newest_first if slot.release.version == version), None)
        if self.canary and self.canary.head.draws_canary(session):
            return self.canary
        return self.current

    def has_role(self, slot: Slot) -> bool:
        return slot in (self.current, self.candidate, self.canary) or slot in self.replaced

    def switch(self, slot: Slot, *, as_canary: bool) -> Slot | None:
        """Give a slot its role, and give the one that it replaces."""
        self.withdraw(slot)
        before = self.canary if as_canary else self.current
        if as_canary:
            self.canary = slot
        else:
            self.current = slot
        return before

    def withdraw(self, slot: Slot) -> None:
        if slot is self.current:
            self.current = None
            if self.outlook:  # Until its updater says what comes instead.
                self.outlook = replace(self.outlook, busy_until=math.inf)
        if slot is self.candidate:
            self.candidate = None
        if slot is self.canary:
            self.canary = None
        if slot in self.replaced:
            self.replaced.remove(slot)

    def is_in_use(self) -> bool:
        return bool(self.requests) or any(slot.leases for slot in self.all)

    def forget_unused(self) -> None:
        self.all = [
            slot
            for slot in self.all
            if self.has_role(slot) or slot.leases or slot.state is not SlotState.ON_DISK
        ]
