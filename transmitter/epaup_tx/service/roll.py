"""Which receivers are connected, and what each last reported."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sql

from epaup.names import intersect, matches
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.trust_pb2 import Envelope
from epaup_tx.service.schema import Database, newer_keyrings, receivers, reports, servers, upsert

HEARTBEAT_SECONDS = 5
_FORGET_SECONDS = 7 * 86400
_TEXT_LIMIT = 2000


@dataclass
class Batch:
    """Changes that are written in one transaction, so that reports do not queue."""

    arrivals: dict[str, dict[str, Any]] = field(default_factory=dict)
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
            "server": server,
            "session": session,
            "seen_at": time.time(),
        }

    def depart(self, id: str, session: str) -> None:
        self.departures.append({"who": id, "which": session})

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
            if self.departures:
                # The session tells a late goodbye from the connection that has replaced it.
                same = (
                    receivers.c.id == sql.bindparam("who"),
                    receivers.c.session == sql.bindparam("which"),
                )
                leave = receivers.update().where(*same).values(server="", seen_at=time.time())
                connection.execute(leave, self.departures)
            upsert(connection, reports, [row for _, row in sorted(self.reports.items())])
            upsert(connection, newer_keyrings, list(self.keyrings.values()))


def heartbeat(database: Database, server: str) -> None:
    """A server's receivers count as connected only while it keeps saying that it is up."""
    with database.writing() as connection:
        upsert(connection, servers, [{"id": server, "seen_at": time.time()}])


def sign_off(database: Database, server: str | None) -> None:
    """Say that one server is down, or that all are."""
    with database.writing() as connection:
        connection.execute(
            servers.delete().where(servers.c.id == server) if server else servers.delete()
        )


def forget_absent(database: Database) -> None:
    """Drop the receivers that have been gone for a week."""
    long_ago = time.time() - _FORGET_SECONDS
    with database.writing() as connection:
        connection.execute(receivers.update().where(_connected()).values(seen_at=time.time()))
        connection.execute(receivers.delete().where(receivers.c.seen_at < long_ago))
        connection.execute(servers.delete().where(servers.c.seen_at < long_ago))
        for table in (reports, newer_keyrings):
            connection.execute(
                table.delete().where(table.c.receiver.not_in(sql.select(receivers.c.id)))
            )


def followers(database: Database, name: str) -> list[str]:
    query = sql.select(receivers.c.id, receivers.c.patterns).where(_connected())
    with database.reading() as connection:
        return [id for id, patterns in connection.execute(query) if matches(patterns.split(), name)]


def statuses(database: Database, within: Sequence[str]) -> list[pb.ReceiverStatus]:
    """The receivers that follow any of these names, with their reports on them."""
    found: dict[str, pb.ReceiverStatus] = {}
    said = sql.select(reports.c.name, reports.c.receiver, reports.c.at, reports.c.report)
    if not any(pattern.endswith("*") for pattern in within):
        said = said.where(reports.c.name.in_(within))
    with database.reading() as connection:
        listed = sql.select(receivers.c.id, receivers.c.label, receivers.c.patterns, _connected())
        for id, label, patterns, connected in connection.execute(
            listed.order_by(receivers.c.label, receivers.c.id)
        ):
            if shared := intersect(patterns.split(), within):
                found[id] = pb.ReceiverStatus(
                    id=id, label=label, connected=connected, patterns=shared
                )
        now = time.time()
        for name, id, at, report in connection.execute(said):
            if id in found and matches(found[id].patterns, name):
                found[id].reports.add(age_seconds=max(0, now - at)).report.ParseFromString(report)
        for id, envelope in connection.execute(newer_keyrings.select()):
            if id in found:
                found[id].keyring.CopyFrom(Envelope.FromString(envelope))
    return list(found.values())


def _connected() -> sql.ColumnElement[bool]:
    up = sql.select(servers.c.id).where(servers.c.seen_at > time.time() - 3 * HEARTBEAT_SECONDS)
    return receivers.c.server.in_(up)
