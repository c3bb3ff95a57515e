"""The gRPC calls: each checks its token, then hands over."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from typing import Any, TypeVar

from epaup.errors import EpaupError, InputError, NotFoundError, ScopeError, explain
from epaup.limits import LIMITS, check_limit
from epaup.names import check_digest, check_name, digest_of, matches
from epaup.transport.channel import HINT_KEY, grpc
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.transmitter_pb2_grpc import TransmitterServicer
from epaup_tx.server.drafts import Drafts
from epaup_tx.server.feed import Feed, too_many_names
from epaup_tx.server.links import Links
from epaup_tx.server.metrics import Metrics
from epaup_tx.server.presence_writer import PresenceWriter
from epaup_tx.server.transfers import Upload, on_blob_thread, outgoing, uploaded_bytes
from epaup_tx.server.upkeep import Upkeep
from epaup_tx.storage import presence
from epaup_tx.storage.access import Grant
from epaup_tx.storage.repository import Repository

log = logging.getLogger("epaup.transmitter")

Context = grpc.aio.ServicerContext[Any, Any]
Whole = TypeVar("Whole", pb.State, pb.FleetStatus)
_STATUS_POLL_SECONDS = 0.25  # For what no write announces, such as a replica that has died.


class Servicer(TransmitterServicer):
    def __init__(
        self,
        repository: Repository,
        feed: Feed,
        presence_writer: PresenceWriter,
        metrics: Metrics,
        links: Links,
        upkeep: Upkeep,
        drafts: Drafts,
    ) -> None:
        self._repository = repository
        self._feed = feed
        self._presence = presence_writer
        self._metrics = metrics
        self._links = links
        self._upkeep = upkeep
        self._drafts = drafts
        self._lookups: dict[bytes, asyncio.Task[pb.GetRecordResponse]] = {}

    async def List(self, request: pb.ListRequest, context: Context) -> pb.State:
        async with self._call(context, "List") as grant:
            patterns = grant.narrow(request.patterns)
            if request.HasField("after"):
                return await asyncio.to_thread(self._repository.page, patterns, request.after)
            return _in_one_message(await asyncio.to_thread(self._repository.state, patterns))

    async def Watch(self, request: pb.WatchRequest, context: Context) -> AsyncIterator[pb.State]:
        async with self._call(context, "Watch") as grant, contextlib.AsyncExitStack() as stack:
            patterns = grant.narrow(request.patterns)
            await self._feed.refresh()
            # Before it counts as a follower, so that any head for which it is awaited is new to it.
            watcher = stack.enter_context(self._feed.watching(patterns))
            watcher.takes_drafts = request.with_drafts
            if request.HasField("receiver"):
                await stack.enter_async_context(self._presence.session(request.receiver, patterns))
            in_pages = request.in_pages or request.receiver.serves_on_request
            states = self._feed.states(grant, watcher, in_pages)
            async for state in await stack.enter_async_context(contextlib.aclosing(states)):
                yield state

    async def GetRecord(
        self, request: pb.GetRecordRequest, context: Context
    ) -> pb.GetRecordResponse:
        async with self._call(context, "GetRecord") as grant:
            grant.check(request.name)
            return await asyncio.shield(self._shared_lookup(request))

    async def Fetch(self, request: pb.FetchRequest, context: Context) -> AsyncIterator[pb.Chunk]:
        async with self._call(context, "Fetch") as grant:
            name = grant.check(request.name)
            blob = check_digest(request.blob)
            if self._links.offered(request.way):
                link = await on_blob_thread(self._links.link, name, blob, request.way)
                if link:
                    yield pb.Chunk(link=link)
                    return
            async for chunk in outgoing(self._repository.read(name, blob, request.offset)):
                self._feed.grant(grant.hash)
                self._metrics.sent_bytes.inc(len(chunk))
                yield pb.Chunk(data=chunk)

    async def FetchDraft(
        self, request: pb.FetchDraftRequest, context: Context
    ) -> AsyncIterator[pb.DraftPart]:
        async with self._call(context, "FetchDraft") as grant:
            parts = self._drafts.read(grant.check(request.name), check_digest(request.draft))
            async for part in self._while_granted(grant, parts):
                self._metrics.sent_bytes.inc(len(part.data))
                yield part

    async def Hold(
        self, request: pb.HoldRequest, context: Context
    ) -> AsyncIterator[pb.HoldResponse]:
        async with self._call(context, "Hold") as grant:
            name = grant.check(request.name)
            async with self._presence.hold(name, check_digest(request.record)):
                yield pb.HoldResponse()
                with self._feed.watching([]) as watcher:
                    # They end when the token is revoked or the server stops.
                    async for _ in self._feed.states(grant, watcher):
                        pass

    async def Report(self, request: pb.ReportRequest, context: Context) -> pb.ReportResponse:
        async with self._call(context, "Report") as grant:
            covered = _covered_reports(request, grant)
            for report in covered.reports:
                self._upkeep.complaints.update((report.name, d) for d in report.damaged_records)
            await self._presence.report(covered)
            return pb.ReportResponse()

    async def Prepare(self, request: pb.PrepareRequest, context: Context) -> pb.Prepared:
        async with self._call(context, "Prepare", "publish") as grant:
            return await asyncio.to_thread(self._repository.prepare, grant.check(request.name))

    async def Upload(
        self, requests: AsyncIterator[pb.UploadRequest], context: Context
    ) -> pb.UploadResponse:
        async with self._call(context, "Upload", "publish") as grant:
            first = await anext(requests, None)
            if first is None:
                raise InputError("an upload has no first message")
            name = grant.check(first.name)
            blobs = self._repository.blobs
            upload = await on_blob_thread(
                Upload, blobs, name, first.recipe, first.offset, first.draft
            )
            async for request in requests:
                self._feed.grant(grant.hash)
                await on_blob_thread(upload.write, request.data)
            await on_blob_thread(upload.finish)
            return pb.UploadResponse()

    async def UploadDraft(
        self, requests: AsyncIterator[pb.DraftPart], context: Context
    ) -> pb.UploadDraftResponse:
        async with self._call(context, "UploadDraft", "publish") as grant:
            first = await anext(requests, None)
            if first is None:
                raise InputError("a draft has no first message")
            parts = self._while_granted(grant, requests)
            last = await self._drafts.receive(grant.check(first.name), first, parts)
            if last.HasField("commit"):
                with contextlib.suppress(EpaupError, OSError):
                    return pb.UploadDraftResponse(committed=await self._commit(grant, last.commit))
            return pb.UploadDraftResponse()

    async def Uploaded(self, request: pb.UploadedRequest, context: Context) -> pb.UploadedResponse:
        async with self._call(context, "Uploaded", "publish") as grant:
            name = grant.check(request.name)
            blob = check_digest(request.blob)
            size = await on_blob_thread(uploaded_bytes, self._repository.blobs, name, blob)
            return pb.UploadedResponse(size=size)

    async def Commit(self, request: pb.CommitRequest, context: Context) -> pb.CommitResponse:
        async with self._call(context, "Commit", "publish") as grant:
            return await self._commit(grant, request)

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.FleetStatus:
        async with self._call(context, "Status", "publish") as grant:
            return await self._status(grant, request)

    async def WatchStatus(
        self, request: pb.StatusRequest, context: Context
    ) -> AsyncIterator[pb.FleetStatus]:
        async with self._call(context, "WatchStatus", "publish") as grant:
            while True:
                written = self._presence.written
                began = time.monotonic()
                status = await self._status(self._feed.grant(grant.hash), request)
                took = time.monotonic() - began
                yield status
                while status.state.has_more:
                    rest = pb.StatusRequest(after=status.state.heads[-1].name)
                    status = await self._status(self._feed.grant(grant.hash), rest)
                    took = time.monotonic() - began
                    yield status
                await asyncio.sleep(took)  # A large fleet's reports come first.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(written.wait(), _STATUS_POLL_SECONDS)

    async def History(self, request: pb.HistoryRequest, context: Context) -> pb.State:
        async with self._call(context, "History") as grant:
            name = grant.check(request.name)
            return await asyncio.to_thread(
                self._repository.history, name, request.limit, request.version
            )

    async def Versions(self, request: pb.VersionsRequest, context: Context) -> pb.VersionList:
        async with self._call(context, "Versions") as grant:
            return await asyncio.to_thread(self._repository.versions, grant.check(request.name))

    async def Pin(self, request: pb.PinRequest, context: Context) -> pb.PinResponse:
        async with self._call(context, "Pin", "publish") as grant:
            grant.check(request.name)
            await asyncio.to_thread(self._repository.pin, request)
            return pb.PinResponse()

    async def _commit(self, grant: Grant, request: pb.CommitRequest) -> pb.CommitResponse:
        name = grant.check(request.name)
        # A commit that asks the blob store must not take a thread from one that does not.
        run = on_blob_thread if request.record or request.verify else asyncio.to_thread
        head = await run(self._repository.write_head, request)
        await self._feed.refresh()
        if head:
            self._upkeep.note_head(name)
            text = "committed head %d of %s, signed by %s, sent with invite %s"
            log.info(text, head.sequence, name, head.signed_by, grant.id)
        if head and head.action == "delete":
            await on_blob_thread(self._repository.erase, name)
        followers = await asyncio.to_thread(presence.followers, self._repository.database, name)
        return pb.CommitResponse(followers=followers)

    async def _while_granted(
        self, grant: Grant, parts: AsyncIterator[pb.DraftPart]
    ) -> AsyncIterator[pb.DraftPart]:
        async for part in parts:
            self._feed.grant(grant.hash)
            yield part

    def _shared_lookup(self, request: pb.GetRecordRequest) -> asyncio.Task[pb.GetRecordResponse]:
        """A fleet asks for a new record all at once, and shares the answer."""
        key = request.SerializeToString()
        if key not in self._lookups:
            lookup = asyncio.create_task(asyncio.to_thread(self._look_up, request))
            later = asyncio.get_running_loop().call_later
            lookup.add_done_callback(lambda _: later(self._presence.linger, self._lookups.pop, key))
            self._lookups[key] = lookup
        return self._lookups[key]

    def _look_up(self, request: pb.GetRecordRequest) -> pb.GetRecordResponse:
        if request.with_route:
            return self._repository.route(request.name, request.record, set(request.held))
        return pb.GetRecordResponse(record=self._repository.record(request.name, request.record))

    async def _status(self, grant: Grant, request: pb.StatusRequest) -> pb.FleetStatus:
        name = request.name and grant.check(request.name)
        if request.HasField("after") and not name:
            return await asyncio.to_thread(self._repository.status_page, grant.names, request.after)
        return _in_one_message(await asyncio.to_thread(self._repository.status, name, grant.names))

    @contextlib.asynccontextmanager
    async def _call(
        self, context: Context, method: str, role: str = "receive"
    ) -> AsyncIterator[Grant]:
        """Authorise a call, and turn our errors into its status."""
        self._metrics.calls.labels(method).inc()
        try:
            metadata: Any = context.invocation_metadata() or ()
            authorization = dict(metadata).get("authorization", "")
            token = digest_of(authorization.removeprefix("Bearer ").encode())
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


def _in_one_message(answer: Whole) -> Whole:
    if answer.ByteSize() > LIMITS.message_bytes:
        raise too_many_names()
    return answer


def _covered_reports(request: pb.ReportRequest, grant: Grant) -> pb.ReportRequest:
    """A store can hold names that a later, narrower invite does not cover. Those are dropped."""
    check_limit("reports in a call", len(request.reports), LIMITS.reports)
    check_limit("bytes in a keyring", request.keyring.ByteSize(), LIMITS.config_bytes)
    covered = [r for r in request.reports if matches(grant.names, check_name(r.name))]
    for report in covered:
        check_limit("bytes in a report", report.ByteSize(), LIMITS.report_bytes)
        for digest in filter(
            None, [report.live.record, report.fetching.record, report.canary.record]
        ):
            check_digest(digest)
        for digest in report.damaged_records:
            check_digest(digest)
    keyring = request.keyring if request.HasField("keyring") else None
    return pb.ReportRequest(
        receiver=request.receiver, reports=covered, keyring=keyring, is_stopping=request.is_stopping
    )
