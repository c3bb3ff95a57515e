"""Where blobs are kept. Each name has its own, so a token's scope covers them too."""

import contextlib
import shutil
from collections.abc import Generator
from pathlib import Path
from typing import Protocol

from epaup import disk
from epaup.channel import chunks_of
from epaup.errors import NotFoundError


class Blobs(Protocol):
    def scratch(self) -> contextlib.AbstractContextManager[Path]:
        """A folder for a blob that is still arriving."""

    def put(self, name: str, blob: str, file: Path) -> None:
        """Store a file, whole and durably. The file must not change afterwards."""

    def read(self, name: str, blob: str, offset: int) -> Generator[bytes, None, None]:
        """Raises NotFoundError."""

    def has(self, name: str, blob: str) -> bool: ...

    def names(self) -> list[str]: ...

    def listing(self, name: str) -> dict[str, tuple[int, float]]:
        """Each blob's size, and when it was stored."""

    def delete(self, name: str, blob: str) -> None: ...

    def sweep(self) -> None:
        """Clear away uploads whose process died."""


class FolderBlobs:
    def __init__(self, root: Path) -> None:
        self._root = root

    def scratch(self) -> contextlib.AbstractContextManager[Path]:
        return disk.scratch_folder(disk.make_folder(self._root))

    def put(self, name: str, blob: str, file: Path) -> None:
        folder = disk.make_folder(self._root / name)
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
            yield from chunks_of(self._root / name / blob, offset)
        except FileNotFoundError:
            raise missing_blob(name, blob) from None

    def has(self, name: str, blob: str) -> bool:
        return (self._root / name / blob).is_file()

    def names(self) -> list[str]:
        return [folder.name for folder in disk.listing(self._root)]

    def listing(self, name: str) -> dict[str, tuple[int, float]]:
        found = {}
        for path in disk.listing(self._root / name):
            with contextlib.suppress(FileNotFoundError):
                stat = path.stat()
                found[path.name] = stat.st_size, stat.st_mtime
        return found

    def delete(self, name: str, blob: str) -> None:
        (self._root / name / blob).unlink(missing_ok=True)

    def sweep(self) -> None:
        disk.sweep(self._root)


def missing_blob(name: str, blob: str) -> NotFoundError:
    return NotFoundError(f"the transmitter lacks blob {blob[:12]} of {name!r}", "publish again")
