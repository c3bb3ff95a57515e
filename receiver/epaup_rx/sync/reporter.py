"""What a receiver says of each name: to the transmitter, to `epaup-rx status`, and to its log."""

import contextlib
import logging
import threading

from epaup.errors import EpaupError
from epaup.status import phase_name
from epaup.store import Store
from epaup.system import disk
from epaup.transport.connection import Connection
from epaup.transport.export.origin import Export
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.trust_pb2 import KeyringLine

log = logging.getLogger("epaup.receiver")

_PASSING = (pb.PHASE_FETCHING, pb.PHASE_VERIFIED)
_FAULTS = (pb.PHASE_REFUSED, pb.PHASE_FAILING)
_BATCH = 2000
_GOODBYE_SECONDS = 1
_PASSING_SECONDS = 0.5  # A quick update is over before it is worth saying that it has begun.


class Reporter:
    """`run` sends, on a thread of its own. Any thread may call the rest."""

    def __init__(
        self, store: Store, connection: Connection | Export, identity: pb.ReceiverIdentity
    ) -> None:
        self.link_fault: str | None = "not connected yet"
        self.newer_keyring: KeyringLine | None = None
        self._store = store
        self._connection = connection
        self._identity = identity
        self._changed = threading.Condition()
        self._writing = threading.Lock()
        self._reports: dict[str, pb.NameReport] = {}
        # An outcome is sent even if the next update has begun, since someone may be waiting for it.
        self._outcomes: dict[str, pb.NameReport] = {}
        self._unsent: dict[str, pb.NameReport] = {}
        self._undelivered: dict[str, pb.NameReport] = {}
        self._is_urgent = False
        self._is_closed = False

    def reports(self) -> dict[str, pb.NameReport]:
        with self._changed:
            return dict(self._reports)

    def say(self, report: pb.NameReport) -> None:
        """The caller must not change the report afterwards."""
        with self._changed:
            before = self._reports.get(report.name, pb.NameReport())
            if report == before:
                return
            self._reports[report.name] = report
        is_new_fault = report.phase != before.phase or report.reason != before.reason
        if report.phase in _FAULTS and is_new_fault:
            log.warning("%s %s: %s", report.name, phase_name(report), report.reason)
        if report.phase not in _PASSING:
            self._write(report)  # First, so that whoever hears of it can borrow it.
        with self._changed:
            if report.phase in _PASSING:
                self._unsent[report.name] = report
            else:
                self._unsent.pop(report.name, None)
                self._outcomes[report.name] = report
            self._changed.notify()

    def forget(self, name: str) -> None:
        """What has been said of it is still sent."""
        with self._changed:
            self._reports.pop(name, None)

    def set_link(self, fault: str | None) -> None:
        """Note that the link is up, and so tell it everything; or why it is down."""
        if fault != self.link_fault:
            if fault:
                log.warning("%s", fault)
            else:
                log.info("connected to %s", self._connection.label)
            with contextlib.suppress(OSError):
                text = (fault or "").encode(errors="replace")
                disk.write_file(self._store.root / "link", text, mode=0o644, durable=False)
        with self._changed:
            self.link_fault = fault
            if fault is None:
                self._unsent |= self._undelivered | self._reports
                self._undelivered = {}
                self._is_urgent = True
                self._changed.notify()

    def run(self) -> None:
        while (reports := self._next_reports()) is not None:
            for report in reports:
                if report.phase in _PASSING:
                    self._write(report)
            self._send(reports)

    def close(self) -> None:
        """Tell the transmitter that no one should miss this receiver."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        if self.link_fault is None:
            request = pb.ReportRequest(receiver=self._identity, is_stopping=True)
            with contextlib.suppress(EpaupError):
                self._connection.report(request, _GOODBYE_SECONDS)

    def _next_reports(self) -> list[pb.NameReport] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._unsent or self._must_go_on())
            self._changed.wait_for(self._must_go_on, _PASSING_SECONDS)
            if self._is_closed:
                return None
            reports = self._outcomes
            self._outcomes = {}
            self._is_urgent = False
            unsent = self._unsent
            self._unsent = {name: unsent[name] for name in unsent.keys() & reports.keys()}
            return list((unsent | reports).values())

    def _must_go_on(self) -> bool:
        return bool(self._outcomes) or self._is_urgent or self._is_closed

    def _write(self, report: pb.NameReport) -> None:
        # On a full disk the transmitter must still hear of it.
        with self._writing, contextlib.suppress(OSError):
            is_latest = self._reports.get(report.name) is report
            if is_latest and report.phase != pb.PHASE_ON_REQUEST:
                path = self._store.state(report.name) / "report"
                disk.write_file(path, report.SerializeToString(), mode=0o644, durable=False)

    def _send(self, reports: list[pb.NameReport]) -> None:
        batches = [reports[at : at + _BATCH] for at in range(0, len(reports), _BATCH)]
        if self.newer_keyring and not batches:
            batches = [[]]
        for batch in batches:
            by_name = {report.name: report for report in batch}
            with self._changed:
                if self.link_fault:
                    self._undelivered |= by_name
                    continue
            request = pb.ReportRequest(
                receiver=self._identity, reports=batch, keyring=self.newer_keyring
            )
            try:
                self._connection.report(request)
            except (EpaupError, MemoryError):
                with self._changed:
                    for name in by_name.keys() - self._outcomes.keys():
                        self._unsent.setdefault(name, by_name[name])
