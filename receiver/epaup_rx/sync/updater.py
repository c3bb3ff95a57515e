"""Bringing one name to what its head says.

Each `step` judges the head on offer, makes sure that the last good version is serving, and
chooses a release: the assigned one, or else the fallback. A `Delivery` takes that through
download, load and switch. The step then links `current`, reports, writes the ledger, and deletes
what nothing uses. A delivery that has begun is finished before a newer version is aimed at, or on
a thin link none would ever go live. A rollback, a retirement or a revocation overtakes it at once.

One thread at a time steps a name, so there is no lock here. A step never waits for the network,
the engine or a callback. Those have threads of their own, which wake the name when they are done,
so what needs no bytes never queues behind what does.
"""

import logging
import math
import time

from epaup.errors import EpaupError, NotFoundError, RefusedError, TrustError, explain
from epaup.limits import LIMITS
from epaup.system.progress import format_bytes
from epaup.system.retry import backoff
from epaup.transport.connection import LinkError
from epaup.trust.rules import TrustedHead, TrustedKeyring
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_rx.slot import Outlook
from epaup_rx.sync.choices import Choice, Choices, HeldVersion
from epaup_rx.sync.delivery import Delivery
from epaup_rx.sync.desired import DesiredState, Link, Services
from epaup_rx.sync.heads import Heads
from epaup_rx.sync.serving import Serving

log = logging.getLogger("epaup.receiver")

_RETRY_SECONDS = 5
_SLOW_RETRY_SECONDS = 60
_UNREADY_SECONDS = 60
"""How long a name that fails by a fault of its own keeps a new receiver from being ready."""


class Updater:
    def __init__(self, services: Services, name: str, held_at: int | None = None) -> None:
        self.name = name
        self.record_at_hand = b""
        """The unverified record that came with the newest head. The follower sets it."""
        self.fetched_bytes = 0
        """Since the receiver started."""
        self.serving = Serving(services, name)
        self._services = services
        self._heads = Heads(services.store, name)
        self._held = None if held_at is None else HeldVersion(services, name, held_at)
        self._choices = Choices(None, [])
        self._delivery: Delivery | None = None
        self._abandoned: Delivery | None = None
        self._head_bytes = 0
        self._damaged_records: list[str] = []
        self._failure: EpaupError | None = None
        self._did_download_fail = False
        self._failures = 0
        self._retry_at = -math.inf
        self._failing_since: float | None = None
        self._step_began = -math.inf
        self._connections = 0
        self._engine_restarts = 0

    def step(self, desired: DesiredState) -> float:
        """Do what can be done now. Gives the seconds after which to step again, even if not woken."""
        if desired.keyring is None:
            is_offline = desired.link is Link.DOWN
            self._services.slots.set_outlook(self.name, Outlook(), settled=is_offline)
            return math.inf
        self._step_began = time.monotonic()
        self._notice_recoveries(desired)
        try:
            self._heads.judge(desired.keyring, desired.heads.get(self.name))
            self._take_up_newest(desired.keyring)
            self._serve(desired.keyring)
        except Exception as error:
            self._fail(error, desired)
        self._tell(desired)
        return min(self._tidy(), self._seconds_to_next_step())

    def stop(self) -> None:
        """After the last step."""
        self._abandon()

    def _notice_recoveries(self, desired: DesiredState) -> None:
        is_engine_back = desired.engine_restarts != self._engine_restarts
        if is_engine_back:
            self._choices.forgive()  # It may have been restarted with other settings.
        if is_engine_back or desired.connections != self._connections:
            self._retry_at = -math.inf
        self._connections = desired.connections
        self._engine_restarts = desired.engine_restarts

    def _take_up_newest(self, keyring: TrustedKeyring) -> None:
        newest = self._heads.newest
        if newest is self._choices.head or self._must_finish_first(keyring, newest):
            return
        if newest and not self._held:
            self._choices = Choices.of(newest, self._services.receiver_id)
        else:
            self._choices = Choices(newest, [])
        self._retry_at = -math.inf
        best = self._best_choice(keyring)
        if self._delivery and best and self._delivery.choice.pointer == best.pointer:
            self._delivery.choice = best
        else:
            self._abandon()
            self._head_bytes = 0

    def _must_finish_first(self, keyring: TrustedKeyring, newest: TrustedHead | None) -> bool:
        """Whether to finish a delivery first: yes, unless the head rolls back, retires or revokes."""
        if self._delivery is None or newest is None or self._held:
            return False
        choice = self._delivery.choice
        assigned = newest.assigned(self._services.receiver_id)
        if assigned is None or not keyring.allows(choice.head.keyid, self.name):
            return False
        return self.serving.version <= choice.pointer.version < assigned.version

    def _best_choice(self, keyring: TrustedKeyring) -> Choice | None:
        if self._held and self._choices.head:
            held = self._held.known(keyring, self._choices.head)
            self._choices.ranked = [held] if held else []
        return next(iter(self._choices.open), None)

    def _serve(self, keyring: TrustedKeyring) -> None:
        head = self._choices.head
        if head and head.stable is None:
            self.serving.retire(head)
            self._heads.save()
            self._collect()
            self._recover()
            return
        self.serving.withdraw_if_refused(self._choices)
        if self.serving.is_suspect:
            self.serving.withdraw_damaged()
            self._heads.save_again()
        if not (self._delivery and self._delivery.is_proposed):
            self.serving.restore(keyring, self._choices, self._held.version if self._held else None)
        try:
            self._pursue(keyring)
            if head and self._choices.leave_nothing and self.serving.version:
                self.serving.retire(head)
        finally:
            self.serving.point_current(self._delivery)
        self._heads.save()  # Here, so that the disk is flushed while the download runs.
        if self._is_at_rest():
            self._recover()
            if self._services.callbacks:
                self._collect()  # Before they are told, since the next download may follow at once.

    def _pursue(self, keyring: TrustedKeyring) -> None:
        """Start a delivery of the best choice, or carry on with the one under way."""
        best = self._best_choice(keyring)
        if self._delivery is None and best and self.serving.serves(best.pointer):
            # A fallback keeps its first signer, so revoking this head's key does not stop it.
            if best is self._choices.ranked[0]:
                self.serving.keep(best)
            return
        if time.monotonic() < self._retry_at and not (self._delivery and self._delivery.is_moving):
            return
        if self._held and self._choices.head and self._is_held_version_unknown():
            self._held.ask(keyring, self._choices.head)
        if self._delivery is None:
            choice = self._choices.next_try(is_serving=bool(self.serving.version))
            if choice is None:
                return
            self._delivery = Delivery(self._services, self.name, choice)
        delivery = self._delivery
        try:
            self._advance(delivery)
        except (RefusedError, TrustError) as error:
            self._choices.refuse(delivery.choice.pointer, error.with_traceback(None))
            self._abandon()
            self._pursue(keyring)
        except Exception as error:
            if not (delivery.has_asked_for_weights and isinstance(error, LinkError)):
                self._choices.note_failure(delivery.choice.pointer)
                self._abandon()
            is_outdated = self._heads.newest is not self._choices.head
            if not (is_outdated and isinstance(error, NotFoundError)):  # Collected meanwhile.
                raise

    def _advance(self, delivery: Delivery) -> None:
        """Download, load, switch and link, as far as that goes without waiting."""
        try:
            delivery.check()
        finally:
            self._count(delivery)
        if not self.serving.serves(delivery.choice.pointer):
            if not delivery.find_on_disk():
                self._download(delivery)
                return
            if delivery.choice.pointer.version > self.serving.version:
                # So that no crash lets an older head back in. A rollback must not need the disk.
                self._heads.save()
            if not delivery.load(replacing=self.serving.version):
                return
            self.serving.switch(delivery)
            delivery.stop_waiting_at = math.inf
        if not delivery.is_downloading:
            self.serving.point_current(delivery)
            self._delivery = None
            label = f"{self.name}@{delivery.choice.pointer.version}"
            fetched = format_bytes(self._head_bytes)
            log.info("%s is live: %s in %.2f s", label, fetched, delivery.seconds)

    def _download(self, delivery: Delivery) -> None:
        if self._is_downloading() or self.serving.is_announcing:
            return
        delivery.download(self.record_at_hand, has_run=self.serving.has_run())
        self.record_at_hand = b""

    def _count(self, delivery: Delivery) -> None:
        """Take over what a download that has ended fetched, and found damaged."""
        fetcher = delivery.take_ended_fetcher()
        if fetcher is None:
            return
        self.fetched_bytes += fetcher.fetched_bytes
        self._head_bytes += fetcher.fetched_bytes
        self._damaged_records = sorted(fetcher.damaged_records)
        self._did_download_fail = not delivery.is_on_disk
        if delivery.has_made_progress:
            self._failures = 0
            self._failing_since = None

    def _abandon(self) -> None:
        if self._delivery:
            self._delivery.abandon()
            if self._delivery.is_downloading:
                self._abandoned = self._delivery
            self._delivery = None

    def _is_downloading(self) -> bool:
        if self._abandoned and not self._abandoned.is_downloading:
            self._abandoned = None
        return bool(self._abandoned or (self._delivery and self._delivery.is_downloading))

    def _is_at_rest(self) -> bool:
        """Whether the best release that has not been refused is serving, if there is one."""
        if self._delivery:
            return False
        if self._choices.open:
            return self.serving.serves(self._choices.open[0].pointer)
        return not self._is_held_version_unknown()

    def _is_held_version_unknown(self) -> bool:
        head = self._choices.head
        return head is not None and head.stable is not None and not self._choices.ranked

    def _fail(self, error: Exception, desired: DesiredState) -> None:
        if not isinstance(error, EpaupError | OSError | MemoryError):
            log.error("updating %s failed", self.name, exc_info=error)
        self._failure = explain(error).with_traceback(None)
        self._failures += 1
        # The return of the transmitter or the engine brings a step at once.
        can_wait = self._damaged_records or desired.engine_fault or desired.link is Link.DOWN
        longest = _SLOW_RETRY_SECONDS if can_wait else _RETRY_SECONDS
        self._retry_at = time.monotonic() + backoff(self._failures + 1, longest)

    def _recover(self) -> None:
        self._failure = None
        self._did_download_fail = False
        self._failures = 0
        self._retry_at = -math.inf
        self._damaged_records = []

    def _tell(self, desired: DesiredState) -> None:
        """Tell the requests that wait, the user's callbacks and the transmitter."""
        report = self._report(desired)
        head = self._heads.newest
        outlook = Outlook(report)
        if head:
            coming = self._versions_on_their_way()
            coming.update(pointer.version for pointer in head.pointers)
            outlook = Outlook(
                report,
                newest=LIMITS.sequence if self._held else head.body.sequence,
                coming=frozenset([self._held.version] if self._held else coming),
                refusals=self._choices.reasons(),
                canary=head.body.canary.version,
            )
        self._services.slots.set_outlook(self.name, outlook, settled=self._is_settled(desired))
        self.serving.announce(self._delivery)
        if report.phase:
            self._services.reporter.say(report)

    def _versions_on_their_way(self) -> set[int]:
        """A choice that ranks below the one that is serving will not be fetched."""
        versions = set()
        for choice in self._choices.open:
            versions.add(choice.pointer.version)
            if self.serving.serves(choice.pointer):
                break
        return versions

    def _report(self, desired: DesiredState) -> pb.NameReport:
        head = self._choices.head
        report = pb.NameReport(
            name=self.name,
            sequence=head.body.sequence if head else 0,
            fetched_bytes=self._head_bytes,
            damaged_records=self._damaged_records,
            held_at=self._held.version if self._held else 0,
        )
        report.phase, reason = self._phase(desired)
        report.reason = reason.encode(errors="replace").decode()  # A path may not be UTF-8.
        if self._heads.distrust:
            report.sequence = self._heads.offered_sequence
        if self._heads.ahead and desired.link is Link.UP:
            report.ahead.CopyFrom(self._heads.ahead)
        if self._delivery and not self._delivery.is_proposed:
            report.fetching.CopyFrom(self._delivery.choice.pointer)
        self.serving.describe(report)
        return report

    def _phase(self, desired: DesiredState) -> tuple["pb.Phase.ValueType", str]:
        if self._heads.distrust:
            return pb.PHASE_REFUSED, self._heads.distrust.line
        refusal = self._choices.first_refusal()
        if refusal and (not self._choices.is_for_other_base() or self.serving.has_run()):
            return pb.PHASE_REFUSED, refusal.line
        if refusal and not self._choices.open:
            return pb.PHASE_OTHER_BASE, refusal.line
        failure = self._failure or self.serving.load_failure  # It stays in view while retried.
        if failure:
            return pb.PHASE_FAILING, failure.line
        if self._choices.head is None:
            return pb.PHASE_UNSPECIFIED, ""
        if self._choices.head.stable is None:
            return pb.PHASE_RETIRED, ""
        if not self._is_at_rest() and not (self._delivery and self._delivery.is_proposed):
            return pb.PHASE_FETCHING, ""
        if desired.engine_fault:
            return pb.PHASE_FAILING, desired.engine_fault
        if self._delivery or not self.serving.can_answer:
            return pb.PHASE_VERIFIED, ""
        return pb.PHASE_LIVE, ""

    def _is_settled(self, desired: DesiredState) -> bool:
        """Whether the name need no longer keep a receiver that has just started from being ready."""
        if desired.link is Link.UNTRIED:
            return False
        if not (self._failure or self.serving.load_failure):
            self._failing_since = None
            return self._is_at_rest() and (self.serving.can_answer or not self.serving.version)
        if self.serving.can_answer or not desired.connections:
            return True
        # Stay unready for a minute. After that, one name must not keep a whole fleet out of service.
        is_own_fault = desired.link is Link.UP and not desired.engine_fault and not self._held
        if self._failing_since is None or not is_own_fault:
            self._failing_since = time.monotonic()
        return time.monotonic() >= self._failing_since + _UNREADY_SECONDS

    def _tidy(self) -> float:
        self.serving.write_ledger()
        return self._collect()

    def _collect(self) -> float:
        """Delete what is no longer used. Gives the seconds until more may go."""
        store, slots = self._services.store, self._services.slots
        seconds = slots.tidy(self.name)
        if self._is_downloading() or self.serving.is_announcing:
            return seconds
        if self._failure and self._did_download_fail:
            return seconds  # The next attempt carries on from what is there.
        if self._delivery and not self._delivery.is_proposed:
            return seconds
        keep = slots.needed(self.name)
        ranked = [choice.pointer for choice in self._choices.ranked]
        if ranked and not self.serving.serves(ranked[0]):
            keep += ranked  # For the next attempt, or as the source of the next delta.
        if not store.collect(self.name, keep):
            return min(seconds, 2)  # Another process has borrowed one.
        return seconds

    def _seconds_to_next_step(self) -> float:
        if self._delivery is None and self._heads.newest is not self._choices.head:
            return 0
        times = [math.inf]
        is_choice_left = self._delivery is None and self._choices.open and not self._is_at_rest()
        if is_choice_left or self._retry_at > self._step_began:
            times.append(self._retry_at)
        if self._delivery:
            times.append(self._delivery.stop_waiting_at)
        return max(0, min(times) - time.monotonic())
