"""Where blobs are kept. Each name has its own, so a token's scope covers them too."""

import contextlib
import shutil
from collections.abc import Generator
from pathlib import Path
from typing import Protocol

from epaup.errors import InputError, NotFoundError
from epaup.names import is_digest, is_name
from epaup.system import disk
from epaup.transport.channel import chunks_of

LINK_SECONDS = 300
OWNER = ".fleet"


class Blobs(Protocol):
    is_encrypted: bool
    """Whether `presign` gives URLs that use TLS."""

    def scratch(self) -> contextlib.AbstractContextManager[Path]:
        """A folder for a blob that is still arriving."""

    def put(self, name: str, blob: str, file: Path) -> None:
        """Store a file, whole and durably. The file must not change afterwards."""

    def read(self, name: str, blob: str, offset: int) -> Generator[bytes, None, None]:
        """Raises NotFoundError."""

    def presign(self, name: str, blob: str) -> str | None:
        """A URL at which anyone can read the blob for a short time, if the store has such."""

    def has(self, name: str, blob: str) -> bool: ...

    def names(self) -> list[str]: ...

    def listing(self, name: str) -> dict[str, tuple[int, float]]:
        """Each blob's size, and when it was stored."""

    def delete(self, name: str, blob: str) -> None: ...

    def sweep(self) -> None:
        """Clear away uploads whose process died."""

    def owner(self) -> str | None:
        """The fleet whose blobs these are. Another's collection would delete them all."""

    def set_owner(self, fleet: str) -> None: ...


class FolderBlobs:
    is_encrypted = False

    def __init__(self, root: Path) -> None:
        self._root = root

    def path(self, name: str, blob: str) -> Path:
        return self._root / name / blob

    def scratch(self) -> contextlib.AbstractContextManager[Path]:
        return disk.scratch_folder(self._made())

    def put(self, name: str, blob: str, file: Path) -> None:
        folder = disk.make_folder(self._made() / name)
        with self.scratch() as scratch:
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

    def has(self, name: str, blob: str) -> bool:
        return self.path(name, blob).is_file()

    def names(self) -> list[str]:
        return [folder.name for folder in disk.listing(self._root) if is_name(folder.name)]

    def listing(self, name: str) -> dict[str, tuple[int, float]]:
        found = {}
        for path in disk.listing(self._root / name):
            with contextlib.suppress(FileNotFoundError):
                if is_digest(path.name):
                    stat = path.stat()
                    found[path.name] = stat.st_size, stat.st_mtime
        return found

    def delete(self, name: str, blob: str) -> None:
        self.path(name, blob).unlink(missing_ok=True)

    def sweep(self) -> None:
        disk.sweep(self._root)

    def owner(self) -> str | None:
        return (disk.read_file(self._root / OWNER) or b"").decode(errors="replace") or None

    def set_owner(self, fleet: str) -> None:
        disk.write_file(self._made() / OWNER, fleet.encode())

    def _made(self) -> Path:
        return disk.make_folder(self._root, 0o700)


def claim(blobs: Blobs, fleet: str) -> None:
    if blobs.owner() not in (None, fleet):
        raise InputError("the blob store given is another fleet's", "give another bucket or prefix")
    blobs.set_owner(fleet)


def missing_blob(name: str, blob: str) -> NotFoundError:
    return NotFoundError(f"the transmitter lacks blob {blob[:12]} of {name!r}", "publish again")
