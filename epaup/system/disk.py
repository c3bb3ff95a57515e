"""Writes that survive a crash, locks that die with their process, and what kind of disk it is."""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from epaup.errors import UnavailableError

LOST = (errno.ENOENT, errno.EIO)
"""What the system says of a file that is gone, or that the disk can no longer read."""
FULL = (errno.ENOSPC, errno.EDQUOT)

Stamp = tuple[int, int, int]

_PARTIAL = ".partial-"

_MOUNTS = Path("/proc/self/mounts")
_NETWORKED = re.compile(r"nfs4?|cifs|smb3|lustre|gpfs|ceph|beegfs|panfs|wekafs|afs|fuse\..+")


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if sys.platform == "darwin":
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # Its fsync stops at the drive's cache.
        else:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path, mode: int = 0o777) -> Path:
    """Make a folder and its parents, durably."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(mode, exist_ok=True)
        sync(path.parent)
    return path


def write_file(
    path: Path, data: bytes | memoryview, *, mode: int = 0o600, durable: bool = True
) -> None:
    """Replace a file in one step."""
    sweep(make_folder(path.parent))
    # In a folder, since NFS would lock a file only if it were open for writing.
    with scratch_folder(path.parent) as scratch:
        draft = scratch / path.name
        draft.touch(0o600)
        draft.write_bytes(data)
        draft.chmod(mode)
        if durable:
            sync(draft)
        draft.replace(path)
    if durable:
        sync(path.parent)


@contextlib.contextmanager
def allocated(path: Path, size: int) -> Iterator[int]:
    """A file with its space reserved, so that a full disk shows before the work, not after."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        path.chmod(0o644)  # A crash may have come just after it was made read-only.
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    try:
        if size and hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(descriptor, 0, size)
            except OSError as error:
                raise UnavailableError(
                    f"cannot reserve {size:,} bytes for {path.name}: {error.strerror}",
                    "free some space on that disk",
                ) from None
        yield descriptor
    finally:
        os.close(descriptor)


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    """`pwrite`, until all is written: on a filling disk it may write only part."""
    while data:
        written = os.pwrite(descriptor, data, offset)
        data = data[written:]
        offset += written


def start_flushing(descriptor: int, offset: int, size: int) -> None:
    """Have bytes that were just written go to the disk now, so that a later `sync` is short.

    Linux drops only clean pages for this advice, so they stay in memory too.
    """
    if size and hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


def read_file(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def stamp(path: Path) -> Stamp:
    """A value that changes whenever the file or folder does."""
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns


def listing(folder: Path) -> list[Path]:
    """What a folder holds, without drafts. Nothing, if there is no such folder."""
    return [folder / name for name in sorted(names_in(folder)) if not name.startswith(".")]


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A private folder that goes when the block ends, or at a `sweep` if the process dies."""
    while True:
        folder = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=parent))
        # A sweep may take the folder before it is locked.
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(lock(folder))
            except FileNotFoundError:
                continue
            if folder.exists():
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                yield folder
                return


def discard(folder: Path, parent: Path) -> None:
    """Move a locked folder into `parent` and delete it there. It works on a full disk."""
    hidden = parent / f"{_PARTIAL}{os.urandom(8).hex()}"
    folder.rename(hidden)
    shutil.rmtree(hidden, ignore_errors=True)


def room_taken(paths: Iterable[str], *, but_for_links: bool = False) -> int:
    """The bytes of the blocks under some paths, as `du` counts them."""
    sizes = {}
    waiting = list(paths)
    while waiting:
        path = waiting.pop()
        with contextlib.suppress(FileNotFoundError):
            found = os.lstat(path)
            sizes[found.st_ino] = found.st_blocks * 512
            if stat.S_ISDIR(found.st_mode):
                waiting += (f"{path}/{name}" for name in os.listdir(path))  # noqa: PTH208
            elif but_for_links and found.st_nlink > 1:
                del sizes[found.st_ino]
    return sum(sizes.values())


def sweep(parent: Path) -> None:
    """Remove the scratch folders of processes that died."""
    for folder in (parent / name for name in names_in(parent) if name.startswith(_PARTIAL)):
        with contextlib.suppress(BlockingIOError, FileNotFoundError), lock(folder, wait=False):
            shutil.rmtree(folder)


def names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 (Several times quicker, and it runs at each step.)
    except (FileNotFoundError, NotADirectoryError):
        return []


@contextlib.contextmanager
def lock(path: Path, *, wait: bool = True, shared: bool = False) -> Iterator[None]:
    """Hold `flock` on a file or folder. Without `wait`, BlockingIOError if another does."""
    needs_writing = not shared and path.is_file()  # As NFS demands.
    descriptor = os.open(path, os.O_RDWR if needs_writing else os.O_RDONLY)
    owner = os.getpid()
    try:
        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        if not wait:
            kind |= fcntl.LOCK_NB
        fcntl.flock(descriptor, kind)
        yield
    finally:
        # Closing is not enough: a child forked meanwhile shares the lock, and would keep it.
        if os.getpid() == owner:
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def is_locked(path: Path) -> bool:
    """Whether a process holds the exclusive lock."""
    try:
        with lock(path, wait=False, shared=True):
            return False
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True


def is_networked(path: Path) -> bool:
    """False where the system does not say, as on macOS."""
    try:
        table = _MOUNTS.read_text(errors="surrogateescape")
    except OSError:
        return False
    path = path.resolve()
    kinds = {}
    for line in table.splitlines():  # Of two mounts at one place, the later hides the earlier.
        _, place, kind, *_ = line.split(" ")
        kinds[place.replace("\\040", " ")] = kind
    nearest = next((str(folder) for folder in (path, *path.parents) if str(folder) in kinds), "")
    return bool(_NETWORKED.fullmatch(kinds.get(nearest, "")))
