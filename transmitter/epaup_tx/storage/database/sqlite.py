"""The catalog in one SQLite file, with its witnesses and the space kept for a full disk."""

import contextlib
import ctypes
import os
import secrets
import shutil
import struct
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sql

from epaup.errors import UnavailableError
from epaup.system import disk
from epaup.system.disk import is_networked
from epaup_tx.storage.database.base import Database

_TURN_SECONDS = 10
_SCRUB_MILLISECONDS = 200  # Writers wait meanwhile.

RESERVE_BYTES = 8 << 20

# From Linux's statx(2).
_AT_FDCWD = -100
_STATX_BTIME = 0x800
_STATX = struct.Struct("=I76xqI164x")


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
        self._witnesses = _Witnesses(path.with_name("witness"))
        self._reserve = path.with_name("reserve")
        with _drawing_on(self._reserve), self.reading() as connection:
            connection.exec_driver_sql("PRAGMA schema_version")  # Even a reader makes files.

    @contextlib.contextmanager
    def writing(self, *, durable: bool = True) -> Iterator[sql.Connection]:
        if not self._turn.acquire(timeout=_TURN_SECONDS):
            raise UnavailableError(f"the catalog {self.label} is busy", self.hint)
        room = _drawing_on(self._reserve) if durable else contextlib.nullcontext()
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
        with _drawing_on(self._reserve), self.reading() as connection:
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


class _Witnesses:
    """Empty files, each known by something that no program can give to a copy. See restores.py.

    Each write has a new one, so that an earlier catalog is noticed even if nothing else is put back.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def new(self, current: str) -> str:
        self._folder.mkdir(exist_ok=True)
        for path in disk.listing(self._folder):
            if path != self._file_of(current):
                path.unlink(missing_ok=True)
        path = self._folder / secrets.token_hex(8)
        path.touch(exist_ok=False)
        return f"{path.name} {_birth(path) or path.stat().st_ctime_ns}"

    def has(self, witness: str) -> bool:
        path = self._file_of(witness)
        try:
            marks = _birth(path), path.stat().st_ctime_ns  # Format 2 knew only the second.
        except FileNotFoundError:
            return False
        return witness in [f"{path.name} {mark}" for mark in marks]

    def drop(self, witness: str) -> None:
        self._file_of(witness).unlink(missing_ok=True)

    def _file_of(self, witness: str) -> Path:
        return self._folder / witness.partition(" ")[0]


def _birth(path: Path) -> int | None:
    """When a file was made, if its file system says. Its ctime changes at any chmod or chown too."""
    if sys.platform == "darwin":
        return path.stat().st_ino  # A copy can have the same birth there, but no number is reused.
    statx = getattr(ctypes.CDLL(None), "statx", None)
    answer = ctypes.create_string_buffer(_STATX.size)
    if statx is None or statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, answer):
        return None
    known, seconds, nanoseconds = _STATX.unpack(answer.raw)
    return seconds * 10**9 + nanoseconds if known & _STATX_BTIME else None


@contextlib.contextmanager
def _drawing_on(reserve: Path) -> Iterator[None]:
    """Free a file's space for the block if the disk is all but full, and then take it back.

    So the writes that roll back, revoke or free space find room, whatever else fills the disk.
    """
    with contextlib.suppress(OSError):
        if shutil.disk_usage(reserve.parent).free < RESERVE_BYTES:
            reserve.unlink()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            _fill(reserve)


def _fill(reserve: Path) -> None:
    missing = RESERVE_BYTES - (reserve.stat().st_size if reserve.exists() else 0)
    if missing <= 0:
        return
    size = min(missing, shutil.disk_usage(reserve.parent).free)
    with reserve.open("ab") as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), file.tell(), size)
        else:
            file.write(bytes(size))
