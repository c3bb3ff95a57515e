"""A user's text files."""

from pathlib import Path

from epaup.errors import InputError
from epaup.limits import check_limit


def read_text(path: Path, limit: int) -> str:
    """A user's file of at most `limit` bytes, which must be UTF-8."""
    check_limit(f"bytes in {path}", path.stat().st_size, limit)
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text: see byte {error.start:,}", "save it as UTF-8"
        ) from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not UTF-8 text", "save it as UTF-8")
    return text
