"""Where an export's files lie: a folder, a web server or S3. Paths are relative, with "/"."""

import contextlib
import os
import re
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Protocol

from epaup.errors import ConflictError, InputError
from epaup.system import disk
from epaup.system.cancellation import Cancellation
from epaup.system.home import given_path
from epaup.transport.channel import chunks_of

DRAFT = ".draft"
"""The ending of a file that is being written."""


class Place(Protocol):
    label: str
    """For messages. It holds no password."""
    poll_seconds: float

    def read(
        self, path: str, offset: int, cancellation: Cancellation
    ) -> Generator[bytes, None, None]:
        """Raises FileNotFoundError."""

    def size(self, path: str) -> int | None:
        """None if there is no such file."""

    def writing(self) -> contextlib.AbstractContextManager[None]:
        """Around the calls below."""

    def sizes(self, folder: str) -> dict[str, int]:
        """Of every file under a folder, by its path."""

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        """Whole and durably, or not at all."""

    def delete(self, path: str) -> None: ...


def open_place(where: str | os.PathLike[str]) -> Place:
    if where == "":
        raise InputError("the export's place is empty", "give a folder, https://… or s3://…")
    if not isinstance(where, str) or not re.match(r"\w+://", where):
        return Folder(given_path(where).expanduser().absolute())
    from epaup.transport.export.remote import open_remote  # obstore is slow to import.

    return open_remote(where)


class Folder:
    """It asks only what FAT can do: no links and no modes."""

    poll_seconds = 0.1

    def __init__(self, root: Path) -> None:
        self.label = str(root)
        self._root = root

    def read(
        self, path: str, offset: int, cancellation: Cancellation
    ) -> Generator[bytes, None, None]:
        return chunks_of(self._root / path, offset)

    def size(self, path: str) -> int | None:
        try:
            return (self._root / path).stat().st_size
        except FileNotFoundError:
            return None

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(disk.lock(disk.make_folder(self._root), wait=False))
            except BlockingIOError:
                raise ConflictError(
                    f"another export to {self.label} is under way", "run this when it has ended"
                ) from None
            yield

    def sizes(self, folder: str) -> dict[str, int]:
        found = {}
        for parent, _, names in os.walk(self._root / folder):
            for path in (Path(parent, name) for name in names):
                found[str(path.relative_to(self._root))] = path.lstat().st_size
        return found

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        target = self._root / path
        draft = disk.make_folder(target.parent) / (target.name + DRAFT)
        try:
            draft.unlink(missing_ok=True)
            with draft.open("xb") as file:
                file.writelines(chunks)
            disk.sync(draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        disk.sync(target.parent)

    def delete(self, path: str) -> None:
        (self._root / path).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It is not empty.
            (self._root / path).parent.rmdir()
