"""What surrounds the routes of an inference server: access, errors, streaming and stopping.

A route finds its `Caller` in `request.auth`, and fails by raising one of our errors. Everything
here runs on the port's one thread.
"""

import asyncio
import logging
import traceback
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    aclosing,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send

from epaup.errors import EpaupError, NotFoundError, UnavailableError, explain
from epaup.names import split_address
from epaup.transport.http import Connections, serve_http
from epaup.transport.inference.access import Access
from epaup.transport.inference.answer import (
    EVENT_STREAM,
    Answer,
    NotYetError,
    error_body,
    http_status,
)

log = logging.getLogger("epaup.api")

_STALL_SECONDS = 60


class Api:
    """An ASGI application. Only `open_paths` are answered without a key."""

    def __init__(self, routes: Sequence[Route], access: Access, open_paths: Collection[str]):
        self.connections = Connections()
        self.is_stopping = False
        self._router = Router(routes, redirect_slashes=False, default=_no_such_route)
        self._access = access
        self._open_paths = open_paths
        self._deadlines: set[asyncio.Timeout] = set()  # One for each request under way.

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
        lifetime = self._lifetime(stop_grace, beside or nullcontext())
        with (
            self._access.bind(listen) as listener,
            serve_http(self, listener, self.connections, lifetime) as port,
        ):
            yield f"{split_address(listen)[0]}:{port}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        reply = _Reply(send, headers.get("x-request-id"))
        try:
            if scope["path"] not in self._open_paths:
                scope["auth"] = self._access.admit(headers)
            if scope["method"] == "POST":
                await self._route_until_stopped(scope, receive, reply.send)
            else:
                await self._router(scope, receive, reply.send)
        except ClientDisconnect:
            pass
        except (EpaupError, OSError) as error:
            # Its frames hold the body, which would otherwise stay until a garbage collection.
            traceback.clear_frames(error.__traceback__)
            await reply.fail(explain(error), close=self.is_stopping)
        except Exception:
            log.exception("a request to %r failed", scope["path"])
            await reply.fail(EpaupError("the request failed", "the server's log says why"))

    async def _route_until_stopped(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.is_stopping:
            raise _stopping()
        deadline = asyncio.timeout(None)
        self._deadlines.add(deadline)
        try:
            async with deadline:
                await self._router(scope, receive, send)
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
        self.is_stopping = True
        if self._deadlines:
            log.info("waiting up to %g s for %d requests", seconds, len(self._deadlines))
        end = asyncio.get_running_loop().time() + seconds
        for deadline in self._deadlines:
            deadline.reschedule(end)
        while self._deadlines:
            await asyncio.sleep(0.01)


class Relayed(Response):
    """Sends the answer that `answering` gives. If the client goes first, the work is cancelled."""

    def __init__(self, answering: AbstractAsyncContextManager[Answer]) -> None:
        super().__init__()
        self._answering = answering

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.ensure_future(self._send_answer(send))
        gone = asyncio.ensure_future(receive())  # With the body read, only that is left to hear.
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()
            await send(_body(b"", more=False))

    async def _send_answer(self, send: Send) -> None:
        async with self._answering as answer, aclosing(answer.body) as chunks:
            await send(
                _start(answer.status, {"content-type": answer.content_type, **answer.headers})
            )
            async for chunk in chunks:
                await send(_body(chunk, more=True))


class _Reply:
    """A response whose status goes out with its first bytes, so an early failure has its own."""

    def __init__(self, send: Send, request_id: str | None) -> None:
        self._send = send
        self._request_id = request_id
        self._unsent_start: Message | None = None
        self._has_begun = False
        self._is_stream = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._unsent_start = message
            return
        try:
            # A client that stops reading must not keep its version loaded for ever.
            async with asyncio.timeout(_STALL_SECONDS):
                if self._unsent_start:
                    await self._begin(self._unsent_start)
                await self._send(message)
        except TimeoutError:
            raise ClientDisconnect from None

    async def fail(self, error: EpaupError, close: bool = False) -> None:
        status = http_status(error)
        body = error_body(status, error)
        with suppress(ClientDisconnect):
            if not self._has_begun:
                headers = {"content-type": "application/json"}
                if status == 401:
                    headers["www-authenticate"] = "Bearer"
                if isinstance(error, NotYetError):
                    headers["retry-after"] = "1"
                if close:
                    headers["connection"] = "close"
                await self.send(_start(status, headers))
                await self.send(_body(body, more=False))
            elif self._is_stream:
                await self.send(_body(b"\nevent: error\ndata: %b\n\n" % body, more=False))
            # Otherwise the connection is cut, which tells the client that the body is not whole.

    async def _begin(self, start: Message) -> None:
        headers = dict(start["headers"])
        headers[b"cache-control"] = b"no-store"
        if self._request_id:
            headers.setdefault(b"x-request-id", self._request_id.encode("latin-1"))
        self._is_stream = headers.get(b"content-type", b"").startswith(EVENT_STREAM.encode())
        self._unsent_start = None
        self._has_begun = True
        await self._send({**start, "headers": list(headers.items())})


def _start(status: int, headers: dict[str, str]) -> Message:
    raw = [(name.encode(), value.encode(errors="replace")) for name, value in headers.items()]
    return {"type": "http.response.start", "status": status, "headers": raw}


def _body(data: bytes, more: bool) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}


def _stopping() -> UnavailableError:
    return UnavailableError("the server is stopping", "send the request again")


async def _no_such_route(scope: Scope, receive: Receive, send: Send) -> None:
    raise NotFoundError(
        f"there is no {scope['method']} {scope['path']!r:.80}",
        "only inference routes are served, such as POST /v1/chat/completions and GET /v1/models",
    )
