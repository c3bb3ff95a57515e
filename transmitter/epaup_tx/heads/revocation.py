"""Signing heads anew when a key is revoked, so that every receiver ends up running the same."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from epaup.errors import InputError
from epaup.names import digest_of
from epaup.status import inspect_head
from epaup.trust.dsse import public_bytes
from epaup.trust.rules import TrustedHead, TrustedKeyring
from epaup_proto.v1.release_pb2 import Pointer
from epaup_proto.v1.trust_pb2 import Action, Head
from epaup_tx.heads.next_head import CurrentHead, Target, is_exhausted
from epaup_tx.heads.session import Session, Signer
from epaup_tx.heads.versions import KeptVersion, best_before
from epaup_tx.storage.catalog import Catalog, reading

if TYPE_CHECKING:
    from epaup_tx.storage.repository import Repository

log = logging.getLogger("epaup.admin")


@dataclass(frozen=True)
class Involvement:
    """A name whose current head a key signed, or names a version that the key answers for."""

    name: str
    signed_the_head: bool
    is_serving: bool
    """Whether the name is in service by this key's head, or with a release of this key's."""


@dataclass(frozen=True)
class _Replacement:
    target: Target
    fallbacks: Sequence[KeptVersion] = ()

    def commit(self, session: Session) -> None:
        session.build_on(replace(session.current, fallbacks=self.fallbacks))
        session.commit(session.sign(self.target))


def involvements(repository: Repository, keyring: TrustedKeyring, keyid: str) -> list[Involvement]:
    found = []
    with reading(repository.database) as catalog:
        theirs = catalog.versions.signed_by(keyid)
        for named in catalog.current(["*"], with_deleted=True):
            head, _ = inspect_head(keyring, named)
            if head is None:
                continue
            name = named.name
            signed_the_head = head.keyid == keyid
            is_serving = any(
                signed_the_head or (name, p.version) in theirs or _is_forged(catalog, name, p)
                for p in head.pointers
            )
            is_fallback = (name, head.body.fallback.version) in theirs
            if is_fallback and not is_serving:
                stable = catalog.versions.find(name, head.body.stable.version)
                is_serving = stable is not None and stable.refused
            if signed_the_head or is_serving or is_fallback:
                found.append(Involvement(name, signed_the_head, is_serving))
    return found


def _is_forged(catalog: Catalog, name: str, pointer: Pointer) -> bool:
    """Whether no key answers for this release under this number."""
    found = catalog.versions.find(name, pointer.version)
    listed = Head.FromString(found.head.payload if found else b"")
    return pointer not in (listed.stable, listed.canary)


def revoke(
    signer: Signer,
    keyring: TrustedKeyring,
    keyid: str,
    resign: bool,
    remove_key: Callable[[], None],
) -> list[str]:
    """Sign anew around `remove_key`. Gives the names that the key was serving.

    With `resign`, the signer answers for the key's releases that are in service. Otherwise they
    are dropped.
    """
    involved = involvements(signer.locator.repository(), keyring, keyid)
    own_keyid = digest_of(public_bytes(signer.key)) if signer.has_key() else keyid
    unsigned = [i for i in involved if own_keyid == keyid or not keyring.allows(own_keyid, i.name)]
    # The key's own heads lapse with it. Those of other keys that carry its releases do not.
    needed = [i.name for i in unsigned if resign or not i.signed_the_head]
    if needed:
        raise InputError(
            f"{', '.join(needed)} must be signed again, by a key other than the one to revoke",
            "make and enrol another for those names, and give it with --key",
        )
    postponed = {}
    for name in [i.name for i in involved if i not in unsigned]:
        session = signer.unlocked_session(name)
        head = session.current.head
        if head is None:
            continue
        replacement = _replacement(session, head, keyid, resign)
        # Signed first, so that no receiver has a gap. But a sequence that the key has exhausted
        # is undone only once the key has gone.
        if head.keyid == keyid and is_exhausted(head.body.sequence):
            postponed[name] = replacement
        else:
            replacement.commit(session)
    remove_key()
    for name, replacement in postponed.items():
        replacement.commit(signer.unlocked_session(name))
    if not resign and own_keyid != keyid:
        _drop_late_fallbacks(signer, keyring, keyid, own_keyid)
    if unsigned:
        log.warning(
            "no other key was at hand, so these names have no valid head, and receivers may "
            "differ on them: %s. Publish, roll back or retire each with another key",
            ", ".join(i.name for i in unsigned),
        )
    return [i.name for i in involved if i.is_serving]


def _drop_late_fallbacks(signer: Signer, keyring: TrustedKeyring, keyid: str, own: str) -> None:
    """A publish that came just before the key went may have named its release as a fallback."""
    for late in involvements(signer.locator.repository(), keyring, keyid):
        if late.signed_the_head or not keyring.allows(own, late.name):
            continue
        session = signer.unlocked_session(late.name)
        if session.current.head:
            _replacement(session, session.current.head, keyid, resign=False).commit(session)


def _replacement(session: Session, head: TrustedHead, keyid: str, resign: bool) -> _Replacement:
    if head.is_deletion:
        return _Replacement(Target(None, action=Action.ACTION_DELETE))
    current = session.current
    _, kept = session.versions()
    others = [version for version in kept if version.head.keyid != keyid]
    stable_ran = any(v.pointer == head.stable and v.reported.ran for v in kept)
    fallbacks = best_before([v for v in others if not v.reported.retired], math.inf)
    if resign:
        theirs = {version.number for version in kept if version.head.keyid == keyid}
        vouched = [pointer.version for pointer in head.pointers if pointer.version in theirs]
        target = replace(current.target, vouched=vouched)
        if not stable_ran:  # Then it is the fallback that is in service.
            fallbacks[:0] = [version for version in current.fallbacks if version.reported.ran]
    else:
        target = _only_others(current, head, others, stable_ran)
        if head.keyid == keyid:
            target = replace(target, lifetime=None)  # A thief may have chosen it.
        if target.stable and target.stable != head.stable:
            fallbacks = [v for v in fallbacks if v.number < target.stable.version]
    return _Replacement(replace(target, action=Action.ACTION_RESIGN), fallbacks)


def _only_others(
    current: CurrentHead, head: TrustedHead, others: Sequence[KeptVersion], stable_ran: bool
) -> Target:
    """What stays in service. The head may be a thief's, so its pointers and labels are not believed."""
    stable = next((version for version in others if version.pointer == head.stable), None)
    canary = next((version for version in others if version.pointer == head.canary), None)
    if stable and canary:
        return replace(current.target, labels=stable.labels, canary_labels=canary.labels)
    if stable is None and not stable_ran:
        stable = next((version for version in others if version.pointer == head.fallback), None)
    if stable is None:
        return Target(None)
    return Target(stable.pointer, lifetime=current.without_canary.lifetime, labels=stable.labels)
