"""HTTP to one inference server: short calls, and the relay of clients' requests."""

import asyncio
import functools
import io
import json
import re
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from epaup.errors import InputError, UnavailableError
from epaup.limits import MIB
from epaup.transport.inference.answer import (
    DIGEST_HEADER,
    EVENT_STREAM,
    VERSION_HEADER,
    Answer,
    whole,
)
from epaup.transport.inference.request import ModelRequest
from epaup.transport.resolver import Resolver

_CONNECT_SECONDS = 5.0
_IDLE_SECONDS = 2.0  # Under the servers' own 5, so that no request meets a closing connection.
_PASSED_HEADERS = ("x-request-id", "retry-after", VERSION_HEADER, DIGEST_HEADER)

# Generated text cannot match: inside a JSON string every quote is escaped.
_ANY_MODEL = re.compile(rb'"model": ?"(?:[^"\\]|\\.)*"')
# These answers can hold a tool's arguments or the client's metadata, with a "model" of their own.
_ROUTES_WITH_OBJECTS = ("/v1/messages", "/v1/responses", "/cohere/")


@dataclass(frozen=True)
class Response:
    """The whole answer to a short call."""

    status_code: int
    headers: Mapping[str, str]
    content: bytes

    @property
    def is_success(self) -> bool:
        return 200 <= self.status_code < 300

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")

    def json(self) -> Any:
        return json.loads(self.content)


class InferenceClient:
    """Any thread or event loop may use it. Proxy variables are ignored."""

    key_hint = "check the API key"
    """What to do when the server refuses our key."""

    def __init__(self, title: str, url: str, api_key: str | None, socket: Path | None = None):
        self.title = title
        self._url = url.rstrip("/")
        self._socket = socket
        self._headers = {"Accept-Encoding": "identity"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, Any]] = {}

    async def ask(self, path: str, body: Any = None, *, timeout: float) -> Response:
        """GET, or POST a body. `timeout` is for the whole call. Raises UnavailableError."""
        method = "GET" if body is None else "POST"
        session = await self._session()
        with self._reaching():
            async with (
                asyncio.timeout(timeout),
                session.request(method, self._url + path, json=body, allow_redirects=False) as got,
            ):
                self._check_key(got.status, refusals=(401, 403))
                return Response(got.status, got.headers, await got.read())

    def ask_blocking(self, path: str, body: Any = None, *, timeout: float) -> Response:
        """`ask`, on a thread of its own, since the caller's may be running an event loop."""
        outcome: Future[Response] = Future()

        async def run() -> None:
            try:
                outcome.set_result(await self.ask(path, body, timeout=timeout))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(None, asyncio.run, "epaup-call", (run(),), daemon=True).start()
        return outcome.result()

    async def forward(
        self, request: ModelRequest, label: str, finished: Callable[[], None] = lambda: None
    ) -> Answer:
        """Pass a request on, and its answer back with `label` as its model.

        Cancelling this, or closing the body early, drops the connection, which is what makes an
        engine stop the work. `finished` is called exactly once, whatever happens.
        """
        with ExitStack() as ending, self._reaching():
            ending.callback(finished)
            content_type, data = request.encode()
            headers = {**request.headers, "Content-Type": content_type}
            if request.digest:
                headers[DIGEST_HEADER] = request.digest
            session = await self._session()
            response = await session.post(
                self._url + request.path,
                data=io.BytesIO(data) if len(data) > MIB else data,  # A large one goes in pieces.
                headers=headers,
                allow_redirects=False,
            )
            ending.callback(response.release)
            # A 403 is about what the client asked for, such as a route that is turned off.
            self._check_key(response.status, refusals=(401,))
            rename = _renaming(request, label)
            if response.content_type == EVENT_STREAM:
                body = self._events(response, rename, ending.pop_all())
                await anext(body)  # Closing a generator runs its clean-up only once it has started.
            else:
                content = await response.read()
                self.check_answer(response.status, content, label)
                body = whole(rename(content))
        headers = {key: response.headers[key] for key in _PASSED_HEADERS if key in response.headers}
        content_type = response.headers.get("Content-Type", "application/json")
        return Answer(response.status, content_type, body, headers)

    def check_answer(self, status: int, content: bytes, label: str) -> None:
        """A subclass raises here, for an answer that its client should not be given."""

    def close(self) -> None:
        self._sessions.clear()

    async def _events(
        self, response: aiohttp.ClientResponse, rename: Callable[[bytes], bytes], ending: ExitStack
    ) -> AsyncGenerator[bytes, None]:
        """Whole lines, as soon as each has come."""
        with ending, self._reaching():
            yield b""
            rest = b""
            async for chunk in response.content.iter_any():
                lines, newline, rest = (rest + chunk).rpartition(b"\n")
                if newline:
                    yield rename(lines) + newline
            if rest:
                yield rename(rest)

    async def _session(self) -> aiohttp.ClientSession:
        """A session belongs to one event loop."""
        loop = asyncio.get_running_loop()
        entry = self._sessions.get(loop)
        if entry is None:
            keeper = self._keep_session(loop)
            entry = self._sessions[loop] = (await anext(keeper), keeper)
        return entry[0]

    async def _keep_session(
        self, loop: asyncio.AbstractEventLoop
    ) -> AsyncGenerator[aiohttp.ClientSession, None]:
        """A generator, because its loop closes it on shutting down, or when any thread drops it."""
        connector: aiohttp.BaseConnector
        if self._socket:
            connector = aiohttp.UnixConnector(str(self._socket), force_close=True, limit=0)
        else:
            connector = aiohttp.TCPConnector(
                resolver=Resolver(), keepalive_timeout=_IDLE_SECONDS, limit=0
            )
        session = aiohttp.ClientSession(
            connector=connector,
            headers=self._headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        )
        async with session:
            try:
                yield session
            finally:
                entry = self._sessions.get(loop)
                if entry and entry[0] is session:
                    self._sessions.pop(loop, None)

    def _check_key(self, status: int, refusals: tuple[int, ...]) -> None:
        if status in refusals:
            raise UnavailableError(
                f"{self.title} refuses our API key (HTTP {status})", self.key_hint
            )

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnavailableError(
                f"{self.title} does not answer: {str(error) or 'timed out'}",
                "check that it is running, and read its log",
            ) from None


def complaint(response: Response) -> str:
    """What a failed call says, wherever this server puts it."""
    try:
        found = response.json()
    except ValueError:
        found = response.text
    for key in ("error", "error_message", "message", "detail"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return f"{' '.join(str(found).split()):.500} (HTTP {response.status_code})"


def check_server_url(text: str, what: str, key_variable: str) -> str:
    """A server's root, from its URL as people write it: with or without http:// and /v1."""
    if "@" in text:
        raise InputError(f"{what}'s URL holds a password", f"use {key_variable} instead")
    try:
        url = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        has_address = bool(url.hostname) and url.port != 0 and " " not in url.netloc
        is_valid = url.scheme in ("http", "https") and has_address and not url.query
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(f"{text!r} is not a server's URL", "write it as http://HOST:PORT")
    return f"{url.scheme}://{url.netloc}{url.path}".rstrip("/").removesuffix("/v1")


def check_api_key(api_key: str | None, variable: str) -> str:
    key = (api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError("the API key has characters that HTTP cannot carry", f"check {variable}")
    return key


def _renaming(request: ModelRequest, label: str) -> Callable[[bytes], bytes]:
    """A function that puts `label` in place of the model's name in an answer."""
    pattern = _ANY_MODEL
    if request.path.startswith(_ROUTES_WITH_OBJECTS):
        pattern = re.compile(rb'"model": ?' + re.escape(json.dumps(request.get("model")).encode()))
    replacement = b'"model":' + json.dumps(label).encode().replace(b"\\", b"\\\\")
    return functools.partial(pattern.sub, replacement)
