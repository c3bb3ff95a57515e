"""The sizes past which input is refused. docs/reference.md has the same table."""

import re
from dataclasses import dataclass

from epaup.errors import InputError

MIB = 1 << 20
LONGEST_WAIT = 1e8
"""Seconds. Locks and gRPC cannot take an infinite timeout."""

_SIZE = re.compile(r"(\d{1,15}(?:\.\d*)?|\.\d+) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Limits:
    release_bytes: int = 64 << 30
    files: int = 256
    tensors: int = 400_000
    header_bytes: int = 64 * MIB
    config_bytes: int = 16 * MIB
    frame_bytes: int = 512 * MIB
    message_bytes: int = 64 * MIB
    request_bytes: int = 32 * MIB
    request_items: int = 1_000_000
    connections: int = 10_000
    reports: int = 10_000
    report_bytes: int = 64 << 10
    training_bytes: int = 1 << 30
    names: int = 250_000
    history: int = 100_000
    withdrawn: int = 1024
    patterns: int = 10_000
    labels: int = 32
    text_bytes: int = 1024
    sequence: int = 1 << 53
    route_records: int = 256
    drafts: int = 4
    draft_seconds: float = 60
    draft_opening_bytes: int = 256 << 10
    stall_seconds: float = 120
    stall_bytes: int = 64 << 10


LIMITS = Limits()


def check_limit(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise InputError(f"{what}: {found:,} is past the limit of {limit:,}", "make it smaller")


def parse_size(flag: str, text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise InputError(f"{flag} {text!r} is not a size", "write it as in 500kB, 2MB or 1.5GiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * int((1024 if binary else 1000) ** power))
