"""Bearer tokens. Only their hashes are stored."""

import secrets
import time
from collections.abc import Iterable
from dataclasses import replace

from epaup.errors import InputError
from epaup.names import check_patterns, digest_of
from epaup.system import disk
from epaup.trust.labels import check_text
from epaup_tx.fleet.home import Home
from epaup_tx.storage.access import Grant
from epaup_tx.storage.catalog import writing
from epaup_tx.storage.database.base import Database

ROLES = ("receive", "publish")


def new_token(role: str, names: Iterable[str], label: str) -> tuple[str, Grant]:
    if role not in ROLES:
        raise InputError(f"{role!r} is not a role", f"give one of: {', '.join(ROLES)}")
    check_text("the label", label)
    token = secrets.token_urlsafe(32)
    return token, Grant(digest_of(token.encode()), role, check_patterns(names), label, time.time())


def remember_revoked(home: Home, grant: Grant) -> None:
    """Outside the catalog too, since an earlier catalog may be restored."""
    disk.write_file(home.revoked / grant.hash, b"")


def revoke_again(home: Home, database: Database) -> None:
    """Revoke what was revoked from this home, and a restored catalog would honour."""
    hashes = {path.name for path in disk.listing(home.revoked)}
    if not hashes:
        return
    with writing(database) as catalog:
        for grant in catalog.grants():
            if grant.hash in hashes and not grant.revoked:
                catalog.set_grant(replace(grant, revoked=True))
