"""Whole commands, start-up included, beside the commands that they replace or their imports."""

import compileall
import contextlib
import functools
import itertools
import shutil
import subprocess
import sys
import tempfile

import epaup
import epaup_proto
import epaup_rx
import epaup_tx
from benchmarks.harness import practice
from benchmarks.harness.inputs import ADAPTERS, REAL_RATE
from benchmarks.harness.links import Link
from benchmarks.harness.rows import Row, medians, settle, wait_until_idle
from tests.fleet import BIN, Fleet
from tests.synthetic import Training


class Shell:
    """A transmitter, a receiver that follows "served", and an adapter that takes steps."""

    def __init__(self, fleet, adapter):
        for package in (epaup, epaup_proto, epaup_rx, epaup_tx):  # As pip leaves them.
            compileall.compile_dir(package.__path__[0], quiet=1)
        self.fleet, self.adapter = fleet, fleet.folder / "adapter"
        self._training, self._numbers = Training(*ADAPTERS[adapter], seed=7), itertools.count()
        fleet.spawn("epaup-rx", "serve", "--follow", "served").wait_for("connected to")
        self.tx("publish", self.step(), "--name", "served", "--wait")

    def step(self):
        return self._training.step(REAL_RATE).save(self.adapter)

    def fresh(self, kind):
        return f"{kind}-{next(self._numbers)}"

    def run(self, *command):
        command = list(map(str, command))
        return subprocess.run(command, env=self.fleet.env, check=True, capture_output=True).stdout

    def tx(self, *arguments):
        return self.run(BIN / "epaup-tx", *arguments)

    def rx(self, *arguments):
        return self.run(BIN / "epaup-rx", *arguments)

    def signing(self, verb, folder, *key):
        self.run(
            BIN / "model_signing", verb, "key", folder, *key, "--signature", folder / "model.sig"
        )

    def imports(self):
        self.run(sys.executable, "-c", "import grpc, numpy")


@contextlib.contextmanager
def open_shell(adapter):
    with tempfile.TemporaryDirectory() as folder, Fleet(folder, apart=True) as fleet:
        yield Shell(fleet, adapter)


def moving_rows(adapter, runs):
    """The verbs whose work grows with the adapter."""
    with open_shell(adapter) as shell, contextlib.ExitStack() as stack:
        home, site = shell.fleet.home, shell.fleet.folder / "practice"
        address = stack.enter_context(practice.web_server(site, Link()))

        def by_practice():
            version = shell.fresh("v")
            bucket, received = site / "bucket" / version, site / "received" / version
            shell.run("cp", "-r", shell.adapter, bucket)
            shell.signing("sign", bucket, "--private_key", site / "signing.pem")
            names = [file.name for file in bucket.iterdir()]
            shell.run(*practice.curl_command(site, address, version, names, received))
            shell.signing("verify", received, "--public_key", site / "signing.pub")

        def by_epaup():
            shell.tx("publish", shell.adapter, "--name", "a")
            shell.rx("pull", "a")

        def prepare():
            wait_until_idle([shell.fleet.server])
            for old in [*site.glob("*/v-*"), *shell.fleet.folder.glob("copy-*")]:
                shutil.rmtree(old)
            settle(shell.adapter)

        times = medians([by_epaup, by_practice], runs, lambda: (shell.step(), prepare()))
        yield Row(f"`publish`, then `pull` from the transmitter, {adapter}", *times)
        (home / "neighbours").unlink()  # From here on its stores share, as they do by default.
        times = medians([by_epaup, by_practice], runs, lambda: (shell.step(), prepare()))
        yield Row(f"`publish`, then `pull` in the same home, {adapter}", *times)

        live = next(home.glob("*/adapters/served/current")).resolve()
        key = "--public_key", home / "keys/publisher.pub"
        works = [lambda: shell.rx("verify"), lambda: shell.signing("verify", live, *key)]
        yield Row(f"`verify`, {adapter}", *medians(works, runs))

        def copy():
            target = shell.fleet.folder / shell.fresh("copy")
            shell.imports()
            shell.run("cp", "-r", home / "transmitter", target)
            shell.run("sync", "--file-system", target)

        works = [lambda: shell.tx("backup", shell.fleet.folder / shell.fresh("copy")), copy]
        ours, limit = medians(works, runs, prepare)
        yield Row(f"`backup`, {adapter}", ours, None, limit, "imports, `cp` and `sync`")
        ours, limit = medians(
            [lambda: shell.tx("inspect", shell.adapter), shell.imports], min(runs, 3)
        )
        yield Row(f"`inspect`, {adapter}", ours, None, limit, "imports")


def other_rows(runs):
    """The verbs that touch no weights."""
    with open_shell("1MB") as shell:
        tx, key = shell.tx, shell.fleet.folder / "other.pem"

        def publish(*options):
            return lambda: tx("publish", shell.step(), "--name", "a", *options)

        def enrol():
            tx("keys", "enrol", key.with_suffix(".pub"), "--names", "b", "--label", "other")

        publish()()
        tx("invite", "--label", "guest")
        verbs = {
            "tx --help": None,
            "rx --help": None,
            "tx status": None,
            "rx status": None,
            "tx list": None,
            "tx history a": None,
            "tx versions a": None,
            "tx pin served@1": None,
            "tx unpin served@1": None,
            "tx promote a": publish("--canary", "50%"),
            "tx rollback a": publish(),
            "tx retire a": publish(),
            "tx delete a --yes": publish(),
            f"tx keys make --key {key}": lambda: key.unlink(missing_ok=True),
            f"tx keys enrol {key.with_suffix('.pub')} --names b": None,
            "tx keys list": None,
            "tx keys revoke other": enrol,
            "tx keys rotate-root": None,
            "tx keys renew-tls": None,
            "tx invite": None,
            "tx invites": None,
            "tx uninvite guest": None,
            "tx gc": None,
            "tx recover": None,
        }
        for verb, prepare in verbs.items():
            program, *arguments = verb.split()
            work = functools.partial(getattr(shell, program), *arguments)
            ours, limit = medians([work, shell.imports], runs, prepare or (lambda: None))
            name = " ".join(arguments[: 1 + (arguments[0] == "keys")])
            yield Row(f"`epaup-{program} {name}`", ours, None, limit, "imports")
