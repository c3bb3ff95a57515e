"""Eight streaming clients while versions are published, on real daemons and a real engine.

`make test` runs a short soak on the PyTorch engine; `make test-engines` runs every engine in full.
"""

import contextlib
import itertools
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx
import openai
import psutil
import pytest
import torch

from epaup_tx import Publisher
from tests.fleet import eventually
from tests.receiver.engines import models
from tests.receiver.engines.real import KEY, RealVllm, llama_environment, needs_engines
from tests.receiver.engines.real_sglang import RealSglang

CLIENTS, TOKENS = 8, 12
PROMPTS = ["OnceUponATime,ThereWasAnAdapter.ItWas", "x=1;y=2;", "Hello!"]
"""Few, and one longer than a cache block, so that a cache shared between versions would show."""

TIE = 1e-3
"""Two tokens this close in log-probability may swap places when requests are batched."""

FULL = [needs_engines, pytest.mark.timeout(3600)]
SERVERS = {"vllm": RealVllm, "sglang": RealSglang}


class Versions:
    """Version n, in stock PEFT. They go round plain, rsLoRA and pattern adapters."""

    def __init__(self, base):
        self._models = [models.wrap(base, **style) for style in models.STYLES.values()]

    def __getitem__(self, version):
        return models.randomise(self._models[version % len(self._models)], seed=version)

    def shortfall(self, version, answers):
        """For each prompt and text, how far its worst token is from being the greedy choice."""
        model, found = self[version], []
        for prompt, text in answers:
            ids = [models.LETTERS.index(letter) for letter in prompt + text]
            table = models.logprobs(model, ids[:-1])[len(prompt) - 1 :]
            chosen = table[torch.arange(len(text)), ids[len(prompt) :]]
            found.append(float((table.max(-1).values - chosen).max()))
        return found


@dataclass(frozen=True)
class Footprint:
    memory: int
    descriptors: int
    threads: int
    processes: int
    files: int
    disk: int


class Traffic:
    """Clients that stream without pause, half of them by chat. Any failure fails the test."""

    def __init__(self, url):
        self.answers, self.failures, self.floor = [], [], 1
        self._url, self._stop = url, threading.Event()

    @property
    def newest(self):
        return max(self.answers, default=[0])[0]

    @contextlib.contextmanager
    def running(self):
        self._stop.clear()
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(self._client, number) for number in range(CLIENTS)]
            try:
                yield
            finally:
                self._stop.set()
            for client in clients:
                client.result()

    def _client(self, number):
        http = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=self._url, api_key="-", max_retries=0, http_client=http) as api:
            for prompt in itertools.cycle(PROMPTS):
                if self._stop.is_set():
                    return
                try:
                    self._ask(api, prompt, chat=number % 2)
                except Exception as error:
                    self.failures.append(repr(error))

    def _ask(self, api, prompt, chat):
        floor = self.floor
        options = {"model": "soak", "max_tokens": TOKENS, "temperature": 0, "stream": True}
        if chat:
            message = {"role": "user", "content": prompt}
            events = list(api.chat.completions.create(messages=[message], **options))
            text = "".join(c.delta.content or "" for event in events for c in event.choices)
        else:
            events = list(api.completions.create(prompt=prompt, **options))
            text = "".join(choice.text for event in events for choice in event.choices)
        (label,) = {event.model for event in events}
        version = int(label.removeprefix("soak@"))
        assert version >= floor, f"{label} answered after version {floor} was live"
        assert len(text) == TOKENS, f"{label} answered {text!r}"
        self.answers.append((version, prompt, text))


def footprint(pid, store):
    """Of the receiver and what it started, once only the last two versions are left on disk."""

    def tidy():
        return (
            len(list(store.glob("adapters/soak/*"))) <= 3 and len(list(store.glob("engine/*"))) <= 1
        )

    def measure():
        family = [receiver := psutil.Process(pid), *receiver.children(recursive=True)]
        files = {
            stat.st_ino: stat.st_size
            for p in store.rglob("*")
            if p.is_file()
            for stat in [p.stat()]
        }
        return Footprint(
            memory=sum(process.memory_info().rss for process in family),
            descriptors=sum(process.num_fds() for process in family),
            threads=receiver.num_threads(),
            processes=len(family),
            files=len(files),
            disk=sum(files.values()),
        )

    eventually(tidy, 60)
    time.sleep(1.5)  # Past the last grace period.
    return measure()


@contextlib.contextmanager
def engine_options(kind, base, folder):
    if kind == "pytorch":
        yield ["--model", base], None
    elif kind in SERVERS:
        with SERVERS[kind](base, folder / f"{kind}.log") as server:
            yield ["--engine", f"{kind}={server.url}", "--grace", "0.5"], server
    else:
        file = models.save_gguf(base, folder / "tiny.gguf")
        yield ["--engine", f"llama.cpp={file}", "--grace", "0.5"], None


@pytest.mark.filterwarnings("ignore:deprecated")  # What the openai package says of completions.
@pytest.mark.parametrize(
    ("kind", "publishes"),
    [
        ("pytorch", 24),
        *(pytest.param(kind, 200, marks=FULL) for kind in ("pytorch", *SERVERS, "llama.cpp")),
    ],
)
def test_every_response_is_that_of_the_version_it_names(fleet, tmp_path, kind, publishes):
    base, store = models.save_model(tmp_path / "tiny"), tmp_path / "store"
    versions, held = Versions(base), []
    fleet.env.update(llama_environment() if kind == "llama.cpp" else {}, EPAUP_ENGINE_API_KEY=KEY)
    with (
        engine_options(kind, base, tmp_path) as (options, server),
        Publisher(fleet.home) as publisher,
    ):
        serve = ["serve", "--store", store, "--listen", "127.0.0.1:0", "--max-loaded", "6"]
        receiver = fleet.spawn("epaup-rx", *serve, *options)
        traffic = Traffic(receiver.wait_for(r"answering on (http://\S+)")[1] + "/v1")

        def publish(version):
            folder = models.save(versions[version], tmp_path / "adapter")
            assert publisher.publish(folder, "soak", wait=True, timeout=120).version == version
            traffic.floor = version

        def soak(first, last):
            with traffic.running():
                for version in range(first, last + 1):
                    publish(version)
                    held.append(len([*store.glob("adapters/soak/*"), *store.glob("engine/*")]))
                    eventually(lambda: traffic.newest == traffic.floor or traffic.failures, 60)
            assert not traffic.failures
            return footprint(receiver.pid, store)

        publish(1)
        # The same styles are on disk at both points, so the same bytes should be.
        middle = publishes - publishes // 6 * 3
        warm, end = soak(2, middle), soak(middle + 1, publishes)
        assert server is None or len(server.adapters()) == 1
        receiver.stop()

    by_version = defaultdict(Counter)
    for version, prompt, text in traffic.answers:
        by_version[version][prompt, text] += 1
    ties = 0
    for version, answers in by_version.items():
        gaps = versions.shortfall(version, answers)
        assert max(gaps) <= TIE, f"version {version} would not have answered {list(answers)}"
        ties += sum(count for count, gap in zip(answers.values(), gaps, strict=True) if gap)
        # Were versions alike, the check above could not fail.
        assert max(versions.shortfall(version - 1, answers)) > TIE
    print(
        f"\n{kind}: {publishes} publishes, {len(traffic.answers)} responses from {len(by_version)} "
        f"versions, none failed, {ties} ties, at most {max(held)} folders at once"
        f"\n  at {middle}: {warm}\n  at the end: {end}"
    )
    assert max(held) < publishes // 2, "folders must go while traffic lasts, not only after it"
    assert by_version.keys() >= set(range(2, publishes + 1))
    assert (end.processes, end.files) == (warm.processes, warm.files)
    assert end.descriptors <= warm.descriptors + 2 and end.threads <= warm.threads + 2
    assert end.disk <= warm.disk + 4096
    assert end.memory <= warm.memory + (8 << 20)


@pytest.mark.parametrize(
    ("kind", "tenants"),
    [("pytorch", 20), *(pytest.param(kind, 1000, marks=FULL) for kind in ("pytorch", *SERVERS))],
)
def test_each_of_many_names_answers_as_itself_from_a_few_places(fleet, tmp_path, kind, tenants):
    base, places = models.save_model(tmp_path / "tiny"), 6
    versions, numbers = Versions(base), range(tenants)
    with Publisher(fleet.home) as publisher:
        for number in numbers:
            publisher.publish(models.save(versions[number], tmp_path / "adapter"), f"t{number}")
    with (
        engine_options(kind, base, tmp_path) as (options, server),
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        serve = ["serve", "--listen", "127.0.0.1:0", "--max-loaded", places, *options]
        receiver = fleet.spawn("epaup-rx", *serve, env={"EPAUP_ENGINE_API_KEY": KEY})
        url = receiver.wait_for(r"answering on (http://\S+)")[1]
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as front:

            def ask(number):
                request = {"prompt": PROMPTS[0], "max_tokens": TOKENS, "temperature": 0}
                reply = front.post("/v1/completions", json=request | {"model": f"t{number}"})
                assert reply.is_success and reply.json()["model"] == f"t{number}@1", reply.text
                return number, reply.json()["choices"][0]["text"]

            eventually(lambda: front.get("/readyz").is_success, 1200)
            listed = [card["id"] for card in front.get("/v1/models").json()["data"]]
            assert sorted(listed) == sorted([str(base), *(f"t{number}" for number in numbers)])
            answers = dict(pool.map(ask, random.Random(0).sample(numbers, tenants)))
            assert f"epaup_rx_loaded {places}.0" in front.get("/metrics").text
        process = psutil.Process(receiver.pid)
        assert process.num_fds() < 100 and process.num_threads() < 100
        if server:
            eventually(lambda: len(server.adapters()) == places)
            eventually(lambda: len(list(fleet.home.glob("store/engine/*"))) == places, 60)
        receiver.stop()

    for number, text in answers.items():
        assert len(text) == TOKENS and versions.shortfall(number, [(PROMPTS[0], text)])[0] <= TIE
    assert len(set(answers.values())) > tenants // 2, "were they alike, that could not fail"
