"""The running transmitter: the gRPC server and its chores."""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta

from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from epaup import disk
from epaup.channel import SERVER_OPTIONS, grpc
from epaup.errors import ConflictError, EpaupError, UnavailableError, explain
from epaup.invite import encode_invite, home_invite
from epaup.names import split_address
from epaup_proto.v1 import transmitter_pb2, transmitter_pb2_grpc
from epaup_tx import certificates
from epaup_tx.home import Home
from epaup_tx.service import roll
from epaup_tx.service.catalog import reading
from epaup_tx.service.clerk import Clerk
from epaup_tx.service.collect import collect
from epaup_tx.service.feed import Feed
from epaup_tx.service.metrics import Metrics
from epaup_tx.service.repository import Repository
from epaup_tx.service.servicer import Servicer

log = logging.getLogger("epaup.transmitter")

SERVICE = transmitter_pb2.DESCRIPTOR.services_by_name["Transmitter"].full_name
_POLL_SECONDS = 0.2  # For what other processes write to the catalog.
_COLLECT_SECONDS = 30
_EXAMINE_AGAIN_SECONDS = 600
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


def serve(home: Home, listen: str, metrics_listen: str | None, keep: int) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    split_address(listen)
    home.ensure_set_up()
    with contextlib.ExitStack() as stack:
        repository = stack.enter_context(contextlib.closing(home.open_repository()))
        with reading(repository.database) as catalog:
            catalog.keyring()
        try:
            stack.enter_context(disk.lock(home.data, wait=False))
        except BlockingIOError:
            raise ConflictError(
                f"a transmitter is already serving {home.path}",
                "use that one, or another EPAUP_HOME",
            ) from None
        collect(repository, [], keep)  # Checks `keep`, and clears away dead uploads.
        roll.sign_off(repository.database, None)
        asyncio.run(_run(stack, home, repository, listen, metrics_listen, keep))


async def _run(
    stack: contextlib.ExitStack,
    home: Home,
    repository: Repository,
    listen: str,
    metrics_listen: str | None,
    keep: int,
) -> None:
    server = _Server(repository, keep)
    port = await server.start(listen)
    try:
        if metrics_listen:
            address = stack.enter_context(
                server.metrics.serving(metrics_listen, lambda: server.ready)
            )
            log.info("metrics and health on http://%s", address)
        host = split_address(listen)[0]
        invite, tls = home_invite(home.path), server.feed.access.tls
        invite.address = f"{_LOOPBACK.get(host, host)}:{port}"
        invite.ca_certificate, invite.server_name = tls.tls_authority, tls.tls_name.decode()
        if invite != home_invite(home.path):
            disk.write_file(home.invite, encode_invite(invite).encode())
        home.serving.write_text(f"{host}:{port}")
        with disk.lock(home.serving):
            stopped = asyncio.Event()
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, stopped.set)
            log.info("listening on %s:%d, with its home in %s", host, port, home.path)
            await stopped.wait()
    finally:
        await server.stop()
    log.info("stopped")


class _Server:
    def __init__(self, repository: Repository, keep: int) -> None:
        self.feed = Feed(repository.database)
        self.metrics = Metrics(self.feed)
        self.ready = False
        self._repository, self._keep = repository, keep
        self._clerk = Clerk(repository.database)
        self._servicer = Servicer(repository, self.feed, self._clerk, self.metrics)
        self._health = health.aio.HealthServicer()
        self._grpc = grpc.aio.server(options=SERVER_OPTIONS)
        self._tasks: list[asyncio.Task[None]] = []
        self._examined: dict[tuple[str, str], float] = {}

    async def start(self, listen: str) -> int:
        await self._poll()
        await self._heartbeat()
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
            _every(_POLL_SECONDS, self._poll),
            _every(roll.HEARTBEAT_SECONDS, self._heartbeat),
            _every(_COLLECT_SECONDS, self._collect),
            _every(1, self._examine),
            _every(3600, self._look_ahead),
        ]
        self._tasks = [asyncio.create_task(job) for job in [self._clerk.run(), *chores]]
        return port

    async def stop(self) -> None:
        self.ready = False
        await self._health.enter_graceful_shutdown()
        self.feed.close()
        await self._grpc.stop(grace=2)
        for task in self._tasks:
            task.cancel()
        with contextlib.suppress(EpaupError):
            await asyncio.to_thread(roll.sign_off, self._repository.database, self._clerk.server)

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
        await asyncio.to_thread(roll.heartbeat, self._repository.database, self._clerk.server)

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
        await asyncio.to_thread(roll.forget_absent, self._repository.database)
        # For blobs that an upload left, under a name that no one has published to since.
        self.feed.uncollected.update(await asyncio.to_thread(self._repository.blobs.names))


async def _every(seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
    """Repeat a chore. A fault is logged once, and does not end it."""
    last = ""
    while True:
        await asyncio.sleep(seconds)
        try:
            await chore()
            last = ""
        except (EpaupError, OSError) as error:
            if (fault := explain(error).line) != last:
                log.warning("%s", last := fault)
