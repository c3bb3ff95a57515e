"""One recipe's blob, saved to a file as it arrives. That file is all that a later attempt needs."""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable, Generator
from pathlib import Path

from epaup.codec.buffers import Buffers
from epaup.codec.entropy import Payload
from epaup.errors import CorruptError, NotFoundError
from epaup.fetch.route import Hop
from epaup.formats.release import blob_id
from epaup.system import disk

ReadBlob = Callable[[str, int], Generator[bytes, None, None]]
"""Gives a blob's chunks from an offset."""


class BadBlobError(CorruptError):
    """A blob is missing, or wrong from `offset` on."""

    def __init__(self, message: str, download: "Download", offset: int) -> None:
        super().__init__(message)
        self.download = download
        self.offset = offset

    @property
    def may_be_local(self) -> bool:
        """Whether some of the wrong bytes were on disk already, so the origin may have better."""
        return self.offset < self.download.resumed_at


class Download:
    """One thread at a time may take `arrivals`. Any thread may read the frames that it gave."""

    def __init__(self, staging: Path, hop: Hop) -> None:
        self.hop = hop
        self.frames = hop.recipe.frames
        self.blob = blob_id(hop.recipe)
        self.path = staging / f"{self.blob}.blob"
        self._starts = [0, *itertools.accumulate(frame.coded_size for frame in self.frames)]
        self._size = self._starts[-1]
        self.resumed_at = 0
        """How many bytes earlier attempts have saved."""
        with contextlib.suppress(FileNotFoundError):
            self.resumed_at = min(self.path.stat().st_size, self._size)
        self._saved = self.resumed_at

    @property
    def bytes_left(self) -> int:
        return self._size - self._saved

    def arrivals(self, read: ReadBlob) -> Generator[int, None, None]:
        """The number of every frame, each as soon as it is saved."""
        with contextlib.closing(self._save_chunks(read)) as saving:
            for number, end in enumerate(self._starts[1:]):
                while self._saved < end:
                    next(saving)
                yield number

    def save(self, read: ReadBlob, buffers: Buffers) -> None:
        """Fetch the rest of the blob, and check each frame that this completes."""
        with contextlib.closing(self.arrivals(read)) as arrivals:
            for number in arrivals:
                if self._starts[number + 1] > self.resumed_at:
                    self.payload(number, buffers)

    def payload(self, number: int, buffers: Buffers) -> Payload:
        """A saved frame, checked. It lasts until this thread reads another."""
        frame = self.frames[number]
        start = self._starts[number]
        payload = buffers.take("payload", frame.coded_size).data
        size = 0
        if frame.coded_size:
            with self.path.open("rb", buffering=0) as file:
                size = os.preadv(file.fileno(), [payload], start)
        if hashlib.sha256(payload[:size]).digest() != frame.sha256:
            raise BadBlobError("a frame is not the one that was signed", self, start)
        return payload

    def forget_from(self, offset: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.truncate(self.path, offset)

    def _save_chunks(self, read: ReadBlob) -> Generator[None, None, None]:
        """Saves one more chunk each time that it is advanced."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with (
                self.path.open("ab", buffering=0) as file,
                contextlib.closing(read(self.blob, self._saved)) as chunks,
            ):
                for chunk in chunks:
                    self._append(file.fileno(), chunk)
                    yield
        except NotFoundError as error:
            raise BadBlobError(error.message, self, self._saved) from None
        raise BadBlobError("a blob is shorter than its signed recipe says", self, self._saved)

    def _append(self, descriptor: int, chunk: bytes) -> None:
        if len(chunk) > self.bytes_left:
            raise BadBlobError("a blob is longer than its signed recipe says", self, self._saved)
        disk.write_at(descriptor, memoryview(chunk), self._saved)
        self._saved += len(chunk)
