"""The catalog in one SQLite file."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sql

from epaup.errors import UnavailableError
from epaup_tx.storage.database.base import Database

_TURN_SECONDS = 10


class Sqlite(Database):
    hint = (
        "check its disk's free space, and that no process which writes to it is suspended; "
        "if it is corrupt, restore a backup"
    )

    def __init__(self, path: Path) -> None:
        if not path.exists():
            path.touch(0o600)  # It holds the TLS key, and SQLite's other files take its mode.
        url = sql.URL.create("sqlite", database=str(path))
        options = {"timeout": _TURN_SECONDS}
        engine = sql.create_engine(url, hide_parameters=True, connect_args=options)
        sql.event.listen(engine, "connect", _configure)
        super().__init__(engine, str(path))
        # SQLite makes a second writer poll. Within a process, a lock hands over at once.
        self._turn = threading.Lock()

    @contextlib.contextmanager
    def writing(self, *, durable: bool = True) -> Iterator[sql.Connection]:
        if not self._turn.acquire(timeout=_TURN_SECONDS):
            raise UnavailableError(f"the catalog {self.label} is busy", self.hint)
        try:
            with self.reading() as connection, connection.begin():
                connection.exec_driver_sql(f"PRAGMA synchronous={'FULL' if durable else 'NORMAL'}")
                yield connection
        finally:
            self._turn.release()

    @contextlib.contextmanager
    def altering(self) -> Iterator[sql.Connection]:
        with self.writing() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[sql.Connection]:
        with self.reading() as connection:
            connection.exec_driver_sql("BEGIN")
            yield connection

    def now(self) -> sql.ColumnElement[float]:
        return sql.bindparam(None, callable_=time.time, type_=sql.Double)


def _configure(connection: Any, _record: object) -> None:
    for pragma in ("journal_mode=WAL", "fullfsync=ON"):
        connection.execute(f"PRAGMA {pragma}")
