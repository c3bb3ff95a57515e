"""The files beside a SQLite catalog: its witnesses, and space that is kept for a full disk."""

import contextlib
import ctypes
import os
import secrets
import shutil
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from epaup.system import disk

RESERVE_BYTES = 8 << 20

# From Linux's statx(2).
_AT_FDCWD = -100
_STATX_BTIME = 0x800
_STATX = struct.Struct("=I76xqI164x")


class Witnesses:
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
def drawing_on(reserve: Path) -> Iterator[None]:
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
