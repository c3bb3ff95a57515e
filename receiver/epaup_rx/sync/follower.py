"""The threads that keep a store and an engine in step with a transmitter."""

import contextlib
import logging
import random
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from epaup.errors import EpaupError, TrustError, explain
from epaup.limits import LIMITS
from epaup.names import is_name, matches
from epaup.store import Store, receiver_id
from epaup.transport.connection import Connection
from epaup.trust.invite import anchor_of
from epaup.trust.rules import TrustedKeyring, accept_keyring, newer_of, verify_head
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.trust_pb2 import Invite
from epaup_rx.engines.protocol import Engine
from epaup_rx.slots import Slots
from epaup_rx.sync.reporter import Reporter
from epaup_rx.sync.updater import DesiredState, Updater
from epaup_rx.sync.work_queue import WorkQueue

log = logging.getLogger("epaup.receiver")

_WORKERS = 8
_ENGINE_CHECK_SECONDS = 2
_FILE_CHECK_SECONDS = 30
_RECONNECT_SECONDS = 2
_RETRY_SECONDS = 60


class Follower:
    def __init__(
        self,
        store: Store,
        find_invite: Callable[[], Invite],
        patterns: Sequence[str],
        label: str,
        engine: Engine[Any] | None,
        board: Slots,
        after_update: Callable[[str], None],
        mirror: str | None = None,
    ) -> None:
        self.updaters: dict[str, Updater] = {}
        self.tried = threading.Event()
        """Set once the transmitter has answered for the first time, or has failed to."""
        self.unsettled: set[str] = set()
        """Names that have not yet been brought up to what was first heard."""
        self.heard = False
        self._find_invite, self._patterns, self._after_update = find_invite, patterns, after_update
        self._identity = pb.ReceiverIdentity(secret=store.secret(), label=label)
        self._connection = Connection(find_invite, mirror)
        self.reporter = Reporter(store, self._connection, self._identity)
        id = receiver_id(self._identity.secret)
        self.scene = DesiredState(
            id, store, self._connection, engine, board, self.reporter.say, store.keyring()
        )
        self._saved_keyring = self.scene.keyring
        self._agenda = WorkQueue()
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []
        self._failures: dict[str, int] = {}
        board.on_idle = self._agenda.add

    def start(self) -> None:
        store = self.scene.store
        for name in store.names():
            if not matches(self._patterns, name):
                # No one would hear of its revocation, so nothing may go on calling it live.
                store.point(name, None)
                (store.state(name) / "report").unlink(missing_ok=True)
            elif store.ledger(name).floors:
                self._meet(name)
        self.unsettled.update(self.updaters)
        self._revisit(self.updaters)
        jobs = [self._watch, self.reporter.run, self._check, *[self._work] * _WORKERS]
        self._threads = [threading.Thread(None, job, "epaup-receiver", daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self.scene.stopping = True
        self._stop.set()
        self._agenda.close()
        self.reporter.close()
        self._connection.close()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _watch(self) -> None:
        request = pb.WatchRequest(patterns=self._patterns, receiver=self._identity)
        failures = 0
        while not self._stop.is_set():
            fault = "the transmitter ended the stream"
            try:
                with contextlib.closing(self._connection.watch(request)) as states:
                    for state in states:
                        self._hear(state)
                        failures = 0
            except Exception as error:
                fault = explain(error).line
            self.scene.connected = False
            if not self._stop.is_set():
                self.reporter.set_link(fault)
            self.tried.set()
            failures += 1
            self._stop.wait(_backoff(failures, _RECONNECT_SECONDS))

    def _hear(self, state: pb.State) -> None:
        scene, is_first = self.scene, not self.scene.connected
        before = scene.keyring
        keyring = self._accept_keyring(state) if state.keyrings or before is None else before
        heads = {
            named.name: named.head
            for named in state.heads
            if is_name(named.name)
            and matches(self._patterns, named.name)
            and self._meet(named.name)
        }
        scene.records |= {n.name: n.record for n in state.heads if n.record and n.name in heads}
        with scene.board.changed:
            scene.offered = heads if is_first else scene.offered | heads
            scene.keyring, scene.connected = keyring, True
            if not self.heard:
                self.unsettled.update(heads)
            self.heard = True
            if rekeyed := before is None or keyring.version != before.version:
                self._withdraw_revoked(keyring)
        self._revisit(self.updaters if is_first or rekeyed else heads)
        if is_first:
            self.reporter.set_link(None)
            self.tried.set()

    def _accept_keyring(self, state: pb.State) -> TrustedKeyring:
        held, anchor = self.scene.keyring, anchor_of(self._find_invite())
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
        self._save_keyring(keyring)
        return keyring

    def _save_keyring(self, keyring: TrustedKeyring) -> None:
        """A full disk must not delay a revocation, so a failure is left for the next check."""
        with contextlib.suppress(OSError):
            self.scene.store.accept_keyring(keyring, keyring.line.keyrings)
            self._saved_keyring = keyring

    def _withdraw_revoked(self, keyring: TrustedKeyring) -> None:
        """At once, whatever the workers are busy with. A release signed anew has no gap."""
        for name in self.updaters:
            current, offered = self.scene.board.current(name), self.scene.offered.get(name)
            if current and offered and not keyring.allows(current.keyid, name):
                with contextlib.suppress(TrustError):
                    head = verify_head(keyring, name, offered)
                    if head.assigned(self.scene.id) == current.pointer:
                        current.keyid = head.keyid
            self.scene.board.withdraw(name, lambda s: not keyring.allows(s.keyid, s.release.name))

    def _meet(self, name: str) -> bool:
        if name not in self.updaters and len(self.updaters) < LIMITS.names:
            self.updaters[name] = Updater(self.scene, name)
        return name in self.updaters

    def _revisit(self, names: Iterable[str]) -> None:
        for name in list(names):
            self._agenda.add(name)

    def _work(self) -> None:
        while name := self._agenda.take():
            try:
                self._attend(name)
            except Exception as error:
                log.warning("%s: %s", name, explain(error).line)
                self._agenda.add(name, _RETRY_SECONDS)
            finally:
                self._agenda.done(name)

    def _attend(self, name: str) -> None:
        updater, offered = self.updaters[name], self.scene.offered.get(name)
        try:
            succeeded = updater.run()
        finally:
            with self.scene.board.changed:
                if offered or name not in self.scene.offered:
                    self.unsettled.discard(name)
                self.scene.board.changed.notify_all()
        self._after_update(name)
        self._failures[name] = 0 if succeeded else self._failures.get(name, 0) + 1
        if not succeeded:
            # Slow to give up on a full disk or an engine that is starting; slower for bad blobs.
            damaged = self.reporter.reports[name].damaged_records
            self._agenda.add(name, _backoff(self._failures[name], _RETRY_SECONDS if damaged else 5))
        if (wait := updater.collect()) is not None:
            self._agenda.add(name, wait)

    def _check(self) -> None:
        """Notice an engine that has restarted, and files that have been touched."""
        ticks = 0
        while not self._stop.wait(_ENGINE_CHECK_SECONDS):
            ticks += 1
            if ticks % (_FILE_CHECK_SECONDS // _ENGINE_CHECK_SECONDS) == 0:
                self._revisit(self.scene.board.live())
            if (keyring := self.scene.keyring) and keyring is not self._saved_keyring:
                with contextlib.suppress(EpaupError):  # A newer one has just been saved.
                    self._save_keyring(keyring)
            # A check unloads what the last run left in the engine, so what is live is adopted first.
            if self.scene.engine and not self.unsettled:
                self._check_engine()

    def _check_engine(self) -> None:
        before = self.scene.engine_fault
        try:
            self._revisit(self.scene.board.find_lost())
            self.scene.engine_fault = ""
        except Exception as error:
            self.scene.engine_fault = explain(error).line
        if self.scene.engine_fault != before:
            self._revisit(self.updaters)


def _backoff(failures: int, longest: float) -> float:
    """Jittered, so that a fleet does not come back all at once."""
    return min(longest, 0.1 * 2.0 ** min(failures, 20)) * random.uniform(0.5, 1)
