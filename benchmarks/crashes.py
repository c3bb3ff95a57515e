"""kill -9 a publisher, a transmitter, a receiver and `gc` at random moments, and check the fleet.

After each kill: every folder that can be seen is a whole release, and the receiver catches up.
At the end: every acknowledged publish is in the history, and nothing is left over.

With --engine the receiver runs a tiny model, and after each kill it must also answer as stock
PEFT does with the version that it names. vllm needs EPAUP_TEST_ENGINES, the folder in which
`make test-engines` installs it. That server outlives every receiver.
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
from functools import partial
from pathlib import Path

import httpx

from epaup.base.fingerprint import FINGERPRINT_FILE
from epaup.errors import EpaupError
from epaup.names import digest_of
from epaup.store import Store
from epaup.system import disk
from tests.fleet import clean_environment, eventually
from tests.synthetic import Training, square, weights_of

NAMES = ("a", "b")
ADAPTERS = 12
FILES = {"adapter_config.json", "adapter_model.safetensors", "model.sig"}
# Forked from a process that has these imported, so that kills land in work and not in start-up.
PRELOAD = [
    "epaup_tx.cli.main",
    "epaup_tx.server.server",
    "epaup_tx.admin",
    "epaup_tx.publisher",
    "epaup_tx.pack.packer",
    "epaup_tx.read.reader",
    "epaup_rx.cli.main",
    "epaup_rx.receiver",
    "tests.fleet",
    "tests.synthetic",
]
ENGINE_PRELOAD = {
    "pytorch": ["epaup_rx.front.app", "epaup_rx.engines.pytorch.engine"],
    "vllm": ["epaup_rx.front.app", "epaup_rx.engines.registry"],
}
PROMPT = [5, 17, 42, 8]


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

    options = json.loads((folder / "receiver-options").read_text())
    sys.argv = ["epaup-rx", "serve", *options]
    main()


def publisher(folder, port):
    """Locally, or every other life over gRPC as from another machine."""
    from epaup_tx import Publisher

    adapters = sorted(folder.glob("adapters/*"))
    life = random.Random(os.environ["SEED"])
    invite = (folder / "home/invite") if life.random() < 0.5 else None
    with (
        Publisher(invite=invite) as client,
        (folder / "acknowledged").open("ab", buffering=0) as log,
    ):
        while True:
            try:
                adapter = life.choice(adapters)
                done = client.publish(adapter, life.choice(NAMES))
                entry = [done.name, done.version, done.digest, adapter.name]
                log.write(json.dumps(entry).encode() + b"\n")
            except EpaupError as error:
                print("publish failed:", error.line, flush=True)
                time.sleep(0.05)


def collector(folder, port):
    from epaup_tx import Admin

    with Admin() as admin:
        while True:
            admin.gc(keep=2, grace=1)
            time.sleep(0.05)


def _play(role, folder, port, seed, variables):
    environment = clean_environment(folder / "home") | variables | {"SEED": str(seed)}
    os.environ.clear()
    os.environ.update(environment)
    log = os.open(folder / f"{role.__name__}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    role(folder, port)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class ServedModel:
    """A tiny model in an engine, adapters for it, and what stock PEFT answers with each."""

    def __init__(self, stack, folder, engine):
        from tests.receiver.engines import models, real

        base = models.save_model(folder / "base")
        self.expected = {}
        for seed in range(ADAPTERS):
            model = models.randomise(models.wrap(base), seed)
            saved = models.save(model, folder / f"adapters/{seed}")
            self.expected[saved.name] = models.logprobs(model, PROMPT)[-1].topk(5).values.tolist()
        self.address = f"127.0.0.1:{free_port()}"
        self.options = ["--listen", self.address, "--grace", "0"]
        self.variables = {"EPAUP_ENGINE_API_KEY": real.KEY}
        if engine == "vllm":
            server = stack.enter_context(real.RealVllm(base, folder / "vllm.txt"))
            self.options += ["--engine", f"vllm={server.url}"]
        else:
            self.options += ["--model", str(base)]

    def check_answer(self, name, acknowledged):
        """False if it cannot answer yet, or names a version whose publisher died too soon."""
        request = {
            "model": name,
            "prompt": PROMPT,
            "max_tokens": 1,
            "logprobs": 5,
            "temperature": 0,
        }
        try:
            url = f"http://{self.address}/v1/completions"
            response = httpx.post(url, json=request, trust_env=False, timeout=60)
        except httpx.ConnectError:
            return False
        assert response.status_code == 200, response.text
        adapters = {digest: adapter for _, _, digest, adapter in acknowledged}
        adapter = adapters.get(response.headers["x-epaup-digest"])
        if adapter is None:
            return False
        top = response.json()["choices"][0]["logprobs"]["top_logprobs"][0]
        found = sorted(top.values(), reverse=True)
        gap = max(abs(a - b) for a, b in zip(found, self.expected[adapter], strict=True))
        assert gap < 1e-3, f"{response.json()['model']} is {gap:.1e} from stock PEFT"
        return True


class Trial:
    def __init__(self, stack, folder, seed, engine):
        self.folder = folder
        self.random = random.Random(seed)
        self.model = None
        self.files = FILES
        if engine:
            self.model = ServedModel(stack, folder, engine)
            self.files = FILES | {FINGERPRINT_FILE}
        else:
            training = Training(square(6, 2048), rank=16, seed=seed)
            for number in range(ADAPTERS):
                training.step().save(folder / f"adapters/{number}")
        self.contents = {digest_of(weights_of(saved)) for saved in folder.glob("adapters/*")}
        options = self.model.options if self.model else []
        (folder / "receiver-options").write_text(json.dumps(options))
        self.store = Store(folder / "home/store")
        self.processes = {}
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(PRELOAD + ENGINE_PRELOAD.get(engine, []))
        self._port = free_port()
        (folder / "acknowledged").touch()

    def start(self, role):
        variables = self.model.variables if self.model else {}
        arguments = (role, self.folder, self._port, self.random.random(), variables)
        self.processes[role] = self._context.Process(target=_play, args=arguments)
        self.processes[role].start()

    def kill(self, role):
        process = self.processes.pop(role)
        assert process.is_alive(), f"the {role.__name__} died by itself"
        process.kill()
        process.join()
        process.close()

    def acknowledged(self):
        whole_lines = (self.folder / "acknowledged").read_text().split("\n")[:-1]
        return [json.loads(line) for line in whole_lines]

    def check_visible(self):
        for path in self.store.root.glob("adapters/*/*"):
            # Held as a borrower would, so that it is not collected under this check.
            folder = path.resolve()
            with contextlib.suppress(FileNotFoundError), disk.lock(folder, shared=True):
                assert {file.name for file in folder.iterdir()} == self.files, f"{path} is partial"
                assert digest_of(weights_of(folder)) in self.contents, f"{path} is not a release"

    def converge(self):
        """One more publish is acknowledged, and the receiver reaches all that have been."""
        before = len(self.acknowledged())
        eventually(lambda: len(self.acknowledged()) > before, 120)
        newest = {name: version for name, version, _, _ in self.acknowledged()}
        for name, version in newest.items():
            eventually(partial(self._has_reached, name, version), 120)
            if self.model:
                eventually(partial(self._answers, name), 120)

    def _has_reached(self, name, version):
        return self.store.ledger(name).live.release.version >= version

    def _answers(self, name):
        return self.model.check_answer(name, self.acknowledged())

    def check_the_end(self):
        from epaup_tx import Admin, Publisher

        home = self.folder / "home"
        with Admin(home) as admin, Publisher(home) as client:
            for name in NAMES:
                done = client.publish(self.folder / "adapters/0", name)
                eventually(partial(_is_current, client, name), 120)
                history = {(h.version, h.digest) for h in client.history(name, 100_000)}
                lost = [
                    entry
                    for entry in self.acknowledged()
                    if entry[0] == name and tuple(entry[1:3]) not in history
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


def _is_current(client, name):
    return any(receiver.current for receiver in client.status(name)[0].receivers)


def run(folder, kills, seed, engine=None):
    with contextlib.ExitStack() as stack:
        return _run(Trial(stack, folder, seed, engine), kills)


def _run(trial, kills):
    folder = trial.folder
    tally = collections.Counter()
    roles = [transmitter, receiver, publisher, collector]
    try:
        trial.start(transmitter)
        eventually((folder / "home/transmitter/serving").exists, 120)
        for role in roles[1:]:
            trial.start(role)
        if trial.model:
            trial.converge()  # So that the first kills find something loaded.
        for _ in range(kills):
            time.sleep(trial.random.uniform(0, 0.1))
            [role] = trial.random.choices(roles, [3, 3, 3, 1])
            trial.kill(role)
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
    parser.add_argument("--engine", choices=ENGINE_PRELOAD)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--keep", type=Path, help="a new folder to work in, kept for a look at the logs"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).absolute()
        outcome = run(folder, args.kills, args.seed, args.engine)
    print(f"kills: {outcome.kills}")
    print(
        f"{outcome.acknowledged} publishes acknowledged and none lost; {outcome.failed} failed and said so"
    )


if __name__ == "__main__":
    main()
