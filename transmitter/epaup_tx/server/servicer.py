"""The gRPC calls: each checks its token, then hands over."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from epaup.errors import EpaupError, InputError, NotFoundError, ScopeError, explain
from epaup.formats.release import check_frames
from epaup.limits import LIMITS, check_limit
from epaup.names import check_digest, check_name, digest_of, matches
from epaup.transport.channel import CHUNK_BYTES, HINT_KEY, grpc
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.transmitter_pb2_grpc import TransmitterServicer
from epaup_tx.server.feed import Feed
from epaup_tx.server.links import Links
from epaup_tx.server.metrics import Metrics
from epaup_tx.server.presence_writer import PresenceWriter
from epaup_tx.storage import presence
from epaup_tx.storage.access import Grant
from epaup_tx.storage.repository import BlobCheck, Repository

log = logging.getLogger("epaup.transmitter")

Context = grpc.aio.ServicerContext[Any, Any]
T = TypeVar("T")
_FIRST_CHUNK_BYTES = 96 << 10  # Under a second at 1 Mbit/s.
_STATUS_POLL_SECONDS = 0.25  # For what no write announces, such as a replica that has died.
# Threads of their own, so that a slow blob store holds up no head and no report.
_blob_threads = ThreadPoolExecutor(32, "epaup-blobs")


class Servicer(TransmitterServicer):
    def __init__(
        self,
        repository: Repository,
        feed: Feed,
        clerk: PresenceWriter,
        metrics: Metrics,
        links: Links,
    ) -> None:
        self._links = links
        self._lookups: dict[tuple[str, str], asyncio.Task[bytes]] = {}
        self.complaints: set[tuple[str, str]] = set()
        """Records that receivers say are damaged, until they have been examined."""
        self._repository, self._feed, self._clerk, self._metrics = repository, feed, clerk, metrics

    async def List(self, request: pb.ListRequest, context: Context) -> pb.State:
        async with self._call(context, "List") as grant:
            return await asyncio.to_thread(self._repository.state, grant.narrow(request.patterns))

    async def Watch(self, request: pb.WatchRequest, context: Context) -> AsyncIterator[pb.State]:
        async with self._call(context, "Watch") as grant, contextlib.AsyncExitStack() as stack:
            patterns = grant.narrow(request.patterns)
            if request.HasField("receiver"):
                await stack.enter_async_context(self._clerk.attending(request.receiver, patterns))
            await self._feed.refresh()
            states = self._feed.states(grant, patterns)
            async for state in await stack.enter_async_context(contextlib.aclosing(states)):
                yield state

    async def GetRecord(
        self, request: pb.GetRecordRequest, context: Context
    ) -> pb.GetRecordResponse:
        async with self._call(context, "GetRecord") as grant:
            # A fleet asks for a new record all at once, and shares the answer.
            key = grant.check(request.name), request.record
            if (lookup := self._lookups.get(key)) is None:
                lookup = asyncio.create_task(asyncio.to_thread(self._repository.record, *key))
                later = asyncio.get_running_loop().call_later
                lookup.add_done_callback(
                    lambda _: later(self._clerk.linger, self._lookups.pop, key)
                )
                self._lookups[key] = lookup
            return pb.GetRecordResponse(record=await asyncio.shield(lookup))

    async def Fetch(self, request: pb.FetchRequest, context: Context) -> AsyncIterator[pb.Chunk]:
        async with self._call(context, "Fetch") as grant:
            name, blob = grant.check(request.name), check_digest(request.blob)
            if self._links.offered(request.way) and (
                link := await _on_blob_thread(self._links.link, name, blob, request.way)
            ):
                yield pb.Chunk(link=link)
                return
            chunks = _read_ahead(self._repository.read(name, blob, request.offset))
            async for chunk in _small_at_first(chunks):
                self._feed.grant(grant.hash)
                self._metrics.sent_bytes.inc(len(chunk))
                yield pb.Chunk(data=chunk)

    async def Report(self, request: pb.ReportRequest, context: Context) -> pb.ReportResponse:
        async with self._call(context, "Report") as grant:
            check_limit("reports in a call", len(request.reports), LIMITS.names)
            check_limit("bytes in a keyring", request.keyring.ByteSize(), LIMITS.config_bytes)
            # A store can hold names that a later, narrower invite does not cover.
            covered = [r for r in request.reports if matches(grant.names, check_name(r.name))]
            for report in covered:
                check_limit("bytes in a report", report.ByteSize(), LIMITS.report_bytes)
                check_digest(report.live.record or "0" * 64)
                self.complaints.update(
                    (report.name, check_digest(d)) for d in report.damaged_records
                )
            keyring = request.keyring if request.HasField("keyring") else None
            await self._clerk.report(
                pb.ReportRequest(receiver=request.receiver, reports=covered, keyring=keyring)
            )
            return pb.ReportResponse()

    async def Upload(
        self, requests: AsyncIterator[pb.UploadRequest], context: Context
    ) -> pb.UploadResponse:
        async with self._call(context, "Upload", "publish") as grant:
            if (first := await anext(requests, None)) is None:
                raise InputError("an upload has no first message")
            name = grant.check(first.name)
            check_frames(first.recipe)
            check = BlobCheck(first.recipe)
            with self._repository.blobs.scratch() as scratch:
                with (scratch / "blob").open("wb") as file:

                    def take(data: bytes) -> None:
                        check.feed(data)
                        file.write(data)

                    async for request in requests:
                        self._feed.grant(grant.hash)
                        await _on_blob_thread(take, request.data)
                check.finish()
                await _on_blob_thread(self._repository.upload, name, first.recipe, scratch / "blob")
            return pb.UploadResponse()

    async def Commit(self, request: pb.CommitRequest, context: Context) -> pb.CommitResponse:
        async with self._call(context, "Commit", "publish") as grant:
            name = grant.check(request.name)
            if head := await asyncio.to_thread(self._repository.write_head, request):
                log.info(
                    "committed head %d of %s, signed by %s, sent with invite %s",
                    head.sequence,
                    name,
                    head.signed_by,
                    grant.id,
                )
            await self._feed.refresh()
            followers = await asyncio.to_thread(presence.followers, self._repository.database, name)
            return pb.CommitResponse(followers=followers)

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.FleetStatus:
        async with self._call(context, "Status", "publish") as grant:
            return await self._status(grant, request)

    async def WatchStatus(
        self, request: pb.StatusRequest, context: Context
    ) -> AsyncIterator[pb.FleetStatus]:
        async with self._call(context, "WatchStatus", "publish") as grant:
            while True:
                written, began = self._clerk.written, time.monotonic()
                status = await self._status(self._feed.grant(grant.hash), request)
                took = time.monotonic() - began
                yield status
                await asyncio.sleep(took)  # A large fleet's reports come first.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(written.wait(), _STATUS_POLL_SECONDS)

    async def History(self, request: pb.HistoryRequest, context: Context) -> pb.State:
        async with self._call(context, "History") as grant:
            name = grant.check(request.name)
            return await asyncio.to_thread(self._repository.history, name, request.limit)

    async def _status(self, grant: Grant, request: pb.StatusRequest) -> pb.FleetStatus:
        name = request.name and grant.check(request.name)
        return await asyncio.to_thread(self._repository.status, name, grant.names)

    @contextlib.asynccontextmanager
    async def _call(
        self, context: Context, method: str, role: str = "receive"
    ) -> AsyncIterator[Grant]:
        """Authorise a call, and turn our errors into its status."""
        self._metrics.calls.labels(method).inc()
        try:
            metadata: Any = context.invocation_metadata() or ()
            token = digest_of(
                dict(metadata).get("authorization", "").removeprefix("Bearer ").encode()
            )
            if token not in self._feed.access.grants:
                await self._feed.refresh()  # It may have been made a moment ago.
            grant = self._feed.grant(token)
            if role == "publish" and grant.role != role:
                raise ScopeError(
                    "this invite can only receive", "get one with `epaup-tx invite --role publish`"
                )
            yield grant
        except (EpaupError, OSError) as failure:
            error = explain(failure)
            self._metrics.errors.labels(method, error.status).inc()
            if not isinstance(error, NotFoundError):
                log.warning("refused %s from %s: %s", method, context.peer(), error.message)
            hint = ((HINT_KEY, error.hint.encode()[:1000]),)
            await context.abort(grpc.StatusCode[error.status], error.message[:1000], hint)


def _on_blob_thread(work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(_blob_threads, work, *arguments)


async def _small_at_first(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """A message that is cut off is lost whole, so none is much larger than what went before it."""
    size = _FIRST_CHUNK_BYTES
    async for chunk in chunks:
        while chunk:
            yield chunk[:size]
            chunk, size = chunk[size:], min(2 * size, CHUNK_BYTES)


async def _read_ahead(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Read on a thread, the next chunk while this one is sent."""
    upcoming: asyncio.Future[bytes] = _on_blob_thread(next, chunks, b"")
    try:
        while chunk := await upcoming:
            upcoming = _on_blob_thread(next, chunks, b"")
            yield chunk
    finally:
        upcoming.cancel()
