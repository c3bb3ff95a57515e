"""Blobs over HTTP, from a bucket or a mirror. Neither is trusted, and neither sees the token."""

from __future__ import annotations

import base64
import contextlib
import functools
import logging
import queue
import threading
import time
from collections.abc import Generator
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, unquote, urlsplit

from epaup.errors import InputError
from epaup_proto.v1 import transmitter_pb2 as pb

if TYPE_CHECKING:
    import ssl

log = logging.getLogger("epaup.mirror")

PATIENCE_SECONDS = 10.0
"""The longest wait for each MiB. A cold cache says nothing until it has a whole slice."""
REST_SECONDS = 60.0
"""How long gRPC is used alone after a fault."""

_MIB = 1 << 20
_PROXY = "proxy+"
_preparing = threading.Lock()


class BypassError(Exception):
    """The rest of the blob must come over gRPC."""


class _AbsentError(BypassError):
    """One blob is missing, which says nothing of the next."""


class Bypass:
    """The way around the transmitter, for as long as it works. Thread-safe."""

    def __init__(self, mirror: str | None) -> None:
        self._is_proxy = bool(mirror and mirror.strip().startswith(_PROXY))
        self._mirror = _parse(mirror.strip().removeprefix(_PROXY)) if mirror else None
        self._resume_at = 0.0
        self._abandoned: threading.Thread | None = None
        self._last_bypassed: set[str] = set()

    def choose(self, name: str) -> pb.Way.ValueType:
        """The way to ask for, at the start of each read."""
        self._last_bypassed.discard(name)
        if time.monotonic() < self._resume_at or (self._abandoned and self._abandoned.is_alive()):
            return pb.WAY_STREAM
        return pb.WAY_MIRROR if self._mirror else pb.WAY_DIRECT

    def take_blame(self, name: str) -> bool:
        """After a name's last read gave bad bytes: whether gRPC might yet give good ones."""
        if bypassed := name in self._last_bypassed:
            self._last_bypassed.discard(name)
            self._rest("its bytes are not the ones that were signed")
        return bypassed

    def read(self, link: str, name: str, blob: str, offset: int) -> Generator[bytes, None, None]:
        """The chunks at a link to a blob. Raises BypassError."""
        self._last_bypassed.add(name)
        with _preparing:  # Once, and not on the mirror's clock.
            _authorities()
        chunks: queue.Queue[bytes | BypassError] = queue.Queue(16)
        unwanted = threading.Event()

        def hand_over(item: bytes | BypassError) -> bool:
            while not unwanted.is_set():
                with contextlib.suppress(queue.Full):
                    chunks.put(item, timeout=0.2)
                    return True
            return False

        def pump() -> None:
            try:
                with contextlib.closing(self._get(link, f"/{name}/{blob}", offset)) as body:
                    if all(hand_over(chunk) for chunk in body if chunk):
                        hand_over(b"")
            except Exception as error:  # Its text may quote the link, which is a secret.
                hand_over(
                    error if isinstance(error, BypassError) else BypassError(type(error).__name__)
                )

        # On a thread, because no socket timeout limits a server that answers a byte at a time.
        thread = threading.Thread(None, pump, "epaup-mirror", daemon=True)
        thread.start()
        try:
            yield from _in_good_time(chunks)
        except BypassError as error:
            if not isinstance(error, _AbsentError):
                self._abandoned = thread
                self._rest(str(error))
            raise
        finally:
            unwanted.set()

    def _get(self, link: str, path: str, offset: int) -> Generator[bytes, None, None]:
        import httpx

        target, proxy, mirror = urlsplit(link), None, self._mirror
        # The transmitter is not trusted either, and must not aim us at anything but a blob.
        if not target.path.endswith(path):
            raise BypassError("the link is not to that blob")
        headers = {"Range": f"bytes={offset}-", "User-Agent": "epaup"}
        if mirror and self._is_proxy:
            proxy = mirror.geturl()
        elif mirror:
            link = f"{mirror.scheme}://{_host(mirror)}{mirror.path.rstrip('/')}{target.path}"
            link += f"?{target.query}"
            if mirror.username:
                login = unquote(f"{mirror.username}:{mirror.password or ''}").encode()
                headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        timeout = httpx.Timeout(2 * PATIENCE_SECONDS).as_dict()
        request = httpx.Request("GET", link, headers=headers, extensions={"timeout": timeout})
        # A bare transport follows no redirect, and does not log the link as a client would.
        with httpx.HTTPTransport(verify=_authorities(), proxy=proxy) as transport:
            response = transport.handle_request(request)
            if response.status_code not in (200, 206):
                kind = _AbsentError if response.status_code == 404 else BypassError
                raise kind(f"it answered {response.status_code}")
            skip = offset if response.status_code == 200 else 0  # It ignored the range.
            for chunk in response.iter_raw():
                yield chunk[skip:]
                skip = max(0, skip - len(chunk))

    def _rest(self, reason: str) -> None:
        self._resume_at = time.monotonic() + REST_SECONDS
        source = f"the mirror {_host(self._mirror)}" if self._mirror else "the bucket"
        log.warning("%s failed (%s); fetching from the transmitter", source, reason)


def _in_good_time(chunks: queue.Queue[bytes | BypassError]) -> Generator[bytes, None, None]:
    """Only the time spent waiting counts, and not what the reader takes."""
    patience, received = PATIENCE_SECONDS, 0
    while True:
        began = time.monotonic()
        try:
            chunk = chunks.get(timeout=max(0, patience))
        except queue.Empty:
            raise BypassError("it is too slow") from None
        if isinstance(chunk, BypassError):
            raise chunk
        if not chunk:
            return
        patience -= time.monotonic() - began
        if (received := received + len(chunk)) >= _MIB:
            patience, received = PATIENCE_SECONDS, 0
        yield chunk


@functools.cache
def _authorities() -> ssl.SSLContext:
    import httpx

    return httpx.create_ssl_context()


def _parse(mirror: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        url = urlsplit(mirror)
        plain = not (url.query or url.fragment or "@" in url.path)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and plain:
            return url
    raise InputError(
        "the mirror is not a URL of the form https://HOST:PORT/PATH",
        f"give that of a cache or CDN, or {_PROXY}http://HOST:PORT for a forward proxy",
    )


def _host(url: SplitResult) -> str:
    return url.netloc.rpartition("@")[2]
