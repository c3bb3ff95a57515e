"""Signing every name again, after a fleet's catalog has gone back in time.

Trainers and `pull` users report nothing, so no one knows how far each name got. The new heads are
numbered by the clock, which is above them all. Receivers are not believed either: they show the
signed heads and keyrings that they accepted.
"""

from __future__ import annotations

import contextlib
import logging
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from epaup.errors import TrustError
from epaup.names import digest_of
from epaup.store import Store
from epaup.trust.dsse import public_bytes
from epaup.trust.invite import anchor_of
from epaup.trust.rules import TrustedHead, TrustedKeyring, accept_keyring, open_keyring, verify_head
from epaup_proto.v1.transmitter_pb2 import FleetStatus
from epaup_proto.v1.trust_pb2 import Action, Ledger
from epaup_tx.heads.next_head import CurrentHead, Target, current_head, sequence_above
from epaup_tx.heads.session import Session, Signer
from epaup_tx.heads.versions import best_before, trusted_versions
from epaup_tx.storage.catalog import writing
from epaup_tx.storage.restores import witnessed_writing
from epaup_tx.storage.withdrawals import Withdrawals

if TYPE_CHECKING:
    from epaup_tx.storage.repository import Repository

log = logging.getLogger("epaup.admin")

_FRESH_SECONDS = 600  # A name that was recovered this lately is left alone by a second run.


@dataclass(frozen=True)
class Recovered:
    name: str
    sequence: int
    """Of the head that was signed."""
    version: int | None
    """What the fleet runs from now on: the catalog's."""
    lost_version: int | None
    """What it is known to have reached."""


def recover(signer: Signer) -> list[Recovered]:
    repository = signer.locator.repository()
    store = signer.store()
    status = repository.status("")
    keyring = accept_keyring(anchor_of(signer.locator.invite()), status.state.keyrings)
    with witnessed_writing(repository.database) as catalog:
        for missed in _missed_keyrings(keyring, status, store):
            catalog.add_keyring(missed, missed.root != keyring.root)
            keyring = missed
        names = {named.name for named in catalog.current(["*"], with_deleted=True)}
    shown = _highest_heads(keyring, status, store)
    keyid = digest_of(public_bytes(signer.key))
    recovered = []
    for name in sorted(names | shown.keys()):
        if not keyring.allows(keyid, name):
            log.warning("this key may not sign %r: run recover again with a --key that may", name)
            continue
        # With no memory, since this account too may be ahead of the catalog.
        current = current_head(keyring, name, repository.prepare(name), Ledger())
        if _needs_recovery(current, shown.get(name)):
            session = signer.unlocked_session(name)
            recovered.append(_sign_above(session, repository, current, shown.get(name)))
    with writing(repository.database) as catalog:
        catalog.mark_recovered()
    return recovered


def _needs_recovery(current: CurrentHead, shown: TrustedHead | None) -> bool:
    head = current.head
    if head is None or current.may_be_behind:
        return True
    if shown and shown.body.sequence >= head.body.sequence and shown.digest != head.digest:
        return True
    is_recovery = head.body.action in (Action.ACTION_RECOVER, Action.ACTION_DELETE)
    is_fresh = head.body.sequence > 1000 * (time.time() - _FRESH_SECONDS)
    return not (is_recovery and is_fresh)


def _sign_above(
    session: Session, repository: Repository, current: CurrentHead, shown: TrustedHead | None
) -> Recovered:
    reached = max(current.next_sequence - 1, shown.body.sequence if shown else 0)
    current = replace(current, next_sequence=sequence_above(reached))
    ahead = shown if shown and shown.body.sequence > current.claimed.sequence else None
    if ahead:
        withdrawals = Withdrawals.of(current.withdrawals.message(), ahead.body)
        current = replace(current, withdrawals=withdrawals)
    session.build_on(current)
    last = ahead or current.head or shown
    if last and last.has_deleted(current.claimed.sequence):
        target = Target(None, action=Action.ACTION_DELETE)
    else:
        target = replace(_still_in_service(repository, current), action=Action.ACTION_RECOVER)
    head = session.sign(target)
    session.commit(head)
    furthest = max(filter(None, [shown, current.head]), key=_sequence_of, default=head)
    return Recovered(
        name=current.name,
        sequence=head.body.sequence,
        version=head.body.stable.version or None,
        lost_version=furthest.body.stable.version or None,
    )


def _sequence_of(head: TrustedHead) -> int:
    return head.body.sequence


def _still_in_service(repository: Repository, current: CurrentHead) -> Target:
    """The catalog's target, without what has been revoked, rolled back or retired since."""
    if current.head is None or current.head.stable is None:
        return Target(None)
    offered = repository.versions(current.name).versions
    trusted = trusted_versions(current.keyring, current.name, offered)
    stable = current.head.stable.version
    if all(version.number != stable for version in trusted):
        return Target(None)
    undone = current.withdrawals
    usable = [v for v in trusted if not undone.covers(v.number) and v.number >= undone.retired_at]
    pointers = [version.pointer for version in usable]
    if all(pointer in pointers for pointer in current.head.pointers):
        return current.target
    if current.head.stable in pointers:
        return current.without_canary
    earlier = best_before(usable, stable)
    if not earlier:
        return Target(None)
    return replace(current.without_canary, stable=earlier[0].pointer, labels=earlier[0].labels)


def _missed_keyrings(
    known: TrustedKeyring, status: FleetStatus, store: Store
) -> list[TrustedKeyring]:
    """Those that the catalog has lost, oldest first, so that a revoked key stays revoked."""
    lines = [receiver.keyring for receiver in status.receivers]
    own = store.keyring()
    if own:
        lines.append(own.line)
    found = [known]
    for line in lines:
        with contextlib.suppress(TrustError):
            for envelope in line.keyrings:
                if open_keyring(envelope).version > found[-1].version:
                    found.append(accept_keyring(found[-1], [envelope]))
    return found[1:]


def _highest_heads(
    keyring: TrustedKeyring, status: FleetStatus, store: Store
) -> dict[str, TrustedHead]:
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
