"""What the number of names costs a new replica, and the transmitter.

One fleet grows from a single name. At each size, its newest names are really published, each with
weights of its own, and are more than the engine has room for. The others are written in bulk. A new
replica is `epaup-rx serve` with an empty store, on a tiny PyTorch model.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import tokenizers
import transformers

from benchmarks.harness.bulk import fill
from epaup.cli.terminal import print_table
from epaup_tx import Publisher
from epaup_tx.fleet.home import Home
from tests.fleet import Fleet
from tests.synthetic import Training, square

OLDEST = "first"
PUBLISHED = 40
WIDTH, LAYERS = 64, 2
SETTLE_SECONDS = 3
PATIENCE_SECONDS = 300


def save_base(folder: Path) -> Path:
    transformers.logging.disable_progress_bar()
    config = transformers.LlamaConfig(
        vocab_size=128,
        hidden_size=WIDTH,
        intermediate_size=96,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(128)}, unk_token="w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)
    return folder


def resident_bytes(daemon) -> int:
    return psutil.Process(daemon.pid).memory_info().rss


class GrowingFleet:
    def __init__(self, fleet: Fleet, publisher: Publisher) -> None:
        self._fleet = fleet
        self._publisher = publisher
        self._base = save_base(fleet.folder / "base")
        self._numbers = itertools.count()
        self._size = 1
        self._publish(OLDEST)

    def grow_to(self, size: int) -> dict[str, float]:
        """Gives the transmitter's figures."""
        published = min(PUBLISHED, size - self._size)
        self._fleet.server.stop()
        names = [f"customer-{n}" for n in range(self._size, size - published)]
        fill(Home(self._fleet.home), OLDEST, names)
        for name in names:
            (self._fleet.home / "transmitter/blobs" / name).symlink_to(OLDEST)
        began = time.monotonic()
        self._fleet.serve()
        figures = {"start": time.monotonic() - began}
        seconds = [self._publish(f"customer-{n}") for n in range(size - published, size)]
        if seconds:
            figures["publish"] = statistics.median(seconds)
        figures["server bytes"] = resident_bytes(self._fleet.server)
        began = time.monotonic()
        assert len(self._publisher.list()) == size
        self._size = size
        return figures | {"list": time.monotonic() - began}

    def new_replica(self) -> dict[str, float]:
        # In a home of its own, so that it finds no release on the machine.
        home = {"EPAUP_HOME": str(self._fleet.folder / f"replica-{next(self._numbers)}")}
        options = ("--model", self._base, "--device", "cpu", "--listen", "127.0.0.1:0")
        invite = ("--invite", self._fleet.home / "invite")
        began = time.monotonic()
        replica = self._fleet.spawn("epaup-rx", "serve", *options, *invite, env=home)
        address = replica.wait_for(r"(http://127\.0\.0\.1:\d+)")[1]
        with httpx.Client(base_url=address, trust_env=False, timeout=PATIENCE_SECONDS) as client:
            while not client.get("/readyz").is_success:
                assert time.monotonic() - began < PATIENCE_SECONDS, "the replica is never ready"
                time.sleep(0.05)
            ready = time.monotonic() - began
            # It is sent last, so by its answer the replica has heard of every name.
            request = {"model": OLDEST, "prompt": "w1", "max_tokens": 1}
            client.post("/v1/completions", json=request).raise_for_status()
            answered = time.monotonic() - began
        time.sleep(SETTLE_SECONDS)
        figures = {"ready": ready, "answered": answered, "bytes": resident_bytes(replica)}
        replica.stop()
        return figures

    def _publish(self, name: str) -> float:
        training = Training(square(LAYERS, WIDTH), seed=next(self._numbers))
        folder = training.save(self._fleet.folder / "adapter", str(self._base))
        return self._publisher.publish(folder, name).seconds


def measure(sizes: list[int], runs: int) -> dict[int, dict[str, float]]:
    found = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        Fleet(folder) as fleet,
        Publisher(fleet.home, fleet.home / "invite") as publisher,
    ):
        growing = GrowingFleet(fleet, publisher)
        for size in sizes:
            found[size] = growing.grow_to(size)
            replicas = [growing.new_replica() for _ in range(runs)]
            for figure in replicas[0] if replicas else ():
                found[size][figure] = statistics.median(replica[figure] for replica in replicas)
    return found


def rows(found: dict[int, dict[str, float]]):
    full = 1 + PUBLISHED  # From here on, the engine is full and each further name is idle.
    for size, figures in found.items():
        if "ready" in figures:
            figures["later"] = figures["ready"] - found[1]["ready"]
            if size > full:
                figures["each"] = (figures["bytes"] - found[full]["bytes"]) / (size - full)
    for title, figure, scale, form in [
        ("A new replica is ready, s", "ready", 1, ".1f"),
        ("  later than with one name, s", "later", 1, ".1f"),
        ("  has answered for the oldest name, s", "answered", 1, ".1f"),
        ("  its memory, MB", "bytes", 1e-6, ".0f"),
        ("  for each idle name, bytes", "each", 1, ".0f"),
        ("The transmitter starts, s", "start", 1, ".1f"),
        ("  its memory, MB", "server bytes", 1e-6, ".0f"),
        ("  a new name is published, ms", "publish", 1e3, ".0f"),
        ("  every name is listed and verified, s", "list", 1, ".1f"),
    ]:
        cells = [format(f[figure] * scale, form) if figure in f else "-" for f in found.values()]
        yield title, *cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", type=int, nargs="+", default=[10_000, 200_000])
    parser.add_argument("--runs", type=int, default=3, help="replicas at each size; 0 for none")
    arguments = parser.parse_args()
    sizes = sorted({1, 1 + PUBLISHED, *arguments.names})
    found = measure(sizes, arguments.runs)
    print_table(["NAMES", *(f"{size:,}" for size in sizes)], list(rows(found)))


if __name__ == "__main__":
    main()
