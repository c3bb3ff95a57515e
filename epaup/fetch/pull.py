"""Fetching one version once, for a program that runs no receiver."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PosixPath

from epaup.errors import ConflictError, NotFoundError
from epaup.fetch.fetcher import Fetcher
from epaup.formats.release import Release
from epaup.limits import LIMITS
from epaup.store import Store, receiver_id
from epaup.system import disk, ownership
from epaup.system.claims import Claim
from epaup.system.progress import Progress
from epaup.system.retry import Reconnection, retry
from epaup.transport.connection import LinkError
from epaup.transport.origin import Origin, find_version
from epaup.trust.rules import Anchor, TrustedHead
from epaup_proto.v1.release_pb2 import Pointer

_OUTAGE_SECONDS = 10
_TURN_SECONDS = 600

# A program may keep only the text of a path, so its last two of each name stay in any case.
_recent: dict[tuple[Path, str], list[Path]] = {}


@dataclass(frozen=True)
class Pulled:
    name: str
    version: int
    digest: str
    path: Path
    fetched_bytes: int
    base: str
    """The name of the model that it was trained on, as the publisher signed it."""


class ClaimedPath(PosixPath):
    """A release's folder, which no process deletes while this object lives."""

    claim: Claim

    def __reduce__(self) -> tuple[type[Path], tuple[str]]:
        """A copy, or one that is sent to another process, is a plain path."""
        return Path, (str(self),)


def pull(
    origin: Origin, anchor: Anchor, store: Store, name: str, version: int | None, progress: Progress
) -> Pulled:
    """The caller must have the store, or this name in it, to itself."""
    history = origin.history(name, 1, version or 0)
    if not history.heads:
        raise NotFoundError(f"nothing is published as {name!r}", "see `epaup-tx list`")
    keyring = store.accept_keyring(anchor, history.keyrings)
    head = store.accept_head(keyring, name, history.heads[0].head, time.time())
    _obey_withdrawals(store, head)
    pointer = head.assigned(receiver_id(store.secret()))
    if version is not None and not head.is_deletion:
        _check_not_withdrawn(head, version)
        head, pointer = find_version(keyring, history, name, version)
    if pointer is None:
        store.point(name, None)
        store.set_retired(head)
        store.collect(name)
        state = "deleted" if head.is_deletion else "retired"
        raise NotFoundError(f"{name!r} is {state}", f"see `epaup-tx history {name}`")
    release, fetched_bytes = _fetch(origin, store, name, pointer, progress)
    folder = _claim(store, release)
    store.flush(name, pointer)
    store.set_live(head, pointer)
    store.point(name, release.digest)
    store.collect(name)
    base = release.manifest.base.name
    return Pulled(name, release.version, release.digest, folder, fetched_bytes, base)


@contextlib.contextmanager
def taking_turns(store: Store, name: str) -> Iterator[Store]:
    """Have one name to oneself, in the store that all of an account's programs share."""
    store.create()
    with contextlib.ExitStack() as stack:
        retry(lambda: _take_turn(stack, store, name), _TURN_SECONDS, on=ConflictError)
        disk.sweep(store.state(name))
        yield store


def _obey_withdrawals(store: Store, head: TrustedHead) -> None:
    """Before any download, which may fail."""
    name = head.body.name
    ledger = store.ledger(name)
    held = [run.release.version for run in (ledger.live, ledger.previous) if run.release.version]
    is_deleted = any(map(head.has_deleted, held))
    if is_deleted or any(map(head.withdraws, held[:1])):
        store.point(name, None)
    if is_deleted:
        store.set_retired(head)
        store.collect(name)


def _check_not_withdrawn(head: TrustedHead, version: int) -> None:
    name = head.body.name
    if head.has_deleted(version):
        raise NotFoundError(f"{name}@{version} was deleted", f"see `epaup-tx versions {name}`")
    if head.withdraws(version):
        raise NotFoundError(
            f"{name}@{version} is withdrawn: the name was rolled back past it",
            f"to look at it, copy it with `epaup-tx publish {name}@{version} --name OTHER`",
        )


def _take_turn(stack: contextlib.ExitStack, store: Store, name: str) -> None:
    try:
        stack.enter_context(ownership.own(disk.make_folder(store.state(name))))
    except BlockingIOError:
        raise ConflictError(
            f"another program has been fetching {name!r} into {store.root} for too long",
            "resume or stop it, or give this one its own --store",
        ) from None


def _fetch(
    origin: Origin, store: Store, name: str, pointer: Pointer, progress: Progress
) -> tuple[Release, int]:
    """Carry on across a link that drops, for as long as it keeps giving something."""
    fetched_bytes = 0
    reconnection = Reconnection(_OUTAGE_SECONDS)
    while True:
        fetcher = Fetcher(origin, store, name, progress=progress)
        try:
            with origin.hold(name, pointer.record):
                release = fetcher.run(pointer)
            return release, fetched_bytes + fetcher.fetched_bytes
        except LinkError as error:
            fetched_bytes += fetcher.fetched_bytes
            if fetcher.blob_bytes >= LIMITS.stall_bytes:
                reconnection.note_progress()
            reconnection.pause_or_raise(error)


def _claim(store: Store, release: Release) -> Path:
    folder = ClaimedPath(store.folder(release.name, release.digest))
    folder.claim = store.claim(release)
    key = store.root, release.name
    others = [path for path in _recent.get(key, []) if path != folder]
    _recent[key] = [*others[-1:], folder]
    return folder
