"""Uploading a packed release, and committing the head that introduces it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from epaup.errors import ConflictError, InputError
from epaup.formats.release import Release, open_release
from epaup.names import digest_of
from epaup.system.progress import Progress
from epaup.system.retry import retry
from epaup.trust.rules import TrustedHead
from epaup_proto.v1.release_pb2 import Pointer, Record
from epaup_proto.v1.trust_pb2 import Action
from epaup_tx.heads.next_head import CurrentHead, Target
from epaup_tx.heads.session import Session

if TYPE_CHECKING:
    from epaup_tx.heads.drafting import DraftSender
    from epaup_tx.pack.packer import Packed

_RACE_SECONDS = 30


@dataclass(frozen=True)
class Rollout:
    """Which receivers get a release, for how long they may accept it, and what is said of it."""

    canary_share: float | None = None
    canary_of_requests: bool = False
    lifetime: float | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    reason: str = ""

    def target(self, current: CurrentHead, pointer: Pointer, labels: Mapping[str, str]) -> Target:
        whole_fleet = Target(pointer, lifetime=self.lifetime, labels=labels, reason=self.reason)
        now = current.target
        if self.canary_share is None or now.stable == pointer:
            return whole_fleet
        if now.stable is None:
            raise InputError(
                f"{current.name!r} has no stable version for the rest of the fleet to run",
                "publish the first version without --canary",
            )
        return replace(
            whole_fleet,
            stable=now.stable,
            labels=now.labels,
            canary=pointer,
            canary_labels=labels,
            canary_share=self.canary_share,
            canary_of_requests=self.canary_of_requests,
            action=Action.ACTION_CANARY,
        )


@dataclass(frozen=True)
class Committed:
    head: TrustedHead
    release: Release
    followers: list[str]
    unchanged: bool
    """The current head already said this, so no new one was signed."""
    is_held: bool
    """The stable version had these very files, so a receiver that runs it fetches no weights."""


def commit_release(
    session: Session,
    packed: Packed,
    known: Sequence[Release],
    rollout: Rollout,
    draft: DraftSender,
    progress: Progress,
) -> Committed:
    """Upload the blobs, then commit a head. `known` are the releases that the current one names.

    Content that is one of those keeps its version, unless it has new labels. Then it becomes a new
    version over the same blobs. Raises NotFoundError if a blob that it builds on is damaged.
    """
    # Refuse a canary with no stable version before uploading.
    rollout.target(session.current, Pointer(), {})
    commit = functools.partial(_commit_once, session, packed, list(known), rollout, draft)
    if _same_content(known, packed, rollout) is None:
        for place, blob in enumerate(packed.blobs):
            if not draft.carries(blob):
                progress("uploading", place, len(packed.blobs))
                session.upload(packed.record.recipes[place], blob)
        draft.drain()
        if rollout.lifetime:  # On a slow link, a head could expire behind the last frames.
            draft.finish(None)
    # Losing a race to another publisher costs only a new signature, since the deltas still hold.
    return retry(
        commit,
        _RACE_SECONDS,
        on=ConflictError,
        longest_pause=0.05,
        before_pause=lambda _: session.build_on(None),
    )


def _commit_once(
    session: Session, packed: Packed, known: Sequence[Release], rollout: Rollout, draft: DraftSender
) -> Committed:
    current = session.current
    same = _same_content(known, packed, rollout)
    if same and _keeps_its_version(same, current, rollout):
        release = same
        record = b""
    else:
        record = _labelled(same.record if same else packed.record, rollout.labels)
        pointer = Pointer(
            release=packed.digest, record=digest_of(record), version=current.next_sequence
        )
        release = open_release(session.name, pointer, record)
    target = rollout.target(current, release.pointer, dict(release.record.labels))
    if same and current.head:
        # Publishing the same again is how a user asks for a repair, so its blobs are read.
        followers = session.commit(current.head, verify=True)
        if target == current.target and not target.lifetime and not current.may_be_behind:
            return Committed(current.head, release, followers, unchanged=True, is_held=True)
    head = session.sign(target)
    stable = current.target.stable
    is_held = stable is not None and stable.release == release.digest
    if same or not packed.record.draft:
        draft.close()
    followers = session.commit(head, record, first_try=draft.finish)
    return Committed(head, release, followers, unchanged=False, is_held=is_held)


def _same_content(known: Sequence[Release], packed: Packed, rollout: Rollout) -> Release | None:
    """The stable release and the canary may differ only in their labels."""
    same = [release for release in known if release.digest == packed.digest]
    same_labels = [release for release in same if dict(release.record.labels) == rollout.labels]
    return next(iter(same_labels or same), None)


def _keeps_its_version(same: Release, current: CurrentHead, rollout: Rollout) -> bool:
    # After a lost race the head may no longer name it: it may even have been deleted or revoked.
    if current.head is None or same.pointer not in current.head.pointers:
        return False
    return not rollout.labels or dict(same.record.labels) == rollout.labels


def _labelled(record: Record, labels: Mapping[str, str]) -> bytes:
    copy = Record()
    copy.CopyFrom(record)
    if labels:
        copy.labels.clear()
        copy.labels.update(labels)
    return copy.SerializeToString(deterministic=True)
