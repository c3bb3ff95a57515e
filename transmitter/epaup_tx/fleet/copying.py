"""Copying a catalog and its blobs to another repository, checking each blob on the way."""

from collections.abc import Mapping, Sequence

import sqlalchemy as sql

from epaup.errors import CorruptError, NotFoundError
from epaup.formats.release import blob_id
from epaup.system import disk
from epaup.system.parallel import in_order
from epaup.system.progress import Progress
from epaup_proto.v1.release_pb2 import Record
from epaup_tx.storage import schema
from epaup_tx.storage.catalog import Catalog, reading
from epaup_tx.storage.damage import missing_or_cut
from epaup_tx.storage.repository import Repository

TABLES = [
    schema.meta,
    schema.settings,
    schema.keyrings,
    schema.tokens,
    schema.names,
    schema.heads,
    schema.records,
    schema.versions,
    schema.damaged_blobs,
]
PRESENCE_TABLES = [schema.receivers, schema.reports]

Blob = tuple[str, str]
"""A name, and one of its blobs."""


def copy_repository(source: Repository, target: Repository, progress: Progress) -> set[Blob]:
    """Copy the catalog as it stood at one moment, and its blobs. Gives those that are damaged."""
    copied: set[Blob] = set()
    while True:
        with source.database.snapshot() as snapshot, target.database.writing() as connection:
            copy_tables(snapshot, connection, TABLES)
        with reading(target.database) as catalog:
            needed = all_blobs(catalog)
        left = {blob: record for blob, record in needed.items() if blob not in copied}
        lost = copy_blobs(source, target, left, progress)
        copied |= left.keys() - lost
        with reading(source.database) as catalog:
            still_named = all_blobs(catalog, {name for name, _ in lost})
        # A blob that was collected meanwhile is not damage. The next snapshot does not name it.
        if all(still_named.get(blob) == needed[blob] for blob in lost):
            return lost


def copy_tables(
    source: sql.Connection, target: sql.Connection, tables: Sequence[sql.Table]
) -> None:
    for table in tables:
        target.execute(table.delete())
        stored = source.execute(table.select(), execution_options={"yield_per": 1000})
        for rows in stored.mappings().partitions():
            target.execute(table.insert(), [dict(row) for row in rows])


def all_blobs(catalog: Catalog, names: set[str] | None = None) -> dict[Blob, str]:
    """The blobs of these names or of all, each with the digest of a record that describes it."""
    if names is None:
        names = {named.name for named in catalog.current(["*"])}
    found = {}
    for name in names:
        for digest, data in sorted(catalog.records(name).items()):
            for recipe in Record.FromString(data).recipes:
                found[name, blob_id(recipe)] = digest
        for digest, entry in sorted(catalog.entries(name).items()):
            found[name, entry.blob] = digest
    return found


def copy_blobs(
    source: Repository, target: Repository, blobs: Mapping[Blob, str], progress: Progress
) -> set[Blob]:
    """Gives those that the source lacks, or has with the wrong bytes."""
    outcomes: list[Blob | None] = []

    def note(lost: Blob | None) -> None:
        outcomes.append(lost)
        progress("copying blobs", len(outcomes), len(blobs))

    in_order(lambda blob: _copy(source, target, blob, blobs[blob]), sorted(blobs), note)
    return set(filter(None, outcomes))


def _copy(source: Repository, target: Repository, item: Blob, record: str) -> Blob | None:
    name, blob = item
    try:
        expected = next((e for e in source.expected_blobs(name, record) if e.blob == blob), None)
        if expected is None:  # It was a whole copy, which is no longer needed.
            return item
        if not missing_or_cut(target.blobs.find(name, [blob]), {blob: expected.size}):
            return None
        check = expected.new_check()
        with disk.scratch_folder(target.blobs.uploads()) as scratch:
            with (scratch / blob).open("wb") as file:
                for chunk in source.blobs.read(name, blob, 0):
                    check.feed(chunk)
                    file.write(chunk)
            check.finish()
            target.blobs.put(name, blob, scratch / blob)
    except (NotFoundError, CorruptError):
        return item
    return None
