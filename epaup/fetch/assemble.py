"""Frames, checked and decoded as they arrive, into a release's files."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from epaup.codec.buffers import MOST_CODERS, Buffers
from epaup.codec.frames import decode_frame, fill_repeats, read_spans
from epaup.codec.planes import FRAME
from epaup.errors import CorruptError
from epaup.fetch.download import Download, ReadBlob
from epaup.formats.file_digests import new_hash, signed_digest
from epaup.formats.release import PlacedFrame, place_frames
from epaup.system import disk
from epaup.system.cancellation import Cancellation
from epaup.system.parallel import in_order

if TYPE_CHECKING:
    from epaup.codec.entropy import Bytes
    from epaup.codec.expand import Embedding


class Assembly:
    """A release being built from one blob, and any deltas that line up on top of it.

    Each frame goes through all of them at once, so the releases between are never written.
    """

    def __init__(
        self,
        downloads: Sequence[Download],
        source: Path | None,
        embedding: Embedding | None,
        cancellation: Cancellation,
    ) -> None:
        """`source` is the folder of the release that the first blob is a delta from."""
        self._first, *self._deltas = downloads
        self.release = downloads[-1].hop.release
        self._source = source
        self._embedding = embedding
        self._cancellation = cancellation
        self._buffers = Buffers()
        self._places = list(place_frames(self.release, downloads[-1].hop.recipe))
        self._hashes = {file.name: new_hash(file) for file in self.release.manifest.files}
        self._outputs: dict[str, int] = {}

    def run(self, read: ReadBlob, folder: Path) -> None:
        """Fetch what is not yet saved, and build the verified files in a new folder."""
        if self._first.resumed_at:
            # The link may drop again, and each attempt would decode the same frames for nothing.
            self._first.save(read, self._buffers)
        for delta in self._deltas:
            delta.save(read, self._buffers)
        folder.mkdir(parents=True)
        self._folder = folder
        files = self.release.manifest.files
        with contextlib.ExitStack() as stack:
            for file in files:
                output = disk.allocated(folder / file.name, file.size)
                self._outputs[file.name] = stack.enter_context(output)
            arrivals = stack.enter_context(contextlib.closing(self._first.arrivals(read)))
            size = self.release.size
            in_order(self._write_frame, arrivals, self._hash_frame, size, most_threads=MOST_CODERS)
        for file in files:
            if self._hashes[file.name].hexdigest() != signed_digest(file):
                raise CorruptError(f"{file.name} did not come out as it was signed")

    def _write_frame(self, number: int) -> tuple[PlacedFrame, Bytes]:
        self._cancellation.check()
        place = self._places[number]
        data = self._decode(self._first, number, self._read_source(number))
        for delta in self._deltas:
            data = self._decode(delta, number, data)
        if not place.frame.repeats:
            disk.write_at(self._outputs[place.file.name], data.data, place.offset)
        return place, data

    def _decode(self, download: Download, number: int, before: Bytes | None) -> Bytes:
        frame = download.frames[number]
        payload = download.payload(number, self._buffers)
        reference = before if frame.reference else None
        return decode_frame(frame, payload, reference, self._embedding, self._buffers)

    def _read_source(self, number: int) -> Bytes | None:
        frame = self._first.frames[number]
        if self._source is None or not frame.reference:
            return None
        path = self._source / self._places[number].file.name
        spans = [(span.offset, span.size) for span in frame.reference]
        return read_spans(path, spans, self._buffers.take(FRAME, frame.size))

    def _hash_frame(self, written: tuple[PlacedFrame, Bytes]) -> None:
        place, data = written
        if place.frame.repeats:  # They are read from earlier frames, so they wait for their turn.
            fill_repeats(place.frame, data, place.offset, self._folder / place.file.name)
            disk.write_at(self._outputs[place.file.name], data.data, place.offset)
        self._hashes[place.file.name].update(data.data)
