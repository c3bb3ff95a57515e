"""From the call of `publish` until the tensors are mapped on a receiver, beside today's practice."""

import argparse
import contextlib
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import practice
from benchmarks.actors import Actor
from benchmarks.links import RATES, link
from epaup.progress import format_bytes
from epaup.terminal import print_table
from tests.fleet import Fleet
from tests.synthetic import WEIGHTS, Training, llama, square

EXPERTS = {
    f"model.layers.{n // 128}.mlp.experts.{n % 128}.up_proj": (256, 96) for n in range(15_000)
}
ADAPTERS = {
    "100KB": (square(6, 512), 8),
    "1MB": (square(30, 1024), 8),
    "10MB": (llama(4), 16),
    "84MB": (llama(), 16),
    "840MB": (llama(), 160),
    "2GB": (llama(), 384),
    "moe": (EXPERTS, 8),
}
DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
TARGETS = {
    ("loopback", "first"): "1x",
    ("1gbit", "first"): "1.5x",
    ("100mbit", "first"): "95% full",
    ("loopback", "step"): "1.5x",
    ("1gbit", "step"): "3x",
    ("100mbit", "step"): "6x",
}


class Trainer:
    def __init__(self):
        from epaup_tx import Publisher

        self._publisher = Publisher()

    def publish(self, adapter, name):
        began = time.monotonic()
        return began, self._publisher.publish(adapter, name).wire_bytes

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
    """So that no run pays for the last one's writes, or for memory that a hypervisor took back."""
    os.sync()
    time.sleep(0.2)
    np.ones(min(1 << 30, 16 * (adapter / WEIGHTS).stat().st_size), np.uint8)


def measure(folder, wire, versions, dtype, runs, far_publisher):
    """The median seconds of each contender, for a first delivery and for a next step."""
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(practice.web_server(folder / "practice", wire))
        sender = stack.enter_context(
            Actor("benchmarks.practice:Sender", folder / "practice", prefix=wire.near)
        )
        fetcher = stack.enter_context(
            Actor("benchmarks.practice:Fetcher", folder / "practice", address, prefix=wire.far)
        )
        trainer, server = stack.enter_context(epaup_pair(folder / "epaup", wire, far_publisher))

        def by_practice(adapter, zipnn_dtype):
            settle(adapter)
            version = str(time.monotonic_ns())
            began, names = sender.call("send", adapter, version, zipnn_dtype)
            ended, count = fetcher.call("receive", version, names, zipnn_dtype)
            for place in ("bucket", "received"):
                shutil.rmtree(folder / "practice" / place / version)
            return ended - began, count

        def run(adapter, name, version):
            (plain, count), (zipped, _) = by_practice(adapter, None), by_practice(adapter, dtype)
            settle(adapter)
            before = wire.sent_bytes() if wire.bits_per_second else 0
            server.start("receive", name, version)
            began, size = trainer.call("publish", adapter, name)
            ended, mapped = server.result()
            assert mapped == count, "the receivers hold different tensors"
            full = (
                8 * (wire.sent_bytes() - before) / wire.bits_per_second / (ended - began)
                if wire.bits_per_second
                else 0
            )
            return {
                "plain": plain,
                "zipnn": zipped,
                "epaup": ended - began,
                "bytes": size,
                "full": full,
            }

        def roll_back(name):
            settle(versions[0])
            server.start("receive_rollback", name, len(versions) - 1)
            began = trainer.call("rollback", name)
            return server.result()[0] - began

        run(versions[-1], "warm-up", 1)
        first = [run(versions[0], f"run-{n}", 1) for n in range(runs)]
        step = [run(adapter, "run-0", number) for number, adapter in enumerate(versions[1:], 2)]
        return {"first": _medians(first), "step": _medians(step)}, roll_back("run-0")


def _medians(rows):
    return {key: statistics.median(row[key] for row in rows) for key in rows[0]}


def draw(results, title, path):
    """A bar for each contender, on each link."""
    from matplotlib.figure import Figure

    figure = Figure((9, 2.6), layout="constrained")
    for axes, (name, kinds) in zip(
        figure.subplots(1, len(results), sharey=True, squeeze=False)[0],
        results.items(),
        strict=True,
    ):
        peer = [min(got["plain"], got["zipnn"]) for got in kinds.values()]
        ours = [got["epaup"] for got in kinds.values()]
        for shift, seconds, colour, label in (
            (-0.2, peer, "#9aa4af", "sign, nginx, curl, verify (with ZipNN where that is faster)"),
            (0.2, ours, "#1f6feb", "epaup"),
        ):
            axes.bar_label(
                axes.barh([shift, 1 + shift], seconds, 0.38, color=colour, label=label),
                fmt=" %.2f s",
            )
        axes.set(
            title=name.replace("gbit", " Gbit/s").replace("mbit", " Mbit/s"),
            xticks=[],
            xlim=(0, 1.35 * max(peer + ours)),
        )
        axes.set(yticks=[0, 1], yticklabels=["first delivery", "next step"], ylim=(1.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(title)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.savefig(path, dpi=130)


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
    parser.add_argument("--far-publisher", action="store_true", help="upload across the link")
    parser.add_argument("--chart", type=Path, help="a PNG to draw the results in")
    args = parser.parse_args()
    rows, rollbacks, by_link = [], [], {}
    with tempfile.TemporaryDirectory() as scratch:
        training = Training(*ADAPTERS[args.adapter], DTYPES[args.dtype], args.seed)
        versions = [
            training.step(args.rate).save(Path(scratch, f"v{n}")) for n in range(args.runs + 1)
        ]
        del training
        size = format_bytes((versions[0] / WEIGHTS).stat().st_size)
        for name in args.links:
            with link(name) as wire, tempfile.TemporaryDirectory() as folder:
                results, rollback = measure(
                    Path(folder), wire, versions, args.dtype, args.runs, args.far_publisher
                )
            by_link[name] = results
            rollbacks.append(f"{name} {rollback:.3f} s")
            for kind, got in results.items():
                is_headline = (args.adapter, args.dtype) == ("84MB", "bfloat16")
                target = TARGETS.get((name, kind), "-") if is_headline else "-"
                seconds = [f"{got[key]:.3f}" for key in ("plain", "zipnn", "epaup")]
                faster = f"{min(got['plain'], got['zipnn']) / got['epaup']:.2f}x"
                full = f"{got['full']:.0%}" if got["full"] and not args.far_publisher else "-"
                rows.append(
                    [name, kind, *seconds, faster, format_bytes(got["bytes"]), full, target]
                )
    print(f"{size} in {args.dtype}, seconds, median of {args.runs}")
    print_table(
        [
            "LINK",
            "DELIVERY",
            "PRACTICE",
            "WITH ZIPNN",
            "EPAUP",
            "FASTER",
            "SENT",
            "LINK FULL",
            "TARGET",
        ],
        rows,
    )
    if args.chart:
        draw(by_link, f"From publish to mapped tensors, {size} in {args.dtype}", args.chart)
    print(f"one rollback: {', '.join(rollbacks)}")


if __name__ == "__main__":
    main()
