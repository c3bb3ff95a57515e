"""The one verifying fetch: from a trusted pointer to a verified folder in a store.

`run` reads the record that the pointer names, and plans the route with the fewest bytes from what
the store holds. Each blob on the route is saved in the store's staging folder as it arrives. Its
frames are checked and decoded into new files, which are installed if they have the signed
digests. A bad blob leads to another route, and a wrong result to a route from nothing.

The account's other stores on this machine come before the origin. A release that one of them holds
is taken from there, as the target or as a delta's source, and one that it is fetching is waited for.

There is one way to resume: the saved part of a blob is never fetched again, by any later
`Fetcher`, whichever version it aims at. The store's `collect` deletes what is saved.

Threads: one thread calls `read_record` and `run`, and only one fetch of a name runs in a store.
`run` decodes on helper threads, which may call `progress` and end before it returns. Any thread
may call `cancel` and read the counts.
"""

from __future__ import annotations

import contextlib
import logging
import shutil
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING

from epaup.errors import CorruptError, NotFoundError
from epaup.fetch.assemble import Assembly
from epaup.fetch.download import BadBlobError, Download
from epaup.fetch.route import Hop, plan_route, split_route
from epaup.fetch.sharing import Neighbours
from epaup.formats.release import Release, open_release
from epaup.names import digest_of
from epaup.store import Store
from epaup.system import disk
from epaup.system.cancellation import Cancellation
from epaup.system.progress import Progress, silent
from epaup.transport.connection import Connection
from epaup.transport.export.layout import MEND
from epaup.transport.export.origin import Export
from epaup.transport.origin import Origin
from epaup_proto.v1.release_pb2 import Pointer

if TYPE_CHECKING:
    from epaup.codec.expand import Embedding

log = logging.getLogger("epaup.fetch")


class Fetcher:
    """One attempt to get a release. Its counts can be read after a failure too."""

    def __init__(
        self,
        origin: Origin,
        store: Store,
        name: str,
        *,
        record: bytes = b"",
        embedding: Callable[[], Embedding | None] = lambda: None,
        progress: Progress = silent,
    ) -> None:
        """`record` is one that is already at hand. It is used only if a pointer names it."""
        self.fetched_bytes = 0
        self.blob_bytes = 0
        """Those that are not fetched again after a failure, as records are."""
        self.damaged_records: set[str] = set()
        """The digests of the records that have a bad blob at the origin."""
        self._origin = origin
        self._store = store
        self._name = name
        self._staging = store.staging(name)
        self._neighbours = Neighbours(store, name)
        self._embedding = embedding
        self._progress = progress
        self._cancellation = Cancellation()
        self._given_record = record
        self._records: dict[str, bytes] = {}
        self._expected_bytes = 0
        self._bad_blobs: set[str] = set()
        self._refetched_blobs: set[str] = set()
        self._from_nothing = False

    def cancel(self) -> None:
        """Make `run` and `read_record` raise CancelledError, even while they wait for the link."""
        self._cancellation.cancel()

    def read_record(self, pointer: Pointer) -> Release:
        """The checked record and manifest that a pointer names, without any of its files."""
        self._cancellation.check()
        stored = self._store.release(self._name, pointer)
        if stored:
            return stored
        if pointer.record not in self._records:
            self._records[pointer.record] = self._fetch_record(pointer.record)
        return open_release(self._name, pointer, self._records[pointer.record])

    def run(self, pointer: Pointer) -> Release:
        """Put the release in the store, unless it is there and intact."""
        target = self.read_record(pointer)
        while not self._store.is_intact(target) and not self._neighbours.take(target):
            with self._neighbours.turn(target.digest, self._cancellation) as is_ours:
                if is_ours and not self._neighbours.take(target):
                    self._download(target)
        self._store.remember(target)
        return target

    def _download(self, target: Release) -> None:
        label = f"{self._name}@{target.version}"
        fault = f"no route to {label} is left"
        while not self._store.is_intact(target):
            route = self._plan(target)
            if route is None:
                raise self._cannot_fetch(label, fault)
            try:
                self._follow(route)
            except BadBlobError as error:
                fault = error.message
                log.warning("%s: %s; looking for another route", label, fault)
                self._blame(error)
            except CorruptError as error:
                if self._from_nothing:
                    raise self._cannot_fetch(label, error.message) from None
                log.warning("%s: %s; starting again from nothing", label, error.message)
                self._from_nothing = True

    def _fetch_record(self, digest: str) -> bytes:
        encoded = self._given_record
        if digest_of(encoded) != digest:
            encoded = self._origin.record(self._name, digest, self._cancellation)
        self.fetched_bytes += len(encoded)
        self._neighbours.note_progress()
        return encoded

    def _plan(self, target: Release) -> list[Hop] | None:
        held = set()
        if not self._from_nothing:
            held = (self._store.held(self._name) | self._neighbours.held()) - {target.digest}
        return plan_route(target, held, self._cost, self.read_record)

    def _cost(self, hop: Hop) -> int | None:
        if hop.recipe.embedding and not self._can_expand(hop):
            return None
        download = Download(self._staging, hop)
        if download.blob in self._bad_blobs:
            return None
        return download.bytes_left

    def _can_expand(self, hop: Hop) -> bool:
        if self._from_nothing:
            return False
        embedding = self._embedding()
        return embedding is not None and embedding.digest == hop.recipe.embedding

    def _follow(self, route: list[Hop]) -> None:
        downloads = [Download(self._staging, hop) for hop in route]
        self._clear_staging_but(downloads)
        self._expected_bytes = self.fetched_bytes + sum(each.bytes_left for each in downloads)
        lasting = self._store.held(self._name) | {route[-1].release.digest}
        start = route[0].source
        if start is not None and start.release not in lasting:
            self._take_source(start)
        for hops in split_route(route):
            self._assemble(hops)
            # So that a long route takes the disk of two releases, and not of all.
            source = hops[0].source
            if source is not None and source.release not in lasting:
                self._store.delete(self._name, source.release)

    def _take_source(self, source: Pointer) -> None:
        with contextlib.suppress(NotFoundError):
            if self._neighbours.take(self.read_record(source)):
                return
        raise CorruptError(f"another store's copy of version {source.version} cannot be used")

    def _clear_staging_but(self, downloads: list[Download]) -> None:
        needed = {download.path for download in downloads}
        for path in set(disk.listing(self._staging)) - needed:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def _assemble(self, hops: list[Hop]) -> None:
        first = hops[0]
        source = None
        if first.source is not None:
            source = self._store.folder(self._name, first.source.release)
        embedding = self._embedding() if first.recipe.embedding else None
        downloads = [Download(self._staging, hop) for hop in hops]
        assembly = Assembly(downloads, source, embedding, self._cancellation)
        folder = self._staging / "files"
        try:
            assembly.run(self._read_blob, folder)
            self._store.install(assembly.release, folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _read_blob(self, blob: str, offset: int) -> Generator[bytes, None, None]:
        chunks = self._origin.read(self._name, blob, offset, self._cancellation)
        with contextlib.closing(chunks):
            for chunk in chunks:
                self.fetched_bytes += len(chunk)
                self.blob_bytes += len(chunk)
                self._neighbours.note_progress()
                self._progress(f"fetching {self._name}", self.fetched_bytes, self._expected_bytes)
                yield chunk
                self._cancellation.check()

    def _blame(self, error: BadBlobError) -> None:
        """Leave things so that the next route does not fail in the same way."""
        download = error.download
        download.forget_from(error.offset)
        if error.may_be_local and download.blob not in self._refetched_blobs:
            self._refetched_blobs.add(download.blob)
            return
        if isinstance(self._origin, Connection) and self._origin.bypass.take_blame(self._name):
            return
        self._bad_blobs.add(download.blob)
        self.damaged_records.add(download.hop.release.pointer.record)

    def _cannot_fetch(self, label: str, fault: str) -> CorruptError:
        hint = MEND if isinstance(self._origin, Export) else "publish it again"
        return CorruptError(f"cannot fetch {label}: {fault}", hint)
