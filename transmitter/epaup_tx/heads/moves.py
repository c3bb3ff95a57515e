"""Heads that bring no new release: rollback, promotion, retirement and deletion. And pins."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from epaup.errors import ConflictError, InputError, NotFoundError
from epaup.names import check_name, split_version
from epaup.status import NameStatus, ReceiverInfo, describe_head
from epaup.system.progress import silent
from epaup.system.retry import retry
from epaup.trust.labels import check_text
from epaup_proto.v1.transmitter_pb2 import PinRequest
from epaup_proto.v1.trust_pb2 import Action
from epaup_tx.heads.next_head import CurrentHead, Target
from epaup_tx.heads.session import RETRY_SECONDS, Session, Signer
from epaup_tx.heads.versions import (
    KeptVersion,
    VersionInfo,
    best_before,
    describe_version,
    find_version,
)
from epaup_tx.heads.waiting import wait_for_fleet


def move_head(
    signer: Signer,
    name: str,
    choose: Callable[[Session], Target],
    wait: bool,
    timeout: float,
    reason: str = "",
) -> NameStatus:
    """Sign one head. If another got there first, the choice may no longer hold, so this fails."""
    check_text("the reason", reason)
    session = signer.unlocked_session(check_name(name))
    current = session.current
    if not current.previous or (current.head and current.head.is_deletion):
        raise NotFoundError(f"nothing is published as {name!r}", "see `epaup-tx list`")
    head = session.sign(replace(choose(session), reason=reason))
    followers = session.commit(head)
    # If a publish has this account's copy of the releases, it tidies them itself.
    with contextlib.suppress(ConflictError), signer.session(name, timeout=0):
        session.store.collect(name, head.pointers)
    receivers: tuple[ReceiverInfo, ...] = ()
    if wait:
        receivers = wait_for_fleet(signer.locator.origin(), head, followers, timeout, silent)
    return NameStatus(**vars(describe_head(current.keyring, head)), receivers=receivers)


def rolled_back(session: Session, to: int | None) -> Target:
    current = session.current
    _, kept = session.versions()
    chosen = _version_before(current, kept) if to is None else find_version(kept, current.name, to)
    fallbacks = [v for v in best_before(kept, chosen.number) if not v.reported.retired]
    _check_fleet_survives(current, chosen, fallbacks)
    session.build_on(replace(current, fallbacks=fallbacks))
    return Target(
        chosen.pointer,
        lifetime=current.without_canary.lifetime,
        labels=chosen.labels,
        action=Action.ACTION_ROLLBACK,
    )


def promoted(session: Session) -> Target:
    now = session.current.target
    if now.canary is None:
        raise InputError(
            f"{session.name!r} has no canary to promote", "publish one with --canary 10%"
        )
    return Target(
        now.canary, lifetime=now.lifetime, labels=now.canary_labels, action=Action.ACTION_PROMOTE
    )


def retired(session: Session) -> Target:
    return Target(None, action=Action.ACTION_RETIRE)


def deleted(session: Session) -> Target:
    return Target(None, action=Action.ACTION_DELETE)


def list_versions(signer: Signer, name: str) -> list[VersionInfo]:
    keyring, kept = signer.unlocked_session(check_name(name)).versions()
    return [describe_version(keyring, version) for version in kept]


def set_pin(signer: Signer, name_at_version: str, pinned: bool) -> None:
    name, version = split_version(name_at_version)
    if version is None:
        raise InputError(f"{name!r} names no version", "write it as NAME@3")
    request = PinRequest(name=name, version=version, pinned=pinned)
    retry(lambda: signer.locator.origin().pin(request), RETRY_SECONDS)


def _check_fleet_survives(
    current: CurrentHead, chosen: KeptVersion, fallbacks: Sequence[KeptVersion]
) -> None:
    """A rollback withdraws what is newer at once, whether or not its own version will run."""
    if not chosen.reported.refused or any(v.reported.ran for v in [chosen, *fallbacks]):
        return
    if any(v.reported.ran and v.number > chosen.number for v in current.fallbacks):
        label = f"{current.name}@{chosen.number}"
        raise InputError(
            f"{label} was refused and never ran, so going back to it could leave nothing to serve",
            f"try it with `epaup-tx publish {label} --name {current.name} --wait`, "
            "which leaves what runs if it is refused again",
        )


def _version_before(current: CurrentHead, kept: Sequence[KeptVersion]) -> KeptVersion:
    """The stable version under a canary, or else the last one that really ran."""
    number = math.inf
    if current.head and current.head.stable:
        number = current.head.stable.version
        stable = next((version for version in kept if version.number == number), None)
        if stable and current.head.canary:
            return stable
    earlier = best_before(kept, number)
    if not earlier:
        raise NotFoundError(
            f"{current.name!r} has no earlier version to roll back to",
            "name one with --to, or retire it",
        )
    return earlier[0]
