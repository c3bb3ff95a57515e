"""Queries on heads, records, keyrings and tokens. The rules that use them are in repository.py."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sql

from epaup.errors import InputError, UnavailableError
from epaup.formats.release import Release, blob_id, blob_size, route_recipe
from epaup.limits import LIMITS
from epaup.trust.rules import TrustedHead, TrustedKeyring, open_keyring
from epaup_proto.v1.transmitter_pb2 import NamedHead, State, Undone
from epaup_proto.v1.trust_pb2 import Envelope, Head, Ledger
from epaup_tx.defaults import KEEP_VERSIONS
from epaup_tx.storage.access import Grant, Tls
from epaup_tx.storage.database.base import Database, matching, upsert
from epaup_tx.storage.schema import (
    damaged_blobs,
    heads,
    keyrings,
    meta,
    names,
    records,
    settings,
    tokens,
    versions,
)
from epaup_tx.storage.versions import Versions
from epaup_tx.storage.withdrawals import FEW_SPANS, Withdrawals

CHANGED = "catalog"
"""The topic that each write announces."""
_PAGE_NAMES = 2000
_PAGE_BYTES = 4 << 20

# What each publish runs is built once: that takes SQLAlchemy longer than running it does.
_NAME = sql.bindparam("name", type_=sql.Text)
_DIGEST = sql.bindparam("digest", type_=sql.Text)
_COUNTERS = sql.select(meta.c.last_change, meta.c.access_change)
_RAISE_CHANGE = (
    meta.update().values(last_change=meta.c.last_change + 1).returning(meta.c.last_change)
)
_NUMBERS = settings.select().where(~settings.c.key.startswith("tls_"), settings.c.key != "witness")
_WITNESS = sql.select(settings.c.value).where(settings.c.key == "witness")
_NEWEST = sql.select(sql.func.max(keyrings.c.version)).scalar_subquery()
_KEYRINGS = (
    sql.select(keyrings.c.envelope)
    .where(keyrings.c.new_root | (keyrings.c.version == _NEWEST))
    .order_by(keyrings.c.version)
)
_CURRENT = sql.select(names.c.name, names.c.head).order_by(names.c.name)
_IS_DELETED = names.c.state == "deleted"
_NAMED = _CURRENT.where(
    names.c.name == _NAME, ~_IS_DELETED | sql.bindparam("with_deleted", type_=sql.Boolean)
)
_CHANGED = (
    sql.select(names.c.name, names.c.head)
    .where(names.c.change > sql.bindparam("since"))
    .where(~_IS_DELETED | (names.c.change > sql.bindparam("forgotten")))
    .order_by(names.c.change)
)
_FLOORS = sql.select(names.c.floors).where(names.c.name == _NAME)
_PAST = sql.select(names.c.head, names.c.undone).where(names.c.name == _NAME)
_HISTORY = sql.select(heads.c.head).where(heads.c.name == _NAME).order_by(heads.c.change.desc())
_ADD_HEAD = heads.insert()
_RECORD = sql.select(records.c.data).where(records.c.name == _NAME, records.c.digest == _DIGEST)
_ENTRIES = sql.select(
    records.c.digest, records.c.source, records.c.blob, records.c.blob_bytes
).where(records.c.name == _NAME)
_LAST_ENTRY = _ENTRIES.where(records.c.digest == _DIGEST).cte(recursive=True)
_WALKED = _LAST_ENTRY.union(_ENTRIES.where(records.c.digest == _LAST_ENTRY.c.source))
_DAMAGED = sql.select(damaged_blobs.c.blob).where(damaged_blobs.c.name == _NAME)
_ROUTE = sql.select(_WALKED, _WALKED.c.blob.in_(_DAMAGED).label("damaged"))
_MARKED_ENTRIES = _ENTRIES.add_columns(records.c.blob.in_(_DAMAGED).label("damaged"))
_RECORD_AND_ENTRY = _MARKED_ENTRIES.add_columns(records.c.data).where(records.c.digest == _DIGEST)
_COPY = _MARKED_ENTRIES.where(records.c.blob == _DIGEST).limit(1)
_MARK_WHOLE = damaged_blobs.delete().where(
    damaged_blobs.c.name == _NAME, damaged_blobs.c.blob == sql.bindparam("blob")
)


@dataclass(frozen=True)
class RouteEntry:
    """A record's place on the route from nothing."""

    source: str
    blob: str
    blob_bytes: int
    damaged: bool


@dataclass(frozen=True)
class Restore:
    change: int | None
    """The last write of the backup that this catalog came from, if it came from one."""
    is_recovered: bool


class Catalog:
    """One connection's view. Methods that write need `writing`."""

    def __init__(self, connection: sql.Connection, change: int = 0) -> None:
        self.connection = connection
        self.versions = Versions(connection)
        self.change = change
        """The number of this write."""

    def counters(self) -> tuple[int, int]:
        """The number of the last write, and of the last to keyrings, tokens or settings."""
        row = self.connection.execute(_COUNTERS).one()
        return row.last_change, row.access_change

    def keep(self) -> int:
        """How many stable versions of each name the fleet keeps."""
        return self._numbers().get("keep", KEEP_VERSIONS)

    def set_keep(self, keep: int, *, is_guess: bool = False) -> None:
        self._set_numbers(keep=keep, keep_is_guess=int(is_guess))

    def keep_is_guess(self) -> bool:
        """Whether a migration set the retention, and no server has said since what it is."""
        return bool(self._numbers().get("keep_is_guess"))

    def last_restore(self) -> Restore:
        numbers = self._numbers()
        return Restore(numbers.get("backed_up_at"), bool(numbers.get("recovered")))

    def mark_as_backup(self) -> None:
        """If this copy is ever served, the fleet may have gone further than its heads."""
        self._set_numbers(backed_up_at=self.change, recovered=0)

    def witness(self) -> str:
        """See restores.py. Empty if it has never had one."""
        return bytes(self.connection.scalar(_WITNESS) or b"").decode()

    def set_witness(self, witness: str) -> None:
        upsert(self.connection, settings, [{"key": "witness", "value": witness.encode()}])

    def mark_recovered(self) -> None:
        self._set_numbers(recovered=1)

    def is_as_restored(self, name: str, restore: Restore) -> bool:
        """Whether this is a backup in which the name has had no new head."""
        if restore.change is None:
            return False
        change = self.connection.scalar(sql.select(names.c.change).where(names.c.name == name))
        if change is None:
            return not restore.is_recovered
        return bool(change <= restore.change)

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
        stored = self.keyrings()
        if not stored:
            raise UnavailableError(
                "the catalog is empty, though its home has been set up",
                "restore the home from a backup, or use a new EPAUP_HOME for a new fleet",
            )
        return open_keyring(*stored)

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

    def current(self, patterns: Sequence[str], *, with_deleted: bool = False) -> list[NamedHead]:
        """The heads of the names that match, in the order of their names."""
        if len(patterns) == 1 and not patterns[0].endswith("*"):
            values = {"name": patterns[0], "with_deleted": with_deleted}
            return list(_heads_of(self.connection.execute(_NAMED, values)))
        query = _CURRENT.where(matching(names.c.name, patterns))
        if not with_deleted:
            query = query.where(~_IS_DELETED)
        return list(_heads_of(self.connection.execute(query)))

    def page(self, patterns: Sequence[str], after: str) -> State:
        """The first of `current` whose names come after this one."""
        query = _CURRENT.where(matching(names.c.name, patterns), names.c.name > after, ~_IS_DELETED)
        page = State()
        room = _PAGE_BYTES
        with self.connection.execute(query.limit(_PAGE_NAMES + 1)) as rows:
            for named in _heads_of(rows):
                if room <= 0 or len(page.heads) == _PAGE_NAMES:
                    page.has_more = True
                    break
                page.heads.append(named)
                room -= named.ByteSize()
        return page

    def changed_since(self, change: int) -> Iterator[NamedHead]:
        """The current heads that were written later, oldest first. With -1, all of them.

        Deleted names are never dropped from the catalog, so "all" has only the latest of those.
        """
        forgotten = None
        if change < 0:
            deletions = (
                sql.select(names.c.change).where(_IS_DELETED).order_by(names.c.change.desc())
            )
            forgotten = self.connection.scalar(deletions.offset(LIMITS.names).limit(1))
        values = {"since": change, "forgotten": forgotten or -1}
        return _heads_of(self.connection.execute(_CHANGED, values))

    def count_names(self, *states: str) -> int:
        query = sql.select(sql.func.count()).where(names.c.state.in_(states))
        return self.connection.scalar(query) or 0

    def floors(self, name: str) -> Sequence[Envelope]:
        stored = self.connection.scalar(_FLOORS, {"name": name})
        return Ledger.FromString(stored or b"").floors

    def undone(self, name: str) -> Undone:
        """Once the list is long, versions that have been collected are withdrawn to shorten it."""
        withdrawals = Withdrawals.of(self._past(name)[1])
        if len(withdrawals.spans) > FEW_SPANS:
            kept = [version for version, _ in self.versions.records(name)]
            withdrawals = withdrawals.shortened(FEW_SPANS, sparing=kept)
        return withdrawals.message()

    def history(self, name: str, limit: int | None) -> list[NamedHead]:
        found = self.connection.scalars(_HISTORY.limit(limit), {"name": name})
        return [NamedHead(name=name, head=Envelope.FromString(head)) for head in found]

    def set_head(self, head: TrustedHead, floors: Sequence[Envelope]) -> None:
        name = head.body.name
        if head.is_deletion:
            for table in (heads, records, versions, damaged_blobs):
                self.connection.execute(table.delete().where(table.c.name == name))
        row = {"name": name, "head": head.envelope.SerializeToString(), "change": self.change}
        previous, undone = self._past(name)
        undone = Withdrawals.of(undone, head.body).after(previous, head.body).message()
        facts = {
            "floors": Ledger(floors=floors).SerializeToString(),
            "state": state_of(head),
            "undone": undone.SerializeToString(),
        }
        upsert(self.connection, names, [row | facts])
        self.connection.execute(_ADD_HEAD, row | {"stable": head.body.stable.record})
        for pointer in head.pointers:
            if pointer.version == head.body.sequence:
                self.versions.add(head, pointer)
            elif pointer.version in head.body.vouched:
                self.versions.vouch(head, pointer.version)
        self.versions.follow(head)

    def change_before(self, name: str, count: int) -> int | None:
        """The write of the newest head that is older than the name's last `count`."""
        query = sql.select(heads.c.change).where(heads.c.name == name)
        query = query.order_by(heads.c.change.desc()).offset(count).limit(1)
        change: int | None = self.connection.scalar(query)
        return change

    def trim_history(self, name: str, change: int) -> None:
        """Delete the head of this write, and those before it."""
        self.connection.execute(
            heads.delete().where(heads.c.name == name, heads.c.change <= change)
        )

    def recent_stables(self, name: str, count: int) -> list[str]:
        """The records of the last releases to have been stable."""
        query = sql.select(heads.c.stable).where(heads.c.name == name, heads.c.stable != "")
        query = query.order_by(heads.c.change.desc())
        found: dict[str, None] = {}
        start = 0
        # Most heads bring a new version, so the first page of a long history is usually enough.
        while len(found) < count:
            size = max(start, 4 * count)
            page = self.connection.scalars(query.offset(start).limit(size)).all()
            found.update(dict.fromkeys(page))
            if len(page) < size:
                break
            start += size
        return list(found)[:count]

    def record(self, name: str, digest: str) -> bytes | None:
        data: bytes | None = self.connection.scalar(_RECORD, {"name": name, "digest": digest})
        return data

    def records(self, name: str) -> dict[str, bytes]:
        query = sql.select(records.c.digest, records.c.data).where(records.c.name == name)
        return {row.digest: row.data for row in self.connection.execute(query)}

    def entries(self, name: str) -> dict[str, RouteEntry]:
        rows = self.connection.execute(_MARKED_ENTRIES, {"name": name})
        return {digest: RouteEntry(*entry) for digest, *entry in rows}

    def record_and_entry(self, name: str, digest: str) -> tuple[bytes, RouteEntry] | None:
        row = self.connection.execute(_RECORD_AND_ENTRY, {"name": name, "digest": digest}).first()
        return (row.data, RouteEntry(*row[1:5])) if row else None

    def set_entry(self, name: str, digest: str, entry: RouteEntry) -> None:
        update = records.update().where(records.c.name == name, records.c.digest == digest)
        values = {"source": entry.source, "blob": entry.blob, "blob_bytes": entry.blob_bytes}
        self.connection.execute(update.values(values))

    def record_digests(self, name: str) -> set[str]:
        query = sql.select(records.c.digest).where(records.c.name == name)
        return set(self.connection.scalars(query))

    def route(self, name: str, digest: str) -> dict[str, RouteEntry]:
        """A record, and those that its route from nothing passes, as far as they are stored."""
        rows = self.connection.execute(_ROUTE, {"name": name, "digest": digest})
        return {digest: RouteEntry(*entry) for digest, *entry in rows}

    def add_record(self, release: Release) -> None:
        """Its blobs have just been stored, which mends any that were damaged."""
        recipe = route_recipe(release.record)
        row = {
            "name": release.name,
            "digest": release.pointer.record,
            "source": recipe.source.record,
            "blob": blob_id(recipe),
            "blob_bytes": blob_size(recipe),
            "data": release.encoded,
        }
        # The same files may come again with new labels, by a delta whose source has been collected.
        copy = self.connection.execute(
            _COPY, {"name": release.name, "digest": release.digest}
        ).first()
        if copy and not copy.damaged and recipe.source.record:
            row |= {"source": "", "blob": copy.blob, "blob_bytes": copy.blob_bytes}
        upsert(self.connection, records, [row])
        self.mark_whole(release.name, map(blob_id, release.record.recipes))

    def damaged(self, name: str) -> set[str]:
        return set(self.connection.scalars(_DAMAGED, {"name": name}))

    def mark_damaged(self, name: str, blobs: Iterable[str]) -> None:
        upsert(self.connection, damaged_blobs, [{"name": name, "blob": blob} for blob in blobs])

    def mark_whole(self, name: str, blobs: Iterable[str]) -> None:
        rows = [{"name": name, "blob": blob} for blob in blobs]
        if rows:
            self.connection.execute(_MARK_WHOLE, rows)

    def keep_records(self, name: str, kept: Set[str]) -> None:
        """Delete the name's other records, and their versions."""
        others = [{"name": name, "digest": digest} for digest in self.record_digests(name) - kept]
        if others:
            delete = records.delete().where(records.c.name == _NAME, records.c.digest == _DIGEST)
            self.connection.execute(delete, others)
        stored = sql.select(records.c.digest).where(records.c.name == name)
        orphans = versions.delete().where(versions.c.name == name, versions.c.record.not_in(stored))
        self.connection.execute(orphans)

    def close_for_good(self) -> None:
        """Refuse every later write, such as from a process that has yet to learn of a move."""
        self.connection.execute(meta.update().values(last_change=-1 - meta.c.last_change))

    def _past(self, name: str) -> tuple[Head, Undone]:
        """The current head, and what is undone as of it. Both are empty for a new name."""
        head, undone = self.connection.execute(_PAST, {"name": name}).first() or (b"", b"")
        return Head.FromString(Envelope.FromString(head).payload), Undone.FromString(undone)

    def _access_changed(self) -> None:
        self.connection.execute(meta.update().values(access_change=self.change))

    def _numbers(self) -> dict[str, int]:
        return {row.key: int(row.value) for row in self.connection.execute(_NUMBERS)}

    def _set_numbers(self, **numbers: int) -> None:
        rows = [{"key": key, "value": b"%d" % value} for key, value in numbers.items()]
        upsert(self.connection, settings, rows)


def _heads_of(rows: Iterable[Sequence[Any]]) -> Iterator[NamedHead]:
    return (NamedHead(name=name, head=Envelope.FromString(head)) for name, head in rows)


def state_of(head: TrustedHead) -> str:
    if head.is_deletion:
        return "deleted"
    return "serving" if head.stable else "retired"


@contextlib.contextmanager
def reading(database: Database) -> Iterator[Catalog]:
    with database.reading() as connection:
        yield Catalog(connection)


@contextlib.contextmanager
def writing(database: Database, *, durable: bool = True) -> Iterator[Catalog]:
    """A transaction during which no other writer, in any process, can change the catalog."""
    with database.writing(durable=durable) as connection:
        change = connection.execute(_RAISE_CHANGE).scalar_one()
        if change < 0:
            raise InputError(
                f"the catalog {database.label} has been moved",
                "start this again; from another home, give the new --catalog and --blobs",
            )
        yield Catalog(connection, change)
        database.announce(connection, CHANGED)
