"""Finding blobs that are missing or wrong, and remembering them so that nothing builds on them."""

import functools
import hashlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from epaup.errors import CorruptError, NotFoundError
from epaup.formats.release import blob_id, blob_size
from epaup.names import digest_of
from epaup.transport.origin import FrameCutter
from epaup_proto.v1.release_pb2 import Frame, Manifest, Recipe, Record
from epaup_tx.storage.blobs import Blobs, Stored
from epaup_tx.storage.catalog import RouteEntry, writing
from epaup_tx.storage.database.base import Database

if TYPE_CHECKING:
    from epaup.formats.whole_copy import Unpacker

_TRUSTED_SECONDS = 3600


class BlobCheck:
    """Checks a blob against its recipe's frames as its chunks pass."""

    def __init__(self, recipe: Recipe) -> None:
        self._cutter = FrameCutter([])
        self._digests: deque[bytes] = deque()
        self.expect(recipe.frames)

    def expect(self, frames: Sequence[Frame]) -> None:
        """The blob goes on with these."""
        self._cutter.expect(frames)
        self._digests.extend(frame.sha256 for frame in frames)
        self.feed(b"")

    def feed(self, chunk: bytes) -> None:
        for payload in self._cutter.feed(chunk):
            if hashlib.sha256(payload).digest() != self._digests.popleft():
                raise CorruptError("a frame differs from its digest in the recipe", "publish again")

    def finish(self) -> None:
        if not self._cutter.done:
            raise CorruptError("a blob is shorter than its recipe says", "publish again")


class Expected(NamedTuple):
    """A blob as it should be."""

    blob: str
    size: int
    new_check: Callable[[], "BlobCheck | Unpacker"]
    is_copy: bool = False

    def is_fresh(self, stored: Stored | None) -> bool:
        """A whole copy was checked as it was made, by whichever process that was."""
        if not self.is_copy or stored is None or stored.size != self.size:
            return False
        return stored.written_at > time.time() - _TRUSTED_SECONDS


def expected_blobs(record: Record, entry: RouteEntry) -> list[Expected]:
    """A record's blobs, with its whole copy if it has one. The first is the one on its route."""
    found = [
        Expected(blob_id(recipe), blob_size(recipe), functools.partial(BlobCheck, recipe))
        for recipe in record.recipes
    ]
    if entry.blob == digest_of(record.manifest):
        from epaup.formats.whole_copy import Unpacker  # It imports numpy.

        check = functools.partial(Unpacker, Manifest.FromString(record.manifest))
        found.append(Expected(entry.blob, entry.blob_bytes, check, is_copy=True))
    return sorted(found, key=lambda expected: expected.blob != entry.blob)


class RecentChecks:
    """The blobs on each name's last route that this process has lately checked or taken in.

    So the steps of a run read nothing, and no publish builds on a blob that has long lain unread.
    Any thread may call.
    """

    def __init__(self) -> None:
        self._checked: dict[str, dict[tuple[str, Stored], float]] = {}

    def due(self, name: str, stored: Mapping[str, Stored]) -> set[str]:
        recent = self._recent(name)
        return {blob for blob, state in stored.items() if (blob, state) not in recent}

    def keep(self, name: str, stored: Mapping[str, Stored]) -> None:
        """Those that were due count as checked now."""
        recent = self._recent(name)
        now = time.time()
        self._checked[name] = {item: recent.get(item, now) for item in stored.items()}

    def forget(self, name: str) -> None:
        self._checked.pop(name, None)

    def _recent(self, name: str) -> dict[tuple[str, Stored], float]:
        since = time.time() - _TRUSTED_SECONDS
        return {item: at for item, at in self._checked.get(name, {}).items() if at > since}


def is_whole(
    blobs: Blobs, name: str, expected: Expected, deadline: float = math.inf
) -> bool | None:
    """Read a blob to its end. None if `time.monotonic` passes the deadline first."""
    try:
        check = expected.new_check()
        for chunk in blobs.read(name, expected.blob, 0):
            if time.monotonic() > deadline:
                return None
            check.feed(chunk)
        check.finish()
    except (CorruptError, NotFoundError):
        return False
    return True


def missing_or_cut(stored: Mapping[str, Stored], expected: Mapping[str, int]) -> set[str]:
    """The blobs that are not stored with the size expected."""
    sizes = {blob: state.size for blob, state in stored.items()}
    return {blob for blob, size in expected.items() if sizes.get(blob) != size}


def note_damage(
    database: Database, name: str, damaged: Iterable[str], mended: Iterable[str] = ()
) -> None:
    with writing(database) as catalog:
        catalog.mark_damaged(name, damaged)
        catalog.mark_whole(name, mended)
