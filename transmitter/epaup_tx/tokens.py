"""Bearer tokens. Only their hashes are stored."""

import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass

from epaup.errors import InputError, ScopeError
from epaup.names import check_name, check_patterns, digest_of, intersect, matches

ROLES = ("receive", "publish")


@dataclass(frozen=True)
class Grant:
    """What one token may do."""

    hash: str
    role: str
    names: tuple[str, ...]
    label: str
    created_at: float
    revoked: bool = False

    @property
    def id(self) -> str:
        return self.hash[:12]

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


def new_token(role: str, names: Iterable[str], label: str) -> tuple[str, Grant]:
    if role not in ROLES:
        raise InputError(f"{role!r} is not a role", f"give one of: {', '.join(ROLES)}")
    token = secrets.token_urlsafe(32)
    return token, Grant(digest_of(token.encode()), role, check_patterns(names), label, time.time())
