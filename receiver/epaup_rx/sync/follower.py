"""Keeping a store and an engine in step with a transmitter.

One thread watches the transmitter, and hands what it hears to an event loop on another. There,
the `Cache` gives each name that has work an `Updater`. Whatever blocks is done on other threads.
"""

import asyncio
import contextlib
import dataclasses
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from epaup.errors import EpaupError, TrustError, explain
from epaup.fetch.drafts import Drafts
from epaup.limits import LIMITS
from epaup.names import NameFilter, is_name
from epaup.store import Store, receiver_id
from epaup.system.retry import backoff
from epaup.system.threads import join_threads, start_thread
from epaup.transport.connection import Connection
from epaup.transport.export.origin import Export
from epaup.trust.invite import anchor_of
from epaup.trust.rules import TrustedKeyring, accept_keyring, newer_of, verify_head
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.trust_pb2 import Invite
from epaup_rx.engines.protocol import Engine
from epaup_rx.slots import Slots
from epaup_rx.sync.cache import Cache
from epaup_rx.sync.loader import Loader
from epaup_rx.sync.reporter import Reporter
from epaup_rx.sync.shared import Link, OnChange, Shared, run_on

log = logging.getLogger("epaup.receiver")

T = TypeVar("T")

_ENGINE_CHECK_SECONDS = 2
_FILE_CHECK_SECONDS = 30
_SWEEP_SECONDS = 24 * 3600
_FIRST_CONTACT_SECONDS = 10
_RECONNECT_SECONDS = 2


@dataclasses.dataclass(frozen=True)
class Following:
    """What a receiver follows, what it is called, and how much it may hold."""

    patterns: Sequence[str]
    held_at: Mapping[str, int]
    label: str
    max_loaded: int
    disk: int | None


class Follower:
    def __init__(
        self,
        store: Store,
        find_invite: Callable[[], Invite],
        mirror: str | None,
        export: Export | None,
        following: Following,
        engine: Engine[Any] | None,
        slots: Slots,
        callbacks: Sequence[OnChange],
    ) -> None:
        self._find_invite = find_invite
        self._following = following
        self._followed = NameFilter(following.patterns)
        self._identity = pb.ReceiverIdentity(
            secret=store.secret(),
            label=following.label,
            instance=secrets.token_hex(8),
            serves_on_request=True,
        )
        # Separate connections, so that on a slow link a rollback does not queue behind weights.
        self._for_heads = export or Connection(find_invite)
        for_weights = export or Connection(find_invite, mirror)
        self._takes_drafts = not (export or mirror)  # Only the transmitter itself has them.
        self.shared = Shared(
            receiver_id(self._identity.secret),
            store,
            for_weights,
            engine,
            slots,
            Reporter(store, self._for_heads, self._identity),
            callbacks,
            store.keyring(),
            Drafts(for_weights, store),
        )
        self.cache = Cache(self.shared, following.held_at, following.max_loaded, following.disk)
        self._loader = None
        if engine:
            self._loader = Loader(
                engine, slots, _ENGINE_CHECK_SECONDS, self._has_restored, self._after_engine_check
            )
            self.shared.tidy_engine = self._loader.hurry
        self._saved_keyring = self.shared.keyring
        self._unheard: set[str] | None = None
        """While the whole state comes in pages: the names known here that it has yet to give."""
        self._has_listed = False
        self._to_wake: set[str] = set()
        self._chores: list[asyncio.Task[None]] = []
        self._loop = asyncio.new_event_loop()
        self._tried = threading.Event()
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []
        self._loop_thread = start_thread(self._loop.run_forever, "epaup-receiver")
        slots.on_change = self._wake_soon
        slots.may_exist = self.may_exist

    @property
    def is_ready(self) -> bool:
        shared = self.shared
        has_state = shared.has_connected or (shared.link is Link.DOWN and bool(shared.slots.live()))
        is_engine_up = shared.engine is None or shared.engine_fault == ""
        return has_state and not self.cache.starting and is_engine_up

    def may_exist(self, name: str) -> bool:
        is_listing = self.shared.link is Link.UNTRIED or self._unheard is not None
        return is_listing or name in self.cache.heads or name in self.cache.space.sizes

    def start(self) -> None:
        """Return once the transmitter has been tried, so that a publish made next finds us."""
        self._call(self._open_store())
        jobs = (self._watch, self.shared.reporter.run)
        self._threads = [start_thread(job, "epaup-receiver") for job in jobs]
        if self._loader:
            self._loader.start()
        if not self._tried.wait(_FIRST_CONTACT_SECONDS):
            self._call(self._lose_link(only_if_untried=True))

    def stop(self) -> None:
        shared = self.shared
        self._stop.set()
        shared.slots.close()
        shared.reporter.close()
        self._for_heads.close()
        shared.origin.close()
        join_threads(self._threads)
        self._call(self._wind_up())
        shared.drafts.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._loop_thread.join()
        for workers in (shared.network, shared.disk, shared.announcers):
            workers.shutdown(cancel_futures=True)
        self._loop.close()
        if self._loader:
            self._loader.stop()

    # On other threads.

    def _post(self, work: Callable[..., None], *arguments: object) -> None:
        def unless_stopped() -> None:
            if not self._stop.is_set():
                work(*arguments)

        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(unless_stopped)

    def _wake_soon(self, name: str) -> None:
        """Once for many changes, or under heavy traffic a new head would queue behind them all."""

        def wake() -> None:
            self._to_wake.discard(name)
            self.cache.wake(name)

        if name not in self._to_wake:
            self._to_wake.add(name)
            self._post(wake)

    def _call(self, work: Coroutine[None, None, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _watch(self) -> None:
        request = pb.WatchRequest(
            patterns=self._following.patterns,
            receiver=self._identity,
            with_drafts=self._takes_drafts,
        )
        failures = 0
        while not self._stop.is_set():
            try:
                with contextlib.closing(self._for_heads.watch(request)) as states:
                    for state in states:
                        self._call(self._hear(state))
                        failures = 0
            except Exception as error:
                if self._stop.is_set():
                    return
                self.shared.reporter.set_link(explain(error).line)
            self._call(self._lose_link())
            failures += 1
            self._stop.wait(backoff(failures + 2, _RECONNECT_SECONDS))

    def _has_restored(self) -> bool:
        starting = [self.cache.awake.get(name) for name in list(self.cache.starting)]
        is_restoring = any(updater and updater.serving.may_restore for updater in starting)
        return not (is_restoring and self.shared.keyring) and not self.shared.slots.is_reloading()

    def _after_engine_check(self, fault: str, is_emptied: bool) -> None:
        if is_emptied or fault != self.shared.engine_fault:
            self._post(self._note_engine, fault, is_emptied)

    def _connect_for_weights(self) -> None:
        """Now, so that the next version does not wait for a handshake."""
        with contextlib.suppress(EpaupError):
            self.shared.origin.state([])

    def _save_keyring(self) -> None:
        """A full disk must not delay a revocation, so a failure is left for the next check."""
        keyring = self.shared.keyring
        if keyring and keyring is not self._saved_keyring:
            with contextlib.suppress(OSError, EpaupError):
                self.shared.store.accept_keyring(keyring, keyring.line.keyrings)
                self._saved_keyring = keyring

    # On the event loop.

    async def _open_store(self) -> None:
        store, stored = self.shared.store, self.cache.space.sizes
        names = store.names()
        if len(names) > self._following.max_loaded:
            states = f"{store.root}/state"  # A `Path` for each of very many would take seconds.
            names.sort(key=lambda name: os.stat(f"{states}/{name}").st_mtime)  # noqa: PTH116
        for name in names:
            if name in self._followed:
                stored[name] = 0
            else:
                # No one would hear of its revocation, so nothing may go on calling it live.
                store.point(name, None)
                (store.state(name) / "report").unlink(missing_ok=True)
        held = (name for name in self._following.held_at if name in stored)
        self.cache.start_with({*list(stored)[-self._following.max_loaded :], *held})
        chores = (self.cache.space.measure_all(), self._check_files())
        self._chores = [asyncio.create_task(chore) for chore in chores]

    async def _hear(self, state: pb.State) -> None:
        shared, cache = self.shared, self.cache
        is_first_page = shared.link is not Link.UP
        is_rekeyed = self._take_keyring(state)
        if is_first_page:
            self._unheard = {*cache.heads, *cache.space.sizes}
        # One that is already serving without a transmitter stays ready when it finds one.
        is_starting = not shared.has_connected and not self.is_ready
        shared.link = Link.UP
        heads = []
        for named in filter(self._is_our_business, state.heads):
            heads.append(named)
            cache.hear(named, is_new=named.is_new or self._has_listed)
        for draft in state.drafts:
            if draft.name in self._followed:
                cache.hear_draft(draft)
        if is_starting:
            cache.start_with(cache.newest_live(heads))
        shared.has_connected = True
        if is_first_page or is_rekeyed:
            cache.try_again()
        if is_rekeyed:
            await run_on(shared.disk, self._save_keyring)
        if is_first_page:
            shared.reporter.set_link(None)
            shared.network.submit(self._connect_for_weights)
            self._tried.set()
        had_listed = self._has_listed
        if self._unheard is not None:
            self._turn_page(heads, is_last=not state.has_more)
        if self._has_listed and (is_rekeyed or not had_listed):
            cache.sweep()

    def _turn_page(self, heads: list[pb.NamedHead], *, is_last: bool) -> None:
        assert self._unheard is not None
        self._unheard.difference_update(named.name for named in heads)
        if is_last:
            self.cache.lose(self._unheard)
            self._unheard = None
            self._has_listed = True
        for name in self.shared.slots.requested():
            self.cache.wake(name)

    async def _lose_link(self, *, only_if_untried: bool = False) -> None:
        was_untried = self.shared.link is Link.UNTRIED
        if was_untried or not only_if_untried:
            self.shared.link = Link.DOWN
            self._unheard = None
            self.shared.slots.requested()
        if was_untried:  # What the store holds will have to do.
            self.cache.try_again()
            self.cache.sweep()
            self._tried.set()

    def _take_keyring(self, state: pb.State) -> bool:
        """Whether it has changed."""
        held, reporter = self.shared.keyring, self.shared.reporter
        if held and not state.keyrings:
            return False
        anchor = anchor_of(self._find_invite())
        try:
            keyring = accept_keyring(newer_of(held, anchor), state.keyrings)
        except TrustError as error:
            if held is None or held.fleet != anchor.fleet:
                raise
            # Heads can still be judged by the keyring that is held, and `recover` needs to see it.
            log.warning("keeping keyring %d: %s", held.version, error.line)
            reporter.newer_keyring = held.line
            return False
        reporter.newer_keyring = None
        self.shared.keyring = keyring
        return keyring is not held

    def _is_our_business(self, named: pb.NamedHead) -> bool:
        name, keyring = named.name, self.shared.keyring
        if name in self.cache.heads:
            return True
        if not is_name(name) or name not in self._followed:
            return False
        # Deleted names do not count towards the limit, so past it a signature decides.
        return len(self.cache.heads) < LIMITS.names or _is_signed(keyring, named)

    def _note_engine(self, fault: str, is_emptied: bool) -> None:
        has_restarted = is_emptied or bool(self.shared.engine_fault and not fault)
        is_news = has_restarted or fault != (self.shared.engine_fault or "")
        self.shared.engine_fault = fault
        if is_news:
            self.cache.try_again(forgive=has_restarted)

    async def _check_files(self) -> None:
        """A few `stat` calls for each name that is awake. The others are hashed daily."""
        shared, swept_at = self.shared, time.monotonic()
        while True:
            await asyncio.sleep(_FILE_CHECK_SECONDS)
            with contextlib.suppress(OSError, EpaupError):
                if await run_on(shared.disk, shared.store.keyring) is None:
                    self._saved_keyring = None
            await run_on(shared.disk, self._save_keyring)
            for updater in list(self.cache.awake.values()):
                is_touched = await run_on(shared.disk, updater.serving.is_touched)
                if is_touched and self.cache.awake.get(updater.name) is updater:
                    updater.mend()
            if time.monotonic() > swept_at + _SWEEP_SECONDS:
                swept_at = time.monotonic()
                self.cache.sweep()

    async def _wind_up(self) -> None:
        self.shared.is_stopping = True
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for updater in self.cache.awake.values():
            updater.serving.finish()


def _is_signed(keyring: TrustedKeyring | None, named: pb.NamedHead) -> bool:
    try:
        return keyring is not None and bool(verify_head(keyring, named.name, named.head))
    except TrustError:
        return False
