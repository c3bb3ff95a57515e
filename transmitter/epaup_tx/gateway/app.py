"""The gateway's routes: those of vLLM that RL trainers call.

A load goes to its run's `Policy`, which publishes it. An inference request is pinned to its weights
there, and goes on to the `Pool` of samplers. Everything runs on the port's one thread, except
the calls to the transmitter.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import asdict

from aiohttp import web

from epaup.errors import (
    EpaupError,
    InputError,
    NotFoundError,
    RefusedError,
    UnavailableError,
    WaitError,
)
from epaup.names import check_name, check_patterns, matches
from epaup.transport.http import METRICS_TYPE
from epaup.transport.inference.access import Access, Caller
from epaup.transport.inference.answer import Answer
from epaup.transport.inference.api import Api, Outcome, Route
from epaup.transport.inference.client import check_api_key, check_server_url
from epaup.transport.inference.request import ModelRequest, read_json, read_model_request
from epaup.transport.inference.routes import INFERENCE_ROUTES
from epaup_tx.gateway.facts import EngineFlags, ServerFacts
from epaup_tx.gateway.metrics import fleet_metrics
from epaup_tx.gateway.policy import Policy
from epaup_tx.gateway.pool import Pool
from epaup_tx.gateway.sampler import Sampler
from epaup_tx.gateway.sampling import Aimed, sample
from epaup_tx.publisher import Publisher

_STOP_GRACE_SECONDS = 25
_RUN_PREFIX = "/runs/{run}"

# As vLLM, prime-rl and SkyRL spell it.
_LOAD_ROUTES = ("/v1/load_lora_adapter", "/load_lora_adapter", "/skyrl/v1/load_lora_adapter")
# Requests keep their version, and each version has a cache of its own.
_NEEDLESS_ROUTES = (
    "/pause",
    "/resume",
    "/reset_prefix_cache",
    "/reset_encoder_cache",
    "/finish_session",
)
_WHOLE_WEIGHT_ROUTES = (
    "/init_broadcaster",
    "/start_weight_update",
    "/update_weights",
    "/finish_weight_update",
    "/fetch_weights",
    "/collective_rpc",
)


class Gateway:
    def __init__(
        self,
        name: str,
        sampler_urls: Sequence[str],
        publisher: Publisher,
        *,
        flags: EngineFlags,
        timeout: float,
        api_key: str | None = None,
        sampler_api_key: str | None = None,
    ) -> None:
        """`name` is one name, or a pattern for those of many runs."""
        (self._pattern,) = check_patterns(name)
        self._publisher = publisher
        self._flags = flags
        self._policies: dict[str, Policy] = {}
        variable = "EPAUP_SAMPLER_API_KEY"
        key = check_api_key(sampler_api_key, variable)
        urls = dict.fromkeys(check_server_url(url, "a sampler", variable) for url in sampler_urls)
        self._pool = Pool([Sampler(url, key) for url in urls], timeout)
        routes = {
            **_posts(INFERENCE_ROUTES, self._infer),
            **_posts(_LOAD_ROUTES, self._load),
            "POST /v1/unload_lora_adapter": self._unload,
            **_posts(_NEEDLESS_ROUTES, _do_nothing),
            **_posts(_WHOLE_WEIGHT_ROUTES, _refuse_whole_weights),
            "POST /init_weight_transfer_engine": _refuse_nccl,
            "GET /v1/models": self._list_models,
            "GET /server_info": self._server_info,
            "GET /get_world_size": _world_size,
            "GET /health": self._health,
            "GET /metrics": self._metrics,
        }
        routes |= {line.replace(" ", f" {_RUN_PREFIX}"): route for line, route in routes.items()}
        self._api = Api(routes, Access(api_key), is_ready=lambda: self._pool.is_up)

    @contextmanager
    def serving(self, listen: str) -> Iterator[str]:
        """Gives the HOST:PORT that was bound."""
        with self._api.serving(listen, _STOP_GRACE_SECONDS, self._pool.polling()) as address:
            yield address

    async def _infer(self, request: web.Request, caller: Caller) -> Outcome:
        prefix = _RUN_PREFIX.format(**request.match_info) if request.match_info else ""
        asked = await read_model_request(request, request.path.removeprefix(prefix))
        return self._answering(request, asked)

    @asynccontextmanager
    async def _answering(self, request: web.Request, asked: ModelRequest) -> AsyncIterator[Answer]:
        if asked.model == (await self._facts()).base_name:
            yield await sample(self._pool, Aimed(asked, asked.model, None))
        else:
            yield await self._policy(request).answer(asked)

    async def _load(self, request: web.Request, caller: Caller) -> Outcome:
        policy = self._policy(request)
        body = await read_json(request)
        lora_name, lora_path = body.get("lora_name"), body.get("lora_path")
        if not (lora_name and isinstance(lora_name, str) and isinstance(lora_path, str)):
            raise InputError("a load needs lora_name and lora_path")
        try:
            loading = policy.load(lora_name, lora_path, await self._facts())
            weights = await asyncio.shield(loading)  # A publish cannot be left half done.
        except (NotFoundError, RefusedError) as error:
            # A trainer takes a 404 to mean that the server cannot load adapters at all.
            raise InputError(error.message, error.hint) from None
        except (UnavailableError, WaitError) as error:
            # Trainers try a load again after a 500, and prime-rl does not after a 503.
            raise EpaupError(error.message, error.hint) from None
        return web.json_response(asdict(weights))

    async def _unload(self, request: web.Request, caller: Caller) -> Outcome:
        lora_name = (await read_json(request)).get("lora_name")
        await asyncio.shield(self._policy(request).unload(lora_name))
        return web.json_response({"success": True})

    async def _list_models(self, request: web.Request, caller: Caller) -> Outcome:
        """Trainers take the first for the base."""
        base = (await self._facts()).base_card()
        cards = [base]
        for lora_name, weights in (await self._policy(request).loaded()).items():
            cards.append({**base, "id": lora_name, "root": weights.label, "parent": base["id"]})
        return web.json_response({"object": "list", "data": cards})

    async def _server_info(self, request: web.Request, caller: Caller) -> Outcome:
        return web.json_response({"vllm_config": (await self._facts()).vllm_config()})

    async def _metrics(self, request: web.Request, caller: Caller) -> Outcome:
        page = await fleet_metrics(self._pool.samplers)
        return web.Response(body=page, headers={"Content-Type": METRICS_TYPE})

    async def _health(self, request: web.Request, caller: Caller) -> Outcome:
        if not self._pool.is_up:
            raise self._pool.why_down()
        return web.Response()

    async def _facts(self) -> ServerFacts:
        await self._pool.wait_until_up()
        return ServerFacts(self._pool.samplers, self._flags)

    def _policy(self, request: web.Request) -> Policy:
        """The URL says which run calls, since every TRL gives its adapters the same names."""
        name = request.match_info.get("run", self._pattern)
        if name not in self._policies:
            if name.endswith("*") or not matches([self._pattern], name):
                raise InputError(
                    f"this gateway serves the runs {self._pattern!r}, and the URL names none of them",
                    f"end the trainer's URL with /runs/{self._pattern.replace('*', 'NAME')}",
                )
            self._policies[name] = Policy(check_name(name), self._publisher, self._pool)
        return self._policies[name]


def _posts(paths: Sequence[str], route: Route) -> dict[str, Route]:
    return {f"POST {path}": route for path in paths}


async def _do_nothing(request: web.Request, caller: Caller) -> Outcome:
    return web.json_response({"success": True})


async def _world_size(request: web.Request, caller: Caller) -> Outcome:
    return web.json_response({"world_size": 1})


async def _refuse_nccl(request: web.Request, caller: Caller) -> Outcome:
    """SkyRL sets up a transfer even for LoRA. One that needs no process group does no harm."""
    init_info = (await read_json(request)).get("init_info")
    if isinstance(init_info, dict) and "master_port" not in init_info:
        return await _do_nothing(request, caller)
    return await _refuse_whole_weights(request, caller)


async def _refuse_whole_weights(request: web.Request, caller: Caller) -> Outcome:
    raise InputError(
        "the trainer is sending whole weights, and epaup's gateway takes only LoRA adapters",
        "train a plain LoRA on linear layers, with no modules_to_save, DoRA or trained biases; "
        "the trainer's log says why it fell back",
    )
