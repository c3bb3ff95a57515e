"""Heads that bring no new release: rollback, promotion, retirement and deletion. And pins."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from epaup.errors import ConflictError, EpaupError, InputError, NotFoundError
from epaup.formats.release import open_release
from epaup.names import check_name, split_version
from epaup.status import NameStatus, ReceiverInfo, describe_head
from epaup.system.progress import silent
from epaup.system.retry import retry
from epaup.trust.labels import check_text
from epaup_proto.v1.release_pb2 import Base
from epaup_proto.v1.transmitter_pb2 import PinRequest
from epaup_proto.v1.trust_pb2 import Action
from epaup_tx.heads.next_head import CurrentHead, Target
from epaup_tx.heads.session import RETRY_SECONDS, Session, Signer, unless_full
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
    with contextlib.suppress(ConflictError), unless_full(), signer.session(name, timeout=0):
        session.store.collect(name, head.pointers)
    receivers: tuple[ReceiverInfo, ...] = ()
    if wait:
        receivers = wait_for_fleet(signer.locator.origin(), head, followers, timeout, silent)
    return NameStatus(**vars(describe_head(current.keyring, head)), receivers=receivers)


def rolled_back(session: Session, to: int | None) -> Target:
    current = session.current
    _, kept = session.versions()
    chosen = _version_before(session, kept) if to is None else find_version(kept, current.name, to)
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


def set_pin(signer: Signer, name_at_version: str, pinned: bool, by_gateway: bool = False) -> None:
    name, version = split_version(name_at_version)
    if version is None:
        raise InputError(f"{name!r} names no version", "write it as NAME@3")
    request = PinRequest(name=name, version=version, pinned=pinned, by_gateway=by_gateway)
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


def _version_before(session: Session, kept: Sequence[KeptVersion]) -> KeptVersion:
    """The stable version under a canary, or else the last one that really ran."""
    head = session.current.head
    number = head.stable.version if head and head.stable else math.inf
    stable = next((version for version in kept if version.number == number), None)
    if stable and head and head.canary:
        return stable
    earlier = best_before(kept, number)
    if not earlier:
        raise NotFoundError(
            f"{session.name!r} has no earlier version to roll back to",
            "name one with --to, or retire it",
        )
    if stable and earlier[1:]:
        with contextlib.suppress(EpaupError):  # A record that cannot be read stops no rollback.
            return _for_the_same_base(session, stable, earlier) or earlier[0]
    return earlier[0]


def _for_the_same_base(
    session: Session, stable: KeptVersion, earlier: Sequence[KeptVersion]
) -> KeptVersion | None:
    """Other bases' versions are passed over, and so withdrawn, only if no receiver runs them."""
    origin = session.locator.origin()

    def base(version: KeptVersion) -> Base:
        pointer = version.pointer
        record = origin.record(session.name, pointer.record)
        return open_release(session.name, pointer, record).manifest.base

    ours = base(stable)
    as_good = (version for version in earlier if version.reported.ran == earlier[0].reported.ran)
    same = next((version for version in as_good if not _is_another(ours, base(version))), None)
    if same is None or same is earlier[0]:
        return same
    receivers = [r for r in origin.status(session.name).receivers if not r.has_stopped]
    running = {aged.report.live.version for receiver in receivers for aged in receiver.reports}
    return None if any(same.number < version < stable.number for version in running) else same


def _is_another(one: Base, other: Base) -> bool:
    """For certain. One model can be in two folders, or be sampled in two precisions."""
    are_sampled = bool(one.samples and other.samples)
    return are_sampled and one.samples != other.samples and one.name != other.name
