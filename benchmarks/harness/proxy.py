"""What relaying a request to an external engine adds to the time of its first token.

The engine is a server in another process that answers at once, so nothing hides the relay. The
baseline is the same request on a bare socket; the peer is the same relay by httpx's async client.
"""

import argparse
import asyncio
import json
import multiprocessing
import socket
import statistics
import time
from contextlib import aclosing

import httpx

from epaup.cli.terminal import print_table
from epaup.transport.inference.request import ModelRequest
from epaup_rx.engines.upstream import Upstream

REQUEST = {"model": "support@1-0123456789ab", "prompt": "word " * 200, "stream": True}
EVENT = {"id": "cmpl-1", "model": REQUEST["model"], "choices": [{"index": 0, "text": " word"}]}
BODY = f"data: {json.dumps(EVENT)}\n\ndata: [DONE]\n\n".encode()
RESPONSE = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    b"%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY)
)


def run_engine(listener: socket.socket) -> None:
    async def answer(reader, writer):
        try:
            while await reader.readuntil(b"}"):
                writer.write(RESPONSE)
        except asyncio.IncompleteReadError:
            writer.close()

    async def serve():
        await (await asyncio.start_server(answer, sock=listener)).serve_forever()

    asyncio.run(serve())


async def measure(port: int, requests: int, clock) -> dict[str, float]:
    url = f"http://127.0.0.1:{port}"
    upstream = Upstream("the engine", url, None)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def bare():
        writer.write(b"POST /v1/completions HTTP/1.1\r\n\r\n" + json.dumps(REQUEST).encode())
        yield await reader.readuntil(b"0\r\n\r\n")

    async def ours():
        answer = await upstream.forward(ModelRequest.of("/v1/completions", REQUEST), "support@1")
        async with aclosing(answer.body) as chunks:
            async for chunk in chunks:
                yield chunk

    async def peer():
        async with client.stream("POST", f"{url}/v1/completions", json=REQUEST) as response:
            async for chunk in response.aiter_raw():
                yield chunk

    seconds = {way.__name__: [] for way in (bare, ours, peer)}
    async with httpx.AsyncClient(trust_env=False) as client:
        for _ in range(requests):
            for way in (bare, ours, peer):
                started = clock()
                arrivals = [(clock(), chunk) async for chunk in way()]
                seconds[way.__name__].append(arrivals[0][0] - started)
                assert (b'"support@1"' in arrivals[0][1]) == (way is ours)
    writer.close()
    upstream.close()
    return {name: 1000 * statistics.median(values) for name, values in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=3000)
    parser.add_argument("--cpu-time", action="store_true", help="for tuning on a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    with socket.create_server(("127.0.0.1", 0)) as listener:
        engine = multiprocessing.Process(target=run_engine, args=(listener,), daemon=True)
        engine.start()
        ms = asyncio.run(measure(listener.getsockname()[1], arguments.requests, clock))
        engine.terminate()
    ours, peer = ms["ours"] - ms["bare"], ms["peer"] - ms["bare"]
    row = ("added to the first token", "under 1 ms", f"{ours:.2f} ms", f"{peer:.2f} ms")
    print_table(["", "target", "epaup", "httpx", "ratio"], [(*row, f"{peer / ours:.1f}x")])


if __name__ == "__main__":
    main()
