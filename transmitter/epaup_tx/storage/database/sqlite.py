"""The catalog in one SQLite file."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sql

from epaup.errors import UnavailableError
from epaup.system.mounts import is_networked
from epaup_tx.storage.database.base import Database
from epaup_tx.storage.database.beside import Witnesses, drawing_on

_TURN_SECONDS = 10
_SCRUB_MILLISECONDS = 200  # Writers wait meanwhile.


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
        # Those who use a write-ahead log must share memory. From two machines, they corrupt it.
        self._has_log = not is_networked(path)
        sql.event.listen(engine, "connect", self._configure)
        super().__init__(engine, str(path))
        # SQLite makes a second writer poll. Within a process, a lock hands over at once.
        self._turn = threading.Lock()
        self._witnesses = Witnesses(path.with_name("witness"))
        self._reserve = path.with_name("reserve")
        with drawing_on(self._reserve), self.reading() as connection:
            connection.exec_driver_sql("PRAGMA schema_version")  # Even a reader makes files.

    @contextlib.contextmanager
    def writing(self, *, durable: bool = True) -> Iterator[sql.Connection]:
        if not self._turn.acquire(timeout=_TURN_SECONDS):
            raise UnavailableError(f"the catalog {self.label} is busy", self.hint)
        room = drawing_on(self._reserve) if durable else contextlib.nullcontext()
        try:
            with room, self.reading() as connection, connection.begin():
                # With no log, a write that is not flushed could tear the file.
                level = "NORMAL" if self._has_log and not durable else "FULL"
                connection.exec_driver_sql(f"PRAGMA synchronous={level}")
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

    def scrub(self) -> None:
        """Empty the log. A long read, such as a backup's, prevents it for now."""
        with drawing_on(self._reserve), self.reading() as connection:
            connection.exec_driver_sql(f"PRAGMA busy_timeout={_SCRUB_MILLISECONDS}")
            try:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
            finally:
                connection.exec_driver_sql(f"PRAGMA busy_timeout={1000 * _TURN_SECONDS}")

    def new_witness(self, connection: sql.Connection, current: str) -> str:
        return self._witnesses.new(current)

    def has_witness(self, connection: sql.Connection, witness: str) -> bool:
        return self._witnesses.has(witness)

    def drop_witness(self, witness: str) -> None:
        self._witnesses.drop(witness)

    def _configure(self, connection: Any, _record: object) -> None:
        connection.execute(f"PRAGMA journal_mode={'WAL' if self._has_log else 'TRUNCATE'}")
        connection.execute("PRAGMA fullfsync=ON")
        connection.execute("PRAGMA secure_delete=ON")
