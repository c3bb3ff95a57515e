"""The catalog's tables."""

from typing import Any

import sqlalchemy as sql
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, Table, Text

CATALOG_FORMAT = 3

metadata = sql.MetaData()


def _table(name: str, key: int, /, **columns: Any) -> Table:
    """A table whose first `key` columns are its primary key."""
    made = [
        Column(column, kind, primary_key=place < key, nullable=False, autoincrement=False)
        for place, (column, kind) in enumerate(columns.items())
    ]
    return Table(name, metadata, *made)


# One row. Every write first raises `last_change`, so writers take turns and the feed has an order.
meta = _table("meta", 1, format=Integer, last_change=BigInteger, access_change=BigInteger)
settings = _table("settings", 1, key=Text, value=LargeBinary)
keyrings = _table("keyrings", 1, version=BigInteger, envelope=LargeBinary, new_root=Boolean)
tokens = _table(
    "tokens",
    1,
    hash=Text,
    role=Text,
    names=Text,
    label=Text,
    created_at=Double,
    revoked=Boolean,
    expires_at=Double,
)
# `state` is serving, retired or deleted. A deleted name keeps its row, so its floors still hold.
# `undone` is a serialised Undone.
names = _table(
    "names",
    1,
    name=Text,
    head=LargeBinary,
    floors=LargeBinary,
    change=BigInteger,
    state=Text,
    undone=LargeBinary,
)
heads = _table("heads", 2, name=Text, change=BigInteger, head=LargeBinary, stable=Text)
# `blob` is the last step of the route from nothing: a recipe's, or a whole copy. `source` is the
# record before, if there is one.
records = _table(
    "records",
    2,
    name=Text,
    digest=Text,
    source=Text,
    data=LargeBinary,
    blob=Text,
    blob_bytes=BigInteger,
)
# One row for each version whose record is kept. transmitter.proto's Version explains the columns.
# `ran` is an engine's word. `verified` is that of a receiver with none, while no other had one.
versions = _table(
    "versions",
    2,
    name=Text,
    version=BigInteger,
    record=Text,
    head=LargeBinary,
    signer=Text,
    standing=Boolean,
    retired=Boolean,
    ran=Boolean,
    refused=Boolean,
    pinned=Boolean,
    verified=Boolean,
    loaded=Boolean,
)
damaged_blobs = _table("damaged_blobs", 2, name=Text, blob=Text)
# Blobs that collection is deleting, or has lately deleted. deletions.py explains it.
deletions = _table("deletions", 2, name=Text, blob=Text, change=BigInteger, until=Double)

# A receiver's key, here and in the `receiver` columns, is its id, "/" and its instance.
# `keyring` is its own KeyringLine, if that is newer than the catalog's.
receivers = _table(
    "receivers",
    1,
    id=Text,
    label=Text,
    patterns=Text,
    seen_at=Double,
    serves_on_request=Boolean,
    has_stopped=Boolean,
    keyring=LargeBinary,
)
# One row for each open Watch, which has a `receiver`, and each open Hold, which has a `record`.
leases = _table(
    "leases", 1, id=Text, server=Text, until=Double, receiver=Text, name=Text, record=Text
)
# `live` and `wanted` are records: the one that it runs, and one that it fetches or is held at.
reports = _table(
    "reports",
    2,
    name=Text,
    receiver=Text,
    live=Text,
    at=Double,
    report=LargeBinary,
    wanted=Text,
    ahead=BigInteger,
    has_engine=Boolean,
)

sql.Index("names_by_change", names.c.change)
sql.Index("names_by_state", names.c.state)
sql.Index("reports_by_receiver", reports.c.receiver)
sql.Index("reports_by_ahead", reports.c.name, reports.c.ahead)
sql.Index("leases_by_receiver", leases.c.receiver)
