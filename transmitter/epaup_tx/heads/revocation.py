"""Signing heads anew before a key is revoked, so that nothing of that key's lives on by accident."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from epaup.status import inspect_head
from epaup.trust.rules import TrustedHead, TrustedKeyring
from epaup_proto.v1.trust_pb2 import Action
from epaup_tx.heads.next_head import Target
from epaup_tx.heads.session import Session
from epaup_tx.heads.versions import best_before
from epaup_tx.storage.catalog import reading

if TYPE_CHECKING:
    from epaup_tx.storage.repository import Repository


@dataclass(frozen=True)
class Involvement:
    """What a key has to do with one name's current head."""

    head: TrustedHead
    keyid: str
    introduced: frozenset[int]
    """Those of the head's versions, its fallback included, that the key answers for."""

    @property
    def name(self) -> str:
        return self.head.body.name

    @property
    def is_serving(self) -> bool:
        """Whether the name is in service by this key's head, or with a release of this key's."""
        if self.head.stable is None:
            return False
        versions = {pointer.version for pointer in self.head.pointers}
        return self.head.keyid == self.keyid or bool(versions & self.introduced)

    def needs_a_head(self, resign: bool) -> bool:
        """The key's own heads lapse with it. Those of other keys that carry its releases do not."""
        return resign or self.head.keyid != self.keyid


def involvements(repository: Repository, keyring: TrustedKeyring, keyid: str) -> list[Involvement]:
    with reading(repository.database) as catalog:
        heads = catalog.current(["*"], with_deleted=True)
        signed = catalog.versions.signed_by(keyid)
    found = []
    for named in heads:
        head, _ = inspect_head(keyring, named)
        if head is None:
            continue
        versions = [head.body.stable.version, head.body.canary.version, head.body.fallback.version]
        introduced = frozenset(v for v in versions if (named.name, v) in signed)
        if introduced or head.keyid == keyid:
            found.append(Involvement(head, keyid, introduced))
    return found


def sign_anew(session: Session, keyid: str, *, resign: bool) -> None:
    """With `resign`, answer for the key's releases that are in service. Otherwise drop them."""
    current = session.current
    if current.head is None:
        return
    if current.head.is_deletion:
        session.commit(session.sign(Target(None, action=Action.ACTION_DELETE)))
        return
    _, kept = session.versions()
    theirs = {version.number for version in kept if version.head.keyid == keyid}
    target = current.target
    others = [v for v in kept if v.number not in theirs and not v.reported.retired]
    fallbacks = best_before(others, math.inf)
    if resign:
        vouched = [p.version for p in current.head.pointers if p.version in theirs]
        target = replace(target, vouched=vouched)
        # While the stable version is refused, it is the fallback that is in service.
        if any(v.pointer == target.stable and not v.reported.ran for v in kept):
            fallbacks[:0] = [v for v in current.fallbacks if v.reported.ran]
    else:
        target = without(target, theirs)
    session.build_on(replace(current, fallbacks=fallbacks))
    session.commit(session.sign(replace(target, action=Action.ACTION_RESIGN)))


def without(target: Target, versions: Collection[int]) -> Target:
    """The target with these versions taken out of service."""
    if target.stable is None or target.stable.version in versions:
        return Target(None)
    if target.canary and target.canary.version in versions:
        return replace(target, canary=None, canary_share=0.0, canary_labels={})
    return target
