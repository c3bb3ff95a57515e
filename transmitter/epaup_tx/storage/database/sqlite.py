"""The catalog in one SQLite file."""

import contextlib
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sql

from epaup.errors import UnavailableError
from epaup.system import disk
from epaup.system.mounts import is_networked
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
        # Those who use a write-ahead log must share memory. From two machines, they corrupt it.
        self._has_log = not is_networked(path)
        sql.event.listen(engine, "connect", self._configure)
        super().__init__(engine, str(path))
        # SQLite makes a second writer poll. Within a process, a lock hands over at once.
        self._turn = threading.Lock()
        self._witnesses = path.with_name("witness")

    @contextlib.contextmanager
    def writing(self, *, durable: bool = True) -> Iterator[sql.Connection]:
        if not self._turn.acquire(timeout=_TURN_SECONDS):
            raise UnavailableError(f"the catalog {self.label} is busy", self.hint)
        try:
            with self.reading() as connection, connection.begin():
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

    def new_witness(self, connection: sql.Connection, current: str) -> str:
        """An empty file and its change time, which no program can copy.

        Each is new, so that an earlier catalog is noticed even if nothing else is put back.
        """
        self._witnesses.mkdir(exist_ok=True)
        for path in disk.listing(self._witnesses):
            if path != self._file_of(current):
                path.unlink(missing_ok=True)
        path = self._witnesses / secrets.token_hex(8)
        path.touch(exist_ok=False)
        return _witness_of(path)

    def has_witness(self, connection: sql.Connection, witness: str) -> bool:
        try:
            return _witness_of(self._file_of(witness)) == witness
        except FileNotFoundError:
            return False

    def drop_witness(self, witness: str) -> None:
        self._file_of(witness).unlink(missing_ok=True)

    def _configure(self, connection: Any, _record: object) -> None:
        connection.execute(f"PRAGMA journal_mode={'WAL' if self._has_log else 'TRUNCATE'}")
        connection.execute("PRAGMA fullfsync=ON")

    def _file_of(self, witness: str) -> Path:
        return self._witnesses / witness.partition(" ")[0]


def _witness_of(path: Path) -> str:
    return f"{path.name} {path.stat().st_ctime_ns}"
