"""Ways to ask an engine, as the front and the receiver do."""

import asyncio
import json
from contextlib import aclosing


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


def live(engine, release):
    loaded = engine.load(release)
    engine.probe(loaded)
    return loaded
