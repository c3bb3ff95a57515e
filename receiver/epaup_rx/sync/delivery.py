"""One release on its way into service: to the disk, and then into the engine."""

import math
import time

from epaup.fetch.fetcher import Fetcher
from epaup.formats.release import Release
from epaup.store import Store
from epaup_proto.v1.release_pb2 import Pointer
from epaup_rx.engines.protocol import BaseChecker, StoredRelease
from epaup_rx.slot import Slot
from epaup_rx.sync.choices import Choice
from epaup_rx.sync.desired import Services

_ROLLBACK_PATIENCE_SECONDS = 0.3


class Delivery:
    """Only the name's updater calls it, and no call waits."""

    def __init__(self, services: Services, name: str, choice: Choice) -> None:
        self.choice = choice
        self.slot: Slot | None = None
        """Set once the release has been proposed to the lease table."""
        self.is_flushed = False
        self.has_asked_for_weights = False
        self.has_made_progress = False
        """Whether the last download verified any weights."""
        self.stop_waiting_at = math.inf
        """When a rollback is switched in, even if the engine has not got round to loading it."""
        self._services = services
        self._name = name
        self._began = time.monotonic()
        self._release: Release | None = None
        self._download: FetchJob | None = None
        self._ended: FetchJob | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def is_on_disk(self) -> bool:
        return self._release is not None

    @property
    def is_proposed(self) -> bool:
        return self.slot is not None

    @property
    def is_downloading(self) -> bool:
        """True until the download and its flush have ended."""
        if self._download and self._download.is_cancelled:
            return not self._download.is_over
        return self._download is not None

    @property
    def is_moving(self) -> bool:
        """False between a failure and the next attempt."""
        return self.is_downloading or self.is_proposed

    def check(self) -> None:
        """Take what the download has come to, and raise what it failed with."""
        download = self._download
        if download is None:
            return
        is_over = download.is_over  # Read first, so that the fields below are final if it is.
        self._release = download.release or self._release
        self.has_asked_for_weights |= download.has_asked_for_weights
        if not is_over:
            return
        self._download = None
        self._ended = download
        self.has_made_progress = download.has_made_progress
        if download.error and download.release is None:
            raise download.error
        self.is_flushed = download.error is None

    def take_ended_fetcher(self) -> Fetcher | None:
        """The finished download's fetcher. Later calls give None."""
        ended, self._ended = self._ended, None
        return ended.fetcher if ended else None

    def find_on_disk(self) -> bool:
        if self._release is None and self._download is None:
            stored = self._services.store.release(self._name, self.choice.pointer)
            if stored and self._services.store.is_intact(stored):
                self._release = stored
        return self.is_on_disk

    def download(self, record: bytes, *, has_run: bool) -> None:
        """`record` may be the release's. `has_run` says that the name has been live here."""
        services = self._services
        self._download = FetchJob(services, self._name, self.choice.pointer, record, has_run)
        pool = services.later_downloads if has_run else services.first_downloads
        pool.submit(self._download.run)

    def load(self, replacing: int) -> bool:
        """Have the release loaded and probed. True once it may be switched in."""
        assert self._release
        slots = self._services.slots
        if self.slot is None:
            self.slot = slots.propose(new_slot(self._services.store, self._release, self.choice))
            slots.load(self.slot, urgent=bool(replacing))
            if self._release.version < replacing and self._has_run_before(self.slot):
                self.stop_waiting_at = time.monotonic() + _ROLLBACK_PATIENCE_SECONDS
        if self.slot.must_load and self.slot.failure:
            raise self.slot.failure
        return not self.slot.must_load or time.monotonic() >= self.stop_waiting_at

    def abandon(self) -> None:
        """What has been fetched stays, in case the next route can use it."""
        if self._download:
            self._download.cancel()
        self._services.slots.drop_candidate(self._name)

    def _has_run_before(self, slot: Slot) -> bool:
        if slot in self._services.slots.usable(self._name):
            return True
        return self._services.store.ledger(self._name).previous.release == slot.pointer


class FetchJob:
    """One attempt at fetching. `run` sets each field once, and then wakes the name's updater."""

    def __init__(
        self, services: Services, name: str, pointer: Pointer, record: bytes, has_run: bool
    ) -> None:
        self.fetcher = Fetcher(
            services.origin,
            services.store,
            name,
            record=record,
            embedding=services.engine.embedding if services.engine else lambda: None,
            progress=self._note_progress,
        )
        self.has_asked_for_weights = False
        self.has_made_progress = False
        self.release: Release | None = None
        """Set once its files are verified, so that they are loaded while they are flushed."""
        self.error: Exception | None = None
        self.is_cancelled = False
        self._services = services
        self._name = name
        self._pointer = pointer
        self._has_run = has_run
        self._has_started = False
        self._has_finished = False

    @property
    def is_over(self) -> bool:
        """Whether it will touch the store no more."""
        return self._has_finished or (self.is_cancelled and not self._has_started)

    def cancel(self) -> None:
        self.fetcher.cancel()
        self.is_cancelled = True

    def run(self) -> None:
        self._has_started = True
        try:
            self._fetch()
        except Exception as error:
            self.error = error
        self._has_finished = True
        self._services.wake(self._name)

    def _fetch(self) -> None:
        engine = self._services.engine
        if not self._has_run and isinstance(engine, BaseChecker):
            engine.check_base(self.fetcher.read_record(self._pointer).manifest.base)
        self.has_asked_for_weights = True
        self.release = self.fetcher.run(self._pointer)
        self._services.wake(self._name)
        self._services.store.flush(self._name, self._pointer)

    def _note_progress(self, task: str, done: int, total: int) -> None:
        self.has_made_progress = True


def new_slot(store: Store, release: Release, choice: Choice) -> Slot:
    stored = StoredRelease(
        release.name,
        release.version,
        release.digest,
        release.manifest.base,
        store.folder(release.name, release.digest),
        store.derived(release.name, release.digest),
        dict(sorted(release.record.labels.items())),
    )
    return Slot(stored, release.pointer, choice.head.keyid)
