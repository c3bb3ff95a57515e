"""One OpenAI-compatible endpoint for every engine. A request holds one version to its end."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
import json
import logging
import socket
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Message, Receive, Scope, Send

from epaup.errors import (
    EpaupError,
    InputError,
    NotFoundError,
    ScopeError,
    TokenError,
    UnavailableError,
    explain,
)
from epaup.limits import LIMITS
from epaup.names import split_address, split_version
from epaup.transport.http import bind, serve_http
from epaup_rx.engines.protocol import Endpoint, StoredRelease, error_body

if TYPE_CHECKING:
    from epaup_rx.receiver import Receiver

log = logging.getLogger("epaup.front")

_ENDPOINTS: dict[str, Endpoint] = {
    "/v1/completions": "completions",
    "/v1/chat/completions": "chat/completions",
}
_STALL_SECONDS = 60


class _TooLargeError(InputError):
    pass


_STATUSES: dict[type[EpaupError], int] = {
    InputError: 400,
    TokenError: 401,
    ScopeError: 403,
    NotFoundError: 404,
    _TooLargeError: 413,
    EpaupError: 500,
}


@contextmanager
def serve_front(receiver: Receiver, listen: str, api_key: str | None) -> Iterator[str]:
    """Answer on `listen` from a thread of its own. Gives the HOST:PORT that was bound."""
    api_key = (api_key or "").strip()
    with (
        bind_front(listen, api_key) as listener,
        serve_http(_Front(receiver, api_key), listener) as port,
    ):
        yield f"{split_address(listen)[0]}:{port}"


def bind_front(listen: str, api_key: str | None) -> socket.socket:
    """The listening socket, which without a key must be on loopback."""
    if (api_key or "").strip():
        return bind(listen)
    if _is_loopback(split_address(listen)[0]):
        listener = bind(listen)
        # A machine can give "localhost" another meaning.
        if _is_loopback(listener.getsockname()[0]):
            return listener
        listener.close()
    raise InputError(
        f"{listen} can be reached from other machines, and there is no API key",
        "set EPAUP_API_KEY, or listen on 127.0.0.1",
    )


class _Front:
    """The ASGI application."""

    def __init__(self, receiver: Receiver, api_key: str) -> None:
        self._receiver, self._key = receiver, api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, reply = Request(scope, receive), _Reply(send)
        try:
            endpoint = _ENDPOINTS.get(scope["path"])
            if scope["path"] not in ("/healthz", "/readyz"):
                self._admit(request.headers)
            if endpoint and request.method == "POST":
                await self._complete(endpoint, await _read_json(request), receive, reply)
            else:
                await self._report(request.method, scope["path"])(scope, receive, send)
        except ClientDisconnect:
            pass
        except (EpaupError, OSError) as error:
            await reply.fail(explain(error))
        except Exception:
            log.exception("a request to %r failed", scope["path"])
            await reply.fail(EpaupError("the request failed", "the receiver's log says why"))

    def _admit(self, headers: Headers) -> None:
        if self._key:
            scheme, _, token = headers.get("authorization", "").encode("latin-1").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._key):
                raise TokenError("the API key is missing or wrong", "send EPAUP_API_KEY's value")
            return
        # Any web page can post to loopback, and read the answer if it points its own name there.
        host = headers.get("host", "localhost")
        host = host if host.endswith("]") else host.rpartition(":")[0] or host
        if "origin" in headers or not _is_loopback(host):
            raise ScopeError(
                "with no API key, web pages and other host names are not answered",
                "set EPAUP_API_KEY, and send it with each request",
            )

    def _report(self, method: str, path: str) -> Response:
        receiver = self._receiver
        match path if method in ("GET", "HEAD") else None:
            case "/healthz":
                return PlainTextResponse("ok\n")
            case "/readyz" if receiver.ready:
                return PlainTextResponse("ready\n")
            case "/readyz":
                return PlainTextResponse("not ready\n", 503)
            case "/metrics":
                return Response(receiver.metrics(), media_type="text/plain; version=0.0.4")
            case "/v1/models":
                models = [_model(release) for _, release in sorted(receiver.live().items())]
                return JSONResponse({"object": "list", "data": models})
            case str() if path.startswith("/v1/models/"):
                wanted = path.removeprefix("/v1/models/")
                release = receiver.live().get(wanted.partition("@")[0])
                if release is None or wanted not in (release.name, release.label):
                    raise NotFoundError(f"{wanted!r:.80} is not live here", "GET /v1/models")
                return JSONResponse(_model(release))
        raise NotFoundError(
            f"there is no {method} {path!r:.80}",
            f"POST to {' or '.join(_ENDPOINTS)}, or GET /v1/models",
        )

    async def _complete(
        self, endpoint: Endpoint, body: dict[str, Any], receive: Receive, reply: _Reply
    ) -> None:
        """Answer, unless the client goes first. With the body read, only that is left to hear."""
        work = asyncio.ensure_future(self._answer(endpoint, body, reply))
        gone = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()
            await reply.end()

    async def _answer(self, endpoint: Endpoint, body: dict[str, Any], reply: _Reply) -> None:
        receiver, engine, wanted = self._receiver, self._receiver.engine, body.get("model")
        if engine is None:
            raise NotFoundError("this receiver runs no model", "start it with --model or --engine")
        if not isinstance(wanted, str):
            raise InputError("model must be an adapter's name, or name@version", "GET /v1/models")
        try:
            split_version(wanted)
        except InputError:
            raise NotFoundError(f"no adapter is named {wanted!r:.80}", "GET /v1/models") from None
        was_ready = receiver.ready
        try:
            async with receiver.use_async(wanted, timeout=0) as lease:
                answer = await engine.answer(lease.loaded, endpoint, body)
                async with aclosing(answer.body) as chunks:
                    reply.prepare(answer.status, answer.content_type, lease.label, lease.digest)
                    async for chunk in chunks:
                        await reply.write(chunk)
        except NotFoundError as error:
            if was_ready:
                raise
            raise UnavailableError(error.message, "the receiver is still starting") from None


class _Reply:
    """A response whose status goes out with its first bytes, so an early failure has its own."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._start: Message | None = None
        self._begun = self._is_stream = False

    def prepare(self, status: int, content_type: str, version: str = "", digest: str = "") -> None:
        headers = {
            "content-type": content_type,
            "cache-control": "no-store",
            "x-epaup-version": version,
            "x-epaup-digest": digest,
            "www-authenticate": "Bearer" if status == 401 else "",
        }
        raw = [(name.encode(), value.encode()) for name, value in headers.items() if value]
        self._start = {"type": "http.response.start", "status": status, "headers": raw}
        self._is_stream = content_type.startswith("text/event-stream")

    async def write(self, data: bytes, more: bool = True) -> None:
        try:
            # A client that stops reading must not keep its version loaded for ever.
            async with asyncio.timeout(_STALL_SECONDS):
                if self._start and not self._begun:
                    self._begun = True
                    await self._send(self._start)
                await self._send({"type": "http.response.body", "body": data, "more_body": more})
        except TimeoutError:
            raise ClientDisconnect from None

    async def end(self) -> None:
        await self.write(b"", more=False)

    async def fail(self, error: EpaupError) -> None:
        status = _STATUSES.get(type(error), 503)
        with suppress(ClientDisconnect):
            if not self._begun:
                self.prepare(status, "application/json")
                await self.write(error_body(status, error), more=False)
            elif self._is_stream:
                await self.write(b"\ndata: %b\n\n" % error_body(status, error), more=False)
            # Otherwise the connection is cut, which tells the client that the body is not whole.


async def _read_json(request: Request) -> dict[str, Any]:
    data, limit = bytearray(), LIMITS.request_bytes
    too_large = _TooLargeError(f"the request is past the limit of {limit:,} bytes", "send less")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    try:
        async with asyncio.timeout(_STALL_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > limit:
                    raise too_large
    except TimeoutError:
        raise InputError(f"the request did not arrive within {_STALL_SECONDS} s") from None
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the request is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise InputError("the request must be one JSON object")
    return body


def _model(release: StoredRelease) -> dict[str, Any]:
    return {
        "id": release.name,
        "object": "model",
        "created": 0,
        "owned_by": "epaup",
        "version": release.version,
        "digest": release.digest,
    }


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
