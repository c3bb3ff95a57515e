"""Where blobs are kept. Each name has its own, so a token's scope covers them too."""

import contextlib
import shutil
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from epaup.errors import InputError, NotFoundError
from epaup.names import is_digest, is_name
from epaup.system import disk
from epaup.transport.channel import chunks_of

LINK_SECONDS = 300
OWNER = ".fleet"
UPLOADS = ".uploads"
ABANDONED_SECONDS = 3600
"""After this long with no write, no one is taken to be at work on an upload."""


class Stored(NamedTuple):
    size: int
    written_at: float


class Blobs(Protocol):
    is_encrypted: bool
    """Whether `presign` gives URLs that use TLS."""

    def uploads(self) -> Path:
        """The folder for blobs that are still arriving."""

    def put(self, name: str, blob: str, file: Path) -> None:
        """Store a file, whole and durably. The file must not change afterwards."""

    def read(self, name: str, blob: str, offset: int) -> Generator[bytes, None, None]:
        """Raises NotFoundError."""

    def presign(self, name: str, blob: str) -> str | None:
        """A URL at which anyone can read the blob for a short time, if the store has such."""

    def find(self, name: str, blobs: Sequence[str]) -> dict[str, Stored]:
        """Those that are stored. None of them is read."""

    def names(self) -> list[str]: ...

    def listing(self, name: str) -> dict[str, Stored]: ...

    def delete(self, name: str, blob: str) -> None: ...

    def sweep(self) -> None:
        """Clear away uploads that have been abandoned."""

    def owner(self) -> str | None:
        """The fleet whose blobs these are. Another's collection would delete them all."""

    def set_owner(self, fleet: str) -> None: ...


class FolderBlobs:
    is_encrypted = False

    def __init__(self, root: Path, *, is_shared: bool = False) -> None:
        """`is_shared`: other machines may mount it, and they do not see this one's locks."""
        self._root = root
        self._is_shared = is_shared

    def path(self, name: str, blob: str) -> Path:
        return self._root / name / blob

    def uploads(self) -> Path:
        return disk.make_folder(self._made() / UPLOADS)

    def put(self, name: str, blob: str, file: Path) -> None:
        folder = disk.make_folder(self._made() / name)
        with disk.scratch_folder(self.uploads()) as scratch:
            try:
                (scratch / blob).hardlink_to(file)
            except OSError:  # On another file system, or one without links.
                shutil.copyfile(file, scratch / blob)
            disk.sync(scratch / blob)
            (scratch / blob).replace(folder / blob)
        disk.sync(folder)

    def read(self, name: str, blob: str, offset: int) -> Generator[bytes, None, None]:
        try:
            yield from chunks_of(self.path(name, blob), offset)
        except FileNotFoundError:
            raise missing_blob(name, blob) from None

    def presign(self, name: str, blob: str) -> str | None:
        return None

    def find(self, name: str, blobs: Sequence[str]) -> dict[str, Stored]:
        folder = self._root / name
        found = {}
        for blob in blobs:
            with contextlib.suppress(FileNotFoundError):
                stat = (folder / blob).stat()
                found[blob] = Stored(stat.st_size, stat.st_mtime)
        return found

    def names(self) -> list[str]:
        return [folder.name for folder in disk.listing(self._root) if is_name(folder.name)]

    def listing(self, name: str) -> dict[str, Stored]:
        paths = disk.listing(self._root / name)
        return self.find(name, [path.name for path in paths if is_digest(path.name)])

    def delete(self, name: str, blob: str) -> None:
        self.path(name, blob).unlink(missing_ok=True)

    def sweep(self) -> None:
        if not self._is_shared:
            disk.sweep(self._root)
            disk.sweep(self._root / UPLOADS)
        sweep_abandoned(self._root / UPLOADS)
        for name in self.names():
            with contextlib.suppress(OSError):  # It is not empty.
                if _idle_seconds(self._root / name) > ABANDONED_SECONDS:
                    (self._root / name).rmdir()

    def owner(self) -> str | None:
        return (disk.read_file(self._root / OWNER) or b"").decode(errors="replace") or None

    def set_owner(self, fleet: str) -> None:
        disk.write_file(self._made() / OWNER, fleet.encode())

    def _made(self) -> Path:
        return disk.make_folder(self._root, 0o700)


def draft_file(blobs: Blobs, name: str, draft: str) -> Path:
    """It is named as an attempt at an upload is, so that one can carry on from it."""
    return blobs.uploads() / f"{name}.{draft}.draft"


def sweep_abandoned(uploads: Path) -> None:
    """By age, not by lock: on NFS, a lock on a folder holds only on the machine that took it."""
    for path in uploads.glob("*"):
        with contextlib.suppress(FileNotFoundError):
            if min(map(_idle_seconds, [path, *path.glob("*")])) < ABANDONED_SECONDS:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def _idle_seconds(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def claim(blobs: Blobs, fleet: str) -> None:
    if blobs.owner() not in (None, fleet):
        raise InputError("the blob store given is another fleet's", "give another bucket or prefix")
    blobs.set_owner(fleet)


def missing_blob(name: str, blob: str) -> NotFoundError:
    return NotFoundError(f"the transmitter lacks blob {blob[:12]} of {name!r}", "publish again")
