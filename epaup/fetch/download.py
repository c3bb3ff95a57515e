"""One recipe's blob as it arrives: cut into frames, and taken up again wherever it stopped."""

import bisect
import contextlib
import hashlib
import itertools
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

from epaup.errors import CorruptError, UnavailableError
from epaup.fetch.route import Hop
from epaup.formats.release import blob_id
from epaup.system import disk
from epaup.transport.origin import FrameCutter

Payload = bytes | memoryview
Reader = Callable[[str, int], Generator[bytes, None, None]]
"""Gives a blob's chunks from an offset."""


class BadBlobError(CorruptError):
    """The blob is at fault, and not what the recipe started from."""


class DamagedCopyError(CorruptError):
    """A blob that was saved has been damaged since. It is gone now, so another try may succeed."""


class Download:
    """What it keeps is in `staging/BLOB`."""

    def __init__(self, staging: Path, step: Hop) -> None:
        self.step, self.frames = step, step.recipe.frames
        self.blob = blob_id(step.recipe)
        self.folder = staging / self.blob
        self.offsets = [0, *itertools.accumulate(frame.coded_size for frame in self.frames)]
        self.began_mid_frame = False
        """The last read used bytes that an earlier one left unchecked, and they may be at fault."""
        self._saved = self.folder / "blob"

    def payloads(self, read: Reader, done: int) -> Generator[Payload, None, None]:
        """The frames after the first `done`, unchecked."""
        cutter, kept = FrameCutter(self.frames[done:]), disk.read_file(self._start_of(done)) or b""
        if kept:
            self._start_of(done).unlink()
        self.began_mid_frame = bool(kept)
        try:
            with contextlib.closing(read(self.blob, self.offsets[done] + len(kept))) as chunks:
                for chunk in itertools.chain([kept], chunks):
                    for payload in _cut(cutter, chunk):
                        done += 1
                        yield payload
                    if cutter.done:
                        return
        except UnavailableError:
            # A link may drop more often than a frame can cross it.
            self._start_of(done).write_bytes(cutter.unfinished)
            raise
        raise BadBlobError("a blob is shorter than its signed recipe says")

    def is_signed(self, number: int, payload: Payload) -> bool:
        return hashlib.sha256(payload).digest() == self.frames[number].sha256

    def check(self, number: int, payload: Payload) -> Payload:
        if not self.is_signed(number, payload):
            raise BadBlobError("a frame is not the one that was signed")
        return payload

    def frames_saved(self) -> int:
        return (
            bisect.bisect_right(self.offsets, self._saved.stat().st_size) - 1
            if self._saved.exists()
            else 0
        )

    def saving(self, read: Reader, count: Callable[[int], None]) -> Generator[Payload, None, None]:
        """The frames that are not yet saved, checked and kept on disk. `count` is told their sizes."""
        done = self.frames_saved()
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._saved.open("ab") as file, contextlib.closing(self.payloads(read, done)) as rest:
            file.truncate(self.offsets[done])
            for number, payload in enumerate(rest, done):
                file.write(self.check(number, payload))
                count(len(payload))
                yield payload

    def saved(self, number: int) -> bytes:
        payload = b""
        with contextlib.suppress(FileNotFoundError), self._saved.open("rb", buffering=0) as file:
            file.seek(self.offsets[number])
            payload = file.read(self.frames[number].coded_size)
        if not self.is_signed(number, payload):
            self._saved.unlink(missing_ok=True)
            raise DamagedCopyError(f"{self._saved} was damaged while it waited on disk")
        return payload

    def _start_of(self, frame: int) -> Path:
        return self.folder / f"frame-{frame}"


def _cut(cutter: FrameCutter, chunk: bytes) -> Iterator[Payload]:
    try:
        yield from cutter.feed(chunk)
    except CorruptError as error:
        raise BadBlobError(error.message) from None
