"""Which receivers are connected, and what each last reported.

Each open Watch or Hold is a lease, which its server renews. A receiver is connected while it has a
lease that has not expired. A server that stops leaves its leases behind: their receivers are
returning, and a publish waits for them too, until they have had time to reconnect.
"""

import bisect
import functools
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sql

from epaup.limits import LIMITS
from epaup.names import NameFilter, intersect, matches
from epaup.trust.rules import claimed_sequence
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.trust_pb2 import Envelope, KeyringLine
from epaup_tx.storage import schema
from epaup_tx.storage.database.base import Database, upsert
from epaup_tx.storage.schema import leases, receivers, reports
from epaup_tx.storage.versions import Versions

REPORTED = "presence"
"""The topic that each write announces."""
HEARTBEAT_SECONDS = 5
RETURN_SECONDS = 15
"""How long a receiver has to connect again. It tries at least every 5 s."""
LEASE_SECONDS = 3 * HEARTBEAT_SECONDS
_FORGET_SECONDS = 7 * 86400
_FORGET_STOPPED_SECONDS = 3600
_PAGE_REPORTS = 20_000
_TEXT_LIMIT = 2000
_ABSENT_FETCHES = 4
_MOST_LOST = 100

Row = dict[str, Any]

_REPORTS = sql.select(reports.c.name, reports.c.receiver, reports.c.at, reports.c.report)
_REPORTS_OF = _REPORTS.where(reports.c.name.in_(sql.bindparam("names", expanding=True)))
_UPDATE_RECEIVER = receivers.update().where(receivers.c.id == sql.bindparam("key"))
_END_LEASE = leases.delete().where(leases.c.id == sql.bindparam("ended"))
_AHEAD = (
    sql.select(reports.c.report)
    .where(reports.c.name == sql.bindparam("name"), reports.c.ahead >= sql.bindparam("sequence"))
    .limit(16)
)


def receiver_key(id: str, instance: str) -> str:
    return f"{id}/{instance}"


@dataclass
class Batch:
    """Changes that are written in one transaction, so that reports do not queue."""

    arrivals: dict[str, Row] = field(default_factory=dict)
    leases: dict[str, Row] = field(default_factory=dict)
    ended: list[str] = field(default_factory=list)
    stopped: set[str] = field(default_factory=set)
    reports: dict[tuple[str, str], Row] = field(default_factory=dict)
    keyrings: dict[str, Row] = field(default_factory=dict)
    ran: set[tuple[str, str]] = field(default_factory=set)
    verified: set[tuple[str, str]] = field(default_factory=set)
    refused: set[tuple[str, int]] = field(default_factory=set)

    def arrive(
        self,
        key: str,
        identity: pb.ReceiverIdentity,
        patterns: Sequence[str],
        server: str,
        lease: str,
    ) -> None:
        self.arrivals[key] = {
            "id": key,
            "label": identity.label[:100].replace("\0", ""),
            "patterns": " ".join(patterns),
            "seen_at": time.time(),
            "serves_on_request": identity.serves_on_request,
            "has_stopped": False,
            "keyring": b"",
        }
        self.stopped.discard(key)
        self._lease(lease, server, receiver=key)

    def hold(self, name: str, record: str, server: str, lease: str) -> None:
        self._lease(lease, server, name=name, record=record)

    def end(self, lease: str) -> None:
        self.ended.append(lease)

    def carry_over(self, failed: "Batch") -> None:
        """Receivers repeat their reports, but arrive and depart only once."""
        self.stopped |= failed.stopped - self.arrivals.keys()
        self.arrivals = failed.arrivals | self.arrivals
        self.leases |= failed.leases
        self.ended += failed.ended
        self.ran |= failed.ran

    def report(self, key: str, request: pb.ReportRequest) -> None:
        for report in request.reports:
            report.reason = report.reason[:_TEXT_LIMIT]
            held = report.live.record if report.held_at else ""
            self.reports[key, report.name] = {
                "name": report.name,
                "receiver": key,
                "live": report.live.record,
                "wanted": report.fetching.record or held or report.canary.record,
                "ahead": min(claimed_sequence(report.ahead), LIMITS.sequence),
                "has_engine": bool(report.live.record and not report.untested and not held),
                "at": time.time(),
                "report": report.SerializeToString(),
            }
            if report.held_at:
                continue  # It says nothing of what the fleet runs.
            evidence = self.verified if report.untested else self.ran
            evidence.update(
                (report.name, p.record) for p in (report.live, report.canary) if p.record
            )
            if report.phase == pb.PHASE_REFUSED and not report.HasField("ahead"):
                self.refused.add((report.name, min(report.sequence, LIMITS.sequence)))
        if request.HasField("keyring"):
            self.keyrings[key] = {"key": key, "keyring": request.keyring.SerializeToString()}
        if request.is_stopping:
            self.stopped.add(key)

    def write(self, database: Database) -> None:
        """It need not be flushed: after a power cut, receivers reconnect and say it all again."""
        with database.writing(durable=False) as connection:
            if self.leases:
                until = connection.scalar(_queries(database).lease_end)
                upsert(connection, leases, [row | {"until": until} for row in self.leases.values()])
            if self.ended:
                connection.execute(_END_LEASE, [{"ended": id} for id in self.ended])
            if self.arrivals:
                _clear_earlier_visits(database, connection, sorted(self.arrivals))
            upsert(connection, receivers, _in_key_order(self.arrivals), keeping="keyring")
            if self.keyrings:
                connection.execute(_UPDATE_RECEIVER, _in_key_order(self.keyrings))
            if self.stopped:
                stopped = {"has_stopped": True, "seen_at": time.time()}
                rows = [stopped | {"key": key} for key in sorted(self.stopped)]
                connection.execute(_UPDATE_RECEIVER, rows)
            upsert(connection, reports, _in_key_order(self.reports))
            versions = Versions(connection)
            versions.mark_ran(self.ran)
            versions.mark_verified(self.verified)
            versions.mark_refused(self.refused)
            database.announce(connection, REPORTED)

    def _lease(self, id: str, server: str, **what: str) -> None:
        nothing = {"receiver": "", "name": "", "record": ""}
        self.leases[id] = nothing | what | {"id": id, "server": server}


def renew(database: Database, server: str, *, has_come_up: bool = False) -> set[str]:
    """Extend a server's leases, and end those that no one has returned to. Gives the server's.

    Until a server came up, receivers may have had nowhere to return to, so their time starts anew.
    """
    queries = _queries(database)
    with database.writing(durable=False) as connection:
        renewed = set(connection.scalars(queries.renew, {"by": server}))
        if has_come_up:
            connection.execute(queries.restart_returns)
        elif connection.execute(queries.end_lapsed).rowcount:
            database.announce(connection, REPORTED)
    return renewed


def sign_off(database: Database, server: str | None) -> None:
    """Say that one server has just gone down, or that all have."""
    update = leases.update().values(until=database.now())
    if server:
        update = update.where(leases.c.server == server)
    with database.writing() as connection:
        connection.execute(update)


def forget_absent(database: Database) -> None:
    """Drop the receivers that have been silent for a week, or stopped on purpose an hour ago."""
    now = time.time()
    is_present = receivers.c.id.in_(sql.select(leases.c.receiver))
    has_left = receivers.c.has_stopped & (receivers.c.seen_at < now - _FORGET_STOPPED_SECONDS)
    # One that is held at a version needs it kept until it is back.
    has_left &= ~sql.exists().where(reports.c.receiver == receivers.c.id, reports.c.wanted != "")
    steps = [
        receivers.update().where(receivers.c.seen_at < now - 86400, is_present).values(seen_at=now),
        receivers.delete().where(has_left | (receivers.c.seen_at < now - _FORGET_SECONDS)),
        reports.delete().where(~sql.exists().where(receivers.c.id == reports.c.receiver)),
    ]
    for step in steps:
        with database.writing(durable=False) as connection:
            connection.execute(step)


def followers(database: Database, name: str) -> list[str]:
    # A fleet has many receivers, and few different sets of patterns.
    follows = functools.cache(lambda patterns: matches(patterns.split(), name))
    with database.reading() as connection:
        present = connection.execute(_queries(database).present).all()
    return [key.partition("/")[0] for key, patterns in present if follows(patterns)]


def first_page(database: Database, names: list[str]) -> list[str]:
    """As many of these names as one message can give the reports of."""
    query = sql.select(reports.c.name, sql.func.count()).where(reports.c.name.in_(names))
    with database.reading() as connection:
        counts = dict(connection.execute(query.group_by(reports.c.name)).all())
    totals = list(itertools.accumulate(counts.get(name, 0) for name in names))
    return names[: max(1, bisect.bisect(totals, _PAGE_REPORTS))]


def lost_names(database: Database) -> list[str]:
    """Some of the names of which a receiver shows a head, and the catalog has none."""
    is_known = sql.exists().where(schema.names.c.name == reports.c.name)
    query = sql.select(reports.c.name).where(reports.c.ahead > 0, ~is_known).distinct()
    with database.reading() as connection:
        return list(connection.scalars(query.limit(_MOST_LOST)))


def statuses(
    database: Database, within: Sequence[str], names: Sequence[str] | None = None
) -> list[pb.ReceiverStatus]:
    """The receivers that follow anything `within`, with their reports on it, or only on `names`."""
    if names is None and not NameFilter(within).prefixes:
        names = within
    found: dict[str, pb.ReceiverStatus] = {}
    follows: dict[str, NameFilter] = {}
    narrow = functools.cache(functools.partial(_narrow, within))
    with database.reading() as connection:
        for row in connection.execute(_queries(database).all):
            shared, follows[row.id] = narrow(row.patterns)
            if shared:
                found[row.id] = _status_of(row, shared)
        now = time.time()
        query = _REPORTS if names is None else _REPORTS_OF
        for name, key, at, report in connection.execute(query, {"names": names}).all():
            if key in found and name in follows[key]:
                aged = found[key].reports.add(age_seconds=max(0, now - at))
                aged.report.ParseFromString(report)
    return list(found.values())


def _status_of(row: sql.Row[Any], patterns: Sequence[str]) -> pb.ReceiverStatus:
    id, _, instance = row.id.partition("/")
    return pb.ReceiverStatus(
        id=id,
        instance=instance,
        label=row.label,
        patterns=patterns,
        connected=row.connected,
        returning=row.present and not row.connected,
        serves_on_request=row.serves_on_request,
        has_stopped=row.has_stopped,
        keyring=KeyringLine.FromString(row.keyring) if row.keyring else None,
    )


def records_in_use(connection: sql.Connection, name: str) -> list[str]:
    """What readers run, fetch or hold."""
    is_present = reports.c.receiver.in_(sql.select(leases.c.receiver))
    live = sql.select(reports.c.live).where(reports.c.name == name, is_present).distinct()
    return [*connection.scalars(live), *records_being_fetched(connection, name)]


def records_being_fetched(connection: sql.Connection, name: str) -> list[str]:
    """Or held. Of the readers that have left, only the last few count."""
    of_name = reports.c.name == name
    is_present = reports.c.receiver.in_(sql.select(leases.c.receiver))
    absent = sql.select(reports.c.wanted).where(of_name, ~is_present, reports.c.wanted != "")
    queries = [
        sql.select(reports.c.wanted).where(of_name, is_present).distinct(),
        absent.order_by(reports.c.at.desc()).limit(_ABSENT_FETCHES),
        sql.select(leases.c.record).where(leases.c.name == name).distinct(),
    ]
    return [record for query in queries for record in connection.scalars(query)]


def heads_ahead(connection: sql.Connection, name: str, sequence: int) -> list[Envelope]:
    """Some of the heads, of this sequence or a higher one, that receivers say the catalog lacks."""
    found = connection.scalars(_AHEAD, {"name": name, "sequence": max(1, sequence)})
    return [pb.NameReport.FromString(report).ahead for report in found]


def _narrow(within: Sequence[str], patterns: str) -> tuple[tuple[str, ...], NameFilter]:
    shared = intersect(patterns.split(), within)
    return shared, NameFilter(shared)


def _in_key_order(rows: dict[Any, Row]) -> list[Row]:
    """So that two replicas never wait on each other in a ring."""
    return [rows[key] for key in sorted(rows)]


def _clear_earlier_visits(database: Database, connection: sql.Connection, keys: list[str]) -> None:
    """A receiver that is back has no more use for its old leases, nor for its last run's rows."""
    queries = _queries(database)
    stale = set(keys)
    for key in keys:
        id = key.partition("/")[0]
        # Ids and instances are hex, so this range has all the keys of one id in any collation.
        namesakes = dict(connection.execute(queries.namesakes, {"low": id, "high": id + "z"}).all())
        if key in namesakes:
            continue
        for other, is_connected in namesakes.items():
            if not is_connected and other.partition("/")[0] == id:
                stale.add(other)
                for column in (receivers.c.id, reports.c.receiver):
                    connection.execute(column.table.delete().where(column == other))
    connection.execute(queries.end_old_leases, [{"key": key} for key in sorted(stale)])


class _Queries:
    """Those that read the database's clock."""

    def __init__(self, database: Database) -> None:
        now = database.now()
        is_expired = leases.c.until <= now
        has_lapsed = leases.c.until <= now - RETURN_SECONDS
        of_receiver = sql.exists().where(leases.c.receiver == receivers.c.id)
        connected = of_receiver.where(~is_expired) & ~receivers.c.has_stopped
        present = of_receiver.where(~has_lapsed) & ~receivers.c.has_stopped
        self.present = sql.select(receivers.c.id, receivers.c.patterns).where(present)
        self.all = sql.select(
            receivers, connected.label("connected"), present.label("present")
        ).order_by(receivers.c.label, receivers.c.id)
        self.namesakes = sql.select(receivers.c.id, connected).where(
            receivers.c.id.between(sql.bindparam("low"), sql.bindparam("high"))
        )
        self.lease_end = sql.select(now + LEASE_SECONDS)
        self.renew = (
            leases.update()
            .where(leases.c.server == sql.bindparam("by"))
            .values(until=now + LEASE_SECONDS)
            .returning(leases.c.id)
        )
        self.restart_returns = leases.update().where(is_expired).values(until=now)
        self.end_lapsed = leases.delete().where(has_lapsed)
        self.end_old_leases = leases.delete().where(
            leases.c.receiver == sql.bindparam("key"), is_expired
        )


_queries = functools.lru_cache(maxsize=1)(_Queries)
