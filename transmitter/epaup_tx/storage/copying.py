"""Copying a catalog and its blobs to another repository."""

from collections.abc import Sequence

import sqlalchemy as sql

from epaup.errors import NotFoundError
from epaup.system.parallel import in_order
from epaup.system.progress import Progress, silent
from epaup_tx.storage import schema
from epaup_tx.storage.catalog import Catalog, reading
from epaup_tx.storage.repository import Repository
from epaup_tx.storage.retention import blobs_named

TABLES = [
    schema.meta,
    schema.settings,
    schema.keyrings,
    schema.tokens,
    schema.names,
    schema.heads,
    schema.records,
]
PRESENCE_TABLES = [schema.receivers, schema.reports, schema.newer_keyrings]
Blob = tuple[str, str]
"""A name, and one of its blobs."""


def copy_repository(source: Repository, target: Repository) -> None:
    """Copy the catalog as it stood at one moment, and every blob that it names."""
    missing = None
    # Blobs that were collected meanwhile are not in the next snapshot. Those that are, are lost.
    while missing != (missing := _copy_once(source, target)) and missing:
        pass


def _copy_once(source: Repository, target: Repository) -> set[Blob]:
    with source.database.snapshot() as snapshot, target.database.writing() as connection:
        copy_tables(snapshot, connection, TABLES)
    with reading(target.database) as catalog:
        needed = all_blobs(catalog)
    return copy_blobs(source, target, needed, silent)


def copy_tables(
    source: sql.Connection, target: sql.Connection, tables: Sequence[sql.Table]
) -> None:
    for table in tables:
        target.execute(table.delete())
        stored = source.execute(table.select(), execution_options={"yield_per": 1000})
        for rows in stored.mappings().partitions():
            target.execute(table.insert(), [dict(row) for row in rows])


def all_blobs(catalog: Catalog) -> set[Blob]:
    names = [named.name for named in catalog.current(["*"])]
    return {(name, blob) for name in names for blob in blobs_named(catalog, name)}


def copy_blobs(
    source: Repository, target: Repository, blobs: set[Blob], progress: Progress
) -> set[Blob]:
    """Gives those that the source lacks."""

    def copy(item: Blob) -> Blob | None:
        if target.blobs.has(*item):
            return None
        with target.blobs.scratch() as scratch:
            try:
                with (scratch / "blob").open("wb") as file:
                    file.writelines(source.blobs.read(*item, 0))
            except NotFoundError:
                return item
            target.blobs.put(*item, scratch / "blob")
        return None

    outcomes: list[tuple[str, str] | None] = []

    def note(lost: tuple[str, str] | None) -> None:
        outcomes.append(lost)
        progress("copying blobs", len(outcomes), len(blobs))

    in_order(copy, sorted(blobs), note)
    return set(filter(None, outcomes))
