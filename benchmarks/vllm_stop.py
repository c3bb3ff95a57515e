"""How long real vLLM stops for an adapter at real widths: by epaup's plugin, and by its own loader.

Every request on a server waits while its worker loads an adapter and fills a slot, and again while
it lets the adapter go. Both calls are timed over HTTP, in turns, on one server. The files are in the
page cache. It needs the CPU build that `make test-vllm` installs.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import transformers

from epaup import lora
from epaup.cli.terminal import print_table
from epaup.formats.dtypes import CODES, DTYPES
from epaup_proto.v1.release_pb2 import Base
from epaup_rx.engines.convert.experts import NAMED, split_fused
from epaup_rx.engines.convert.low_rank import LowRank
from epaup_rx.engines.convert.peft_folder import fill_folder, peft_files
from epaup_rx.engines.protocol import StoredRelease
from epaup_rx.engines.registry import open_engine
from epaup_rx.vllm_plugin import protocol
from tests.receiver.engines import real

LLAMA = transformers.LlamaConfig(
    architectures=["LlamaForCausalLM"],
    vocab_size=128_256,
    intermediate_size=14_336,
    num_key_value_heads=8,
)
QWEN = transformers.Qwen3MoeConfig(
    architectures=["Qwen3MoeForCausalLM"], num_hidden_layers=48, head_dim=128
)
CASES = {
    "llama-16": ("Llama-3-8B", LLAMA, 16),
    "llama-64": ("Llama-3-8B", LLAMA, 64),
    "qwen-1": ("Qwen3-30B-A3B", QWEN, 1),
    "qwen-16": ("Qwen3-30B-A3B", QWEN, 16),
}
WARM_UP = 1
HELD = 2
"""How many adapters are held outside the one slot, when memory is measured."""

STARTING = """
import time
from importlib.metadata import entry_points
import fastapi, vllm.v1.worker.worker_base
from vllm.entrypoints.serve.lora.api_router import attach_router
attach_router(fastapi.FastAPI())  # vLLM's own routes, which load what any route needs.
(entry,) = entry_points(group="vllm.general_plugins", name="epaup")
began = time.perf_counter()
entry.load()()
print(time.perf_counter() - began)
"""


def shapes_of(config):
    """The outputs, inputs and experts of each linear layer's weight."""
    width = config.hidden_size
    queries, keys = (
        config.head_dim * n for n in (config.num_attention_heads, config.num_key_value_heads)
    )
    shapes = {
        "self_attn.q_proj": (queries, width, 1),
        "self_attn.k_proj": (keys, width, 1),
        "self_attn.v_proj": (keys, width, 1),
        "self_attn.o_proj": (width, queries, 1),
    }
    if config is QWEN:
        inner = config.moe_intermediate_size
        shapes["mlp.experts.gate_up_proj"] = (2 * inner, width, config.num_experts)
        shapes["mlp.experts.down_proj"] = (width, inner, config.num_experts)
    else:
        inner = config.intermediate_size
        shapes["mlp.gate_proj"] = shapes["mlp.up_proj"] = (inner, width, 1)
        shapes["mlp.down_proj"] = (width, inner, 1)
    layers = range(config.num_hidden_layers)
    return {f"model.layers.{n}.{name}": shape for n in layers for name, shape in shapes.items()}


def save_adapters(folder, config, rank, dtype):
    """As PEFT saves it, with alpha at twice the rank, and for experts as a module for each too."""
    noise = np.random.default_rng(0).normal(0, 0.02, 1 << 23).astype(DTYPES[CODES[dtype]])
    updates = {}
    for name, (outputs, inputs, experts) in shapes_of(config).items():
        a = noise[: rank * experts * inputs].reshape(-1, inputs)
        b = noise[-rank * experts * outputs :].reshape(outputs, -1)
        updates[name] = LowRank(a, b, 2.0, experts)
    files = peft_files(updates)
    if config is QWEN:
        targets = {
            "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
            "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
        }
        files[lora.CONFIG] = json.dumps(json.loads(files[lora.CONFIG]) | targets).encode()
    fill_folder(folder / "saved", files)
    del files
    if config is QWEN:
        fill_folder(folder / "by-expert", peft_files(split_fused(updates, NAMED)))
    os.sync()


class Loads:
    """Loads and frees folders of either form, by the same calls."""

    def __init__(self, server):
        self._client = server.client
        processes = psutil.Process(server.process.pid).children(recursive=True)
        self._worker = max(processes, key=lambda process: process.memory_info().vms)

    def load(self, folder, **options):
        name = f"adapter-{time.time_ns()}"
        self._post(protocol.LOAD_ROUTE, lora_name=name, lora_path=str(folder), **options)
        return name

    def free(self, name):
        """The seconds that the worker's part took."""
        self._post("/v1/unload_lora_adapter", lora_name=name)
        began = time.perf_counter()
        assert self._post(protocol.FREE_ROUTE, names={name: True}).json()["names"] == [name]
        return time.perf_counter() - began

    def seconds(self, folder, **options):
        began = time.perf_counter()
        name = self.load(folder, **options)
        return time.perf_counter() - began + self.free(name)

    def megabytes_held(self, folder, **options):
        """The worker's anonymous memory for each adapter that has no slot."""
        names = [self.load(folder, **options)]
        before = self._anonymous()
        names += [self.load(folder, **options) for _ in range(HELD)]
        grown = self._anonymous() - before
        for name in names:
            self.free(name)
        return grown / HELD / 1e6

    def _anonymous(self):
        memory = self._worker.memory_info()
        return memory.rss - memory.shared

    def _post(self, route, **body):
        return self._client.post(route, json=body, timeout=600).raise_for_status()


@contextlib.contextmanager
def hollow_vllm(folder, config, rank):
    config.save_pretrained(folder / "base")
    flags = (
        *("--dtype", "bfloat16", "--load-format", "dummy", "--skip-tokenizer-init"),
        *("--worker-cls", "benchmarks.harness.hollow_worker.HollowWorker"),
        *("--max-lora-rank", str(rank), "--max-loras", "1", "--max-cpu-loras", str(HELD + 2)),
        "--enable-mixed-moe-lora-format",
    )
    with real.RealVllm(folder / "base", folder / "vllm.log", *flags) as server:
        yield server


def plugins_folder(server, folder):
    """What a receiver hands over for the saved adapter."""
    options = {"store": folder / "store", "api_key": real.KEY, "allow_base_mismatch": True}
    with contextlib.closing(open_engine(f"vllm={server.url}", **options)) as engine:
        release = StoredRelease("policy", 1, "", Base(), folder / "saved", folder / "derived")
        loaded = engine.load(release)
        assert "by the plugin" in loaded.detail, loaded.detail
    Loads(server).free(loaded.name)
    return folder / "store" / "engine" / loaded.name


def measure(server, folder, config, rounds):
    """For each form, its median seconds and the megabytes that an adapter holds."""
    loads = Loads(server)
    forms = {
        "plugin": (plugins_folder(server, folder), {}),
        "stock": (folder / "saved", {"is_3d_lora_weight": config is QWEN}),
    }
    if config is QWEN:
        forms["by expert"] = (folder / "by-expert", {})
    times = {name: [] for name in forms}
    for _ in range(WARM_UP + rounds):
        for name, (path, options) in forms.items():
            times[name].append(loads.seconds(path, **options))
    held = {
        name: loads.megabytes_held(forms[name][0], **forms[name][1]) for name in ("plugin", "stock")
    }
    return {name: statistics.median(each[WARM_UP:]) for name, each in times.items()}, held


def seconds_to_start():
    """What the plugin adds to the process in which it does the most, the API server."""
    command = [f"{real.INSTALLED}/vllm/bin/python", "-P", "-c", STARTING]
    said = subprocess.run(command, env=real.vllm_environment(), capture_output=True, check=True)
    return float(said.stdout.split()[-1])


def row(title, times, held):
    ours = times["plugin"]
    peers = [
        f"{1000 * times[form]:.0f} ms ({times[form] / ours:.1f}x)" if form in times else ""
        for form in ("stock", "by expert")
    ]
    return title, f"{1000 * ours:.0f} ms", *peers, f"{held['plugin']:.1f} / {held['stock']:.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    real.INSTALLED = real.INSTALLED or str(Path(".engines").absolute())
    rows = []
    for title, config, rank in map(CASES.get, arguments.only):
        with (
            tempfile.TemporaryDirectory() as scratch,
            hollow_vllm(Path(scratch), config, rank) as server,
        ):
            for dtype in arguments.dtypes:
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    save_adapters(Path(folder), config, rank, dtype)
                    times, held = measure(server, Path(folder), config, arguments.rounds)
                rows.append(row(f"{title}, rank {rank}, {dtype}", times, held))
    print_table(["", "plugin", "vLLM's best form", "by expert", "held: plugin / vLLM"], rows)
    print(f"The plugin adds {1000 * seconds_to_start():.0f} ms to vLLM's start.")


if __name__ == "__main__":
    main()
