"""The one verifying fetch: from a trusted pointer to a verified folder in a store.

`run` reads the record that the pointer names, and plans the route with the fewest bytes from what
the store holds. The route's blobs download together into the store's staging folder. Their frames
are checked and decoded as they arrive, into new files, which are installed if they have the signed
digests. A bad blob leads to another route, and a wrong result to a route from nothing.

A receiver may have built the files already, from a draft.

The account's other stores on this machine come before the origin. A release that one of them holds
is taken from there, as the target or as a delta's source, and one that it is fetching is waited for.

There is one way to resume: the saved part of a blob is never fetched again, by any later
`Fetcher`, whichever version it aims at. The store's `collect` deletes what is saved.

Threads: one thread calls `read_record` and `run`, and only one fetch of a name runs in a store.
`run` works on helper threads, which may call `progress` and end before it returns. Any thread
may call `cancel` and read the counts.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import shutil
import threading
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING

from epaup.codec.buffers import Buffers
from epaup.errors import CorruptError, NotFoundError
from epaup.fetch.assemble import Assembly, Materials, unpack_copy
from epaup.fetch.download import BadBlobError, Download, downloading
from epaup.fetch.route import Hop, plan_route, split_route
from epaup.fetch.sharing import Neighbours
from epaup.formats.release import Release, open_release
from epaup.formats.whole_copy import largest_size
from epaup.names import digest_of
from epaup.store import Store
from epaup.system import disk
from epaup.system.cancellation import Cancellation
from epaup.system.progress import Progress, silent
from epaup.transport.connection import Connection
from epaup.transport.export.layout import MEND
from epaup.transport.export.origin import Export
from epaup.transport.origin import Supplier
from epaup_proto.v1.release_pb2 import Pointer, Recipe

if TYPE_CHECKING:
    from epaup.codec.expand import Embedding
    from epaup.fetch.drafts import Drafts

log = logging.getLogger("epaup.fetch")


class Fetcher:
    """One attempt to get a release. Its counts can be read after a failure too."""

    def __init__(
        self,
        origin: Supplier,
        store: Store,
        name: str,
        *,
        record: bytes = b"",
        embedding: Callable[[], Embedding | None] = lambda: None,
        progress: Progress = silent,
        drafts: Drafts | None = None,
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
        self._drafts = drafts
        self._cancellation = Cancellation()
        self._given_record = record
        self._records: dict[str, bytes] = {}
        self._copies: dict[str, int] = {}
        self._routed: set[str] = set()
        """The records that the origin has given as part of a route."""
        self._counting = threading.Lock()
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
        if pointer.record not in self._records and digest_of(self._given_record) == pointer.record:
            self._note_record(pointer.record, self._given_record)
        if pointer.record not in self._records:
            self._ask_route(pointer)
        return open_release(self._name, pointer, self._records[pointer.record])

    def run(self, pointer: Pointer) -> Release:
        """Put the release in the store, unless it is there and intact."""
        target = self.read_record(pointer)
        if self._drafts:
            drafted_bytes = self._drafts.take(target, self._cancellation)
            self.fetched_bytes += drafted_bytes
            self.blob_bytes += drafted_bytes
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
                self._blame(error, route)
            except CorruptError as error:
                if self._from_nothing:
                    raise self._cannot_fetch(label, error.message) from None
                log.warning("%s: %s; starting again from nothing", label, error.message)
                self._from_nothing = True
            self._routed.clear()  # The origin may know of another route by now.

    def _ask_route(self, pointer: Pointer) -> None:
        held = self._held() - {pointer.release}
        route = self._origin.route(self._name, pointer.record, held, self._cancellation)
        records = {digest_of(encoded): encoded for encoded in route.earlier}
        records[pointer.record] = route.record  # It is checked when it is opened.
        for digest in records.keys() - self._records.keys():
            self._note_record(digest, records[digest])
        self._routed.update(records)
        self._copies.update(route.whole)
        self._neighbours.note_progress()

    def _note_record(self, digest: str, encoded: bytes) -> None:
        self._records[digest] = encoded
        self.fetched_bytes += len(encoded)

    def _held(self) -> set[str]:
        if self._from_nothing:
            return set()
        return self._store.held(self._name) | self._neighbours.held()

    def _plan(self, target: Release) -> list[Hop] | None:
        held = self._held() - {target.digest}
        return plan_route(target, held, functools.partial(self._ways, held), self.read_record)

    def _ways(self, held: set[str], release: Release) -> list[tuple[int, Hop]]:
        hops = [Hop(release, recipe) for recipe in release.record.recipes]
        hops = [hop for hop in hops if self._can_take(hop)]
        is_near = any(hop.source is None or hop.source.release in held for hop in hops)
        if not is_near and release.pointer.record not in self._routed:
            with contextlib.suppress(NotFoundError):
                self._ask_route(release.pointer)
        copy = Hop(release, Recipe(), self._copies.get(release.digest, 0))
        if 0 < copy.copy_bytes <= largest_size(release.manifest) and self._can_take(copy):
            hops.append(copy)
            if not held:  # Deltas could only lead on from another, and their records cost calls.
                hops = [hop for hop in hops if hop.source is None]
        return [(self._download_of(hop).bytes_left, hop) for hop in hops]

    def _can_take(self, hop: Hop) -> bool:
        if hop.recipe.embedding and not self._can_expand(hop):
            return False
        return hop.blob not in self._bad_blobs

    def _download_of(self, hop: Hop) -> Download:
        return Download(self._staging, hop.blob, hop.size, hop.recipe.frames)

    def _can_expand(self, hop: Hop) -> bool:
        if self._from_nothing:
            return False
        embedding = self._embedding()
        return embedding is not None and embedding.digest == hop.recipe.embedding

    def _follow(self, route: list[Hop]) -> None:
        # Two steps may be the very same bytes.
        by_blob = {hop.blob: self._download_of(hop) for hop in route}
        downloads = list(by_blob.values())
        self._clear_staging_but(downloads)
        self._expected_bytes = self.fetched_bytes + sum(each.bytes_left for each in downloads)
        lasting = self._store.held(self._name) | {route[-1].release.digest}
        start = route[0].source
        if start is not None and start.release not in lasting:
            self._take_source(start)
        with downloading(downloads, self._read_blob, self._cancellation):
            if any(download.resumed_at for download in downloads):
                # The link may drop again, and each attempt would decode the same frames for nothing.
                for download in downloads:
                    download.wait(Buffers())
            for hops in split_route(route):
                self._assemble(hops, [by_blob[hop.blob] for hop in hops])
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

    def _assemble(self, hops: list[Hop], downloads: list[Download]) -> None:
        release = hops[-1].release
        folder = self._staging / "files"
        try:
            if hops[0].copy_bytes:
                unpack_copy(downloads[0], release.manifest, folder)
            else:
                assembly = Assembly(downloads, self._materials(hops[0]), folder, self._cancellation)
                assembly.run(release.manifest, [hop.recipe.frames for hop in hops])
                assembly.check(release.manifest)
            self._store.install(release, folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _materials(self, hop: Hop) -> Materials:
        embedding = self._embedding() if hop.recipe.embedding else None
        if hop.source is None:
            return Materials(embedding=embedding)
        orders = self._drafts.orders(self._name, hop.source.release) if self._drafts else None
        return Materials(self._store.folder(self._name, hop.source.release), orders, embedding)

    def _read_blob(
        self, blob: str, offset: int, cancellation: Cancellation
    ) -> Generator[bytes, None, None]:
        cancellation.check()
        chunks = self._origin.read(self._name, blob, offset, cancellation)
        with contextlib.closing(chunks):
            for chunk in chunks:
                self._neighbours.note_progress()
                with self._counting:
                    self.fetched_bytes += len(chunk)
                    self.blob_bytes += len(chunk)
                    task = f"fetching {self._name}"
                    self._progress(task, self.fetched_bytes, self._expected_bytes)
                yield chunk
                cancellation.check()

    def _blame(self, error: BadBlobError, route: list[Hop]) -> None:
        """Leave things so that the next route does not fail in the same way."""
        download = error.download
        download.forget_from(error.offset)
        if error.may_be_local and download.blob not in self._refetched_blobs:
            self._refetched_blobs.add(download.blob)
            return
        if isinstance(self._origin, Connection) and self._origin.bypass.take_blame(self._name):
            return
        self._bad_blobs.add(download.blob)
        self.damaged_records.update(
            hop.release.pointer.record for hop in route if hop.blob == download.blob
        )

    def _cannot_fetch(self, label: str, fault: str) -> CorruptError:
        hint = MEND if isinstance(self._origin, Export) else "publish it again"
        return CorruptError(f"cannot fetch {label}: {fault}", hint)
