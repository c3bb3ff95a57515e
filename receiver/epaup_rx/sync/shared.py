"""What the updaters of all names share, and how they have blocking work done."""

import asyncio
import contextlib
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from epaup.fetch.drafts import Drafts
from epaup.store import Store
from epaup.system.threads import Workers
from epaup.transport.connection import Connection
from epaup.transport.export.origin import Export
from epaup.trust.rules import TrustedKeyring
from epaup_rx.engines.protocol import Engine, StoredRelease
from epaup_rx.slots import Slots
from epaup_rx.sync.reporter import Reporter

T = TypeVar("T")
OnChange = Callable[[str, StoredRelease | None], object]

_UNASKED_DOWNLOADS = 6


class Link(enum.Enum):
    UNTRIED = enum.auto()
    UP = enum.auto()
    DOWN = enum.auto()


class Need(enum.IntEnum):
    """How much a name is wanted here."""

    NONE = enum.auto()
    """Its head is obeyed, and nothing is fetched."""
    SPARE = enum.auto()
    """It takes room on disk and in the engine only if that is free."""
    START = enum.auto()
    """The receiver is not ready without it. It displaces only what has not been used."""
    NOW = enum.auto()
    """A request or a publisher may be waiting for it."""


@dataclass
class Shared:
    """Only the event loop's thread changes it."""

    receiver_id: str
    store: Store
    origin: Connection | Export
    engine: Engine[Any] | None
    slots: Slots
    reporter: Reporter
    callbacks: Sequence[OnChange]
    keyring: TrustedKeyring | None
    drafts: Drafts
    tidy_engine: Callable[[], None] = lambda: None
    """Asks for the folders that a server has done with to be deleted soon."""
    link: Link = Link.UNTRIED
    has_connected: bool = False
    is_stopping: bool = False
    engine_fault: str | None = None
    """None until the engine has been checked."""
    fetched_bytes: int = 0
    announced: dict[str, int] = field(default_factory=dict)
    """The version of each name that the callbacks last heard of."""
    disk: Workers = field(default_factory=lambda: Workers(16, "epaup-disk"))
    network: Workers = field(default_factory=lambda: Workers(64, "epaup-download"))
    announcers: Workers = field(default_factory=lambda: Workers(8, "epaup-callback"))
    first_lanes: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_UNASKED_DOWNLOADS)
    )
    later_lanes: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_UNASKED_DOWNLOADS)
    )
    """For names that are serving, whose small steps must not queue behind whole adapters."""


async def run_on(
    workers: Workers,
    work: Callable[..., T],
    *arguments: Any,
    stop: Callable[[], None] | None = None,
) -> T:
    """Await a blocking call. If the caller is cancelled, `stop` is called and the call's end is
    still awaited, so that no work on a name's files outlives its turn.
    """
    outcome = asyncio.wrap_future(workers.submit(work, *arguments))
    try:
        return await asyncio.shield(outcome)
    except asyncio.CancelledError:
        if stop:
            stop()
        while not outcome.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([outcome])
        outcome.exception()  # Or asyncio would log it.
        raise
