"""The trainer's side of the SDK."""

from __future__ import annotations

import contextlib
import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from epaup import disk
from epaup.client import HISTORY_DEPTH, find_version, verified_heads
from epaup.errors import ConflictError, CorruptError, InputError, NotFoundError
from epaup.names import check_name, digest_of, fit_name
from epaup.progress import Progress, silent
from epaup.release import Release, blob_size, open_release, source_of
from epaup.status import NameStatus, ReceiverInfo, describe_head
from epaup.store import Store
from epaup.trust import TrustedHead
from epaup_proto.v1.release_pb2 import Pointer
from epaup_tx.factor import EXACT, Budget, factor
from epaup_tx.signer import Signer
from epaup_tx.tip import Aim, Tip, aim_at, rollback_target
from epaup_tx.units import parse_duration, parse_share
from epaup_tx.waiting import wait_for_fleet

if TYPE_CHECKING:
    from epaup_tx.adapter import Adapter
    from epaup_tx.adapters import Source
    from epaup_tx.check import Check
    from epaup_tx.pack import Earlier, Packed

log = logging.getLogger("epaup.publisher")

_RACES = 100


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


@dataclass(frozen=True)
class _Committed:
    head: TrustedHead
    release: Release
    followers: list[str]
    unchanged: bool


class Publisher(Signer):
    """Publishes adapters and moves their heads. It is also a `Client`.

    With no invite it uses the transmitter in `home`, running or not, and sets one up if need be.
    `key` is the publisher's private key: by default EPAUP_KEY, or else the home's.
    """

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
        from epaup_tx.adapters import read_adapter

        began = time.monotonic()
        share = None if canary is None else parse_share(canary)
        lifetime = None if expires is None else parse_duration(expires)
        name = name if name is None else check_name(name)
        original = read_adapter(source, base, progress)
        name = name or fit_name(original.label)
        if not self._given:
            self._home.ensure_set_up()
        with self._signing(name) as store:
            tip = self._tip(store, name)
            tip.sign(tip.aim, self._key)  # A key that may not sign fails before any work is done.
            earlier = self._earlier(store, tip, progress)
            adapter = factor(original, budget, earlier[0][1] if earlier else None, progress)
            kl = check.run(original, adapter, progress) if check else None
            done = self._ship(
                store, tip, adapter, earlier, lambda t, p: aim_at(t, p, share, lifetime), progress
            )
        receivers = (
            wait_for_fleet(self._origin(), done.head, done.followers, timeout, progress)
            if wait
            else ()
        )
        return _published(adapter, done, kl, receivers, time.monotonic() - began)

    def rollback(
        self, name: str, to: int | None = None, *, wait: bool = False, timeout: float = 60
    ) -> NameStatus:
        """Go back to version `to`. By default: end the canary, or else go to the version before."""

        def aim(tip: Tip) -> Aim:
            history = self._origin().history(name, HISTORY_DEPTH)
            if to is None:
                target = rollback_target(tip, verified_heads(tip.keyring, history, name))
            else:
                target = find_version(tip.keyring, history, name, to)[1]
            return Aim(target, lifetime=tip.aim.lifetime)

        return self._move(name, aim, wait, timeout)

    def promote(self, name: str, *, wait: bool = False, timeout: float = 60) -> NameStatus:
        """Give the canary to the whole fleet."""

        def aim(tip: Tip) -> Aim:
            if tip.aim.canary is None:
                raise InputError(
                    f"{name!r} has no canary to promote", "publish one with --canary 10%"
                )
            return Aim(tip.aim.canary, lifetime=tip.aim.lifetime)

        return self._move(name, aim, wait, timeout)

    def retire(self, name: str, *, wait: bool = False, timeout: float = 60) -> NameStatus:
        """Take a name out of service everywhere. `rollback` or `publish` brings it back."""
        return self._move(name, lambda tip: Aim(None), wait, timeout)

    def _move(self, name: str, aim: Callable[[Tip], Aim], wait: bool, timeout: float) -> NameStatus:
        """Sign one head. If another got there first, the choice may no longer hold, so this fails."""
        with self._signing(check_name(name)) as store:
            tip = self._tip(store, name)
            if not tip.previous:
                raise NotFoundError(f"nothing is published as {name!r}", "see `epaup-tx list`")
            head = tip.sign(aim(tip), self._key)
            followers = self._commit(store, tip, head)
            store.collect(name, head.pointers)
        receivers = wait_for_fleet(self._origin(), head, followers, timeout, silent) if wait else ()
        return NameStatus(**vars(describe_head(tip.keyring, head)), receivers=receivers)

    def _earlier(self, store: Store, tip: Tip, progress: Progress) -> list[Earlier]:
        """The releases that receivers hold, fetched if they were published from elsewhere."""
        from epaup.fetch import Fetch

        earlier = []
        for pointer in tip.head.pointers if tip.head else []:
            with contextlib.suppress(CorruptError, NotFoundError):
                release = Fetch(self._origin(), store, tip.name, progress=progress).run(pointer)
                earlier.append((release, store.folder(tip.name, release.digest)))
        return earlier

    def _ship(
        self,
        store: Store,
        tip: Tip,
        adapter: Adapter,
        earlier: list[Earlier],
        aim: Callable[[Tip, Pointer], Aim],
        progress: Progress,
    ) -> _Committed:
        from epaup_tx.pack import pack

        def attempt(sources: list[Earlier]) -> _Committed:
            with disk.scratch_folder(store.state(tip.name)) as scratch:
                packed = pack(adapter, tip.name, sources, self._key, scratch, progress)
                done = self._release(
                    store, tip, packed, [release for release, _ in sources], aim, progress
                )
                store.install(done.release, packed.folder)
                store.remember(done.release)
                store.collect(tip.name, done.head.pointers)
                return done

        try:
            return attempt(earlier)
        except NotFoundError as error:
            log.warning("%s; sending the whole adapter", error.message)
            return attempt([])

    def _release(
        self,
        store: Store,
        tip: Tip,
        packed: Packed,
        known: list[Release],
        aim: Callable[[Tip, Pointer], Aim],
        progress: Progress,
    ) -> _Committed:
        """Upload and commit. A lost race costs only a new signature, since the deltas still hold."""
        same = next((release for release in known if release.digest == packed.digest), None)
        record = b"" if same else packed.record.SerializeToString()
        fresh = Pointer(release=packed.digest, record=digest_of(record))
        aim(tip, fresh)  # Fails now, and not after the upload, if it is going to.
        for place, blob in enumerate([] if same else packed.blobs):
            progress("uploading", place, len(packed.blobs))
            self._upload(tip.name, packed.record.recipes[place], blob)
        for _ in range(_RACES):
            fresh.version = tip.next_sequence
            release = same or open_release(tip.name, fresh, record)
            wanted = aim(tip, release.pointer)
            kept = tip.head if wanted == tip.aim and not wanted.lifetime else None
            head = kept or tip.sign(wanted, self._key)
            try:
                if same and tip.head and not kept:
                    self._commit(store, tip, tip.head)  # Fails if its bytes have been damaged.
                sent = record if release.pointer in head.pointers else b""
                return _Committed(head, release, self._commit(store, tip, head, sent), bool(kept))
            except ConflictError:
                time.sleep(random.uniform(0, 0.05))
                tip = self._tip(store, tip.name)
        raise ConflictError(f"{tip.name!r} changed {_RACES} times during this publish", "try again")


def _published(
    adapter: Adapter,
    done: _Committed,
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
