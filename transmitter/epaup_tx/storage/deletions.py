"""Deleting blobs with no lock held, so that a slow blob store holds up no writer of the catalog.

Collection first claims the blobs in the catalog, if no record names them. A commit that brings a
claimed blob, or one whose claim ended after the commit had found it in the store, starts again.
"""

import time
from collections.abc import Callable, Collection, Iterator

import sqlalchemy as sql

from epaup.errors import UnavailableError
from epaup_tx.storage.blobs import Blobs
from epaup_tx.storage.catalog import Catalog, writing
from epaup_tx.storage.database.base import Database, upsert
from epaup_tx.storage.schema import deletions

# A claim outlasts any request that was begun in time. It expires only if its collector died.
_CLAIM_SECONDS = 300
_BEGIN_SECONDS = 60
_REMEMBER_SECONDS = 3600
_BATCH = 200

_CLAIMS = deletions.select().where(
    deletions.c.name == sql.bindparam("name"),
    deletions.c.blob.in_(sql.bindparam("blobs", expanding=True)),
)


class BeingDeletedError(UnavailableError):
    """Collection has come between an upload and its commit."""


def delete_blobs(
    database: Database,
    blobs: Blobs,
    name: str,
    spare: Collection[str],
    named: Callable[[Catalog], set[str]],
) -> Iterator[str]:
    """Gives each as it goes. Those that are `named` by then stay."""
    left = list(spare)
    while left:
        begin_by = time.monotonic() + _BEGIN_SECONDS
        with writing(database) as catalog:
            claimed = _claim(database, catalog, name, set(left[:_BATCH]) - named(catalog))
        del left[:_BATCH]
        untouched = list(claimed)
        deleted = []
        try:
            while untouched and time.monotonic() < begin_by:
                blob = untouched.pop()
                blobs.delete(name, blob)  # If this fails it may yet happen, so its claim stays.
                deleted.append(blob)
        finally:
            with writing(database) as catalog:
                _hold_until(catalog, name, deleted + untouched, _now(database, catalog))
        left += untouched
        yield from deleted


def check_undisturbed(
    database: Database, catalog: Catalog, name: str, blobs: list[str], since: int
) -> None:
    """For a commit that found these blobs in the store after write number `since`."""
    for claim in catalog.connection.execute(_CLAIMS, {"name": name, "blobs": blobs}).all():
        if claim.change > since or claim.until > _now(database, catalog):
            raise BeingDeletedError(
                f"the same bytes of {name!r} are being collected from the blob store",
                "publish again in a few minutes",
            )


def _claim(database: Database, catalog: Catalog, name: str, blobs: set[str]) -> set[str]:
    """Those that another collector is at work on are left to it."""
    now = _now(database, catalog)
    catalog.connection.execute(
        deletions.delete().where(deletions.c.until < now - _REMEMBER_SECONDS)
    )
    claims = catalog.connection.execute(_CLAIMS, {"name": name, "blobs": list(blobs)})
    free = blobs - {claim.blob for claim in claims if claim.until > now}
    _hold_until(catalog, name, free, now + _CLAIM_SECONDS)
    catalog.mark_whole(name, free)
    return free


def _hold_until(catalog: Catalog, name: str, blobs: Collection[str], until: float) -> None:
    claim = {"name": name, "change": catalog.change, "until": until}
    upsert(catalog.connection, deletions, [claim | {"blob": blob} for blob in blobs])


def _now(database: Database, catalog: Catalog) -> float:
    return float(catalog.connection.execute(sql.select(database.now())).scalar_one())
