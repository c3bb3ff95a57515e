"""Whole copies, which the transmitter rebuilds from deltas so that no trainer has to send them.

A name that is trained step by step has two: one of its stable version, for new receivers, and one
of about its oldest, so that all before can be collected. A record with a copy has it as its entry
in the catalog, so its route from nothing is that blob alone.

A copy is decoded from signed frames and checked by signed digests, as in any other fetch.
"""

import logging
from collections.abc import Collection, Generator, Iterable, Sequence
from dataclasses import dataclass

from epaup.errors import EpaupError, NotFoundError, explain
from epaup.formats.release import blob_id, blob_size, route_recipe
from epaup.names import check_digest, digest_of
from epaup.store import Store
from epaup.system import disk
from epaup.system.cancellation import Cancellation
from epaup_proto.v1.release_pb2 import Manifest, Pointer, Record
from epaup_proto.v1.transmitter_pb2 import GetRecordResponse
from epaup_proto.v1.trust_pb2 import Head
from epaup_tx.storage.blobs import Blobs
from epaup_tx.storage.catalog import Catalog, RouteEntry, reading, writing
from epaup_tx.storage.database.base import Database
from epaup_tx.storage.deletions import check_undisturbed

log = logging.getLogger("epaup.transmitter")

_FIRST_FORMAT = 3  # An older reader could not fetch from a copy.
_LONGEST_CHAIN = 32
_DELTAS_SHARE = 0.1
"""How much more than its copy a new receiver may have to fetch."""
_SPARE_SIZES = 1.5
"""What may be kept only because it leads to a kept version, in sizes of that version."""
_ROUTE_RECORDS = 64
_ROUTE_BYTES = 8 << 20


@dataclass(frozen=True)
class _Link:
    """A record, as a link in a chain of deltas."""

    release: str
    size: int
    may_be_copied: bool
    source: Pointer
    """Empty if it has a `full`."""
    signed: RouteEntry
    """Its entry when it has no copy."""
    entry: RouteEntry

    @classmethod
    def of(cls, data: bytes, entry: RouteEntry, damaged: Collection[str] = ()) -> "_Link":
        record = Record.FromString(data)
        recipe = route_recipe(record)
        blob = blob_id(recipe)
        return cls(
            release=digest_of(record.manifest),
            size=sum(file.size for file in Manifest.FromString(record.manifest).files),
            may_be_copied=record.format >= _FIRST_FORMAT,
            source=recipe.source,
            signed=RouteEntry(recipe.source.record, blob, blob_size(recipe), blob in damaged),
            entry=entry,
        )

    @property
    def has_copy(self) -> bool:
        return self.entry.blob == self.release


class Plan:
    """Which of a name's records to keep, and which of those should have a copy."""

    def __init__(
        self,
        catalog: Catalog,
        name: str,
        wanted: Iterable[str],
        being_fetched: Iterable[str],
        *,
        may_add: bool,
    ) -> None:
        self.retained: set[str] = set()
        self._name = name
        self._may_add = may_add
        self._copied: set[str] = set()
        self._broken: set[str] = set()
        records, damaged = catalog.records(name), catalog.damaged(name)
        self._links = {
            digest: _Link.of(records[digest], entry, damaged)
            for digest, entry in catalog.entries(name).items()
            if digest in records
        }
        for digest in self._links.keys() & being_fetched:
            # The fetch may have begun before this record had a copy.
            below = self._path_to(self._links[digest].source.record)
            self._retain([] if self._is_broken(below) else below)
            self._retain(self._path_to(digest))
        oldest_first = sorted(self._links.keys() & wanted, key=self._source_version)
        for digest in oldest_first:
            self._want(digest)
        stable = _stable_record(catalog, name)
        if stable in self.retained:
            self._bring_near(stable)

    @property
    def blobs(self) -> set[str]:
        """The copies that are to stay."""
        return {self._links[digest].release for digest in self._copied}

    def missing(self) -> list[Pointer]:
        """The releases to copy, oldest first."""
        links = {d: self._links[d] for d in sorted(self._copied, key=self._source_version)}
        return [
            Pointer(release=link.release, record=digest)
            for digest, link in links.items()
            if not link.has_copy
        ]

    def carry_out(self, catalog: Catalog) -> None:
        """Delete the other records, and route along deltas where a copy is no longer needed."""
        catalog.keep_records(self._name, self.retained)
        for digest in self.retained - self._copied:
            if self._links[digest].has_copy:
                catalog.set_entry(self._name, digest, self._links[digest].signed)

    @property
    def changes_any(self) -> bool:
        if len(self.retained) < len(self._links):
            return True
        return any(self._links[d].has_copy != (d in self._copied) for d in self.retained)

    def _want(self, digest: str) -> None:
        link = self._links[digest]
        source = link.source.record
        path = self._path_to(digest)
        spare_bytes = sum(self._links[each].entry.blob_bytes for each in path)
        if not path:
            return
        if link.has_copy and source in self.retained - self._broken and not link.signed.damaged:
            self.retained.add(digest)
        elif len(path) > 1 and spare_bytes > _SPARE_SIZES * link.size and self._can_copy(digest):
            self.retained.add(digest)
            self._copied.add(digest)
        else:
            self._retain(path)

    def _bring_near(self, stable: str) -> None:
        route = [stable]
        while (
            route[-1] not in self._copied and self._links[route[-1]].entry.source in self.retained
        ):
            route.append(self._links[route[-1]].entry.source)
        start = self._links[route[-1]]
        if start.has_copy and not start.entry.damaged:
            self._copied.add(route[-1])
        entries = [self._links[digest].entry for digest in route[:-1]]
        if not start.has_copy and route[-1] in self._copied:
            return  # It is judged once that copy is made.
        if _is_far(self._links[stable], start, entries) and self._can_copy(stable):
            self._copied.add(stable)

    def _can_copy(self, digest: str) -> bool:
        is_sound = digest not in self._broken and not self._is_broken(self._path_to(digest))
        return self._may_add and self._links[digest].may_be_copied and is_sound

    def _path_to(self, digest: str) -> list[str]:
        """Its route from nothing, last step first, as far as that is stored and not yet retained."""
        path = []
        while digest in self._links and digest not in self.retained:
            path.append(digest)
            digest = self._links[digest].entry.source
        return path

    def _is_broken(self, path: Sequence[str]) -> bool:
        entries = [self._links[digest].entry for digest in path]
        rest = entries[-1].source if entries else ""
        if rest and (rest not in self.retained or rest in self._broken):
            return True
        return any(entry.damaged for entry in entries)

    def _retain(self, path: Sequence[str]) -> None:
        for digest in reversed(path):
            if self._is_broken([digest]):
                self._broken.add(digest)
            self.retained.add(digest)
            if self._links[digest].has_copy:
                self._copied.add(digest)

    def _source_version(self, digest: str) -> int:
        return self._links[digest].source.version


def is_due(database: Database, name: str) -> bool:
    """Whether a new receiver has far enough to go that the stable version should have a copy."""
    with reading(database) as catalog:
        stable = _stable_record(catalog, name)
        route = catalog.route(name, stable)
        starts = [digest for digest, entry in route.items() if not entry.source]
        links = [_link(catalog, name, digest) for digest in (stable, *starts)]
    if len(route) < 2 or len(links) < 2 or not (links[0] and links[1]):
        return False
    deltas = [entry for entry in route.values() if entry.source]
    return links[0].may_be_copied and _is_far(links[0], links[1], deltas)


def make(database: Database, blobs: Blobs, name: str, pointer: Pointer) -> None:
    """Rebuild a release, and make its copy the start of its route. A failure only costs space."""
    try:
        _make(database, blobs, name, pointer)
    except (EpaupError, OSError) as error:
        log.warning("no whole copy of %s was made: %s", name, explain(error).message)


def _make(database: Database, blobs: Blobs, name: str, pointer: Pointer) -> None:
    # These import numpy, which a transmitter that sees no deltas never needs.
    from epaup.fetch.fetcher import Fetcher
    from epaup.formats.whole_copy import pack_files

    with disk.scratch_folder(blobs.uploads()) as scratch:
        store = Store(scratch / "store").create()
        release = Fetcher(_Stored(database, blobs), store, name).run(pointer)
        with (scratch / "copy").open("wb") as file:
            file.writelines(pack_files(release.manifest, store.folder(name, release.digest)))
            entry = RouteEntry("", release.digest, file.tell(), damaged=False)
        with reading(database) as catalog:
            change, _ = catalog.counters()
        blobs.put(name, entry.blob, scratch / "copy")
    with writing(database) as catalog:
        check_undisturbed(database, catalog, name, [entry.blob], change)
        catalog.set_entry(name, pointer.record, entry)
        catalog.mark_whole(name, [entry.blob])


def route(database: Database, name: str, record: str, held: Collection[str]) -> GetRecordResponse:
    """A record, and those before it, back to a release that is held or can be had whole."""
    records: list[bytes] = []
    whole = {}
    digest, delta_bytes, enough = check_digest(record), 0, float("inf")
    with reading(database) as catalog:
        while len(records) < _ROUTE_RECORDS and sum(map(len, records)) < _ROUTE_BYTES:
            found = catalog.record_and_entry(name, digest)
            if found is None:
                break
            records.append(found[0])
            link = _Link.of(*found)
            if link.has_copy and not link.entry.damaged:
                whole[link.release] = link.entry.blob_bytes
                # Deltas from what is held may still be fewer bytes than this.
                enough = min(enough, delta_bytes + link.entry.blob_bytes) if held else 0
            delta_bytes += link.signed.blob_bytes
            digest = link.source.record
            if not digest or link.source.release in held or delta_bytes >= enough:
                break
    if not records:
        raise collected(name)
    return GetRecordResponse(record=records[0], earlier=records[1:], whole=whole)


def collected(name: str) -> NotFoundError:
    return NotFoundError(f"that version of {name!r} has been collected", "publish it again")


@dataclass(frozen=True)
class _Stored:
    """The catalog and the blobs, as a fetch asks for them."""

    database: Database
    blobs: Blobs

    def route(
        self,
        name: str,
        record: str,
        held: Collection[str],
        cancellation: Cancellation | None = None,
    ) -> GetRecordResponse:
        return route(self.database, name, record, held)

    def read(
        self, name: str, blob: str, offset: int, cancellation: Cancellation | None = None
    ) -> Generator[bytes, None, None]:
        return self.blobs.read(name, blob, offset)


def _is_far(target: _Link, start: _Link, deltas: Sequence[RouteEntry]) -> bool:
    """A `full` may be much smaller than a copy, whose size is known only once there is one."""
    route_bytes = start.entry.blob_bytes + sum(entry.blob_bytes for entry in deltas)
    limit = (1 + _DELTAS_SHARE) * start.entry.blob_bytes if start.has_copy else target.size
    return bool(deltas) and (len(deltas) > _LONGEST_CHAIN or route_bytes > limit)


def _link(catalog: Catalog, name: str, digest: str) -> _Link | None:
    found = catalog.record_and_entry(name, digest)
    return _Link.of(*found) if found else None


def _stable_record(catalog: Catalog, name: str) -> str:
    heads = catalog.current([name])
    return Head.FromString(heads[0].head.payload).stable.record if heads else ""
