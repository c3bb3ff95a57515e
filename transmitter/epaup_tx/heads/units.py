"""Shares and durations, as people type them."""

import re

from epaup.errors import InputError

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST = 3650 * 86400


def parse_share(value: str | float) -> float:
    """ "10%", or 0.1. A bare 1 or more could mean either, and is refused."""
    text = str(value).strip()
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = 0
    if not 0 < share <= 1 or (share == 1 and not text.endswith("%")):
        raise InputError(f"{text!r} is not a share of the fleet", "write it as 10%")
    return share


def parse_duration(value: str | float) -> float:
    """Seconds, or a number and one of s, m, h and d."""
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([smhd]?)", str(value).strip().lower())
    seconds = float(found[1]) * _SECONDS[found[2]] if found else 0
    if not 1 <= seconds <= _LONGEST:
        raise InputError(
            f"{value!r} is not a time from 1 s to 10 years", "write it as 90s, 15m, 12h or 7d"
        )
    return seconds
