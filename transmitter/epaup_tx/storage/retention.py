"""Collection: deleting what no retained release needs.

A name keeps its last stable versions, as many as the fleet's retention says. It also keeps what
its head names, what is pinned, what a rollback would go to, what last ran on each base, and what
readers run or are fetching. Each of those keeps the records on its route from nothing,
which whole_copies.py keeps short.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from epaup.errors import InputError
from epaup.formats.release import blob_id
from epaup.limits import LIMITS
from epaup_proto.v1.release_pb2 import Base, Manifest, Record
from epaup_proto.v1.trust_pb2 import Head
from epaup_tx.defaults import KEEP_VERSIONS, UPLOAD_GRACE_SECONDS
from epaup_tx.storage import presence, whole_copies
from epaup_tx.storage.blobs import Blobs
from epaup_tx.storage.catalog import Catalog, reading, writing
from epaup_tx.storage.database.base import Database
from epaup_tx.storage.deletions import delete_blobs

COLLECT_AFTER_HEADS = 20
"""A name is collected once it has had this many new heads, however quickly they came."""
_BASES = 4


@dataclass
class Collected:
    """What was deleted, or in a dry run what would be."""

    releases: int = 0
    blobs: int = 0
    freed_bytes: int = 0
    keep: int = 0
    versions: list[str] = field(default_factory=list)
    """Each as NAME@VERSION."""


def check_keep(keep: int) -> int:
    if keep < 2:
        raise InputError(f"keeping {keep} would leave nothing to roll back to", "keep 2 or more")
    return min(keep, LIMITS.history)


def set_retention(database: Database, keep: int | None) -> None:
    """What a server does with its `--keep`. With none, a retention that was chosen stays."""
    with writing(database) as catalog:
        if keep is not None:
            catalog.set_keep(check_keep(keep))
        elif catalog.keep_is_guess():
            catalog.set_keep(KEEP_VERSIONS)


def collect(
    database: Database,
    blobs: Blobs,
    names: Iterable[str] | None = None,
    *,
    keep: int | None = None,
    grace: float = UPLOAD_GRACE_SECONDS,
    dry_run: bool = False,
) -> Collected:
    """Collect these names, or all. `keep` is by default the fleet's.

    A blob that no record has named yet may be an upload under way, and stays for `grace` seconds.
    """
    if keep is None:
        with reading(database) as catalog:
            keep = catalog.keep()
    collection = _Collection(database, blobs, check_keep(keep), grace, dry_run)
    if names is None:
        names = blobs.names()
        if not dry_run:
            blobs.sweep()
    for name in names:
        collection.collect(name)
    return collection.collected


class _Collection:
    def __init__(
        self, database: Database, blobs: Blobs, keep: int, grace: float, dry_run: bool
    ) -> None:
        self.collected = Collected(keep=keep)
        self._database = database
        self._blobs = blobs
        self._grace = grace
        self._dry_run = dry_run

    def collect(self, name: str) -> None:
        with reading(self._database) as catalog:
            records = catalog.records(name)
            plan = self._plan(catalog, name, records, may_add=True)
            named = blobs_of(records.values()) | _route_blobs(catalog, name) | plan.blobs
            if self._dry_run:
                self._count(catalog, name, plan.retained)
        # Copies come first, then records go, then blobs. A crash between leaves only spare blobs.
        if not self._dry_run:
            for pointer in plan.missing():
                whole_copies.make(self._database, self._blobs, name, pointer)
            if plan.changes_any:
                with writing(self._database) as catalog:
                    plan = self._plan(catalog, name, records, may_add=False)
                    self._count(catalog, name, plan.retained)
                    plan.carry_out(catalog)
            self._trim_history(name)
        stored = self._blobs.listing(name)
        needed = blobs_of(records[digest] for digest in plan.retained & records.keys()) | plan.blobs
        settled = time.time() - self._grace
        spare = {
            blob: size
            for blob, (size, stored_at) in stored.items()
            if blob not in needed and (blob in named or stored_at <= settled)
        }
        if self._dry_run:
            self.collected.blobs += len(spare)
            self.collected.freed_bytes += sum(spare.values())
        else:
            self._delete(name, spare)

    def _plan(
        self, catalog: Catalog, name: str, records: Mapping[str, bytes], *, may_add: bool
    ) -> whole_copies.Plan:
        wanted = catalog.recent_stables(name, self.collected.keep)
        for named in catalog.current([name]):
            head = Head.FromString(named.head.payload)
            wanted += [head.stable.record, head.canary.record, head.fallback.record]
        wanted += catalog.versions.pinned_records(name)
        wanted += _rollback_records(catalog, name, records)
        wanted += presence.records_in_use(catalog.connection, name)
        being_fetched = presence.records_being_fetched(catalog.connection, name)
        return whole_copies.Plan(catalog, name, wanted, being_fetched, may_add=may_add)

    def _count(self, catalog: Catalog, name: str, retained: set[str]) -> None:
        self.collected.releases += len(catalog.record_digests(name) - retained)
        for version, record in catalog.versions.records(name):
            if record not in retained:
                self.collected.versions.append(f"{name}@{version}")

    def _trim_history(self, name: str) -> None:
        with reading(self._database) as catalog:
            cut = catalog.change_before(name, LIMITS.history)
        if cut is not None:
            with writing(self._database) as catalog:
                catalog.trim_history(name, cut)

    def _delete(self, name: str, spare: Mapping[str, int]) -> None:
        def named(catalog: Catalog) -> set[str]:
            return blobs_of(catalog.records(name).values()) | _route_blobs(catalog, name)

        for blob in delete_blobs(self._database, self._blobs, name, spare, named):
            self.collected.blobs += 1
            self.collected.freed_bytes += spare[blob]


def _rollback_records(catalog: Catalog, name: str, records: Mapping[str, bytes]) -> list[str]:
    """The best two to go back to, and the last two that ran on each of the last few bases."""
    candidates = catalog.versions.rollback_records(name, catalog.keyring().signers(name))
    by_base: dict[bytes, list[str]] = {}
    for digest, has_run in candidates.items():
        if has_run:
            record = records.get(digest) or catalog.record(name, digest) or b""
            by_base.setdefault(base_of(record).SerializeToString(), []).append(digest)
    kept = list(candidates)[:2]
    for digests in list(by_base.values())[:_BASES]:
        kept += digests[:2]
    return kept


def _route_blobs(catalog: Catalog, name: str) -> set[str]:
    return {entry.blob for entry in catalog.entries(name).values()}


def base_of(record: bytes) -> Base:
    return Manifest.FromString(Record.FromString(record).manifest).base


def blobs_of(records: Iterable[bytes]) -> set[str]:
    return {blob_id(recipe) for data in records for recipe in Record.FromString(data).recipes}
