"""Serve an ASGI application from a thread of its own.

A port keeps to a share of the process's file descriptors, so that clients which leak connections
cannot take those that fetching and loading need.
"""

import asyncio
import functools
import logging
import resource
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from typing import Any

import uvicorn
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from epaup.errors import UnavailableError
from epaup.limits import LIMITS
from epaup.names import split_address

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Longer than clients and load balancers keep an idle connection, so that they close first.
_IDLE_SECONDS = 75
_SHUTDOWN_SECONDS = 10
_BACKLOG = 2048
_ACCEPTED_AT_ONCE = 32

# uvicorn warns of each malformed request, with which any client could flood the log.
_protocol_log = logging.getLogger("epaup.http")
_protocol_log.setLevel(logging.ERROR)


class Connections:
    """The open connections of one port. Only the port's own thread changes them."""

    def __init__(self) -> None:
        self.closed = {"idle": 0, "full": 0}
        """How many we have closed, for each reason."""
        self._last_active: dict[_Connection, float] = {}  # The least recent comes first.
        self._most = LIMITS.connections
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if descriptors != resource.RLIM_INFINITY:
            # A relayed request takes a second descriptor. Half are left for everything else.
            self._most = min(self._most, descriptors // 4)

    def __len__(self) -> int:
        return len(self._last_active)

    def add(self, connection: "_Connection") -> None:
        """When the port is full, the connection idle for longest goes, which may be the new one."""
        self._last_active[connection] = time.monotonic()
        if len(self._last_active) > self._most:
            self._close(next(each for each in self._last_active if not each.is_busy), "full")

    def touch(self, connection: "_Connection") -> None:
        if self._last_active.pop(connection, None) is not None:
            self._last_active[connection] = time.monotonic()

    def discard(self, connection: "_Connection") -> None:
        self._last_active.pop(connection, None)

    def close_idle(self) -> None:
        """Part of a request is no activity, so a client cannot hold on by dripping its headers."""
        now = time.monotonic()
        for connection, last_active in list(self._last_active.items()):
            if connection.is_busy:
                self.touch(connection)
            elif now - last_active > _IDLE_SECONDS:
                self._close(connection, "idle")

    def _close(self, connection: "_Connection", reason: str) -> None:
        self.discard(connection)
        self.closed[reason] += 1
        connection.transport.abort()


class _Connection(H11Protocol):
    def __init__(self, port: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.logger = _protocol_log
        self._port = port

    @property
    def is_busy(self) -> bool:
        if self.cycle is None or self.transport.is_closing():
            return False
        return not self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._port.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._port.discard(self)
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._port.touch(self)
        super().on_response_complete()


class _Server(uvicorn.Server):
    def __init__(
        self, app: ASGIApp, connections: Connections, lifetime: AbstractAsyncContextManager[None]
    ) -> None:
        protocol: Any = functools.partial(_Connection, connections)
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=protocol,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_ACCEPTED_AT_ONCE,
            timeout_keep_alive=2 * _IDLE_SECONDS,  # `close_idle` comes first, and counts them.
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        super().__init__(config)
        self._connections = connections
        self._lifetime = lifetime

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # Once a second.
            self._connections.close_idle()
        return await super().on_tick(counter)

    async def main_loop(self) -> None:
        async with self._lifetime:
            await super().main_loop()


def bind(listen: str) -> socket.socket:
    host, port = split_address(listen)
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise UnavailableError(
            f"cannot listen on {listen}: {error}", "choose another address"
        ) from None
    # Connections inherit it. Without it, a first token waits for the headers' acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def serve_http(
    app: ASGIApp,
    listener: socket.socket,
    connections: Connections | None = None,
    lifetime: AbstractAsyncContextManager[None] | None = None,
) -> Iterator[int]:
    """Serve until the block ends. Gives the port.

    `lifetime` is entered on the server's loop, and left while the port still answers.
    """
    if connections is None:
        connections = Connections()
    server = _Server(app, connections, lifetime or nullcontext())
    thread = threading.Thread(None, server.run, "epaup-http", ([listener],), daemon=True)
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise UnavailableError("the HTTP server stopped as it started")
            time.sleep(0.005)
        # asyncio has one number for the kernel's queue and for how many it accepts in one go.
        # The second must be small, since none is counted until all are accepted.
        listener.listen(_BACKLOG)
        yield listener.getsockname()[1]
    finally:
        server.should_exit = True
        thread.join()


def health_routes(is_ready: Callable[[], bool]) -> list[Route]:
    """/healthz and /readyz. `is_ready` must not block."""

    async def health(request: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def readiness(request: Request) -> Response:
        if is_ready():
            return PlainTextResponse("ready\n")
        return PlainTextResponse("not ready\n", 503)

    return [Route("/healthz", health), Route("/readyz", readiness)]


@contextmanager
def serve_monitoring(
    listen: str, metrics: Callable[[], bytes], is_ready: Callable[[], bool]
) -> Iterator[str]:
    """Answer /metrics, /healthz and /readyz, with no key. Gives the HOST:PORT that was bound."""
    page = Route("/metrics", lambda request: Response(metrics(), media_type=METRICS_TYPE))
    app = Router([page, *health_routes(is_ready)])
    with bind(listen) as listener, serve_http(app, listener) as port:
        yield f"{split_address(listen)[0]}:{port}"
