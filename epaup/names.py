"""Names, patterns, digests and addresses: the text that ends up in paths and queries."""

import hashlib
import re
from collections.abc import Iterable, Sequence

from epaup.errors import InputError, refuse_secret
from epaup.limits import LIMITS, check_limit
from epaup.secrecy import hide_secrets

_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,62}")
_DIGEST = re.compile(r"[0-9a-f]{64}")
_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+):([0-9]{1,5})")


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def is_digest(text: str) -> bool:
    return bool(_DIGEST.fullmatch(text))


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def check_digest(text: str) -> str:
    if not is_digest(text):
        raise InputError(f"{text[:80]!r} is not a SHA-256 digest in lower-case hex")
    return text


def check_name(name: str) -> str:
    if not is_name(name):
        refuse_secret(name, "a name")
        raise InputError(
            f"{name[:80]!r} is not a name: 1 to 63 of a-z, 0-9, '.', '_' and '-', "
            "starting with a letter or digit",
            f"try {fit_name(hide_secrets(name))!r}",
        )
    return name


def fit_name(text: str) -> str:
    """The nearest valid name."""
    return re.sub(r"[^a-z0-9._-]+", "-", text.lower()).strip("._-")[:63] or "adapter"


def split_version(text: str) -> tuple[str, int | None]:
    """Split `name` or `name@version`."""
    name, at, version = text.partition("@")
    if at and not re.fullmatch(r"[0-9]{1,16}", version):
        raise InputError(f"{text[:80]!r} has no version number after '@'", "write it as name@3")
    return check_name(name), int(version) if at else None


def check_patterns(patterns: str | Iterable[str]) -> tuple[str, ...]:
    """Each is an exact name, or a prefix and `*`."""
    checked = (patterns,) if isinstance(patterns, str) else tuple(patterns)
    check_limit("patterns", len(checked), LIMITS.patterns)
    for pattern in checked:
        if pattern != "*" and not is_name(pattern.removesuffix("*")):
            raise InputError(
                f"{pattern[:80]!r} is not a name, or the start of one followed by '*'",
                "write it as support, 'team-*' or '*'",
            )
    return checked


def matches(patterns: Iterable[str], name: str) -> bool:
    """Whether a pattern covers this name, or all of this narrower pattern."""
    for pattern in patterns:
        if name == pattern or (pattern.endswith("*") and name.startswith(pattern[:-1])):
            return True
    return False


def intersect(first: Iterable[str], second: Iterable[str]) -> tuple[str, ...]:
    """Patterns for the names that both sets cover."""
    first, second = tuple(first), tuple(second)
    both = [p for p in first if matches(second, p)] + [p for p in second if matches(first, p)]
    return tuple(dict.fromkeys(both))


def split_address(address: str) -> tuple[str, int]:
    """Split HOST:PORT. An IPv6 host keeps its brackets."""
    found = _ADDRESS.fullmatch(address)
    if not found or int(found[2]) > 65535:
        raise InputError(f"{address[:80]!r} is not HOST:PORT", "write it as 127.0.0.1:7443")
    return found[1], int(found[2])


class NameFilter:
    """Patterns, prepared for matching against many names."""

    __slots__ = ("exact", "prefixes")

    def __init__(self, patterns: Sequence[str]) -> None:
        self.exact = frozenset(pattern for pattern in patterns if not pattern.endswith("*"))
        self.prefixes = tuple(pattern[:-1] for pattern in patterns if pattern.endswith("*"))

    def __contains__(self, name: str) -> bool:
        return name in self.exact or name.startswith(self.prefixes)
