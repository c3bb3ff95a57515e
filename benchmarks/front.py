"""What the front adds to the time to first token, and how far a swap delays a running stream.

The first is measured on a tiny model, so that nothing hides it: a request over HTTP from another
process, against the same request made of the engine by a call. The second runs real daemons.
"""

import argparse
import asyncio
import http.client
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing
from functools import cache
from itertools import pairwise
from pathlib import Path

from epaup.cli.terminal import print_table
from epaup_rx import Receiver
from epaup_rx.front.app import serve_front
from epaup_tx import Publisher
from tests.fleet import Fleet

REQUEST = {"model": "support", "prompt": [5, 7, 9], "temperature": 0, "stream": True}


def stream(address: str, **options) -> Iterator[tuple[float, dict]]:
    """Each event of one completion, with the time at which it came."""
    connection = _connection(address)
    connection.request("POST", "/v1/completions", json.dumps(REQUEST | options).encode())
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(response.read().decode())
    for line in response:
        if line.startswith(b"data: {"):
            yield time.monotonic(), json.loads(line.removeprefix(b"data: "))


@cache
def _connection(address: str) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(address, timeout=60)


def first_token_over_http(address: str) -> float:
    started = time.monotonic()
    ((arrived, _),) = stream(address, max_tokens=1)
    return arrived - started


async def first_token_by_call(engine, loaded) -> float:
    started = time.monotonic()
    answer = await engine.answer(loaded, "completions", REQUEST | {"max_tokens": 1})
    async with aclosing(answer.body) as chunks:
        await anext(chunks)
        return time.monotonic() - started


def token_gaps(address: str, until: Path) -> list[tuple[float, float]]:
    """Stream until that file appears. Gives the start and end of each gap between two tokens."""
    gaps = []
    while not until.exists():
        gaps += pairwise(arrived for arrived, _ in stream(address, max_tokens=64))
    return gaps


def added_to_first_token(folder: Path, client, requests: int) -> tuple[float, float]:
    from tests.forms import make_form

    entry = make_form("added-tokens", folder / "forms")
    with (
        Fleet(folder) as fleet,
        Receiver(entry.base, home=fleet.home) as receiver,
        Publisher(fleet.home) as publisher,
        serve_front(receiver, "127.0.0.1:0", None) as address,
        asyncio.Runner() as loop,
    ):
        publisher.publish(entry.path, "support", wait=True)
        with receiver.use("support") as lease:
            pairs = [
                (
                    client.submit(first_token_over_http, address).result(),
                    loop.run(first_token_by_call(receiver.engine, lease.loaded)),
                )
                for _ in range(requests)
            ]
    return tuple(1000 * statistics.median(times) for times in zip(*pairs, strict=True))


def gaps_during_swaps(folder: Path, client, arguments) -> tuple[float, dict[str, list[float]]]:
    from benchmarks.swap import save_steps

    first, *steps = save_steps(arguments, folder / "steps", arguments.steps + 1)
    narrower = argparse.Namespace(**vars(arguments) | {"rank": max(1, arguments.rank // 2)})
    (other,) = save_steps(narrower, folder / "other", 1)
    windows: dict[str, list[tuple[float, float]]] = {"swap": [], "quiet": [], "structure": []}
    with Fleet(folder) as fleet, Publisher(fleet.home) as publisher:
        options = ("serve", "--model", arguments.model, "--listen", "127.0.0.1:0")
        daemon = fleet.spawn("epaup-rx", *options, env={"OMP_NUM_THREADS": str(arguments.threads)})
        address = daemon.wait_for(r"answering on http://(\S+)")[1]
        publisher.publish(first, "support", wait=True)
        client.submit(first_token_over_http, address).result()
        streaming = client.submit(token_gaps, address, folder / "stop")
        try:
            for kind, step in [*(("swap", step) for step in steps), ("structure", other)]:
                time.sleep(0.5)
                quiet_from = time.monotonic()
                time.sleep(0.5)
                started = time.monotonic()
                publisher.publish(step, "support", wait=True)
                time.sleep(0.2)
                windows["quiet"].append((quiet_from, started))
                windows[kind].append((started, time.monotonic()))
        finally:
            (folder / "stop").touch()
        gaps = streaming.result()

    def within(start: float, end: float) -> list[float]:
        return [1000 * (b - a) for a, b in gaps if b > start and a < end]

    usual = statistics.median(gap for window in windows["quiet"] for gap in within(*window))
    longest = {kind: [max(within(*w), default=0) for w in spans] for kind, spans in windows.items()}
    return usual, longest


def main() -> None:
    # Imported here, so that the client's process stays free of torch.
    import torch

    from benchmarks.swap import add_arguments

    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, steps=20)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument(
        "--threads",
        type=int,
        default=max(1, (os.cpu_count() or 1) - 1),
        help="for the model. The default leaves one core to the publisher and the transmitter",
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client,
    ):
        over_http, by_call = added_to_first_token(Path(scratch, "a"), client, arguments.requests)
        usual, longest = gaps_during_swaps(Path(scratch, "b"), client, arguments)

    def gap(what: str, ms: float) -> tuple[str, ...]:
        return what, f"{ms:.0f} ms", f"{usual:.0f} ms", f"{ms / usual:.2f}x"

    first = (f"{over_http:.2f} ms", f"{by_call:.2f} ms", f"+{over_http - by_call:.2f} ms")
    print_table(
        ["", "epaup", "baseline", "result"],
        [
            ("median time to first token", *first),
            gap("longest gap, median swap", statistics.median(longest["swap"])),
            gap(f"longest gap, worst of {arguments.steps} swaps", max(longest["swap"])),
            gap("longest gap with no swap", max(longest["quiet"])),
            gap("longest gap, a swap to another rank", max(longest["structure"])),
        ],
    )


if __name__ == "__main__":
    main()
