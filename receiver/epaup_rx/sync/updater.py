"""Bringing one name to what its newest head says.

`wake` does at once all that needs no bytes: it judges the head, and stops what that withdraws.
The rest is one coroutine, `_bring_up_to_date`, which exists only while the name has work. A
delivery that has begun is finished before a newer version is aimed at, or on a thin link none
would ever go live. A head that withdraws it cancels it.
"""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Coroutine, Sequence

from epaup.errors import EpaupError, NotFoundError, RefusedError, TrustError, explain
from epaup.fetch.fetcher import Fetcher
from epaup.formats.release import Release
from epaup.system.progress import format_bytes
from epaup.system.retry import backoff
from epaup.transport.connection import LinkError
from epaup_proto.v1.transmitter_pb2 import Version
from epaup_proto.v1.trust_pb2 import Envelope
from epaup_rx.engines.protocol import BaseChecker
from epaup_rx.slot import Choice
from epaup_rx.sync.choices import Choices, Judgement
from epaup_rx.sync.serving import Serving
from epaup_rx.sync.shared import Link, Need, Shared, run_on
from epaup_rx.sync.space import NoRoomError, Space
from epaup_rx.sync.standing import Standing

log = logging.getLogger("epaup.receiver")

_RETRY_SECONDS = 5
_SLOW_RETRY_SECONDS = 60
_BORROWED_SECONDS = 2


class Updater:
    """Only the event loop's thread calls it."""

    def __init__(
        self,
        shared: Shared,
        space: Space,
        name: str,
        held_at: int | None,
        on_progress: Callable[["Updater"], None],
    ) -> None:
        self.name = name
        self.offered: Envelope | None = None
        """The head, unchecked, as the transmitter last gave it."""
        self.record_at_hand = b""
        """The unverified record that came with it."""
        self.serving = Serving(shared, name, held_at)
        self.standing = Standing(shared, self.serving, name, held_at)
        self._shared = shared
        self._slots = shared.slots
        self._space = space
        self._held_at = held_at
        self._on_progress = on_progress
        self._judgement: Judgement | None = None
        self._task: asyncio.Task[None] | None = None
        self._side_tasks: dict[object, asyncio.Task[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._turn = asyncio.Lock()  # At the name's files.
        self._woken = asyncio.Event()
        self._is_due = False
        self._is_suspect = False
        self._is_in_line = False
        self._retry_at = -math.inf

    @property
    def is_busy(self) -> bool:
        return bool(self._task or self._side_tasks or self.serving.announcing)

    @property
    def _leaves_no_trace(self) -> bool:
        """An evicted name's ledger stays only if an older head could do harm."""
        head = self._judgement.binding if self._judgement else None
        is_harmless = head is None or not (
            head.body.withdrawn or head.body.deleted_at or head.body.retired_at
        )
        return self.standing.is_evicted and is_harmless

    def wake(self, need: Need = Need.NONE) -> None:
        if self._shared.is_stopping:
            return
        self.standing.raise_need(need)
        if self._shared.keyring:
            try:
                self._obey_newest_head()
            except Exception as error:
                self._fail(error)
            if self._is_in_line and self._slots.is_requested(self.name):
                self._interrupt()  # A request does not queue behind other names' downloads.
            self._is_due = True
            self._woken.set()
            self._task = self._task or asyncio.create_task(self._run())
        self._tell()

    def try_again(self, *, forgive: bool = False) -> None:
        """The transmitter or the engine is back. That may have been restarted with other settings."""
        self._retry_at = -math.inf
        if forgive:
            self.standing.choices.forgive()
        self.wake()

    def mend(self) -> None:
        """Something on disk has been touched."""
        self._is_suspect = True
        if self.standing.aim:
            self._interrupt()
        self.wake()

    def evict(self) -> bool:
        """Start to take the name off the disk, unless it is in use or has a version on its way."""
        return not self.standing.is_delivering and self._leave()

    def _leave(self) -> bool:
        if not self._slots.evict(self.name):
            return False
        self.serving.forget_runs()
        self.standing.evict()
        self.wake()
        return True

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    # What needs no bytes.

    def _obey_newest_head(self) -> None:
        keyring, judgement, standing = self._shared.keyring, self._judgement, self.standing
        assert keyring
        if not judgement or (judgement.offered, judgement.keyring) != (self.offered, keyring):
            judgement = Judgement(self.name, keyring, self.offered, self.serving.ledger)
            self._judgement = standing.judgement = judgement
            standing.is_behind = True
        if standing.is_behind and not self._must_finish_first(judgement):
            self._take_up(judgement)
        current = self.serving.current
        for slot in (current, self._slots.canary(self.name)):
            if slot and isinstance(slot.failure, RefusedError):
                standing.choices.refuse(slot.pointer, slot.failure)
                self._slots.withdraw([slot])
        self.serving.obey(judgement, next(iter(standing.choices.open), None))
        self.serving.link()

    def _must_finish_first(self, judgement: Judgement) -> bool:
        aim, head = self.standing.aim, judgement.accepted
        if aim is None or head is None or self._held_at or not judgement.vouch(aim):
            return False
        assigned = head.assigned(self._shared.receiver_id)
        return bool(assigned and self.serving.version <= aim.pointer.version < assigned.version)

    def _take_up(self, judgement: Judgement) -> None:
        standing, head = self.standing, judgement.accepted
        standing.is_behind = False
        if head is None or self._held_at:
            standing.choices = Choices(head, self.serving.held_version(judgement))
        else:
            standing.choices = Choices.of(head, self._shared.receiver_id, standing.choices)
        self._retry_at = -math.inf
        aim = standing.aim
        standing.aim = next((c for c in standing.choices.wanted if _same(c, aim)), None)
        if standing.aim is None:
            standing.fetched_bytes = 0
            if aim:
                self._interrupt()

    def _interrupt(self) -> None:
        """The next coroutine waits for its turn until this one has wound up."""
        if self._task:
            self._task.cancel()
            self._task = None
        self._is_in_line = False
        self._slots.drop_candidate(self.name)

    # The rest.

    async def _run(self) -> None:
        while self._is_due:
            self._is_due = False
            async with self._turn:
                for step in (self._bring_up_to_date, self._settle):
                    try:
                        await step()
                    except Exception as error:
                        self._fail(error)
            if self._judgement and self.standing.is_behind:
                self.wake()
        self._task = None
        self._set_timer()
        self._tell()

    async def _bring_up_to_date(self) -> None:
        standing = self.standing
        if self._is_suspect:
            await self.serving.mend()
            self._is_suspect = False
        if standing.need is Need.NONE:
            return
        await self.serving.restore(standing.choices)
        self.serving.link()
        if self.serving.must_erase:
            await self._settle()
        self._tell()
        if time.monotonic() < self._retry_at:
            return
        if standing.choices.must_look_further:
            await self._look_further()
        choice = standing.aim = standing.aim or standing.next_choice()
        if choice is None:
            if standing.choices.head:
                self._shared.drafts.drop(self.name, up_to=standing.choices.head.body.sequence)
            standing.recover()
            return
        self._is_due = True
        try:
            await self._deliver(choice)
        except (RefusedError, TrustError) as error:
            standing.choices.refuse(choice.pointer, error)
        except NoRoomError:
            standing.aim = None
            if not self._leave():
                standing.raise_need(Need.NOW)
        except Exception as error:
            if isinstance(error, LinkError) and standing.has_asked_for_weights:
                raise  # The aim stands, and the download resumes.
            standing.aim = None
            standing.choices.note_failure(choice.pointer)
            if not (standing.is_behind and isinstance(error, NotFoundError)):  # Collected since.
                raise
        standing.aim = None

    async def _deliver(self, choice: Choice) -> None:
        """Download, load and switch."""
        serving, slots, began = self.serving, self._slots, time.monotonic()
        async with contextlib.AsyncExitStack() as stack:
            release = await serving.find_on_disk(choice.pointer)
            if release is None:
                self._on_the_side("save", self._save_head)  # While the download runs.
                self._tell()
                if serving.announcing:  # Or a slow callback would miss versions.
                    await asyncio.shield(serving.announcing)
                release = await self._download(choice, stack, self.standing.need)
            if release.version > serving.version:
                await serving.save()  # So that no crash lets an older head back in.
            flushing = self._shared.disk.submit(self._shared.store.flush, self.name, choice.pointer)
            slot = slots.propose(serving.new_slot(release, self.standing.aim or choice))
            try:
                if self.standing.need > Need.SPARE or slots.has_room():
                    slots.load(slot, urgent=bool(serving.version) or slots.is_requested(self.name))
                    self._tell()
                while slot.must_load:
                    if slot.failure:
                        raise slot.failure
                    self._woken.clear()
                    await self._woken.wait()
            except Exception:
                slots.drop_candidate(self.name)
                raise
            slots.switch(slot, as_canary=_same(self.standing.choices.canary, choice))
            self._tell()
            self._shared.drafts.expect_step(release)
            fetched, seconds = format_bytes(self.standing.fetched_bytes), time.monotonic() - began
            level = logging.DEBUG if self.standing.is_quiet else logging.INFO
            log.log(level, "%s is live: %s in %.2f s", slot.release.label, fetched, seconds)
            with contextlib.suppress(OSError):  # `_settle` tries again.
                await asyncio.wrap_future(flushing)
                slot.is_flushed = True
            self.standing.recover()
            await self._settle()

    async def _download(
        self, choice: Choice, room: contextlib.AsyncExitStack, need: Need
    ) -> Release:
        """The room that it takes on disk stays reserved in `room`."""
        shared, standing, engine = self._shared, self.standing, self._shared.engine
        fetcher = Fetcher(
            shared.origin,
            shared.store,
            self.name,
            record=self.record_at_hand,
            embedding=engine.embedding if engine else lambda: None,
            drafts=shared.drafts,
        )
        self.record_at_hand = b""
        doubts_base = not self.serving.has_run or standing.choices.refusals()

        def read_record() -> Release:
            release = fetcher.read_record(choice.pointer)
            if doubts_base and isinstance(engine, BaseChecker):
                engine.check_base(release.manifest.base)
            return release

        standing.has_asked_for_weights = False
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(standing.count, fetcher)
            if not self._slots.is_requested(self.name):
                self._is_in_line = True
                lanes = shared.later_lanes if self.serving.has_run else shared.first_lanes
                await stack.enter_async_context(lanes)
                self._is_in_line = False
            release = await run_on(shared.network, read_record, stop=fetcher.cancel)
            await room.enter_async_context(self._space.reserving(release, need, self._shed))
            standing.has_asked_for_weights = self.serving.has_leftovers = True
            return await run_on(shared.network, fetcher.run, choice.pointer, stop=fetcher.cancel)

    async def _shed(self, even_the_live: bool) -> None:
        self.serving.forget_runs(but_the_live=not even_the_live)
        self._tell()
        await self.serving.collect([], is_fetching=True)

    async def _look_further(self) -> None:
        """For a version that the head does not name: one that it is held at, or else one that ran."""
        choices, judgement, held_at = self.standing.choices, self._judgement, self._held_at
        assert judgement and choices.head
        if held_at and held_at > choices.head.body.sequence:
            problem = f"{self.name!r} has no version {held_at} yet"
            raise NotFoundError(problem, "publish it, or mend --follow")
        kept = await self._kept_versions()
        if held_at:
            choices.add(judgement.signed((v for v in kept if v.version == held_at), by_number=True))
            if not choices.ranked:
                raise NotFoundError(
                    f"{self.name}@{held_at} has been collected or withdrawn, or its key is revoked",
                    f"see `epaup-tx history {self.name}`, and mend --follow",
                )
        else:
            good = [v for v in kept if v.ran and v.standing and not v.retired]
            no_older = [v for v in good if v.version >= self.serving.version]
            choices.add(judgement.signed(no_older, by_number=False))
        choices.may_have_more = False

    async def _settle(self) -> None:
        """Link `current`, say how things stand, write the ledger, and delete what nothing uses."""
        serving, standing = self.serving, self.standing
        if serving.current and not serving.current.is_flushed:
            await run_on(self._shared.disk, serving.flush)
        serving.link()
        self._tell()
        self._slots.tidy(self.name)
        try:
            if (serving.is_stored or not standing.is_quiet) and not self._leaves_no_trace:
                await serving.save()
        finally:
            await self._collect()

    async def _collect(self) -> None:
        serving, standing = self.serving, self.standing
        wanted = not standing.is_evicted and standing.next_choice()
        is_on_disk = wanted and wanted.pointer.release in self._shared.store.held(self.name)
        if wanted and standing.failure and not is_on_disk and not serving.must_erase:
            return  # The next attempt carries on from what is there.
        # A release that is refused, or has yet to load, is the next delta's source.
        unserved = [] if standing.is_evicted else standing.choices.ranked
        if unserved and standing.serves(unserved[0]):
            unserved = []
        await serving.collect([choice.pointer for choice in unserved], is_fetching=bool(wanted))
        if self._leaves_no_trace and not (serving.has_leftovers or self._slots.needed(self.name)):
            await serving.leave_no_trace()
        await self._space.measure(self.name)

    async def _fetch_pinned(self, version: int) -> None:
        """Answer those who ask for a version that has passed."""
        fault = None
        try:
            choice = await self._find_pinned(version)
            if choice:
                async with self._turn, contextlib.AsyncExitStack() as room:
                    release = await self.serving.find_on_disk(choice.pointer)
                    release = release or await self._download(choice, room, Need.NOW)
                    assert self._judgement
                    if allowed := self._judgement.vouch(choice, by_number=True):
                        self._slots.add_pinned(self.serving.new_slot(release, allowed))
                    await self._space.measure(self.name)
                self.wake()
        except Exception as error:
            fault = explain(error).with_traceback(None)
        self._slots.answer(self.name, version, fault)

    async def _find_pinned(self, version: int) -> Choice | None:
        judgement, shared = self._judgement, self._shared
        is_out = self._held_at or version in self.standing.choices.refusals()
        if is_out or shared.link is not Link.UP or not judgement or not judgement.accepted:
            return None
        if judgement.forbids(version, by_number=True):
            return None
        kept = await self._kept_versions()
        pinned = [v for v in kept if v.version == version and (v.pinned or v.loaded)]
        return next(iter(judgement.signed(pinned, by_number=True)), None)

    async def _kept_versions(self) -> Sequence[Version]:
        asking = self._shared.network.submit(self._shared.origin.versions, self.name)
        return (await asyncio.wrap_future(asking)).versions

    async def _save_head(self) -> None:
        with contextlib.suppress(OSError):  # `_settle` tries again, and says so.
            await self.serving.save()

    def _on_the_side(self, key: object, work: Callable[[], Coroutine[None, None, None]]) -> None:
        def end(task: asyncio.Task[None]) -> None:
            del self._side_tasks[key]
            self._on_progress(self)

        if key not in self._side_tasks:
            self._side_tasks[key] = asyncio.create_task(work())
            self._side_tasks[key].add_done_callback(end)

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, EpaupError | OSError | MemoryError):
            log.error("updating %s failed", self.name, exc_info=error)
        standing, shared = self.standing, self._shared
        standing.fail(explain(error).with_traceback(None))
        # The return of the transmitter or the engine brings a try at once.
        can_wait = standing.damaged_records or shared.engine_fault or shared.link is Link.DOWN
        longest = _SLOW_RETRY_SECONDS if can_wait else _RETRY_SECONDS
        if self._retry_at <= time.monotonic():
            self._retry_at = time.monotonic() + backoff(standing.failures + 1, longest)

    def _set_timer(self) -> None:
        seconds = self._slots.tidy(self.name)
        if self.standing.failure:
            seconds = min(seconds, self._retry_at - time.monotonic())
        elif self.serving.has_leftovers:
            seconds = min(seconds, _BORROWED_SECONDS)
        if self._timer:
            self._timer.cancel()
        if seconds < math.inf:
            self._timer = asyncio.get_running_loop().call_later(max(seconds, 0.01), self.wake)

    def _tell(self) -> None:
        self.serving.announce(then=self.wake)
        for version in self.standing.tell():
            self._on_the_side(version, functools.partial(self._fetch_pinned, version))
        self._on_progress(self)


def _same(first: Choice | None, second: Choice | None) -> bool:
    return first is not None and second is not None and first.pointer == second.pointer
