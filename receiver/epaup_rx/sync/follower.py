"""The threads that keep a store and an engine in step with a transmitter.

One thread watches the transmitter, and turns what it hears into a new `DesiredState`. A few
workers step the updaters of the names that are due. Downloads, loads, callbacks and reports each
have threads of their own, and one more looks for damage on disk.
"""

import contextlib
import dataclasses
import logging
import math
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from epaup.errors import EpaupError, TrustError, explain
from epaup.limits import LIMITS
from epaup.names import NameFilter, is_name
from epaup.store import Store, receiver_id
from epaup.system.retry import backoff
from epaup.transport.connection import Connection
from epaup.trust.invite import anchor_of
from epaup.trust.rules import TrustedHead, TrustedKeyring, accept_keyring, newer_of, verify_head
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.trust_pb2 import Envelope, Invite
from epaup_rx.engines.protocol import Engine
from epaup_rx.slots import Slots
from epaup_rx.sync.desired import DesiredState, Link, OnChange, Services
from epaup_rx.sync.loader import Loader
from epaup_rx.sync.reporter import Reporter
from epaup_rx.sync.updater import Updater
from epaup_rx.sync.work_queue import JobPool, WorkQueue, join_threads, start_thread

log = logging.getLogger("epaup.receiver")

_WORKERS = 4
_DOWNLOADS = 6  # Of each kind: a name's first, and its later ones.
_CALLBACKS = 8
_ENGINE_CHECK_SECONDS = 2
_FILE_CHECK_SECONDS = 30
_FILE_CHECKS_A_SECOND = 200
_FIRST_CONTACT_SECONDS = 10
_RECONNECT_SECONDS = 2
_RETRY_SECONDS = 5


@dataclasses.dataclass(frozen=True)
class Following:
    """What a receiver follows, and what it is called."""

    patterns: Sequence[str]
    held_at: Mapping[str, int]
    label: str


class Follower:
    def __init__(
        self,
        store: Store,
        find_invite: Callable[[], Invite],
        mirror: str | None,
        following: Following,
        engine: Engine[Any] | None,
        slots: Slots,
        callbacks: Sequence[OnChange],
    ) -> None:
        self.desired = DesiredState(store.keyring())
        self._store = store
        self._find_invite = find_invite
        self._following = following
        self._followed = NameFilter(following.patterns)
        self._slots = slots
        self._identity = pb.ReceiverIdentity(
            secret=store.secret(), label=following.label, instance=secrets.token_hex(8)
        )
        self.id = receiver_id(self._identity.secret)
        # Separate connections, so that on a slow link a rollback does not queue behind weights.
        self._for_heads = Connection(find_invite)
        self._for_weights = Connection(find_invite, mirror)
        self.reporter = Reporter(store, self._for_heads, self._identity)
        self._services = Services(
            self.id,
            store,
            self._for_weights,
            engine,
            slots,
            self.reporter,
            self._wake,
            JobPool(_DOWNLOADS, "download"),
            JobPool(_DOWNLOADS, "download"),
            JobPool(_CALLBACKS, "callback"),
            callbacks,
        )
        self._loader = None
        if engine:
            self._loader = Loader(
                engine, slots, _ENGINE_CHECK_SECONDS, self._has_restored, self._note_engine
            )
        self._updaters: dict[str, Updater] = {}
        self._unrestored: set[str] = set()
        self._saved_keyring = self.desired.keyring
        self._queue = WorkQueue()
        self._replacing = threading.Lock()
        self._tried = threading.Event()
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []
        slots.on_change = self._wake

    @property
    def fetched_bytes(self) -> int:
        return sum(updater.fetched_bytes for updater in list(self._updaters.values()))

    def start(self) -> None:
        """Return once the transmitter has been tried, so that a publish made next finds us."""
        for name in self._store.names():
            if name not in self._followed:
                # No one would hear of its revocation, so nothing may go on calling it live.
                self._store.point(name, None)
                (self._store.state(name) / "report").unlink(missing_ok=True)
            elif self._store.ledger(name).floors:
                self._add_updater(name)
        self._unrestored.update(self._updaters)
        self._slots.unsettle(self._updaters)
        self._revisit(self._updaters)
        jobs = [self._watch, self.reporter.run, self._check_files, *[self._work] * _WORKERS]
        self._threads = [start_thread(job, "receiver") for job in jobs]
        if self._loader:
            self._loader.start()
        if not self._tried.wait(_FIRST_CONTACT_SECONDS):
            self._end_first_contact()

    def stop(self) -> None:
        self._stop.set()
        self._queue.close()
        self._slots.close()
        self.reporter.close()
        self._for_heads.close()
        self._for_weights.close()
        join_threads(self._threads)
        for updater in self._updaters.values():
            updater.stop()
        self._services.first_downloads.close()
        self._services.later_downloads.close()
        for updater in self._updaters.values():
            updater.serving.finish()
        self._services.announcements.close()
        if self._loader:
            self._loader.stop()

    def _watch(self) -> None:
        request = pb.WatchRequest(patterns=self._following.patterns, receiver=self._identity)
        failures = 0
        while not self._stop.is_set():
            try:
                with contextlib.closing(self._for_heads.watch(request)) as states:
                    for state in states:
                        self._hear(state)
                        failures = 0
            except Exception as error:
                if not self._stop.is_set():
                    self.reporter.set_link(explain(error).line)
            self._end_first_contact()
            self._replace(link=Link.DOWN)
            failures += 1
            self._stop.wait(backoff(failures + 2, _RECONNECT_SECONDS))

    def _end_first_contact(self) -> None:
        """The transmitter has not answered, so what the store holds will have to do."""
        with self._replacing:
            if self.desired.link is not Link.UNTRIED:
                return
            self.desired = dataclasses.replace(self.desired, link=Link.DOWN)
        self._revisit(self._updaters)
        self._tried.set()

    def _hear(self, state: pb.State) -> None:
        before = self.desired
        keyring = before.keyring
        if state.keyrings or keyring is None:
            keyring = self._accept_keyring(state)
        is_rekeyed = before.keyring is None or keyring.version != before.keyring.version
        heard = {
            named.name: named.head for named in state.heads if self._ensure_updater(keyring, named)
        }
        if before.link is Link.UP:
            heads = {**before.heads, **heard}
            connections = before.connections
        else:
            heads = heard
            connections = before.connections + 1
        # One that is already serving without a transmitter stays ready when it finds one.
        if not before.connections and (before.link is Link.UNTRIED or not self._slots.live()):
            self._slots.unsettle(heard)
        if is_rekeyed:
            self._withdraw_revoked(keyring, heads)
        self._save_keyring(keyring)
        self._replace(keyring=keyring, heads=heads, link=Link.UP, connections=connections)
        for name, head in heard.items():
            if before.connections and head != before.heads.get(name):
                self._wake(name)
        if is_rekeyed or before.link is not Link.UP:
            self._revisit(self._updaters)
        if before.link is not Link.UP:
            self.reporter.set_link(None)
            self._tried.set()
            self._services.later_downloads.submit(self._connect_for_weights)

    def _connect_for_weights(self) -> None:
        """Now, so that the next version does not wait for a handshake."""
        with contextlib.suppress(EpaupError):
            self._for_weights.state([])

    def _accept_keyring(self, state: pb.State) -> TrustedKeyring:
        held = self.desired.keyring
        anchor = anchor_of(self._find_invite())
        try:
            keyring = accept_keyring(newer_of(held, anchor), state.keyrings)
        except TrustError as error:
            if held is None or held.fleet != anchor.fleet:
                raise
            # Heads can still be judged by the keyring that is held, and `recover` needs to see it.
            log.warning("keeping keyring %d: %s", held.version, error.line)
            self.reporter.newer_keyring = held.line
            return held
        self.reporter.newer_keyring = None
        return keyring

    def _save_keyring(self, keyring: TrustedKeyring | None) -> None:
        """A full disk must not delay a revocation, so a failure is left for the next check."""
        if keyring and keyring is not self._saved_keyring:
            with contextlib.suppress(OSError, EpaupError):
                self._store.accept_keyring(keyring, keyring.line.keyrings)
                self._saved_keyring = keyring

    def _withdraw_revoked(self, keyring: TrustedKeyring, heads: Mapping[str, Envelope]) -> None:
        """Stop the releases of revoked keys now, unless a valid key has signed them again."""
        for name, slot in self._slots.live().items():
            if name in heads and not keyring.allows(slot.keyid, name):
                head = _verified(keyring, name, heads[name])
                if head and slot.pointer in (head.assigned(self.id), head.fallback):
                    self._slots.set_signer(slot, head.keyid)
        self._slots.set_keyring(keyring)

    def _ensure_updater(self, keyring: TrustedKeyring, named: pb.NamedHead) -> bool:
        """Give a name an updater, unless it is none of this receiver's business."""
        name = named.name
        if name not in self._updaters:
            if not is_name(name) or name not in self._followed:
                return False
            # Deleted names do not count towards the limit, so past it a signature decides.
            if len(self._updaters) >= LIMITS.names and not _verified(keyring, name, named.head):
                return False
            self._add_updater(name)
        if named.record:
            self._updaters[name].record_at_hand = named.record
        return True

    def _add_updater(self, name: str) -> None:
        self._updaters[name] = Updater(self._services, name, self._following.held_at.get(name))

    def _replace(self, **changes: Any) -> None:
        with self._replacing:
            self.desired = dataclasses.replace(self.desired, **changes)

    def _note_engine(self, fault: str, is_emptied: bool) -> None:
        before = self.desired
        has_restarted = is_emptied or bool(before.engine_fault and not fault)
        if not before.is_engine_checked:
            self._replace(is_engine_checked=True, engine_fault=fault)
        if has_restarted or fault != before.engine_fault:
            self._replace(
                engine_fault=fault, engine_restarts=before.engine_restarts + has_restarted
            )
            self._revisit(self._updaters)

    def _has_restored(self) -> bool:
        return not self._unrestored and not self._slots.is_reloading()

    def _wake(self, name: str) -> None:
        if self._slots.current(name):
            self._queue.add_urgent(name)
        else:
            self._queue.add(name)

    def _revisit(self, names: Iterable[str]) -> None:
        for name in list(names):
            self._queue.add(name)

    def _work(self) -> None:
        while name := self._queue.take():
            try:
                seconds = self._updaters[name].step(self.desired)
            except Exception as error:
                log.warning("%s: %s", name, explain(error).line)
                seconds = _RETRY_SECONDS
            self._unrestored.discard(name)
            if seconds < math.inf:
                self._queue.add(name, seconds)
            self._queue.done(name)

    def _check_files(self) -> None:
        """A few `stat` calls for each name, spread out so that many names cost little."""
        while not self._stop.wait(_FILE_CHECK_SECONDS):
            if self._store.keyring() is None:
                self._saved_keyring = None
            self._save_keyring(self.desired.keyring)
            for count, updater in enumerate(list(self._updaters.values()), 1):
                if updater.serving.notice_damage():
                    self._wake(updater.name)
                if count % _FILE_CHECKS_A_SECOND == 0 and self._stop.wait(1):
                    return


def _verified(keyring: TrustedKeyring, name: str, envelope: Envelope) -> TrustedHead | None:
    try:
        return verify_head(keyring, name, envelope)
    except TrustError:
        return None
