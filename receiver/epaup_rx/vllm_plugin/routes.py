"""The plugin's part in vLLM's API server. The routes exist only where vLLM's own for loading do."""

import gc
import weakref
import zlib
from collections import Counter
from typing import Annotated, Any

import msgspec
import vllm
from fastapi import APIRouter, Body, Depends, Request
from fastapi.responses import JSONResponse
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest
from vllm.entrypoints.serve.utils.api_utils import validate_json_request
from vllm.lora.request import LoRARequest

from epaup_rx.vllm_plugin import protocol

_TRIES = 4


class _Watched(LoRARequest, weakref=True):  # type: ignore[misc, call-arg]
    """A request holds its adapter's LoRARequest from its first moment to its last.

    So once vLLM has dropped the name and this object is gone, no request can use the adapter.
    """


_loaded: dict[str, tuple[int, weakref.ref[_Watched]]] = {}
"""What receivers have loaded and not yet freed: by name, its id and its LoRARequest."""
_idle_polls: Counter[str] = Counter()
"""How often each unloaded name was found still held, with no request running."""


def add_routes(router: APIRouter) -> None:
    router.add_api_route(protocol.SETTINGS_ROUTE, settings, methods=["GET"])
    # As on vLLM's own routes, which keeps a web page's form from reaching them.
    only_json = [Depends(validate_json_request)]
    for route, handle in [
        (protocol.CHECK_ROUTE, check),
        (protocol.LOAD_ROUTE, load),
        (protocol.FREE_ROUTE, free),
    ]:
        router.add_api_route(route, handle, methods=["POST"], dependencies=only_json)


async def settings(request: Request) -> JSONResponse:
    engine = request.app.state.engine_client
    greeting = protocol.Greeting(version=vllm.__version__)
    lora, model = engine.vllm_config.lora_config, engine.vllm_config.model_config
    if lora is None:
        greeting.problem = "vLLM has no --enable-lora"
    elif not protocol.OLDEST <= vllm.__version_tuple__[:2] <= protocol.NEWEST:
        greeting.problem = f"it does not know vLLM {vllm.__version__}"
    else:
        greeting.lora_config = protocol.LoraSettings(
            str(lora.lora_dtype),
            lora.max_lora_rank,
            lora.max_loras,
            lora.enable_mixed_moe_lora_format,
        )
        overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else None
        greeting.model_config = protocol.ModelSettings(
            model.logprobs_mode, model.revision, overrides, model.model_impl
        )
        answers, greeting.problem = await _ask_workers(engine, "")
        greeting.fuses_gate_and_up = any(each["fuses_gate_and_up"] for each in answers)
    return JSONResponse(msgspec.to_builtins(greeting))


async def check(request: Request, plan: Annotated[str, Body(embed=True)]) -> JSONResponse:
    """Say why the workers could not take a plan whole, if they could not."""
    answers, problem = await _ask_workers(request.app.state.engine_client, plan)
    # In a pipeline, each worker has only some of the layers.
    left_over = set.intersection(*(set(each["left_over"]) for each in answers)) if answers else ()
    if left_over:
        problem = f"vLLM has no slot for {min(left_over)}"
    return JSONResponse({"problem": problem})


async def load(request: Request, adapter: LoadLoRAAdapterRequest) -> JSONResponse:
    """vLLM's own load, of a folder in either form, after which we can tell who uses it."""
    models, name = request.app.state.openai_serving_models, adapter.lora_name
    if name in _loaded:
        still_used = _loaded[name][1]()
        if still_used is not None:
            # Before 0.36, vLLM takes two ids with one name for the same adapter.
            models.lora_requests[name] = still_used
            del _idle_polls[name]
            return JSONResponse({})
        await _remove(models.engine_client, name)
    outcome = await models.load_lora_adapter(adapter)
    if not isinstance(outcome, str):
        return JSONResponse(outcome.model_dump(), outcome.error.code)
    watched = _Watched(**msgspec.structs.asdict(models.lora_requests[name]))
    models.lora_requests[name] = watched
    _loaded[name] = (watched.lora_int_id, weakref.ref(watched))
    return JSONResponse({})


async def free(
    request: Request, names: Annotated[dict[str, bool], Body(embed=True)]
) -> JSONResponse:
    """Have the workers drop those of these adapters that nothing can use again, and name them.

    Each name comes with whether a request for it has had time to reach the scheduler. That
    matters only for one that came by vLLM's own route.
    """
    models = request.app.state.openai_serving_models
    running = models.engine_client.output_processor.request_states

    def is_used(name: str) -> bool:
        if name in models.lora_requests:
            return True
        if name in _loaded:
            return _loaded[name][1]() is not None
        return not names[name] or any(each.lora_name == name for each in running.values())

    if not running:
        dropped = (_loaded.keys() & names) - models.lora_requests.keys()
        _collect_for([name for name in dropped if is_used(name)])
    freed = []
    for name in names:
        if not is_used(name):
            await _remove(models.engine_client, name)
            freed.append(name)
    return JSONResponse({"names": freed})


def _collect_for(held: list[str]) -> None:
    """A request that failed leaves its frames in a cycle, which holds its adapter.

    A collection stops the whole server, so a name that stays held gets one ever more rarely.
    """
    _idle_polls.update(held)
    if any(_idle_polls[name].bit_count() == 1 for name in held):  # The 1st, 2nd, 4th, 8th…
        gc.collect()


async def _remove(engine: Any, name: str) -> None:
    """Left to itself, vLLM keeps an unloaded adapter until it needs the room."""
    del _idle_polls[name]
    if name in _loaded:
        await engine.remove_lora(_loaded.pop(name)[0])


async def _ask_workers(engine: Any, plan: str) -> tuple[list[dict[str, Any]], str]:
    """Each worker's answer, or none and the problem.

    Once any call has failed on several workers, vLLM gives some of their answers a call late.
    """
    mark, problem = zlib.crc32(plan.encode()), "vLLM mixes up its workers' answers"
    for _ in range(_TRIES):
        try:
            answers = await engine.collective_rpc("ask_for_epaup", args=(plan,))
        except Exception as error:
            problem = f"vLLM's workers do not answer it ({error})"
            continue
        if not all(isinstance(each, dict) for each in answers):
            continue
        problems = [each["problem"] for each in answers if "problem" in each]
        if problems:
            return [], problems[0]
        if all(each.get("mark") == mark for each in answers):
            return answers, ""
    return [], problem
