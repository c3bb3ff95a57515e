"""Queries on heads, records, keyrings and tokens. The rules that use them are in repository.py."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import sqlalchemy as sql

from epaup.errors import InputError, UnavailableError
from epaup.formats.release import Release, route_recipe
from epaup.names import NameFilter
from epaup.trust.rules import TrustedHead, TrustedKeyring, open_keyring
from epaup_proto.v1.transmitter_pb2 import NamedHead
from epaup_proto.v1.trust_pb2 import Envelope, Ledger
from epaup_tx.storage.access import Grant, Tls
from epaup_tx.storage.schema import (
    Database,
    heads,
    keyrings,
    meta,
    names,
    records,
    reports,
    settings,
    tokens,
    upsert,
)

CHANGED = "catalog"
"""The topic that each write announces."""

# What each publish runs is built once: that takes SQLAlchemy longer than running it does.
_NAME, _DIGEST = sql.bindparam("name", type_=sql.Text), sql.bindparam("digest", type_=sql.Text)
_COUNTERS = sql.select(meta.c.change, meta.c.access_change)
_RAISE_CHANGE = meta.update().values(change=meta.c.change + 1).returning(meta.c.change)
_NEWEST = sql.select(sql.func.max(keyrings.c.version)).scalar_subquery()
_KEYRINGS = (
    sql.select(keyrings.c.envelope)
    .where(keyrings.c.new_root | (keyrings.c.version == _NEWEST))
    .order_by(keyrings.c.version)
)
_CHANGED = sql.select(names.c.name, names.c.head).where(names.c.change > sql.bindparam("since"))
_NAMED = _CHANGED.where(names.c.name.in_(sql.bindparam("names", expanding=True)))
_FLOORS = sql.select(names.c.floors).where(names.c.name == _NAME)
_HISTORY = (
    sql.select(heads.c.head)
    .where(heads.c.name == _NAME)
    .order_by(heads.c.change.desc())
    .limit(sql.bindparam("limit"))
)
_ADD_HEAD = heads.insert()
_RECORD = sql.select(records.c.data).where(records.c.name == _NAME, records.c.digest == _DIGEST)
_LINKS = sql.select(records.c.digest, records.c.source, records.c.damaged).where(
    records.c.name == _NAME
)
_LAST_LINK = _LINKS.where(records.c.digest == _DIGEST).cte(recursive=True)
_ROUTE = _LAST_LINK.union(_LINKS.where(records.c.digest == _LAST_LINK.c.source)).select()


@dataclass(frozen=True)
class RouteEntry:
    """A record's place on the route from nothing."""

    source: str
    damaged: bool


class Catalog:
    """One connection's view. Methods that write need `writing`."""

    def __init__(self, connection: sql.Connection, change: int = 0) -> None:
        self.connection = connection
        self._change = change

    def counters(self) -> tuple[int, int]:
        """The number of the last write, and of the last to keyrings, tokens or settings."""
        row = self.connection.execute(_COUNTERS).one()
        return row.change, row.access_change

    def tls(self) -> Tls:
        query = settings.select().where(settings.c.key.startswith("tls_"))
        return Tls(**{row.key: row.value for row in self.connection.execute(query)})

    def set_tls(self, tls: Tls) -> None:
        upsert(self.connection, settings, [{"key": k, "value": v} for k, v in vars(tls).items()])
        self._access_changed()

    def keyrings(self) -> list[Envelope]:
        """Each keyring that changed the root, then the newest."""
        return [Envelope.FromString(data) for data in self.connection.scalars(_KEYRINGS)]

    def keyring(self) -> TrustedKeyring:
        if not (stored := self.keyrings()):
            raise UnavailableError(
                "the catalog is empty, though its home has been set up",
                "restore the home from a backup, or use a new EPAUP_HOME for a new fleet",
            )
        return open_keyring(stored[-1])

    def fleet(self) -> str | None:
        return self.keyring().fleet if self.keyrings() else None

    def add_keyring(self, keyring: TrustedKeyring, new_root: bool) -> None:
        envelope = keyring.envelope.SerializeToString()
        row = {"version": keyring.version, "envelope": envelope, "new_root": new_root}
        upsert(self.connection, keyrings, [row])
        self._access_changed()

    def grants(self) -> list[Grant]:
        rows = self.connection.execute(tokens.select().order_by(tokens.c.created_at))
        return [Grant(**{**row._asdict(), "names": tuple(row.names.split())}) for row in rows]

    def set_grant(self, grant: Grant) -> None:
        upsert(self.connection, tokens, [{**vars(grant), "names": " ".join(grant.names)}])
        self._access_changed()

    def current(self, patterns: Sequence[str], since: int = -1) -> list[NamedHead]:
        """The heads of the names that match, of those written after `since`."""
        wanted = NameFilter(patterns)
        query, values = _CHANGED if wanted.prefixes else _NAMED, {"since": since, "names": patterns}
        return [
            NamedHead(name=name, head=Envelope.FromString(head))
            for name, head in sorted(self.connection.execute(query, values).all())
            if name in wanted
        ]

    def count_names(self) -> int:
        return self.connection.scalar(sql.select(sql.func.count()).select_from(names)) or 0

    def floors(self, name: str) -> Sequence[Envelope]:
        stored = self.connection.scalar(_FLOORS, {"name": name})
        return Ledger.FromString(stored or b"").floors

    def history(self, name: str, limit: int) -> list[NamedHead]:
        found = self.connection.scalars(_HISTORY, {"name": name, "limit": limit})
        return [NamedHead(name=name, head=Envelope.FromString(head)) for head in found]

    def set_head(self, head: TrustedHead, floors: Sequence[Envelope]) -> None:
        row = {
            "name": head.body.name,
            "head": head.envelope.SerializeToString(),
            "change": self._change,
        }
        upsert(
            self.connection, names, [{**row, "floors": Ledger(floors=floors).SerializeToString()}]
        )
        self.connection.execute(_ADD_HEAD, {**row, "stable": head.body.stable.record})

    def trim_history(self, name: str, keep: int) -> None:
        newest = (
            sql.select(heads.c.change).where(heads.c.name == name).order_by(heads.c.change.desc())
        )
        if (cut := self.connection.scalar(newest.offset(keep).limit(1))) is not None:
            self.connection.execute(
                heads.delete().where(heads.c.name == name, heads.c.change <= cut)
            )

    def recent_stables(self, name: str, count: int) -> list[str]:
        """The records of the last releases to have been stable."""
        query = (
            sql.select(heads.c.stable)
            .where(heads.c.name == name, heads.c.stable != "")
            .group_by(heads.c.stable)
            .order_by(sql.func.max(heads.c.change).desc())
        )
        return list(self.connection.scalars(query.limit(count)))

    def reported_live(self, name: str) -> list[str]:
        query = sql.select(reports.c.live).where(reports.c.name == name).distinct()
        return list(self.connection.scalars(query))

    def record(self, name: str, digest: str) -> bytes | None:
        data: bytes | None = self.connection.scalar(_RECORD, {"name": name, "digest": digest})
        return data

    def records(self, name: str) -> dict[str, bytes]:
        query = sql.select(records.c.digest, records.c.data).where(records.c.name == name)
        return {row.digest: row.data for row in self.connection.execute(query)}

    def record_digests(self, name: str) -> set[str]:
        query = sql.select(records.c.digest).where(records.c.name == name)
        return set(self.connection.scalars(query))

    def route(self, name: str, digest: str) -> dict[str, RouteEntry]:
        """A record, and those that its route from nothing passes, as far as they are stored."""
        rows = self.connection.execute(_ROUTE, {"name": name, "digest": digest})
        return {row.digest: RouteEntry(row.source, row.damaged) for row in rows}

    def add_record(self, release: Release) -> None:
        row = {
            "name": release.name,
            "digest": release.pointer.record,
            "source": route_recipe(release.record).source.record,
            "damaged": False,
            "data": release.encoded,
        }
        upsert(self.connection, records, [row])

    def mark_damaged(self, name: str, digest: str) -> None:
        chosen = records.update().where(records.c.name == name, records.c.digest == digest)
        self.connection.execute(chosen.values(damaged=True))

    def keep_records(self, name: str, kept: Collection[str]) -> int:
        """Delete the name's other records, and count them."""
        others = records.delete().where(records.c.name == name, records.c.digest.not_in(kept))
        return self.connection.execute(others).rowcount

    def close_for_good(self) -> None:
        """Refuse every later write, such as from a process that has yet to learn of a move."""
        self.connection.execute(meta.update().values(change=-1 - meta.c.change))

    def _access_changed(self) -> None:
        self.connection.execute(meta.update().values(access_change=self._change))


@contextlib.contextmanager
def reading(database: Database) -> Iterator[Catalog]:
    with database.reading() as connection:
        yield Catalog(connection)


@contextlib.contextmanager
def writing(database: Database) -> Iterator[Catalog]:
    """A transaction during which no other writer, in any process, can change the catalog."""
    with database.writing() as connection:
        if (change := connection.execute(_RAISE_CHANGE).scalar_one()) < 0:
            raise InputError(
                f"the catalog {database.label} has been moved",
                "start this again; from another home, give the new --catalog and --blobs",
            )
        yield Catalog(connection, change)
        database.announce(connection, CHANGED)
