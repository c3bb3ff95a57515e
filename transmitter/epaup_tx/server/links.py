"""Where a blob can be read without our token: its bucket, or the port from which mirrors fill."""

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
        from starlette.applications import Starlette
        from starlette.requests import Request
        from starlette.responses import FileResponse, Response
        from starlette.routing import Route

        from epaup.transport.channel import CHUNK_BYTES
        from epaup.transport.http import bind, serve_http

        def get(request: Request) -> Response:
            name = request.path_params["name"]
            blob = request.path_params["blob"]
            if not self._is_ours(name, blob, request.query_params):
                return Response("this link is wrong or has expired\n", 403)
            if not blobs.find(name, [blob]):
                return Response("no such blob\n", 404)
            response = FileResponse(blobs.path(name, blob), headers={"etag": f'"{blob}"'})
            response.chunk_size = CHUNK_BYTES
            return response

        app = Starlette(routes=[Route("/{name}/{blob}", get)])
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
