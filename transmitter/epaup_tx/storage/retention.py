"""Collection: deleting what no retained release needs."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from epaup.errors import InputError
from epaup.formats.release import blob_id
from epaup.limits import LIMITS
from epaup_proto.v1.release_pb2 import Record
from epaup_proto.v1.trust_pb2 import Head
from epaup_tx.defaults import KEEP_VERSIONS, UPLOAD_GRACE_SECONDS
from epaup_tx.storage.catalog import Catalog, reading, writing
from epaup_tx.storage.repository import Repository

_DELETES_PER_TURN = 20  # Publishers wait meanwhile.


@dataclass
class Collected:
    releases: int = 0
    blobs: int = 0
    freed_bytes: int = 0


def collect(
    repository: Repository,
    names: Iterable[str] | None = None,
    keep: int = KEEP_VERSIONS,
    grace: float = UPLOAD_GRACE_SECONDS,
) -> Collected:
    """Keep the last `keep` stable releases, the canary, what any receiver runs, and their routes.

    A blob that no record has named yet may be an upload under way, and stays for `grace` seconds.
    """
    if keep < 2:
        raise InputError(f"keeping {keep} would leave nothing to roll back to", "keep 2 or more")
    collected = Collected()
    repository.blobs.sweep()
    for name in repository.blobs.names() if names is None else names:
        stored = repository.blobs.listing(name)
        with reading(repository.database) as catalog:
            needed = named = blobs_named(catalog, name)
            is_due = catalog.record_digests(name) - _retained(catalog, name, keep)
        # Records go first and blobs after, so that a crash between leaves only spare blobs.
        if is_due:
            with writing(repository.database) as catalog:
                collected.releases += catalog.keep_records(name, _retained(catalog, name, keep))
                catalog.trim_history(name, LIMITS.history)
                needed = blobs_named(catalog, name)
        spare = [
            blob
            for blob in stored.keys() - needed
            if blob in named or stored[blob][1] <= time.time() - grace
        ]
        for start in range(0, len(spare), _DELETES_PER_TURN):
            with writing(repository.database) as catalog:
                for blob in set(spare[start:][:_DELETES_PER_TURN]) - blobs_named(catalog, name):
                    catalog.counters()  # Fails if the connection, and so our turn, has been lost.
                    repository.blobs.delete(name, blob)
                    collected.blobs += 1
                    collected.freed_bytes += stored[blob][0]
    return collected


def _retained(catalog: Catalog, name: str, keep: int) -> set[str]:
    canaries = [Head.FromString(n.head.payload).canary.record for n in catalog.current([name])]
    retained: set[str] = set()
    for record in [*catalog.recent_stables(name, keep), *canaries, *catalog.reported_live(name)]:
        if record not in retained:
            retained.update(catalog.route(name, record))
    return retained


def blobs_named(catalog: Catalog, name: str) -> set[str]:
    records = map(Record.FromString, catalog.records(name).values())
    return {blob_id(recipe) for record in records for recipe in record.recipes}
