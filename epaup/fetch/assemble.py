"""Frames, checked and decoded as they arrive, into a release's files."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from epaup.codec.frames import decode_frame, read_spans
from epaup.errors import CorruptError
from epaup.fetch.download import Download, Payload, Reader
from epaup.fetch.route import Hop
from epaup.formats.release import place_frames
from epaup.system import disk
from epaup.system.parallel import in_order

if TYPE_CHECKING:
    from epaup.codec.entropy import Bytes
    from epaup.codec.expand import Embedding


class Assembly:
    """A release being built from one blob, and any deltas on top of that.

    Each frame goes through all of them at once, so the releases between are never written or hashed.
    After a failure nothing is fetched twice. One blob alone carries on in the files that it was
    writing. Several are saved as they came, since the next try may be for another version.
    """

    def __init__(self, first: Download, *later: Download) -> None:
        self.first, self.later = first, later
        self.release = (first, *later)[-1].step.release
        self.folder = first.folder / "files"
        # Its length is the number of frames written. If a crash makes it lie, the digests tell.
        self._tally = first.folder / "tally"

    def frames_done(self) -> int:
        done = len(disk.read_file(self._tally) or b"") if self.folder.exists() else 0
        return min(done, len(self.first.frames))

    def discard(self) -> None:
        for download in (self.first, *self.later):
            shutil.rmtree(download.folder, ignore_errors=True)

    def run(
        self,
        read: Reader,
        source: Path | None,
        embedding: Embedding | None,
        count: Callable[[int], None],
    ) -> None:
        """Build and verify the files, once the deltas are saved. `count` is told each frame's size."""
        files, done = self.release.manifest.files, self.frames_done()
        placed = list(place_frames(self.first.step.release, self.first.step.recipe))
        hashes = {file.name: hashlib.sha256() for file in files}
        if not done:
            shutil.rmtree(self.folder, ignore_errors=True)
            self._tally.unlink(missing_ok=True)
        saved = 0 if done else self.first.frames_saved()
        saves = bool(self.later or saved)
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

            def write(job: tuple[int, Payload]) -> tuple[int, Bytes]:
                number, payload = job[0], job[1] if saves else self.first.check(*job)
                frame, name = placed[number].frame, placed[number].file.name
                spans = [(span.offset, span.size) for span in frame.reference]
                reference = read_spans(source / name, spans) if source and spans else None
                data = decode_frame(frame, payload, reference, embedding)
                for delta in self.later:
                    frame = delta.frames[number]
                    reference = data if frame.reference else None
                    data = decode_frame(frame, delta.saved(number), reference, None)
                disk.write_at(outputs[name], data.data, placed[number].offset)
                return number, data

            def finish(written: tuple[int, Bytes]) -> None:
                item, data = placed[written[0]], written[1]
                hashes[item.file.name].update(data.data)
                if not saves:
                    tally.write(b".")
                    count(item.frame.coded_size)

            arriving = self.first.saving(read, count) if saves else self.first.payloads(read, done)
            with contextlib.closing(arriving):
                payloads = itertools.chain(map(self.first.saved, range(saved)), arriving)
                in_order(write, enumerate(payloads, done), finish, self.release.size)
        for file in files:
            if hashes[file.name].hexdigest() != file.sha256:
                raise CorruptError(f"{file.name} did not come out as it was signed")


def assemblies_of(route: Sequence[Download]) -> Iterator[Assembly]:
    """As few as will do. A blob that is under way alone is finished alone."""
    start = 0
    for end, following in enumerate([*route[1:], None], 1):
        assembly = Assembly(*route[start:end])
        if (
            not following
            or assembly.frames_done()
            or not _lines_up(route[start].step, following.step)
        ):
            yield assembly
            start = end


def bytes_left(download: Download) -> int:
    """What has yet to be fetched of a blob."""
    done = Assembly(download).frames_done() or download.frames_saved()
    return download.offsets[-1] - download.offsets[done]


def _lines_up(first: Hop, delta: Hop) -> bool:
    """Whether each frame of the delta needs nothing but the frame in its own place."""
    before, after = (list(place_frames(step.release, step.recipe)) for step in (first, delta))
    return (
        not delta.recipe.embedding
        and len(before) == len(after)
        and all(
            (old.file.name, old.frame.size) == (new.file.name, new.frame.size)
            and [(s.offset, s.size) for s in new.frame.reference]
            in ([], [(new.offset, new.frame.size)])
            for old, new in zip(before, after, strict=True)
        )
    )
