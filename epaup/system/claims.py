"""Marks by which running programs tell others not to delete what they use.

    FOLDER/PROCESS/GROUP/ITEM.NUMBER

A process keeps its own folder locked, so any number of claims cost it one descriptor, and they
all end when it does.
"""

import contextlib
import fcntl
import itertools
import os
import secrets
import shutil
import weakref
from pathlib import Path

from epaup.system import disk

_own_folders: dict[tuple[int, Path], Path] = {}
_numbers = itertools.count()


class Claim:
    """It lasts until this object is collected, or the process ends."""

    def __init__(self, folder: Path, group: str, item: str) -> None:
        mark = _own_folder(folder) / group / f"{item}.{next(_numbers)}"
        mark.parent.mkdir(exist_ok=True)
        mark.touch()
        weakref.finalize(self, _drop, mark, os.getpid())


def is_claimed(folder: Path, group: str, item: str) -> bool:
    """Whether a running process has a claim on the item."""
    return any(
        any((claimant / group).glob(f"{item}.*")) and disk.is_locked(claimant)
        for claimant in disk.listing(folder)
    )


def _own_folder(folder: Path) -> Path:
    key = os.getpid(), folder
    # Under this lock, no one takes a new folder for that of a process which has ended.
    with disk.lock(disk.make_folder(folder)):
        if key in _own_folders and _own_folders[key].is_dir():
            return _own_folders[key]
        for claimant in disk.listing(folder):
            if not disk.is_locked(claimant):
                shutil.rmtree(claimant, ignore_errors=True)
        own = folder / secrets.token_hex(8)
        own.mkdir()
        fcntl.flock(os.open(own, os.O_RDONLY), fcntl.LOCK_EX)  # Never closed.
        _own_folders[key] = own
    return own


def _drop(mark: Path, pid: int) -> None:
    if os.getpid() == pid:
        with contextlib.suppress(OSError):
            mark.unlink()
