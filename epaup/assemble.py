"""One recipe's frames, checked and decoded as they arrive, into a release's files."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import shutil
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from epaup import disk
from epaup.codec.frames import decode_frame, read_spans
from epaup.errors import CorruptError, UnavailableError
from epaup.origin import FrameCutter
from epaup.release import PlacedFrame, blob_id, place_frames
from epaup.route import Step
from epaup.workers import in_order

if TYPE_CHECKING:
    from epaup.codec.entropy import Bytes
    from epaup.codec.expand import Embedding

Reader = Callable[[int], Generator[bytes, None, None]]
"""Gives a blob's chunks from an offset."""


class BadBlobError(CorruptError):
    """The blob is at fault, and not what the recipe started from."""


class Assembly:
    """A release being built in `staging/BLOB`. It can be taken up again after any failure."""

    def __init__(self, staging: Path, step: Step) -> None:
        self.step = step
        self.blob = blob_id(step.recipe)
        self.folder = staging / self.blob / "files"
        # Its length is the number of frames written. If a crash makes it lie, the digests tell.
        self._tally = staging / self.blob / "tally"
        self.began_mid_frame = False
        """The last run used bytes that an earlier one left unchecked, and they may be at fault."""

    def frames_done(self) -> int:
        return len(disk.read_file(self._tally) or b"") if self.folder.exists() else 0

    def bytes_left(self) -> int:
        return sum(frame.coded_size for frame in self.step.recipe.frames[self.frames_done() :])

    def discard(self) -> None:
        shutil.rmtree(self.folder.parent, ignore_errors=True)

    def run(
        self,
        read: Reader,
        source: Path | None,
        embedding: Embedding | None,
        count: Callable[[int], None],
    ) -> None:
        """Build and verify the files. `count` is told the coded size of each frame that is done."""
        files = self.step.release.manifest.files
        placed = list(place_frames(self.step.release, self.step.recipe))
        done = self.frames_done()
        if not done:
            shutil.rmtree(self.folder, ignore_errors=True)
            self._tally.unlink(missing_ok=True)
        hashes = {file.name: hashlib.sha256() for file in files}
        with contextlib.ExitStack() as stack:
            outputs = {
                f.name: stack.enter_context(disk.allocated(self.folder / f.name, f.size))
                for f in files
            }
            self.folder.mkdir(parents=True, exist_ok=True)
            tally = stack.enter_context(self._tally.open("ab", buffering=0))
            for item in placed[:done]:
                hashes[item.file.name].update(
                    os.pread(outputs[item.file.name], item.frame.size, item.offset)
                )

            def write(job: tuple[PlacedFrame, bytes | memoryview]) -> tuple[PlacedFrame, Bytes]:
                item, payload = job
                frame, name = item.frame, item.file.name
                if hashlib.sha256(payload).digest() != frame.sha256:
                    raise BadBlobError(f"a frame of {name} is not the one that was signed")
                spans = [(span.offset, span.size) for span in frame.reference]
                reference = read_spans(source / name, spans) if source and spans else None
                data = decode_frame(frame, payload, reference, embedding)
                disk.write_at(outputs[name], data.data, item.offset)
                return item, data

            def finish(written: tuple[PlacedFrame, Bytes]) -> None:
                item, data = written
                hashes[item.file.name].update(data.data)
                tally.write(b".")
                count(item.frame.coded_size)

            with contextlib.closing(self._payloads(read, done)) as payloads:
                jobs = zip(placed[done:], payloads, strict=True)
                in_order(write, jobs, finish, self.step.release.size)
        for file in files:
            if hashes[file.name].hexdigest() != file.sha256:
                raise CorruptError(f"{file.name} did not come out as it was signed")

    def _payloads(self, read: Reader, done: int) -> Generator[bytes | memoryview, None, None]:
        """The frames after the first `done`. A link may drop more often than a frame can cross it."""
        frames = self.step.recipe.frames
        cutter, kept = FrameCutter(frames[done:]), disk.read_file(self._start_of(done)) or b""
        if kept:
            self._start_of(done).unlink()
        self.began_mid_frame = bool(kept)
        offset = sum(frame.coded_size for frame in frames[:done]) + len(kept)
        try:
            with contextlib.closing(read(offset)) as chunks:
                for chunk in itertools.chain([kept], chunks):
                    for payload in _cut(cutter, chunk):
                        done += 1
                        yield payload
                    if cutter.done:
                        return
        except UnavailableError:
            self._start_of(done).write_bytes(cutter.unfinished)
            raise
        raise BadBlobError("a blob is shorter than its signed recipe says")

    def _start_of(self, frame: int) -> Path:
        return self.folder.with_name(f"frame-{frame}")


def _cut(cutter: FrameCutter, chunk: bytes) -> Iterator[bytes | memoryview]:
    try:
        yield from cutter.feed(chunk)
    except CorruptError as error:
        raise BadBlobError(error.message) from None
