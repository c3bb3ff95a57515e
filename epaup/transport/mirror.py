"""Download a blob over HTTP, from a mirror or a presigned URL.

Neither is trusted, and neither sees the token. After a fault, blobs come over gRPC for a while.
"""

from __future__ import annotations

import base64
import contextlib
import logging
import time
from collections.abc import Generator
from urllib.parse import SplitResult, unquote, urlsplit

from epaup.errors import InputError
from epaup.system.cancellation import Cancellation
from epaup_proto.v1 import transmitter_pb2 as pb

log = logging.getLogger("epaup.mirror")

PATIENCE_SECONDS = 10.0
"""The longest wait for each MiB. A cold cache says nothing until it has a whole slice."""
REST_SECONDS = 60.0
"""How long gRPC is used alone after a fault."""

_PROXY = "proxy+"


class BypassError(Exception):
    """The rest of the blob must come over gRPC."""


class Bypass:
    """Reads blobs over HTTP in place of the transmitter, for as long as that works. Thread-safe."""

    def __init__(self, mirror: str | None) -> None:
        self._mirror: SplitResult | None = None
        self._is_proxy = False
        if mirror:
            self._mirror = _parse(mirror.strip().removeprefix(_PROXY))
            self._is_proxy = mirror.strip().startswith(_PROXY)
        self._resume_at = 0.0
        self._last_bypassed: set[str] = set()

    def choose(self, name: str) -> pb.Way.ValueType:
        """The way to ask for, at the start of each read."""
        self._last_bypassed.discard(name)
        if time.monotonic() < self._resume_at:
            return pb.WAY_STREAM
        return pb.WAY_MIRROR if self._mirror else pb.WAY_DIRECT

    def take_blame(self, name: str) -> bool:
        """After a name's last read gave bad bytes: whether gRPC might yet give good ones."""
        if name not in self._last_bypassed:
            return False
        self._last_bypassed.discard(name)
        self._rest("its bytes are not the ones that were signed")
        return True

    def read(
        self,
        link: str,
        name: str,
        blob: str,
        offset: int,
        cancellation: Cancellation | None = None,
    ) -> Generator[bytes, None, None]:
        """The chunks at a link to a blob. Raises BypassError."""
        # aiohttp is slow to import, and most fetches never need it.
        from epaup.transport.http_download import Download, DownloadError

        self._last_bypassed.add(name)
        try:
            # The transmitter is not trusted either, and must not aim us at anything but a blob.
            if not _path_of(link).endswith(f"/{name}/{blob}"):
                raise DownloadError("the link is not to that blob")
            url, headers, proxy = self._route(link)
            download = Download(url, headers, proxy, offset, PATIENCE_SECONDS)
            yield from download.chunks(cancellation or Cancellation())
        except DownloadError as error:
            if error.status != 404:  # One missing blob says nothing of the next.
                self._rest(str(error))
            raise BypassError(str(error)) from None

    def _route(self, link: str) -> tuple[str, dict[str, str], str | None]:
        """The URL to ask for, the headers to send, and any proxy."""
        mirror = self._mirror
        if mirror is None:
            return link, {}, None
        if self._is_proxy:
            return link, {}, mirror.geturl()
        target = urlsplit(link)
        root = f"{mirror.scheme}://{_host(mirror)}{mirror.path.rstrip('/')}"
        headers = {}
        if mirror.username:
            login = unquote(f"{mirror.username}:{mirror.password or ''}").encode()
            headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        return f"{root}{target.path}?{target.query}", headers, None

    def _rest(self, reason: str) -> None:
        self._resume_at = time.monotonic() + REST_SECONDS
        source = f"the mirror {_host(self._mirror)}" if self._mirror else "the bucket"
        log.warning("%s failed (%s); fetching from the transmitter", source, reason)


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


def _path_of(link: str) -> str:
    try:
        return urlsplit(link).path
    except ValueError:
        return ""


def _host(url: SplitResult) -> str:
    return url.netloc.rpartition("@")[2]
