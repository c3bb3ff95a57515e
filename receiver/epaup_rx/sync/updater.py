"""Bringing one name to what its head says: verify, fetch, load, switch, record, collect."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from epaup.errors import EpaupError, RefusedError, TrustError, explain
from epaup.fetch.fetcher import Fetcher
from epaup.formats.messages import parse
from epaup.formats.release import Release
from epaup.store import Store
from epaup.system import disk
from epaup.system.progress import format_bytes
from epaup.transport.origin import Origin
from epaup.trust.rules import (
    TrustedHead,
    TrustedKeyring,
    accept_head,
    claimed_sequence,
    highest,
    verify_head,
)
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.release_pb2 import Pointer
from epaup_proto.v1.trust_pb2 import Envelope, Head
from epaup_rx.engines.protocol import Engine, StoredRelease
from epaup_rx.slots import Slot, Slots

log = logging.getLogger("epaup.receiver")


class OvertakenError(Exception):
    """While a release was on its way, it was rolled back, retired or revoked."""


@dataclass
class DesiredState:
    """What the updates of all names share. The follower keeps it current."""

    id: str
    store: Store
    origin: Origin
    engine: Engine[Any] | None
    board: Slots
    say: Callable[[pb.NameReport], None]
    keyring: TrustedKeyring | None = None
    offered: dict[str, Envelope] = field(default_factory=dict)
    records: dict[str, bytes] = field(default_factory=dict)
    """Those that came with new heads, unchecked."""
    connected: bool = False
    engine_fault: str = ""
    stopping: bool = False


class Updater:
    """One name's updates. `run` can be called at any time, and does only what is left to do."""

    def __init__(self, scene: DesiredState, name: str) -> None:
        self.name = name
        self.fetched_bytes = 0
        """Since the receiver started."""
        self._scene = scene
        self._report = pb.NameReport(name=name)
        self._settled: tuple[Envelope, int] | None = None
        self._wanted: list[Pointer] = []

    def run(self) -> bool:
        """False if it failed in a way that is worth retrying."""
        scene, report = self._scene, self._report
        if (keyring := scene.keyring) is None:
            return True
        offered = scene.offered.get(self.name)
        floors = scene.store.ledger(self.name).floors
        floor = highest(keyring, self.name, floors)
        # With no transmitter, the last head stands. If its key is revoked, no older one returns.
        envelope = offered or (floors[-1] if floors else None)
        if envelope is None:
            return True
        is_restored = True
        try:
            if self._is_retirement(keyring, envelope, floors):
                # Before anything is written, since a full disk must not keep it serving.
                scene.board.withdraw(self.name)
                scene.store.point(self.name, None)
            else:
                is_restored = self._keep_serving(keyring)
            if self._settled != (envelope, keyring.version):
                self._update(keyring, envelope)
                self._settled = envelope, keyring.version
        except OvertakenError:
            return True
        except (TrustError, RefusedError) as error:
            report.phase, report.reason = pb.PHASE_REFUSED, error.line
            self._settled = envelope, keyring.version
        except Exception as error:
            if not isinstance(error, EpaupError | OSError):
                log.exception("updating %s failed", self.name)
            report.phase, report.reason = pb.PHASE_FAILING, explain(error).line
            self._settled = None
        is_behind = offered is None or report.phase == pb.PHASE_REFUSED
        report.ClearField("ahead")
        if floor and scene.connected and is_behind and floor.envelope != offered:
            report.ahead.CopyFrom(floor.envelope)
        self._say()
        return is_restored and report.phase != pb.PHASE_FAILING

    def collect(self) -> float | None:
        """Unload and delete what is no longer used. Gives the seconds until more can go."""
        board, store = self._scene.board, self._scene.store
        wait = board.tidy(self.name)
        keep = [*board.needed(self.name), *self._wanted]
        resumable = self._report.phase in (pb.PHASE_FETCHING, pb.PHASE_FAILING)
        if resumable and disk.listing(store.staging(self.name)):
            return wait  # The next attempt carries on from what is there.
        return wait if store.collect(self.name, keep) else min(wait or 2.0, 2.0)

    def _update(self, keyring: TrustedKeyring, envelope: Envelope) -> None:
        scene, report, began = self._scene, self._report, time.monotonic()
        if report.sequence != (sequence := claimed_sequence(envelope)):
            report.sequence, report.fetched_bytes = sequence, 0
        head = scene.store.accept_head(keyring, self.name, envelope, time.time())
        self._wanted = head.pointers
        if (pointer := head.assigned(scene.id)) is None:
            scene.store.set_retired(head)
            log.info("%s is retired", self.name)
            report.phase, report.reason = pb.PHASE_RETIRED, ""
            return
        before = scene.board.current(self.name)
        is_new = before is None or before.pointer != pointer
        if is_new:
            self._advance(pb.PHASE_FETCHING)
        release = self._fetch(head, pointer)
        if is_new:
            self._advance(pb.PHASE_VERIFIED)
        self._switch(head, release, proven=False)
        seconds = time.monotonic() - began
        scene.store.flush(release)
        scene.store.set_live(head, release)
        scene.store.point(self.name, release.digest)
        report.phase, report.reason = pb.PHASE_LIVE, ""
        if is_new:
            fetched = format_bytes(report.fetched_bytes)
            log.info("%s@%d is live: %s in %.2f s", self.name, release.version, fetched, seconds)

    def _fetch(self, head: TrustedHead, pointer: Pointer) -> Release:
        scene = self._scene
        fetch = Fetcher(
            scene.origin,
            scene.store,
            self.name,
            record=scene.records.pop(self.name, b""),
            embedding=scene.engine.embedding if scene.engine else lambda: None,
            progress=lambda *_: self._check_wanted(head, pointer),
        )
        try:
            return fetch.run(pointer)
        finally:
            self.fetched_bytes += fetch.fetched_bytes
            self._report.fetched_bytes += fetch.fetched_bytes
            self._report.damaged_records[:] = sorted(fetch.damaged_records)

    def _switch(self, head: TrustedHead, release: Release, *, proven: bool) -> None:
        store, name, digest = self._scene.store, self.name, release.digest
        folders = store.folder(name, digest), store.derived(name, digest)
        stored = StoredRelease(name, release.version, digest, release.manifest.base, *folders)
        self._scene.board.switch(
            Slot(stored, release.pointer, head.keyid),
            lambda: self._check_wanted(head, release.pointer, overtakable=not proven),
            proven=proven,
        )

    def _is_retirement(
        self, keyring: TrustedKeyring, envelope: Envelope, floors: Iterable[Envelope]
    ) -> bool:
        try:
            if parse(Head, envelope.payload).HasField("stable"):
                return False
            return accept_head(keyring, self.name, envelope, floors, time.time()).stable is None
        except TrustError:
            return False

    def _keep_serving(self, keyring: TrustedKeyring) -> bool:
        """Serve the last good version: after a start, an engine's restart, or damage on disk.

        False if there is one, and the engine cannot take it yet.
        """
        store, board = self._scene.store, self._scene.board
        if current := board.current(self.name):
            release = store.release(self.name, current.pointer)
            if release and not store.is_intact(release):
                log.warning(
                    "%s is damaged on disk, and will be fetched again", current.release.label
                )
                board.withdraw(self.name, lambda slot: slot.release.path == current.release.path)
            elif not current.wanted:
                return True
        if self._report.phase != pb.PHASE_REFUSED:
            self._settled = None
        ledger = store.ledger(self.name)
        # A previous version with a higher number was rolled back, and is not good.
        older = ledger.previous.release.version < ledger.live.release.version
        for run in [ledger.live, ledger.previous][: 1 + older]:
            try:
                head = verify_head(keyring, self.name, run.head)
                if (release := store.release(self.name, run.release)) and store.is_intact(release):
                    store.point(self.name, release.digest)
                    self._switch(head, release, proven=True)
                    return True
            except TrustError:
                break
            except EpaupError as error:
                log.info("%s cannot be served yet: %s", self.name, error.message)
                return isinstance(error, RefusedError)
        store.point(self.name, None)
        return True

    def _check_wanted(self, head: TrustedHead, pointer: Pointer, overtakable: bool = True) -> None:
        """A newer version is no reason to stop: on a slow link, none would ever go live."""
        scene = self._scene
        if scene.stopping or not (scene.keyring and scene.keyring.allows(head.keyid, self.name)):
            raise OvertakenError
        offered = scene.offered.get(self.name, head.envelope)
        if overtakable and offered != head.envelope:
            try:
                newer = verify_head(scene.keyring, self.name, offered)
            except TrustError:
                return
            assigned = newer.assigned(scene.id)
            stepped_back = assigned is None or assigned.version < pointer.version
            if stepped_back and newer.body.sequence > head.body.sequence:
                raise OvertakenError

    def _advance(self, phase: "pb.Phase.ValueType") -> None:
        # A fault stays in view while it is retried.
        if self._report.phase != pb.PHASE_FAILING:
            self._report.phase, self._report.reason = phase, ""
            self._say()

    def _say(self) -> None:
        report = pb.NameReport()
        report.CopyFrom(self._report)
        if slot := self._scene.board.current(self.name):
            report.live.CopyFrom(slot.pointer)
            if loaded := slot.loaded:
                report.detail, report.engine_name = loaded.detail, loaded.engine_name
            elif self._scene.engine:
                report.detail = "on disk, loaded on demand"
        if report.phase == pb.PHASE_LIVE and self._scene.engine_fault:
            report.phase, report.reason = pb.PHASE_FAILING, self._scene.engine_fault
        self._scene.say(report)
