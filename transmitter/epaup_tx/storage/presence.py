"""Which receivers are connected, and what each last reported.

Each open Watch is a session, written by the server that holds it. A receiver is connected while it
has a session on a server that is up. A server that stops leaves its sessions behind: their
receivers are returning, and a publish waits for them too, until they have had time to reconnect.
"""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sql

from epaup.limits import LIMITS
from epaup.names import NameFilter, intersect, matches
from epaup.trust.rules import claimed_sequence
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.trust_pb2 import Envelope
from epaup_tx.storage.database.base import Database, upsert, upserting
from epaup_tx.storage.schema import holds, newer_keyrings, receivers, reports, servers, sessions
from epaup_tx.storage.versions import Versions

REPORTED = "presence"
"""The topic that each write announces."""
HEARTBEAT_SECONDS = 5
RETURN_SECONDS = 15
"""How long a receiver has to connect again. It tries at least every 5 s."""
_DOWN_SECONDS = 3 * HEARTBEAT_SECONDS
_FORGET_SECONDS = 7 * 86400
_TEXT_LIMIT = 2000
_ABSENT_FETCHES = 4

Row = dict[str, Any]

_REPORTS = sql.select(reports.c.name, reports.c.receiver, reports.c.at, reports.c.report)
_REPORTS_OF = _REPORTS.where(reports.c.name.in_(sql.bindparam("names", expanding=True)))
_NEWER_KEYRINGS = newer_keyrings.select()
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
    sessions: list[Row] = field(default_factory=list)
    holds: list[Row] = field(default_factory=list)
    ended: list[str] = field(default_factory=list)
    reports: dict[tuple[str, str], Row] = field(default_factory=dict)
    keyrings: dict[str, Row] = field(default_factory=dict)
    ran: set[tuple[str, str]] = field(default_factory=set)
    refused: set[tuple[str, int]] = field(default_factory=set)

    def arrive(
        self, key: str, label: str, patterns: Sequence[str], server: str, session: str
    ) -> None:
        self.arrivals[key] = {
            "id": key,
            "label": label[:100].replace("\0", ""),
            "patterns": " ".join(patterns),
            "seen_at": time.time(),
        }
        self.sessions.append({"id": session, "receiver": key, "server": server})

    def hold(self, name: str, record: str, server: str, hold: str) -> None:
        self.holds.append({"id": hold, "name": name, "record": record, "server": server})

    def end(self, session_or_hold: str) -> None:
        self.ended.append(session_or_hold)

    def carry_over(self, failed: "Batch") -> None:
        """Receivers repeat their reports, but arrive and depart only once."""
        self.arrivals = failed.arrivals | self.arrivals
        self.sessions += failed.sessions
        self.holds += failed.holds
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
                "wanted": report.fetching.record or held,
                "ahead": min(claimed_sequence(report.ahead), LIMITS.sequence),
                "at": time.time(),
                "report": report.SerializeToString(),
            }
            if report.held_at:
                continue  # It says nothing of what the fleet runs.
            if report.live.record:
                self.ran.add((report.name, report.live.record))
            if report.phase == pb.PHASE_REFUSED and not report.HasField("ahead"):
                self.refused.add((report.name, min(report.sequence, LIMITS.sequence)))
        if request.HasField("keyring"):
            self.keyrings[key] = {"receiver": key, "envelope": request.keyring.SerializeToString()}

    def write(self, database: Database) -> None:
        """It need not be flushed: after a power cut, receivers reconnect and say it all again."""
        with database.writing(durable=False) as connection:
            upsert(connection, sessions, self.sessions)
            upsert(connection, holds, self.holds)
            if self.ended:
                ended = [{"ended": id} for id in self.ended]
                for table in (sessions, holds):
                    statement = table.delete().where(table.c.id == sql.bindparam("ended"))
                    connection.execute(statement, ended)
            if self.arrivals:
                _clear_earlier_visits(database, connection, sorted(self.arrivals))
            upsert(connection, receivers, _in_key_order(self.arrivals))
            upsert(connection, reports, _in_key_order(self.reports))
            upsert(connection, newer_keyrings, _in_key_order(self.keyrings))
            Versions(connection).mark_ran(self.ran)
            Versions(connection).mark_refused(self.refused)
            database.announce(connection, REPORTED)


def heartbeat(database: Database, server: str) -> bool:
    """Say that a server is up, so that its receivers count. False if it was not listed."""
    with database.writing(durable=False) as connection:
        listed = connection.scalar(sql.select(servers.c.id).where(servers.c.id == server))
        beat = upserting(connection.dialect.name, servers)
        connection.execute(beat.values(id=server, seen_at=database.now()))
    return listed is not None


def sign_off(database: Database, server: str | None) -> None:
    """Say that one server has just gone down, or that all have."""
    update = servers.update().values(seen_at=database.now() - _DOWN_SECONDS)
    if server:
        update = update.where(servers.c.id == server)
    with database.writing() as connection:
        connection.execute(update)


def end_lapsed_sessions(database: Database) -> None:
    """Stop waiting for the receivers of servers that went down a while ago.

    Only a server that has been up for RETURN_SECONDS may call this: until then, they had nowhere
    to return to.
    """
    lapsed = servers.c.seen_at < database.now() - _DOWN_SECONDS - RETURN_SECONDS
    with database.reading() as connection:
        gone = connection.scalars(sql.select(servers.c.id).where(lapsed)).all()
    if gone:
        with database.writing(durable=False) as connection:
            for column in (sessions.c.server, holds.c.server, servers.c.id):
                connection.execute(column.table.delete().where(column.in_(gone)))
            database.announce(connection, REPORTED)


def forget_absent(database: Database) -> None:
    """Drop the receivers that have been gone for a week."""
    now = time.time()
    is_present = receivers.c.id.in_(sql.select(sessions.c.receiver))
    steps = [
        sessions.delete().where(~sql.exists().where(servers.c.id == sessions.c.server)),
        holds.delete().where(~sql.exists().where(servers.c.id == holds.c.server)),
        receivers.update().where(receivers.c.seen_at < now - 86400, is_present).values(seen_at=now),
        receivers.delete().where(receivers.c.seen_at < now - _FORGET_SECONDS),
        reports.delete().where(~sql.exists().where(receivers.c.id == reports.c.receiver)),
        newer_keyrings.delete().where(
            ~sql.exists().where(receivers.c.id == newer_keyrings.c.receiver)
        ),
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


def statuses(database: Database, within: Sequence[str]) -> list[pb.ReceiverStatus]:
    """The receivers that follow any of these names, with their reports on them."""
    found: dict[str, pb.ReceiverStatus] = {}
    follows: dict[str, NameFilter] = {}
    narrow = functools.cache(functools.partial(_narrow, within))
    reports_query = _REPORTS if NameFilter(within).prefixes else _REPORTS_OF
    with database.reading() as connection:
        for key, label, patterns, connected, present in connection.execute(_queries(database).all):
            shared, follows[key] = narrow(patterns)
            if not shared:
                continue
            id, _, instance = key.partition("/")
            found[key] = pb.ReceiverStatus(
                id=id,
                instance=instance,
                label=label,
                patterns=shared,
                connected=connected,
                returning=present and not connected,
            )
        now = time.time()
        for name, key, at, report in connection.execute(reports_query, {"names": within}).all():
            if key in found and name in follows[key]:
                aged = found[key].reports.add(age_seconds=max(0, now - at))
                aged.report.ParseFromString(report)
        for key, envelope in connection.execute(_NEWER_KEYRINGS):
            if key in found:
                found[key].keyring.ParseFromString(envelope)
    return list(found.values())


def records_in_use(connection: sql.Connection, name: str) -> list[str]:
    """What readers run, fetch or hold. Of those that have left, only the last few fetches count."""
    of_name = reports.c.name == name
    is_present = reports.c.receiver.in_(sql.select(sessions.c.receiver))
    absent = sql.select(reports.c.wanted).where(of_name, ~is_present, reports.c.wanted != "")
    queries = [
        sql.select(reports.c.live).where(of_name, is_present).distinct(),
        sql.select(reports.c.wanted).where(of_name, is_present).distinct(),
        absent.order_by(reports.c.at.desc()).limit(_ABSENT_FETCHES),
        sql.select(holds.c.record).where(holds.c.name == name).distinct(),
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
    """A receiver that is back has no more use for its old sessions, nor for its last run's rows."""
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
                for column in (receivers.c.id, reports.c.receiver, newer_keyrings.c.receiver):
                    connection.execute(column.table.delete().where(column == other))
    connection.execute(queries.end_old_sessions, [{"key": key} for key in sorted(stale)])


class _Queries:
    """Those that read the database's clock."""

    def __init__(self, database: Database) -> None:
        up = sql.select(servers.c.id).where(servers.c.seen_at > database.now() - _DOWN_SECONDS)
        recent = database.now() - _DOWN_SECONDS - RETURN_SECONDS
        of_receiver = sql.exists().where(sessions.c.receiver == receivers.c.id)
        connected = of_receiver.where(sessions.c.server.in_(up))
        # With no server at all for a while, there is nothing to return to.
        present = of_receiver & sql.exists().where(servers.c.seen_at > recent)
        self.present = sql.select(receivers.c.id, receivers.c.patterns).where(present)
        self.all = sql.select(
            receivers.c.id, receivers.c.label, receivers.c.patterns, connected, present
        ).order_by(receivers.c.label, receivers.c.id)
        self.namesakes = sql.select(receivers.c.id, connected).where(
            receivers.c.id.between(sql.bindparam("low"), sql.bindparam("high"))
        )
        self.end_old_sessions = sessions.delete().where(
            sessions.c.receiver == sql.bindparam("key"), sessions.c.server.not_in(up)
        )


_queries = functools.lru_cache(maxsize=1)(_Queries)
