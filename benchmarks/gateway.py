"""From a trainer's load call until two real vLLM samplers run the adapter, and what the gateway
adds to a request.

The samplers share one shaped link. The baseline copies the folder to both with curl, at the same
time, and calls each vLLM's own load route. Both ways must then give the same log-probabilities.
The added time is measured before a front that answers at once, so that nothing hides it.

Needs root, nginx, and vLLM as `make test-engines` installs it, in EPAUP_TEST_ENGINES.
"""

import argparse
import contextlib
import http.client
import json
import math
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from aiohttp import web

from benchmarks.harness import practice
from benchmarks.harness.actors import Actor
from benchmarks.harness.links import FAR, RATES, link
from epaup.cli.terminal import print_table
from epaup.system.progress import format_bytes
from epaup.transport.http import bind, serve_http
from tests.fleet import Fleet
from tests.receiver.engines.real import INSTALLED, KEY, RealVllm

FRONT_KEY = "benchmark-key"
PROBE = {"prompt": [5, 7, 9], "max_tokens": 1, "temperature": 0, "logprobs": 1}
ANSWERING = r"answering on http://(\S+)"


class Caller:
    """Posts JSON over one connection, as a trainer does."""

    def __init__(self, address):
        self._connection = http.client.HTTPConnection(address, timeout=600)

    def post(self, path, body):
        """Gives the seconds that it took, and the answer."""
        data = json.dumps(body).encode()
        began = time.perf_counter()
        self._connection.request("POST", path, data)
        response = self._connection.getresponse()
        answer = response.read()
        seconds = time.perf_counter() - began
        if response.status != 200:
            raise RuntimeError(answer.decode())
        return seconds, json.loads(answer)


class Sampler:
    """vLLM in bfloat16, and a receiver beside it."""

    def __init__(self, folder, model, host, invite):
        self._folder = Path(folder)
        self._stack = contextlib.ExitStack()
        fleet = self._stack.enter_context(Fleet(folder, serve=False))
        flags = ("--dtype", "bfloat16", "--max-cpu-loras", "33")
        self._vllm = self._stack.enter_context(RealVllm(model, self._folder / "vllm.log", *flags))
        secrets = {"EPAUP_INVITE": invite, "EPAUP_API_KEY": FRONT_KEY, "EPAUP_ENGINE_API_KEY": KEY}
        options = ("--engine", f"vllm={self._vllm.url}", "--listen", f"{host}:0")
        self._receiver = fleet.spawn("epaup-rx", "serve", *options, env=secrets)
        self.close = self._stack.close

    def address(self):
        return self._receiver.wait_for(ANSWERING)[1]

    def copy_and_load(self, site, address, step, names):
        copy = self._folder / "copies" / step
        subprocess.run(practice.curl_command(site, address, step, names, copy), check=True)
        self._post("/v1/load_lora_adapter", lora_name=step, lora_path=str(copy))

    def probe_and_unload(self, step):
        answer = self._post("/v1/completions", model=step, **PROBE).json()
        self._post("/v1/unload_lora_adapter", lora_name=step)
        return answer

    def _post(self, path, **body):
        return self._vllm.client.post(path, json=body).raise_for_status()


class InstantFront:
    """Answers as a front would, with no engine behind it."""

    def __init__(self):
        async def models(request):
            return web.json_response({"data": [{"id": "base", "keep_versions": 2}]})

        async def complete(request):
            await request.read()
            return web.json_response(
                {"model": "base", "choices": [{"index": 0, "text": "word " * 50}]}
            )

        app = web.Application()
        app.add_routes([web.get("/readyz", models), web.get("/v1/models", models)])
        app.add_routes([web.post("/v1/completions", complete)])
        self._stack = contextlib.ExitStack()
        self._port = self._stack.enter_context(serve_http(app, bind("127.0.0.1:0")))
        self.close = self._stack.close

    def address(self):
        return f"127.0.0.1:{self._port}"


def start_gateway(fleet, samplers, prefix=()):
    options = ["--name", "policy", "--dtype", "bfloat16", "--listen", "127.0.0.1:0"]
    for address in samplers:
        options += ["--sampler", address]
    key = {"EPAUP_SAMPLER_API_KEY": FRONT_KEY}
    daemon = fleet.spawn("epaup-tx", "gateway", *options, env=key, prefix=prefix)
    for address in samplers:
        daemon.wait_for(f"using the sampler http://{address}")
    return daemon.wait_for(ANSWERING)[1]


def time_requests(folder, count):
    """The median milliseconds through the gateway, and straight to the front."""
    request = {"model": "base", "prompt": list(range(1000, 1500)), "max_tokens": 50}
    with Fleet(folder, serve=False) as fleet, Actor("benchmarks.gateway:InstantFront") as front:
        address = front.call("address")
        callers = [Caller(start_gateway(fleet, [address])), Caller(address)]
        rows = [
            [each.post("/v1/completions", request)[0] for each in callers] for _ in range(count)
        ]
    return [1000 * statistics.median(times) for times in zip(*rows, strict=True)]


def time_loads(folder, wire, model, steps):
    """The median seconds through the gateway and by copying, and the gateway's bytes on the link."""
    with contextlib.ExitStack() as stack:
        site = folder / "site"
        site_address = stack.enter_context(practice.web_server(site, wire))
        fleet = stack.enter_context(Fleet(folder / "trainer", serve=False))
        listen = ("--listen", f"{wire.host}:0")
        fleet.spawn("epaup-tx", "serve", *listen, prefix=wire.near).wait_for("listening on")
        invite = fleet.json("epaup-tx", "invite")["invite"]
        far_host = FAR if wire.far else wire.host
        samplers = []
        for name in "ab":
            arguments = (folder / name, model, far_host, invite)
            sampler = Actor("benchmarks.gateway:Sampler", *arguments, prefix=wire.far)
            samplers.append(stack.enter_context(sampler))
        gateway = start_gateway(fleet, [each.call("address") for each in samplers], wire.near)
        trainer = stack.enter_context(Actor("benchmarks.gateway:Caller", gateway, prefix=wire.near))

        rows = []
        for step in steps:
            (site / "bucket" / step.name).symlink_to(step)
            names = [file.name for file in step.iterdir()]
            began = time.perf_counter()
            for sampler in samplers:
                sampler.start("copy_and_load", site, site_address, step.name, names)
            for sampler in samplers:
                sampler.result()
            copying = time.perf_counter() - began
            expected = [sampler.call("probe_and_unload", step.name) for sampler in samplers]

            sent_before = wire.sent_bytes() if wire.near else 0
            load = {"lora_name": step.name, "lora_path": str(step)}
            loading, _ = trainer.call("post", "/v1/load_lora_adapter", load)
            sent = wire.sent_bytes() - sent_before if wire.near else 0
            _, answer = trainer.call("post", "/v1/completions", {"model": step.name, **PROBE})
            if not math.isclose(logprob(answer), logprob(expected[0]), abs_tol=1e-4):
                raise SystemExit(f"the two ways answer differently: {answer} and {expected[0]}")
            rows.append((loading, copying, sent))
    # The first is a whole delivery, and warms both sides up.
    return [statistics.median(column) for column in zip(*rows[1:], strict=True)]


def logprob(answer):
    return answer["choices"][0]["logprobs"]["token_logprobs"][0]


def main() -> None:
    # Imported here, so that the other processes stay free of torch.
    from benchmarks.swap import add_arguments, save_steps
    from epaup.formats.base_model import download_base

    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, steps=9)
    parser.set_defaults(dtype="bfloat16")
    parser.add_argument("--link", choices=RATES, default="100mbit")
    parser.add_argument("--requests", type=int, default=3000)
    arguments = parser.parse_args()
    if not INSTALLED:
        raise SystemExit("set EPAUP_TEST_ENGINES to the .engines folder of `make test-engines`")
    arguments.model = str(download_base(arguments.model))  # The two hosts have no Internet.
    with tempfile.TemporaryDirectory() as scratch, link(arguments.link) as wire:
        folder = Path(scratch)
        through, direct = time_requests(folder / "requests", arguments.requests)
        steps = save_steps(arguments, folder / "steps", arguments.steps + 1)
        size = sum(file.stat().st_size for file in steps[0].iterdir())
        loading, copying, sent = time_loads(folder, wire, arguments.model, steps)
    print(
        f"{format_bytes(size)} in {arguments.dtype}, {arguments.link}, median of {arguments.steps}"
    )
    loads = (f"{loading:.2f} s", f"{copying:.2f} s", f"{copying / loading:.2f}x")
    requests = (f"{through:.2f} ms", f"{direct:.2f} ms", f"+{through - direct:.2f} ms")
    print_table(
        ["", "epaup", "baseline", "result"],
        [
            ("load call to both samplers running", *loads),
            ("one request", *requests),
        ],
    )
    if sent:
        print(f"a load sent {format_bytes(sent)} over the link, to both samplers together")


if __name__ == "__main__":
    main()
