"""What surrounds the routes of an inference server: access, errors, streaming and stopping.

A route is given its `Caller`, and fails by raising one of our errors. It is cancelled if its
client goes. Everything here runs on the port's one thread.
"""

import asyncio
import functools
import logging
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    aclosing,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)

from aiohttp import web

from epaup.errors import EpaupError, NotFoundError, UnavailableError, explain
from epaup.names import split_address
from epaup.transport.http import Connections, health_routes, serve_http
from epaup.transport.inference.access import Access, Caller
from epaup.transport.inference.answer import (
    Answer,
    ClientGoneError,
    NotYetError,
    error_body,
    http_status,
)
from epaup.transport.inference.request import plain_header

log = logging.getLogger("epaup.api")

Outcome = web.Response | AbstractAsyncContextManager[Answer]
"""A response, or a block within which an answer is to be passed on."""
Route = Callable[[web.Request, Caller], Awaitable[Outcome]]


class Api:
    """`routes` are by method and path, as "GET /v1/models". Only health needs no key."""

    def __init__(self, routes: Mapping[str, Route], access: Access, is_ready: Callable[[], bool]):
        self.connections = Connections()
        self._routes = {**routes, "* /{path:.*}": _no_such_route}
        self._access = access
        self._is_ready = is_ready
        self._is_stopping = False
        self._deadlines: set[asyncio.Timeout] = set()  # One for each request under way.

    def is_ready(self) -> bool:
        return self._is_ready() and not self._is_stopping

    @contextmanager
    def serving(
        self,
        listen: str,
        stop_grace: float,
        beside: AbstractAsyncContextManager[None] | None = None,
    ) -> Iterator[str]:
        """Answer from a thread of its own. Gives the HOST:PORT that was bound.

        When the block ends, requests under way have `stop_grace` seconds to finish. `beside` is
        held open on that thread's loop until they have.
        """
        app = web.Application()
        app.on_response_prepare.append(_add_headers)
        app.add_routes(health_routes(self.is_ready))
        for line, route in self._routes.items():
            method, path = line.split()
            app.add_routes([web.route(method, path, functools.partial(self._handle, route))])
        lifetime = self._lifetime(stop_grace, beside or nullcontext())
        with (
            self._access.bind(listen) as listener,
            serve_http(app, listener, self.connections, lifetime) as port,
        ):
            yield f"{split_address(listen)[0]}:{port}"

    async def _handle(self, route: Route, request: web.Request) -> web.StreamResponse:
        reply = _Reply(request)
        try:
            caller = self._access.admit(request.headers)
            async with self._until_stopped() if request.method == "POST" else nullcontext():
                outcome = await route(request, caller)
                if isinstance(outcome, web.Response):
                    return outcome
                async with outcome as answer:
                    return await reply.pass_on(answer)
        except ClientGoneError:
            return web.Response()
        except (EpaupError, OSError) as error:
            # Its frames hold the body, which would otherwise stay until a garbage collection.
            traceback.clear_frames(error.__traceback__)
            return await reply.fail(explain(error), close=self._is_stopping)
        except Exception:
            log.exception("a request to %r failed", request.path)
            return await reply.fail(EpaupError("the request failed", "the server's log says why"))

    @asynccontextmanager
    async def _until_stopped(self) -> AsyncIterator[None]:
        if self._is_stopping:
            raise _stopping()
        deadline = asyncio.timeout(None)
        self._deadlines.add(deadline)
        try:
            async with deadline:
                yield
        except TimeoutError:
            if deadline.expired():
                raise _stopping() from None
            raise
        finally:
            self._deadlines.discard(deadline)

    @asynccontextmanager
    async def _lifetime(
        self, stop_grace: float, beside: AbstractAsyncContextManager[None]
    ) -> AsyncIterator[None]:
        async with beside:
            yield
            await self._drain(stop_grace)

    async def _drain(self, seconds: float) -> None:
        self._is_stopping = True
        if self._deadlines:
            log.info("waiting up to %g s for %d requests", seconds, len(self._deadlines))
        end = asyncio.get_running_loop().time() + seconds
        for deadline in self._deadlines:
            deadline.reschedule(end)
        while self._deadlines:
            await asyncio.sleep(0.01)


class _Reply:
    """A response whose status goes out with its first bytes, so an early failure has its own."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._stream = web.StreamResponse()

    async def pass_on(self, answer: Answer) -> web.StreamResponse:
        headers = {"content-type": answer.content_type, **answer.headers}
        async with aclosing(answer.body) as chunks:
            if not answer.is_stream:
                body = b"".join([chunk async for chunk in chunks])
                return web.Response(status=answer.status, headers=headers, body=body)
            self._stream = web.StreamResponse(status=answer.status, headers=headers)
            async for chunk in chunks:
                await self._write(chunk)
        return self._stream

    async def fail(self, error: EpaupError, close: bool = False) -> web.StreamResponse:
        status = http_status(error)
        body = error_body(status, error)
        if self._stream.prepared:
            with suppress(ClientGoneError):
                await self._write(b"\nevent: error\ndata: %b\n\n" % body)
            return self._stream
        response = web.Response(status=status, body=body, content_type="application/json")
        if status == 401:
            response.headers["www-authenticate"] = "Bearer"
        if isinstance(error, NotYetError):
            response.headers["retry-after"] = "1"
        if close:
            response.force_close()
        return response

    async def _write(self, chunk: bytes) -> None:
        try:
            await self._stream.prepare(self._request)
            await self._stream.write(chunk)
        except ConnectionError:
            raise ClientGoneError from None


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["cache-control"] = "no-store"
    if request_id := plain_header(request, "x-request-id"):
        response.headers.setdefault("x-request-id", request_id)


def _stopping() -> UnavailableError:
    return UnavailableError("the server is stopping", "send the request again")


async def _no_such_route(request: web.Request, caller: Caller) -> Outcome:
    raise NotFoundError(
        f"there is no {request.method} {request.path!r:.80}",
        "only inference routes are served, such as POST /v1/chat/completions and GET /v1/models",
    )
