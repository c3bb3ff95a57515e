"""What a receiver says of each name: to the transmitter, to `epaup-rx status`, and to its log."""

import contextlib
import logging
import threading

from epaup.errors import EpaupError
from epaup.store import Store
from epaup.system import disk
from epaup.transport.connection import Connection
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.trust_pb2 import KeyringLine

log = logging.getLogger("epaup.receiver")

_PASSING = (pb.PHASE_FETCHING, pb.PHASE_VERIFIED)
_FAULTS = (pb.PHASE_REFUSED, pb.PHASE_FAILING)
_PASSING_SECONDS = 0.5  # A quick update is over before it is worth saying that it has begun.


class Reporter:
    def __init__(self, store: Store, connection: Connection, identity: pb.ReceiverIdentity) -> None:
        self.reports: dict[str, pb.NameReport] = {}
        self.link_fault: str | None = "not connected yet"
        self.newer_keyring: KeyringLine | None = None
        self._store, self._connection, self._identity = store, connection, identity
        self._changed = threading.Condition()
        self._unsent: set[str] = set()
        self._urgent = self._closed = False

    def say(self, report: pb.NameReport) -> None:
        before = self.reports.get(report.name, pb.NameReport())
        if report == before:
            return
        if report.phase in _FAULTS and (report.phase, report.reason) != (
            before.phase,
            before.reason,
        ):
            verdict = "refused" if report.phase == pb.PHASE_REFUSED else "failing"
            log.warning("%s %s: %s", report.name, verdict, report.reason)
        self.reports[report.name] = report
        if report.phase not in _PASSING:
            self._keep(report.name)
        self._queue({report.name}, urgent=report.phase not in _PASSING)

    def set_link(self, fault: str | None) -> None:
        """Note that the link is up, and so tell it everything; or why it is down."""
        if fault != self.link_fault:
            log.log(
                logging.WARNING if fault else logging.INFO,
                "%s",
                fault or "connected to the transmitter",
            )
            with contextlib.suppress(OSError):
                disk.write_file(
                    self._store.root / "link", (fault or "").encode(), mode=0o644, durable=False
                )
        self.link_fault = fault
        if fault is None:
            self._queue(set(self.reports), urgent=True)

    def run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unsent or self._urgent or self._closed)
                self._changed.wait_for(lambda: self._urgent or self._closed, _PASSING_SECONDS)
                if self._closed:
                    return
                names, self._unsent, self._urgent = self._unsent, set(), False
            reports = [self.reports[name] for name in names]
            for report in reports:
                if report.phase in _PASSING:
                    self._keep(report.name)
            if self.link_fault is None and (reports or self.newer_keyring):
                self._send(reports)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _queue(self, names: set[str], *, urgent: bool) -> None:
        with self._changed:
            self._unsent |= names
            self._urgent |= urgent
            self._changed.notify_all()

    def _keep(self, name: str) -> None:
        # On a full disk the transmitter must still hear of it.
        with self._changed, contextlib.suppress(OSError):
            data = self.reports[name].SerializeToString()
            disk.write_file(self._store.state(name) / "report", data, mode=0o644, durable=False)

    def _send(self, reports: list[pb.NameReport]) -> None:
        request = pb.ReportRequest(
            receiver=self._identity, reports=reports, keyring=self.newer_keyring
        )
        try:
            self._connection.report(request)
        except EpaupError:
            self._queue({report.name for report in reports}, urgent=False)
