"""What one name serves now, kept the same in the lease table, `current` and the ledger."""

import contextlib
import logging

from epaup.errors import EpaupError, RefusedError, TrustError, UnavailableError
from epaup.fetch.fetcher import Fetcher
from epaup.trust.rules import TrustedHead, TrustedKeyring, verify_head
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.release_pb2 import Pointer
from epaup_rx.engines.protocol import StoredRelease
from epaup_rx.slot import Slot, SlotState
from epaup_rx.sync.choices import Choice, Choices
from epaup_rx.sync.delivery import Delivery, new_slot
from epaup_rx.sync.desired import Services

log = logging.getLogger("epaup.receiver")


class Serving:
    """Only the name's updater calls it, but for `notice_damage`."""

    def __init__(self, services: Services, name: str) -> None:
        self.is_announcing = False
        """The user's callbacks are being told of a change."""
        self.is_suspect = False
        """Something on disk has been touched."""
        self._services = services
        self._store = services.store
        self._slots = services.slots
        self._name = name
        self._live: Choice | None = None
        self._linked: Choice | None = None
        self._in_ledger: Choice | None = None
        self._announced: StoredRelease | None = None
        self._has_run = False

    @property
    def version(self) -> int:
        """Zero if nothing is serving."""
        slot = self._slot
        return slot.release.version if slot else 0

    @property
    def can_answer(self) -> bool:
        slot = self._slot
        return slot is not None and not slot.must_load

    @property
    def load_failure(self) -> EpaupError | None:
        """Why the engine lacks the live version, which it should have."""
        slot = self._slot
        return slot.failure if slot and slot.must_load else None

    def serves(self, pointer: Pointer) -> bool:
        slot = self._slot
        return slot is not None and slot.pointer == pointer

    def has_run(self) -> bool:
        if not self._has_run:
            self._has_run = self._store.ledger(self._name).live.HasField("release")
        return self._has_run

    def notice_damage(self) -> bool:
        """From any thread: whether something on disk has been touched. The next step mends it."""
        slots = self._slots.usable(self._name)
        if not all(self._store.is_untouched(self._name, slot.release.digest) for slot in slots):
            self.is_suspect = True
        linked = self._linked
        if linked and not self._store.has_state(self._name, linked.pointer):
            self.is_suspect = True
        return self.is_suspect

    def withdraw_if_refused(self, choices: Choices) -> None:
        """An engine that has restarted may no longer take the live version."""
        slot = self._slot
        if slot and isinstance(slot.failure, RefusedError):
            choices.refuse(slot.pointer, slot.failure)
            self._slots.withdraw([slot])

    def withdraw_damaged(self) -> None:
        """Hash what has been touched, and have the link and the ledger written again."""
        self.is_suspect = False
        self._linked = None
        self._in_ledger = None
        damaged = [slot for slot in self._slots.usable(self._name) if not self._is_intact(slot)]
        self._slots.withdraw(damaged, damaged=True)

    def restore(self, keyring: TrustedKeyring, choices: Choices, held_at: int | None) -> None:
        """If nothing is serving, after a start or damage on disk, serve the last good version."""
        if self._slot:
            return
        ledger = self._store.ledger(self._name)
        runs = [ledger.live]
        # A previous version with a higher number was rolled back, and is not good.
        if ledger.previous.release.version < ledger.live.release.version:
            runs.append(ledger.previous)
        for run in runs:
            try:
                choice = Choice(verify_head(keyring, self._name, run.head), run.release)
                if choices.refusal(run.release) or held_at not in (None, run.release.version):
                    continue
                release = self._store.release(self._name, run.release)
            except (TrustError, RefusedError):
                return
            if release and self._store.is_intact(release):
                slot = self._slots.propose(new_slot(self._store, release, choice))
                self._slots.load_if_there_is_room(slot)
                self._switch(slot, choice)
                return

    def switch(self, delivery: Delivery) -> None:
        assert delivery.slot
        self._switch(delivery.slot, delivery.choice)

    def keep(self, choice: Choice) -> None:
        """A newer head names what is serving."""
        slot = self._slot
        if slot:
            self._slots.set_signer(slot, choice.head.keyid)
            self._live = choice

    def retire(self, head: TrustedHead) -> None:
        # Before anything is written, since a full disk must not keep it serving.
        self._slots.withdraw_all(self._name)
        self.point_current(None)
        self._store.set_retired(head)
        self._in_ledger = None
        self._has_run = False

    def point_current(self, delivery: Delivery | None) -> None:
        """Point `current` at the live release, once that would last through a power cut."""
        live = self._live
        if live is None or self._slot is None:
            self._linked = None
            self._store.point(self._name, None)
            return
        if live == self._linked or self._is_flushing(delivery):
            return
        is_flushed = delivery and delivery.choice.pointer == live.pointer and delivery.is_flushed
        if not is_flushed and not self._is_in_ledger(live.pointer):
            self._store.flush(self._name, live.pointer)
        self._store.point(self._name, live.pointer.release)
        self._linked = live

    def finish(self) -> None:
        """As the receiver stops: leave on disk what it was serving."""
        if self._live:
            with contextlib.suppress(OSError):
                self.point_current(None)
                self.write_ledger()

    def write_ledger(self) -> None:
        if self._linked and self._linked != self._in_ledger:
            self._store.set_live(self._linked.head, self._linked.pointer)
            self._in_ledger = self._linked

    def announce(self, delivery: Delivery | None) -> None:
        """Tell the user's callbacks of a change, on a thread that nothing urgent needs."""
        slot = self._slot
        release = slot.release if slot else None
        if release == self._announced or self.is_announcing or self._is_flushing(delivery):
            return
        self._announced = release
        if self._services.callbacks:
            self.is_announcing = True
            self._services.announcements.submit(self._call_back)

    def describe(self, report: pb.NameReport) -> None:
        slot = self._slot
        if slot is None:
            return
        report.live.CopyFrom(slot.pointer)
        loaded = slot.loaded
        if loaded and slot.state in (SlotState.LOADED, SlotState.DRAINING):
            report.detail = loaded.detail
            report.engine_name = loaded.engine_name
        elif self._services.engine:
            report.detail = "on disk, loaded on demand"

    @property
    def _slot(self) -> Slot | None:
        return self._slots.current(self._name)

    def _switch(self, slot: Slot, choice: Choice) -> None:
        self._slots.set_signer(slot, choice.head.keyid)
        if not self._slots.switch(slot):
            raise UnavailableError(f"{slot.release.label} was withdrawn as it was about to go live")
        self._live = choice
        self._has_run = True

    def _is_flushing(self, delivery: Delivery | None) -> bool:
        return bool(delivery and delivery.is_downloading and self.serves(delivery.choice.pointer))

    def _is_in_ledger(self, pointer: Pointer) -> bool:
        ledger = self._store.ledger(self._name)
        return pointer in (ledger.live.release, ledger.previous.release)

    def _is_intact(self, slot: Slot) -> bool:
        release = self._store.release(self._name, slot.pointer)
        if release and self._store.is_intact(release):
            return True
        if release is None and self._store.is_untouched(self._name, slot.release.digest):
            self._services.later_downloads.submit(lambda: self._fetch_record(slot.pointer))
            return True
        log.warning("%s is damaged on disk, and will be fetched again", slot.release.label)
        return False

    def _fetch_record(self, pointer: Pointer) -> None:
        """Without it, a release could not be served after a restart. The next check tries again."""
        with contextlib.suppress(EpaupError, OSError):
            fetcher = Fetcher(self._services.origin, self._store, self._name)
            self._store.remember(fetcher.read_record(pointer))

    def _call_back(self) -> None:
        for callback in list(self._services.callbacks):
            try:
                callback(self._name, self._announced)
            except Exception:
                log.exception("a callback for %s failed", self._name)
        self.is_announcing = False
        self._services.wake(self._name)
