"""What the follower hands to the updaters: the state to reach, and the means of reaching it."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from epaup.store import Store
from epaup.transport.origin import Origin
from epaup.trust.rules import TrustedKeyring
from epaup_proto.v1.trust_pb2 import Envelope
from epaup_rx.engines.protocol import Engine, StoredRelease
from epaup_rx.slots import Slots
from epaup_rx.sync.reporter import Reporter
from epaup_rx.sync.work_queue import JobPool

OnChange = Callable[[str, StoredRelease | None], object]


class Link(enum.Enum):
    UNTRIED = enum.auto()
    UP = enum.auto()
    DOWN = enum.auto()


@dataclass(frozen=True)
class DesiredState:
    """A snapshot. The follower replaces it whole, so a reader never sees half of a change."""

    keyring: TrustedKeyring | None
    heads: Mapping[str, Envelope] = field(default_factory=dict)
    """As the transmitter offers them, unchecked."""
    link: Link = Link.UNTRIED
    connections: int = 0
    """How often the transmitter has been reached since the start."""
    is_engine_checked: bool = False
    engine_fault: str = ""
    engine_restarts: int = 0
    """How often the engine has come back, or been found empty."""


@dataclass(frozen=True)
class Services:
    """What the updaters of all names share. Each of these is safe for any thread."""

    receiver_id: str
    store: Store
    origin: Origin
    engine: Engine[Any] | None
    slots: Slots
    reporter: Reporter
    wake: Callable[[str], None]
    """Has a name's updater take a step soon."""
    first_downloads: JobPool
    later_downloads: JobPool
    """For names that are serving, whose small steps must not queue behind whole adapters."""
    announcements: JobPool
    callbacks: Sequence[OnChange]
