"""The catalog's tables, and the connection to the database that holds them."""

import abc
import contextlib
import functools
import importlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, Table, Text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from epaup.errors import UnavailableError
from epaup.formats.release import check_format

CATALOG_FORMAT = 1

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
receivers = _table("receivers", 1, id=Text, label=Text, patterns=Text, seen_at=Double)
# One row for each open Watch. Only its own server writes it, so replicas' writes need no order.
sessions = _table("sessions", 1, id=Text, receiver=Text, server=Text)
reports = _table("reports", 2, name=Text, receiver=Text, live=Text, at=Double, report=LargeBinary)
newer_keyrings = _table("newer_keyrings", 1, receiver=Text, envelope=LargeBinary)
sql.Index("names_by_change", names.c.change)
sql.Index("reports_by_receiver", reports.c.receiver)


class Database(abc.ABC):
    hint: str

    def __init__(self, engine: sql.Engine, label: str) -> None:
        self._engine, self.label = engine, label
        with self.reading() as connection:
            known = self._has_tables(connection)
            found = connection.scalar(sql.select(meta.c.format)) if known else None
        if found is None:
            with self.writing() as connection:
                self._make_tables(connection)
                if connection.scalar(sql.select(meta.c.format)) is None:
                    connection.execute(meta.insert().values((CATALOG_FORMAT, 0, 0)))
        check_format("the catalog", found or CATALOG_FORMAT, CATALOG_FORMAT)

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def reading(self) -> Iterator[sql.Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except (DBAPIError, PoolTimeoutError) as error:
            reason = str(getattr(error, "orig", "all of its connections are busy")).split("\n")[0]
            raise UnavailableError(
                f"the catalog {self.label} failed: {reason}", self.hint
            ) from None

    @abc.abstractmethod
    def writing(self) -> contextlib.AbstractContextManager[sql.Connection]:
        """A transaction that is durable once it ends."""

    @abc.abstractmethod
    def snapshot(self) -> contextlib.AbstractContextManager[sql.Connection]:
        """Reads that all see one moment, and hold up no writer."""

    @abc.abstractmethod
    def now(self) -> sql.ColumnElement[float]:
        """Seconds since 1970, by the database's clock, which all servers share."""

    def announce(self, connection: sql.Connection, topic: str) -> None:  # noqa: B027
        """Tell other servers of this transaction, if there can be any."""

    def listen(self, hear: Callable[[str], object], stop: threading.Event) -> None:  # noqa: B027
        """Pass on the topics that are announced, until `stop`."""

    @abc.abstractmethod
    def _has_tables(self, connection: sql.Connection) -> bool: ...

    @abc.abstractmethod
    def _make_tables(self, connection: sql.Connection) -> None: ...


class Sqlite(Database):
    hint = "check its disk's free space; if it is corrupt, restore a backup"

    def __init__(self, path: Path) -> None:
        if not path.exists():
            path.touch(0o600)  # It holds the TLS key, and SQLite's other files take its mode.
        url = sql.URL.create("sqlite", database=str(path))
        engine = sql.create_engine(url, hide_parameters=True, connect_args={"timeout": 30})
        sql.event.listen(engine, "connect", _make_durable)
        # SQLite makes a second writer poll. Within a process, a lock hands over at once.
        self._turn = threading.Lock()
        super().__init__(engine, str(path))

    @contextlib.contextmanager
    def writing(self) -> Iterator[sql.Connection]:
        with self._turn, self.reading() as connection, connection.begin():
            yield connection

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[sql.Connection]:
        with self.reading() as connection:
            connection.exec_driver_sql("BEGIN")
            yield connection

    def now(self) -> sql.ColumnElement[float]:
        return sql.bindparam("now", callable_=time.time, type_=Double)

    def _has_tables(self, connection: sql.Connection) -> bool:
        return sql.inspect(connection).has_table(meta.name)

    def _make_tables(self, connection: sql.Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        metadata.create_all(connection)


def upsert(connection: sql.Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    if rows:
        connection.execute(upserting(connection.dialect.name, table), rows)


@functools.cache
def upserting(dialect: str, table: Table) -> Any:
    insert = importlib.import_module(f"sqlalchemy.dialects.{dialect}").insert(table)
    update = {c.name: insert.excluded[c.name] for c in table.c if not c.primary_key}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=update)


def _make_durable(connection: Any, _record: object) -> None:
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "fullfsync=ON"):
        connection.execute(f"PRAGMA {pragma}")
