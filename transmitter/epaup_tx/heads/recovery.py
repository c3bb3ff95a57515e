"""Finding out how far a fleet got, after its catalog has gone back in time.

Receivers are not believed: they show the signed heads and keyrings that they accepted.
"""

import contextlib
from dataclasses import dataclass

from epaup.errors import TrustError
from epaup.names import digest_of
from epaup.store import Store
from epaup.trust.rules import TrustedHead, TrustedKeyring, accept_keyring, open_keyring, verify_head
from epaup_proto.v1.transmitter_pb2 import FleetStatus, State
from epaup_tx.heads.next_head import CurrentHead


@dataclass(frozen=True)
class Recovered:
    name: str
    sequence: int
    """Of the head that was signed."""
    version: int | None
    """What the fleet runs from now on: the catalog's."""
    lost_version: int | None
    """What it had reached."""


def missed_keyrings(
    known: TrustedKeyring, status: FleetStatus, store: Store
) -> list[TrustedKeyring]:
    """Those that the catalog has lost, oldest first, so that a revoked key stays revoked."""
    lines = [receiver.keyring for receiver in status.receivers]
    found: list[TrustedKeyring] = []
    for line in [*lines, *(held.line for held in [store.keyring()] if held)]:
        with contextlib.suppress(TrustError):
            for envelope in line.keyrings:
                newest = found[-1] if found else known
                if open_keyring(envelope).version > newest.version:
                    found.append(accept_keyring(newest, [envelope]))
    return found


def evidence(keyring: TrustedKeyring, status: FleetStatus, store: Store) -> dict[str, TrustedHead]:
    """The highest head of each name that a receiver, or this account, has accepted."""
    shown = [
        (aged.report.name, aged.report.ahead)
        for receiver in status.receivers
        for aged in receiver.reports
        if aged.report.HasField("ahead")
    ]
    shown += [(name, floor) for name in store.names() for floor in store.ledger(name).floors]
    found: dict[str, TrustedHead] = {}
    for name, envelope in shown:
        with contextlib.suppress(TrustError):
            head = verify_head(keyring, name, envelope)
            if name not in found or head.body.sequence > found[name].body.sequence:
                found[name] = head
    return found


def current_above(
    keyring: TrustedKeyring, state: State, name: str, ahead: TrustedHead
) -> CurrentHead | None:
    """Where to sign so that the catalog's head is accepted again. None if it already is."""
    envelope = state.heads[0].head if state.heads else None
    current = None
    with contextlib.suppress(TrustError):
        current = verify_head(keyring, name, envelope) if envelope else None
    if current and (current.body.sequence > ahead.body.sequence or current.digest == ahead.digest):
        return None
    return CurrentHead(
        name,
        keyring,
        digest_of(envelope.payload) if envelope else "",
        current,
        ahead.body.sequence + 1,
    )
