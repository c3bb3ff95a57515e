"""What a receiver does ahead of a head, so that little is left to do when it comes.

While a publisher codes a step, its frames arrive here as a draft, and are decoded into a scratch
folder. A fetch whose record names that draft takes the folder, if it has the signed digests.
Between steps, the live release is sorted for the delta that will follow it.

None of this is needed. A draft that fails leaves the bytes that it saved to an ordinary fetch, and
one that no head names is dropped after `LIMITS.draft_seconds`.

Threads: any thread may call. Each draft has two of its own, which end with it.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Generator
from pathlib import Path

from epaup.codec.orders import Orders, PreparedOrders
from epaup.errors import EpaupError, explain
from epaup.fetch.assemble import Assembly, Materials
from epaup.fetch.download import Download, GrowingDownload
from epaup.fetch.sharing import Neighbours
from epaup.formats.file_digests import signed_digest
from epaup.formats.release import Release, blob_id, blob_size
from epaup.limits import LIMITS
from epaup.store import Store
from epaup.system import disk
from epaup.system.cancellation import Cancellation, CancelledError
from epaup.system.threads import start_thread
from epaup.transport.connection import Connection
from epaup.transport.origin import Origin
from epaup.trust.drafts import TrustedDraft
from epaup_proto.v1.release_pb2 import Base, Recipe

log = logging.getLogger("epaup.fetch")

_POLL_SECONDS = 0.05


class Drafts:
    """Those of one store."""

    def __init__(self, origin: Origin, store: Store) -> None:
        self._origin = origin
        self._store = store
        self._arriving: dict[str, _Arriving] = {}
        self._prepared = PreparedOrders(for_decoding=True)
        self._is_closed = False
        self._lock = threading.Lock()

    def begin(
        self, draft: TrustedDraft, check_base: Callable[[Base], object] | None = None
    ) -> None:
        """Start on a draft, if its source is here or on its way. `check_base` may refuse it."""
        if not isinstance(self._origin, Connection):
            return
        source = draft.source
        with self._lock:
            own = self._of(draft.name)
            before = next((a for a in own if source and a.draft.sequence == source.version), None)
            is_near = not source or before or source.release in self._store.held(draft.name)
            if not is_near or self._is_closed or draft.id in self._arriving:
                return
            for rival in own:
                if rival.draft.sequence >= draft.sequence:
                    rival.drop()
            if sum(not each.is_dropped for each in self._arriving.values()) >= LIMITS.drafts:
                return
            arriving = _Arriving(draft, self._origin, self._store)
            arguments = arriving, before, check_base
            threading.Thread(None, self._run, "epaup-draft", arguments, daemon=True).start()
            self._arriving[draft.id] = arriving

    def take(self, release: Release, cancellation: Cancellation) -> int:
        """Wait for the draft that a release names, and put what it gave in the store.

        Gives the bytes that were fetched. The caller is the one fetch of that name.
        """
        with self._lock:
            own = self._of(release.name)
        fetched = 0
        for arriving in own:
            if arriving.draft.id == release.record.draft:
                fetched += arriving.hand_over(release, cancellation)
            elif arriving.draft.sequence <= release.version:
                fetched += arriving.hand_over(None, cancellation)
        return fetched

    def drop(self, name: str, up_to: int) -> None:
        """Let go of a name's drafts, once the head of their sequence has been dealt with."""
        with self._lock:
            for arriving in self._of(name):
                if arriving.draft.sequence <= up_to:
                    arriving.drop()

    def size_besides(self, name: str) -> int:
        """Of the files that other names' drafts are building."""
        return sum(arriving.draft.size for arriving in self._besides(name))

    def make_way_for(self, name: str) -> bool:
        """Drop other names' drafts, whose room a download needs. False if there were none."""
        others = self._besides(name)
        for arriving in others:
            arriving.drop()
        return bool(others)

    def expect_step(self, release: Release) -> None:
        """Prepare for a delta from a release that has gone live, if it came as one itself."""
        if release.record.chain.deltas:
            folder = self._store.folder(release.name, release.digest)
            files = {file.name: folder / file.name for file in release.manifest.files}
            self._prepared.prepare(release, files)

    def orders(self, name: str, release: str) -> Orders | None:
        return self._prepared.take(name, release)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            all_arriving = list(self._arriving.values())
        self._prepared.close()
        for arriving in all_arriving:
            arriving.drop()
        for arriving in all_arriving:
            arriving.is_gone.wait()

    def _besides(self, name: str) -> list[_Arriving]:
        with self._lock:
            return [a for a in self._arriving.values() if a.draft.name != name and not a.is_dropped]

    def _of(self, name: str) -> list[_Arriving]:
        own = [each for each in self._arriving.values() if each.draft.name == name]
        return sorted(own, key=lambda each: each.draft.sequence)

    def _run(
        self,
        arriving: _Arriving,
        before: _Arriving | None,
        check_base: Callable[[Base], object] | None,
    ) -> None:
        try:
            if check_base:
                check_base(arriving.draft.manifest.base)
            arriving.run(before, self.orders)
        except (EpaupError, OSError) as error:
            log.debug("a draft of %s is left: %s", arriving.draft.name, explain(error).line)
        except CancelledError:
            pass
        finally:
            with self._lock:
                del self._arriving[arriving.draft.id]
            arriving.end()


class _Arriving:
    """One draft. Its thread keeps its folder until it is handed over, dropped or too old."""

    def __init__(self, draft: TrustedDraft, connection: Connection, store: Store) -> None:
        self.draft = draft
        self.is_gone = threading.Event()
        self._connection = connection
        self._store = store
        self._neighbours = Neighbours(store, draft.name)
        self._stop = Cancellation()
        self._has_ended = threading.Event()
        self._is_released = threading.Event()
        self._in_hand = threading.Lock()
        self._folder: Path | None = None
        self._download: GrowingDownload | None = None
        self._digests: dict[str, str] = {}

    @property
    def is_dropped(self) -> bool:
        return self._is_released.is_set()

    def run(self, before: _Arriving | None, orders: Callable[[str, str], Orders | None]) -> None:
        name, source = self.draft.name, self.draft.source
        while before and not before.is_gone.wait(_POLL_SECONDS):
            self._stop.check()
        if source and source.release not in self._store.held(name):
            return
        # If a neighbour has the turn, it will have the release, and it may be the publisher.
        with self._neighbours.turn(self.draft.id, self._stop) as is_ours:
            if not is_ours:
                return
            with disk.scratch_folder(self._store.root) as self._folder:
                try:
                    self._build(self._folder, orders(name, source.release) if source else None)
                except (EpaupError, OSError, CancelledError) as error:
                    log.debug("a draft of %s was cut short: %r", name, error)
                self._has_ended.set()
                self._is_released.wait(LIMITS.draft_seconds)
                with self._in_hand:
                    self._folder = None

    def hand_over(self, release: Release | None, cancellation: Cancellation) -> int:
        """With no release, it has been passed over, but its blob may be on the route."""
        if release is None:
            self._stop.cancel()
        try:
            with cancellation.interrupting(self._stop.cancel):
                self._has_ended.wait()
            with self._in_hand:
                if self._folder is None or self._download is None:
                    return 0
                if not (release and self._install(release, self._folder)):
                    self._keep_blob(release, self._download)
                return self._download.saved_bytes
        finally:
            self.drop()

    def drop(self) -> None:
        self._stop.cancel()
        self._is_released.set()

    def end(self) -> None:
        self._has_ended.set()
        self.is_gone.set()

    def _build(self, folder: Path, orders: Orders | None) -> None:
        name, source = self.draft.name, self.draft.source
        materials = Materials(self._store.folder(name, source.release) if source else None, orders)
        download = self._download = GrowingDownload(folder, self.draft.id)
        assembly = Assembly([download], materials, folder / "files", self._stop)
        receiving = start_thread(lambda: download.save_from(self._chunks(download)), "epaup-draft")
        try:
            assembly.run(self.draft.manifest, [download.arriving_frames()])
            self._digests = assembly.digests()
        finally:
            self._stop.cancel()
            receiving.join()

    def _chunks(self, download: GrowingDownload) -> Generator[bytes, None, None]:
        parts = self._connection.read_draft(self.draft.name, self.draft.id, self._stop)
        with contextlib.closing(parts):
            for part in parts:
                for envelope in part.frames:
                    download.add(self.draft.accept(envelope), is_last=self.draft.has_all_frames)
                self._neighbours.note_progress()
                yield part.data

    def _install(self, release: Release, folder: Path) -> bool:
        if self._digests != {file.name: signed_digest(file) for file in release.manifest.files}:
            return False
        self._store.install(release, folder / "files")
        return True

    def _keep_blob(self, release: Release | None, download: GrowingDownload) -> None:
        """An ordinary fetch then checks what was saved, and resumes after it."""
        if release is None and not self.draft.has_all_frames:
            return
        recipe = release.record.recipes[0] if release else Recipe(frames=download.frames)
        staging = self._store.staging(self.draft.name)
        saved = Download(staging, blob_id(recipe), blob_size(recipe))
        if download.saved_bytes > saved.resumed_at:
            staging.mkdir(parents=True, exist_ok=True)
            download.path.replace(saved.path)
