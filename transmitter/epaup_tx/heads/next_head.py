"""A name's current head, and what the next one is to say."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass

from epaup.client import HISTORY_DEPTH, verified_heads
from epaup.errors import InputError, NotFoundError, TrustError
from epaup.limits import LIMITS
from epaup.names import digest_of
from epaup.store import Store
from epaup.transport.origin import Origin
from epaup.trust.dsse import HEAD_TYPE, PrivateKey, sign
from epaup.trust.rules import (
    RECOVER,
    Anchor,
    TrustedHead,
    TrustedKeyring,
    claimed_sequence,
    highest,
    signer,
    verify_head,
)
from epaup_proto.v1.release_pb2 import Pointer
from epaup_proto.v1.trust_pb2 import Head


@dataclass(frozen=True)
class Target:
    """What a head is to say."""

    stable: Pointer | None
    canary: Pointer | None = None
    canary_share: float = 0.0
    lifetime: float | None = None


@dataclass(frozen=True)
class CurrentHead:
    name: str
    keyring: TrustedKeyring
    previous: str
    """The digest of the transmitter's current head, verified or not. Empty for a new name."""
    head: TrustedHead | None
    """That head, unless its key has been revoked."""
    next_sequence: int

    @property
    def target(self) -> Target:
        return target_of(self.head) if self.head else Target(None)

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
            signed_at=int(now),
            expires_at=math.ceil(now + target.lifetime) if target.lifetime else 0,
        )
        return verify_head(self.keyring, self.name, sign(HEAD_TYPE, body.SerializeToString(), key))


def read_current(origin: Origin, store: Store, anchor: Anchor, name: str) -> CurrentHead:
    """The signer's own store remembers, so a transmitter cannot have it sign over an old head."""
    state = origin.state([name])
    keyring = store.accept_keyring(anchor, state.keyrings)
    floor = highest(keyring, name, store.ledger(name).floors)
    if not state.heads:
        if floor:
            raise TrustError(
                f"the transmitter has forgotten {name!r}, which was published from here", RECOVER
            )
        return CurrentHead(name, keyring, "", None, 1)
    envelope = state.heads[0].head
    if keyring.allows(signer(envelope), name):
        head = store.accept_head(keyring, name, envelope, None)
        return CurrentHead(name, keyring, head.digest, head, head.body.sequence + 1)
    known = [
        *verified_heads(keyring, origin.history(name, HISTORY_DEPTH), name),
        *filter(None, [floor]),
    ]
    # Numbering goes on from a revoked key's head, unless that key set out to exhaust it.
    claimed = claimed_sequence(envelope)
    sequences = [
        claimed if claimed < LIMITS.sequence // 2 else 0,
        *(head.body.sequence for head in known),
    ]
    return CurrentHead(name, keyring, digest_of(envelope.payload), None, max(sequences) + 1)


def target_of(head: TrustedHead) -> Target:
    body = head.body
    lifetime = max(1, body.expires_at - body.signed_at - 1) if body.expires_at else None
    return Target(head.stable, head.canary, body.canary_share, lifetime)


def target_of_publish(
    current: CurrentHead, pointer: Pointer, canary_share: float | None, lifetime: float | None
) -> Target:
    """The target of a publish. Content that the head already names keeps its version."""
    stable = current.target.stable
    if canary_share is None or (stable and stable.release == pointer.release):
        return Target(pointer, lifetime=lifetime)
    if stable is None:
        raise InputError(
            f"{current.name!r} has no stable version for the rest of the fleet to run",
            "publish the first version without --canary",
        )
    return Target(stable, pointer, canary_share, lifetime)


def rollback_target(current: CurrentHead, history: Iterable[TrustedHead]) -> Pointer:
    """The stable release under a canary, or else what was stable before this one first was."""
    now = current.target
    if now.canary is not None and now.stable is not None:
        return now.stable
    earlier = None
    for head in history:  # Newest first.
        if head.stable is not None:
            earlier = None if head.stable == now.stable else earlier or head.stable
        if earlier and (now.stable is None or head.body.sequence <= now.stable.version):
            break  # No older head can name the current release.
    if earlier is None:
        raise NotFoundError(
            f"{current.name!r} has no earlier version to roll back to",
            "name one with --to, or retire it",
        )
    return earlier
