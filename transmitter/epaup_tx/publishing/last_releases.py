"""The publisher's copies of what receivers hold, from which the next delta is coded."""

import contextlib
import logging
import threading

from epaup.errors import CorruptError, NotFoundError
from epaup.fetch.fetcher import Fetcher
from epaup.system.progress import Progress
from epaup_proto.v1.release_pb2 import Pointer
from epaup_tx.heads.commit import Committed
from epaup_tx.heads.session import Session
from epaup_tx.pack.packer import Earlier, Packed

log = logging.getLogger("epaup.publisher")

_NAMES_IN_MEMORY = 4


class LastReleases:
    """On disk for every name. What was published from memory also stays there, for a few names."""

    def __init__(self) -> None:
        self._in_memory: dict[str, Earlier] = {}
        self._lock = threading.Lock()

    def load(self, session: Session, progress: Progress) -> list[Earlier]:
        """Those that the current head names, fetched if they were published from elsewhere."""
        earlier = []
        if session.current.head:
            for pointer in session.current.head.pointers:
                with contextlib.suppress(CorruptError, NotFoundError):
                    earlier.append(self._load(session, pointer, progress))
        return earlier

    def keep(self, session: Session, packed: Packed, done: Committed) -> None:
        """Call it after the commit: no receiver needs these copies, so none should wait for them."""
        kept = packed.as_earlier(done.release)
        with self._lock:
            self._in_memory.pop(session.name, None)
            if kept:
                self._in_memory[session.name] = kept
            if len(self._in_memory) > _NAMES_IN_MEMORY:
                del self._in_memory[next(iter(self._in_memory))]
        try:
            session.store.install(done.release, packed.write_files())
            session.store.remember(done.release)
            session.store.collect(session.name, done.head.pointers)
        except OSError as error:  # The publish stands, and the next one can fetch this release.
            log.warning("%s is published, but no copy was kept here: %s", session.name, error)

    def _load(self, session: Session, pointer: Pointer, progress: Progress) -> Earlier:
        kept = self._in_memory.get(session.name)
        if kept and kept.release.pointer == pointer:
            return kept
        fetcher = Fetcher(session.locator.origin(), session.store, session.name, progress=progress)
        release = fetcher.run(pointer)
        return Earlier.in_folder(release, session.store.folder(session.name, release.digest))
