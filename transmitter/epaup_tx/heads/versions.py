"""The versions of a name that the transmitter keeps, as far as a signature bears them out."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from epaup.errors import NotFoundError, TrustError
from epaup.names import is_name
from epaup.status import describe_head
from epaup.trust.rules import TrustedHead, TrustedKeyring, verify_head
from epaup_proto.v1.release_pb2 import Pointer
from epaup_proto.v1.transmitter_pb2 import Version


@dataclass(frozen=True)
class KeptVersion:
    """A version that a key which is still enrolled answers for."""

    pointer: Pointer
    head: TrustedHead
    reported: Version
    """What the transmitter says of it, such as whether it ran. None of that is signed."""

    @property
    def number(self) -> int:
        return self.pointer.version

    @property
    def labels(self) -> dict[str, str]:
        return self.head.labels_of(self.pointer)


@dataclass(frozen=True)
class VersionInfo:
    name: str
    version: int
    digest: str
    labels: dict[str, str] = field(hash=False)
    signed_by: str | None
    signed_at: str | None
    ran: bool
    """Whether a receiver has said that it runs it."""
    refused: bool
    pinned: bool
    loaded: bool = False
    """Whether a trainer has it loaded at a gateway, which keeps it as a pin does."""


def is_version(source: str) -> bool:
    """Whether a source to publish is NAME@VERSION. A folder of that name comes first."""
    found = re.fullmatch(r"(.+)@[0-9]{1,16}", source)
    return found is not None and is_name(found[1]) and not Path(source).exists()


def trusted_versions(
    keyring: TrustedKeyring, name: str, offered: Iterable[Version]
) -> list[KeptVersion]:
    """Those that a revoked key introduced are left out."""
    kept = []
    for version in offered:
        try:
            head = verify_head(keyring, name, version.head)
        except TrustError:
            continue
        pointer = head.vouches_for(version.version)
        if pointer is not None:
            kept.append(KeptVersion(pointer, head, version))
    return kept


def find_version(kept: Iterable[KeptVersion], name: str, number: int) -> KeptVersion:
    for version in kept:
        if version.number == number:
            return version
    raise NotFoundError(
        f"{name}@{number} was never published, has been collected, or its key is revoked",
        f"see `epaup-tx versions {name}`",
    )


def best_before(kept: Iterable[KeptVersion], number: float) -> list[KeptVersion]:
    """What was stable before a version: first those that ran, then those that no one refused."""
    earlier = [v for v in kept if v.number < number and v.reported.standing]
    usable = [v for v in earlier if v.reported.ran or not v.reported.refused]
    return sorted(usable, key=lambda v: (v.reported.ran, v.number), reverse=True)


def describe_version(keyring: TrustedKeyring, version: KeptVersion) -> VersionInfo:
    head = describe_head(keyring, version.head)
    return VersionInfo(
        name=head.name,
        version=version.number,
        digest=version.pointer.release,
        labels=version.labels,
        signed_by=head.signed_by,
        signed_at=head.signed_at,
        ran=version.reported.ran,
        refused=version.reported.refused,
        pinned=version.reported.pinned,
        loaded=version.reported.loaded,
    )
