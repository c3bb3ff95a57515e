"""What one name serves now, kept the same in the lease table, `current` and the ledger."""

import asyncio
import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterable

from epaup.errors import EpaupError
from epaup.fetch.fetcher import Fetcher
from epaup.formats.release import Release, parse
from epaup.store import with_head, with_live
from epaup.trust.rules import TrustedHead, claimed_sequence, signer, verify_head
from epaup_proto.v1.release_pb2 import Pointer
from epaup_proto.v1.trust_pb2 import Head, Ledger, Run
from epaup_rx.engines.protocol import StoredRelease
from epaup_rx.slot import Choice, Slot
from epaup_rx.sync.choices import Choices, Judgement
from epaup_rx.sync.shared import Shared, run_on

log = logging.getLogger("epaup.receiver")


class Serving:
    def __init__(self, shared: Shared, name: str, held_at: int | None) -> None:
        self.ledger = shared.store.ledger(name)
        """As it should be. The disk may be behind, or full."""
        self.has_leftovers = True
        """Whether there may be something on disk that nothing uses."""
        self.must_erase = False
        """Whether some of that is forbidden, and so must not wait for a download to end."""
        self.announcing: asyncio.Future[None] | None = None
        """Set while the user's callbacks are being told of a change."""
        self._shared = shared
        self._store = shared.store
        self._slots = shared.slots
        self._name = name
        self._held_at = held_at
        self._saved: Ledger | None = self.ledger
        self._saving = asyncio.Lock()
        self._kept: set[str] = set()
        self._has_looked = False
        self._announced: Slot | None = None

    @property
    def current(self) -> Slot | None:
        return self._slots.current(self._name)

    @property
    def version(self) -> int:
        """Zero if nothing is serving."""
        return self.current.release.version if self.current else 0

    @property
    def has_run(self) -> bool:
        return self.current is not None or self.ledger.live.HasField("release")

    @property
    def is_linked(self) -> bool:
        return self.current is not None and self.current.pointer == self.ledger.live.release

    @property
    def is_stored(self) -> bool:
        return self._saved is None or bool(self._saved.floors)

    @property
    def may_restore(self) -> bool:
        """Whether the ledger names a release that has yet to be looked for."""
        runs = (self.ledger.live, self.ledger.previous)
        return not self._has_looked and any(run.HasField("release") for run in runs)

    def held_version(self, judgement: Judgement) -> list[Choice]:
        """The version that `--follow NAME@V` asks for, if it can be found with no transmitter."""
        head, live = judgement.accepted, self.ledger.live
        if head and self._held_at and (pointer := head.vouches_for(self._held_at)):
            return [Choice(head, pointer)]
        if head and live.release.version == self._held_at:
            return list(filter(None, [judgement.vouch(_choice_of(live), by_number=True)]))
        return []

    def obey(self, judgement: Judgement, best: Choice | None) -> None:
        """Stop whatever the head or the keyring no longer allows, and go back to `best` if that
        is at hand. It waits for nothing, and needs no room on the disk.
        """
        head = judgement.binding
        if head and head.envelope not in self.ledger.floors:
            # What was refused or half fetched before a deletion is in no list.
            earlier = max(map(claimed_sequence, self.ledger.floors), default=math.inf)
            self.must_erase |= earlier < head.body.deleted_at
            self.ledger = with_head(self.ledger, head)
        is_at_hand = best and self._store.is_untouched(self._name, best.pointer.release)
        is_held = self._held_at is not None
        forbidden = self._slots.obey(
            self._name, judgement, is_held, best.pointer if best and is_at_hand else None
        )
        runs = {}
        for role, run in (("live", self.ledger.live), ("previous", self.ledger.previous)):
            if not run.HasField("release"):
                continue
            allowed = judgement.vouch(_choice_of(run), by_number=is_held)
            if allowed:
                runs[role] = Run(head=allowed.head.envelope, release=run.release)
            else:
                forbidden.append(run.release)
        self.ledger = Ledger(floors=self.ledger.floors, **runs)
        for pointer in forbidden:
            # Without its record, a restart cannot bring it back, whatever the ledger says.
            (self._store.state(self._name) / pointer.record).unlink(missing_ok=True)
        if forbidden or self.must_erase:
            self.has_leftovers = self.must_erase = True

    async def restore(self, choices: Choices) -> None:
        """If nothing is serving, as after a start or damage on disk, serve the last good version."""
        runs = [self.ledger.live]
        # Once the newest head's key is revoked, no older version returns unbidden.
        if self.ledger.live.HasField("release") or choices.head:
            runs.append(self.ledger.previous)
        for run in runs:
            is_wanted = self._held_at in (None, run.release.version) and run.HasField("release")
            if self.current or not is_wanted or choices.refusal(run.release):
                continue
            release = await self.find_on_disk(run.release)
            if release and run in (self.ledger.live, self.ledger.previous):
                assert self._shared.keyring
                head = verify_head(self._shared.keyring, self._name, run.head)
                slot = self._slots.propose(self.new_slot(release, Choice(head, run.release)))
                slot.is_flushed = True
                self._slots.load_if_there_is_room(slot)
                self._slots.switch(slot)
        self._has_looked = True

    async def find_on_disk(self, pointer: Pointer) -> Release | None:
        release = self._store.release(self._name, pointer)
        if release is None:
            return None
        is_intact = await run_on(self._shared.disk, self._store.is_intact, release)
        return release if is_intact else None

    def new_slot(self, release: Release, choice: Choice) -> Slot:
        stored = StoredRelease(
            release.name,
            release.version,
            release.digest,
            release.manifest.base,
            self._store.folder(release.name, release.digest),
            self._store.derived(release.name, release.digest),
            dict(sorted(release.record.labels.items())),
        )
        return Slot(stored, release.pointer, choice.head)

    def link(self) -> None:
        """Point `current` at the live release, once that would last through a power cut."""
        slot = self.current
        if slot and slot.is_flushed:
            self._store.point(self._name, slot.release.digest)
            self.ledger = with_live(self.ledger, slot.head, slot.pointer)
        elif self._is_gone or self._store.current(self._name) != self.ledger.live.release.release:
            self._store.point(self._name, None)

    def flush(self) -> None:
        """It blocks."""
        slot = self.current
        if slot and not slot.is_flushed:
            self._store.flush(self._name, slot.pointer)
            slot.is_flushed = True

    async def save(self) -> None:
        async with self._saving:
            ledger = self.ledger
            if ledger != self._saved:
                await run_on(self._shared.disk, self._store.write_ledger, self._name, ledger)
                self._saved = ledger

    def finish(self) -> None:
        """As the receiver stops: leave on disk what it was serving."""
        with contextlib.suppress(OSError):
            self.flush()
            self.link()
            if self.ledger != self._saved and self.has_run:
                self._store.write_ledger(self._name, self.ledger)

    async def collect(self, also_keep: Iterable[Pointer], *, is_fetching: bool) -> None:
        """Delete what is no longer used, but for what another process still holds."""
        runs = (self.ledger.live.release, self.ledger.previous.release)
        keep = [*self._slots.needed(self._name), *runs, *also_keep]
        if self._announced:
            keep.append(self._announced.pointer)
        kept = {pointer.record for pointer in keep}
        if self.has_leftovers or self._kept - kept:
            self.has_leftovers, self.must_erase = True, False
            work = functools.partial(self._store.keep_only, keep_staging=is_fetching)
            self.has_leftovers = not await run_on(self._shared.disk, work, self._name, keep)
        self._kept = kept

    def forget_runs(self, *, but_the_live: bool = False) -> None:
        """Take versions out of service and off the ledger, so that their files can go."""
        live = {self.current, self._slots.canary(self._name)} if but_the_live else set()
        self._slots.withdraw(set(self._slots.usable(self._name)) - live)
        self._slots.tidy(self._name)
        run = self.ledger.live if but_the_live and self.has_run else None
        self.ledger = Ledger(floors=self.ledger.floors, live=run)
        self.has_leftovers = True
        self.link()

    async def leave_no_trace(self) -> None:
        async with self._saving:
            await run_on(self._shared.disk, self._store.forget, self._name)
            self._saved = Ledger()

    def is_touched(self) -> bool:
        """From any thread: whether something on disk is not as it was left."""
        slots = self._slots.usable(self._name)
        if not all(self._store.is_untouched(self._name, slot.release.digest) for slot in slots):
            return True
        saved = self._saved or Ledger()
        is_linked = self.current is not None and self.current.pointer == saved.live.release
        return is_linked and not self._store.has_state(self._name, saved.live.release)

    async def mend(self) -> None:
        """Hash what has been touched, and have the ledger written again."""
        self._saved = None
        for slot in self._slots.usable(self._name):
            if not await run_on(self._shared.network, self._is_intact, slot):
                log.warning("%s is damaged on disk, and will be fetched again", slot.release.label)
                self._slots.withdraw([slot], damaged=True)
                if self._store.current(self._name) == slot.release.digest:
                    self._store.point(self._name, None)

    def announce(self, then: Callable[[], None]) -> None:
        """Tell the user's callbacks of a change, once `current` shows it."""
        announced, slot = self._shared.announced, self.current
        if self.announcing or announced.get(self._name, 0) == self.version:
            return
        if not (self.is_linked or self._is_gone):
            return
        announced[self._name] = self.version
        if slot is None:
            del announced[self._name]

        def end(_: object) -> None:
            self.announcing = self._announced = None
            then()

        if self._shared.callbacks:
            self._announced = slot
            job = self._shared.announcers.submit(self._call_back, slot.release if slot else None)
            self.announcing = asyncio.wrap_future(job)
            self.announcing.add_done_callback(end)

    @property
    def _is_gone(self) -> bool:
        """What is on disk and has yet to be restored has not gone."""
        return self.current is None and (self._has_looked or not self.has_run)

    def _is_intact(self, slot: Slot) -> bool:
        release = self._store.release(self._name, slot.pointer)
        if release:
            return self._store.is_intact(release)
        if not self._store.is_untouched(self._name, slot.release.digest):
            return False
        # Without its record, it could not be served after a restart. The next check tries again.
        with contextlib.suppress(EpaupError, OSError):
            fetcher = Fetcher(self._shared.origin, self._store, self._name)
            self._store.remember(fetcher.read_record(slot.pointer))
        return True

    def _call_back(self, release: StoredRelease | None) -> None:
        for callback in list(self._shared.callbacks):
            try:
                callback(self._name, release)
            except Exception:
                log.exception("a callback for %s failed", self._name)


def _choice_of(run: Run) -> Choice:
    """Unverified: only to see whether it is still allowed."""
    head = TrustedHead(parse(Head, run.head.payload), run.head, signer(run.head))
    return Choice(head, run.release)
