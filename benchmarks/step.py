"""A training step, from a live PEFT model until another process's model holds it.

The model has Llama-3-8B's shapes, with a float32 LoRA on every linear layer. The peers:

  hotswap    save_pretrained to a shared folder, then hotswap_adapter
  load       save_pretrained, then load_file and a copy into the model
  bare       a cast, save_file, load_file and a copy
  practice   a cast and save_file, then sign, nginx, curl, verify, load_file and a copy
  xor        a cast, XOR with the last step and zstd, through nginx on an open connection

Only practice signs anything, and every peer's sampler hears of a new step for free.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.harness import links, practice
from benchmarks.harness.actors import Actor
from benchmarks.harness.delay import distant_link
from epaup.cli.terminal import print_table
from epaup.system.progress import format_bytes
from tests.fleet import Daemon, clean_environment

# Not the installed command, which a GPU machine may lack.
TRANSMITTER = [sys.executable, "-c", "from epaup_tx.cli.main import main; main()"]
ROUND_TRIP = 0.02
REAL_BITS = "2.9 bits a value in bfloat16, and 18.9 in float32"
FOLDER_RATE = 4e-5
"""The step at which the 2 GB folder's Gaussian weights cost as many bits as real ones."""


class Row(NamedTuple):
    budget: dict
    peers: tuple = ("hotswap", "load", "bare")
    link: str = "loopback"
    rank_factor: int = 1

    @property
    def dtype(self):
        return self.budget.get("dtype", "float32")


BFLOAT16 = {"dtype": "bfloat16"}
ROWS = {
    "bfloat16": Row(BFLOAT16),
    "float32": Row({}),
    "max-error": Row({"max_error": 0.01}, peers=()),
    "rank-128": Row(BFLOAT16, rank_factor=8),
    "1gbit": Row(BFLOAT16, ("practice", "xor"), "1gbit"),
    "100mbit": Row(BFLOAT16, ("practice", "xor"), "100mbit"),
}
FOLDER_ROW = "2gb-folder"


class Timing(NamedTuple):
    seconds: float
    pause: float
    sent: float = 0
    cpu: tuple = ()
    """The CPU seconds of the trainer, the transmitter and the sampler."""
    slowest: float = 0


class Pair:
    """A trainer beside a transmitter, and a sampler across the link."""

    def __init__(self, stack, link_name, rank, layers, device):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        wire = links.Link()
        if link_name != "loopback":
            wire = stack.enter_context(distant_link(link_name, ROUND_TRIP))
            self.site = stack.enter_context(practice.web_server(folder / "site", wire))
        near = clean_environment(folder / "home")
        serve = [*wire.near, *TRANSMITTER, "serve", "--listen", f"{wire.host}:0"]
        transmitter = Daemon(serve, folder / "transmitter.log", near)
        stack.callback(transmitter.stop)
        transmitter.wait_for("listening on")
        invite = json.loads(subprocess.check_output([*TRANSMITTER, "invite", "--json"], env=near))
        far = clean_environment(folder / "far") | {"EPAUP_INVITE": invite["invite"]}
        model = rank, layers, device, folder
        self.trainer = Actor(
            "benchmarks.harness.stepping:Trainer", *model, prefix=wire.near, env=near
        )
        stack.enter_context(self.trainer)
        self.sampler = Actor(
            "benchmarks.harness.stepping:Sampler", *model, prefix=wire.far, env=far
        )
        stack.enter_context(self.sampler)
        pids = self.trainer.process.pid, transmitter.pid, self.sampler.process.pid
        self._processes = [psutil.Process(pid) for pid in pids]

    def by_epaup(self, name, version, row):
        before = self._cpu_seconds()
        self.sampler.start("receive", name, version)
        began, resumed = self.trainer.call("submit", name, row.budget)
        ended = self.sampler.result()
        sent = self.trainer.call("sent")
        time.sleep(0.2)  # For what both ends do once the step is live.
        cpu = [now - then for now, then in zip(self._cpu_seconds(), before, strict=True)]
        if "max_error" not in row.budget:
            self._check(row.dtype, name)
        return Timing(ended - began, resumed - began, sent, tuple(cpu))

    def by_peer(self, peer, version, row):
        self.sampler.call("forget")
        sent = 0
        if peer in ("hotswap", "load"):
            began, resumed = self.trainer.call("save_pretrained")
            ended = self.sampler.call("hotswap" if peer == "hotswap" else "load_saved")
        elif peer == "bare":
            began, resumed = self.trainer.call("save_file", row.dtype)
            ended = self.sampler.call("load_file")
        elif peer == "practice":
            began, resumed, names = self.trainer.call("sign_and_serve", row.dtype, str(version))
            ended = self.sampler.call("fetch_and_verify", self.site, str(version), names)
        else:
            began, resumed, sent = self.trainer.call("xor", row.dtype)
            ended = self.sampler.call("xor", self.site, row.dtype)
        self._check(row.dtype, None)
        return Timing(ended - began, resumed - began, sent)

    def _check(self, dtype, name):
        self.sampler.start("checksum", dtype, name)
        if self.trainer.call("checksum", dtype) != self.sampler.result():
            raise SystemExit("the sampler does not hold the trainer's weights")

    def _cpu_seconds(self):
        return [sum(process.cpu_times()[:2]) for process in self._processes]


def measure(pair, name, row, runs):
    """Each contender's median step, and the number of values. Two steps come first, to warm up."""
    timings = defaultdict(list)
    for version in range(1, runs + 3):
        values = pair.trainer.call("train")
        for peer in row.peers:
            os.sync()  # So that no one pays for another's writes.
            timings[peer].append(pair.by_peer(peer, version, row))
        os.sync()
        timings["epaup"].append(pair.by_epaup(name, version, row))
    return {who: _median(steps[2:]) for who, steps in timings.items()}, values


def measure_folder(adapter):
    from benchmarks import delivery
    from benchmarks.harness.inputs import ADAPTERS

    step = delivery.measure("1gbit", adapter, "bfloat16", runs=1, rate=FOLDER_RATE)[0]["step"]
    modules, rank = ADAPTERS[adapter]
    timings = {"epaup": Timing(step.epaup, 0, step.sent), "practice": Timing(step.peer, 0)}
    return timings, rank * sum(map(sum, modules.values()))


def _median(timings):
    seconds, pause, sent, cpu, _ = zip(*timings, strict=True)
    each_cpu = tuple(map(statistics.median, zip(*cpu, strict=True)))
    return Timing(*map(statistics.median, (seconds, pause, sent)), each_cpu, max(seconds))


def print_timings(results):
    lines = []
    for name, (timings, values) in results.items():
        for who, timing in sorted(timings.items(), key=lambda item: item[0] != "epaup"):
            is_ours = who == "epaup"
            lines.append(
                [
                    name if is_ours else "",
                    who,
                    f"{timing.seconds:.3f}",
                    f"{timing.slowest:.3f}" if timing.slowest else "",
                    "" if is_ours else f"{timing.seconds / timings['epaup'].seconds:.2f}x",
                    f"{1000 * timing.pause:.1f}" if timing.pause else "",
                    format_bytes(timing.sent) if timing.sent else "",
                    f"{8 * timing.sent / values:.1f}" if timing.sent else "",
                    " + ".join(f"{seconds:.2f}" for seconds in timing.cpu),
                ]
            )
    header = "ROW, BY, SECONDS, SLOWEST, EPAUP IS, PAUSE MS, SENT, BITS A VALUE, CPU SECONDS"
    print_table(header.split(", "), lines)
    print("CPU seconds are the trainer's, the transmitter's and the sampler's.")
    print(f"Real steps of SmolLM2-135M on GSM8K, at a rate of 1e-5, cost {REAL_BITS}.")


def print_targets(results, on_gpu):
    times = {name: {who: t.seconds for who, t in row.items()} for name, (row, _) in results.items()}
    lines = []

    def at_most(what, value, target, unit):
        lines.append([what, f"{value:.3g}{unit}", f"at most {target}{unit}", _met(value <= target)])

    def faster(name, peer, target):
        if name in times:
            ratio = times[name][peer] / times[name]["epaup"]
            what = f"{name}, against {peer}"
            lines.append([what, f"{ratio:.2f}x", f"at least {target}x", _met(ratio >= target)])

    pause = results["bfloat16"][0]["epaup"].pause if "bfloat16" in results else None
    if on_gpu:
        for name, target in (("bfloat16", 0.11), ("float32", 0.28), ("rank-128", 0.6)):
            if name in times:
                at_most(name, times[name]["epaup"], target, " s")
        faster("bfloat16", "hotswap", 4)
        faster("bfloat16", "bare", 1)
        if pause:
            at_most("the trainer's pause", 1000 * pause, 5, " ms")
    else:
        faster("bfloat16", "load", 1.5)
        if pause:
            at_most("the trainer's pause, of load", pause / times["bfloat16"]["load"], 0.125, "")
    faster("1gbit", "practice", 3)
    faster("1gbit", "xor", 1.5)
    if "max-error" in times and "bfloat16" in times:
        ratio = times["max-error"]["epaup"] / times["bfloat16"]["epaup"]
        at_most("max-error, of bfloat16", ratio, 3, "")
    faster(FOLDER_ROW, "practice", 3.5)
    print_table(["", "MEASURED", "TARGET", "MET"], lines)


def _met(is_met):
    return "yes" if is_met else "no"


def choose_rows(asked, on_gpu):
    """Without those that this machine cannot run, so that no one finds out after minutes."""
    slow_rows = ["rank-128"] if on_gpu else ["1gbit", FOLDER_ROW]
    rows = []
    for name in asked or ["bfloat16", "float32", "max-error", *slow_rows]:
        is_shaped = name == FOLDER_ROW or ROWS[name].link != "loopback"
        if is_shaped and not (shutil.which("nginx") and links.can_shape()):
            print(f"{name} is left out: it needs Linux, root, iproute2 and nginx")
        elif name == FOLDER_ROW and not find_spec("zipnn"):
            print(f"{name} is left out: it needs `pip install '.[bench]'`")
        else:
            rows.append(name)
    return rows


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cpu", help="cpu, or cuda")
    parser.add_argument("--rows", nargs="+", choices=[*ROWS, FOLDER_ROW])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--folder", default="2GB", help=f"a smaller size for {FOLDER_ROW}: 10MB")
    args = parser.parse_args()
    on_gpu = args.device != "cpu"
    names = choose_rows(args.rows, on_gpu)
    by_setup = defaultdict(list)
    for name in names:
        if name in ROWS:
            by_setup[ROWS[name].link, args.rank * ROWS[name].rank_factor].append(name)
    results = {}
    for (link_name, rank), rows in by_setup.items():
        with contextlib.ExitStack() as stack:
            pair = Pair(stack, link_name, rank, args.layers, args.device)
            results.update({name: measure(pair, name, ROWS[name], args.runs) for name in rows})
    if FOLDER_ROW in names:
        results[FOLDER_ROW] = measure_folder(args.folder)
    print(f"{args.layers} layers at rank {args.rank} on {args.device}, median of {args.runs} steps")
    print(f"Shaped links have {1000 * ROUND_TRIP:.0f} ms of round trip, but for {FOLDER_ROW}.")
    print_timings(results)
    print_targets(results, on_gpu)


if __name__ == "__main__":
    main()
