"""Blobs, saved to files as they arrive. Such a file is all that a later attempt needs."""

import contextlib
import hashlib
import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path

from epaup.codec.buffers import Buffers
from epaup.codec.entropy import Payload
from epaup.errors import CorruptError, NotFoundError
from epaup.limits import MIB
from epaup.system import disk
from epaup.system.cancellation import Cancellation
from epaup.system.threads import Workers
from epaup_proto.v1.release_pb2 import Frame

ReadBlob = Callable[[str, int, Cancellation], Generator[bytes, None, None]]
"""Gives a blob's chunks from an offset."""

_AT_ONCE = 8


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
    """One thread saves the blob. Any may wait for a part of it, and read that."""

    def __init__(self, folder: Path, blob: str, size: int, frames: Sequence[Frame] = ()) -> None:
        self.blob = blob
        self.path = folder / f"{blob}.blob"
        self._frames = list(frames)
        self._starts = [0, *itertools.accumulate(frame.coded_size for frame in frames)]
        self._size = size
        self.resumed_at = 0
        """How many bytes earlier attempts have saved."""
        with contextlib.suppress(FileNotFoundError):
            self.resumed_at = min(self.path.stat().st_size, size)
        self._saved = self.resumed_at
        self._failure: BaseException | None = None
        self._changed = threading.Condition()

    @property
    def bytes_left(self) -> int:
        return self._size - self._saved

    def save(self, read: ReadBlob, cancellation: Cancellation) -> None:
        """Fetch the rest of the blob. A failure is raised to those who wait for what is missing."""
        if not self._is_saved:
            self.save_from(read(self.blob, self._saved, cancellation))

    def save_from(self, chunks: Generator[bytes, None, None]) -> None:
        try:
            self._save_chunks(chunks)
        except NotFoundError as error:
            self._fail(BadBlobError(error.message, self, self._saved))
        except BaseException as error:
            self._fail(error)

    def payload(self, number: int, buffers: Buffers) -> Payload:
        """A frame, once it is saved and checked. It lasts until this thread reads another."""
        frame = self._frames[number]
        start = self._starts[number]
        payload = self._read(start, buffers.take("payload", frame.coded_size).data)
        if hashlib.sha256(payload).digest() != frame.sha256:
            raise BadBlobError("a frame is not the one that was signed", self, start)
        return payload

    def chunks(self) -> Iterator[memoryview]:
        """All of the blob, unchecked, as it is saved. Each chunk lasts until the next."""
        space = memoryview(bytearray(MIB // 2))
        for start in range(0, self._size, len(space)):
            yield self._read(start, space[: self._size - start])

    def wait(self, buffers: Buffers) -> None:
        """Wait for the rest of the blob, and check each frame that this completes."""
        for number, end in enumerate(self._starts[1:]):
            if end > self.resumed_at:
                self.payload(number, buffers)
        self._wait_until(self._size)

    def forget_from(self, offset: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.truncate(self.path, offset)

    @property
    def _is_saved(self) -> bool:
        return not self.bytes_left

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._failure = error
            self._changed.notify_all()

    def _read(self, start: int, space: memoryview) -> memoryview:
        if not space:
            return space
        self._wait_until(start + len(space))
        with self.path.open("rb", buffering=0) as file:
            return space[: os.preadv(file.fileno(), [space], start)]

    def _wait_until(self, end: int) -> None:
        with self._changed:
            while self._saved < end:
                if self._failure:
                    raise self._failure
                self._changed.wait()

    def _save_chunks(self, chunks: Generator[bytes, None, None]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(chunks), self.path.open("ab", buffering=0) as file:
            for chunk in chunks:
                self._append(file.fileno(), chunk)
                if self._is_saved:
                    return
        raise BadBlobError("a blob is shorter than its signed recipe says", self, self._saved)

    def _append(self, descriptor: int, chunk: bytes) -> None:
        if len(chunk) > self.bytes_left:
            raise BadBlobError("a blob is longer than its signed recipe says", self, self._saved)
        disk.write_at(descriptor, memoryview(chunk), self._saved)
        with self._changed:
            self._saved += len(chunk)
            self._changed.notify_all()


class GrowingDownload(Download):
    """A draft's blob. The thread that saves it adds its frames too, ahead of their bytes."""

    def __init__(self, folder: Path, draft: str) -> None:
        super().__init__(folder, draft, 0)
        self._has_all_frames = False

    @property
    def frames(self) -> list[Frame]:
        return self._frames

    @property
    def saved_bytes(self) -> int:
        return self._saved

    def add(self, frames: Sequence[Frame], *, is_last: bool) -> None:
        with self._changed:
            for frame in frames:
                self._size += frame.coded_size
                self._starts.append(self._size)
                self._frames.append(frame)
            self._has_all_frames = is_last
            self._changed.notify_all()

    def arriving_frames(self) -> Iterator[Frame]:
        for number in itertools.count():
            with self._changed:
                while number == len(self._frames):
                    if self._has_all_frames:
                        return
                    if self._failure:
                        raise self._failure
                    self._changed.wait()
            yield self._frames[number]

    @property
    def _is_saved(self) -> bool:
        return self._has_all_frames and not self.bytes_left


@contextlib.contextmanager
def downloading(
    downloads: Sequence[Download], read: ReadBlob, cancellation: Cancellation
) -> Iterator[None]:
    """Save these in the background, for as long as the block lasts."""
    # On a link that drops, each stream loses what it had in flight.
    is_brittle = any(download.resumed_at for download in downloads)
    stop = Cancellation()
    with Workers(1 if is_brittle else _AT_ONCE, "epaup-download") as workers:
        try:
            with cancellation.interrupting(stop.cancel):
                for download in downloads:
                    workers.submit(download.save, read, stop)
                yield
        finally:
            stop.cancel()
