"""The one verifying fetch: from a trusted pointer to a verified folder in a store."""

from __future__ import annotations

import contextlib
import functools
import logging
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from epaup.errors import CorruptError, NotFoundError
from epaup.fetch.assemble import Assembly, assemblies_of, bytes_left
from epaup.fetch.download import BadBlobError, DamagedCopyError, Download
from epaup.fetch.route import Hop, plan_route
from epaup.formats.release import Release, open_release, source_of
from epaup.names import digest_of
from epaup.store import Store
from epaup.system import disk
from epaup.system.cancellation import Cancellation
from epaup.system.progress import Progress, silent
from epaup.transport.connection import Connection
from epaup.transport.origin import Origin
from epaup_proto.v1.release_pb2 import Pointer

if TYPE_CHECKING:
    from epaup.codec.expand import Embedding

log = logging.getLogger("epaup.fetch")


@dataclass
class Fetcher:
    """One attempt to get a release. Its counts can be read after a failure too."""

    origin: Origin
    store: Store
    name: str
    record: bytes = b""
    """One that is already at hand. It is used only if a pointer names it."""
    embedding: Callable[[], Embedding | None] = lambda: None
    progress: Progress = silent
    fetched_bytes: int = 0
    damaged_records: set[str] = field(default_factory=set)
    _bad_blobs: set[str] = field(default_factory=set)
    _from_nothing: bool = False
    _cancellation: Cancellation = field(default_factory=Cancellation)

    def cancel(self) -> None:
        """From any thread: make `run` and `read_record` raise CancelledError."""
        self._cancellation.cancel()

    def run(self, pointer: Pointer) -> Release:
        """Take the cheapest route. If one fails its digests, take the next."""
        target = self.read_record(pointer)
        label = f"{self.name}@{pointer.version}"
        fault = f"no route to {label} is left"
        damaged: set[str] = set()
        while not self.store.is_intact(target):
            held = set() if self._from_nothing else self.store.held(self.name) - {target.digest}
            route = plan_route(target, held, self._cost, self.read_record)
            if route is None:
                raise CorruptError(f"cannot fetch {label}: {fault}", "publish it again")
            try:
                self._follow(route)
            except (BadBlobError, NotFoundError) as error:
                fault = error.message
                log.warning("%s: %s; looking for another route", label, fault)
            except CorruptError as error:
                if isinstance(error, DamagedCopyError) and error.message not in damaged:
                    damaged.add(error.message)
                    continue
                if self._from_nothing:
                    raise CorruptError(
                        f"cannot fetch {label}: {error.message}", "publish it again"
                    ) from None
                log.warning("%s: %s; starting again from nothing", label, error.message)
                self._from_nothing = True
        self.store.remember(target)
        return target

    def read_record(self, pointer: Pointer) -> Release:
        """The checked record and manifest that a pointer names, without any of its files."""
        self._cancellation.check()
        if stored := self.store.release(self.name, pointer):
            return stored
        is_at_hand = digest_of(self.record) == pointer.record
        encoded = self.record if is_at_hand else self.origin.record(self.name, pointer.record)
        self.fetched_bytes += len(encoded)
        return open_release(self.name, pointer, encoded)

    def _download(self, step: Hop) -> Download:
        return Download(self.store.staging(self.name), step)

    def _cost(self, step: Hop) -> int | None:
        download = self._download(step)
        if step.recipe.embedding:
            embedding = None if self._from_nothing else self.embedding()
            if embedding is None or embedding.digest != step.recipe.embedding:
                return None
        return None if download.blob in self._bad_blobs else bytes_left(download)

    def _follow(self, route: list[Hop]) -> None:
        downloads = [self._download(step) for step in route]
        for leftover in disk.listing(self.store.staging(self.name)):
            if leftover.name not in {download.blob for download in downloads}:
                shutil.rmtree(leftover)
        total = self.fetched_bytes + sum(map(bytes_left, downloads))
        lasting = self.store.held(self.name) | {route[-1].release.digest}
        for assembly in assemblies_of(downloads):
            self._assemble(assembly, total)
            # A long chain takes the disk of two releases, not of all.
            source = source_of(assembly.first.step.recipe)
            if source is not None and source.release not in lasting:
                self.store.delete(self.name, source.release)

    def _assemble(self, assembly: Assembly, total: int) -> None:
        recipe, read = assembly.first.step.recipe, functools.partial(self.origin.read, self.name)
        source = source_of(recipe)
        folder = self.store.folder(self.name, source.release) if source is not None else None

        def count(size: int) -> None:
            self.fetched_bytes += size
            self._cancellation.check()
            self.progress(f"fetching {self.name}", self.fetched_bytes, total)

        for delta in assembly.later:
            with self._blaming(delta, assembly):
                for _ in delta.saving(read, count):
                    pass
        with self._blaming(assembly.first, assembly):
            assembly.run(read, folder, self.embedding() if recipe.embedding else None, count)
        self.store.install(assembly.release, assembly.folder)
        assembly.discard()

    @contextlib.contextmanager
    def _blaming(self, download: Download, assembly: Assembly) -> Iterator[None]:
        """Leave things so that the next route does not fail in the same way."""
        try:
            yield
        except (BadBlobError, NotFoundError):
            origin = self.origin
            was_bypassed = isinstance(origin, Connection) and origin.bypass.take_blame(self.name)
            if not (was_bypassed or download.began_mid_frame):
                self._bad_blobs.add(download.blob)
                self.damaged_records.add(download.step.release.pointer.record)
            raise
        except DamagedCopyError:
            raise
        except CorruptError:
            assembly.discard()
            raise
