"""The gRPC calls, with TLS, a token, deadlines and our own errors."""

import contextlib
import itertools
import os
import ssl
import threading
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epaup.errors import BY_STATUS, EpaupError, RefusedError, UnavailableError
from epaup.limits import LIMITS, check_limit
from epaup.system.cancellation import Cancellation
from epaup.transport.channel import (
    HINT_KEY,
    check_not_forked,
    chunks_of,
    close_channel,
    grpc,
    open_channel,
)
from epaup.transport.mirror import Bypass, BypassError
from epaup.trust.invite import SERVER_NAME
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.release_pb2 import Recipe
from epaup_proto.v1.transmitter_pb2_grpc import TransmitterStub
from epaup_proto.v1.trust_pb2 import Invite

_CALL_SECONDS = 60
# A message that is cut off is lost whole, so on a brittle link only small ones get through.
_FIRST_UPLOAD_BYTES = 64 << 10
_REASONS = {"CANCELLED": "the stream stalled or was closed", "DEADLINE_EXCEEDED": "no answer"}


class LinkError(UnavailableError):
    """The transmitter could not be reached, or the way to it broke. It says nothing of the call."""


@dataclass(frozen=True, eq=False)
class _OpenChannel:
    channel: grpc.Channel
    stub: TransmitterStub
    address: str
    token: tuple[tuple[str, str], ...]
    """As each call's metadata."""


@dataclass(frozen=True)
class DraftCall:
    result: Callable[[], pb.UploadDraftResponse]
    is_done: Callable[[], bool]
    cancel: Callable[[], object]


class Connection:
    """A channel that is opened when needed, and opened afresh after it fails. Thread-safe."""

    label = "the transmitter"

    def __init__(self, find_invite: Callable[[], Invite], mirror: str | None = None) -> None:
        self.bypass = Bypass(mirror)
        self.is_closed = False
        # Asked at each opening, since a transmitter in the same home may come back elsewhere.
        self._find_invite = find_invite
        self._lock = threading.Lock()
        self._open: _OpenChannel | None = None
        self._pid = os.getpid()

    def state(self, patterns: Sequence[str]) -> pb.State:
        whole = pb.State(has_more=True)
        while whole.has_more:
            request = pb.ListRequest(patterns=patterns, after=_last_name(whole))
            with self._calling() as opened:
                _add_page(whole, opened.stub.List(request, _CALL_SECONDS, metadata=opened.token))
        return whole

    def history(self, name: str, limit: int, version: int = 0) -> pb.State:
        request = pb.HistoryRequest(name=name, limit=limit, version=version)
        with self._calling() as opened:
            return opened.stub.History(request, _CALL_SECONDS, metadata=opened.token)

    def versions(self, name: str) -> pb.VersionList:
        request = pb.VersionsRequest(name=name)
        with self._calling() as opened:
            return opened.stub.Versions(request, _CALL_SECONDS, metadata=opened.token)

    def status(self, name: str) -> pb.FleetStatus:
        whole = pb.FleetStatus(state=pb.State(has_more=True))
        while whole.state.has_more:
            request = pb.StatusRequest(name=name, after=_last_name(whole.state))
            with self._calling() as opened:
                page = opened.stub.Status(request, _CALL_SECONDS, metadata=opened.token)
            _add_status_page(whole, page)
        return whole

    def record(self, name: str, digest: str, cancellation: Cancellation | None = None) -> bytes:
        return self._get_record(pb.GetRecordRequest(name=name, record=digest), cancellation).record

    def route(
        self,
        name: str,
        record: str,
        held: Collection[str],
        cancellation: Cancellation | None = None,
    ) -> pb.GetRecordResponse:
        request = pb.GetRecordRequest(name=name, record=record, with_route=True, held=sorted(held))
        return self._get_record(request, cancellation)

    def report(self, request: pb.ReportRequest, seconds: float = _CALL_SECONDS) -> None:
        with self._calling() as opened:
            opened.stub.Report(request, seconds, metadata=opened.token)

    @contextlib.contextmanager
    def hold(self, name: str, record: str) -> Iterator[None]:
        """Ask the transmitter to keep a record and its blobs from collection during the block."""
        request = pb.HoldRequest(name=name, record=record)
        with self._calling() as opened:
            # Its answer is not read: that would cost a round trip, and a fetch can do without.
            call = opened.stub.Hold(request, metadata=opened.token)
        try:
            yield
        finally:
            call.cancel()

    def prepare(self, name: str) -> pb.Prepared:
        request = pb.PrepareRequest(name=name)
        with self._calling() as opened:
            return opened.stub.Prepare(request, _CALL_SECONDS, metadata=opened.token)

    def pin(self, request: pb.PinRequest) -> None:
        with self._calling() as opened:
            opened.stub.Pin(request, _CALL_SECONDS, metadata=opened.token)

    def commit(self, request: pb.CommitRequest) -> list[str]:
        with self._calling() as opened:
            return list(opened.stub.Commit(request, _CALL_SECONDS, metadata=opened.token).followers)

    def uploaded(self, name: str, blob: str) -> int:
        """The bytes of a blob that an upload which was cut short has left."""
        request = pb.UploadedRequest(name=name, blob=blob)
        with self._calling() as opened:
            return opened.stub.Uploaded(request, _CALL_SECONDS, metadata=opened.token).size

    def upload(
        self, name: str, recipe: Recipe, blob: Path, offset: int = 0, draft: str = ""
    ) -> None:
        first = pb.UploadRequest(name=name, recipe=recipe, offset=offset, draft=draft)
        chunks = chunks_of(blob, offset, _FIRST_UPLOAD_BYTES)
        rest = (pb.UploadRequest(data=chunk) for chunk in chunks)
        with self._calling() as opened:
            opened.stub.Upload(itertools.chain([first], rest), metadata=opened.token)

    def send_draft(self, parts: Iterator[pb.DraftPart]) -> "DraftCall":
        """It returns at once, and another thread takes the parts."""
        with self._calling() as opened:
            call = opened.stub.UploadDraft.future(parts, metadata=opened.token)

        def result() -> pb.UploadDraftResponse:
            with self._translating(opened):
                response: pb.UploadDraftResponse = call.result()
                return response

        return DraftCall(result, call.done, call.cancel)

    def read_draft(
        self, name: str, draft: str, cancellation: Cancellation
    ) -> Generator[pb.DraftPart, None, None]:
        request = pb.FetchDraftRequest(name=name, draft=draft)
        with self._calling() as opened:
            call = opened.stub.FetchDraft(request, metadata=opened.token)
            with _StallGuard(call) as guard, cancellation.interrupting(call.cancel):
                for part in call:
                    guard.moved_bytes += part.ByteSize()
                    yield part

    def watch(self, request: pb.WatchRequest) -> Generator[pb.State, None, None]:
        """The state, then each change. It ends only by raising."""
        with self._calling() as opened:
            yield from _messages(opened.stub.Watch(request, metadata=opened.token))
        raise _ended()

    def watch_status(
        self, name: str, seconds: float | None
    ) -> Generator[pb.FleetStatus, None, None]:
        """The status, again and again. It ends only by raising."""
        request = pb.StatusRequest(name=name, after="")
        whole = pb.FleetStatus()
        with self._calling() as opened:
            call = opened.stub.WatchStatus(request, seconds, metadata=opened.token)
            with contextlib.closing(_messages(call)) as pages:
                for page in pages:
                    _add_status_page(whole, page)
                    if not whole.state.has_more:
                        yield whole
                        whole = pb.FleetStatus()
        raise _ended()

    def read(
        self, name: str, blob: str, offset: int, cancellation: Cancellation | None = None
    ) -> Generator[bytes, None, None]:
        """A blob's chunks: by a link if there is one, and by gRPC from wherever that ends."""
        cancellation = cancellation or Cancellation()
        request = pb.FetchRequest(name=name, blob=blob, offset=offset, way=self.bypass.choose(name))
        link = yield from self._fetch(request, cancellation)
        if not link:
            return
        chunks = self.bypass.read(link, name, blob, offset, cancellation)
        with contextlib.suppress(BypassError), contextlib.closing(chunks):
            for chunk in chunks:
                if self.is_closed:
                    break
                offset += len(chunk)
                yield chunk
        # A reader stops once it has every frame, so here the link has fallen short.
        yield from self._fetch(pb.FetchRequest(name=name, blob=blob, offset=offset), cancellation)

    def close(self) -> None:
        """End every call under way, and refuse new ones."""
        self.is_closed = True
        if os.getpid() == self._pid:
            with self._lock:
                opened = self._open
            if opened:
                self._drop(opened)

    def _get_record(
        self, request: pb.GetRecordRequest, cancellation: Cancellation | None
    ) -> pb.GetRecordResponse:
        with self._calling() as opened:
            call = opened.stub.GetRecord.future(request, _CALL_SECONDS, metadata=opened.token)
            with (cancellation or Cancellation()).interrupting(call.cancel):
                response: pb.GetRecordResponse = call.result()
                return response

    def _fetch(
        self, request: pb.FetchRequest, cancellation: Cancellation
    ) -> Generator[bytes, None, str]:
        """Yield the chunks, or return a link."""
        with self._calling() as opened:
            call = opened.stub.Fetch(request, metadata=opened.token)
            with _StallGuard(call) as guard, cancellation.interrupting(call.cancel):
                for chunk in call:
                    if request.way and chunk.link:
                        return str(chunk.link)
                    data = chunk.data
                    guard.moved_bytes += len(data)
                    yield data
        return ""

    @contextlib.contextmanager
    def _calling(self) -> Iterator[_OpenChannel]:
        """Give the channel, and turn the block's gRPC errors into ours."""
        check_not_forked()
        with self._lock:
            if self.is_closed:
                raise UnavailableError("the connection is closed")
            if self._open is None:
                self._open = _connect(self._find_invite())
                self._pid = os.getpid()
            opened = self._open
        with self._translating(opened):
            yield opened

    @contextlib.contextmanager
    def _translating(self, opened: _OpenChannel) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as failure:
            error = _transmitters_error(failure)
            if error:
                raise error from None
            if failure.code() == grpc.StatusCode.UNIMPLEMENTED:
                problem = f"the transmitter at {opened.address} is older than this epaup"
                raise RefusedError(problem, "upgrade the transmitter first") from None
            if failure.code() == grpc.StatusCode.UNAVAILABLE:
                self._drop(opened)
            raise _link_error(failure, opened.address) from None
        except (ValueError, grpc.FutureCancelledError):
            if self._open is opened:
                raise
            raise LinkError("the connection was closed during a call") from None

    def _drop(self, opened: _OpenChannel) -> None:
        with self._lock:
            if self._open is not opened:
                return
            self._open = None
        close_channel(opened.channel)


class _StallGuard:
    """Cancels a call that all but stops, so that it is tried anew, and any call at the end."""

    def __init__(self, call: Any) -> None:
        self.moved_bytes = 0
        self._call = call
        self._finished = threading.Event()

    def __enter__(self) -> "_StallGuard":
        threading.Thread(target=self._watch, name="epaup-stall-guard", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._finished.set()
        self._call.cancel()

    def _watch(self) -> None:
        before = 0
        while not self._finished.wait(LIMITS.stall_seconds):
            if self.moved_bytes - before < LIMITS.stall_bytes:
                self._call.cancel()
            before = self.moved_bytes


def _connect(invite: Invite) -> _OpenChannel:
    if not invite.address:
        raise UnavailableError("the transmitter has not started yet", "start `epaup-tx serve`")
    authority = ssl.DER_cert_to_PEM_cert(invite.ca_certificate).encode()
    channel = open_channel(invite.address, authority, invite.server_name or SERVER_NAME)
    token = (("authorization", f"Bearer {invite.token}"),)
    return _OpenChannel(channel, TransmitterStub(channel), invite.address, token)


def _messages(call: Any) -> Generator[Any, None, None]:
    """A stream's messages. The call is cancelled when its reader leaves."""
    try:
        yield from call
    finally:
        call.cancel()


def _last_name(state: pb.State) -> str:
    return state.heads[-1].name if state.heads else ""


def _add_page(whole: pb.State, page: pb.State) -> None:
    whole.heads.extend(page.heads)
    check_limit("names in a list", len(whole.heads), 3 * LIMITS.names)
    whole.has_more = page.has_more and bool(page.heads)
    # The last page's keyring is no older than any head.
    del whole.keyrings[:]
    whole.keyrings.extend(page.keyrings)


def _add_status_page(whole: pb.FleetStatus, page: pb.FleetStatus) -> None:
    _add_page(whole.state, page.state)
    known = {(receiver.id, receiver.instance): receiver for receiver in whole.receivers}
    for receiver in page.receivers:
        if (receiver.id, receiver.instance) in known:
            known[receiver.id, receiver.instance].reports.extend(receiver.reports)
        else:
            whole.receivers.append(receiver)


def _ended() -> LinkError:
    return LinkError("the transmitter ended the stream", "it may be restarting: try again")


def _transmitters_error(failure: grpc.RpcError) -> EpaupError | None:
    """The error that the transmitter itself sent, which always comes with a hint."""
    trailers: Any = failure.trailing_metadata() or ()
    hint = dict(trailers).get(HINT_KEY)
    if hint is None:
        return None
    kind = BY_STATUS.get(failure.code().name, EpaupError)
    return kind(failure.details() or "", hint.decode(errors="replace"))


def _link_error(failure: grpc.RpcError, address: str) -> LinkError:
    code, details = failure.code().name, failure.details() or ""
    if "certificate" in details.lower() or "verification check failed" in details:
        return LinkError(
            f"the server at {address} does not have this fleet's TLS certificate, or it has expired",
            "get a new invite from that transmitter, or run `epaup-tx keys renew-tls` there",
        )
    reason = _REASONS.get(code) or details.rpartition(": ")[2] or code
    return LinkError(
        f"cannot reach the transmitter at {address}: {reason}",
        "check that `epaup-tx serve` is running, and listens where this machine can reach it",
    )
