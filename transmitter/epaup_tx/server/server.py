"""The running transmitter: the gRPC server and its chores."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from epaup.errors import ConflictError, EpaupError, InputError, UnavailableError, explain
from epaup.names import split_address
from epaup.system import disk
from epaup.transport.channel import SERVER_OPTIONS, grpc
from epaup.trust.invite import encode_invite, home_invite
from epaup_proto.v1 import transmitter_pb2, transmitter_pb2_grpc
from epaup_tx.defaults import KEEP_VERSIONS
from epaup_tx.fleet import certificates
from epaup_tx.fleet.home import Home, no_fleet
from epaup_tx.fleet.setup import ensure_set_up
from epaup_tx.server.feed import Feed
from epaup_tx.server.links import Links
from epaup_tx.server.metrics import Metrics
from epaup_tx.server.presence_writer import PresenceWriter
from epaup_tx.server.servicer import Servicer
from epaup_tx.storage import presence
from epaup_tx.storage.access import Tls
from epaup_tx.storage.blobs import FolderBlobs
from epaup_tx.storage.repository import Repository
from epaup_tx.storage.retention import collect

log = logging.getLogger("epaup.transmitter")

SERVICE = transmitter_pb2.DESCRIPTOR.services_by_name["Transmitter"].full_name
_POLL_SECONDS = 0.2  # For what other processes write to the catalog.
_COLLECT_SECONDS = 30
_EXAMINE_AGAIN_SECONDS = 600
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


@dataclass(frozen=True)
class Options:
    listen: str
    metrics: str | None = None
    mirror_listen: str | None = None
    presign: bool | None = None
    keep: int = KEEP_VERSIONS
    replica: bool = False
    """Leave nothing in the home. A new fleet's keys would be lost with one that does not last."""


def serve(home: Home, options: Options) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    split_address(options.listen)
    is_shared = bool(home.backends.catalog)
    if options.replica and not is_shared:
        raise InputError("a replica needs a shared catalog", "give --catalog and --blobs")
    if options.mirror_listen and home.backends.blobs.startswith("s3:"):
        raise InputError("mirrors fill from the bucket itself", "leave out --mirror-listen")
    if not options.replica:
        ensure_set_up(home)
    with contextlib.ExitStack() as stack:
        repository = stack.enter_context(contextlib.closing(home.open_repository()))
        if options.replica and repository.fleet() is None:
            raise no_fleet(repository)
        collect(repository, [], options.keep)  # Checks `keep`, and clears away dead uploads.
        is_the_homes = not options.replica and _take(stack, home)
        if not is_shared:
            if not is_the_homes:
                raise ConflictError(
                    f"a transmitter is already serving {home.path}",
                    "use that one, or another EPAUP_HOME",
                )
            presence.sign_off(repository.database, None)
        _allow_many_sockets()
        asyncio.run(_run(stack, home if is_the_homes else None, repository, options))


def _take(stack: contextlib.ExitStack, home: Home) -> bool:
    """Become the server that the home's own programs call, unless another is."""
    try:
        stack.enter_context(disk.lock(disk.make_folder(home.data, 0o700), wait=False))
    except BlockingIOError:
        return False
    home.remember(home.backends)
    return True


def _allow_many_sockets() -> None:
    """Each receiver takes one, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 10240):  # macOS refuses its own "unlimited".
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return


async def _run(
    stack: contextlib.ExitStack, home: Home | None, repository: Repository, options: Options
) -> None:
    server, stopped = _Server(repository, options), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    host, port = split_address(options.listen)[0], await server.start(options.listen)
    try:
        if options.metrics:
            serving = server.metrics.serving(options.metrics, lambda: server.ready)
            log.info("metrics and health on http://%s", stack.enter_context(serving))
        if options.mirror_listen and isinstance(repository.blobs, FolderBlobs):
            serving = server.links.serving(repository.blobs, options.mirror_listen)
            log.info("blobs for mirrors on http://%s", stack.enter_context(serving))
        # With thousands of open calls, a full collection would otherwise walk every module too.
        gc.freeze()
        with (
            _advertising(home, host, port, server.feed.access.tls)
            if home
            else contextlib.nullcontext()
        ):
            place = f"with its home in {home.path}" if home else f"for {repository.database.label}"
            log.info("listening on %s:%d, %s", host, port, place)
            await stopped.wait()
    finally:
        await server.stop()
    log.info("stopped")


@contextlib.contextmanager
def _advertising(home: Home, host: str, port: int, tls: Tls) -> Iterator[None]:
    invite = home_invite(home.path)
    invite.address = f"{_LOOPBACK.get(host, host)}:{port}"
    invite.ca_certificate, invite.server_name = tls.tls_authority, tls.tls_name.decode()
    if invite != home_invite(home.path):
        disk.write_file(home.invite, encode_invite(invite).encode())
    home.serving.write_text(f"{host}:{port}")
    with disk.lock(home.serving):
        yield


class _Server:
    def __init__(self, repository: Repository, options: Options) -> None:
        self.feed = Feed(repository.database)
        self.metrics = Metrics(self.feed)
        self.links = Links(repository.blobs, options.presign, lambda: self.feed.access.tls.tls_key)
        self.ready = False
        self._repository, self._keep = repository, options.keep
        self._clerk = PresenceWriter(repository.database, self.metrics.roll_writes.inc)
        self._servicer = Servicer(repository, self.feed, self._clerk, self.metrics, self.links)
        self._health = health.aio.HealthServicer()
        self._grpc = grpc.aio.server(options=SERVER_OPTIONS)
        self._tasks: list[asyncio.Task[None]] = []
        self._announced, self._stopping = asyncio.Event(), threading.Event()
        self._next_sweep = 0.0
        self._examined: dict[tuple[str, str], float] = {}

    async def start(self, listen: str) -> int:
        await self._poll()
        transmitter_pb2_grpc.add_TransmitterServicer_to_server(self._servicer, self._grpc)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        reflection.enable_server_reflection(
            [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc
        )
        try:
            port = self._grpc.add_secure_port(listen, self._credentials())
        except RuntimeError:
            raise UnavailableError(
                f"cannot listen on {listen}: it is in use, or not an address of this machine",
                "choose another with --listen; port 0 takes any that is free",
            ) from None
        await self._grpc.start()
        chores = [
            _every(_POLL_SECONDS, self._poll, self._announced),
            _every(presence.HEARTBEAT_SECONDS, self._heartbeat),
            _every(_COLLECT_SECONDS, self._collect),
            _every(1, self._examine),
            _every(3600, self._look_ahead),
        ]
        self._tasks = [asyncio.create_task(job) for job in [self._clerk.run(), *chores]]
        self._listen_to_replicas()
        return port

    async def stop(self) -> None:
        self.ready = False
        self._stopping.set()
        await self._health.enter_graceful_shutdown()
        self.feed.close()
        await self._grpc.stop(grace=2)
        for task in self._tasks:
            task.cancel()
        with contextlib.suppress(EpaupError):
            await asyncio.to_thread(
                presence.sign_off, self._repository.database, self._clerk.server
            )

    def _listen_to_replicas(self) -> None:
        loop = asyncio.get_running_loop()

        def hear(topic: str) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(
                    self._clerk.note_written if topic == presence.REPORTED else self._announced.set
                )

        listen = self._repository.database.listen
        threading.Thread(None, listen, "epaup-listen", (hear, self._stopping), daemon=True).start()

    def _credentials(self) -> grpc.ServerCredentials:
        """A renewed certificate is served from the next connection on."""
        served = self.feed.access.tls

        def renewed() -> grpc.ServerCertificateConfiguration | None:
            nonlocal served
            before, served = served, self.feed.access.tls
            return None if served == before else configuration()

        def configuration() -> grpc.ServerCertificateConfiguration:
            return grpc.ssl_server_certificate_configuration([(served.tls_key, served.tls_chain)])

        return grpc.dynamic_ssl_server_credentials(configuration(), renewed)  # type: ignore[arg-type]

    async def _poll(self) -> None:
        was_ready = self.ready
        try:
            await self.feed.refresh()
            if not was_ready:
                await self._heartbeat()
            self.ready = True
        except EpaupError:
            self.ready = False
            raise
        finally:
            if self.ready != was_ready:
                statuses = health_pb2.HealthCheckResponse
                for service in ("", SERVICE):
                    await self._health.set(
                        service, statuses.SERVING if self.ready else statuses.NOT_SERVING
                    )

    async def _heartbeat(self) -> None:
        await asyncio.to_thread(presence.heartbeat, self._repository.database, self._clerk.server)

    async def _collect(self) -> None:
        names = sorted(self.feed.uncollected)
        self.feed.uncollected.clear()
        collected = await asyncio.to_thread(collect, self._repository, names, self._keep)
        if collected.blobs:
            log.info("collected %d releases and %d blobs", collected.releases, collected.blobs)

    async def _examine(self) -> None:
        now = time.monotonic()
        self._examined = {
            k: at for k, at in self._examined.items() if at > now - _EXAMINE_AGAIN_SECONDS
        }
        while self._servicer.complaints:
            name, record = complaint = self._servicer.complaints.pop()
            if complaint not in self._examined:
                self._examined[complaint] = now
                if not await asyncio.to_thread(self._repository.examine, name, record):
                    log.error(
                        "a blob of %s is damaged; its next publish will not build on it", name
                    )

    async def _look_ahead(self) -> None:
        expires = certificates.expiry(self.feed.access.tls.tls_chain)
        if expires < datetime.now(UTC) + timedelta(30):
            log.warning(
                "the TLS certificate ends on %s; run `epaup-tx keys renew-tls`", expires.date()
            )
        await asyncio.to_thread(presence.forget_absent, self._repository.database)
        # For blobs that an upload left, under a name that no one has published to since.
        if time.monotonic() > self._next_sweep:
            self.feed.uncollected.update(await asyncio.to_thread(self._repository.blobs.names))
            self._next_sweep = time.monotonic() + 86400


async def _every(
    seconds: float, chore: Callable[[], Awaitable[None]], sooner: asyncio.Event | None = None
) -> None:
    """Repeat a chore. A fault is logged once, and does not end it."""
    last, sooner = "", sooner or asyncio.Event()
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await sooner.wait()
        sooner.clear()
        try:
            await chore()
            last = ""
        except (EpaupError, OSError) as error:
            if (fault := explain(error).line) != last:
                log.warning("%s", last := fault)
        except Exception as error:
            if repr(error) != last:
                log.exception("%s failed", chore.__name__.strip("_"))
            last = repr(error)
