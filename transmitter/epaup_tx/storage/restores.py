"""Noticing that a catalog is a copy, which may lack heads that the fleet has seen.

The catalog names a witness: something of its database's that no copy takes along. If the witness
is gone, the catalog is marked as a backup is, and each name's next version is above any that was
lost. A false alarm, as after a home is moved to another disk, costs only that jump in the numbers.
"""

import contextlib
import logging
from collections.abc import Iterator

from epaup_tx.storage.catalog import Catalog, reading, writing
from epaup_tx.storage.database.base import Database

log = logging.getLogger("epaup.transmitter")


def notice_restore(database: Database) -> None:
    with reading(database) as catalog:
        witness = catalog.witness()
        if witness and database.has_witness(catalog.connection, witness):
            return
    # A commit may just have replaced the witness, so only a writer can judge.
    with witnessed_writing(database):
        pass


@contextlib.contextmanager
def witnessed_writing(database: Database) -> Iterator[Catalog]:
    """A write that no earlier copy of the catalog can hide."""
    with writing(database) as catalog:
        old = catalog.witness()
        if old and not database.has_witness(catalog.connection, old):
            log.warning(
                "the catalog %s has been copied or restored, so each name's next version will be "
                "numbered by the clock; `epaup-tx recover` is for one that may have lost publishes",
                database.label,
            )
            catalog.mark_as_backup()
            old = ""
        catalog.set_witness(database.new_witness(catalog.connection, old))
        yield catalog
    # Only now, so that a crash leaves whichever one the catalog names.
    if old:
        database.drop_witness(old)
