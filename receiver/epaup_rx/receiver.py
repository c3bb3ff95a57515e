"""The serving side's SDK."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from epaup.errors import (
    ConflictError,
    EpaupError,
    InputError,
    NotFoundError,
    RefusedError,
    WaitError,
    require_extra,
)
from epaup.limits import LONGEST_WAIT
from epaup.names import check_name, check_patterns, matches, split_version
from epaup.store import Store
from epaup.system.home import find_home, make_home
from epaup.trust.invite import InviteSource, given_invite, home_invite
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.trust_pb2 import Invite
from epaup_rx.defaults import GRACE_SECONDS, KEEP_VERSIONS, MAX_LOADED
from epaup_rx.engines.protocol import Engine, StoredRelease
from epaup_rx.lease import Lease
from epaup_rx.slots import Slot, Slots
from epaup_rx.sync.follower import Follower

if TYPE_CHECKING:
    from torch.nn import Module

log = logging.getLogger("epaup.receiver")

T = TypeVar("T")
OnChange = Callable[[str, StoredRelease | None], object]
_FIRST_CONTACT_SECONDS = 10


class Receiver:
    """Follows adapters, and lends out one version at a time. Use it in a `with` block.

    Args:
        model: A transformers model, or its folder or Hub id, to run the adapters on.
        follow: Names, or prefixes ending in `*`.
        engine: In place of `model`: "vllm=URL", "sglang=URL", "llama.cpp=BASE.gguf" or an Engine.
        store: Where releases are kept. By default, a free one in the home.
        device: Where a model given by name is put, and where `tensors` are mapped.
        max_loaded: The most releases in the engine at once. The others wait on disk.
        grace: Seconds that a replaced version stays loaded, for requests sent straight to the engine.
        label: What status calls this receiver. By default, the host's name.
        mirror: The URL of an HTTP cache or CDN to read blobs from.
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
    ) -> None:
        if model is not None and engine is not None:
            raise InputError("a receiver runs a model or an engine, not both", "give one of them")
        if max_loaded < 2:
            raise InputError(
                f"a swap needs room for 2 releases, not {max_loaded}", "raise max_loaded"
            )
        self._patterns, self._device = check_patterns(follow), device or "cpu"
        self._home, self._given = find_home(home), given_invite(invite)
        self.keep_versions = keep_versions
        self._callbacks: list[OnChange] = []
        self._announced: dict[str, StoredRelease | None] = {}
        with contextlib.ExitStack() as stack:
            owned = self._own_store(stack, store)
            self.store = owned.root
            self.engine: Engine[Any] | None
            if model is not None:
                require_extra("peft", "running a model")
                from epaup_rx.engines.pytorch.engine import PyTorchEngine

                source = os.fspath(model) if isinstance(model, os.PathLike) else model
                self.engine = PyTorchEngine(source, device, allow_base_mismatch)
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
            grace = (GRACE_SECONDS if engine else 0) if grace is None else grace
            self._board = Slots(self.engine, max_loaded, grace)
            label = label or socket.gethostname()
            self._follower = Follower(
                owned,
                self._invite,
                self._patterns,
                label,
                self.engine,
                self._board,
                self._announce,
                mirror,
            )
            stack.callback(self._follower.stop)
            self._follower.start()
            # So that a publish made next finds this receiver among the followers.
            self._follower.tried.wait(_FIRST_CONTACT_SECONDS)
            self._stack, self._pid = stack.pop_all(), os.getpid()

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
        return self._follower.scene.id

    @property
    def ready(self) -> bool:
        """Whether it has caught up since it started, or has the last state with no transmitter."""
        follower = self._follower
        has_state = follower.heard or bool(self._board.live())
        return has_state and not follower.unsettled and not follower.scene.engine_fault

    def current(self, name: str) -> StoredRelease | None:
        """The release that a name means now, if it is live."""
        slot = self._board.current(name)
        return slot.release if slot else None

    def live(self) -> dict[str, StoredRelease]:
        """The release that each name means now."""
        return {name: slot.release for name, slot in self._board.live().items()}

    @contextlib.contextmanager
    def use(self, name: str, timeout: float = 30) -> Iterator[Lease]:
        """Hold `name` or `name@version` for the block, waiting up to `timeout` for it to be live."""
        with self._holding(self._acquire(name, timeout)) as lease:
            yield lease

    @contextlib.asynccontextmanager
    async def use_async(
        self, name: str, timeout: float = 30, load_timeout: float | None = None
    ) -> AsyncIterator[Lease]:
        """`use`, without blocking the event loop."""
        bare, version = split_version(name)
        slot = (
            None
            if timeout and bare in self._follower.unsettled
            else self._board.lease(bare, version)
        )
        slot = slot or await _in_thread(lambda: self._acquire(name, timeout), self._board.release)
        with self._holding(slot) as lease:
            yield lease

    def wait(self, name: str, version: int = 1, timeout: float = 30) -> StoredRelease:
        """Wait until `name` is live at this version or a later one."""
        self._check_followed(check_name(name))

        def reached() -> Slot | None:
            slot = self._board.current(name)
            return slot if slot and slot.release.version >= version else None

        def refused() -> bool:
            report = self._follower.reporter.reports.get(name, pb.NameReport())
            return report.phase == pb.PHASE_REFUSED and report.sequence >= version

        with self._board.changed:
            self._board.changed.wait_for(lambda: reached() or refused(), min(timeout, LONGEST_WAIT))
            if slot := reached():
                return slot.release
        raise self._why_not(f"{name}@{version}", RefusedError if refused() else WaitError)

    async def wait_async(self, name: str, version: int = 1, timeout: float = 30) -> StoredRelease:
        """`wait`, without blocking the event loop."""
        return await _in_thread(lambda: self.wait(name, version, timeout), lambda release: None)

    def on_change(self, callback: OnChange) -> OnChange:
        """Call `callback(name, release)` from a worker thread after each switch. None: it is gone."""
        self._callbacks.append(callback)
        return callback

    def metrics(self) -> bytes:
        """In Prometheus's text format."""
        from epaup_rx.metrics import render

        return render(self._follower)

    def _acquire(self, wanted: str, timeout: float) -> Slot:
        name, version = split_version(wanted)
        self._check_followed(name)
        board, deadline = self._board, time.monotonic() + min(timeout, LONGEST_WAIT)

        def decided() -> bool:
            # Just after a start, what the store held may be about to be replaced.
            current = None if name in self._follower.unsettled else board.current(name)
            return current is not None and (version or 0) <= current.release.version

        with board.changed:
            board.changed.wait_for(
                lambda: decided() or (version and board.find(name, version)),
                deadline - time.monotonic(),
            )
        if slot := board.lease(name, version) or (
            board.find(name, version) and board.load_and_lease(name, version)
        ):
            return slot
        raise self._why_not(wanted, NotFoundError)

    @contextlib.contextmanager
    def _holding(self, slot: Slot) -> Iterator[Lease]:
        try:
            held = slot.release
            yield Lease(
                held.name,
                held.version,
                held.digest,
                held.path,
                self._device,
                slot.loaded,
                slot.mapped,
            )
        finally:
            self._board.release(slot)

    def _check_followed(self, name: str) -> None:
        if not matches(self._patterns, name):
            raise NotFoundError(f"this receiver does not follow {name!r}", "add it to --follow")

    def _why_not(self, wanted: str, kind: type[EpaupError]) -> EpaupError:
        name, reporter = wanted.partition("@")[0], self._follower.reporter
        report, current = reporter.reports.get(name, pb.NameReport()), self._board.current(name)
        if report.phase == pb.PHASE_RETIRED:
            return kind(f"{name!r} is retired", f"bring it back with `epaup-tx rollback {name}`")
        found = f"; {current.release.label} is" if current else ""
        reason = report.reason or reporter.link_fault or "see `epaup-tx status`"
        return kind(f"{wanted} is not live here{found}", reason)

    def _announce(self, name: str) -> None:
        slot = self._board.current(name)
        release = slot.release if slot else None
        if self._announced.get(name) != release:
            self._announced[name] = release
            for callback in list(self._callbacks):
                try:
                    callback(name, release)
                except Exception:
                    log.exception("a callback for %s failed", name)

    def _invite(self) -> Invite:
        return self._given or home_invite(self._home)

    def _own_store(
        self, stack: contextlib.ExitStack, folder: str | os.PathLike[str] | None
    ) -> Store:
        try:
            fleet = self._invite().fleet
        except EpaupError:
            fleet = ""  # The transmitter has yet to start.
        if folder is not None:
            return stack.enter_context(Store(Path(folder)).owned(fleet))
        for number in itertools.count():
            with contextlib.suppress(ConflictError):
                return stack.enter_context(
                    Store(make_home(self._home) / "stores" / str(number)).owned(fleet)
                )
        raise AssertionError


async def _in_thread(work: Callable[[], T], abandon: Callable[[T], object]) -> T:
    """Wait on a thread of its own, since many long waits would fill the loop's pool."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return await asyncio.wrap_future(outcome)
    except asyncio.CancelledError:
        outcome.add_done_callback(lambda done: done.exception() or abandon(done.result()))
        raise
