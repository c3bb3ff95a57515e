"""Packing, uploading and committing a release, as one pipeline."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from epaup.system import disk
from epaup.system.progress import Progress
from epaup_tx.heads.commit import Committed, Rollout, commit_release
from epaup_tx.heads.drafting import DraftSender
from epaup_tx.heads.session import Session
from epaup_tx.pack.blob_writer import Outlet
from epaup_tx.pack.packer import Earlier, Packed
from epaup_tx.publishing.last_releases import LastReleases


def ship(
    session: Session,
    last_releases: LastReleases,
    pack: Callable[[Path, Outlet], Packed],
    earlier: Sequence[Earlier],
    rollout: Rollout,
    progress: Progress,
    *,
    has_expansions: bool = False,
) -> Committed:
    """`pack` codes the release in a scratch folder, and gives its first frames to the outlet."""
    # Most receivers have no use for a canary's blob, nor for any if they can expand.
    is_for_all = rollout.canary_share is None and not has_expansions
    with (
        disk.scratch_folder(session.store.state(session.name)) as scratch,
        contextlib.closing(DraftSender(session, progress, is_for_all=is_for_all)) as draft,
    ):
        packed = pack(scratch, draft)
        with last_releases.placing(session, packed):
            draft.release_neighbours()
            known = [held.release for held in earlier]
            done = commit_release(session, packed, known, rollout, draft, progress)
        last_releases.keep(session, packed, done)
    return done
