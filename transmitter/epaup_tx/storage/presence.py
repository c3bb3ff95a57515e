"""Which receivers are connected, and what each last reported."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sql

from epaup.names import NameFilter, intersect, matches
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_tx.storage.schema import (
    Database,
    newer_keyrings,
    receivers,
    reports,
    servers,
    sessions,
    upsert,
    upserting,
)

REPORTED = "roll"
"""The topic that each write announces."""
HEARTBEAT_SECONDS = 5
_FORGET_SECONDS = 7 * 86400
_TEXT_LIMIT = 2000

_SAID = sql.select(reports.c.name, reports.c.receiver, reports.c.at, reports.c.report)
_SAID_OF = _SAID.where(reports.c.name.in_(sql.bindparam("names", expanding=True)))
_NEWER_KEYRINGS = newer_keyrings.select()


@dataclass
class Batch:
    """Changes that are written in one transaction, so that reports do not queue."""

    arrivals: dict[str, dict[str, Any]] = field(default_factory=dict)
    sessions: list[dict[str, str]] = field(default_factory=list)
    departures: list[dict[str, str]] = field(default_factory=list)
    reports: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)
    keyrings: dict[str, dict[str, Any]] = field(default_factory=dict)

    def arrive(
        self, id: str, label: str, patterns: Sequence[str], server: str, session: str
    ) -> None:
        self.arrivals[id] = {
            "id": id,
            "label": label[:100].replace("\0", ""),
            "patterns": " ".join(patterns),
            "seen_at": time.time(),
        }
        self.sessions.append({"id": session, "receiver": id, "server": server})

    def depart(self, session: str) -> None:
        self.departures.append({"which": session})

    def carry_over(self, failed: "Batch") -> None:
        """Receivers repeat their reports, but arrive and depart only once."""
        self.arrivals = failed.arrivals | self.arrivals
        self.sessions += failed.sessions
        self.departures += failed.departures

    def report(self, id: str, request: pb.ReportRequest) -> None:
        for report in request.reports:
            report.reason = report.reason[:_TEXT_LIMIT]
            self.reports[id, report.name] = {
                "name": report.name,
                "receiver": id,
                "live": report.live.record,
                "at": time.time(),
                "report": report.SerializeToString(),
            }
        if request.HasField("keyring"):
            self.keyrings[id] = {"receiver": id, "envelope": request.keyring.SerializeToString()}

    def write(self, database: Database) -> None:
        # Rows go in key order, so that two replicas never wait on each other in a ring.
        with database.writing() as connection:
            upsert(connection, receivers, [row for _, row in sorted(self.arrivals.items())])
            upsert(connection, sessions, self.sessions)
            if self.departures:
                leave = sessions.delete().where(sessions.c.id == sql.bindparam("which"))
                connection.execute(leave, self.departures)
            upsert(connection, reports, [row for _, row in sorted(self.reports.items())])
            upsert(connection, newer_keyrings, [row for _, row in sorted(self.keyrings.items())])
            database.announce(connection, REPORTED)


def heartbeat(database: Database, server: str) -> None:
    """A server's receivers count as connected only while it keeps saying that it is up."""
    with database.writing() as connection:
        beat = upserting(connection.dialect.name, servers)
        connection.execute(beat.values(id=server, seen_at=database.now()))


def sign_off(database: Database, server: str | None) -> None:
    """Say that one server is down, or that all are."""
    with database.writing() as connection:
        for column in (servers.c.id, sessions.c.server):
            rows = column.table.delete()
            connection.execute(rows.where(column == server) if server else rows)


def forget_absent(database: Database) -> None:
    """Drop the receivers and servers that have been gone for a week."""
    now = time.time()
    stale = receivers.c.seen_at < now - 86400
    steps = [
        receivers.update().where(stale, _connected(database)).values(seen_at=now),
        receivers.delete().where(receivers.c.seen_at < now - _FORGET_SECONDS),
        servers.delete().where(servers.c.seen_at < now - _FORGET_SECONDS),
        sessions.delete().where(~sql.exists().where(servers.c.id == sessions.c.server)),
        reports.delete().where(~sql.exists().where(receivers.c.id == reports.c.receiver)),
        newer_keyrings.delete().where(
            ~sql.exists().where(receivers.c.id == newer_keyrings.c.receiver)
        ),
    ]
    for step in steps:
        with database.writing() as connection:
            connection.execute(step)


def followers(database: Database, name: str) -> list[str]:
    # A fleet has many receivers, and few different sets of patterns.
    follows = functools.cache(lambda patterns: matches(patterns.split(), name))
    with database.reading() as connection:
        return [
            id for id, patterns in connection.execute(_present(database)).all() if follows(patterns)
        ]


def statuses(database: Database, within: Sequence[str]) -> list[pb.ReceiverStatus]:
    """The receivers that follow any of these names, with their reports on them."""
    found: dict[str, tuple[pb.ReceiverStatus, NameFilter]] = {}
    said = _SAID if NameFilter(within).prefixes else _SAID_OF

    @functools.cache
    def narrow(patterns: str) -> tuple[tuple[str, ...], NameFilter]:
        shared = intersect(patterns.split(), within)
        return shared, NameFilter(shared)

    with database.reading() as connection:
        for id, label, patterns, connected in connection.execute(_listing(database)).all():
            shared, wanted = narrow(patterns)
            if shared:
                status = pb.ReceiverStatus(id=id, label=label, connected=connected, patterns=shared)
                found[id] = status, wanted
        now = time.time()
        for name, id, at, report in connection.execute(said, {"names": within}).all():
            if id in found and name in found[id][1]:
                aged = found[id][0].reports.add(age_seconds=max(0, now - at))
                aged.report.ParseFromString(report)
        for id, envelope in connection.execute(_NEWER_KEYRINGS):
            if id in found:
                found[id][0].keyring.ParseFromString(envelope)
    return [status for status, _ in found.values()]


@functools.lru_cache(maxsize=1)
def _listing(database: Database) -> sql.Executable:
    columns = receivers.c.id, receivers.c.label, receivers.c.patterns, _connected(database)
    return sql.select(*columns).order_by(receivers.c.label, receivers.c.id)


@functools.lru_cache(maxsize=1)
def _present(database: Database) -> sql.Executable:
    return sql.select(receivers.c.id, receivers.c.patterns).where(_connected(database))


def _connected(database: Database) -> sql.ColumnElement[bool]:
    up = sql.select(servers.c.id).where(servers.c.seen_at > database.now() - 3 * HEARTBEAT_SECONDS)
    return receivers.c.id.in_(sql.select(sessions.c.receiver).where(sessions.c.server.in_(up)))
