"""The front: one HTTP API before any engine. A request holds one version to its end.

`Api` admits the caller, a route here reads the request, and `Dispatcher` leases the version and
asks the engine. All of it runs on the port's own thread, which never waits for a lock or a load.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from aiohttp import web

from epaup.transport.http import METRICS_TYPE, metrics_page
from epaup.transport.inference.access import Access, Caller
from epaup.transport.inference.api import Api, Outcome, Route
from epaup.transport.inference.request import read_model_request
from epaup.transport.inference.routes import INFERENCE_ROUTES
from epaup_rx.defaults import STOP_GRACE_SECONDS, VERSION_WAIT_SECONDS
from epaup_rx.engines.protocol import ReportsLoad
from epaup_rx.front.dispatch import Dispatcher
from epaup_rx.front.models import Models
from epaup_rx.front.traffic import Traffic, visible_to

if TYPE_CHECKING:
    from epaup_rx.receiver import Receiver


class Front:
    def __init__(
        self, receiver: Receiver, access: Access, version_wait: float = VERSION_WAIT_SECONDS
    ) -> None:
        routes: dict[str, Route] = {
            **{f"POST {path}": self._infer for path in INFERENCE_ROUTES},
            "GET /v1/models": self._list_models,
            "GET /v1/models/{model:.*}": self._find_model,
            "GET /metrics": self._metrics_page,
            "GET /metrics/engine": self._engines_page,
        }
        self.api = Api(routes, access, is_ready=lambda: receiver.ready)
        self._receiver = receiver
        self._traffic = Traffic(self.api.connections)
        self._dispatcher = Dispatcher(receiver, self._traffic, version_wait)
        self._models = Models(receiver, self._dispatcher)

    def is_ready(self) -> bool:
        return self.api.is_ready()

    def metrics(self) -> bytes:
        """The receiver's and the requests'. Any thread may call."""
        return self._receiver.metrics() + self._traffic.render(self._receiver.live())

    async def _infer(self, request: web.Request, caller: Caller) -> Outcome:
        asked = await read_model_request(request)
        caller.check(asked.model)
        return self._dispatcher.answering(asked, caller)

    async def _list_models(self, request: web.Request, caller: Caller) -> Outcome:
        return web.json_response({"object": "list", "data": self._models.visible_to(caller)})

    async def _find_model(self, request: web.Request, caller: Caller) -> Outcome:
        model = request.match_info["model"]
        caller.check(model)
        return web.json_response(await self._models.find(model))

    async def _metrics_page(self, request: web.Request, caller: Caller) -> Outcome:
        return await metrics_page(lambda: visible_to(caller, self.metrics()))

    async def _engines_page(self, request: web.Request, caller: Caller) -> Outcome:
        """How busy the engine is, for those who may use its base. Empty if it does not say."""
        engine, facts = self._receiver.engine, self._dispatcher.facts()
        page = b""
        if facts and isinstance(engine, ReportsLoad):
            caller.check(facts.base_name)
            page = await engine.load_metrics()
        return web.Response(body=page, headers={"Content-Type": METRICS_TYPE})


@contextmanager
def serve_front(receiver: Receiver, listen: str, api_key: str | None) -> Iterator[str]:
    """A front with the default settings. Gives the HOST:PORT that was bound."""
    with Front(receiver, Access(api_key)).api.serving(listen, STOP_GRACE_SECONDS) as address:
        yield address
