"""The gRPC server, with the loops that keep it in step with the catalog."""

import asyncio
import contextlib
import functools
import threading

from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from epaup.errors import UnavailableError
from epaup.transport.channel import SERVER_OPTIONS, grpc
from epaup_proto.v1 import transmitter_pb2, transmitter_pb2_grpc
from epaup_tx.server.drafts import TOPIC, Drafts
from epaup_tx.server.feed import Feed
from epaup_tx.server.health import Health, Probe
from epaup_tx.server.links import Links
from epaup_tx.server.metrics import Metrics
from epaup_tx.server.presence_writer import PresenceWriter
from epaup_tx.server.servicer import Servicer
from epaup_tx.server.transfers import on_blob_thread
from epaup_tx.server.upkeep import Upkeep, every
from epaup_tx.storage import presence
from epaup_tx.storage.repository import Repository

SERVICE = transmitter_pb2.DESCRIPTOR.services_by_name["Transmitter"].full_name
_POLL_SECONDS = 0.2  # For what other processes write to the catalog.
_BLOB_CHECK_SECONDS = 5


class Service:
    """It lives on one event loop. The catalog and the blobs are reached from threads."""

    def __init__(self, repository: Repository, presign: bool | None) -> None:
        self.feed = Feed(repository.database)
        self.metrics = Metrics(self.feed)
        self.links = Links(repository.blobs, presign, lambda: self.feed.access.tls.tls_key)
        self._repository = repository
        self._presence = PresenceWriter(repository.database, self.metrics.presence_writes.inc)
        self._upkeep = Upkeep(repository, self.feed)
        self._drafts = Drafts(
            repository, self.feed, has_links=self.links.offered(transmitter_pb2.WAY_DIRECT)
        )
        self._catalog_probe = Probe(self._poll)
        self._blob_probe = Probe(functools.partial(on_blob_thread, repository.blobs.owner))
        self.health = Health(SERVICE, [self._catalog_probe, self._blob_probe])
        self._grpc = grpc.aio.server(options=SERVER_OPTIONS)
        self._tasks: list[asyncio.Task[None]] = []
        self._announced = asyncio.Event()
        self._stopping = threading.Event()
        self._served_tls = self.feed.access.tls

    async def start(self, listen: str) -> int:
        """Gives the port."""
        await self._catalog_probe.run()
        await self.health.tell_grpc()
        port = self._bind(listen)
        await self._grpc.start()
        loops = [
            self._presence.run(),
            every(_POLL_SECONDS, self._catalog_probe.run, self._announced),
            every(_BLOB_CHECK_SECONDS, self._blob_probe.run),
            every(1, self.health.tell_grpc),
            every(presence.HEARTBEAT_SECONDS, self._presence.heartbeat),
            *self._upkeep.loops(),
        ]
        self._tasks = [asyncio.create_task(loop) for loop in loops]
        hear = functools.partial(self._hear, asyncio.get_running_loop())
        listen_to_replicas = functools.partial(
            self._repository.database.listen, hear, self._stopping
        )
        threading.Thread(target=listen_to_replicas, name="epaup-listen", daemon=True).start()
        return port

    async def stop(self) -> None:
        self._stopping.set()
        await self.health.stop()
        self._presence.keep_sessions()
        self.feed.close()
        self._drafts.stop()
        await self._grpc.stop(grace=2)
        for task in self._tasks:
            task.cancel()
        await self._presence.sign_off()

    def _bind(self, listen: str) -> int:
        servicer = Servicer(
            self._repository,
            self.feed,
            self._presence,
            self.metrics,
            self.links,
            self._upkeep,
            self._drafts,
        )
        transmitter_pb2_grpc.add_TransmitterServicer_to_server(servicer, self._grpc)
        health_pb2_grpc.add_HealthServicer_to_server(self.health.servicer, self._grpc)
        reflection.enable_server_reflection(
            [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc
        )
        credentials = grpc.dynamic_ssl_server_credentials(self._certificate(), self._renewed)  # type: ignore[arg-type]
        try:
            return self._grpc.add_secure_port(listen, credentials)
        except RuntimeError:
            raise UnavailableError(
                f"cannot listen on {listen}: it is in use, or not an address of this machine",
                "choose another with --listen; port 0 takes any that is free",
            ) from None

    def _certificate(self) -> grpc.ServerCertificateConfiguration:
        tls = self._served_tls = self.feed.access.tls
        return grpc.ssl_server_certificate_configuration([(tls.tls_key, tls.tls_chain)])

    def _renewed(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC asks at each new connection."""
        if self._served_tls == self.feed.access.tls:
            return None
        return self._certificate()

    async def _poll(self) -> None:
        await self.feed.refresh()
        if not self._presence.is_up:
            await self._presence.heartbeat()

    def _hear(self, loop: asyncio.AbstractEventLoop, topic: str) -> None:
        """On the listening thread: another replica has written."""
        wake = self._presence.note_written if topic == presence.REPORTED else self._announced.set
        if topic.startswith(f"{TOPIC} "):
            wake = functools.partial(self._drafts.hear, topic)
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            loop.call_soon_threadsafe(wake)
