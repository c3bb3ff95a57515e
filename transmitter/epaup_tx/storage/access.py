"""What the catalog holds about access: the TLS certificate, and what each token may do."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from epaup.errors import ScopeError
from epaup.names import check_name, check_patterns, intersect, matches


@dataclass(frozen=True)
class Tls:
    """As the catalog's settings hold it, so that every replica serves the same."""

    tls_authority: bytes
    """DER, as invites carry it."""
    tls_chain: bytes
    tls_key: bytes
    tls_name: bytes = b""


@dataclass(frozen=True)
class Grant:
    """What one token may do."""

    hash: str
    role: str
    names: tuple[str, ...]
    label: str
    created_at: float
    revoked: bool = False
    expires_at: float = 0
    """Zero: never."""

    @property
    def id(self) -> str:
        return self.hash[:12]

    @property
    def seconds_left(self) -> float | None:
        return self.expires_at - time.time() if self.expires_at else None

    @property
    def has_expired(self) -> bool:
        return 0 < self.expires_at <= time.time()

    def check(self, name: str) -> str:
        if not matches(self.names, check_name(name)):
            raise ScopeError(
                f"this invite covers {', '.join(self.names)}, not {name!r}",
                "get one for that name with `epaup-tx invite --names`",
            )
        return name

    def narrow(self, patterns: Iterable[str]) -> tuple[str, ...]:
        """The part of some patterns that is covered. To ask for a name outside it is an error."""
        asked = check_patterns(patterns)
        for name in (pattern for pattern in asked if not pattern.endswith("*")):
            self.check(name)
        return intersect(asked, self.names)
