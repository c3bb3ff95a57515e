"""How one name stands here, and what that means for requests, for readiness and for status."""

import math
import time

from epaup.errors import BaseMismatchError, EpaupError
from epaup.fetch.fetcher import Fetcher
from epaup.limits import LIMITS
from epaup.trust.rules import claimed_sequence
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.release_pb2 import Pointer
from epaup_rx.slot import Choice, Outlook, SlotState
from epaup_rx.sync.choices import Choices, Judgement
from epaup_rx.sync.serving import Serving
from epaup_rx.sync.shared import Link, Need, Shared

_CATCH_UP_SECONDS = 5
"""How long a request waits for the newest version, while an older one is on disk."""
_PATIENT_FAILURES = 3
_UNREADY_SECONDS = 60
"""How long a name that fails by a fault of its own keeps a new receiver from being ready."""


class Standing:
    """The name's updater writes it."""

    def __init__(self, shared: Shared, serving: Serving, name: str, held_at: int | None) -> None:
        self.need = Need.NONE
        self.judgement: Judgement | None = None
        self.choices = Choices(None, [])
        self.is_behind = False
        """`choices` are an earlier head's, since a delivery is being finished first."""
        self.aim: Choice | None = None
        """What is being delivered."""
        self.has_asked_for_weights = False
        self.fetched_bytes = 0
        self.damaged_records: list[str] = []
        self.failure: EpaupError | None = None
        self.failures = 0
        self.is_quiet = True
        """No one wants to hear of it, as when it is one of thousands that are fetched in advance."""
        self.is_evicted = False
        self.has_caught_up = False
        self._shared = shared
        self._slots = shared.slots
        self._serving = serving
        self._name = name
        self._held_at = held_at
        self._wanted_since = self._failing_since = time.monotonic()

    @property
    def is_delivering(self) -> bool:
        has_work = self.is_behind or not self._is_at_rest()
        return bool(self.aim) or (has_work and self.need > Need.NONE and not self.failure)

    def raise_need(self, need: Need) -> None:
        if need > self.need:
            if self.need is Need.NONE:
                self._wanted_since = self._failing_since = time.monotonic()
            self.need = need
            self.is_evicted = False

    def evict(self) -> None:
        self.need = Need.NONE
        self.is_evicted = True
        self.has_caught_up = False
        self.recover()

    def serves(self, choice: Choice) -> bool:
        is_canary = choice is self.choices.canary
        slot = self._slots.canary(self._name) if is_canary else self._serving.current
        return slot is not None and slot.pointer == choice.pointer

    def next_choice(self) -> Choice | None:
        if self._serving.current is None:
            return self.choices.any_that_works()
        return next((each for each in self.choices.wanted if not self.serves(each)), None)

    def count(self, fetcher: Fetcher) -> None:
        """Take over what a download that has ended fetched, and found damaged."""
        self._shared.fetched_bytes += fetcher.fetched_bytes
        self.fetched_bytes += fetcher.fetched_bytes
        self.damaged_records = sorted(fetcher.damaged_records)
        if fetcher.blob_bytes and not fetcher.damaged_records:
            self.failures = 0
            self._failing_since = time.monotonic()

    def fail(self, error: EpaupError) -> None:
        self.failure = error
        self.failures += 1

    def recover(self) -> None:
        if self._is_at_rest() or self.is_evicted:
            self.failure = None
            self.failures = 0
            self.damaged_records = []

    def tell(self) -> list[int]:
        """Tell requests and the transmitter. Gives the versions asked for that have passed."""
        self.has_caught_up = self.has_caught_up or self._is_settled()
        report = self._report()
        head = self.judgement.accepted if self.judgement else None
        outlook = Outlook(report, busy_until=self._busy_until())
        if head:
            coming = {choice.pointer.version for choice in self.choices.wanted}
            coming.update(pointer.version for pointer in head.pointers)
            outlook = Outlook(
                report,
                newest=LIMITS.sequence if self._held_at else head.body.sequence,
                coming=frozenset([self._held_at] if self._held_at else coming),
                refusals={at: error.line for at, error in self.choices.refusals().items()},
                canary=head.body.canary.version,
                is_deleted=head.is_deletion,
                busy_until=outlook.busy_until,
            )
        passed = self._slots.set_outlook(self._name, outlook)
        is_asked_for = self.need is Need.NOW and not outlook.is_deleted
        self.is_quiet = self.is_quiet and not is_asked_for and not self.failure
        if report.phase and not self.is_quiet:
            self._shared.reporter.say(report)
        return passed

    def _load_failure(self) -> EpaupError | None:
        """Why the engine lacks the live version, which it should have."""
        slot = self._serving.current
        return slot.failure if slot and slot.must_load else None

    def _can_answer(self) -> bool:
        slot = self._serving.current
        return slot is not None and not slot.must_load

    def _is_at_rest(self) -> bool:
        """Whether the best release that has not been refused is serving, if there is one."""
        return not self.choices.must_look_further and all(map(self.serves, self.choices.wanted))

    def _is_settled(self) -> bool:
        shared = self._shared
        if shared.link is Link.UNTRIED or self.need is Need.NONE:
            return False
        if not (self.failure or self._load_failure()):
            self._failing_since = time.monotonic()
            if self._serving.current is None and self._serving.may_restore:
                return shared.keyring is None
            return self._is_at_rest() and (self._can_answer() or not self._serving.current)
        if self._can_answer() or not shared.has_connected:
            return True
        # Stay unready for a minute. After that, one name must not keep a whole fleet out of service.
        if shared.link is not Link.UP or shared.engine_fault or self._held_at:
            self._failing_since = time.monotonic()
        return time.monotonic() >= self._failing_since + _UNREADY_SECONDS

    def _busy_until(self) -> float:
        if self._serving.current:
            is_catching_up = not self.has_caught_up and not self.failure and self.need > Need.NONE
            return self._wanted_since + _CATCH_UP_SECONDS if is_catching_up else -math.inf
        if self._shared.link is Link.UNTRIED or (
            self._serving.may_restore and self._shared.keyring
        ):
            return math.inf
        has_hope = self.failures < _PATIENT_FAILURES and not self._is_at_rest()
        return math.inf if has_hope else -math.inf

    def _report(self) -> pb.NameReport:
        head, judgement, slot = self.choices.head, self.judgement, self._serving.current
        report = pb.NameReport(
            name=self._name,
            sequence=head.body.sequence if head else 0,
            fetched_bytes=self.fetched_bytes,
            damaged_records=self.damaged_records,
            held_at=self._held_at or 0,
        )
        report.phase, reason = self._phase()
        report.reason = reason.encode(errors="replace").decode()  # A path may not be UTF-8.
        if judgement and judgement.distrust and judgement.offered:
            report.sequence = claimed_sequence(judgement.offered)
        if judgement and judgement.ahead and self._shared.link is Link.UP:
            report.ahead.CopyFrom(judgement.ahead)
        if self.aim and not self._is_on_disk(self.aim.pointer):
            report.fetching.CopyFrom(self.aim.pointer)
        if canary := self._slots.canary(self._name):
            report.canary.CopyFrom(canary.pointer)
        if slot:
            report.live.CopyFrom(slot.pointer)
            report.untested = not slot.is_tested or self._shared.engine is None
            loaded = slot.loaded
            if loaded and slot.state in (SlotState.LOADED, SlotState.DRAINING):
                report.detail = loaded.detail
                report.engine_name = loaded.engine_name
            elif self._shared.engine:
                report.detail = "on disk, loaded on demand"
        return report

    def _phase(self) -> tuple["pb.Phase.ValueType", str]:
        choices = self.choices
        if self.judgement and self.judgement.distrust:
            return pb.PHASE_REFUSED, self.judgement.distrust.line
        assigned = [*choices.ranked[:1], *filter(None, [choices.canary])]
        refusal = next(filter(None, (choices.refusal(each.pointer) for each in assigned)), None)
        if refusal and (self._serving.has_run or not isinstance(refusal, BaseMismatchError)):
            return pb.PHASE_REFUSED, refusal.line
        if refusal and not choices.open and not choices.may_have_more:
            return pb.PHASE_OTHER_BASE, refusal.line
        if failure := self.failure or self._load_failure():  # It stays in view while retried.
            return pb.PHASE_FAILING, failure.line
        if choices.head is None:
            return pb.PHASE_UNSPECIFIED, ""
        if choices.head.stable is None:
            return pb.PHASE_RETIRED, ""
        if self.need is Need.NONE:
            return pb.PHASE_ON_REQUEST if self.is_evicted else pb.PHASE_UNSPECIFIED, ""
        if not self._is_at_rest():
            is_on_disk = self.aim and self._is_on_disk(self.aim.pointer)
            return pb.PHASE_VERIFIED if is_on_disk else pb.PHASE_FETCHING, ""
        if self._shared.engine_fault:
            return pb.PHASE_FAILING, self._shared.engine_fault
        if self._serving.is_linked and self._can_answer():
            return pb.PHASE_LIVE, ""
        return pb.PHASE_VERIFIED, ""

    def _is_on_disk(self, pointer: Pointer) -> bool:
        return pointer in self._slots.needed(self._name)
