"""A replica whose disk holds a tenth of the names: what a request waits, and whether any goes wrong.

Each name has 10 MB of weights of its own. Requests go over HTTP to `epaup-rx serve`, and each
answer's log-probability is compared with stock PEFT's for that name. With `--engine vllm`, the CPU
build that `make test-vllm` installs is started.
"""

import argparse
import contextlib
import random
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import peft
import torch
import transformers

from epaup.cli.terminal import print_table
from epaup.system import disk
from epaup_tx import Publisher
from tests.fleet import Fleet, eventually
from tests.receiver.engines import models, real
from tests.synthetic import WEIGHTS, Training

WIDTH, INNER, LAYERS, RANK = 512, 1376, 4, 64
MAX_LOADED = 8
CLIENTS = 4
SAMPLES = 15
PROMPT = list(range(10, 18))
TOLERANCE = 2e-3
REST_SECONDS = 0.3


def save_base(folder: Path) -> Path:
    models.save_model(folder)  # For its tokenizer.
    config = transformers.LlamaConfig(
        vocab_size=models.VOCAB,
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_hidden_layers=LAYERS,
        num_attention_heads=8,
        max_position_embeddings=1024,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def publish_all(fleet: Fleet, base: Path, count: int) -> tuple[dict[str, float], int]:
    """What stock PEFT answers for each name, and the size of one."""
    shapes = {f"self_attn.{letter}_proj": (WIDTH, WIDTH) for letter in "qkvo"}
    shapes |= {"mlp.gate_proj": (WIDTH, INNER), "mlp.up_proj": (WIDTH, INNER)}
    shapes |= {"mlp.down_proj": (INNER, WIDTH)}
    modules = {f"model.layers.{n}.{part}": shapes[part] for n in range(LAYERS) for part in shapes}
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    expected = {}
    with Publisher(fleet.home) as publisher:
        for number in range(count):
            training = Training(modules, RANK, "F32", seed=number)
            folder = training.save(fleet.folder / "adapter", str(base))
            publisher.publish(folder, f"tenant-{number}")
            tuned = peft.PeftModel.from_pretrained(model, folder)
            with torch.no_grad():
                logits = tuned(torch.tensor([PROMPT])).logits[0, -1]
            expected[f"tenant-{number}"] = logits.log_softmax(-1).max().item()
            model = tuned.unload()
    return expected, (folder / WEIGHTS).stat().st_size


class Replica:
    def __init__(self, fleet: Fleet, options: tuple, limit: int, expected: dict[str, float]):
        self.store = fleet.folder / "store"
        self.failed = self.wrong = 0
        self._expected = expected
        # In a home of its own, so that it finds no release on the machine.
        home = {"EPAUP_HOME": str(fleet.folder / "replica"), "EPAUP_ENGINE_API_KEY": real.KEY}
        where = ("--store", self.store, "--invite", fleet.home / "invite")
        limits = ("--disk", limit, "--max-loaded", MAX_LOADED)
        serve = ("serve", *options, *where, *limits, "--listen", "127.0.0.1:0")
        url = fleet.spawn("epaup-rx", *serve, env=home).wait_for(r"answering on (http://\S+)")[1]
        self._client = httpx.Client(base_url=url, timeout=300, trust_env=False)
        eventually(lambda: self._client.get("/readyz").is_success, 300)

    def ask(self, name: str) -> float:
        question = {"model": name, "prompt": PROMPT, "max_tokens": 1, "temperature": 0}
        began = time.monotonic()
        response = self._client.post("/v1/completions", json=question | {"logprobs": 1})
        seconds = time.monotonic() - began
        if response.is_success:
            logprob = response.json()["choices"][0]["logprobs"]["token_logprobs"][0]
            self.wrong += abs(logprob - self._expected[name]) > TOLERANCE
        else:
            print(response.status_code, response.text)
            self.failed += 1
        return seconds

    def one_at_a_time(self, names: list[str]) -> float:
        seconds = []
        for name in names:
            time.sleep(REST_SECONDS)
            seconds.append(self.ask(name))
        return statistics.median(seconds)

    def under_load(self, requests: int) -> tuple[list[float], int]:
        """Each request's seconds, and the most room that the store took."""
        names = list(self._expected)
        weights = [1 / rank for rank in range(1, len(names) + 1)]
        sizes, has_ended = [], threading.Event()

        def watch() -> None:
            while not has_ended.wait(0.05):
                sizes.append(disk.room_taken([str(self.store)]))

        with ThreadPoolExecutor(CLIENTS + 1) as pool:
            pool.submit(watch)
            try:
                drawn = random.Random(0).choices(names, weights, k=requests)
                return sorted(pool.map(self.ask, drawn)), max(sizes)
            finally:
                has_ended.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["pytorch", "vllm"], default="pytorch")
    parser.add_argument("--names", type=int, default=200)
    parser.add_argument("--requests", type=int, default=1000)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder = Path(scratch)
        base = save_base(folder / "base")
        options = ("--model", base, "--device", "cpu")
        if arguments.engine == "vllm":
            real.INSTALLED = real.INSTALLED or str(Path(".engines").absolute())
            flags = ("--max-lora-rank", str(RANK), "--max-cpu-loras", str(MAX_LOADED + 2))
            server = stack.enter_context(real.RealVllm(base, folder / "vllm.log", *flags))
            options = ("--engine", f"vllm={server.url}")
        fleet = stack.enter_context(Fleet(folder))
        expected, size = publish_all(fleet, base, arguments.names)
        limit = size * arguments.names // 10
        replica = Replica(fleet, options, limit, expected)
        time.sleep(5)  # For it to fill its disk.
        oldest = list(expected)[:SAMPLES]
        cold = replica.one_at_a_time(oldest)
        stored = replica.one_at_a_time(oldest)  # More than fit the engine, so each is loaded again.
        warm = replica.one_at_a_time(oldest[-1:] * SAMPLES)
        seconds, most = replica.under_load(arguments.requests)
    rows = [
        ("A request for a loaded name", f"{warm * 1e3:.0f} ms"),
        ("  for one on disk", f"{stored * 1e3:.0f} ms"),
        ("  for one that is not", f"{cold * 1e3:.0f} ms"),
        (f"{len(seconds)} Zipf requests, median", f"{statistics.median(seconds) * 1e3:.0f} ms"),
        ("  99th percentile", f"{seconds[len(seconds) * 99 // 100] * 1e3:.0f} ms"),
        ("  failed; with other weights", f"{replica.failed}; {replica.wrong}"),
        ("  the store at its largest", f"{most / 1e6:.0f} of {limit / 1e6:.0f} MB"),
    ]
    print_table([f"{arguments.names} NAMES OF {size / 1e6:.0f} MB", arguments.engine], rows)


if __name__ == "__main__":
    main()
