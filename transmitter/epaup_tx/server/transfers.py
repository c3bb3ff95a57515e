"""Blobs on their way in and out of the server."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from epaup.errors import ConflictError, CorruptError
from epaup.formats.release import blob_id, check_frames
from epaup.names import check_digest
from epaup.transport.channel import CHUNK_BYTES, chunks_of
from epaup_proto.v1.release_pb2 import Recipe
from epaup_tx.storage.blobs import Blobs
from epaup_tx.storage.damage import BlobCheck

T = TypeVar("T")

_FIRST_CHUNK_BYTES = 96 << 10  # Under a second at 1 Mbit/s.
# Threads of their own, so that a slow blob store holds up no head and no report.
_blob_threads = ThreadPoolExecutor(32, "epaup-blobs")


def on_blob_thread(work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(_blob_threads, work, *arguments)


async def outgoing(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    """A blob's chunks, each read while the one before is sent.

    A message that is cut off is lost whole, so none is much larger than what went before it.
    """
    size = _FIRST_CHUNK_BYTES
    upcoming: asyncio.Future[bytes] = on_blob_thread(next, chunks, b"")
    try:
        while chunk := await upcoming:
            upcoming = on_blob_thread(next, chunks, b"")
            while chunk:
                yield chunk[:size]
                chunk = chunk[size:]
                size = min(2 * size, CHUNK_BYTES)
    finally:
        upcoming.cancel()


class Upload:
    """One attempt at uploading a blob. If it is cut short, its file stays for the next attempt.

    That one copies what it needs, since the cut attempt's stream may still be open here.
    """

    def __init__(self, blobs: Blobs, name: str, recipe: Recipe, offset: int, draft: str) -> None:
        check_frames(recipe)
        self._blobs = blobs
        self._name = name
        self._blob = blob_id(recipe)
        self._check = BlobCheck(recipe)
        earlier = _attempts(blobs, name, self._blob) if offset else {}
        if offset and draft:
            earlier |= _attempts(blobs, name, check_digest(draft))
        self._path = blobs.uploads() / f"{name}.{self._blob}.{secrets.token_hex(4)}"
        self._path.touch()
        if offset:
            self._take_over(earlier, offset)

    def write(self, data: bytes) -> None:
        try:
            self._check.feed(data)
            with self._path.open("r+b") as file:
                file.seek(0, 2)
                file.write(data)
        except (CorruptError, OSError):  # Nor is it worth keeping on a full disk.
            self._path.unlink(missing_ok=True)
            raise

    def finish(self) -> None:
        # A stream that is cut off can look as if it had ended, so a short file is kept.
        self._check.finish()
        self._blobs.put(self._name, self._blob, self._path)
        self._path.unlink(missing_ok=True)

    def _take_over(self, earlier: dict[Path, int], offset: int) -> None:
        usable = [path for path, size in earlier.items() if size >= offset]
        if not usable:
            self._path.unlink()
            raise ConflictError("the start of this upload is not here", "upload it again")
        left = offset
        try:
            for chunk in chunks_of(usable[0]):
                self.write(chunk[:left])
                left -= len(chunk)
                if left <= 0:
                    break
        except CorruptError:  # As after a power cut.
            raise ConflictError("the start of this upload is damaged", "upload it again") from None
        finally:
            for path in earlier:
                path.unlink(missing_ok=True)


def uploaded_bytes(blobs: Blobs, name: str, blob: str) -> int:
    return max(_attempts(blobs, name, blob).values(), default=0)


def _attempts(blobs: Blobs, name: str, blob: str) -> dict[Path, int]:
    sizes = {}
    for path in blobs.uploads().glob(f"{name}.{blob}.*"):
        try:
            sizes[path] = path.stat().st_size
        except FileNotFoundError:
            continue
    return sizes
