"""Finding blobs that are missing or wrong, and remembering them so that nothing builds on them."""

import hashlib
from collections.abc import Iterable, Mapping

from epaup.errors import CorruptError, NotFoundError
from epaup.formats.release import blob_id
from epaup.transport.origin import FrameCutter
from epaup_proto.v1.release_pb2 import Recipe
from epaup_tx.storage.blobs import Blobs
from epaup_tx.storage.catalog import writing
from epaup_tx.storage.database.base import Database


class BlobCheck:
    """Checks a blob against its recipe's frames as its chunks pass."""

    def __init__(self, recipe: Recipe) -> None:
        self._cutter = FrameCutter(recipe.frames)
        self._digests = iter([frame.sha256 for frame in recipe.frames])
        self.feed(b"")

    def feed(self, chunk: bytes) -> None:
        for payload in self._cutter.feed(chunk):
            if hashlib.sha256(payload).digest() != next(self._digests):
                raise CorruptError("a frame differs from its digest in the recipe", "publish again")

    def finish(self) -> None:
        if not self._cutter.done:
            raise CorruptError("a blob is shorter than its recipe says", "publish again")


def is_whole(blobs: Blobs, name: str, recipe: Recipe) -> bool:
    """Read a recipe's blob to its end."""
    try:
        check = BlobCheck(recipe)
        for chunk in blobs.read(name, blob_id(recipe), 0):
            check.feed(chunk)
        check.finish()
    except (CorruptError, NotFoundError):
        return False
    return True


def missing_or_cut(blobs: Blobs, name: str, expected: Mapping[str, int]) -> set[str]:
    """The blobs that are not stored with the size expected. None of them is read."""
    stored = blobs.sizes(name, list(expected))
    return {blob for blob, size in expected.items() if stored.get(blob) != size}


def note_damage(
    database: Database, name: str, damaged: Iterable[str], mended: Iterable[str] = ()
) -> None:
    with writing(database) as catalog:
        catalog.mark_damaged(name, damaged)
        catalog.mark_whole(name, mended)
