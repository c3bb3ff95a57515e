"""Drafts: blobs that are passed on to receivers while they are still being coded.

A draft's bytes go to a file, from which each receiver is served at its own pace. So a slow one
holds up no one. A draft that stalls is ended, and a name keeps the file of only its last.

Replicas share only the catalog and the blobs. If another has followers of the name, the draft also
goes to the blob store in segments, which are deleted soon after it ends.

It all runs on the event loop, but for what touches a file or the blob store.
"""

import asyncio
import contextlib
import copy
import functools
import itertools
import logging
import os
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any

from epaup.errors import EpaupError, InputError, NotFoundError, UnavailableError
from epaup.formats.release import blob_id, parse
from epaup.limits import LIMITS, MIB
from epaup.names import digest_of, is_digest, is_name
from epaup.system import disk
from epaup.transport.channel import CHUNK_BYTES
from epaup.trust.drafts import TrustedDraft
from epaup.trust.rules import open_keyring
from epaup_proto.v1.release_pb2 import Recipe
from epaup_proto.v1.transmitter_pb2 import DraftPart
from epaup_proto.v1.trust_pb2 import Envelope
from epaup_tx.server.feed import Feed
from epaup_tx.server.transfers import on_blob_thread
from epaup_tx.storage import presence
from epaup_tx.storage.blobs import draft_file
from epaup_tx.storage.damage import BlobCheck
from epaup_tx.storage.repository import Repository

log = logging.getLogger("epaup.transmitter")

TOPIC = "draft"
_LINGER_SECONDS = 5  # For receivers that were busy with the step before.
_PATIENCE_SECONDS = 2
_BATCHES_IN_A_PART = 256
_SEGMENT_BYTES = 8 * MIB
_SEGMENT_POLL_SECONDS = 0.02
_READERS_BESIDE_A_BUCKET = 8


class Relay:
    """One draft's frames and bytes, as far as they have come."""

    def __init__(self, draft: TrustedDraft, path: Path, *, is_in_home: bool) -> None:
        """`is_in_home`: the publisher writes the file itself."""
        self.draft = draft
        self.path = path
        self.recipe = Recipe()
        self.readers = 0
        self.saved_bytes = 0
        self.is_complete = self.is_ended = False
        self._is_in_home = is_in_home
        self._check = BlobCheck(self.recipe)
        self._signed: list[Envelope] = []
        self._moved_at = time.monotonic()
        self._moved = asyncio.Event()
        flags = os.O_RDONLY if is_in_home else os.O_RDWR | os.O_CREAT | os.O_EXCL
        self._file = os.open(path, flags, 0o644)
        weakref.finalize(self, os.close, self._file)  # Readers go on after the file has gone.

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._moved_at

    async def add(self, part: DraftPart) -> None:
        frames = [frame for envelope in part.frames for frame in self.draft.accept(envelope)]
        self.recipe.frames.extend(frames)
        if self._is_in_home:
            self.saved_bytes = self.draft.coded_bytes
        else:
            self._check.expect(frames)
            data = part.data
            await on_blob_thread(self._write, data)
            self.saved_bytes += len(data)
        # Copies, since a field keeps its whole message in memory, and that has the bytes.
        self._signed += map(copy.deepcopy, part.frames)
        self.is_complete = self.draft.has_all_frames and self.saved_bytes == self.draft.coded_bytes
        self._wake()

    def end(self) -> None:
        self.is_ended = True
        self._wake()

    async def parts(self, size: int = CHUNK_BYTES) -> AsyncGenerator[DraftPart, None]:
        """From the start, with up to `size` bytes in each. Raises NotFoundError if it is cut."""
        batches = offset = 0
        while True:
            signed = self._signed[batches : batches + _BATCHES_IN_A_PART]
            batches += len(signed)
            # Bytes never go ahead of their frames.
            ready = min(self.saved_bytes - offset, size) if batches == len(self._signed) else 0
            if signed or ready:
                data = await on_blob_thread(os.pread, self._file, ready, offset) if ready else b""
                offset += ready
                yield DraftPart(frames=signed, data=data)
            elif self.is_complete:
                return
            elif self.is_ended:
                raise _gone(self.draft.name)
            else:
                await self._moved.wait()

    def _write(self, data: bytes) -> None:
        try:
            self._check.feed(data)
            disk.write_at(self._file, memoryview(data), self.saved_bytes)
        except (EpaupError, OSError):
            self.path.unlink(missing_ok=True)
            raise
        disk.start_flushing(self._file, self.saved_bytes, len(data))

    def _wake(self) -> None:
        self._moved_at = time.monotonic()
        self._moved.set()
        self._moved = asyncio.Event()


class Drafts:
    def __init__(self, repository: Repository, feed: Feed, *, has_links: bool) -> None:
        """`has_links`: receivers are sent to a bucket for their blobs, to spare this server."""
        self._repository = repository
        self._blobs = repository.blobs
        self._feed = feed
        self._has_links = has_links
        self._relays: dict[str, Relay] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def receive(
        self, name: str, first: DraftPart, parts: AsyncIterator[DraftPart]
    ) -> DraftPart:
        """Take a draft from its publisher, and store its blob. Gives its last part."""
        active = {relay.path for relay in self._relays.values() if not relay.is_ended}
        open_file = functools.partial(self._open, first.is_in_home, active)
        async with self._relaying(name, first.opening, open_file) as relay:
            if first.is_for_all:
                watchers = self._feed.watchers_of(name)
                for watcher in watchers:
                    watcher.offer(name, first.opening)
                if self._repository.database.has_replicas:
                    self._start(self._share(relay, len(watchers)))
            last = await _take_parts(relay, parts)
            if not relay.is_complete:
                raise InputError("a draft ended before its last frame")
            await on_blob_thread(self._store, relay)
            return last

    async def read(self, name: str, id: str) -> AsyncGenerator[DraftPart, None]:
        relay = self._relays.get(id)
        if relay is None or relay.draft.name != name:
            raise _gone(name)
        if self._has_links and relay.readers >= _READERS_BESIDE_A_BUCKET:
            raise _gone(name)
        relay.readers += 1
        async for part in relay.parts():
            yield part

    def hear(self, topic: str) -> None:
        """Another replica has a draft."""
        _, name, id = topic.split(" ")
        if is_name(name) and is_digest(id) and id not in self._relays:
            self._start(self._copy(name, id))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        for relay in self._relays.values():
            relay.end()

    @contextlib.asynccontextmanager
    async def _relaying(
        self, name: str, opening: Envelope, open_file: Callable[[TrustedDraft], Relay]
    ) -> AsyncIterator[Relay]:
        draft = TrustedDraft(open_keyring(*self._feed.access.keyrings), name, opening)
        relay = self._relays[draft.id] = await on_blob_thread(open_file, draft)
        watching = self._start(self._end_if_overtaken(relay))
        try:
            yield relay
        finally:
            watching.cancel()
            relay.end()
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._relays.pop, draft.id, None)

    def _open(self, is_in_home: bool, active: set[Path], draft: TrustedDraft) -> Relay:
        path = draft_file(self._blobs, draft.name, draft.id)
        abandoned = set(path.parent.glob(path.name.replace(draft.id, "?" * len(draft.id))))
        for other in abandoned - active - {path}:
            other.unlink(missing_ok=True)
        return Relay(draft, path, is_in_home=is_in_home)

    def _open_unnamed(self, draft: TrustedDraft) -> Relay:
        with disk.scratch_folder(self._blobs.uploads()) as scratch:
            return Relay(draft, scratch / draft.id, is_in_home=False)

    def _store(self, relay: Relay) -> None:
        if relay.path.stat().st_size != relay.saved_bytes:
            raise InputError("a draft's file in the home is not as long as its frames")
        self._blobs.put(relay.draft.name, blob_id(relay.recipe), relay.path)
        relay.path.unlink(missing_ok=True)

    async def _end_if_overtaken(self, relay: Relay) -> None:
        """Its head has come by another way, so receivers should fetch the rest as a blob."""
        name, sequence = relay.draft.name, relay.draft.sequence
        while relay.idle_seconds < _PATIENCE_SECONDS or self._feed.sequence(name) < sequence:
            await asyncio.sleep(_PATIENCE_SECONDS / 4)
        relay.end()

    async def _share(self, relay: Relay, watchers: int) -> None:
        name, id, database = relay.draft.name, relay.draft.id, self._repository.database
        if len(await asyncio.to_thread(presence.followers, database, name)) <= watchers:
            return
        written = [_segment(id, 0)]
        try:
            await on_blob_thread(
                self._put, name, written[0], DraftPart(opening=relay.draft.opening)
            )
            await asyncio.to_thread(self._announce, f"{TOPIC} {name} {id}")
            async for part in relay.parts(_SEGMENT_BYTES):
                written.append(_segment(id, len(written)))
                await on_blob_thread(self._put, name, written[-1], part)
            await asyncio.sleep(_LINGER_SECONDS)
        finally:
            for segment in written:  # Collection takes any that are left.
                await on_blob_thread(self._blobs.delete, name, segment)

    async def _copy(self, name: str, id: str) -> None:
        if not any(watcher.takes_drafts for watcher in self._feed.watchers_of(name)):
            return
        opening = (await on_blob_thread(self._get, name, _segment(id, 0))).opening
        async with self._relaying(name, opening, self._open_unnamed) as relay:
            for watcher in self._feed.watchers_of(name):
                watcher.offer(name, opening)
            for number in itertools.count(1):
                if relay.is_complete:
                    return
                await relay.add(await self._next_segment(relay, number))

    async def _next_segment(self, relay: Relay, number: int) -> DraftPart:
        name = relay.draft.name
        while not relay.is_ended and relay.idle_seconds < LIMITS.draft_seconds:
            with contextlib.suppress(NotFoundError):
                part: DraftPart = await on_blob_thread(
                    self._get, name, _segment(relay.draft.id, number)
                )
                return part
            await asyncio.sleep(max(_SEGMENT_POLL_SECONDS, relay.idle_seconds / 10))
        raise _gone(name)

    def _put(self, name: str, segment: str, part: DraftPart) -> None:
        with disk.scratch_folder(self._blobs.uploads()) as scratch:
            (scratch / segment).write_bytes(part.SerializeToString())
            self._blobs.put(name, segment, scratch / segment)

    def _get(self, name: str, segment: str) -> DraftPart:
        return parse(DraftPart, b"".join(self._blobs.read(name, segment, 0)))

    def _announce(self, topic: str) -> None:
        database = self._repository.database
        with database.writing(durable=False) as connection:
            database.announce(connection, topic)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error:  # Receivers then fetch the blob in the ordinary way.
            level = logging.DEBUG if isinstance(error, EpaupError | OSError) else logging.WARNING
            log.log(level, "a draft was not passed between replicas: %r", error)


async def _take_parts(relay: Relay, parts: AsyncIterator[DraftPart]) -> DraftPart:
    """Until the last, which is given. One that all but stops is given up."""
    loop = asyncio.get_running_loop()
    moved = 0
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(LIMITS.stall_seconds) as deadline:
            async for part in parts:
                if part.is_end:
                    return part
                await relay.add(part)
                if relay.saved_bytes - moved >= LIMITS.stall_bytes:
                    moved = relay.saved_bytes
                    deadline.reschedule(loop.time() + LIMITS.stall_seconds)
    raise UnavailableError("a draft stalled or was cut short", "upload its blob")


def _segment(id: str, number: int) -> str:
    return digest_of(f"segment {number} of draft {id}".encode())


def _gone(name: str) -> NotFoundError:
    return NotFoundError(f"that draft of {name!r} is not here", "fetch its blob")
