"""Whether a transmitter can do its work, for /readyz and for gRPC's health service."""

import math
import time
from collections.abc import Awaitable, Callable

from grpc_health.v1 import health, health_pb2

_PATIENCE_SECONDS = 5


class Probe:
    """One thing that the server depends on. A check that hangs counts as a failure."""

    def __init__(self, check: Callable[[], Awaitable[object]]) -> None:
        self._check = check
        self._has_failed = False
        self._began = math.inf

    @property
    def is_well(self) -> bool:
        return not self._has_failed and time.monotonic() - self._began < _PATIENCE_SECONDS

    async def run(self) -> None:
        self._began = time.monotonic()
        try:
            await self._check()
            self._has_failed = False
        except Exception:
            self._has_failed = True
            raise
        finally:
            self._began = math.inf


class Health:
    def __init__(self, service: str, probes: list[Probe]) -> None:
        self.servicer = health.aio.HealthServicer()
        self._service = service
        self._probes = probes
        self._is_stopping = False
        self._told: bool | None = None

    def is_ready(self) -> bool:
        """Any thread may ask."""
        return not self._is_stopping and all(probe.is_well for probe in self._probes)

    async def tell_grpc(self) -> None:
        is_ready = self.is_ready()
        if is_ready == self._told:
            return
        self._told = is_ready
        statuses = health_pb2.HealthCheckResponse
        for service in ("", self._service):
            await self.servicer.set(service, statuses.SERVING if is_ready else statuses.NOT_SERVING)

    async def stop(self) -> None:
        self._is_stopping = True
        await self.servicer.enter_graceful_shutdown()
