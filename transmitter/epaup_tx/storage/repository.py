"""The catalog and the blobs together, and the one `commit` behind local and remote publishing."""

import hashlib
import math
import time
from collections.abc import Generator, Sequence
from pathlib import Path

from epaup.errors import ConflictError, CorruptError, InputError, NotFoundError
from epaup.formats.release import blob_id, open_release, route_recipe
from epaup.limits import LIMITS, check_limit
from epaup.names import check_digest, digest_of
from epaup.status import HeadInfo, describe_head
from epaup.transport.origin import FrameCutter
from epaup.trust.rules import TrustedHead, accept_head, raise_floor
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.release_pb2 import Pointer, Recipe, Record
from epaup_proto.v1.trust_pb2 import Head
from epaup_tx.storage import presence
from epaup_tx.storage.blobs import Blobs, missing_blob
from epaup_tx.storage.catalog import Catalog, reading, writing
from epaup_tx.storage.schema import Database

_STATUS_POLL_SECONDS = 0.05


class Repository:
    def __init__(self, database: Database, blobs: Blobs) -> None:
        self.database = database
        self.blobs = blobs

    def close(self) -> None:
        self.database.close()

    def state(self, patterns: Sequence[str]) -> pb.State:
        with reading(self.database) as catalog:
            # Heads first, so that the keyring is no older than any of them.
            return pb.State(heads=catalog.current(patterns), keyrings=catalog.keyrings())

    def history(self, name: str, limit: int) -> pb.State:
        with reading(self.database) as catalog:
            heads = catalog.history(name, min(limit or LIMITS.history, LIMITS.history))
            if not heads:
                raise _no_such_name(name)
            return pb.State(heads=heads, keyrings=catalog.keyrings())

    def status(self, name: str, within: Sequence[str] = ("*",)) -> pb.FleetStatus:
        patterns = [name] if name else within
        state = self.state(patterns)
        if name and not state.heads:
            raise _no_such_name(name)
        return pb.FleetStatus(state=state, receivers=presence.statuses(self.database, patterns))

    def watch_status(
        self, name: str, seconds: float | None
    ) -> Generator[pb.FleetStatus, None, None]:
        """For a process with the catalog and no server of its own, beside replicas that have one."""
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        while (began := time.monotonic()) < deadline:
            status = self.status(name)
            pause = max(_STATUS_POLL_SECONDS, time.monotonic() - began)
            yield status
            time.sleep(pause)

    def fleet(self) -> str | None:
        with reading(self.database) as catalog:
            return catalog.fleet()

    def record(self, name: str, digest: str) -> bytes:
        with reading(self.database) as catalog:
            if (record := catalog.record(name, check_digest(digest))) is None:
                raise NotFoundError(
                    f"that version of {name!r} has been collected", "publish it again"
                )
            return record

    def read(self, name: str, blob: str, offset: int) -> Generator[bytes, None, None]:
        check_limit("an offset", offset, 2 * LIMITS.release_bytes)
        return self.blobs.read(name, check_digest(blob), offset)

    def upload(self, name: str, recipe: Recipe, blob: Path) -> None:
        self.blobs.put(name, blob_id(recipe), blob)

    def commit(self, request: pb.CommitRequest) -> list[str]:
        """Make a head current, and return the receivers that follow its name."""
        self.write_head(request)
        return presence.followers(self.database, request.name)

    def write_head(self, request: pb.CommitRequest) -> HeadInfo | None:
        """Gives the head, unless it was current already."""
        name = request.name
        with writing(self.database) as catalog:
            current = next((named.head.payload for named in catalog.current([name])), None)
            repeated = current == request.head.payload
            if not repeated and request.previous != (digest_of(current) if current else ""):
                raise ConflictError(
                    f"{name!r} changed while this was being signed",
                    f"see `epaup-tx history {name}`, and try again if it is still wanted",
                )
            keyring, floors = catalog.keyring(), catalog.floors(name)
            now = None if repeated else time.time()
            head = accept_head(keyring, name, request.head, floors, now)
            if request.record:
                self._add_record(catalog, head, request.record)
            # What a head only carries over may be damaged, and must not block its replacement.
            before = Head.FromString(current) if current and not repeated else Head()
            for pointer in head.pointers:
                if pointer not in (before.stable, before.canary):
                    _check_route(catalog, name, pointer)
            if current is None:
                check_limit("names", catalog.count_names() + 1, LIMITS.names)
            if repeated:
                return None
            catalog.set_head(head, raise_floor(floors, head))
            return describe_head(keyring, head)

    def examine(self, name: str, digest: str) -> bool:
        """Check a record's route after a complaint. If it is damaged, no publish builds on it."""
        recipe = route_recipe(Record.FromString(self.record(name, digest)))
        try:
            check = BlobCheck(recipe)
            for chunk in self.read(name, blob_id(recipe), 0):
                check.feed(chunk)
            check.finish()
        except (CorruptError, NotFoundError):
            with writing(self.database) as catalog:
                catalog.mark_damaged(name, digest)
            return False
        return True

    def _add_record(self, catalog: Catalog, head: TrustedHead, encoded: bytes) -> None:
        name, digest = head.body.name, digest_of(encoded)
        pointer = next((pointer for pointer in head.pointers if pointer.record == digest), None)
        if pointer is None:
            raise InputError("the record sent is not one that the head names")
        release = open_release(name, pointer, encoded)
        # Collection deletes blobs only while it is the one writer, so this cannot go stale.
        for blob in map(blob_id, release.record.recipes):
            if not self.blobs.has(name, blob):
                raise missing_blob(name, blob)
        catalog.add_record(release)


class BlobCheck:
    """Checks a blob against its recipe's frames as its chunks pass."""

    def __init__(self, recipe: Recipe) -> None:
        self._cutter = FrameCutter(recipe.frames)
        self._digests = iter([frame.sha256 for frame in recipe.frames])
        self.feed(b"")

    def feed(self, chunk: bytes) -> None:
        for payload in self._cutter.feed(chunk):
            if hashlib.sha256(payload).digest() != next(self._digests):
                raise CorruptError("a frame differs from its digest in the recipe", "publish again")

    def finish(self) -> None:
        if not self._cutter.done:
            raise CorruptError("a blob is shorter than its recipe says", "publish again")


def _check_route(catalog: Catalog, name: str, pointer: Pointer) -> None:
    links = catalog.route(name, pointer.record).values()
    if all(link.source for link in links) or any(link.damaged for link in links):
        raise NotFoundError(
            f"the bytes of {name}@{pointer.version} have been collected or are damaged",
            "publish that adapter again",
        )


def _no_such_name(name: str) -> NotFoundError:
    return NotFoundError(f"nothing is published as {name!r}", "see `epaup-tx list`")
