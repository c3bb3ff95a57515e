"""Reading a store that another process owns: its status, its soundness, and its tensors."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from epaup.errors import NotFoundError, TrustError
from epaup.formats.release import parse
from epaup.names import check_name
from epaup.status import phase_name
from epaup.store import Store, receiver_id
from epaup.system import disk, ownership
from epaup.system.home import find_home, given_path
from epaup.trust.rules import verify_head
from epaup_proto.v1.release_pb2 import Pointer
from epaup_proto.v1.transmitter_pb2 import NameReport
from epaup_proto.v1.trust_pb2 import Action, Head, Ledger, Run
from epaup_rx.lease import Lease

StorePath = str | os.PathLike[str] | None

_POLL_SECONDS = 0.02
_SWITCH_SECONDS = 1  # For the owner to say which version it has just linked.


@dataclass(frozen=True)
class LocalName:
    name: str
    state: str
    version: int | None
    digest: str | None
    path: Path | None
    engine_name: str
    detail: str
    reason: str


@dataclass(frozen=True)
class LocalStatus:
    store: Path
    id: str | None
    running: bool
    connected: bool
    fault: str
    names: list[LocalName]


@dataclass(frozen=True)
class ReleaseCheck:
    name: str
    version: int
    path: Path
    problem: str | None


def daemon_store(store: StorePath) -> Path:
    """The store given, or that of `epaup-rx serve` when it is given none."""
    return given_path(store or os.environ.get("EPAUP_STORE") or find_home() / "store").absolute()


@contextlib.contextmanager
def borrow(
    name: str, store: StorePath = None, *, device: str = "cpu", timeout: float = 30
) -> Iterator[Lease]:
    """Hold the live version in a daemon's store, with no download. The daemon will not delete it."""
    check_name(name)
    theirs = Store(daemon_store(store))
    began = time.monotonic()
    while True:
        with contextlib.ExitStack() as stack:
            lease = _try_to_borrow(stack, theirs, name, device)
            if lease:
                yield lease
                return
        patience = max(timeout, _SWITCH_SECONDS) if theirs.current(name) else timeout
        if time.monotonic() >= began + patience:
            raise NotFoundError(f"{name!r} is not live in {theirs.root}", "see `epaup-rx status`")
        time.sleep(_POLL_SECONDS)


def local_status(store: StorePath = None) -> LocalStatus:
    """What the store's owner last said."""
    theirs = _existing(store)
    is_running = ownership.is_owned(theirs.root)
    fault: bytes | None = b"no receiver is running"
    if is_running:
        fault = disk.read_file(theirs.root / "link")
    if fault is None:
        fault = b"the receiver is starting"
    names = []
    for name in theirs.names():
        ledger = theirs.ledger(name)
        if _last_head(ledger).action != Action.ACTION_DELETE:
            names.append(_describe(theirs, name, ledger, is_running))
    try:
        id = receiver_id((theirs.root / "identity").read_bytes())
    except OSError:  # It is secret from other accounts.
        id = None
    fault_text = fault.decode(errors="replace")
    return LocalStatus(theirs.root, id, is_running, fault == b"", fault_text, names)


def verify_store(store: StorePath = None) -> list[ReleaseCheck]:
    """Check each live release from its signature down to its bytes."""
    theirs = _existing(store)
    checks = []
    for name in theirs.names():
        run = theirs.ledger(name).live
        if run.HasField("release"):
            folder = theirs.folder(name, run.release.release)
            problem = _problem(theirs, name, run)
            checks.append(ReleaseCheck(name, run.release.version, folder, problem))
    return checks


def _try_to_borrow(
    stack: contextlib.ExitStack, store: Store, name: str, device: str
) -> Lease | None:
    digest = store.current(name)
    if digest is None:
        return None
    folder = store.folder(name, digest)
    try:
        stack.enter_context(disk.lock(folder, shared=True, wait=False))
    except (FileNotFoundError, BlockingIOError):  # It is being deleted.
        return None
    ledger = store.ledger(name)
    pointer = _linked_version(store, name, ledger, digest)
    if pointer is None or store.current(name) != digest or not folder.exists():
        return None
    release = store.release(name, pointer)
    labels = dict(sorted(release.record.labels.items())) if release else {}
    is_canary = _last_head(ledger).canary == pointer
    return Lease(name, pointer.version, digest, folder, device, labels=labels, is_canary=is_canary)


def _linked_version(store: Store, name: str, ledger: Ledger, digest: str) -> Pointer | None:
    """The report comes first, since the owner writes it before the ledger."""
    report = _report(store, name) or NameReport()
    known = (report.live, ledger.live.release, ledger.previous.release)
    return next((pointer for pointer in known if pointer.release == digest), None)


def _report(store: Store, name: str) -> NameReport | None:
    data = disk.read_file(store.state(name) / "report")
    try:
        return parse(NameReport, data) if data else None
    except TrustError:  # It is not flushed, so a power cut may have damaged it.
        return None


def _last_head(ledger: Ledger) -> Head:
    return parse(Head, ledger.floors[-1].payload) if ledger.floors else Head()


def _describe(store: Store, name: str, ledger: Ledger, is_running: bool) -> LocalName:
    report = _report(store, name) if is_running else None
    state = phase_name(report) if report else "stored"
    report = report or NameReport(live=ledger.live.release)
    digest = report.live.release or None
    return LocalName(
        name=name,
        state=state,
        version=report.live.version or None,
        digest=digest,
        path=store.folder(name, digest) if digest else None,
        engine_name=report.engine_name,
        detail=report.detail,
        reason=report.reason,
    )


def _problem(store: Store, name: str, run: Run) -> str | None:
    keyring = store.keyring()
    if keyring is None:
        return "the store has no keyring"
    try:
        verify_head(keyring, name, run.head)
    except TrustError as error:
        return error.message
    release = store.release(name, run.release)
    if release is None:
        return "its record is missing or damaged"
    if not store.is_intact(release):
        return "its files differ from what was signed"
    return None


def _existing(store: StorePath) -> Store:
    root = daemon_store(store)
    if not (root / "format").exists():
        raise NotFoundError(f"{root} is not a store", "start `epaup-rx serve`, or give its --store")
    return Store(root)
