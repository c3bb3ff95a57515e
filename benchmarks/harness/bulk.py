"""Filling a catalog with more names than there is time to publish."""

import contextlib
from collections.abc import Sequence

from epaup.names import digest_of
from epaup.trust.dsse import HEAD_TYPE, sign
from epaup_proto.v1.release_pb2 import Record
from epaup_proto.v1.trust_pb2 import Envelope, Head, Ledger
from epaup_tx.fleet.home import Home
from epaup_tx.fleet.key_files import load_key
from epaup_tx.storage import schema
from epaup_tx.storage.catalog import writing

TABLES = (schema.names, schema.heads, schema.records, schema.versions)
BATCH = 2000


def fill(home: Home, template: str, names: Sequence[str], versions: int = 1) -> None:
    """Give each name the rows of one that has a single version, with records and heads of its own.

    They have the template's weights, and no blobs.
    """
    key = load_key(home.publisher_key, "")
    with contextlib.closing(home.open_repository()) as repository:
        with repository.database.reading() as connection:
            like = {
                table: dict(
                    connection.execute(table.select().filter_by(name=template)).one()._mapping
                )
                for table in TABLES
            }
        for first in range(0, len(names), BATCH):
            with writing(repository.database, durable=False) as catalog:
                rows = {table: [] for table in TABLES}
                for name in names[first : first + BATCH]:
                    for table, own in _own_columns(like, key, name, versions, catalog.change):
                        rows[table].append(like[table] | own | {"name": name})
                for table in TABLES:
                    catalog.connection.execute(table.insert(), rows[table])


def _own_columns(like, key, name, versions, change):
    head = Head.FromString(Envelope.FromString(like[schema.names]["head"]).payload)
    record = Record.FromString(like[schema.records]["data"])
    for version in range(1, versions + 1):
        record.changes[:] = [f"{name} {version}"]
        data = record.SerializeToString()
        digest = digest_of(data)
        head.name, head.sequence = name, version
        head.stable.record, head.stable.version = digest, version
        envelope = sign(HEAD_TYPE, head.SerializeToString(), key)
        signed = envelope.SerializeToString()
        yield schema.heads, {"change": version, "head": signed, "stable": digest}
        yield schema.records, {"digest": digest, "data": data}
        yield schema.versions, {"version": version, "record": digest, "head": signed}
    floors = Ledger(floors=[envelope]).SerializeToString()
    yield schema.names, {"head": signed, "floors": floors, "change": change}
