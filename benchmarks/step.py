"""A training step, from a live PEFT model until another process's model holds it.

The model has Llama-3-8B's shapes, with a float32 LoRA on every linear layer. The peers:

  hotswap    save_pretrained to a shared folder, then hotswap_adapter
  load       save_pretrained, then load_file and a copy into the model
  bare       a cast, save_file, load_file and a copy
  practice   a cast and save_file, then sign, nginx, curl, verify, load_file and a copy
  xor        a cast, XOR with the last step and zstd, through nginx on an open connection

The first three need one machine, and the last two cross a link. In the "far" rows the trainer is
a link away too: from the transmitter, and from nginx. Only practice signs anything, and every
peer's sampler hears of a new step for free.
"""

import argparse
import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import links, practice
from benchmarks.harness.actors import Actor
from benchmarks.harness.delay import distant_link, third_host
from benchmarks.harness.rows import cpu_seconds, settle, wait_until_idle
from epaup.cli.terminal import print_table
from epaup.system.progress import format_bytes
from epaup_tx.fleet.home import Home
from tests.fleet import Daemon, clean_environment

# Not the installed command, which a GPU machine may lack.
TRANSMITTER = [sys.executable, "-c", "from epaup_tx.cli.main import main; main()"]
ROUND_TRIP = 0.02
BETWEEN_STEPS = 1
REAL_BITS = "2.3 bits a value in bfloat16, and 17.4 in float32"


SETTINGS = {"float32": {}, "bfloat16": {"dtype": "bfloat16"}, "max-error": {"max_error": 0.01}}
"""The budget of each. The first is the default."""
LINKS = ("loopback", "1gbit", "100mbit", "far-1gbit", "far-100mbit")


class Row(NamedTuple):
    link: str
    setting: str

    @property
    def budget(self):
        return SETTINGS[self.setting]

    @property
    def dtype(self):
        return self.budget.get("dtype", "float32")

    @property
    def peers(self):
        if "max_error" in self.budget:
            return ()
        if self.link.startswith("far-"):
            return ("xor",)
        return ("hotswap", "load", "bare") if self.link == "loopback" else ("practice", "xor")


class Timing(NamedTuple):
    seconds: float
    pause: float
    sent: float = 0
    uploaded: float = 0
    """What a far trainer put on its link, headers included."""
    cpu: tuple = ()
    """The CPU seconds of the trainer, the transmitter and the sampler."""
    slowest: float = 0


class Pair:
    """A trainer beside a transmitter or far from it, and a sampler across the link."""

    def __init__(self, stack, link_name, rank, layers, device):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        wire = links.Link()
        self._uplink = None
        if link_name != "loopback":
            wire = stack.enter_context(distant_link(link_name.removeprefix("far-"), ROUND_TRIP))
            self.site = stack.enter_context(practice.web_server(folder / "site", wire))
        near = clean_environment(folder / "home")
        serve = [*wire.near, *TRANSMITTER, "serve", "--listen", f"{wire.host}:0"]
        transmitter = Daemon(serve, folder / "transmitter.log", near)
        stack.callback(transmitter.stop)
        transmitter.wait_for("listening on")
        far = clean_environment(folder / "far") | _invite("receive", near)
        if link_name == "loopback":
            far = near  # One account has one home.
        beside = wire.near, near
        if link_name.startswith("far-"):
            self._uplink = stack.enter_context(third_host(wire, ROUND_TRIP))
            key = {"EPAUP_KEY": str(Home(folder / "home").publisher_key)}
            own = clean_environment(folder / "trainer") | _invite("publish", near) | key
            beside = self._uplink.near, own
        model = rank, layers, device, folder
        self.trainer = Actor(
            "benchmarks.harness.stepping:Trainer", *model, prefix=beside[0], env=beside[1]
        )
        stack.enter_context(self.trainer)
        self.sampler = Actor(
            "benchmarks.harness.stepping:Sampler", *model, prefix=wire.far, env=far
        )
        stack.enter_context(self.sampler)
        self._processes = self.trainer.process, transmitter, self.sampler.process

    def by_epaup(self, version, row):
        name = row.setting
        before, uploaded = [cpu_seconds(each) for each in self._processes], self._uploaded()
        self.sampler.start("receive", name, version)
        began, resumed = self.trainer.call("submit", name, row.budget)
        ended = self.sampler.result()
        sent = self.trainer.call("sent")
        time.sleep(0.2)  # For what both ends do once the step is live.
        cpu = [cpu_seconds(each) - then for each, then in zip(self._processes, before, strict=True)]
        if "max_error" not in row.budget:
            self._check(row.dtype, name)
        uploaded = self._uploaded() - uploaded
        time.sleep(BETWEEN_STEPS)
        wait_until_idle(self._processes)
        return Timing(ended - began, resumed - began, sent, uploaded, tuple(cpu))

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
            began, resumed, sent = self.trainer.call("xor", row.dtype, self._uplink and self.site)
            ended = self.sampler.call("xor", self.site, row.dtype)
        self._check(row.dtype, None)
        return Timing(ended - began, resumed - began, sent)

    def _check(self, dtype, name):
        # In turn, since two sets of torch's threads spin against each other for seconds.
        if self.trainer.call("checksum", dtype) != self.sampler.call("checksum", dtype, name):
            raise SystemExit("the sampler does not hold the trainer's weights")

    def _uploaded(self):
        return self._uplink.sent_bytes() if self._uplink else 0


def _invite(role, env):
    printed = subprocess.check_output([*TRANSMITTER, "invite", "--role", role, "--json"], env=env)
    return {"EPAUP_INVITE": json.loads(printed)["invite"]}


def measure(pair, row, runs):
    """Each contender's mean step. Two steps come first, to warm up."""
    timings = defaultdict(list)
    for version in range(1, runs + 3):
        pair.trainer.call("train")
        for peer in row.peers if version > 1 else ():  # One step warms a peer up.
            settle()
            timings[peer].append(pair.by_peer(peer, version, row))
        settle()
        timings["epaup"].append(pair.by_epaup(version, row))
    return {who: _mean(steps[-runs:]) for who, steps in timings.items()}


def _mean(timings):
    seconds, pause, sent, uploaded, cpu, _ = zip(*timings, strict=True)
    each_cpu = tuple(map(statistics.mean, zip(*cpu, strict=True)))
    return Timing(*map(statistics.mean, (seconds, pause, sent, uploaded)), each_cpu, max(seconds))


def print_timings(results, values):
    lines = []
    for row, timings in results.items():
        for who, timing in sorted(timings.items(), key=lambda item: item[0] != "epaup"):
            is_ours = who == "epaup"
            lines.append(
                [
                    f"{row.link}, {row.setting}" if is_ours else "",
                    who,
                    f"{timing.seconds:.3f}",
                    f"{timing.slowest:.3f}",
                    "" if is_ours else f"{timing.seconds / timings['epaup'].seconds:.2f}x",
                    f"{1000 * timing.pause:.1f}",
                    format_bytes(timing.sent) if timing.sent else "",
                    f"{8 * timing.sent / values:.1f}" if timing.sent else "",
                    " + ".join(f"{seconds:.2f}" for seconds in timing.cpu),
                ]
            )
    header = "ROW, BY, SECONDS, SLOWEST, EPAUP IS, PAUSE MS, SENT, BITS A VALUE, CPU SECONDS"
    print_table(header.split(", "), lines)
    print("CPU seconds are the trainer's, the transmitter's and the sampler's.")
    for row, timings in results.items():
        ours = timings["epaup"]
        if ours.uploaded:
            crossing = 8 * ours.sent / links.RATES[row.link.removeprefix("far-")]
            print(
                f"{row.link}, {row.setting}: a step takes {ours.seconds / crossing:.2f} crossings "
                f"of its delta, and the trainer uploads {ours.uploaded / ours.sent:.2f} deltas."
            )
    print(f"Real steps of SmolLM2-135M on GSM8K, at a rate of 1e-5, cost {REAL_BITS}.")


def usable(link_names):
    """Without those that this machine cannot make, so that no one finds out after minutes."""
    if set(link_names) == {"loopback"} or (shutil.which("nginx") and links.can_shape()):
        return link_names
    print("Only loopback is measured: other links need Linux, root, iproute2 and nginx.")
    return ["loopback"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cpu", help="cpu, or cuda")
    parser.add_argument("--links", nargs="+", choices=LINKS, default=LINKS)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--runs", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--chart", type=Path, help="a PNG to draw the results in")
    args = parser.parse_args()
    results = {}
    for link_name in usable(args.links):
        with contextlib.ExitStack() as stack:
            pair = Pair(stack, link_name, args.rank, args.layers, args.device)
            values = pair.trainer.call("count_values")
            for setting in args.settings:
                row = Row(link_name, setting)
                results[row] = measure(pair, row, args.runs)
                means = (f"{who} {timing.seconds:.3f} s" for who, timing in results[row].items())
                print(f"{link_name}, {setting}:", ", ".join(means), file=sys.stderr)
    print(f"{args.layers} layers at rank {args.rank} on {args.device}, mean of {args.runs} steps")
    print(f"Shaped links have {1000 * ROUND_TRIP:.0f} ms of round trip.")
    print_timings(results, values)
    if args.chart:
        from benchmarks.harness.chart import draw

        near = {row: timings for row, timings in results.items() if "far-" not in row.link}
        draw(near, f"One training step of a rank-{args.rank} LoRA, in seconds", args.chart)


if __name__ == "__main__":
    main()
