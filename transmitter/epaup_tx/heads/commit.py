"""Uploading a packed release, and committing the head that introduces it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from epaup.errors import ConflictError
from epaup.formats.release import Release, open_release
from epaup.names import digest_of
from epaup.system.progress import Progress
from epaup.system.retry import retry
from epaup.trust.rules import TrustedHead
from epaup_proto.v1.release_pb2 import Pointer
from epaup_tx.heads.next_head import Target, target_of_publish
from epaup_tx.heads.session import Session

if TYPE_CHECKING:
    from epaup_tx.pack.packer import Packed

_RACE_SECONDS = 30


@dataclass(frozen=True)
class Rollout:
    """Which receivers get a release, and for how long they may accept its head."""

    canary_share: float | None = None
    lifetime: float | None = None

    def target(self, session: Session, pointer: Pointer) -> Target:
        return target_of_publish(session.current, pointer, self.canary_share, self.lifetime)


@dataclass(frozen=True)
class Committed:
    head: TrustedHead
    release: Release
    followers: list[str]
    unchanged: bool
    """The current head already said this, so no new one was signed."""


def commit_release(
    session: Session, packed: Packed, known: Sequence[Release], rollout: Rollout, progress: Progress
) -> Committed:
    """`known` are the releases that the current head names. One of them keeps its version."""
    same = next((release for release in known if release.digest == packed.digest), None)
    rollout.target(session, Pointer(release=packed.digest))  # If it is to fail, before the upload.
    record = b""
    if same is None:
        record = packed.record.SerializeToString()
        for place, blob in enumerate(packed.blobs):
            progress("uploading", place, len(packed.blobs))
            session.upload(packed.record.recipes[place], blob)
    # Losing a race to another publisher costs only a new signature, since the deltas still hold.
    return retry(
        functools.partial(_commit_once, session, packed.digest, record, same, rollout),
        _RACE_SECONDS,
        on=ConflictError,
        longest_pause=0.05,
        before_pause=lambda _: session.build_on(None),
    )


def _commit_once(
    session: Session, digest: str, record: bytes, same: Release | None, rollout: Rollout
) -> Committed:
    current = session.current
    fresh = Pointer(release=digest, record=digest_of(record), version=current.next_sequence)
    release = same or open_release(session.name, fresh, record)
    target = rollout.target(session, release.pointer)
    if current.head and target == current.target and not target.lifetime:
        return Committed(current.head, release, session.commit(current.head), unchanged=True)
    head = session.sign(target)
    if same and current.head:
        session.commit(current.head)  # Fails if its bytes have been damaged.
    sent = record if release.pointer in head.pointers else b""
    return Committed(head, release, session.commit(head, sent), unchanged=False)
