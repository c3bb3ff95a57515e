"""Serve HTTP from a thread of its own.

A port keeps to a share of the process's file descriptors, so that clients which leak connections
cannot take those that fetching and loading need.
"""

import asyncio
import resource
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from typing import Any, cast

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from epaup.errors import UnavailableError
from epaup.limits import LIMITS
from epaup.names import split_address
from epaup.system.threads import Workers

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Longer than clients and load balancers keep an idle connection, so that they close first.
_IDLE_SECONDS = 75
_STALL_SECONDS = 60
_SHUTDOWN_SECONDS = 10
_BACKLOG = 2048
_ACCEPTED_AT_ONCE = 32

_renderers = Workers(2, "epaup-metrics")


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

    async def keep_closing_idle(self) -> None:
        """Part of a request is no activity, so a client cannot hold on by dripping its headers.

        Nor is an answer that waits to be read, or its version would stay loaded for ever.
        """
        while True:
            await asyncio.sleep(1)
            now = time.monotonic()
            for connection, last_active in list(self._last_active.items()):
                if connection.is_busy and not connection.has_stalled():
                    self.touch(connection)
                elif now - last_active > (_STALL_SECONDS if connection.is_busy else _IDLE_SECONDS):
                    self._close(connection, "idle")

    def close_all(self) -> None:
        for connection in self._last_active:
            connection.wire.abort()

    def _close(self, connection: "_Connection", reason: str) -> None:
        self.discard(connection)
        self.closed[reason] += 1
        connection.wire.abort()


class _Connection(web.RequestHandler):
    wire: asyncio.Transport
    """aiohttp forgets its `transport` on closing it, when there may still be bytes to send."""

    def __init__(self, server: web.Server, port: Connections) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,  # A small body could stand for gigabytes.
        )
        self._port = port
        self._answering: asyncio.Task[Any] | None = None
        self._unsent = 0

    @property
    def is_busy(self) -> bool:
        return self._answering is not None

    def has_stalled(self) -> bool:
        """Whether the same bytes are waiting for the client as when this was last asked."""
        before = self._unsent
        self._unsent = self.wire.get_write_buffer_size()
        return 0 < self._unsent == before

    def begin_request(self) -> None:
        """Each request has a task of its own, which ends when its response has been written."""
        self._answering = asyncio.current_task()
        assert self._answering
        self._answering.add_done_callback(self._end_request)
        self._port.touch(self)

    def _end_request(self, task: asyncio.Task[Any]) -> None:
        if task is self._answering:
            self._answering = None
            self._port.touch(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.wire = cast(asyncio.Transport, transport)
        self._port.add(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._port.discard(self)
        super().connection_lost(exc)

    def log_exception(self, *args: Any, **kw: Any) -> None:
        """Any client could flood the log with malformed requests, whose errors may quote a key."""
        if not isinstance(kw.get("exc_info"), HttpProcessingError | web.RequestPayloadError):
            super().log_exception(*args, **kw)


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
    app: web.Application,
    listener: socket.socket,
    connections: Connections | None = None,
    lifetime: AbstractAsyncContextManager[None] | None = None,
) -> Iterator[int]:
    """Serve until the block ends. Gives the port. A handler is cancelled if its client goes.

    `lifetime` is entered on the server's loop, and left while the port still answers.
    """
    if connections is None:
        connections = Connections()
    started: Future[None] = Future()
    stop: Future[None] = Future()

    async def serve() -> None:
        try:
            async with _listening(app, listener, connections), lifetime or nullcontext():
                started.set_result(None)
                await asyncio.wrap_future(stop)
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    thread = threading.Thread(None, asyncio.run, "epaup-http", (serve(),), daemon=True)
    thread.start()
    try:
        started.result()
        yield listener.getsockname()[1]
    finally:
        stop.set_result(None)
        thread.join()


@asynccontextmanager
async def _listening(
    app: web.Application, listener: socket.socket, connections: Connections
) -> AsyncIterator[None]:
    app.middlewares.insert(0, _mark_busy)
    app.on_response_prepare.append(_hide_versions)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=_SHUTDOWN_SECONDS)
    await runner.setup()
    server = runner.server
    assert server
    accepting = await asyncio.get_running_loop().create_server(
        lambda: _Connection(server, connections), sock=listener, backlog=_ACCEPTED_AT_ONCE
    )
    # asyncio has one number for the kernel's queue and for how many it accepts in one go.
    # The second must be small, since none is counted until all are accepted.
    listener.listen(_BACKLOG)
    closing_idle = asyncio.create_task(connections.keep_closing_idle())
    try:
        yield
    finally:
        accepting.close()
        closing_idle.cancel()
        await runner.cleanup()
        connections.close_all()


@web.middleware
async def _mark_busy(request: web.Request, handler: Handler) -> web.StreamResponse:
    cast(_Connection, request.protocol).begin_request()
    return await handler(request)


async def _hide_versions(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.pop("Server", None)


def health_routes(is_ready: Callable[[], bool]) -> list[web.RouteDef]:
    """/healthz and /readyz. `is_ready` must not block."""

    async def health(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readiness(request: web.Request) -> web.Response:
        if is_ready():
            return web.Response(text="ready\n")
        return web.Response(text="not ready\n", status=503)

    return [web.get("/healthz", health), web.get("/readyz", readiness)]


async def metrics_page(render: Callable[[], bytes]) -> web.Response:
    """Made on another thread, since with many names it takes a while."""
    page = await asyncio.wrap_future(_renderers.submit(render))
    return web.Response(body=page, headers={"Content-Type": METRICS_TYPE})


@contextmanager
def serve_monitoring(
    listen: str, metrics: Callable[[], bytes], is_ready: Callable[[], bool]
) -> Iterator[str]:
    """Answer /metrics, /healthz and /readyz, with no key. Gives the HOST:PORT that was bound."""

    async def page(request: web.Request) -> web.Response:
        return await metrics_page(metrics)

    app = web.Application()
    app.add_routes([web.get("/metrics", page), *health_routes(is_ready)])
    with bind(listen) as listener, serve_http(app, listener) as port:
        yield f"{split_address(listen)[0]}:{port}"
