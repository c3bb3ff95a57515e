"""The trainer's side of the SDK.

`publish` reads the source into an adapter, and opens a signing session on its name. It reduces
the adapter if a budget allows, packs it as deltas from what receivers hold, and commits a signed
head that names it. Then it may wait for the receivers to run it.

Threads: any thread may call. Calls on one name take turns, across processes too.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from epaup.client import Client
from epaup.errors import CorruptError, NotFoundError
from epaup.formats.release import blob_size, source_of
from epaup.names import check_name, fit_name
from epaup.status import NameStatus, ReceiverInfo
from epaup.system import disk
from epaup.system.progress import Progress, silent
from epaup.trust.invite import InviteSource, given_invite
from epaup_tx.fleet.locator import HomeLocator
from epaup_tx.heads import moves
from epaup_tx.heads.commit import Committed, Rollout, commit_release
from epaup_tx.heads.session import Session, Signer
from epaup_tx.heads.units import parse_duration, parse_share
from epaup_tx.heads.waiting import wait_for_fleet
from epaup_tx.reduce.budget import EXACT, Budget
from epaup_tx.reduce.reducer import reduce_adapter

if TYPE_CHECKING:
    from epaup_tx.pack.packer import Earlier
    from epaup_tx.read.adapter import Adapter
    from epaup_tx.read.reader import Source
    from epaup_tx.reduce.check import Check

log = logging.getLogger("epaup.publisher")


@dataclass(frozen=True)
class Published:
    name: str
    version: int
    digest: str
    size_bytes: int
    wire_bytes: int
    """What a receiver that holds the stable version fetches."""
    recipes: dict[str, int]
    """The bytes of each way to get it: full, delta or expand."""
    error: float
    """Relative Frobenius error of the update that ships, against the one given."""
    changes: tuple[str, ...]
    left_behind: tuple[str, ...]
    kl: float | None
    """The divergence that `check` measured."""
    unchanged: bool
    """The name already had this content, so nothing was published."""
    canary_share: float
    followers: int
    receivers: tuple[ReceiverInfo, ...]
    """With `wait`, each follower as it arrived."""
    seconds: float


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
        super().__init__(_locator=self._signer.locator)

    def publish(
        self,
        source: Source,
        name: str | None = None,
        *,
        base: str | None = None,
        budget: Budget = EXACT,
        check: Check | None = None,
        canary: str | float | None = None,
        expires: str | float | None = None,
        wait: bool = False,
        timeout: float = 60,
        progress: Progress = silent,
    ) -> Published:
        """Sign an adapter and make it the name's next version.

        Args:
            source: A folder, a Hub id, a live PEFT or E-PAUP model, or tensors with their config.
            name: By default, made from the source's own.
            base: The base model's folder or Hub id, where the adapter's config has it wrong.
            budget: What may be lost to save bytes. By default, nothing.
            check: Prompts on which to compare the reduced adapter with the original.
            canary: Give it only to this share of the fleet, such as "10%".
            expires: How long receivers may accept it, such as "12h".
            wait: Return once every receiver that follows the name runs it, within `timeout` seconds.
        """
        from epaup_tx.read.reader import read_adapter

        began = time.monotonic()
        rollout = Rollout(
            canary_share=None if canary is None else parse_share(canary),
            lifetime=None if expires is None else parse_duration(expires),
        )
        if name is not None:
            check_name(name)
        original = read_adapter(source, base, progress)
        self._signer.locator.set_up()
        with self._signer.session(name or fit_name(original.label)) as session:
            session.sign(session.current.target)  # A key that may not sign fails before any work.
            earlier = _earlier_releases(session, progress)
            adapter = reduce_adapter(original, budget, earlier[0][1] if earlier else None, progress)
            kl = check.run(original, adapter, progress) if check else None
            try:
                done = _pack_and_commit(session, adapter, earlier, rollout, progress)
            except NotFoundError as error:
                log.warning("%s; sending the whole adapter", error.message)
                done = _pack_and_commit(session, adapter, [], rollout, progress)
        receivers: tuple[ReceiverInfo, ...] = ()
        if wait:
            origin = self._locator.origin()
            receivers = wait_for_fleet(origin, done.head, done.followers, timeout, progress)
        return _published(adapter, done, kl, receivers, time.monotonic() - began)

    def rollback(
        self, name: str, to: int | None = None, *, wait: bool = False, timeout: float = 60
    ) -> NameStatus:
        """Go back to version `to`. By default: end the canary, or else go to the version before."""
        choose = functools.partial(moves.rolled_back, to=to)
        return moves.move_head(self._signer, name, choose, wait, timeout)

    def promote(self, name: str, *, wait: bool = False, timeout: float = 60) -> NameStatus:
        """Give the canary to the whole fleet."""
        return moves.move_head(self._signer, name, moves.promoted, wait, timeout)

    def retire(self, name: str, *, wait: bool = False, timeout: float = 60) -> NameStatus:
        """Take a name out of service everywhere. `rollback` or `publish` brings it back."""
        return moves.move_head(self._signer, name, moves.retired, wait, timeout)


def _earlier_releases(session: Session, progress: Progress) -> list[Earlier]:
    """The releases that receivers hold, fetched if they were published from elsewhere."""
    from epaup.fetch.fetcher import Fetcher

    head, store = session.current.head, session.store
    earlier = []
    for pointer in head.pointers if head else []:
        fetcher = Fetcher(session.locator.origin(), store, session.name, progress=progress)
        with contextlib.suppress(CorruptError, NotFoundError):
            release = fetcher.run(pointer)
            earlier.append((release, store.folder(session.name, release.digest)))
    return earlier


def _pack_and_commit(
    session: Session, adapter: Adapter, earlier: list[Earlier], rollout: Rollout, progress: Progress
) -> Committed:
    from epaup_tx.pack.packer import pack

    name, store = session.name, session.store
    with disk.scratch_folder(store.state(name)) as scratch:
        packed = pack(adapter, name, earlier, session.key, scratch, progress)
        known = [release for release, _ in earlier]
        done = commit_release(session, packed, known, rollout, progress)
        # The next publish codes its delta from this copy.
        store.install(done.release, packed.folder)
        store.remember(done.release)
        store.collect(name, done.head.pointers)
    return done


def _published(
    adapter: Adapter,
    done: Committed,
    kl: float | None,
    receivers: tuple[ReceiverInfo, ...],
    seconds: float,
) -> Published:
    release, sizes = done.release, dict[str, int]()
    for recipe in release.record.recipes:
        kind = "expand" if recipe.embedding else "full" if source_of(recipe) is None else "delta"
        sizes.setdefault(kind, blob_size(recipe))
    cheapest = min(size for kind, size in sizes.items() if kind != "expand")
    return Published(
        name=release.name,
        version=release.version,
        digest=release.digest,
        size_bytes=release.size,
        wire_bytes=0 if done.unchanged else cheapest + len(release.encoded),
        recipes=sizes,
        error=adapter.error,
        changes=adapter.changes,
        left_behind=adapter.left_behind,
        kl=kl,
        unchanged=done.unchanged,
        canary_share=done.head.body.canary_share,
        followers=len(done.followers),
        receivers=receivers,
        seconds=round(seconds, 3),
    )
