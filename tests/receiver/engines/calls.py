"""Ways to ask an engine, as the front and the receiver do."""

import asyncio
import json
from contextlib import aclosing, closing, contextmanager

from epaup.formats.safetensors import read_tensors, write_tensors
from epaup.lora import WEIGHTS
from epaup.transport.inference.request import ModelRequest
from epaup_rx.engines.registry import open_engine
from tests.receiver.engines import models
from tests.receiver.engines.real import KEY

PROMPT = list(range(60, 84))
TOLERANCE = 2e-3


def ask(engine, loaded, endpoint="completions", **request):
    """The status, and the JSON of the body or of each of its events."""

    async def run():
        answer = await engine.answer(loaded, endpoint, {"model": "support", **request})
        async with aclosing(answer.body) as body:
            return answer.status, b"".join([chunk async for chunk in body])

    status, body = asyncio.run(run())
    if not body.startswith(b"data:"):
        return status, json.loads(body)
    events = [line.removeprefix(b"data: ") for line in body.splitlines() if line]
    assert events.pop() == b"[DONE]"
    return status, [json.loads(event) for event in events]


def relay(engine, loaded, path, **request):
    """The JSON of a successful answer on any route."""

    async def run():
        answer = await engine.relay(loaded, ModelRequest.of(path, {"model": "support", **request}))
        async with aclosing(answer.body) as body:
            return answer.status, json.loads(b"".join([chunk async for chunk in body]))

    status, body = asyncio.run(run())
    assert status == 200, body
    return body


def opened(spec, folder):
    return closing(open_engine(spec, store=folder / "store", api_key=KEY))


def distance(engine, loaded, model, name=None):
    """The largest gap to PEFT among the top five log-probabilities, after three prompts."""
    gaps, name = [], {} if loaded else {"model": name or engine.facts().base_name}
    for length in (8, 16, 24):
        status, body = ask(
            engine, loaded, prompt=PROMPT[:length], max_tokens=1, logprobs=5, temperature=0, **name
        )
        assert status == 200, body
        found = body["choices"][0]["logprobs"]
        if "content" in found:
            top = [entry["logprob"] for entry in found["content"][0]["top_logprobs"]]
        else:
            top = sorted(found["top_logprobs"][0].values(), reverse=True)
        expected = models.logprobs(model, PROMPT[:length])[-1].topk(5).values.tolist()
        gaps += [abs(a - b) for a, b in zip(top, expected, strict=True)]
    return max(gaps)


@contextmanager
def long_stream(server, loaded):
    """The remaining lines of a request that went straight to the engine, and has begun."""
    request = {"prompt": PROMPT, "max_tokens": 1000, "stream": True, "ignore_eos": True}
    request["model"] = loaded.engine_name
    with server.client.stream("POST", "/v1/completions", json=request) as response:
        lines = response.iter_lines()
        next(lines)
        yield lines


def live(engine, release):
    loaded = engine.load(release)
    engine.probe(loaded)
    return loaded


def rewrite(release, change):
    """Replace each key and tensor of a release by what `change` makes of them."""
    tensors = read_tensors((release.path / WEIGHTS).read_bytes())
    (release.path / WEIGHTS).write_bytes(write_tensors(dict(change(*t) for t in tensors.items())))
    return release
