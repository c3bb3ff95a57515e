"""Bearer tokens. Only their hashes are stored."""

import secrets
import time
from collections.abc import Iterable

from epaup.errors import InputError
from epaup.names import check_patterns, digest_of
from epaup.trust.labels import check_text
from epaup_tx.storage.access import Grant

ROLES = ("receive", "publish")


def new_token(role: str, names: Iterable[str], label: str) -> tuple[str, Grant]:
    if role not in ROLES:
        raise InputError(f"{role!r} is not a role", f"give one of: {', '.join(ROLES)}")
    check_text("the label", label)
    token = secrets.token_urlsafe(32)
    return token, Grant(digest_of(token.encode()), role, check_patterns(names), label, time.time())
