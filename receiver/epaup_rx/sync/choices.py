"""What the newest head of a name allows here, and which release it should serve."""

import time
from collections.abc import Iterable

from epaup.errors import BaseMismatchError, EpaupError, TrustError
from epaup.store import judge_head
from epaup.trust.rules import TrustedHead, TrustedKeyring, highest, verify_head
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.release_pb2 import Pointer
from epaup_proto.v1.trust_pb2 import Envelope, Ledger
from epaup_rx.slot import Choice


class Judgement:
    """Of the head on offer. With none on offer, the last one stands."""

    def __init__(
        self, name: str, keyring: TrustedKeyring, offered: Envelope | None, ledger: Ledger
    ) -> None:
        self.keyring = keyring
        self.offered = offered
        self.distrust: TrustError | None = None
        """Why the head on offer is not accepted."""
        self.accepted: TrustedHead | None = None
        self._name = name
        last = ledger.floors[-1] if ledger.floors else None
        envelope = offered or last
        try:
            if envelope:
                self.accepted = judge_head(keyring, name, envelope, ledger, time.time())
        except TrustError as error:
            self.distrust = error.with_traceback(None)
        floor = highest(keyring, name, ledger.floors)
        self.binding = self.accepted or floor
        """The head whose withdrawals hold. One that has expired still withdraws."""
        if envelope and self.distrust:
            self.binding = self._even_if_expired(envelope, ledger) or floor
        self.ahead: Envelope | None = None
        """The highest head ever accepted, if the transmitter has lost it."""
        if floor and floor.envelope != offered and (offered is None or self.distrust):
            self.ahead = floor.envelope

    def vouch(self, choice: Choice, *, by_number: bool = False) -> Choice | None:
        """The choice with a head that now answers for it, or None if it may not be served."""
        if self.forbids(choice.pointer.version, by_number=by_number):
            return None
        # A fallback keeps its first signer, so revoking the newest head's key does not stop it.
        head = self.accepted
        if head and choice.pointer in head.pointers:
            return Choice(head, choice.pointer)
        if self.keyring.allows(choice.head.keyid, self._name):
            return choice
        return Choice(head, choice.pointer) if head and choice.pointer == head.fallback else None

    def splits_requests_with(self, pointer: Pointer) -> bool:
        head = self.binding
        return head is not None and head.body.canary_of_requests and head.canary == pointer

    def forbids(self, version: int, *, by_number: bool) -> bool:
        head = self.binding
        if head is None:
            return False
        # Heads of formats 1 and 2 list no withdrawals, but a rollback leaves none higher named.
        highest_named = max((pointer.version for pointer in head.pointers), default=0)
        if head.withdraws(version) or version > highest_named:
            return True
        return version < head.body.retired_at and not by_number

    def signed(self, versions: Iterable[pb.Version], *, by_number: bool) -> list[Choice]:
        """Those of the transmitter's kept versions that may be served."""
        choices = []
        for each in versions:
            try:
                head = verify_head(self.keyring, self._name, each.head)
            except TrustError:
                continue
            pointer = head.vouches_for(each.version)
            if pointer and not self.forbids(each.version, by_number=by_number):
                choices.append(Choice(head, pointer))
        return choices

    def _even_if_expired(self, envelope: Envelope, ledger: Ledger) -> TrustedHead | None:
        try:
            return judge_head(self.keyring, self._name, envelope, ledger, None)
        except TrustError:
            return None


class Choices:
    """What one head lets this receiver serve, best first, and how each has fared."""

    def __init__(
        self, head: TrustedHead | None, ranked: list[Choice], canary: Choice | None = None
    ) -> None:
        self.head = head
        self.ranked = ranked
        self.canary = canary
        """The one that is to take a share of the requests."""
        self.may_have_more = head is not None and head.stable is not None
        """Whether the transmitter has yet to be asked for the versions that the head leaves out."""
        self._refusals: dict[str, EpaupError] = {}
        self._failed: set[str] = set()

    @classmethod
    def of(cls, head: TrustedHead, receiver_id: str, before: "Choices") -> "Choices":
        """The assigned release; for a canary, then the stable one; then the fallback."""
        choices = cls(head, [])
        named = (head.assigned(receiver_id), head.stable, head.fallback)
        choices.add(Choice(head, pointer) for pointer in named if pointer)
        if head.canary and head.body.canary_of_requests:
            choices.canary = Choice(head, head.canary)
        for choice in before.ranked:
            if isinstance(refusal := before.refusal(choice.pointer), BaseMismatchError):
                choices.refuse(choice.pointer, refusal)
        return choices

    @property
    def open(self) -> list[Choice]:
        """Those that have not been refused."""
        return [choice for choice in self.ranked if not self.refusal(choice.pointer)]

    @property
    def wanted(self) -> list[Choice]:
        """The best that has not been refused, and then the canary."""
        if self.canary and not self.refusal(self.canary.pointer):
            return [*self.open[:1], self.canary]
        return self.open[:1]

    @property
    def must_look_further(self) -> bool:
        return self.may_have_more and not self.open

    def add(self, choices: Iterable[Choice]) -> None:
        for choice in choices:
            if all(choice.pointer != known.pointer for known in self.ranked):
                self.ranked.append(choice)

    def any_that_works(self) -> Choice | None:
        """For when nothing serves: one that has failed lets the others have a turn."""
        untried = [choice for choice in self.open if choice.pointer.record not in self._failed]
        return next(iter(untried or self.open), None)

    def refusal(self, pointer: Pointer) -> EpaupError | None:
        return self._refusals.get(pointer.record)

    def refusals(self) -> dict[int, EpaupError]:
        """By version: the assigned release's first, and the canary's last."""
        named = [*self.ranked, self.canary] if self.canary else self.ranked
        found = {choice.pointer.version: self.refusal(choice.pointer) for choice in named}
        return {version: error for version, error in found.items() if error}

    def refuse(self, pointer: Pointer, error: EpaupError) -> None:
        self._refusals[pointer.record] = error.with_traceback(None)

    def note_failure(self, pointer: Pointer) -> None:
        self._failed.add(pointer.record)
        if all(choice.pointer.record in self._failed for choice in self.open):
            self._failed.clear()

    def forgive(self) -> None:
        self._refusals.clear()
