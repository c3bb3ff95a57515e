"""Publishing a version of one name under another, with its digest unchanged."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from epaup.errors import InputError, NotFoundError
from epaup.fetch.fetcher import Fetcher
from epaup.formats.release import Release
from epaup.names import split_version
from epaup.store import Store
from epaup.system import disk
from epaup.system.progress import Progress
from epaup.trust.labels import check_labels
from epaup_tx.heads.commit import Committed
from epaup_tx.heads.session import Session, Signer
from epaup_tx.heads.versions import find_version
from epaup_tx.pack.blob_writer import Outlet
from epaup_tx.pack.packer import Earlier, Packed, repack
from epaup_tx.publishing.last_releases import LastReleases
from epaup_tx.publishing.request import Request
from epaup_tx.publishing.shipping import ship
from epaup_tx.reduce.budget import EXACT


def copy_version(
    signer: Signer, last_releases: LastReleases, source: str, request: Request
) -> Committed:
    """The copy has the version's labels, with the request's on top."""
    if request.name is None:
        raise InputError(f"{source} is to be copied, but to no name", "give one with --name")
    if request.budget != EXACT or request.check or request.base or request.include:
        raise InputError(
            f"{source} is copied as it is, so it cannot be reduced or changed",
            f"run `epaup-rx pull {source}`, and publish that folder",
        )
    with signer.session(request.name, request.timeout) as session:
        session.sign(session.current.target)  # A key that may not sign fails before any work.
        with _fetched(signer, source, session, request.progress) as (release, folder):
            copy = functools.partial(_copy, session, last_releases, release, folder, request)
            try:
                return copy(last_releases.load(session, request.progress))
            except NotFoundError:  # What the name has now is damaged, so it goes whole.
                return copy([])


@contextlib.contextmanager
def _fetched(
    signer: Signer, source: str, into: Session, progress: Progress
) -> Iterator[tuple[Release, Path]]:
    """Fetch to a store of its own, so as not to wait for a trainer that publishes the source."""
    name, number = split_version(source)
    _, kept = signer.unlocked_session(name).versions()
    pointer = find_version(kept, name, number or 0).pointer
    origin = signer.locator.origin()
    with disk.scratch_folder(into.store.state(into.name)) as scratch:
        store = Store(scratch).create()
        with origin.hold(name, pointer.record):
            release = Fetcher(origin, store, name, progress=progress).run(pointer)
        yield release, store.folder(name, release.digest)


def _copy(
    session: Session,
    last_releases: LastReleases,
    release: Release,
    folder: Path,
    request: Request,
    earlier: list[Earlier],
) -> Committed:
    rollout = replace(
        request.rollout,
        labels=check_labels({**release.record.labels, **request.rollout.labels}),
        reason=request.reason or f"copied from {release.name}@{release.version}",
    )

    def code(scratch: Path, outlet: Outlet) -> Packed:
        name, key = session.name, session.key
        return repack(release, folder, name, earlier, key, scratch, request.progress, outlet=outlet)

    return ship(session, last_releases, code, earlier, rollout, request.progress)
