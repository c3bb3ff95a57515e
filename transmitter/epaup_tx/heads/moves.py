"""Heads that name releases which already exist: rollback, promotion and retirement."""

from collections.abc import Callable

from epaup.client import HISTORY_DEPTH, find_version, verified_heads
from epaup.errors import InputError, NotFoundError
from epaup.names import check_name
from epaup.status import NameStatus, ReceiverInfo, describe_head
from epaup.system.progress import silent
from epaup_tx.heads.next_head import Target, rollback_target
from epaup_tx.heads.session import Session, Signer
from epaup_tx.heads.waiting import wait_for_fleet


def move_head(
    signer: Signer, name: str, choose: Callable[[Session], Target], wait: bool, timeout: float
) -> NameStatus:
    """Sign one head. If another got there first, the choice may no longer hold, so this fails."""
    with signer.session(check_name(name)) as session:
        if not session.current.previous:
            raise NotFoundError(f"nothing is published as {name!r}", "see `epaup-tx list`")
        head = session.sign(choose(session))
        followers = session.commit(head)
        session.store.collect(name, head.pointers)
    receivers: tuple[ReceiverInfo, ...] = ()
    if wait:
        receivers = wait_for_fleet(signer.locator.origin(), head, followers, timeout, silent)
    return NameStatus(**vars(describe_head(session.current.keyring, head)), receivers=receivers)


def rolled_back(session: Session, to: int | None) -> Target:
    name, current = session.name, session.current
    history = session.locator.origin().history(name, HISTORY_DEPTH)
    if to is None:
        pointer = rollback_target(current, verified_heads(current.keyring, history, name))
    else:
        _, pointer = find_version(current.keyring, history, name, to)
    return Target(pointer, lifetime=current.target.lifetime)


def promoted(session: Session) -> Target:
    now = session.current.target
    if now.canary is None:
        raise InputError(
            f"{session.name!r} has no canary to promote", "publish one with --canary 10%"
        )
    return Target(now.canary, lifetime=now.lifetime)


def retired(session: Session) -> Target:
    return Target(None)
