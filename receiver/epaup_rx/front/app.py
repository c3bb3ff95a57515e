"""The front: one HTTP API before any engine. A request holds one version to its end.

`Api` admits the caller, a route here reads the request, and `Dispatcher` leases the version and
asks the engine. All of it runs on the port's own thread, which never waits for a lock or a load.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from epaup.transport.http import METRICS_TYPE, health_routes
from epaup.transport.inference.access import Access
from epaup.transport.inference.api import Api, Relayed
from epaup.transport.inference.request import read_model_request
from epaup.transport.inference.routes import INFERENCE_ROUTES
from epaup_rx.defaults import STOP_GRACE_SECONDS, VERSION_WAIT_SECONDS
from epaup_rx.front.dispatch import Dispatcher
from epaup_rx.front.models import Models
from epaup_rx.front.traffic import Traffic, visible_to

if TYPE_CHECKING:
    from epaup_rx.receiver import Receiver


class Front:
    def __init__(
        self, receiver: Receiver, access: Access, version_wait: float = VERSION_WAIT_SECONDS
    ) -> None:
        routes = [
            *(Route(path, self._infer, methods=["POST"]) for path in INFERENCE_ROUTES),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{model:path}", self._find_model),
            Route("/metrics", self._metrics_page),
            *health_routes(self.is_ready),
        ]
        self.api = Api(routes, access, open_paths=("/healthz", "/readyz"))
        self._receiver = receiver
        self._traffic = Traffic(self.api.connections)
        self._dispatcher = Dispatcher(receiver, self._traffic, version_wait)
        self._models = Models(receiver, self._dispatcher)

    def is_ready(self) -> bool:
        return self._receiver.ready and not self.api.is_stopping

    def metrics(self) -> bytes:
        """The receiver's and the requests'. Any thread may call."""
        return self._receiver.metrics() + self._traffic.render(self._receiver.live())

    async def _infer(self, request: Request) -> Response:
        asked = await read_model_request(request)
        request.auth.check(asked.model)
        return Relayed(self._dispatcher.answering(asked, request.auth))

    async def _list_models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": self._models.visible_to(request.auth)})

    async def _find_model(self, request: Request) -> Response:
        model = request.path_params["model"]
        request.auth.check(model)
        return JSONResponse(await self._models.find(model))

    def _metrics_page(self, request: Request) -> Response:
        """Not async, so Starlette gives it a thread: with many names it takes a while."""
        return Response(visible_to(request.auth, self.metrics()), media_type=METRICS_TYPE)


@contextmanager
def serve_front(receiver: Receiver, listen: str, api_key: str | None) -> Iterator[str]:
    """A front with the default settings. Gives the HOST:PORT that was bound."""
    with Front(receiver, Access(api_key)).api.serving(listen, STOP_GRACE_SECONDS) as address:
        yield address
