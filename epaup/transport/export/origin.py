"""An export as an origin, with the calls of a `Connection` that a reader makes.

An edition is offered only once the files that it added are all there. Until then a reader stays
with the one that it has, or with the one before, so a copy may bring the files in any order.
Nothing here is trusted: heads, records and blobs are judged as a transmitter's are.

Threads: any thread may call.
"""

import contextlib
import functools
import itertools
import logging
import os
import threading
from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence

from google.protobuf.message import DecodeError

from epaup.errors import CorruptError, InputError, NotFoundError, UnavailableError
from epaup.formats.release import parse
from epaup.limits import LIMITS
from epaup.names import NameFilter, digest_of
from epaup.system.cancellation import Cancellation, CancelledError
from epaup.system.retry import retry
from epaup.system.threads import Workers
from epaup.transport.export import layout
from epaup.transport.export.layout import IncompleteError
from epaup.transport.export.places import open_place
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.export_pb2 import Edition, ExportedFile, ExportedName, ExportIndex
from epaup_proto.v1.release_pb2 import Record
from epaup_proto.v1.trust_pb2 import Action, Head

log = logging.getLogger("epaup.export")

_REWRITE_SECONDS = 1  # A program that copies the index may write it in place.
_MOST_PROBES = 512
_CACHED_PAGES = 8
_CACHED_RECORDS = 16
_HEADS_AT_ONCE = 1000

_askers = Workers(16, "epaup-export-pages")


class Export:
    def __init__(self, where: str | os.PathLike[str]) -> None:
        self._place = open_place(where)
        self.label = f"the export at {self._place.label}"
        self._closing = Cancellation()
        self._offered = Edition()
        self._records_at_hand: deque[tuple[str, bytes]] = deque(maxlen=_CACHED_RECORDS)
        self._last_warning = ""
        self._page = functools.lru_cache(_CACHED_PAGES)(self._read_page)

    @property
    def is_closed(self) -> bool:
        return self._closing.is_cancelled

    def close(self) -> None:
        self._closing.cancel()

    def state(self, patterns: Sequence[str]) -> pb.State:
        """Without the heads of deleted names."""
        edition, names = self._look(patterns)
        heads = [_named_head(exported) for exported in names if not _is_deleted(exported)]
        return pb.State(keyrings=edition.keyrings, heads=sorted(heads, key=lambda h: h.name))

    def history(self, name: str, limit: int, version: int = 0) -> pb.State:
        """An export has only the newest head, and those of its versions."""
        listed = self.versions(name)
        for found in listed.versions:
            if found.version == version:
                listed.state.heads.add(name=name, head=found.head)
        return listed.state

    def versions(self, name: str) -> pb.VersionList:
        edition, names = self._look([name])
        if not names:
            raise NotFoundError(
                f"{self.label} does not have {name!r}",
                f"add it with `epaup-tx export DIR {name}`",
            )
        state = pb.State(keyrings=edition.keyrings, heads=map(_named_head, names))
        return pb.VersionList(state=state, versions=names[0].versions)

    def watch(self, request: pb.WatchRequest) -> Generator[pb.State, None, None]:
        """The state, then each change. It ends only by raising."""
        edition, names = self._look(request.patterns)
        heard = {exported.name: hash(exported.head.payload) for exported in names}
        yield from _in_pages(edition, names, request.in_pages or request.receiver.serves_on_request)
        del names
        while True:
            self._pause()
            newest = self._index().newest
            if newest == edition:
                continue
            try:
                names = self._offer(newest, request.patterns, edition.serial, edition.pages)
            except IncompleteError as error:
                self._warn(error)
                continue
            state = pb.State(keyrings=newest.keyrings)
            for exported in names:
                if heard.get(exported.name) != hash(exported.head.payload):
                    heard[exported.name] = hash(exported.head.payload)
                    state.heads.add(name=exported.name, head=exported.head, is_new=True)
            edition, self._last_warning = newest, ""
            yield state

    def record(self, name: str, digest: str, cancellation: Cancellation | None = None) -> bytes:
        return self._record(name, self._files(name, digest)[digest], cancellation)

    def route(
        self,
        name: str,
        record: str,
        held: Collection[str],
        cancellation: Cancellation | None = None,
    ) -> pb.GetRecordResponse:
        """Each record is a file of its own, so this gives no others."""
        files = self._files(name, record)
        route = pb.GetRecordResponse(record=self._record(name, files[record], cancellation))
        release = digest_of(parse(Record, route.record).manifest)
        if release in files:
            route.whole[release] = files[release].size
        return route

    def read(
        self, name: str, blob: str, offset: int, cancellation: Cancellation | None = None
    ) -> Generator[bytes, None, None]:
        yield from self._read(name, self._files(name, blob)[blob], offset, cancellation)

    def hold(self, name: str, record: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def report(self, request: pb.ReportRequest, seconds: float = 0) -> None:
        """There is no one to hear it."""

    def status(self, name: str) -> pb.FleetStatus:
        raise InputError(
            "an export does not know what its readers run", "run `epaup-rx status` on each machine"
        )

    def watch_status(
        self, name: str, seconds: float | None
    ) -> Generator[pb.FleetStatus, None, None]:
        yield self.status(name)

    def _look(self, patterns: Sequence[str]) -> tuple[Edition, list[ExportedName]]:
        """The newest edition that is whole, and its names that match."""
        index = self._index()
        # A first edition has none to fall back on, so its files are not worth looking for.
        since = index.previous.serial or index.newest.serial
        try:
            return index.newest, self._offer(index.newest, patterns, since)
        except IncompleteError as error:
            if not index.previous.pages:
                raise
            names = self._offer(index.previous, patterns, index.previous.serial)
            self._warn(error)
            return index.previous, names

    def _offer(
        self, edition: Edition, patterns: Sequence[str], since: int, known: Iterable[bytes] = ()
    ) -> list[ExportedName]:
        """The names on the pages that are not known, once their files after `since` are found."""
        wanted = NameFilter(patterns)
        pages = set(edition.pages)
        if not wanted.prefixes:
            pages = {_page_of(edition, name) for name in wanted.exact}
        names = [
            exported
            for page in _askers.map(self._page, pages - set(known))
            for exported in page.values()
            if exported.name in wanted
        ]
        added = ((each, file) for each in names for file in each.files if file.serial > since)
        probed = list(itertools.islice(added, _MOST_PROBES))
        if not all(_askers.map(lambda pair: self._is_there(*pair), probed)):
            raise IncompleteError(self._place, "some of its weights are missing or cut short")
        self._offered = edition
        return names

    def _is_there(self, exported: ExportedName, file: ExportedFile) -> bool:
        head = _claimed(exported)
        if file.digest not in (head.stable.record, head.canary.record):
            parts = layout.parts_of(exported.name, file)
            return all(self._place.size(path) == size for path, size in parts)
        # It is wanted next, so reading it now saves a round trip.
        try:
            self._records_at_hand.append((file.digest, self._record(exported.name, file, None)))
        except (NotFoundError, CorruptError):
            return False
        return True

    def _files(self, name: str, needed: str) -> dict[str, ExportedFile]:
        """A name's files in the edition that was last offered, or else in the newest."""
        with contextlib.suppress(IncompleteError):  # Its page has been cleared away since.
            if needed in (files := self._files_in(self._offered, name)):
                return files
        if needed in (files := self._files_in(self._index().newest, name)):
            return files
        raise NotFoundError(f"that version of {name!r} is not in the export", "export it again")

    def _files_in(self, edition: Edition, name: str) -> dict[str, ExportedFile]:
        if not edition.pages:
            return {}
        exported = self._page(_page_of(edition, name)).get(name, ExportedName())
        return {file.digest: file for file in exported.files}

    def _record(self, name: str, file: ExportedFile, cancellation: Cancellation | None) -> bytes:
        if file.size > LIMITS.message_bytes:
            raise NotFoundError(f"a record of {name!r} in the export is too large", layout.MEND)
        record = dict(self._records_at_hand.copy()).get(file.digest)
        record = record or b"".join(self._read(name, file, 0, cancellation))
        if digest_of(record) != file.digest:
            raise CorruptError(f"a record of {name!r} in the export has changed", layout.MEND)
        return record

    def _read(
        self, name: str, file: ExportedFile, offset: int, cancellation: Cancellation | None
    ) -> Generator[bytes, None, None]:
        try:
            yield from layout.read_file(
                self._place, name, file, offset, cancellation or Cancellation()
            )
        except FileNotFoundError:
            problem = f"a file of {name!r} at {self._place.label} is missing or cut short"
            raise NotFoundError(problem, layout.MEND) from None

    def _index(self) -> ExportIndex:
        with self._unless_closed():
            read = functools.partial(layout.read_index, self._place, self._closing)
            index = retry(read, _REWRITE_SECONDS, on=IncompleteError)
        if index is None:
            raise UnavailableError(
                f"there is no export at {self._place.label}",
                "give the folder that `epaup-tx export` wrote, which has a file called index",
            )
        return index

    def _read_page(self, digest: bytes) -> dict[str, ExportedName]:
        with self._unless_closed():
            return layout.read_page(self._place, digest, self._closing)

    def _pause(self) -> None:
        woken = threading.Event()
        with self._unless_closed(), self._closing.interrupting(woken.set):
            woken.wait(self._place.poll_seconds)

    @contextlib.contextmanager
    def _unless_closed(self) -> Iterator[None]:
        try:
            self._closing.check()
            yield
        except CancelledError:
            raise UnavailableError("the export is closed") from None

    def _warn(self, error: IncompleteError) -> None:
        if error.line != self._last_warning:
            log.warning("keeping to the export as it was, since %s", error.line)
        self._last_warning = error.line


def open_export(where: str | os.PathLike[str] | None, mirror: str | None) -> Export | None:
    if where is None:
        return None
    if mirror:
        raise InputError("a mirror is for a transmitter, not an export", "give its URL to --from")
    return Export(where)


def _page_of(edition: Edition, name: str) -> bytes:
    return edition.pages[layout.page_number(name, len(edition.pages))]


def _named_head(exported: ExportedName) -> pb.NamedHead:
    return pb.NamedHead(name=exported.name, head=exported.head)


def _claimed(exported: ExportedName) -> Head:
    """What a head says, true or not."""
    try:
        return Head.FromString(exported.head.payload)
    except DecodeError:
        return Head()


def _is_deleted(exported: ExportedName) -> bool:
    return _claimed(exported).action == Action.ACTION_DELETE


def _in_pages(edition: Edition, names: list[ExportedName], is_paged: bool) -> Iterator[pb.State]:
    """The newest heads come first."""
    names.sort(key=lambda exported: _claimed(exported).signed_at, reverse=True)
    count = len(names) or 1
    step = _HEADS_AT_ONCE if is_paged else count
    for start in range(0, count, step):
        yield pb.State(
            keyrings=() if start else edition.keyrings,
            heads=map(_named_head, names[start : start + step]),
            has_more=start + step < count,
        )
