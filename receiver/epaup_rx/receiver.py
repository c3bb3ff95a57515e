"""The serving side's SDK."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

from epaup.errors import (
    EpaupError,
    GoneError,
    InputError,
    NotFoundError,
    RefusedError,
    UnavailableError,
    WaitError,
    require_extra,
)
from epaup.limits import parse_size
from epaup.names import NameFilter, check_name, check_patterns, split_version
from epaup.store import Store
from epaup.system.home import find_home, given_path
from epaup.transport.channel import check_not_forked
from epaup.transport.export.origin import open_export
from epaup.trust.invite import InviteSource, given_invite, home_invite
from epaup.trust.labels import check_text
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.trust_pb2 import Head, Invite
from epaup_rx.defaults import GRACE_SECONDS, KEEP_VERSIONS, MAX_LOADED
from epaup_rx.engines.protocol import Engine, StoredRelease
from epaup_rx.lease import Lease
from epaup_rx.slot import Slot
from epaup_rx.slots import Slots
from epaup_rx.stores import own_store
from epaup_rx.sync.follower import Follower, Following
from epaup_rx.sync.shared import Link, OnChange

if TYPE_CHECKING:
    from torch.nn import Module

T = TypeVar("T")


@dataclass(frozen=True)
class Stats:
    """A receiver at one moment."""

    connected: bool
    loaded: int
    leases: int
    fetched_bytes: int
    reports: Mapping[str, pb.NameReport]


class RefusedVersionError(RefusedError, GoneError):
    """A version was asked for by number, and this receiver will not run it."""


class OnItsWayError(UnavailableError, NotFoundError):
    """A name is published, and has not arrived here in time."""


class Receiver:
    """Follows adapters, and lends out one version at a time. Use it in a `with` block.

    Args:
        model: A transformers model, or its folder or Hub id, to run the adapters on.
        follow: Names, prefixes ending in `*`, or `name@version` to stay at one version.
        engine: In place of `model`: "vllm=URL", "sglang=URL", "llama.cpp=BASE.gguf" or an Engine.
        store: Where releases are kept. By default, a free one in the home.
        device: Where a model given by name is put, and where `tensors` are mapped.
        max_loaded: The most releases in the engine at once. The others wait on disk.
        disk: The most room that the store may take, as in "20GB". By default, what the disk has free.
        keep_versions: How many versions of a name can be asked for by number, the live one included.
        grace: Seconds that a replaced version stays loaded, for requests sent straight to the engine.
        label: What status calls this receiver. By default, the host's name.
        mirror: The URL of an HTTP cache or CDN to read blobs from.
        from_: An export to read in place of a transmitter: a folder, https://… or s3://….
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Module | None = None,
        follow: str | Iterable[str] = "*",
        *,
        engine: str | Engine[Any] | None = None,
        store: str | os.PathLike[str] | None = None,
        device: str | None = None,
        home: str | os.PathLike[str] | None = None,
        invite: InviteSource = None,
        allow_base_mismatch: bool = False,
        max_loaded: int = MAX_LOADED,
        keep_versions: int = KEEP_VERSIONS,
        grace: float | None = None,
        label: str | None = None,
        engine_api_key: str | None = None,
        engine_path_map: str | None = None,
        mirror: str | None = None,
        from_: str | os.PathLike[str] | None = None,
        disk: int | str | None = None,
    ) -> None:
        check_not_forked()
        if model is not None and engine is not None:
            raise InputError("a receiver runs a model or an engine, not both", "give one of them")
        if max_loaded < 2:
            problem = f"a swap needs room for 2 releases, not {max_loaded}"
            raise InputError(problem, "raise max_loaded")
        if keep_versions < 1:
            problem = f"a receiver keeps at least the live version, not {keep_versions}"
            raise InputError(problem, "raise keep_versions")
        if grace is None:
            grace = GRACE_SECONDS if engine else 0
        if isinstance(disk, str):
            disk = parse_size("--disk", disk)
        if disk is not None and disk <= 0:
            raise InputError(f"a store cannot fit in {disk} bytes", "raise --disk, or leave it out")
        label = check_text("the label", label or socket.gethostname())
        following = Following(*_parse_follow(follow), label, max_loaded, disk)
        self.keep_versions = keep_versions
        self._followed = NameFilter(following.patterns)
        self._device = device or "cpu"
        self._home = find_home(home)
        self._given_invite = given_invite(invite)
        self._callbacks: list[OnChange] = []
        self._pid = os.getpid()
        export = open_export(from_, mirror)
        with contextlib.ExitStack() as stack:
            owned = self._own_store(stack, store)
            self.store = owned.root
            self.engine: Engine[Any] | None
            if model is not None:
                self.engine = _run_model(model, device, allow_base_mismatch)
            elif isinstance(engine, str):
                from epaup_rx.engines.registry import open_engine

                self.engine = open_engine(
                    engine,
                    store=owned.root,
                    api_key=engine_api_key,
                    path_map=engine_path_map,
                    allow_base_mismatch=allow_base_mismatch,
                )
            else:
                self.engine = engine
            if self.engine:
                stack.callback(self.engine.close)
            self._slots = Slots(max_loaded, keep_versions, grace, self.engine is not None)
            self._follower = Follower(
                owned,
                self._invite,
                mirror,
                export,
                following,
                self.engine,
                self._slots,
                self._callbacks,
            )
            stack.callback(self._follower.stop)
            self._follower.start()
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._stack.close()

    @property
    def id(self) -> str:
        """The lasting id by which status knows this receiver, and canaries are assigned."""
        return self._follower.shared.receiver_id

    @property
    def ready(self) -> bool:
        """Whether it has caught up since it started, or has the last state with no transmitter."""
        return self._follower.is_ready

    def current(self, name: str) -> StoredRelease | None:
        """The release that a name means now, if it is live."""
        slot = self._slots.current(name)
        return slot.release if slot else None

    def live(self) -> dict[str, StoredRelease]:
        """The release that each name means now. Of very many names, only those in recent use."""
        return {name: slot.release for name, slot in self._slots.live().items()}

    def on_request(self, name: str | None = None) -> dict[str, Head]:
        """The heads of the names, or of the one, that a request would have to fetch first."""
        return self._follower.cache.on_request(name)

    @contextlib.contextmanager
    def use(
        self,
        name: str,
        timeout: float = 30,
        load_timeout: float | None = None,
        *,
        session: str | None = None,
    ) -> Iterator[Lease]:
        """Hold `name` or `name@version` for the block, waiting up to `timeout` for it to be live.

        A version that has passed and is not pinned raises GoneError. One that must be fetched or
        loaded has the same `timeout`, but at least a second, or else `load_timeout` more. Under a
        canary of requests, those of one `session` all get the same version.
        """
        session = session or os.urandom(8).hex()
        slot = self._slots.lease_at_once(*self._parse(name), session)
        with self._holding(slot or self._acquire(name, session, timeout, load_timeout)) as lease:
            yield lease

    @contextlib.asynccontextmanager
    async def use_async(
        self,
        name: str,
        timeout: float = 30,
        load_timeout: float | None = None,
        *,
        session: str | None = None,
    ) -> AsyncIterator[Lease]:
        """`use`, without blocking the event loop."""
        session = session or os.urandom(8).hex()
        slot = self._slots.lease_at_once(*self._parse(name), session)
        if slot is None:
            acquire = functools.partial(self._acquire, name, session, timeout, load_timeout)
            slot = await _in_thread(acquire, undo=self._slots.end_lease)
        with self._holding(slot) as lease:
            yield lease

    def wait(self, name: str, version: int = 1, timeout: float = 30) -> StoredRelease:
        """Wait until `name` is live at this version or a later one."""
        self._parse(check_name(name))
        with self._slots.asking(name):
            slot = self._slots.wait_for_version(name, version, time.monotonic() + timeout)
            if slot:
                return slot.release
            is_refused = self._slots.outlook(name).refuses(version)
            raise self._not_live(name, version, RefusedError if is_refused else WaitError)

    async def wait_async(self, name: str, version: int = 1, timeout: float = 30) -> StoredRelease:
        """`wait`, without blocking the event loop."""
        wait = functools.partial(self.wait, name, version, timeout)
        return await _in_thread(wait, undo=lambda release: None)

    def on_change(self, callback: OnChange) -> OnChange:
        """Call `callback(name, release)` from a worker thread after each switch. None: it is gone."""
        self._callbacks.append(callback)
        return callback

    def stats(self) -> Stats:
        loaded, leases = self._slots.counts()
        shared = self._follower.shared
        is_connected = shared.link is Link.UP
        return Stats(is_connected, loaded, leases, shared.fetched_bytes, shared.reporter.reports())

    def metrics(self) -> bytes:
        """In Prometheus's text format."""
        from epaup_rx.metrics import render

        return render(self.stats())

    def _parse(self, wanted: str) -> tuple[str, int | None]:
        if os.getpid() != self._pid:
            raise InputError(
                "a receiver cannot be used in a forked child, where nothing would update it",
                "call epaup_rx.borrow(name, store) there, or use it in the parent",
            )
        name, version = split_version(wanted)
        if name not in self._followed:
            raise NotFoundError(f"this receiver does not follow {name!r}", "add it to --follow")
        return name, version

    def _acquire(
        self, wanted: str, session: str, timeout: float, load_timeout: float | None
    ) -> Slot:
        name, version = self._parse(wanted)
        live_by = time.monotonic() + timeout
        with self._slots.asking(name, version) as ask:
            slot = self._slots.lease(name, version, session, ask, live_by, load_timeout)
            if slot:
                return slot
            outlook = self._slots.outlook(name)
            if version is not None and version in outlook.refusals:
                raise RefusedVersionError(f"{wanted} was refused here", outlook.refusals[version])
            if version is not None and outlook.has_passed(version):
                if ask.is_open or ask.error:
                    hint = ask.error.line if ask.error else "it is being fetched: try again"
                    raise self._not_live(name, version, OnItsWayError, hint)
                hint = "that version has passed: ask for a newer one, or `epaup-tx pin` it"
                raise self._not_live(name, version, GoneError, hint)
            is_failing = outlook.report.phase == pb.PHASE_FAILING
            if version is None and (is_failing or self._slots.is_on_its_way(name)):
                hint = outlook.report.reason or "it is on its way: try again"
                raise self._not_live(name, version, OnItsWayError, hint)
            raise self._not_live(name, version, NotFoundError)

    @contextlib.contextmanager
    def _holding(self, slot: Slot) -> Iterator[Lease]:
        try:
            release = slot.release
            yield Lease(
                release.name,
                release.version,
                release.digest,
                release.path,
                self._device,
                slot.loaded,
                labels=dict(release.labels),
                is_canary=self._slots.outlook(release.name).canary == release.version,
            )
        finally:
            if os.getpid() == self._pid:
                self._slots.end_lease(slot)

    def _not_live(
        self, name: str, version: int | None, kind: type[EpaupError], hint: str = ""
    ) -> EpaupError:
        report = self._slots.outlook(name).report
        if self._slots.outlook(name).is_deleted:
            return kind(f"{name!r} is deleted", "publish it again, if it is still wanted")
        if report.phase == pb.PHASE_RETIRED:
            return kind(f"{name!r} is retired", f"bring it back with `epaup-tx rollback {name}`")
        problem = f"{name} is not live here"
        if version is not None:
            problem = f"{name}@{version} is not live here"
        current = self.current(name)
        if current:
            problem += f"; {current.label} is"
        hint = hint or report.reason or self._follower.shared.reporter.link_fault or ""
        return kind(problem, hint or "see `epaup-tx status`")

    def _invite(self) -> Invite:
        return self._given_invite or home_invite(self._home)

    def _own_store(
        self, stack: contextlib.ExitStack, folder: str | os.PathLike[str] | None
    ) -> Store:
        try:
            fleet = self._invite().fleet
        except EpaupError:
            fleet = ""  # The transmitter has yet to start.
        given = None if folder is None else given_path(folder)
        return stack.enter_context(own_store(self._home, given, fleet))


def _parse_follow(follow: str | Iterable[str]) -> tuple[tuple[str, ...], dict[str, int]]:
    """The patterns, and the version that each held name stays at."""
    patterns = []
    held_at: dict[str, int] = {}
    for entry in [follow] if isinstance(follow, str) else follow:
        if "@" not in entry:
            patterns.append(entry)
            continue
        name, version = split_version(entry)
        if not version:
            raise InputError(f"{entry} is no version: they start at 1", f"write it as {name}@3")
        if held_at.setdefault(name, version) != version:
            raise InputError(f"{name!r} cannot be held at two versions", "follow one of them")
        patterns.append(name)
    return check_patterns(patterns), held_at


def _run_model(
    model: str | os.PathLike[str] | Module, device: str | None, allow_base_mismatch: bool
) -> Engine[Any]:
    require_extra("peft", "running a model")
    from epaup_rx.engines.pytorch.engine import PyTorchEngine

    source = os.fspath(model) if isinstance(model, os.PathLike) else model
    return PyTorchEngine(source, device, allow_base_mismatch)


async def _in_thread(work: Callable[[], T], undo: Callable[[T], object]) -> T:
    """Wait on a thread of its own, since many long waits would fill the loop's pool.

    If the caller is cancelled, `undo` gets the result when it comes.
    """
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()
    threading.Thread(target=_fulfil, args=(outcome, work), daemon=True).start()
    try:
        return await asyncio.wrap_future(outcome)
    except asyncio.CancelledError:
        outcome.add_done_callback(lambda done: done.exception() or undo(done.result()))
        raise


def _fulfil(outcome: Future[T], work: Callable[[], T]) -> None:
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)
