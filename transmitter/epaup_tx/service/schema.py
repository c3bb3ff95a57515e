"""The catalog's tables, and the connection to the database that holds them."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sql
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, Table, Text
from sqlalchemy.dialects import sqlite
from sqlalchemy.exc import DBAPIError

from epaup.errors import UnavailableError
from epaup.release import FORMAT, check_format

metadata = sql.MetaData()


def _table(name: str, key: int, /, **columns: Any) -> Table:
    """A table whose first `key` columns are its primary key."""
    made = [
        Column(column, kind, primary_key=place < key, nullable=False, autoincrement=False)
        for place, (column, kind) in enumerate(columns.items())
    ]
    return Table(name, metadata, *made)


# One row. Every write first raises `change`, which makes writers take turns and orders the feed.
meta = _table("meta", 1, format=Integer, change=BigInteger, access_change=BigInteger)
settings = _table("settings", 1, key=Text, value=LargeBinary)
keyrings = _table("keyrings", 1, version=BigInteger, envelope=LargeBinary, new_root=Boolean)
tokens = _table(
    "tokens", 1, hash=Text, role=Text, names=Text, label=Text, created_at=Double, revoked=Boolean
)
names = _table("names", 1, name=Text, head=LargeBinary, floors=LargeBinary, change=BigInteger)
heads = _table("heads", 2, name=Text, change=BigInteger, head=LargeBinary, stable=Text)
# `source` is the record before this one on the route from nothing, if there is one.
records = _table(
    "records", 2, name=Text, digest=Text, source=Text, damaged=Boolean, data=LargeBinary
)
servers = _table("servers", 1, id=Text, seen_at=Double)
receivers = _table(
    "receivers", 1, id=Text, label=Text, patterns=Text, server=Text, session=Text, seen_at=Double
)
reports = _table("reports", 2, name=Text, receiver=Text, live=Text, at=Double, report=LargeBinary)
newer_keyrings = _table("newer_keyrings", 1, receiver=Text, envelope=LargeBinary)
sql.Index("names_by_change", names.c.change)
sql.Index("reports_by_receiver", reports.c.receiver)


class Database:
    def __init__(self, url: sql.URL) -> None:
        self._engine = sql.create_engine(url, hide_parameters=True, connect_args={"timeout": 30})
        self._label = url.database
        sql.event.listen(self._engine, "connect", _make_durable)
        # SQLite makes a second writer poll. Within a process, a lock hands over at once.
        self._turn = threading.Lock()
        with self.reading() as connection:
            known = sql.inspect(connection).has_table(meta.name)
            found = connection.scalar(sql.select(meta.c.format)) if known else None
        if found is None:
            with self.writing() as connection:
                metadata.create_all(connection)
                upsert(connection, meta, [{"format": FORMAT, "change": 0, "access_change": 0}])
        check_format("the catalog", found or FORMAT)

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def reading(self) -> Iterator[sql.Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except DBAPIError as error:
            raise UnavailableError(
                f"the catalog {self._label} failed: {error.orig}",
                "check its disk's free space; if it is corrupt, restore a backup",
            ) from None

    @contextlib.contextmanager
    def writing(self) -> Iterator[sql.Connection]:
        with self._turn, self.reading() as connection, connection.begin():
            yield connection


def upsert(connection: sql.Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    if rows:
        insert = sqlite.insert(table)
        update = {c.name: insert.excluded[c.name] for c in table.c if not c.primary_key}
        connection.execute(insert.on_conflict_do_update(list(table.primary_key), set_=update), rows)


def _make_durable(connection: Any, _record: object) -> None:
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "fullfsync=ON"):
        connection.execute(f"PRAGMA {pragma}")
