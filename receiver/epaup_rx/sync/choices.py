"""Which release a name should serve here, and which instead if it cannot."""

from dataclasses import dataclass

from epaup.errors import BaseMismatchError, EpaupError, NotFoundError, TrustError, explain
from epaup.transport.origin import find_version
from epaup.trust.rules import TrustedHead, TrustedKeyring, verify_head
from epaup_proto.v1.release_pb2 import Pointer
from epaup_rx.sync.desired import Services


@dataclass(frozen=True)
class Choice:
    """A release, and a head that names it."""

    head: TrustedHead
    pointer: Pointer


class Choices:
    """What one head lets this receiver serve, best first, and how each has fared."""

    def __init__(self, head: TrustedHead | None, ranked: list[Choice]) -> None:
        self.head = head
        self.ranked = ranked
        self._refusals: dict[str, EpaupError] = {}
        self._failed: set[str] = set()

    @classmethod
    def of(cls, head: TrustedHead, receiver_id: str) -> "Choices":
        """The assigned release; for a canary, then the stable one; then the fallback."""
        pointers: list[Pointer] = []
        for pointer in (head.assigned(receiver_id), head.stable, head.fallback):
            if pointer is not None and pointer not in pointers:
                pointers.append(pointer)
        return cls(head, [Choice(head, pointer) for pointer in pointers])

    @property
    def open(self) -> list[Choice]:
        """Those that have not been refused."""
        return [choice for choice in self.ranked if not self.refusal(choice.pointer)]

    @property
    def leave_nothing(self) -> bool:
        """Whether all are refused, and the signer knew of nothing to fall back on.

        What a receiver still serves then was retired while it was away. Format 1's heads, which
        have no action, never name a fallback.
        """
        if self.head is None or not self.head.body.action or self.head.fallback:
            return False
        return bool(self.ranked) and not self.open

    def next_try(self, *, is_serving: bool) -> Choice | None:
        """The best. But while nothing serves, one that has failed lets the others have a turn."""
        choices = self.open
        untried = [choice for choice in choices if choice.pointer.record not in self._failed]
        if untried and not is_serving:
            return untried[0]
        self._failed.clear()
        return choices[0] if choices else None

    def refusal(self, pointer: Pointer) -> EpaupError | None:
        return self._refusals.get(pointer.record)

    def first_refusal(self) -> EpaupError | None:
        """Why the assigned release is refused, if it is."""
        return self.refusal(self.ranked[0].pointer) if self.ranked else None

    def reasons(self) -> dict[int, str]:
        """Why each version that is refused was."""
        refusals = {choice.pointer.version: self.refusal(choice.pointer) for choice in self.ranked}
        return {version: error.line for version, error in refusals.items() if error}

    def is_for_other_base(self) -> bool:
        return isinstance(self.first_refusal(), BaseMismatchError)

    def refuse(self, pointer: Pointer, error: EpaupError) -> None:
        self._refusals[pointer.record] = error

    def note_failure(self, pointer: Pointer) -> None:
        self._failed.add(pointer.record)

    def forgive(self) -> None:
        self._refusals.clear()


class HeldVersion:
    """The one version that `--follow NAME@V` asks for, which only the history may still name."""

    def __init__(self, services: Services, name: str, version: int) -> None:
        self.version = version
        self.is_asking = False
        self._services = services
        self._name = name
        self._found: Choice | None = None
        self._error: EpaupError | None = None

    def known(self, keyring: TrustedKeyring, head: TrustedHead) -> Choice | None:
        """The version, if it can be found without asking the transmitter."""
        if head.stable is None:
            self._found = None
            return None
        if self._found is None or not keyring.allows(self._found.head.keyid, self._name):
            self._found = self._in_head(head) or self._in_ledger(keyring)
        return self._found

    def ask(self, keyring: TrustedKeyring, head: TrustedHead) -> None:
        """Start to look it up. Raises what the last look-up met."""
        error, self._error = self._error, None
        if error:
            raise error
        if self.version > head.body.sequence:
            raise NotFoundError(
                f"{self._name!r} has no version {self.version} yet", "publish it, or mend --follow"
            )
        if not self.is_asking:
            self.is_asking = True
            self._services.later_downloads.submit(lambda: self._look_up(keyring))

    def _in_head(self, head: TrustedHead) -> Choice | None:
        pointer = head.vouches_for(self.version)
        return Choice(head, pointer) if pointer else None

    def _in_ledger(self, keyring: TrustedKeyring) -> Choice | None:
        live = self._services.store.ledger(self._name).live
        if live.release.version != self.version:
            return None
        try:
            return Choice(verify_head(keyring, self._name, live.head), live.release)
        except TrustError:
            return None

    def _look_up(self, keyring: TrustedKeyring) -> None:
        try:
            history = self._services.origin.history(self._name, 1, self.version)
            self._found = Choice(*find_version(keyring, history, self._name, self.version))
        except Exception as error:
            self._error = explain(error)
        self.is_asking = False
        self._services.wake(self._name)
