"""Send a trainer's request to the samplers, so that a prompt meets its own prefix cache.

TRL puts a whole step's prompts in one request. That is split among the samplers, and their
answers are joined as one server would have given them.
"""

import asyncio
import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from epaup.errors import UnavailableError
from epaup.transport.inference.answer import Answer, whole
from epaup.transport.inference.request import ModelRequest, has_too_many_items
from epaup_tx.gateway.pool import Pool, cancel_all

_PROMPT_FIELDS = ("prompt", "token_ids", "input", "query")
_LIST_OF_TEXTS = re.compile(rb'\[\s*"')
_LIST_OF_LISTS = re.compile(rb"\[\s*\[")
_NOT_A_LIST_NEXT = re.compile(rb"\]\s*,\s*[^\s\[]")

JsonObject = dict[str, msgspec.Raw]


@dataclass(frozen=True)
class Aimed:
    """A request whose `model` is what the samplers call it."""

    request: ModelRequest
    label: str
    """What the trainer calls it."""
    version: int | None
    """None for the base model."""


async def sample(pool: Pool, aimed: Aimed) -> Answer:
    prompts = _batch_of_prompts(aimed.request)
    if not prompts:
        return await pool.forward(
            aimed.request, aimed.label, _affinity(aimed.request), aimed.version
        )
    await pool.wait_until_up()
    affinities = [_hash(bytes(prompt)) for prompt in prompts]
    by_sampler = defaultdict(list)
    for place, affinity in enumerate(affinities):
        by_sampler[pool.ranked(affinity, aimed.version)[0]].append(place)
    shares = list(by_sampler.values())

    tasks = []
    for places in shares:
        request = aimed.request.with_fields(prompt=[prompts[place] for place in places])
        forwarding = pool.forward(request, aimed.label, affinities[places[0]], aimed.version)
        tasks.append(asyncio.ensure_future(forwarding))
    try:
        for next_done in asyncio.as_completed(tasks):
            answer = await next_done
            if answer.status != 200 or len(tasks) == 1:
                return answer
    finally:
        await cancel_all(tasks)
    answers = [task.result() for task in tasks]
    bodies = [b"".join([chunk async for chunk in answer.body]) for answer in answers]
    try:
        return replace(answers[0], body=whole(_join(bodies, shares)))
    except (msgspec.DecodeError, LookupError, ValueError, ZeroDivisionError):
        raise UnavailableError("a sampler's answer is not one completion for each prompt") from None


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
    prompts = request.encoded("prompt")
    # Either way the pieces are few enough: lists were counted when the request was read.
    only_lists = _LIST_OF_LISTS.match(prompts) and not _NOT_A_LIST_NEXT.search(prompts)
    few_texts = _LIST_OF_TEXTS.match(prompts) and not has_too_many_items(prompts)
    if only_lists or few_texts:
        return msgspec.json.decode(prompts, type=list[msgspec.Raw])
    return []


def _join(bodies: Sequence[bytes], shares: Sequence[Sequence[int]]) -> bytes:
    """One completion, from those of each share of the prompts. A prompt's choices stay together."""
    parts = [msgspec.json.decode(body, type=JsonObject) for body in bodies]
    choices: dict[int, dict[str, Any]] = {}
    usage: dict[str, Any] = {}
    for part, places in zip(parts, shares, strict=True):
        given = msgspec.json.decode(part["choices"], type=list[JsonObject])
        per_prompt = len(given) // len(places)
        for choice in given:
            prompt, sibling = divmod(int(bytes(choice["index"])), per_prompt)
            index = places[prompt] * per_prompt + sibling
            choices[index] = {**choice, "index": index}
        _add_counts(usage, msgspec.json.decode(part.get("usage", b"null")) or {})
    in_order = [choices[index] for index in range(len(choices))]
    return msgspec.json.encode({**parts[0], "choices": in_order, "usage": usage})


def _add_counts(total: dict[str, Any], counts: dict[str, Any]) -> None:
    for key, value in counts.items():
        if isinstance(value, dict):
            _add_counts(total.setdefault(key, {}), value)
        elif isinstance(value, int):
            total[key] = total.get(key, 0) + value


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
