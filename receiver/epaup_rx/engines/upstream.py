"""HTTP to one engine: short calls that manage it, and the relay of clients' requests."""

import asyncio
import json
import re
import ssl
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import Any

import aiohttp
import httpx

from epaup.errors import UnavailableError
from epaup_rx.engines.protocol import Answer, Endpoint

_CONNECT_SECONDS = 5.0
_IDLE_SECONDS = 2.0  # Under the servers' own 5, so that no request meets a closing connection.
# Generated text cannot match: inside a JSON string every quote is escaped.
_MODEL = re.compile(rb'"model": ?"(?:[^"\\]|\\.)*"')


class Upstream:
    """Proxy variables are ignored: an engine shares a disk with us, so it is never far."""

    def __init__(self, title: str, url: str, api_key: str | None, socket: Path | None = None):
        self.title, self._url, self._socket = title, url.rstrip("/"), socket
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        transport = httpx.HTTPTransport(
            verify=url.startswith("https") and ssl.create_default_context(),
            uds=str(socket) if socket else None,
            limits=httpx.Limits(max_keepalive_connections=0),
        )
        self._client = httpx.Client(transport=transport, headers=self._headers, trust_env=False)
        self._sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, Any]] = {}

    def call(self, path: str, body: Any = None, *, timeout: float) -> httpx.Response:
        """GET, or POST a body. Raises UnavailableError for what is no fault of the request."""
        try:
            response = self._client.request(
                "GET" if body is None else "POST",
                self._url + path,
                json=body,
                timeout=httpx.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS)),
            )
        except httpx.HTTPError as error:
            raise self._unreachable(error) from None
        self._check_key(response.status_code)
        if response.status_code in (408, 429, 502, 503, 504):
            raise UnavailableError(f"{self.title} is not ready: {complaint(response)}", "wait")
        return response

    async def relay(
        self,
        endpoint: Endpoint,
        request: dict[str, Any],
        label: str,
        finished: Callable[[], None] = lambda: None,
    ) -> Answer:
        """Pass a request on, and its answer back as `label`'s. Calls `finished` exactly once."""
        head: list[Any] = []
        body = self._exchange(endpoint, request, label, head, finished)
        await anext(body)  # Closing a generator runs its clean-up only once it has started.
        status, content_type = head
        return Answer(status, content_type, body)

    def close(self) -> None:
        self._client.close()
        self._sessions.clear()

    async def _exchange(
        self,
        endpoint: Endpoint,
        request: dict[str, Any],
        label: str,
        head: list[Any],
        finished: Callable[[], None],
    ) -> AsyncGenerator[bytes, None]:
        model = b'"model":' + json.dumps(label).encode()
        try:
            session = await self._session()
            url, data = f"{self._url}/v1/{endpoint}", json.dumps(request).encode()
            # Leaving early drops the connection, which is what makes an engine stop the work.
            async with session.post(url, data=data, allow_redirects=False) as response:
                self._check_key(response.status)
                head += response.status, response.headers.get("Content-Type", "application/json")
                streamed = response.content_type == "text/event-stream"
                rest = b"" if streamed else await response.read()
                if response.status in (400, 404) and f"{label}-".encode() in rest:
                    raise UnavailableError(
                        f"{self.title} has lost {label}, as after a restart",
                        "try again in a few seconds, when it has been loaded anew",
                    )
                yield b""
                while streamed and (chunk := await response.content.readany()):
                    lines, newline, rest = (rest + chunk).rpartition(b"\n")
                    if newline:
                        yield _MODEL.sub(lambda _: model, lines) + newline
                if rest:
                    yield _MODEL.sub(lambda _: model, rest)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unreachable(error) from None
        finally:
            finished()

    async def _session(self) -> aiohttp.ClientSession:
        loop = asyncio.get_running_loop()
        if loop not in self._sessions:
            self._sessions = {k: v for k, v in self._sessions.items() if not k.is_closed()}
            keeper = self._keep_session()
            self._sessions[loop] = await anext(keeper), keeper
        return self._sessions[loop][0]

    async def _keep_session(self) -> AsyncGenerator[aiohttp.ClientSession, None]:
        """A generator, because its loop closes it on shutting down, or when any thread drops it."""
        connector = (
            aiohttp.UnixConnector(str(self._socket), force_close=True, limit=0)
            if self._socket
            else aiohttp.TCPConnector(keepalive_timeout=_IDLE_SECONDS, limit=0)
        )
        async with aiohttp.ClientSession(
            connector=connector,
            headers=self._headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        ) as session:
            yield session

    def _check_key(self, status: int) -> None:
        if status in (401, 403):
            raise UnavailableError(
                f"{self.title} refuses our API key (HTTP {status})",
                "set EPAUP_ENGINE_API_KEY to its --api-key; SGLang needs it as --admin-api-key",
            )

    def _unreachable(self, error: Exception) -> UnavailableError:
        return UnavailableError(
            f"{self.title} does not answer: {str(error) or type(error).__name__}",
            "check that it is running, and read its log",
        )


def complaint(response: httpx.Response) -> str:
    """What a failed call says, wherever this engine puts it."""
    try:
        found = response.json()
    except ValueError:
        found = response.text
    for key in ("error", "error_message", "message", "detail"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return f"{' '.join(str(found).split()):.500} (HTTP {response.status_code})"
