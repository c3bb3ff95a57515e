"""Text that people attach to what they sign: a version's labels, and a head's reason."""

import re
from collections.abc import Iterable, Mapping

from epaup.errors import InputError, refuse_secret
from epaup.limits import LIMITS, check_limit

_KEY = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/-]{0,62}")

Labels = Mapping[str, str | int | float]


def check_text(what: str, text: str, *, is_new: bool = True) -> str:
    """One line of valid Unicode. Arguments and file names that are not UTF-8 fail here."""
    if is_new:
        refuse_secret(text, what)
    try:
        encoded = text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{what} is not UTF-8 text: {text[:80]!a}", "write it in UTF-8") from None
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise InputError(f"{what} has a control character: {text[:80]!r}", "write it on one line")
    check_limit(f"bytes in {what}", len(encoded), LIMITS.text_bytes)
    return text


def check_labels(labels: Labels | None, *, is_new: bool = True) -> dict[str, str]:
    """The labels as they are signed: sorted by key, with numbers as text."""
    if labels is None:
        return {}
    if not isinstance(labels, Mapping):
        raise InputError("labels must be a mapping", 'write them as {"step": 120}')
    check_limit("labels", len(labels), LIMITS.labels)
    checked = {}
    for key, value in labels.items():
        if not isinstance(key, str) or not _KEY.fullmatch(key):
            raise InputError(
                f"{str(key)[:80]!a} is not a label's key: 1 to 63 letters, digits and . _ / -",
                "write the label as step=120",
            )
        if not isinstance(value, str | int | float):
            raise InputError(
                f"the label {key} is a {type(value).__name__}", "give it as text or a number"
            )
        checked[key] = check_text(f"the label {key}", str(value), is_new=is_new)
    return dict(sorted(checked.items()))


def parse_labels(pairs: Iterable[str]) -> dict[str, str]:
    """Labels from a command line, each KEY=VALUE."""
    labels: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise InputError(f"{pair[:80]!a} is not KEY=VALUE", "write it as --label step=120")
        if labels.setdefault(key, value) != value:
            raise InputError(f"the label {key[:80]!a} has two values", "give it once")
    return check_labels(labels)


def format_labels(labels: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in sorted(labels.items()))
