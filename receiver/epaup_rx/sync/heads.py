"""Judging the heads that are offered for one name, and remembering those that are accepted."""

import time

from epaup.errors import TrustError
from epaup.store import Store, judge_head
from epaup.trust.rules import TrustedHead, TrustedKeyring, claimed_sequence, highest
from epaup_proto.v1.trust_pb2 import Envelope


class Heads:
    def __init__(self, store: Store, name: str) -> None:
        self.newest: TrustedHead | None = None
        """The last head that was accepted, unless its key has been revoked since."""
        self.distrust: TrustError | None = None
        """Why the head on offer is not accepted."""
        self.offered_sequence = 0
        self.ahead: Envelope | None = None
        """The highest head ever accepted, if the transmitter has lost it."""
        self._store = store
        self._name = name
        self._judged: tuple[Envelope | None, int] | None = None
        self._saved: TrustedHead | None = None

    def judge(self, keyring: TrustedKeyring, offered: Envelope | None) -> None:
        """With no head on offer, the last one stands. If its key is revoked, no older one returns."""
        if self._judged == (offered, keyring.version):
            return
        ledger = self._store.ledger(self._name)
        if self.newest and not keyring.allows(self.newest.keyid, self._name):
            self.newest = None
        if self.newest and self.newest is not self._saved:
            ledger.floors.append(self.newest.envelope)  # The disk may be full.
        envelope = offered
        if envelope is None and ledger.floors:
            envelope = ledger.floors[-1]
        self.distrust = None
        self.ahead = None
        if envelope is not None:
            self.offered_sequence = claimed_sequence(envelope)
            try:
                self.newest = judge_head(keyring, self._name, envelope, ledger, time.time())
            except TrustError as error:
                self.distrust = error
        if offered is None or self.distrust:
            floor = highest(keyring, self._name, ledger.floors)
            if floor and floor.envelope != offered:
                self.ahead = floor.envelope
        self._judged = (offered, keyring.version)

    def save(self) -> None:
        if self.newest and self.newest is not self._saved:
            self._store.save_head(self.newest)
            self._saved = self.newest

    def save_again(self) -> None:
        """The ledger may have been lost."""
        self._saved = None
