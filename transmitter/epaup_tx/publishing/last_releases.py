"""The publisher's copies of what receivers hold, from which the next delta is coded."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from epaup.codec.orders import PreparedOrders
from epaup.errors import CorruptError, EpaupError, NotFoundError, explain
from epaup.fetch.fetcher import Fetcher
from epaup.formats.release import Release
from epaup.system import disk
from epaup.system.progress import Progress
from epaup_proto.v1.release_pb2 import Manifest, Pointer
from epaup_tx.heads.commit import Committed
from epaup_tx.heads.session import Session, Signer
from epaup_tx.pack.packer import Earlier, Packed
from epaup_tx.read.files import write_folder

log = logging.getLogger("epaup.publisher")

_NAMES_IN_MEMORY = 4


@dataclass(frozen=True)
class _Unwritten:
    earlier: Earlier
    done: Committed


class LastReleases:
    """On disk for every name. What was published from memory also stays there, for a few names.

    Receivers on this machine take the copy on disk, so for them it is there before its head. No
    others wait for it. If it is lost, it is fetched.
    """

    def __init__(self, signer: Signer) -> None:
        self._signer = signer
        self._in_memory: dict[str, Earlier] = {}
        self._unwritten: dict[str, _Unwritten] = {}
        self._orders = PreparedOrders(for_decoding=False)
        self._lock = threading.Lock()

    def close(self) -> None:
        self._orders.close()

    def load(self, session: Session, progress: Progress) -> list[Earlier]:
        """Those that the current head names, fetched if they were published from elsewhere."""
        earlier = []
        if session.current.head:
            for pointer in session.current.head.pointers:
                with contextlib.suppress(CorruptError, NotFoundError):
                    earlier.append(self._load(session, pointer, progress))
        return earlier

    @contextlib.contextmanager
    def placing(self, session: Session, packed: Packed) -> Iterator[None]:
        """Put files that are on disk in the store. They go again if the block fails to commit them."""
        name, store, record = session.name, session.store, packed.record
        is_new = packed.digest not in store.held(name)
        if packed.is_written:
            manifest = Manifest.FromString(record.manifest)
            unnumbered = Release(name, Pointer(release=packed.digest), record, manifest, b"")
            with _logging_failure(name):
                store.install(unnumbered, packed.write_files())
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                if packed.is_written and is_new:
                    store.delete(name, packed.digest)
            raise

    def keep(self, session: Session, packed: Packed, done: Committed) -> None:
        """Keep what has just been committed. If it is in memory, `write` puts it on disk."""
        name = session.name
        earlier = packed.as_earlier(done.release)
        with self._lock:
            self._in_memory.pop(name, None)
            self._unwritten.pop(name, None)
            if earlier:
                self._in_memory[name] = earlier
                if not packed.is_written:
                    self._unwritten[name] = _Unwritten(earlier, done)
            if len(self._in_memory) > _NAMES_IN_MEMORY:
                del self._in_memory[next(iter(self._in_memory))]
        if done.release.record.chain.deltas:
            self._orders.prepare(done.release, (earlier or _stored(session, done.release)).files)
        if packed.is_written and packed.digest in session.store.held(name):
            with _logging_failure(name):
                _settle(session, done)

    def write(self, name: str) -> None:
        """Put the name's last release on disk, unless it is there."""
        unwritten = self._unwritten.pop(name, None)
        if unwritten is None:
            return
        with (
            _logging_failure(name),
            self._signer.session(name) as session,
            disk.scratch_folder(session.store.state(name)) as scratch,
        ):
            write_folder(scratch / "files", unwritten.earlier.files)
            session.store.install(unwritten.done.release, scratch / "files")
            _settle(session, unwritten.done)

    def _load(self, session: Session, pointer: Pointer, progress: Progress) -> Earlier:
        kept = self._in_memory.get(session.name)
        orders = self._orders.take(session.name, pointer.release)
        if kept and kept.release.pointer == pointer:
            return kept._replace(orders=orders)
        if not session.store.is_untouched(session.name, pointer.release):
            orders = None  # They may have been made from damaged files.
        fetcher = Fetcher(session.locator.origin(), session.store, session.name, progress=progress)
        return _stored(session, fetcher.run(pointer))._replace(orders=orders)


def _stored(session: Session, release: Release) -> Earlier:
    return Earlier.in_folder(release, session.store.folder(session.name, release.digest))


def _settle(session: Session, done: Committed) -> None:
    session.store.remember(done.release)
    session.store.collect(session.name, done.head.pointers)


@contextlib.contextmanager
def _logging_failure(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EpaupError) as error:
        log.warning("no copy of %s is kept here: %s", name, explain(error).line)
