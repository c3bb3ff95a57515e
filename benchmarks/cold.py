"""A receiver that holds nothing joins a name after many training steps, beside today's practice."""

import contextlib
import math
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import practice
from benchmarks.harness.actors import Actor
from benchmarks.harness.inputs import ADAPTERS, REAL_RATE
from benchmarks.harness.links import link
from benchmarks.harness.rows import Row, on_the_wire, settle
from epaup.system.progress import format_bytes
from tests.fleet import Fleet
from tests.synthetic import WEIGHTS, Training

JOINS = 8
STEP_SECONDS = 3  # A join comes between steps, which are far longer than this in a real run.


class QuickTraining(Training):
    """Takes its steps' random numbers from one pool, since drawing them would take most of the run."""

    def _moves(self, shape):
        if not hasattr(self, "_pool"):
            self._pool = super()._moves(1 << 23)
        start = self._random.integers(len(self._pool) - math.prod(shape))
        return self._pool[start:][: math.prod(shape)].reshape(shape)


class Stepper:
    def __init__(self, adapter, folder):
        from epaup_tx import Publisher

        self._training, self._folder, self._publisher = (
            QuickTraining(*ADAPTERS[adapter]),
            folder,
            Publisher(),
        )

    def publish(self, steps):
        for _ in range(steps):
            self._publisher.publish(self._training.step(REAL_RATE).save(self._folder), "a")


class Joiner:
    def __init__(self):
        from epaup import Client
        from epaup_rx.mapping.tensors import map_tensors

        self._client, self._map = Client, map_tensors

    def join(self, store):
        began = time.monotonic()
        with self._client() as client:
            pulled = client.pull("a", store)
            self._map(pulled.path / WEIGHTS)
        seconds = time.monotonic() - began
        shutil.rmtree(store)
        return seconds, pulled.fetched_bytes


def rows(adapter, steps):
    with contextlib.ExitStack() as stack:
        folder, wire = (
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
            stack.enter_context(link("1gbit")),
        )
        fleet, peer = (
            stack.enter_context(Fleet(folder, serve=False, apart=True)),
            folder / "practice",
        )
        fleet.spawn("epaup-tx", "serve", "--listen", f"{wire.host}:0", prefix=wire.near).wait_for(
            "listening"
        )
        address = stack.enter_context(practice.web_server(peer, wire))
        stepper, sender, joiner, fetcher = (
            stack.enter_context(Actor(*actor, prefix=side, env=fleet.env))
            for side, *actor in [
                (wire.near, "benchmarks.cold:Stepper", adapter, folder / "adapter"),
                (wire.near, "benchmarks.harness.practice:Sender", peer),
                (wire.far, "benchmarks.cold:Joiner"),
                (wire.far, "benchmarks.harness.practice:Fetcher", peer, address),
            ]
        )

        def by_practice(version, zipnn_dtype):
            _, names = sender.call("send", folder / "adapter", version, zipnn_dtype)
            settle(folder / "adapter")
            began = time.monotonic()
            return fetcher.call("receive", version, names, zipnn_dtype)[0] - began

        stepper.call("publish", steps)
        runs = []
        for number in range(JOINS):
            stepper.call("publish", 1)
            time.sleep(STEP_SECONDS)
            settle(folder / "adapter")
            ours = joiner.call("join", folder / "store")
            runs.append(
                (by_practice(f"p{number}", None), by_practice(f"z{number}", "bfloat16"), *ours)
            )
        fleet.json("epaup-tx", "gc")
        stored = sum(blob.stat().st_size for blob in fleet.home.glob("transmitter/blobs/a/*"))
    label = f"cold join, {adapter} after {steps:,} steps"
    peer = min(statistics.median(run[side] for run in runs) for side in (0, 1))
    ordered = sorted(run[2:] for run in runs)
    for place, (seconds, fetched) in (("median", ordered[JOINS // 2]), ("worst", ordered[-1])):
        yield Row(f"{label}: {place}", seconds, peer, *on_the_wire(fetched))
    print(f"{label}: the transmitter keeps {format_bytes(stored)} of blobs", file=sys.stderr)
