"""From the call of `publish` until the tensors are mapped on a receiver, beside today's practice."""

import argparse
import contextlib
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.harness import practice
from benchmarks.harness.actors import Actor
from benchmarks.harness.inputs import ADAPTERS, DTYPES, REAL_RATE, save_steps
from benchmarks.harness.links import RATES, link
from benchmarks.harness.rows import settle, wait_until_idle
from epaup.cli.terminal import print_table
from epaup.formats import safetensors
from epaup.system.progress import format_bytes
from tests.fleet import Fleet
from tests.synthetic import WEIGHTS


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
    def __init__(self, store, export=None):
        import epaup_rx.mapping  # noqa: F401
        from epaup_rx import Receiver

        self._receiver = Receiver(store=store, from_=export)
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
        trains_on = {"prefix": wire.near, "env": fleet.env}
        serves_on = {"prefix": wire.far, "env": fleet.env | joined}
        if far_publisher:
            trains_on, serves_on = serves_on, trains_on
        with (
            Actor("benchmarks.delivery:Trainer", **trains_on) as trainer,
            Actor("benchmarks.delivery:Server", folder / "store", **serves_on) as server,
        ):
            yield trainer, server


class Practice:
    """Today's practice, set up across a link."""

    def __init__(self, stack, site, wire):
        address = stack.enter_context(practice.web_server(site, wire))
        sender = Actor("benchmarks.harness.practice:Sender", site, prefix=wire.near)
        self._sender = stack.enter_context(sender)
        fetcher = Actor("benchmarks.harness.practice:Fetcher", site, address, prefix=wire.far)
        self._fetcher = stack.enter_context(fetcher)
        self._site = site

    def deliver(self, source, zipnn_dtype):
        """Gives the seconds."""
        settle(source)
        version = str(time.monotonic_ns())
        began, names = self._sender.call("send", source, version, zipnn_dtype)
        ended, count = self._fetcher.call("receive", version, names, zipnn_dtype)
        assert count == _tensors_in(source)
        for place in ("bucket", "received"):
            shutil.rmtree(self._site / place / version)
        return ended - began


class Epaup:
    """A trainer, a transmitter and a receiver, across a link."""

    def __init__(self, stack, folder, wire, far_publisher):
        self._trainer, self._server = stack.enter_context(epaup_pair(folder, wire, far_publisher))
        self._wire = wire

    def deliver(self, source, name, version):
        """Gives the seconds, the bytes sent, and the share of the link that was filled."""
        settle(source)
        rate = self._wire.bits_per_second
        before = self._wire.sent_bytes() if rate else 0
        self._server.start("receive", name, version)
        began, size = self._trainer.call("publish", source, name)
        ended, count = self._server.result()
        assert count == _tensors_in(source)
        seconds = ended - began
        bits = 8 * (self._wire.sent_bytes() - before) if rate else 0
        wait_until_idle(psutil.Process().children(recursive=True))
        if not rate:
            return seconds, size, 0
        return seconds, size, bits / rate / seconds

    def forget_headers(self):
        """Or an earlier run would have parsed the header for a first delivery."""
        self._trainer.call("forget_headers")
        self._server.call("forget_headers")

    def roll_back(self, name, version):
        """Gives the seconds."""
        self._server.start("receive_rollback", name, version)
        began = self._trainer.call("rollback", name)
        ended, _ = self._server.result()
        return ended - began


def measure(link_name, adapter, dtype, runs, seed=0, rate=REAL_RATE, far_publisher=False):
    """The median first delivery and next step, and the seconds of a rollback."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        wire = stack.enter_context(link(link_name))
        versions = [folder / f"v{number}" for number in range(runs + 1)]
        save_steps(versions, adapter, dtype, seed, rate)
        [small] = save_steps([folder / "small"], "10MB", dtype)
        theirs = Practice(stack, folder / "practice", wire)
        ours = Epaup(stack, folder / "epaup", wire, far_publisher)
        for zipnn_dtype in (None, dtype):
            theirs.deliver(small, zipnn_dtype)
        ours.deliver(small, "warm-up", 1)
        firsts = []
        steps = []
        for run in range(runs):
            # Practice sends the whole file, whether or not an earlier one has been sent.
            peers = [theirs.deliver(versions[run], zipnn_dtype) for zipnn_dtype in (None, dtype)]
            ours.forget_headers()
            firsts.append((*peers, *ours.deliver(versions[run], f"run-{run}", 1)))
            shutil.rmtree(versions[run])
            steps.append((*peers, *ours.deliver(versions[run + 1], "run-0", run + 2)))
        settle(small)
        rollback = ours.roll_back("run-0", runs)
    return {"first": _medians(firsts), "step": _medians(steps)}, rollback


def _tensors_in(folder):
    return len(safetensors.read_layout(folder / WEIGHTS).tensors)


def _medians(rows):
    return Delivery(*map(statistics.median, zip(*rows, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--links", nargs="+", choices=RATES, default=["loopback", "1gbit", "100mbit"]
    )
    parser.add_argument("--adapter", choices=ADAPTERS, default="84MB")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--rate", type=float, default=REAL_RATE, help="the size of a training step")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rows = []
    rollbacks = []
    for name in args.links:
        kinds, rollback = measure(name, args.adapter, args.dtype, args.runs, args.seed, args.rate)
        rollbacks.append(f"{name} {rollback:.3f} s")
        for kind, got in kinds.items():
            seconds = [f"{taken:.3f}" for taken in (got.plain, got.zipnn, got.epaup)]
            full = f"{got.full:.0%}" if got.full else "-"
            faster = f"{got.peer / got.epaup:.2f}x"
            rows.append([name, kind, *seconds, faster, format_bytes(got.sent), full])
    title = f"{args.adapter.replace('MB', ' MB')} in {args.dtype}"
    print(f"{title}, seconds, median of {args.runs}")
    header = "LINK, DELIVERY, PRACTICE, WITH ZIPNN, EPAUP, FASTER, SENT, LINK FULL"
    print_table(header.split(", "), rows)
    print(f"one rollback: {', '.join(rollbacks)}")


if __name__ == "__main__":
    main()
