"""kill -9 a publisher, a transmitter, a receiver and `gc` at random moments, and check the fleet.

After each kill: every folder that can be seen is a whole release, and the receiver catches up.
At the end: every acknowledged publish is in the history, and nothing is left over.
"""

import argparse
import collections
import contextlib
import json
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from epaup.errors import EpaupError
from epaup.names import digest_of
from epaup.store import Store
from epaup.system import disk
from tests.fleet import clean_environment, eventually
from tests.synthetic import Training, square, weights_of

NAMES = ("a", "b")
FILES = {"adapter_config.json", "adapter_model.safetensors", "model.sig"}
# Forked from a process that has these imported, so that kills land in work and not in start-up.
PRELOAD = [
    "epaup_tx.cli.main",
    "epaup_tx.server.server",
    "epaup_tx.admin",
    "epaup_tx.publisher",
    "epaup_tx.pack.packer",
]
PRELOAD += [
    "epaup_tx.read.reader",
    "epaup_rx.cli.main",
    "epaup_rx.receiver",
    "tests.fleet",
    "tests.synthetic",
]


@dataclass(frozen=True)
class Outcome:
    kills: dict
    acknowledged: int
    failed: int


def transmitter(folder, port):
    from epaup_tx.cli.main import main

    sys.argv = ["epaup-tx", "serve", "--listen", f"127.0.0.1:{port}"]
    main()


def receiver(folder, port):
    from epaup_rx.cli.main import main

    sys.argv = ["epaup-rx", "serve"]
    main()


def publisher(folder, port):
    """Locally, or every other life over gRPC as from another machine."""
    from epaup_tx import Publisher

    adapters, life = sorted(folder.glob("adapters/*")), random.Random(os.environ["SEED"])
    invite = (folder / "home/invite") if life.random() < 0.5 else None
    with (
        Publisher(invite=invite) as client,
        (folder / "acknowledged").open("ab", buffering=0) as log,
    ):
        while True:
            try:
                done = client.publish(life.choice(adapters), life.choice(NAMES))
                log.write(json.dumps([done.name, done.version, done.digest]).encode() + b"\n")
            except EpaupError as error:
                print("publish failed:", error.line, flush=True)
                time.sleep(0.05)


def collector(folder, port):
    from epaup_tx import Admin

    with Admin() as admin:
        while True:
            admin.gc(keep=2, grace=1)
            time.sleep(0.05)


def _live(role, folder, port, seed):
    environment = clean_environment(folder / "home") | {"SEED": str(seed)}
    os.environ.clear()
    os.environ.update(environment)
    log = os.open(folder / f"{role.__name__}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    role(folder, port)


class Trial:
    def __init__(self, folder, seed):
        self.folder, self.random = folder, random.Random(seed)
        training = Training(square(6, 2048), rank=16, seed=seed)
        self.contents = {
            digest_of(weights_of(training.step().save(folder / f"adapters/{n}"))) for n in range(12)
        }
        self.store = Store(folder / "home/store")
        self.processes = {}
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(PRELOAD)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        (folder / "acknowledged").touch()

    def start(self, role):
        arguments = (role, self.folder, self._port, self.random.random())
        self.processes[role] = self._context.Process(target=_live, args=arguments)
        self.processes[role].start()

    def kill(self, role):
        process = self.processes.pop(role)
        assert process.is_alive(), f"the {role.__name__} died by itself"
        process.kill()
        process.join()
        process.close()

    def acknowledged(self):
        return [
            json.loads(line) for line in (self.folder / "acknowledged").read_text().split("\n")[:-1]
        ]

    def check_visible(self):
        for path in self.store.root.glob("adapters/*/*"):
            # Held as a borrower would, so that it is not collected under this check.
            with (
                contextlib.suppress(FileNotFoundError),
                disk.lock(folder := path.resolve(), shared=True),
            ):
                assert {file.name for file in folder.iterdir()} == FILES, f"{path} is partial"
                assert digest_of(weights_of(folder)) in self.contents, f"{path} is not a release"

    def converge(self):
        """One more publish is acknowledged, and the receiver reaches all that have been."""
        before = len(self.acknowledged())
        eventually(lambda: len(self.acknowledged()) > before, 120)
        for name, version in {name: version for name, version, _ in self.acknowledged()}.items():
            eventually(
                lambda name=name, version=version: (
                    self.store.ledger(name).live.release.version >= version
                ),
                120,
            )

    def check_the_end(self):
        from epaup_tx import Admin, Publisher

        home = self.folder / "home"
        with Admin(home) as admin, Publisher(home) as client:
            for name in NAMES:
                done = client.publish(self.folder / "adapters/0", name)
                eventually(
                    lambda name=name: any(r.current for r in client.status(name)[0].receivers), 120
                )
                history = {(h.version, h.digest) for h in client.history(name, 100_000)}
                lost = [
                    entry
                    for entry in self.acknowledged()
                    if entry[0] == name and tuple(entry[1:]) not in history
                ]
                assert not lost, f"acknowledged, but not in the history: {lost}"
                admin.gc(keep=2, grace=0)
                assert client.fetch(name, self.folder / "cold").name == done.digest
            assert admin.gc(keep=2, grace=0).blobs == 0

        def leftovers():
            crowded = [path for path in home.glob("**/adapters/*") if len(list(path.iterdir())) > 3]
            return [*home.rglob(".partial-*"), *home.glob("**/staging/*/*"), *crowded]

        with contextlib.suppress(AssertionError):
            eventually(lambda: not leftovers(), 10)
        assert not leftovers(), f"left over: {leftovers()}"
        for log in self.folder.glob("*.log"):
            assert "Traceback" not in log.read_text(), log.read_text()[-3000:]


def run(folder, kills, seed):
    trial, tally = Trial(folder, seed), collections.Counter()
    roles = [transmitter, receiver, publisher, collector]
    try:
        trial.start(transmitter)
        eventually((folder / "home/transmitter/serving").exists, 120)
        for role in roles[1:]:
            trial.start(role)
        for _ in range(kills):
            time.sleep(trial.random.uniform(0, 0.1))
            trial.kill(role := trial.random.choices(roles, [3, 3, 3, 1])[0])
            tally[role.__name__] += 1
            trial.check_visible()
            trial.start(role)
            trial.converge()
        for role in (publisher, collector):
            trial.kill(role)
        trial.check_the_end()
    finally:
        for process in trial.processes.values():
            process.kill()
    return Outcome(
        dict(tally),
        len(trial.acknowledged()),
        (folder / "publisher.log").read_text().count("publish failed"),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--keep", type=Path, help="a new folder to work in, kept for a look at the logs"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        outcome = run((args.keep or Path(scratch)).absolute(), args.kills, args.seed)
    print(f"kills: {outcome.kills}")
    print(
        f"{outcome.acknowledged} publishes acknowledged and none lost; {outcome.failed} failed and said so"
    )


if __name__ == "__main__":
    main()
