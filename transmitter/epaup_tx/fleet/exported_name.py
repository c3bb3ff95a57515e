"""One name's part of an export: which records and blobs it needs, and copying those that it lacks.

Each version that the head names or that is pinned gets a route from nothing, for a new reader. The
head's own also get a route from each release that was exported lately, while that costs less.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator

from epaup.errors import CorruptError, NotFoundError, TrustError
from epaup.fetch.route import Hop, plan_route
from epaup.formats.release import Release, open_release
from epaup.formats.whole_copy import Unpacker
from epaup.names import digest_of
from epaup.system.cancellation import Cancellation
from epaup.system.progress import Progress
from epaup.transport.connection import Connection
from epaup.transport.export import layout
from epaup.transport.export.places import Place
from epaup.trust.rules import TrustedHead, TrustedKeyring, verify_head
from epaup_proto.v1.export_pb2 import ExportedFile, ExportedName
from epaup_proto.v1.release_pb2 import Pointer, Recipe
from epaup_proto.v1.transmitter_pb2 import Version
from epaup_proto.v1.trust_pb2 import Envelope
from epaup_tx.storage.damage import BlobCheck
from epaup_tx.storage.repository import Repository

_MOST_EARLIER = 16


class Destination:
    """The place that one run writes to, and what lies there. Any thread may use it."""

    def __init__(
        self, place: Place, sizes: dict[str, int], serial: int, verify: bool, progress: Progress
    ) -> None:
        self.place = place
        self.sizes = sizes
        """Of the files that were there at the start."""
        self.serial = serial
        self.verify = verify
        self.cancellation = Cancellation()
        self.added_bytes = 0
        self._expected_bytes = 0
        self._progress = progress
        self._counting = threading.Lock()

    def has(self, name: str, file: ExportedFile) -> bool:
        return all(self.sizes.get(path) == size for path, size in layout.parts_of(name, file))

    def read(self, name: str, file: ExportedFile) -> Iterator[bytes]:
        return layout.read_file(self.place, name, file, 0, self.cancellation)

    def write_file(self, name: str, file: ExportedFile, chunks: Iterator[bytes]) -> None:
        """A part is written only once its last chunk has come, and the file's only at their end."""
        with self._counting:
            self._expected_bytes += file.size
        rest = b""

        def part(size: int, is_last: bool) -> Iterator[bytes]:
            nonlocal rest
            while size:
                chunk = rest or next(chunks)
                chunk, rest = chunk[:size], chunk[size:]
                size -= len(chunk)
                yield chunk
            if is_last:
                yield from chunks

        parts = list(layout.parts_of(name, file))
        for path, size in parts:
            self.write(path, part(size, path == parts[-1][0]))

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        self.place.write(path, self._counted(chunks))

    def _counted(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self.cancellation.check()
            with self._counting:
                self.added_bytes += len(chunk)
                expected = max(self._expected_bytes, self.added_bytes)
                self._progress("exporting", self.added_bytes, expected)
            yield chunk


def export_name(
    origin: Connection | Repository,
    keyring: TrustedKeyring,
    destination: Destination,
    name: str,
    envelope: Envelope,
    old: ExportedName | None,
    faults: list[str],
) -> ExportedName:
    """A head travels even if its weights are lost. Their version is then added to `faults`."""
    destination.cancellation.check()
    old = old or ExportedName()
    exported = ExportedName(name=name, head=envelope)
    try:
        head = verify_head(keyring, name, envelope)
    except TrustError:
        return exported  # Its key is revoked.
    if head.stable is None:
        return exported
    wanted = _wanted_versions(origin, keyring, head)
    exported.versions.extend(version for version, _ in wanted if version)
    pointers = [pointer for _, pointer in wanted]
    if _is_up_to_date(destination, old, exported, pointers):
        return old
    routes = _Routes(origin, destination, name, old)
    for pointer in pointers:
        try:
            with origin.hold(name, pointer.record):
                routes.add(pointer, None)
        except (NotFoundError, CorruptError):
            if pointer != head.fallback or pointer in head.pointers:
                faults.append(f"{name}@{pointer.version}")
    exported.earlier.extend(head.pointers)
    for start in old.earlier[:_MOST_EARLIER]:
        if start in exported.earlier or head.has_deleted(start.version):
            continue
        with contextlib.suppress(NotFoundError, CorruptError):
            if any([routes.add(pointer, start) for pointer in head.pointers]):  # noqa: C419
                exported.earlier.append(start)
    exported.files.extend(routes.files[digest] for digest in sorted(routes.files))
    return exported


def _wanted_versions(
    origin: Connection | Repository, keyring: TrustedKeyring, head: TrustedHead
) -> list[tuple[Version | None, Pointer]]:
    name = head.body.name
    named = {pointer.version: pointer for pointer in [*head.pointers, head.fallback] if pointer}
    wanted: list[tuple[Version | None, Pointer]] = []
    for version in origin.versions(name).versions:
        pointer = named.pop(version.version, None)
        if pointer is None and version.pinned and not head.withdraws(version.version):
            with contextlib.suppress(TrustError):
                pointer = verify_head(keyring, name, version.head).vouches_for(version.version)
        if pointer:
            wanted.append((version, pointer))
    return wanted + [(None, pointer) for pointer in named.values()]


def _is_up_to_date(
    destination: Destination, old: ExportedName, new: ExportedName, pointers: list[Pointer]
) -> bool:
    if destination.verify or (old.head, old.versions) != (new.head, new.versions):
        return False
    has_each = {pointer.record for pointer in pointers} <= {file.digest for file in old.files}
    return has_each and all(destination.has(old.name, file) for file in old.files)


class _Routes:
    """Gathers a name's files, route by route."""

    def __init__(
        self,
        origin: Connection | Repository,
        destination: Destination,
        name: str,
        old: ExportedName,
    ) -> None:
        self.files: dict[str, ExportedFile] = {}
        self._origin = origin
        self._destination = destination
        self._name = name
        self._old = {file.digest: file for file in old.files}
        self._releases: dict[str, Release] = {}
        self._collected: set[str] = set()
        """The records that only the export still has."""
        self._copies: dict[str, int] = {}
        self._bad_blobs: set[str] = set()

    def add(self, pointer: Pointer, start: Pointer | None) -> bool:
        """Copy the cheapest route to a version. False if that makes no use of `start`."""
        target = self._read_record(pointer)
        held = {start.release} if start else set()
        while route := plan_route(target, held, self._ways, self._read_record):
            if start and route[0].source is None:
                return False
            if all(map(self._add_hop, route)):
                break
        else:
            raise CorruptError(f"no route to {self._name}@{pointer.version} is left")
        for recipe in target.record.recipes:
            if recipe.embedding:  # For the readers that have the base.
                self._add_hop(Hop(target, recipe))
        return True

    def _ways(self, release: Release) -> list[tuple[int, Hop]]:
        hops = [Hop(release, recipe) for recipe in release.record.recipes if not recipe.embedding]
        if release.pointer.record in self._collected:
            hops = [hop for hop in hops if hop.blob in self._old]
        ways = [(hop.size, hop) for hop in hops]
        if release.digest in self._old:
            size = self._old[release.digest].size
            ways.append((size, Hop(release, Recipe(), size)))
        elif size := self._copies.get(release.digest, 0):
            # It counts double, so that deltas are added to the last copy until they outweigh it.
            ways.append((2 * size, Hop(release, Recipe(), size)))
        return [(price, hop) for price, hop in ways if hop.blob not in self._bad_blobs]

    def _read_record(self, pointer: Pointer) -> Release:
        digest = pointer.record
        if digest not in self._releases:
            try:
                route = self._origin.route(self._name, digest, ())
                encoded = route.record
                self._copies.update(route.whole)
            except NotFoundError:
                if digest not in self._old or not self._destination.has(
                    self._name, self._old[digest]
                ):
                    raise
                encoded = b"".join(self._destination.read(self._name, self._old[digest]))
                self._collected.add(digest)
            self._releases[digest] = open_release(self._name, pointer, encoded)
        return self._releases[digest]

    def _add_hop(self, hop: Hop) -> bool:
        blob, record = hop.blob, hop.release.encoded
        read = functools.partial(self._origin.read, self._name, blob, 0)
        try:
            self._add_file(blob, hop.size, read, functools.partial(_checked, hop))
        except (NotFoundError, CorruptError):
            self._bad_blobs.add(blob)
            return False
        self._add_file(
            digest_of(record), len(record), lambda: iter([record]), functools.partial(_same, record)
        )
        return True

    def _add_file(
        self,
        digest: str,
        size: int,
        read: Callable[[], Iterator[bytes]],
        check: Callable[[Iterator[bytes]], Iterator[bytes]],
    ) -> None:
        if digest in self.files:
            return
        destination = self._destination
        file = self._old.get(digest)
        file = file or ExportedFile(digest=digest, size=size, serial=destination.serial)
        is_there = destination.has(self._name, file)
        if is_there and destination.verify:
            try:
                for _ in check(destination.read(self._name, file)):
                    pass
            except (CorruptError, FileNotFoundError):
                is_there = False
        if not is_there:
            destination.write_file(self._name, file, check(read()))
        self.files[digest] = file


def _checked(hop: Hop, chunks: Iterator[bytes]) -> Iterator[bytes]:
    check = Unpacker(hop.release.manifest) if hop.copy_bytes else BlobCheck(hop.recipe)
    for chunk in chunks:
        check.feed(chunk)
        yield chunk
    check.finish()


def _same(content: bytes, chunks: Iterator[bytes]) -> Iterator[bytes]:
    if b"".join(chunks) != content:
        raise CorruptError("a record is not as it was written")
    yield content
