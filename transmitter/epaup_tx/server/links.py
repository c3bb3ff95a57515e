"""Where a blob can be read without our token: its bucket, or the port from which mirrors fill."""

import asyncio
import contextlib
import hmac
import time
from collections.abc import Callable, Iterator, Mapping

from epaup.names import is_digest, is_name, split_address
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_tx.storage.blobs import LINK_SECONDS, Blobs, FolderBlobs


class Links:
    def __init__(self, blobs: Blobs, presign: bool | None, secret: Callable[[], bytes]) -> None:
        """By default, receivers are sent to a bucket only if that keeps the bytes under TLS."""
        self._blobs = blobs
        self._secret = secret
        self._presign = blobs.is_encrypted if presign is None else presign

    def offered(self, way: pb.Way.ValueType) -> bool:
        return way == pb.WAY_MIRROR or (way == pb.WAY_DIRECT and self._presign)

    def link(self, name: str, blob: str, way: pb.Way.ValueType) -> str | None:
        url = self._blobs.presign(name, blob)
        if url or way != pb.WAY_MIRROR:
            return url
        path = f"/{name}/{blob}"
        until = str(int(time.time()) + LINK_SECONDS)
        return f"{path}?until={until}&signature={self._sign(path, until)}"

    @contextlib.contextmanager
    def serving(self, blobs: FolderBlobs, listen: str) -> Iterator[str]:
        """Answer our own links over plain HTTP. Gives the address."""
        from aiohttp import web  # It is slow to import, and most transmitters never need it.

        from epaup.transport.http import bind, serve_http

        async def get(request: web.Request) -> web.StreamResponse:
            name = request.match_info["name"]
            blob = request.match_info["blob"]
            if not await asyncio.to_thread(self._is_ours, name, blob, request.query):
                return web.Response(text="this link is wrong or has expired\n", status=403)
            if not await asyncio.to_thread(blobs.find, name, [blob]):
                return web.Response(text="no such blob\n", status=404)
            return web.FileResponse(blobs.path(name, blob))

        async def tag(request: web.Request, response: web.StreamResponse) -> None:
            """A cache joins only slices with one tag, and a file's time differs among replicas."""
            if isinstance(response, web.FileResponse):
                response.etag = request.match_info["blob"]

        app = web.Application()
        app.add_routes([web.get("/{name}/{blob}", get)])
        app.on_response_prepare.append(tag)
        with bind(listen) as listener, serve_http(app, listener) as port:
            yield f"{split_address(listen)[0]}:{port}"

    def _is_ours(self, name: str, blob: str, query: Mapping[str, str]) -> bool:
        if not is_name(name) or not is_digest(blob):
            return False
        until = query.get("until", "")
        expected = self._sign(f"/{name}/{blob}", until)
        is_signed = hmac.compare_digest(query.get("signature", "").encode(), expected.encode())
        return is_signed and int(until) > time.time()

    def _sign(self, path: str, until: str) -> str:
        return hmac.new(self._secret(), f"link {path} {until}".encode(), "sha256").hexdigest()
