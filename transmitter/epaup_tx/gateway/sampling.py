"""Send a trainer's request to the samplers, so that a prompt meets its own prefix cache.

Every vLLM starts from the same seed, so each request is given one of its own. TRL puts a whole
step's prompts in one request, which vLLM would sample all by that one seed. So each prompt is sent
alone, and the answers are joined as one server would have given them.
"""

import asyncio
import hashlib
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from epaup.errors import UnavailableError
from epaup.transport.inference.answer import Answer, whole
from epaup.transport.inference.request import ModelRequest, has_too_many_items
from epaup.transport.inference.routes import OPENAI_ROUTES
from epaup_tx.gateway.pool import Pool, cancel_all
from epaup_tx.gateway.sampler import Weights

_GENERATE = "/inference/v1/generate"
_SEEDED_ROUTES = (*OPENAI_ROUTES, "/v1/responses")
_NO_SEED = (None, -1)
_SEED_BITS = 62  # vLLM adds each choice's index to it, within an int64.
_PROMPTS_AT_ONCE = 512  # Of one batch, for each sampler.
_REQUEST_ID = "x-request-id"

_PROMPT_FIELDS = ("prompt", "token_ids", "input", "query")
_LIST_OF_TEXTS = re.compile(rb'\[\s*"')
_LIST_OF_LISTS = re.compile(rb"\[\s*\[")
_NOT_A_LIST_NEXT = re.compile(rb"\]\s*,\s*[^\s\[]")
# Generated text cannot match: inside a JSON string every quote is escaped.
_LOGPROB_ENTRY = re.compile(rb'\{("token_id": ?([0-9]+), ?"logprob")')

JsonObject = dict[str, msgspec.Raw]


@dataclass(frozen=True)
class Aimed:
    """A request whose `model` is what the samplers call it."""

    request: ModelRequest
    label: str
    """What the trainer calls it."""
    weights: Weights | None
    """None for the base model."""


async def sample(pool: Pool, aimed: Aimed) -> Answer:
    if prompts := _batch_of_prompts(aimed.request):
        return await _sample_batch(pool, aimed, prompts)
    answer = await _forward(pool, aimed, aimed.request, _affinity(aimed.request))
    if aimed.request.path != _GENERATE or answer.is_stream:
        return answer
    # prime-rl insists on each log-probability's `token`, which vLLM gave until 0.32.
    body = _LOGPROB_ENTRY.sub(rb'{"token":"token_id:\2",\1', await _read(answer))
    return replace(answer, body=whole(body))


async def _sample_batch(pool: Pool, aimed: Aimed, prompts: Sequence[msgspec.Raw]) -> Answer:
    waiting = enumerate(prompts)
    answers: dict[int, Answer] = {}

    async def work() -> Answer | None:
        """Gives the first failure."""
        for place, prompt in waiting:
            request = _part_of(aimed.request, place, prompt)
            answers[place] = await _forward(pool, aimed, request, _hash(bytes(prompt)))
            if answers[place].status != 200:
                return answers[place]
        return None

    workers = min(len(prompts), _PROMPTS_AT_ONCE * len(pool.samplers))
    tasks = [asyncio.ensure_future(work()) for _ in range(workers)]
    try:
        for next_done in asyncio.as_completed(tasks):
            if failure := await next_done:
                return failure
    finally:
        await cancel_all(tasks)
    bodies = [await _read(answers[place]) for place in range(len(prompts))]
    headers = {key: value for key, value in answers[0].headers.items() if key != _REQUEST_ID}
    try:
        return replace(answers[0], body=whole(_join(bodies)), headers=headers)
    except (msgspec.DecodeError, LookupError, ValueError):
        raise UnavailableError("a sampler's answer is not one completion for each prompt") from None


def _part_of(batch: ModelRequest, place: int, prompt: msgspec.Raw) -> ModelRequest:
    """vLLM tells requests apart by their ids."""
    part = batch.with_fields(prompt=[prompt])
    if request_id := batch.get("request_id"):
        part = part.with_fields(request_id=f"{request_id}-{place}")
    if request_id := batch.headers.get(_REQUEST_ID):
        part = replace(part, headers={**part.headers, _REQUEST_ID: f"{request_id}-{place}"})
    return part


async def _forward(pool: Pool, aimed: Aimed, request: ModelRequest, affinity: bytes) -> Answer:
    return await pool.forward(_seeded(request), aimed.label, affinity, aimed.weights)


def _seeded(request: ModelRequest) -> ModelRequest:
    """A trainer's own seed stands. Several prompts get none, since they would share it."""
    seed = secrets.randbits(_SEED_BITS)
    if request.path == _GENERATE:
        sampling = request.get("sampling_params")
        if isinstance(sampling, dict) and sampling.get("seed") in _NO_SEED:
            return request.with_fields(sampling_params={**sampling, "seed": seed})
    if request.path not in _SEEDED_ROUTES or request.get("seed") not in _NO_SEED:
        return request
    has_several = "prompt_embeds" in request or len(_prompts_in(request)) > 1
    return request if has_several else request.with_fields(seed=seed)


async def _read(answer: Answer) -> bytes:
    return b"".join([chunk async for chunk in answer.body])


def _affinity(request: ModelRequest) -> bytes:
    """The same for requests that share a prompt, and for the turns of one conversation."""
    session = request.headers.get("x-session-id")
    if session:
        return _hash(session.encode())
    messages = request.get("messages")
    if isinstance(messages, list):
        opening = []
        for message in messages:
            opening.append(message)
            if isinstance(message, dict) and message.get("role") == "user":
                break
        return _hash(ascii(opening).encode())
    for key in _PROMPT_FIELDS:
        if key in request:
            return _hash(request.encoded(key))
    return _hash(request.encode()[1])


def _batch_of_prompts(request: ModelRequest) -> list[msgspec.Raw]:
    """The prompts of a request that can be split. Nothing, for any other."""
    if request.path != "/v1/completions" or request.get("stream") or "prompt_embeds" in request:
        return []
    return _prompts_in(request)


def _prompts_in(request: ModelRequest) -> list[msgspec.Raw]:
    """Nothing, unless its `prompt` is a list of them."""
    prompts = request.encoded("prompt")
    # Either way the pieces are few enough: lists were counted when the request was read.
    only_lists = _LIST_OF_LISTS.match(prompts) and not _NOT_A_LIST_NEXT.search(prompts)
    few_texts = _LIST_OF_TEXTS.match(prompts) and not has_too_many_items(prompts)
    if not (only_lists or few_texts):
        return []
    pieces = msgspec.json.decode(prompts, type=list[msgspec.Raw])
    # A number among texts is for the engine to refuse. Alone, it would pass for a token.
    return pieces if len({memoryview(piece)[0] for piece in pieces}) == 1 else []


def _join(bodies: Sequence[bytes]) -> bytes:
    """One completion, from that of each prompt."""
    parts = [msgspec.json.decode(body, type=JsonObject) for body in bodies]
    choices: list[dict[str, Any]] = []
    usage: dict[str, Any] = {}
    for part in parts:
        given = msgspec.json.decode(part["choices"], type=list[JsonObject])
        if not given:
            raise ValueError
        for choice in sorted(given, key=lambda choice: int(bytes(choice["index"]))):
            choices.append({**choice, "index": len(choices)})
        _add_counts(usage, msgspec.json.decode(part.get("usage", b"null")) or {})
    return msgspec.json.encode({**parts[0], "choices": choices, "usage": usage})


def _add_counts(total: dict[str, Any], counts: dict[str, Any]) -> None:
    for key, value in counts.items():
        if isinstance(value, dict):
            _add_counts(total.setdefault(key, {}), value)
        elif isinstance(value, int):
            total[key] = total.get(key, 0) + value


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
