"""Frames, checked and decoded as they arrive, into a release's files."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epaup.codec.buffers import MOST_CODERS, Buffers
from epaup.codec.frames import decode_frame, fill_repeats, read_spans
from epaup.codec.planes import FRAME
from epaup.errors import CorruptError
from epaup.fetch.download import BadBlobError, Download
from epaup.formats.file_digests import Hash, new_hash, signed_digest
from epaup.formats.release import PlacedFrame, lay_frames
from epaup.formats.whole_copy import Unpacker
from epaup.system import disk
from epaup.system.cancellation import Cancellation
from epaup.system.parallel import in_order
from epaup_proto.v1.release_pb2 import Frame, Manifest

if TYPE_CHECKING:
    from epaup.codec.entropy import Bytes
    from epaup.codec.expand import Embedding
    from epaup.codec.orders import Orders


@dataclass(frozen=True)
class Materials:
    """What a recipe's frames are decoded against."""

    source: Path | None = None
    """The folder of the release that it is a delta from."""
    orders: Orders | None = None
    """That release's, if they were prepared."""
    embedding: Embedding | None = None


class Assembly:
    """Files being built from one blob, and any deltas that line up on top of it.

    Each frame goes through all of them at once, so the releases between are never written.
    """

    def __init__(
        self,
        downloads: Sequence[Download],
        materials: Materials,
        folder: Path,
        cancellation: Cancellation,
    ) -> None:
        self._first, *self._deltas = downloads
        self._materials = materials
        self._folder = folder
        self._cancellation = cancellation
        self._buffers = Buffers()
        self._hashes: dict[str, Hash] = {}
        self._outputs: dict[str, int] = {}

    def run(self, manifest: Manifest, frames: Sequence[Iterable[Frame]]) -> None:
        """Build the files in a new folder. `frames` has those of each blob."""
        self._hashes = {file.name: new_hash(file) for file in manifest.files}
        size = sum(file.size for file in manifest.files)
        with _allocated(manifest, self._folder) as self._outputs:
            places = lay_frames(manifest, frames[-1])
            jobs = enumerate(zip(places, *frames[:-1], strict=True))
            in_order(self._write_frame, jobs, self._hash_frame, size, most_threads=MOST_CODERS)

    def digests(self) -> dict[str, str]:
        return {name: hashed.hexdigest() for name, hashed in self._hashes.items()}

    def check(self, manifest: Manifest) -> None:
        digests = self.digests()
        for file in manifest.files:
            if digests[file.name] != signed_digest(file):
                raise CorruptError(f"{file.name} did not come out as it was signed")

    def _write_frame(self, job: tuple[int, tuple[Any, ...]]) -> tuple[PlacedFrame, Bytes]:
        self._cancellation.check()
        number, (place, *earlier) = job
        first, *later = *earlier, place.frame
        data = self._decode_first(number, first, place.file.name)
        for delta, frame in zip(self._deltas, later, strict=True):
            payload = delta.payload(number, self._buffers)
            data = decode_frame(
                frame, payload, data if frame.reference else None, None, self._buffers
            )
        if not place.frame.repeats:
            disk.write_at(self._outputs[place.file.name], data.data, place.offset)
        return place, data

    def _decode_first(self, number: int, frame: Frame, file: str) -> Bytes:
        given = self._materials
        reference = None
        if given.source and frame.reference:
            spans = [(span.offset, span.size) for span in frame.reference]
            reference = read_spans(
                given.source / file, spans, self._buffers.take(FRAME, frame.size)
            )
        order = given.orders.find(file, frame) if given.orders else None
        payload = self._first.payload(number, self._buffers)
        return decode_frame(frame, payload, reference, given.embedding, self._buffers, order)

    def _hash_frame(self, written: tuple[PlacedFrame, Bytes]) -> None:
        place, data = written
        if place.frame.repeats:  # They are read from earlier frames, so they wait for their turn.
            fill_repeats(place.frame, data, place.offset, self._folder / place.file.name)
            disk.write_at(self._outputs[place.file.name], data.data, place.offset)
        self._hashes[place.file.name].update(data.data)


def unpack_copy(download: Download, manifest: Manifest, folder: Path) -> None:
    """Build verified files in a new folder from a whole copy."""
    unpacker = Unpacker(manifest)
    with _allocated(manifest, folder) as outputs:
        try:
            for chunk in download.chunks():
                for file, offset, block in unpacker.blocks(chunk):
                    disk.write_at(outputs[file.name], block, offset)
            unpacker.finish()
        except BadBlobError:
            raise
        except CorruptError as error:  # There is no telling which of its bytes are wrong.
            raise BadBlobError(error.message, download, 0) from None


@contextlib.contextmanager
def _allocated(manifest: Manifest, folder: Path) -> Iterator[dict[str, int]]:
    folder.mkdir(parents=True)
    with contextlib.ExitStack() as stack:
        yield {
            file.name: stack.enter_context(disk.allocated(folder / file.name, file.size))
            for file in manifest.files
        }
