"""Making a new catalog's tables, and bringing an older catalog's up to date."""

from pathlib import Path

import sqlalchemy as sql

from epaup.errors import ConflictError
from epaup.formats.release import blob_id, blob_size, check_format, route_recipe
from epaup.system import disk
from epaup.trust.rules import TrustedHead, TrustedKeyring, signer
from epaup_proto.v1.release_pb2 import Pointer, Record
from epaup_proto.v1.trust_pb2 import Envelope, Head
from epaup_tx.defaults import KEEP_VERSIONS
from epaup_tx.storage import schema
from epaup_tx.storage.catalog import Catalog, state_of
from epaup_tx.storage.database.base import Database
from epaup_tx.storage.presence import LEASE_SECONDS
from epaup_tx.storage.schema import CATALOG_FORMAT
from epaup_tx.storage.withdrawals import Withdrawals

# The first makes a format 1 program that is still running fail, so it writes no half of a change.
_FROM_FORMAT_1 = [
    ("meta", "RENAME COLUMN change TO last_change"),
    ("names", "ADD COLUMN state TEXT NOT NULL DEFAULT ''"),
    ("records", "ADD COLUMN blob TEXT NOT NULL DEFAULT ''"),
    ("records", "ADD COLUMN blob_bytes BIGINT NOT NULL DEFAULT 0"),
    ("reports", "ADD COLUMN wanted TEXT NOT NULL DEFAULT ''"),
    ("reports", "ADD COLUMN ahead BIGINT NOT NULL DEFAULT 0"),
]
_FROM_FORMAT_2 = [
    ("names", "undone {bytes}"),
    ("reports", "has_engine BOOLEAN NOT NULL DEFAULT FALSE"),
    ("receivers", "serves_on_request BOOLEAN NOT NULL DEFAULT FALSE"),
    ("receivers", "has_stopped BOOLEAN NOT NULL DEFAULT FALSE"),
    ("receivers", "keyring {bytes}"),
    ("tokens", "expires_at DOUBLE PRECISION NOT NULL DEFAULT 0"),
]


def prepare_tables(database: Database, serving: Path | None) -> None:
    """One transaction, so a run that is cut short leaves the catalog as it was.

    `serving` is the file that a server locks, if the catalog can have only one.
    """
    with database.reading() as connection:
        if _stored_format(database, connection) == CATALOG_FORMAT:
            return
    with database.altering() as connection:
        found = _stored_format(database, connection)
        if found is None:
            schema.metadata.create_all(connection)
            connection.execute(schema.meta.insert().values((CATALOG_FORMAT, 0, 0)))
        if found not in (1, 2):
            return
        _check_no_server(database, connection, serving)
        _alter_tables(database, connection, found)
        catalog = Catalog(connection)
        if found == 1:
            _upgrade_from_format_1(database, catalog)
        for name in connection.scalars(sql.select(schema.names.c.name)).all():
            _note_withdrawals(catalog, name)
        connection.execute(schema.meta.update().values(format=CATALOG_FORMAT))


def _stored_format(database: Database, connection: sql.Connection) -> int | None:
    if not sql.inspect(connection).has_table(schema.meta.name, database.schema):
        return None
    found: int | None = connection.scalar(sql.select(schema.meta.c.format))
    check_format("the catalog", found or 0, CATALOG_FORMAT)
    return found


def _check_no_server(database: Database, connection: sql.Connection, serving: Path | None) -> None:
    """Any that runs is an older epaup, which would fail from here on."""
    if serving:
        is_served = disk.is_locked(serving)
    else:
        servers = sql.table("servers", sql.column("seen_at"), schema=database.schema)
        is_up = servers.c.seen_at > database.now() - LEASE_SECONDS
        is_served = bool(connection.scalar(sql.select(sql.exists().where(is_up))))
    if is_served:
        raise ConflictError(
            f"an older epaup is serving the catalog {database.label}, which this one would migrate",
            "stop every older `epaup-tx serve` first; receivers go on serving meanwhile",
        )


def _alter_tables(database: Database, connection: sql.Connection, found: int) -> None:
    prefix = _prefix(database)
    run = connection.exec_driver_sql
    is_sqlite = connection.dialect.name == "sqlite"
    no_bytes = "BLOB NOT NULL DEFAULT x''" if is_sqlite else "BYTEA NOT NULL DEFAULT ''"
    if found == 1:
        for table, change in _FROM_FORMAT_1:
            run(f"ALTER TABLE {prefix}{table} {change}")
    else:
        for flag in ("verified", "loaded"):
            run(f"ALTER TABLE {prefix}versions ADD COLUMN {flag} BOOLEAN NOT NULL DEFAULT FALSE")
    for table, column in _FROM_FORMAT_2:
        run(f"ALTER TABLE {prefix}{table} ADD COLUMN {column.format(bytes=no_bytes)}")
    schema.metadata.create_all(connection)
    for index in [*schema.names.indexes, *schema.reports.indexes]:
        index.create(connection, checkfirst=True)
    # The last server's receivers are returning. They show their keyrings again when they do.
    run(
        f"INSERT INTO {prefix}leases (id, server, until, receiver, name, record)"
        f" SELECT id, server, 0, receiver, '', '' FROM {prefix}sessions"
    )
    for table in ("servers", "sessions", "holds", "newer_keyrings"):
        run(f"DROP TABLE IF EXISTS {prefix}{table}")


def _prefix(database: Database) -> str:
    return f"{database.schema}." if database.schema else ""


def _upgrade_from_format_1(database: Database, catalog: Catalog) -> None:
    connection = catalog.connection
    prefix = _prefix(database)
    for name in connection.scalars(sql.select(schema.names.c.name)).all():
        _describe_records(catalog, name)
        _list_versions(catalog, name)
    connection.exec_driver_sql(
        f"INSERT INTO {prefix}damaged_blobs"
        f" SELECT DISTINCT name, blob FROM {prefix}records WHERE damaged"
    )
    connection.exec_driver_sql(f"ALTER TABLE {prefix}records DROP COLUMN damaged")
    # Format 1 did not store `serve --keep`. Until a server starts, all that is there is kept.
    counts = sql.select(sql.func.count()).select_from(schema.versions).group_by("name")
    catalog.set_keep(max([KEEP_VERSIONS, *connection.scalars(counts)]), is_guess=True)


def _note_withdrawals(catalog: Catalog, name: str) -> None:
    history = [Head.FromString(named.head.payload) for named in catalog.history(name, None)]
    withdrawals = Withdrawals()
    previous = history[-1]
    for head in reversed(history):
        head.ClearField("fallback")  # Format 2's could be a version that had been rolled back.
        withdrawals = withdrawals.after(previous, head)
        previous = head
    row = schema.names.update().where(schema.names.c.name == name)
    catalog.connection.execute(row.values(undone=withdrawals.message().SerializeToString()))


def _describe_records(catalog: Catalog, name: str) -> None:
    records = schema.records
    for digest, data in catalog.records(name).items():
        recipe = route_recipe(Record.FromString(data))
        row = records.update().where(records.c.name == name, records.c.digest == digest)
        catalog.connection.execute(row.values(blob=blob_id(recipe), blob_bytes=blob_size(recipe)))


def _list_versions(catalog: Catalog, name: str) -> None:
    """Go through the history, as if each head were committed now."""
    keyring = catalog.keyring()
    kept = catalog.record_digests(name)
    history = [_as_stored(named.head) for named in catalog.history(name, None)]
    listed = set()
    before: list[Pointer] = []
    for head in reversed(history):
        for pointer in head.pointers:
            if pointer.record in kept and pointer.version not in listed:
                catalog.versions.add(head, pointer)
                listed.add(pointer.version)
        # Format 1 did not mark a head that signed a revoked key's releases anew.
        repeats_the_last = head.pointers == before and keyring.allows(head.keyid, name)
        if repeats_the_last or head is history[0]:
            _vouch_for_revoked(catalog, keyring, head)
        if listed:
            catalog.versions.follow(head)
        before = head.pointers
    reported = sql.select(schema.reports.c.live).where(schema.reports.c.name == name)
    running = set(catalog.connection.scalars(reported))
    # Nor did it remember what ran. What was stable before a version that runs is taken to have.
    catalog.versions.mark_ran({(name, record) for record in running})
    newest_run = max((v.version for v in catalog.versions.all(name) if v.ran), default=0)
    versions = schema.versions
    earlier = versions.update().where(
        versions.c.name == name, versions.c.standing, versions.c.version < newest_run
    )
    catalog.connection.execute(earlier.values(ran=True))
    row = schema.names.update().where(schema.names.c.name == name)
    catalog.connection.execute(row.values(state=state_of(history[0])))


def _as_stored(envelope: Envelope) -> TrustedHead:
    """A head that was verified when it was committed."""
    return TrustedHead(Head.FromString(envelope.payload), envelope, signer(envelope))


def _vouch_for_revoked(catalog: Catalog, keyring: TrustedKeyring, head: TrustedHead) -> None:
    name = head.body.name
    for pointer in head.pointers:
        version = catalog.versions.find(name, pointer.version)
        if version and not keyring.allows(signer(version.head), name):
            catalog.versions.vouch(head, pointer.version)
