"""The gRPC calls, with TLS, a token, deadlines and our own errors."""

import contextlib
import os
import ssl
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

from epaup.errors import BY_STATUS, EpaupError, InputError, UnavailableError
from epaup.limits import LIMITS
from epaup.transport.channel import CLIENT_OPTIONS, HINT_KEY, chunks_of, grpc
from epaup.transport.mirror import Bypass, BypassError
from epaup.trust.invite import SERVER_NAME
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.release_pb2 import Recipe
from epaup_proto.v1.transmitter_pb2_grpc import TransmitterStub
from epaup_proto.v1.trust_pb2 import Invite

_CALL_SECONDS = 60


class Connection:
    """A channel that is opened when needed, and opened afresh after it fails. Thread-safe."""

    def __init__(self, find_invite: Callable[[], Invite], mirror: str | None = None) -> None:
        self.bypass = Bypass(mirror)
        # Asked at each opening, since a transmitter in the same home may come back elsewhere.
        self._find_invite = find_invite
        self._lock = threading.Lock()
        self._open: tuple[grpc.Channel, TransmitterStub, Invite] | None = None
        self._closed = False
        self._pid = os.getpid()

    def state(self, patterns: Sequence[str]) -> pb.State:
        with self._calling() as (stub, options):
            return stub.List(pb.ListRequest(patterns=patterns), _CALL_SECONDS, **options)

    def history(self, name: str, limit: int) -> pb.State:
        with self._calling() as (stub, options):
            return stub.History(pb.HistoryRequest(name=name, limit=limit), _CALL_SECONDS, **options)

    def status(self, name: str) -> pb.FleetStatus:
        with self._calling() as (stub, options):
            return stub.Status(pb.StatusRequest(name=name), _CALL_SECONDS, **options)

    def record(self, name: str, digest: str) -> bytes:
        request = pb.GetRecordRequest(name=name, record=digest)
        with self._calling() as (stub, options):
            return stub.GetRecord(request, _CALL_SECONDS, **options).record

    def report(self, request: pb.ReportRequest) -> None:
        with self._calling() as (stub, options):
            stub.Report(request, _CALL_SECONDS, **options)

    def commit(self, request: pb.CommitRequest) -> list[str]:
        with self._calling() as (stub, options):
            return list(stub.Commit(request, _CALL_SECONDS, **options).followers)

    def upload(self, name: str, recipe: Recipe, blob: Path) -> None:
        def messages() -> Iterator[pb.UploadRequest]:
            yield pb.UploadRequest(name=name, recipe=recipe)
            yield from (pb.UploadRequest(data=chunk) for chunk in chunks_of(blob))

        with self._calling() as (stub, options):
            stub.Upload(messages(), **options)

    def watch(self, request: pb.WatchRequest) -> Generator[pb.State, None, None]:
        with (
            self._calling() as (stub, options),
            _cancelling(stub.Watch(request, **options)) as call,
        ):
            yield from call

    def watch_status(
        self, name: str, seconds: float | None
    ) -> Generator[pb.FleetStatus, None, None]:
        request = pb.StatusRequest(name=name)
        with (
            self._calling() as (stub, options),
            _cancelling(stub.WatchStatus(request, seconds, **options)) as call,
        ):
            yield from call

    def read(self, name: str, blob: str, offset: int) -> Generator[bytes, None, None]:
        """A blob's chunks: by a link if there is one, and by gRPC from wherever that ends."""
        request = pb.FetchRequest(name=name, blob=blob, offset=offset, way=self.bypass.choose(name))
        if link := (yield from self._fetch(request)):
            with (
                contextlib.suppress(BypassError),
                contextlib.closing(self.bypass.read(link, name, blob, offset)) as chunks,
            ):
                for chunk in chunks:
                    if self._closed:
                        break
                    offset += len(chunk)
                    yield chunk
            # A reader stops once it has every frame, so here the link has fallen short.
            yield from self._fetch(pb.FetchRequest(name=name, blob=blob, offset=offset))

    def _fetch(self, request: pb.FetchRequest) -> Generator[bytes, None, str]:
        """Yields chunks or returns a link. A stream that all but stops is cut off, to be tried anew."""
        received, finished = 0, threading.Event()

        def cut_off_if_stalled(call: Any) -> None:
            before = 0
            while not finished.wait(LIMITS.stall_seconds):
                if received - before < LIMITS.stall_bytes:
                    call.cancel()
                before = received

        with (
            self._calling() as (stub, options),
            _cancelling(stub.Fetch(request, **options)) as call,
        ):
            threading.Thread(target=cut_off_if_stalled, args=(call,), daemon=True).start()
            try:
                for chunk in call:
                    if request.way and chunk.link:
                        return str(chunk.link)
                    data = chunk.data
                    received += len(data)
                    yield data
            finally:
                finished.set()
        return ""

    def close(self) -> None:
        """End every call under way, and refuse new ones."""
        self._closed = True
        if os.getpid() == self._pid:
            with self._lock:
                opened = self._open
            self._drop(opened)

    def _drop(self, opened: tuple[grpc.Channel, TransmitterStub, Invite] | None) -> None:
        with self._lock:
            if opened is None or self._open is not opened:
                return
            self._open = None
        opened[0].close()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[tuple[TransmitterStub, dict[str, Any]]]:
        if os.getpid() != self._pid:
            raise InputError(
                "a connection cannot be used in a forked child",
                "make it in a process started with 'spawn', or use it in the parent",
            )
        with self._lock:
            if self._closed:
                raise UnavailableError("the connection is closed")
            opened = self._open = self._open or _connect(self._find_invite())
        _, stub, invite = opened
        try:
            yield stub, {"metadata": (("authorization", f"Bearer {invite.token}"),)}
        except grpc.RpcError as failure:
            error, is_transport = _translate(failure, invite.address)
            if is_transport and failure.code() == grpc.StatusCode.UNAVAILABLE:
                self._drop(opened)
            raise error from None
        except ValueError:
            if self._open is opened:
                raise
            raise UnavailableError("the connection was closed during a call") from None


def _connect(invite: Invite) -> tuple[grpc.Channel, TransmitterStub, Invite]:
    if not invite.address:
        raise UnavailableError("the transmitter has not started yet", "start `epaup-tx serve`")
    authority = ssl.DER_cert_to_PEM_cert(invite.ca_certificate).encode()
    options = [
        *CLIENT_OPTIONS,
        ("grpc.ssl_target_name_override", invite.server_name or SERVER_NAME),
    ]
    if invite.address.startswith(("127.", "[::1]", "localhost:")):
        options.append(("grpc.enable_http_proxy", 0))
    channel = grpc.secure_channel(invite.address, grpc.ssl_channel_credentials(authority), options)
    return channel, TransmitterStub(channel), invite


@contextlib.contextmanager
def _cancelling(call: Any) -> Iterator[Any]:
    try:
        yield call
    finally:
        call.cancel()


def _translate(failure: grpc.RpcError, address: str) -> tuple[EpaupError, bool]:
    """Our error for a failed call, and whether it came from gRPC and not from the transmitter."""
    code, details = failure.code().name, failure.details() or ""
    trailers: Any = failure.trailing_metadata() or ()
    if (hint := dict(trailers).get(HINT_KEY)) is not None:
        return BY_STATUS.get(code, EpaupError)(details, hint.decode(errors="replace")), False
    if "certificate" in details.lower() or "verification check failed" in details:
        return UnavailableError(
            f"the server at {address} does not have this fleet's TLS certificate, or it has expired",
            "get a new invite from that transmitter, or run `epaup-tx keys renew-tls` there",
        ), True
    reason = {"CANCELLED": "the stream stalled or was closed", "DEADLINE_EXCEEDED": "no answer"}
    return UnavailableError(
        f"cannot reach the transmitter at {address}: "
        f"{reason.get(code) or details.rpartition(': ')[2] or code}",
        "check that `epaup-tx serve` is running, and listens where this machine can reach it",
    ), True
