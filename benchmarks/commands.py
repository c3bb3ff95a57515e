"""Whole commands, start-up included, and the SDK's calls, on a small adapter."""

import argparse
import compileall
import contextlib
import functools
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import epaup
import epaup_proto
import epaup_rx
import epaup_tx
from benchmarks import practice
from benchmarks.delivery import ADAPTERS
from benchmarks.links import Link
from epaup.terminal import print_table
from epaup_rx import Receiver
from epaup_tx import Admin, Publisher
from tests.fleet import BIN, Fleet
from tests.synthetic import Training


def medians(works, runs, prepare=lambda: None):
    """In milliseconds, after one run to warm up. They take turns, so a slow spell hits all alike."""
    times = [[] for _ in works]
    for _ in range(runs + 1):
        for work, taken in zip(works, times, strict=True):
            prepare()
            began = time.perf_counter()
            work()
            taken.append(1000 * (time.perf_counter() - began))
    return [statistics.median(taken[1:]) for taken in times]


def time_commands(fleet, adapter, step, runs):
    folder, numbers = fleet.folder / "practice", itertools.count()

    def run(*command):
        subprocess.run(list(map(str, command)), env=fleet.env, check=True, capture_output=True)

    def by_practice():
        version = str(next(numbers))
        bucket, received = folder / "bucket" / version, folder / "received" / version
        run("cp", "-r", adapter, bucket)
        run(
            BIN / "model_signing",
            "sign",
            "key",
            bucket,
            "--private_key",
            folder / "signing.pem",
            "--signature",
            bucket / "model.sig",
        )
        run(
            *practice.curl_command(
                folder, address, version, [file.name for file in bucket.iterdir()], received
            )
        )
        run(
            BIN / "model_signing",
            "verify",
            "key",
            received,
            "--public_key",
            folder / "signing.pub",
            "--signature",
            received / "model.sig",
        )

    def by_epaup():
        run(BIN / "epaup-tx", "publish", adapter, "--name", "a")
        run(BIN / "epaup-rx", "pull", "a")

    with practice.web_server(folder, Link()) as address:
        peer, ours = medians([by_practice, by_epaup], runs, step)
    yield (
        "publish, then pull",
        ours,
        f"model_signing and curl: {peer:.0f}",
        f"{peer / ours:.2f}x faster (target 2x)",
    )
    imports = functools.partial(run, sys.executable, "-c", "import grpc, numpy")
    verbs = [
        "tx --help",
        "rx --help",
        "tx status",
        "tx list",
        "tx history a",
        "tx rollback a --to 1",
        "tx retire a",
    ]
    verbs += [
        "tx rollback a",
        "rx status",
        "rx verify",
        f"tx inspect {adapter}",
        "tx invite",
        "tx invites",
        "tx keys list",
    ]
    verbs += ["tx keys renew-tls", "tx keys rotate-root", "tx gc", "tx recover"]
    for verb in verbs:
        program, *arguments = verb.split()
        prepare = (
            (lambda: run(BIN / "epaup-tx", "retire", "a"))
            if verb == "tx rollback a"
            else lambda: None
        )
        command = functools.partial(run, BIN / f"epaup-{program}", *arguments)
        floor, took = medians([imports, command], runs, prepare)
        target = " (target 1.5x)" if arguments[0] in ("--help", "status") else ""
        yield (
            f"epaup-{verb}".removesuffix(f" {adapter}"),
            took,
            f"import grpc, numpy: {floor:.0f}",
            f"{took / floor:.2f}x of it{target}",
        )


def time_calls(fleet, adapter, step, runs):
    with (
        Publisher(fleet.home) as publisher,
        Admin(fleet.home) as admin,
        Receiver(home=fleet.home) as receiver,
    ):

        def use():
            with receiver.use("b"):
                pass

        numbers = itertools.count()
        calls = {
            "Publisher.publish(wait=True)": (
                lambda: publisher.publish(adapter, "b", wait=True),
                step,
            ),
            "Publisher.promote": (
                lambda: publisher.promote("b"),
                lambda: publisher.publish(step(), "b", canary="50%"),
            ),
            "Publisher.rollback": (
                lambda: publisher.rollback("b"),
                lambda: publisher.publish(step(), "b"),
            ),
            "Client.fetch": (
                lambda: publisher.fetch("b"),
                lambda: publisher.publish(step(), "b", wait=True),
            ),
            "Client.list": (publisher.list,),
            "Client.status": (publisher.status,),
            "Client.history": (lambda: publisher.history("b"),),
            "Receiver.use": (use,),
            "Admin.invite": (admin.invite,),
            "Admin.gc": (admin.gc,),
            "Admin.backup": (lambda: admin.backup(fleet.folder / f"backup-{next(numbers)}"),),
        }
        for name, (work, *prepare) in calls.items():
            yield name, *medians([work], runs, *prepare), "-", "-"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapter", choices=ADAPTERS, default="1MB")
    parser.add_argument("--runs", type=int, default=7)
    args = parser.parse_args()
    for package in (epaup, epaup_proto, epaup_rx, epaup_tx):  # As pip leaves them, and the peer.
        compileall.compile_dir(package.__path__[0], quiet=1)
    training = Training(*ADAPTERS[args.adapter])
    with contextlib.ExitStack() as stack:
        fleet = stack.enter_context(Fleet(stack.enter_context(tempfile.TemporaryDirectory())))
        fleet.spawn("epaup-rx", "serve", "--follow", "b").wait_for("connected to")
        adapter = Path(fleet.folder, "adapter")

        def step():
            return training.step().save(adapter)

        rows = [
            *time_commands(fleet, adapter, step, args.runs),
            *time_calls(fleet, adapter, step, args.runs),
        ]
    print_table(
        ["", "MS", "BESIDE", "RATIO"], [(name, f"{took:.4g}", *rest) for name, took, *rest in rows]
    )


if __name__ == "__main__":
    main()
