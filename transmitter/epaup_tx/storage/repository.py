"""The catalog and the blobs together, and the one `commit` behind local and remote publishing.

A signer asks `prepare` for the current head, uploads its blobs, and commits the next head. The
commit first checks that every blob on the new version's route is stored, and reads those that have
not been read lately. Then, in one transaction, it checks that the head replaces the one expected
and obeys the trust rules, and stores it with its record. Blobs are durable before that, so a head
never names bytes that a crash could lose.

Threads: any thread of any process may call. All that they must agree on is in the database, whose
writers take turns. A commit takes its turn only after the blob store has answered, so a slow store
does not hold up a rollback.
"""

import contextlib
import functools
import math
import time
from collections.abc import Collection, Generator, Sequence
from pathlib import Path

from epaup.errors import ConflictError, InputError, NotFoundError, TrustError
from epaup.formats.release import Release, blob_id, blob_size, open_release, route_recipe
from epaup.limits import LIMITS, check_limit
from epaup.names import check_digest, check_name, digest_of
from epaup.status import HeadInfo, describe_head
from epaup.system.cancellation import Cancellation
from epaup.system.retry import retry
from epaup.trust.rules import (
    TrustedHead,
    TrustedKeyring,
    accept_head,
    claimed_sequence,
    raise_floor,
    signer,
    verify_head,
)
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.release_pb2 import Pointer, Recipe, Record
from epaup_proto.v1.trust_pb2 import Envelope, Head
from epaup_tx.storage import damage, deletions, presence, retention, whole_copies
from epaup_tx.storage.blobs import Blobs, Stored, missing_blob
from epaup_tx.storage.catalog import Catalog, reading, writing
from epaup_tx.storage.database.base import Database
from epaup_tx.storage.restores import notice_restore, witnessed_writing

_STATUS_POLL_SECONDS = 0.05
_COLLECTION_SECONDS = 5
_VERIFY_SECONDS = 20  # A stable version's route and a canary's fit in a call's deadline.


class Repository:
    def __init__(self, database: Database, blobs: Blobs) -> None:
        self.database = database
        self.blobs = blobs
        self._recent_checks = damage.RecentChecks()

    def close(self) -> None:
        self.database.close()

    def fleet(self) -> str | None:
        with reading(self.database) as catalog:
            return catalog.fleet()

    def state(self, patterns: Sequence[str], *, with_deleted: bool = False) -> pb.State:
        with reading(self.database) as catalog:
            # Heads first, so that the keyring is no older than any of them.
            heads = catalog.current(patterns, with_deleted=with_deleted)
            return pb.State(heads=heads, keyrings=catalog.keyrings())

    def page(self, patterns: Sequence[str], after: str) -> pb.State:
        with reading(self.database) as catalog:
            page = catalog.page(patterns, after and check_name(after))
            page.keyrings.extend(catalog.keyrings())
            return page

    def history(self, name: str, limit: int, version: int = 0) -> pb.State:
        limit = min(limit or LIMITS.history, LIMITS.history)
        with reading(self.database) as catalog:
            heads = catalog.history(name, 1 if version else limit)
            if not heads:
                raise no_such_name(name)
            found = None
            if 0 < version <= LIMITS.sequence:
                found = catalog.versions.find(name, version)
            if found:
                heads.append(pb.NamedHead(name=name, head=found.head))
            return pb.State(heads=heads, keyrings=catalog.keyrings())

    def versions(self, name: str) -> pb.VersionList:
        with reading(self.database) as catalog:
            heads = catalog.current([name])
            if not heads:
                raise no_such_name(name)
            versions = catalog.versions.all(name)
            state = pb.State(heads=heads, keyrings=catalog.keyrings())
            return pb.VersionList(state=state, versions=versions)

    def status(self, name: str, within: Sequence[str] = ("*",)) -> pb.FleetStatus:
        patterns = [name] if name else within
        state = self.state(patterns, with_deleted=bool(name))
        if name and not state.heads:
            raise no_such_name(name)
        return pb.FleetStatus(state=state, receivers=presence.statuses(self.database, patterns))

    def status_page(self, within: Sequence[str], after: str) -> pb.FleetStatus:
        page = self.page(within, after)
        names = presence.first_page(self.database, [named.name for named in page.heads])
        page.has_more |= len(names) < len(page.heads)
        del page.heads[len(names) :]
        if not after:
            names += presence.lost_names(self.database)
        return pb.FleetStatus(state=page, receivers=presence.statuses(self.database, within, names))

    def watch_status(
        self, name: str, seconds: float | None
    ) -> Generator[pb.FleetStatus, None, None]:
        """For a process with the catalog and no server of its own, beside replicas that have one."""
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        while time.monotonic() < deadline:
            began = time.monotonic()
            status = self.status(name)
            pause = max(_STATUS_POLL_SECONDS, time.monotonic() - began)
            yield status
            time.sleep(pause)

    def record(self, name: str, digest: str, cancellation: Cancellation | None = None) -> bytes:
        with reading(self.database) as catalog:
            record = catalog.record(name, check_digest(digest))
        if record is None:
            raise whole_copies.collected(name)
        return record

    def route(
        self,
        name: str,
        record: str,
        held: Collection[str],
        cancellation: Cancellation | None = None,
    ) -> pb.GetRecordResponse:
        return whole_copies.route(self.database, name, record, held)

    def expected_blobs(self, name: str, record: str) -> list[damage.Expected]:
        with reading(self.database) as catalog:
            found = catalog.record_and_entry(name, record)
        if found is None:
            raise whole_copies.collected(name)
        return damage.expected_blobs(Record.FromString(found[0]), found[1])

    def read(
        self, name: str, blob: str, offset: int, cancellation: Cancellation | None = None
    ) -> Generator[bytes, None, None]:
        check_limit("an offset", offset, 2 * LIMITS.release_bytes)
        return self.blobs.read(name, check_digest(blob), offset)

    def hold(self, name: str, record: str) -> contextlib.AbstractContextManager[None]:
        """A hold lasts as long as a server's call, so without a server there is none."""
        return contextlib.nullcontext()

    def prepare(self, name: str) -> pb.Prepared:
        notice_restore(self.database)
        with reading(self.database) as catalog:
            heads = catalog.current([name], with_deleted=True)
            current = heads[0].head if heads else Envelope()
            keyring = catalog.keyring()
            restore = catalog.last_restore()
            return pb.Prepared(
                state=pb.State(heads=heads, keyrings=keyring.line.keyrings),
                fallbacks=catalog.versions.fallbacks(name, keyring.signers(name)),
                may_be_behind=catalog.is_as_restored(name, restore)
                or _is_overtaken(catalog, keyring, name, current),
                recovered=restore.is_recovered,
                undone=catalog.undone(name),
            )

    def upload(self, name: str, recipe: Recipe, blob: Path) -> None:
        self.blobs.put(name, blob_id(recipe), blob)

    def commit(self, request: pb.CommitRequest) -> list[str]:
        """Make a head current, and return its followers. A server calls `write_head` instead."""
        head = self.write_head(request)
        if head and head.action == "delete":
            self.erase(request.name)
        elif head and (head.sequence or 0) % retention.COLLECT_AFTER_HEADS == 0:
            retention.collect(self.database, self.blobs, [request.name])
        return presence.followers(self.database, request.name)

    def write_head(self, request: pb.CommitRequest) -> HeadInfo | None:
        """Gives the head, unless it was current already."""
        write = functools.partial(self._write_head_once, request)
        return retry(write, _COLLECTION_SECONDS, on=deletions.BeingDeletedError)

    def _write_head_once(self, request: pb.CommitRequest) -> HeadInfo | None:
        name = request.name
        with reading(self.database) as catalog:
            checked_at, _ = catalog.counters()
            head = verify_head(catalog.keyring(), name, request.head)
        release = _release_sent(head, request.record)
        if release:
            self._check_stored(release)
        if request.verify:
            for pointer in head.pointers:
                self._verify_route(name, pointer)
        with witnessed_writing(self.database) as catalog:
            if release:
                sent = [blob_id(recipe) for recipe in release.record.recipes]
                deletions.check_undisturbed(self.database, catalog, name, sent, checked_at)
            return _replace_head(catalog, request, release)

    def pin(self, request: pb.PinRequest) -> None:
        name = request.name
        version = min(request.version, LIMITS.sequence)
        with writing(self.database) as catalog:
            if not catalog.versions.pin(name, version, request.pinned, request.by_gateway):
                raise NotFoundError(
                    f"{name}@{request.version} was never published, or has been collected",
                    f"see `epaup-tx versions {name}`",
                )

    def erase(self, name: str) -> None:
        """Leave nothing of a name that has just been deleted, but the head that says so."""
        self.database.scrub()
        self._recent_checks.forget(name)
        retention.collect(self.database, self.blobs, [name], grace=-math.inf)

    def examine(self, name: str, digest: str) -> bool:
        """Check a record's blob after a complaint. If it is damaged, no publish builds on it."""
        expected = self.expected_blobs(name, digest)[0]
        if damage.is_whole(self.blobs, name, expected):
            return True
        damage.note_damage(self.database, name, [expected.blob])
        return False

    def _check_uploaded(self, release: Release) -> dict[str, Stored]:
        expected = {blob_id(recipe): blob_size(recipe) for recipe in release.record.recipes}
        stored = self.blobs.find(release.name, list(expected))
        missing = damage.missing_or_cut(stored, expected)
        if missing:
            raise missing_blob(release.name, min(missing))
        return stored

    def _check_stored(self, release: Release) -> None:
        """Its own blobs are there, and those of the versions that it is a delta from are whole."""
        name = release.name
        uploaded = self._check_uploaded(release)
        source = route_recipe(release.record).source
        stored = {}
        if source.record:
            with reading(self.database) as catalog:
                route = catalog.route(name, source.record)
            expected = {entry.blob: entry.blob_bytes for entry in route.values()}
            stored = self.blobs.find(name, list(expected))
            due = self._recent_checks.due(name, stored) | damage.missing_or_cut(stored, expected)
            records = [digest for digest, entry in route.items() if entry.blob in due]
            blobs = [self.expected_blobs(name, digest)[0] for digest in records]
            self._verify(name, source, [b for b in blobs if not b.is_fresh(stored.get(b.blob))])
        self._recent_checks.keep(name, stored | uploaded)

    def _verify_route(self, name: str, pointer: Pointer) -> None:
        with reading(self.database) as catalog:
            route = catalog.route(name, pointer.record)
        blobs = [blob for digest in route for blob in self.expected_blobs(name, digest)]
        self._verify(name, pointer, blobs)

    def _verify(self, name: str, pointer: Pointer, blobs: Sequence[damage.Expected]) -> None:
        """Read blobs that a version needs, as far as time allows, and note which are damaged."""
        if not blobs:
            return
        sizes = {expected.blob: expected.size for expected in blobs}
        lost = damage.missing_or_cut(self.blobs.find(name, list(sizes)), sizes)
        whole: set[str] = set()
        deadline = time.monotonic() + _VERIFY_SECONDS
        for expected in blobs:
            is_whole = damage.is_whole(self.blobs, name, expected, deadline)
            if is_whole is None:
                break
            found_among = whole if is_whole else lost
            found_among.add(expected.blob)
        whole -= lost
        with reading(self.database) as catalog:
            mended = whole & catalog.damaged(name)
        if lost or mended:
            damage.note_damage(self.database, name, lost, mended)
        if lost:
            raise _unusable(name, pointer)


def no_such_name(name: str) -> NotFoundError:
    return NotFoundError(f"nothing is published as {name!r}", "see `epaup-tx list`")


def _release_sent(head: TrustedHead, encoded: bytes) -> Release | None:
    if not encoded:
        return None
    digest = digest_of(encoded)
    for pointer in head.pointers:
        if pointer.record == digest:
            return open_release(head.body.name, pointer, encoded)
    raise InputError("the record sent is not one that the head names")


def _replace_head(
    catalog: Catalog, request: pb.CommitRequest, release: Release | None
) -> HeadInfo | None:
    name = request.name
    heads = catalog.current([name], with_deleted=True)
    current = heads[0].head.payload if heads else b""
    is_repeat = current == request.head.payload
    if not is_repeat and request.previous != (digest_of(current) if current else ""):
        raise ConflictError(
            f"{name!r} changed while this was being signed",
            f"see `epaup-tx history {name}`, and try again if it is still wanted",
        )
    keyring = catalog.keyring()
    floors = catalog.floors(name)
    head = accept_head(keyring, name, request.head, floors, None if is_repeat else time.time())
    if release:
        catalog.add_record(release)
    # What a head only carries over may be damaged, and must not block its replacement.
    before = Head() if is_repeat else Head.FromString(current)
    for pointer in head.pointers:
        if pointer not in (before.stable, before.canary):
            _check_route(catalog, name, pointer)
    if is_repeat:
        return None
    if head.fallback and head.fallback != before.fallback:
        listed = catalog.versions.find(name, head.fallback.version)
        if listed and not keyring.allows(signer(listed.head), name):
            raise ConflictError(f"a key of {name!r} was revoked meanwhile", "try again")
    if head.stable and not before.HasField("stable"):
        _check_room(catalog, is_new=not heads)
    # Other keys' floors are whole heads, with their labels and reasons.
    catalog.set_head(head, raise_floor([] if head.is_deletion else floors, head))
    return describe_head(keyring, head)


def _check_room(catalog: Catalog, is_new: bool) -> None:
    hint = "free a place with `epaup-tx delete NAME`"
    if catalog.count_names("serving") >= LIMITS.names:
        raise InputError(f"the limit of {LIMITS.names:,} names in service is reached", hint)
    if is_new and catalog.count_names("retired") > LIMITS.names:
        raise InputError(f"retired names are past the limit of {LIMITS.names:,}", hint)


def _check_route(catalog: Catalog, name: str, pointer: Pointer) -> None:
    route = catalog.route(name, pointer.record).values()
    starts_from_nothing = any(not entry.source for entry in route)
    if not starts_from_nothing or any(entry.damaged for entry in route):
        raise _unusable(name, pointer)


def _is_overtaken(catalog: Catalog, keyring: TrustedKeyring, name: str, current: Envelope) -> bool:
    """Whether a receiver shows a signed head that this catalog has lost."""
    for shown in presence.heads_ahead(catalog.connection, name, claimed_sequence(current)):
        with contextlib.suppress(TrustError):
            if verify_head(keyring, name, shown).envelope.payload != current.payload:
                return True
    return False


def _unusable(name: str, pointer: Pointer) -> NotFoundError:
    return NotFoundError(
        f"the bytes of {name}@{pointer.version} have been collected or are damaged",
        "publish that adapter again",
    )
