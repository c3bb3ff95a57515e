"""A name's current head, and what the next one is to say."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from epaup.errors import TrustError
from epaup.formats.release import parse
from epaup.limits import LIMITS
from epaup.names import digest_of
from epaup.store import judge_head
from epaup.trust.dsse import HEAD_TYPE, PrivateKey, sign
from epaup.trust.rules import (
    RECOVER,
    TrustedHead,
    TrustedKeyring,
    highest,
    signer,
    verify_head,
)
from epaup_proto.v1.release_pb2 import Pointer
from epaup_proto.v1.transmitter_pb2 import Prepared
from epaup_proto.v1.trust_pb2 import Action, Head, Ledger
from epaup_tx.heads.versions import KeptVersion, trusted_versions
from epaup_tx.storage.withdrawals import Withdrawals


@dataclass(frozen=True)
class Target:
    """What a head is to say. Two are equal if they have the fleet run the same."""

    stable: Pointer | None
    canary: Pointer | None = None
    canary_share: float = 0.0
    canary_of_requests: bool = False
    lifetime: float | None = None
    labels: Mapping[str, str] = field(default_factory=dict, compare=False)
    canary_labels: Mapping[str, str] = field(default_factory=dict, compare=False)
    action: Action.ValueType = field(default=Action.ACTION_PUBLISH, compare=False)
    reason: str = field(default="", compare=False)
    vouched: Sequence[int] = field(default=(), compare=False)


@dataclass(frozen=True)
class CurrentHead:
    name: str
    keyring: TrustedKeyring
    previous: str
    """The digest of the transmitter's current head, verified or not. Empty for a new name."""
    head: TrustedHead | None
    """That head, unless its key has been revoked."""
    next_sequence: int
    fallbacks: Sequence[KeptVersion] = ()
    """The best first."""
    may_be_behind: bool = False
    """The fleet may have gone further than this head, and then does not accept it."""
    withdrawals: Withdrawals = field(default_factory=Withdrawals)
    claimed: Head = field(default_factory=Head)
    """What the transmitter's current head says, verified or not."""

    @property
    def target(self) -> Target:
        if self.head is None:
            return Target(None)
        body = self.head.body
        lifetime = None
        if body.expires_at:
            lifetime = max(1, body.expires_at - body.signed_at - 1)
        return Target(
            stable=self.head.stable,
            canary=self.head.canary,
            canary_share=body.canary_share,
            canary_of_requests=body.canary_of_requests,
            lifetime=lifetime,
            labels=dict(body.labels),
            canary_labels=dict(body.canary_labels),
        )

    @property
    def without_canary(self) -> Target:
        """The stable version alone, with the lifetime that it had before any canary."""
        now = self.target
        if self.head is None or now.canary is None:
            return now
        lifetime = self.head.body.stable_lifetime or None
        return Target(now.stable, lifetime=lifetime, labels=now.labels)

    def sign(self, target: Target, key: PrivateKey) -> TrustedHead:
        """The next head. It is checked as a receiver would, so a wrong key fails here."""
        now = time.time()
        body = Head(
            fleet=self.keyring.fleet,
            name=self.name,
            sequence=self.next_sequence,
            stable=target.stable,
            canary=target.canary,
            canary_share=target.canary_share,
            canary_of_requests=target.canary_of_requests,
            signed_at=int(now),
            expires_at=math.ceil(now + target.lifetime) if target.lifetime else 0,
            action=target.action,
            reason=target.reason,
            labels=target.labels,
            canary_labels=target.canary_labels,
            vouched=target.vouched,
        )
        if target.canary:
            body.stable_lifetime = math.ceil(self.without_canary.lifetime or 0)
        fallback = self._fallback_for(target, self.withdrawals.after(self.claimed, body))
        if fallback:
            body.fallback.CopyFrom(fallback)
        undone = self.withdrawals.after(self.claimed, body).message()
        body.withdrawn.extend(undone.withdrawn)
        body.deleted_at = undone.deleted_at
        body.retired_at = undone.retired_at
        envelope = sign(HEAD_TYPE, body.SerializeToString(deterministic=True), key)
        return verify_head(self.keyring, self.name, envelope)

    def _fallback_for(self, target: Target, withdrawals: Withdrawals) -> Pointer | None:
        if target.stable is None:
            return None
        for version in self.fallbacks:
            if withdrawals.covers(version.number):
                continue
            if target.canary or version.pointer != target.stable:
                return version.pointer
        return None


def sequence_above(sequence: int) -> int:
    """A sequence that is also above any which the catalog has lost: the time in milliseconds.

    Heads are numbered one by one and take longer than that to commit, so they never catch up.
    """
    return max(sequence + 1, time.time_ns() // 1_000_000)


def is_exhausted(sequence: int) -> bool:
    """Whether a key has set out to use up a name's sequence. No honest one gets this far."""
    return sequence >= LIMITS.sequence // 2


def current_head(
    keyring: TrustedKeyring, name: str, prepared: Prepared, memory: Ledger
) -> CurrentHead:
    """Check what the transmitter says against `memory`, so it cannot have an old head signed over."""
    floor = highest(keyring, name, memory.floors)
    reached = floor.body.sequence if floor else 0
    may_be_behind = prepared.may_be_behind
    head = None
    previous = ""
    claimed = Head()
    if prepared.state.heads:
        envelope = prepared.state.heads[0].head
        previous = digest_of(envelope.payload)
        claimed = parse(Head, envelope.payload)
        if keyring.allows(signer(envelope), name):
            head = judge_head(keyring, name, envelope, memory, None)
        # Numbering goes on from a revoked key's head too, unless that key set out to exhaust it.
        if head or not is_exhausted(claimed.sequence):
            reached = max(reached, claimed.sequence)
        else:
            may_be_behind = True
    elif floor and prepared.recovered:
        may_be_behind = True
    elif floor:
        raise TrustError(
            f"the transmitter has forgotten {name!r}, which was published from here", RECOVER
        )
    return CurrentHead(
        name=name,
        keyring=keyring,
        previous=previous,
        head=head,
        next_sequence=sequence_above(reached) if may_be_behind else reached + 1,
        fallbacks=trusted_versions(keyring, name, prepared.fallbacks),
        may_be_behind=may_be_behind,
        withdrawals=Withdrawals.of(prepared.undone, head.body if head else Head()),
        claimed=claimed,
    )
