"""Reading a store that another process owns: its status, its soundness, and its tensors."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from epaup.errors import NotFoundError, TrustError
from epaup.formats.messages import parse
from epaup.names import check_name
from epaup.status import phase_name
from epaup.store import Store, receiver_id
from epaup.system import disk, ownership
from epaup.system.home import find_home
from epaup.trust.rules import verify_head
from epaup_proto.v1.transmitter_pb2 import NameReport
from epaup_proto.v1.trust_pb2 import Run
from epaup_rx.lease import Lease

StorePath = str | os.PathLike[str] | None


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
    return Path(store or os.environ.get("EPAUP_STORE") or find_home() / "store").absolute()


@contextlib.contextmanager
def borrow(
    name: str, store: StorePath = None, *, device: str = "cpu", timeout: float = 30
) -> Iterator[Lease]:
    """Hold the live version in a daemon's store, with no download. The daemon will not delete it."""
    owner, deadline = Store(daemon_store(store)), time.monotonic() + timeout
    current = owner.folder(check_name(name), "current")
    while True:
        ledger = owner.ledger(name)
        # The link names the one before while the live one is repaired, and none once it must stop.
        for live in (ledger.live.release, ledger.previous.release):
            folder = owner.folder(name, live.release)
            with contextlib.ExitStack() as stack:
                try:
                    stack.enter_context(disk.lock(folder, shared=True))
                    is_held = current.readlink().name == live.release and folder.exists()
                except FileNotFoundError:
                    is_held = False
                if is_held:
                    yield Lease(name, live.version, live.release, folder, device)
                    return
        if time.monotonic() >= deadline:
            raise NotFoundError(f"{name!r} is not live in {owner.root}", "see `epaup-rx status`")
        time.sleep(0.02)


def local_status(store: StorePath = None) -> LocalStatus:
    """What the store's owner last said."""
    owner = _existing(store)
    running = ownership.is_owned(owner.root)
    fault = disk.read_file(owner.root / "link") if running else b"no receiver is running"
    names = []
    for name in owner.names():
        live = owner.ledger(name).live.release
        stopped = NameReport(live=live)
        said = disk.read_file(owner.state(name) / "report") if running else None
        report = parse(NameReport, said) if said else stopped
        digest = report.live.release or None
        names.append(
            LocalName(
                name=name,
                state=phase_name(report) if said else "stored",
                version=report.live.version or None,
                digest=digest,
                path=owner.folder(name, digest) if digest else None,
                engine_name=report.engine_name,
                detail=report.detail,
                reason=report.reason,
            )
        )
    try:
        id = receiver_id((owner.root / "identity").read_bytes())
    except OSError:  # It is secret from other accounts.
        id = None
    return LocalStatus(
        owner.root, id, running, fault == b"", (fault or b"").decode(errors="replace"), names
    )


def verify_store(store: StorePath = None) -> list[ReleaseCheck]:
    """Check each live release from its signature down to its bytes."""
    owner = _existing(store)
    runs = {name: owner.ledger(name).live for name in owner.names()}
    return [
        ReleaseCheck(
            name,
            run.release.version,
            owner.folder(name, run.release.release),
            _problem(owner, name, run),
        )
        for name, run in runs.items()
        if run.HasField("release")
    ]


def _problem(owner: Store, name: str, run: Run) -> str | None:
    if (keyring := owner.keyring()) is None:
        return "the store has no keyring"
    try:
        verify_head(keyring, name, run.head)
    except TrustError as error:
        return error.message
    if (release := owner.release(name, run.release)) is None:
        return "its record is missing or damaged"
    return None if owner.is_intact(release) else "its files differ from what was signed"


def _existing(store: StorePath) -> Store:
    root = daemon_store(store)
    if not (root / "format").exists():
        raise NotFoundError(f"{root} is not a store", "start `epaup-rx serve`, or give its --store")
    return Store(root)
