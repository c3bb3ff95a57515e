"""From the call of `publish` until the tensors are mapped on a receiver, beside today's practice."""

import argparse
import contextlib
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import practice
from benchmarks.harness.actors import Actor
from benchmarks.harness.inputs import ADAPTERS, DTYPES, save_steps
from benchmarks.harness.links import RATES, link
from epaup.cli.terminal import print_table
from epaup.formats import safetensors
from epaup.system.progress import format_bytes
from epaup.transport.channel import chunks_of
from tests.fleet import Fleet
from tests.synthetic import WEIGHTS

TARGETS = {
    ("loopback", "first"): "1x",
    ("1gbit", "first"): "1.5x",
    ("100mbit", "first"): "95% full",
    ("loopback", "step"): "1.5x",
    ("1gbit", "step"): "3x",
    ("100mbit", "step"): "6x",
}


class Delivery(NamedTuple):
    """Each contender's seconds, then what epaup sent and the share of the link that it filled."""

    plain: float
    zipnn: float
    epaup: float
    sent: float
    full: float

    @property
    def peer(self):
        return min(self.plain, self.zipnn)


class Trainer:
    def __init__(self):
        from epaup_tx import Publisher

        self._publisher = Publisher()

    def publish(self, adapter, name):
        began = time.monotonic()
        return began, self._publisher.publish(adapter, name).wire_bytes

    def forget_headers(self):
        safetensors._parse_header.cache_clear()

    def rollback(self, name):
        began = time.monotonic()
        self._publisher.rollback(name)
        return began


class Server:
    def __init__(self, store):
        import epaup_rx.mapping  # noqa: F401
        from epaup_rx import Receiver

        self._receiver = Receiver(store=store)
        self.close = self._receiver.close

    def forget_headers(self):
        from epaup_rx.mapping import tensors

        safetensors._parse_header.cache_clear()
        tensors._plan.cache_clear()

    def receive(self, name, version):
        self._receiver.wait(name, version, timeout=3600)
        return self._mapped(name)

    def receive_rollback(self, name, version):
        while self._receiver.live()[name].version != version:
            time.sleep(0.0005)
        return self._mapped(name)

    def _mapped(self, name):
        with self._receiver.use(name) as adapter:
            count = len(adapter.tensors)
            return time.monotonic(), count


@contextlib.contextmanager
def epaup_pair(folder, wire, far_publisher=False):
    """A transmitter on the near host, a receiver on the far one, and a trainer on the near.

    With `far_publisher`, the trainer and the receiver change places.
    """
    with Fleet(folder, serve=False) as fleet:
        serve = fleet.spawn("epaup-tx", "serve", "--listen", f"{wire.host}:0", prefix=wire.near)
        serve.wait_for("listening on")
        joined = {
            "EPAUP_HOME": str(folder / "far"),
            "EPAUP_INVITE": fleet.json("epaup-tx", "invite", "--role", "publish")["invite"],
            "EPAUP_KEY": str(fleet.home / "keys/publisher.pem"),
        }
        hosts = [
            {"prefix": wire.near, "env": fleet.env},
            {"prefix": wire.far, "env": fleet.env | joined},
        ]
        with (
            Actor("benchmarks.delivery:Trainer", **hosts[far_publisher]) as trainer,
            Actor(
                "benchmarks.delivery:Server", folder / "store", **hosts[not far_publisher]
            ) as server,
        ):
            yield trainer, server


def settle(adapter):
    """So that no run pays for the last one's writes, or for memory that a hypervisor took back.

    The adapter is read once, so that it is in the page cache, as it is when it has just been saved.
    """
    os.sync()
    for _ in chunks_of(adapter / WEIGHTS):
        pass
    time.sleep(0.2)
    np.ones(min(1 << 30, 16 * (adapter / WEIGHTS).stat().st_size), np.uint8)


def measure(link_name, adapter, dtype, runs, seed=0, rate=1e-5, far_publisher=False):
    """The median first delivery and next step, and the seconds of a rollback."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        wire, site = stack.enter_context(link(link_name)), folder / "practice"
        versions = [folder / f"v{number}" for number in range(runs + 1)]
        save_steps(versions, adapter, dtype, seed, rate)
        [small] = save_steps([folder / "small"], "10MB", dtype)
        address = stack.enter_context(practice.web_server(site, wire))
        sender = stack.enter_context(
            Actor("benchmarks.harness.practice:Sender", site, prefix=wire.near)
        )
        fetcher = Actor("benchmarks.harness.practice:Fetcher", site, address, prefix=wire.far)
        stack.enter_context(fetcher)
        trainer, server = stack.enter_context(epaup_pair(folder / "epaup", wire, far_publisher))

        def by_practice(source, zipnn_dtype):
            settle(source)
            version = str(time.monotonic_ns())
            began, names = sender.call("send", source, version, zipnn_dtype)
            ended, count = fetcher.call("receive", version, names, zipnn_dtype)
            assert count == len(safetensors.read_layout(source / WEIGHTS).tensors)
            for place in ("bucket", "received"):
                shutil.rmtree(site / place / version)
            return ended - began

        def by_epaup(source, name, version):
            settle(source)
            before = wire.sent_bytes() if wire.bits_per_second else 0
            server.start("receive", name, version)
            began, size = trainer.call("publish", source, name)
            ended, count = server.result()
            assert count == len(safetensors.read_layout(source / WEIGHTS).tensors)
            seconds, bits = ended - began, wire.bits_per_second
            return seconds, size, 8 * (wire.sent_bytes() - before) / bits / seconds if bits else 0

        by_practice(small, None), by_practice(small, dtype), by_epaup(small, "warm-up", 1)
        first, step = [], []
        for run in range(runs):
            # Practice sends the whole file, whether or not an earlier one has been sent.
            peers = by_practice(versions[run], None), by_practice(versions[run], dtype)
            for end in (trainer, server):  # Or the runs before would have parsed it for this one.
                end.call("forget_headers")
            first.append((*peers, *by_epaup(versions[run], f"run-{run}", 1)))
            shutil.rmtree(versions[run])
            step.append((*peers, *by_epaup(versions[run + 1], "run-0", run + 2)))
        settle(small)
        server.start("receive_rollback", "run-0", runs)
        began = trainer.call("rollback", "run-0")
        return {"first": _medians(first), "step": _medians(step)}, server.result()[0] - began


def _medians(rows):
    return Delivery(*map(statistics.median, zip(*rows, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--links", nargs="+", choices=RATES, default=["loopback", "1gbit", "100mbit"]
    )
    parser.add_argument("--adapter", choices=ADAPTERS, default="84MB")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--rate", type=float, default=1e-5, help="the size of a training step")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chart", type=Path, help="a PNG to draw the results in")
    args = parser.parse_args()
    is_headline = (args.adapter, args.dtype) == ("84MB", "bfloat16")
    rows, rollbacks, by_link = [], [], {}
    for name in args.links:
        by_link[name], rollback = measure(
            name, args.adapter, args.dtype, args.runs, args.seed, args.rate
        )
        rollbacks.append(f"{name} {rollback:.3f} s")
        for kind, got in by_link[name].items():
            seconds = [f"{taken:.3f}" for taken in (got.plain, got.zipnn, got.epaup)]
            full = f"{got.full:.0%}" if got.full else "-"
            target = TARGETS.get((name, kind), "-") if is_headline else "-"
            faster = f"{got.peer / got.epaup:.2f}x"
            rows.append([name, kind, *seconds, faster, format_bytes(got.sent), full, target])
    title = f"{args.adapter.replace('MB', ' MB')} in {args.dtype}"
    print(f"{title}, seconds, median of {args.runs}")
    header = "LINK, DELIVERY, PRACTICE, WITH ZIPNN, EPAUP, FASTER, SENT, LINK FULL, TARGET"
    print_table(header.split(", "), rows)
    print(f"one rollback: {', '.join(rollbacks)}")
    if args.chart:
        from benchmarks.harness.chart import draw

        draw(by_link, f"From publish to mapped tensors, {title}", args.chart)


if __name__ == "__main__":
    main()
