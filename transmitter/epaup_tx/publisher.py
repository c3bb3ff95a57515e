"""The trainer's side of the SDK.

`publish` takes a snapshot of the source, and opens a signing session on its name. It reduces the
adapter if a budget allows, packs it as deltas from what receivers hold, and commits a signed head
that names it. Then it may wait for the receivers to run it. `submit` takes the same snapshot, and
leaves the rest to a thread.

Threads: any thread may call. Calls on one name take turns, across processes too, and each comes
after what was submitted to that name before it.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from epaup.client import Client
from epaup.errors import NotFoundError
from epaup.names import check_patterns
from epaup.status import NameStatus, ReceiverInfo
from epaup.system.progress import Progress, silent
from epaup.trust.invite import InviteSource, anchor_of, given_invite
from epaup_tx.fleet.locator import HomeLocator
from epaup_tx.heads import moves
from epaup_tx.heads.commit import Committed
from epaup_tx.heads.next_head import Target
from epaup_tx.heads.session import Session, Signer
from epaup_tx.heads.versions import VersionInfo, is_version
from epaup_tx.heads.waiting import wait_for_fleet, warn_of_unreached_canary
from epaup_tx.publishing.published import Published as Published
from epaup_tx.publishing.published import describe_commit
from epaup_tx.publishing.request import Request
from epaup_tx.publishing.submissions import Submissions, left_to_first_rank
from epaup_tx.reduce.budget import EXACT
from epaup_tx.reduce.reducer import reduce_adapter

if TYPE_CHECKING:
    from pathlib import Path

    from epaup_tx.fleet.export import Exported
    from epaup_tx.pack.blob_writer import Outlet
    from epaup_tx.pack.packer import Earlier, Packed
    from epaup_tx.publishing.last_releases import LastReleases
    from epaup_tx.read.adapter import Adapter
    from epaup_tx.read.live.snapshot import Snapshot
    from epaup_tx.read.reader import Reader, Source

log = logging.getLogger("epaup.publisher")


class Publisher(Client):
    """Publishes adapters and moves their heads. It is also a `Client`.

    With no invite it uses the transmitter in `home`, running or not, and sets one up if need be.
    `key` is the publisher's private key: by default EPAUP_KEY, or else the home's.
    """

    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        invite: InviteSource = None,
        key: str | os.PathLike[str] | None = None,
    ) -> None:
        self._signer = Signer(HomeLocator(home, given_invite(invite)), key)
        self._submissions = Submissions(when_idle=self._write_last_release)
        super().__init__(_locator=self._signer.locator)

    def __exit__(self, *exception: object) -> None:
        if isinstance(exception[1], KeyboardInterrupt):
            self._submissions.close(is_interrupted=True)
        self.close()

    def close(self) -> None:
        """Finish what has been submitted, and free the snapshots."""
        try:
            self._submissions.close()
        finally:
            vars(self).pop("_reader", None)
            if last_releases := vars(self).pop("_last_releases", None):
                last_releases.close()
            super().close()

    def publish(
        self, source: Source, name: str | None = None, *, tokenizer: Any = None, **options: Any
    ) -> Published:
        """Sign an adapter and make it the name's next version.

        With a sharded model, every rank calls. Rank 0 publishes, and all get its result.

        Args:
            source: A folder, a Hub id, a live PEFT or E-PAUP model, or tensors with their config.
                Or `name@version`, to copy that with its digest unchanged.
            name: By default, made from the source's own.
            base: The base model's folder or Hub id, where the adapter's config has it wrong.
            include: Globs for more of a folder's files to ship.
            tokenizer: The one that a live model was trained with. It ships unless it is the base's.
            budget: What may be lost to save bytes. By default, nothing.
            check: Prompts on which to compare the reduced adapter with the original.
            canary: Give it only to this share of the fleet, such as "10%".
            of: What the canary has a share of: "receivers", by default, or "requests".
            expires: How long receivers may accept it, such as "12h".
            labels: Signed notes on this version, such as {"step": 120}.
            reason: Why it is published, for the history.
            wait: Return once every receiver that follows the name runs it, within `timeout` seconds.
            timeout: By default, 60.
            progress: Called with each task's name, how much of it is done, and its total.
        """
        request = Request(name, **options)
        if isinstance(source, str) and is_version(source):
            return self._copy(source, request)
        snapshot = self._reader.snapshot(
            source, request.base, request.progress, request.include, request.plain_cast
        )
        snapshot = self._reader.with_tokenizer(snapshot, tokenizer)
        return snapshot.run_once(functools.partial(self._send_now, snapshot, request))

    def submit(
        self,
        source: Source,
        name: str | None = None,
        *,
        tokenizer: Any = None,
        quick_signature: bool = True,
        **options: Any,
    ) -> Future[Published]:
        """Copy an adapter now, and publish it in the background. It takes what `publish` takes.

        A submission that has not begun gives way to a newer one for the same name, and its future
        gives the newer one's result. In a distributed run every rank may call, and with a sharded
        model each must. Rank 0 publishes, and the others' futures give None.

        With `quick_signature`, model.sig holds BLAKE3 digests, which saves a pass of SHA-256. The
        model_signing library verifies those, but its command does not.
        """
        request = Request(name, quick_signature=quick_signature, **options)
        if isinstance(source, str) and is_version(source):
            copy = functools.partial(self._copy, source, request)
            return self._submissions.add(name or source, copy)
        snapshot = self._reader.copy(
            source, request.base, request.progress, request.include, request.plain_cast
        )
        if snapshot is None:
            return left_to_first_rank()
        snapshot = self._reader.with_tokenizer(snapshot, tokenizer)
        name = request.name_for(snapshot)
        job = functools.partial(self._send, snapshot, name, request)
        return self._submissions.add(name, job)

    def export(
        self,
        to: str | os.PathLike[str],
        patterns: str | Iterable[str] = (),
        *,
        verify: bool = False,
        progress: Progress = silent,
    ) -> Exported:
        """Write adapters as static files in a folder or s3://…, or add what is new to those there.

        An export remembers its patterns, and by default has all names. With `verify`, the files
        that are there already are read, and any that has changed is written again.
        """
        from epaup_tx.fleet.export import export

        locator = self._signer.locator
        anchor = anchor_of(locator.invite())
        return export(locator.origin(), anchor, to, check_patterns(patterns), verify, progress)

    def rollback(
        self,
        name: str,
        to: int | None = None,
        *,
        reason: str = "",
        wait: bool = False,
        timeout: float = 60,
    ) -> NameStatus:
        """Go back to version `to`. By default: end the canary, or else go to the last that ran."""
        choose = functools.partial(moves.rolled_back, to=to)
        return self._move(name, choose, reason, wait, timeout)

    def promote(
        self, name: str, *, reason: str = "", wait: bool = False, timeout: float = 60
    ) -> NameStatus:
        """Give the canary to the whole fleet."""
        return self._move(name, moves.promoted, reason, wait, timeout)

    def retire(
        self, name: str, *, reason: str = "", wait: bool = False, timeout: float = 60
    ) -> NameStatus:
        """Take a name out of service everywhere. `rollback` or `publish` brings it back."""
        return self._move(name, moves.retired, reason, wait, timeout)

    def delete(
        self, name: str, *, reason: str = "", wait: bool = False, timeout: float = 60
    ) -> NameStatus:
        """Retire a name, and erase all of its versions, on the transmitter and on receivers."""
        return self._move(name, moves.deleted, reason, wait, timeout)

    def versions(self, name: str) -> list[VersionInfo]:
        """Those that the transmitter keeps, newest first."""
        return moves.list_versions(self._signer, name)

    def pin(self, version: str) -> None:
        """Keep `name@version` from collection."""
        moves.set_pin(self._signer, version, pinned=True)

    def unpin(self, version: str) -> None:
        moves.set_pin(self._signer, version, pinned=False)

    def mark_loaded(self, version: str, is_loaded: bool) -> None:
        """A gateway's own pin on `name@version`, which is apart from the user's."""
        moves.set_pin(self._signer, version, is_loaded, by_gateway=True)

    def _send_now(self, snapshot: Snapshot, request: Request) -> Published:
        name = request.name_for(snapshot)
        self._submissions.finish(name)
        try:
            return self._send(snapshot, name, request)
        finally:
            self._write_last_release(name)

    def _send(self, snapshot: Snapshot, name: str, request: Request) -> Published:
        progress = request.progress
        original = snapshot.finish(progress)
        budget = EXACT if snapshot.is_cast else request.budget
        self._signer.locator.set_up_to_publish()
        with self._signer.session(name, request.timeout) as session:
            session.check_may_sign()
            request.check_default_name(session, original)
            earlier = self._last_releases.load(session, progress)
            previous, grids = (earlier[0].files, earlier[0].grids) if earlier else (None, None)
            adapter = reduce_adapter(original, budget, previous, progress, grids)
            kl = request.check.run(original, adapter, progress) if request.check else None
            try:
                done = self._pack_and_commit(session, adapter, earlier, request)
            except NotFoundError as error:
                log.warning("%s; sending the whole adapter", error.message)
                done = self._pack_and_commit(session, adapter, [], request)
        return dataclasses.replace(
            self._wait(done, request),
            error=adapter.error,
            changes=adapter.changes,
            left_behind=adapter.left_behind,
            kl=kl,
        )

    def _pack_and_commit(
        self, session: Session, adapter: Adapter, earlier: list[Earlier], request: Request
    ) -> Committed:
        from epaup_tx.pack.packer import pack
        from epaup_tx.publishing.shipping import ship

        def code(scratch: Path, outlet: Outlet) -> Packed:
            given = adapter, session.name, earlier, session.key, scratch, request.progress
            return pack(*given, outlet=outlet, quick_signature=request.quick_signature)

        return ship(
            session,
            self._last_releases,
            code,
            earlier,
            request.rollout,
            request.progress,
            has_expansions=bool(adapter.expansions),
        )

    def _wait(self, done: Committed, request: Request) -> Published:
        receivers: tuple[ReceiverInfo, ...] = ()
        if request.wait:
            receivers = wait_for_fleet(
                self._locator.origin(), done.head, done.followers, request.timeout, request.progress
            )
        else:
            warn_of_unreached_canary(done.head, done.followers)
        return describe_commit(done, receivers, time.monotonic() - request.began)

    def _move(
        self,
        name: str,
        choose: Callable[[Session], Target],
        reason: str,
        wait: bool,
        timeout: float,
    ) -> NameStatus:
        self._submissions.finish(name, timeout)
        return moves.move_head(self._signer, name, choose, wait, timeout, reason)

    def _copy(self, source: str, request: Request) -> Published:
        from epaup_tx.publishing.copying import copy_version

        if request.name:
            self._submissions.finish(request.name)
        return self._wait(copy_version(self._signer, self._last_releases, source, request), request)

    def _write_last_release(self, name: str) -> None:
        self._last_releases.write(name)

    # Both import numpy, which a command that only moves a head should not wait for.

    @functools.cached_property
    def _reader(self) -> Reader:
        from epaup_tx.read.reader import Reader

        return Reader()

    @functools.cached_property
    def _last_releases(self) -> LastReleases:
        from epaup_tx.publishing.last_releases import LastReleases

        return LastReleases(self._signer)
