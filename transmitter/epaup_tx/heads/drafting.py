"""A blob that goes to the transmitter while it is still being coded.

Each batch of frames is signed as a draft, which the transmitter passes on to receivers at once.
The commit follows the last frame in the same call. If anything goes wrong, the blob is uploaded in
the ordinary way from where the draft got to, and that raises any error which lasts.

Threads: coding threads call `add`, and gRPC's own takes the parts. One thread does all else.
"""

import contextlib
import logging
import os
import queue
import threading
from collections.abc import Iterator
from pathlib import Path

from epaup.errors import EpaupError
from epaup.fetch.sharing import Neighbours
from epaup.system.progress import Progress
from epaup.transport.channel import CHUNK_BYTES
from epaup.transport.connection import DraftCall
from epaup.trust.drafts import DraftSigner
from epaup_proto.v1.release_pb2 import Frame, Manifest, Recipe
from epaup_proto.v1.transmitter_pb2 import CommitRequest, DraftPart
from epaup_proto.v1.trust_pb2 import Draft
from epaup_tx.heads.session import Session
from epaup_tx.storage.blobs import draft_file

log = logging.getLogger("epaup.publisher")

_POLL_SECONDS = 0.05
_FIRST_PART_BYTES = 32 << 10


class DraftSender:
    """`is_for_all`: every follower is to get this release, and by this blob."""

    def __init__(self, session: Session, progress: Progress, *, is_for_all: bool) -> None:
        self.id = ""
        self._session = session
        self._progress = progress
        self._is_for_all = is_for_all
        # A server in the same home reads the blob's own file, so it is sent only the frames.
        self._is_home = not session.locator.given
        self._queue: queue.SimpleQueue[Frame | DraftPart | None] = queue.SimpleQueue()
        self._call: DraftCall | None = None
        self._blob: Path | None = None
        self._added_bytes = self._sent_bytes = 0
        self._sent = threading.Condition()
        self._recipe = Recipe()
        self._neighbours = Neighbours(session.store, session.name)
        self.has_neighbours = bool(self._neighbours.held())
        self._turn = contextlib.ExitStack()
        self._resources = contextlib.ExitStack()

    def open(self, manifest: Manifest, recipe: Recipe, blob: Path, *, is_copied: bool) -> None:
        """Begin, with a blob's file that exists. `is_copied`: the files are being put on disk too."""
        session = self._session
        if self._is_home and not session.locator.files.is_served():
            return
        body = Draft(
            fleet=session.locator.invite().fleet,
            name=session.name,
            sequence=session.current.next_sequence,
            manifest=manifest,
            source=recipe.source if recipe.HasField("source") else None,
        )
        signer = DraftSigner(body, session.key)
        first = DraftPart(
            name=session.name,
            opening=signer.opening,
            is_for_all=self._is_for_all,
            is_in_home=self._is_home,
        )
        try:
            if self._is_home:
                shown = draft_file(session.locator.blobs(), session.name, signer.id)
                shown.hardlink_to(blob)
                self._resources.callback(shown.unlink, missing_ok=True)
            if is_copied:  # Receivers on this machine wait for that copy, and decode nothing.
                self._turn.enter_context(self._neighbours.turn(signer.id))
            self._call = session.locator.connection.send_draft(self._parts(first, signer, blob))
        except (EpaupError, OSError) as error:
            log.debug("%s is sent with no draft: %s", session.name, error)
            return
        self.id, self._blob, self._recipe = signer.id, blob, recipe

    def add(self, frame: Frame) -> None:
        """The next frame, whose bytes are in the blob's file."""
        if self._call:
            self._added_bytes += frame.coded_size
            self._queue.put(frame)
            self._neighbours.note_progress()

    def release_neighbours(self) -> None:
        """The copy is in the publisher's store."""
        self._turn.close()

    def carries(self, blob: Path) -> bool:
        """Whether `finish` stores this blob."""
        return blob == self._blob

    def drain(self) -> None:
        """Wait until all of the blob is on its way."""
        with self._sent:
            while self._call and self._sent_bytes < self._added_bytes and not self._call.is_done():
                self._progress("uploading", self._sent_bytes, self._added_bytes)
                self._sent.wait(_POLL_SECONDS)

    def finish(self, commit: CommitRequest | None) -> list[str] | None:
        """Have the blob stored. If the commit was made too, give the name's followers."""
        call, self._call = self._call, None
        if call is None or self._blob is None:
            return None
        self._queue.put(DraftPart(is_end=True, commit=commit))
        try:
            answer = call.result()
        except EpaupError as error:
            log.debug("a draft of %s was cut short: %s", self._session.name, error.message)
            self._session.upload(self._recipe, self._blob, self.id)
            return None
        finally:
            call.cancel()
        return list(answer.committed.followers) if answer.HasField("committed") else None

    def close(self) -> None:
        self._queue.put(None)
        if self._call:
            self._call.cancel()
            self._call = None
        self._turn.close()
        self._resources.close()

    def _parts(self, first: DraftPart, signer: DraftSigner, blob: Path) -> Iterator[DraftPart]:
        yield first
        with contextlib.suppress(FileNotFoundError), blob.open("rb", buffering=0) as file:
            while True:
                items = [self._queue.get()]
                while not self._queue.empty():
                    items.append(self._queue.get())
                frames = [item for item in items if isinstance(item, Frame)]
                if frames:
                    yield from self._parts_of(frames, signer, file.fileno())
                if len(frames) < len(items):
                    yield from (item for item in items if isinstance(item, DraftPart))
                    return

    def _parts_of(self, frames: list[Frame], signer: DraftSigner, file: int) -> Iterator[DraftPart]:
        signed = [signer.sign(frames)]
        end = self._sent_bytes + sum(frame.coded_size for frame in frames)
        while signed or self._sent_bytes < end:
            size = end - self._sent_bytes
            data = b""
            if not self._is_home:
                # A part is passed on only once it is whole, and a link starts slowly.
                size = min(size, CHUNK_BYTES, max(_FIRST_PART_BYTES, self._sent_bytes // 4))
                data = os.pread(file, size, self._sent_bytes)
            yield DraftPart(frames=signed, data=data)
            signed = []
            with self._sent:
                self._sent_bytes += size
                self._sent.notify_all()
