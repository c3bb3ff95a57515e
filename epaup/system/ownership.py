"""One owner for a folder, by a lock that ends with the process that took it.

`flock` will not do: a forked child shares it, and keeps it after its parent is killed. A POSIX
record lock is not inherited. But it does not exclude its own process, and closing any descriptor
of its file drops it, so this module also notes which folders the process owns.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

_LOCK_FILE = ".owner"
_owned: dict[tuple[int, Path], object] = {}


@contextlib.contextmanager
def own(folder: Path) -> Iterator[None]:
    """Be the folder's owner for the block. Raises BlockingIOError if it has one."""
    key, token = _key(folder), object()
    if _owned.setdefault(key, token) is not token:
        raise BlockingIOError
    with contextlib.ExitStack() as stack:
        stack.callback(_owned.pop, key)
        descriptor = os.open(folder / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o644)
        stack.callback(os.close, descriptor)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except PermissionError:  # What some systems say of a lock that is taken.
            raise BlockingIOError from None
        yield


def is_owned(folder: Path) -> bool:
    """Whether a running process owns the folder. It needs only the right to read."""
    if _key(folder) in _owned:
        return True
    try:
        with (folder / _LOCK_FILE).open("rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except (BlockingIOError, PermissionError):
                return True
    except FileNotFoundError:
        pass
    return False


def _key(folder: Path) -> tuple[int, Path]:
    return os.getpid(), folder.resolve()
