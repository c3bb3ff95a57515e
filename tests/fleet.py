"""Real daemons and commands in a temporary home."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

BIN = Path(sys.executable).parent


def eventually(check, timeout=30):
    """Poll until `check` gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.02)
    return result


def clean_environment(home):
    kept = {key: value for key, value in os.environ.items() if not key.startswith("EPAUP_")}
    kept.pop("CI", None)
    return kept | {"EPAUP_HOME": str(home)}


def keep_apart(home):
    """Have the stores of one home share nothing, as if each were on a machine of its own."""
    home.mkdir(0o700, parents=True, exist_ok=True)
    (home / "neighbours").touch()


@contextlib.contextmanager
def small_disk(folder):
    """A file system of 16 MB. Gives a file that fills it."""
    folder.mkdir(exist_ok=True)
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder], capture_output=True
    ).returncode:
        pytest.skip("a small disk needs the right to mount a tmpfs")
    try:
        yield folder / "filler"
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


class Daemon:
    def __init__(self, command, log, env):
        self.log_path = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(command, env=env, stdout=output, stderr=output)
        self.pid = self.process.pid

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_for(self, pattern, timeout=120):
        """The first match of a regex in the log."""
        deadline = time.monotonic() + timeout
        while True:
            running = self.process.poll() is None
            if found := re.search(pattern, self.log):
                return found
            assert running and time.monotonic() < deadline, f"no {pattern!r} in:\n{self.log}"
            time.sleep(0.02)

    def stop(self):
        """SIGTERM. Gives the exit code."""
        self.process.terminate()
        try:
            return self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.kill()
            raise

    def kill(self):
        self.process.kill()
        self.process.wait()


class Fleet:
    """A transmitter, and whatever else is spawned beside it, until the block ends."""

    def __init__(self, folder, *serve_args, serve=True, apart=False):
        self.folder = Path(folder)
        self.home = self.folder / "home"
        self.env = clean_environment(self.home)
        self.daemons = []
        self.server = None
        self.address = "127.0.0.1:0"
        self._serve_args, self._serve = serve_args, serve
        self.folder.mkdir(parents=True, exist_ok=True)
        if apart:
            keep_apart(self.home)

    def __enter__(self):
        if self._serve:
            self.serve()
        return self

    def __exit__(self, *exception):
        for daemon in reversed(self.daemons):
            daemon.stop()

    def serve(self):
        """Start the transmitter, on the port that it had before if it had one."""
        self.server = self.spawn("epaup-tx", "serve", "--listen", self.address, *self._serve_args)
        self.address = self.server.wait_for(r"listening on (\S+),")[1]
        return self.server

    def spawn(self, program, *args, env=None, prefix=()):
        log = self.folder / f"{program}-{len(self.daemons)}.log"
        command = [*prefix, str(BIN / program), *map(str, args)]
        self.daemons.append(Daemon(command, log, self.env | (env or {})))
        return self.daemons[-1]

    def run(self, program, *args, env=None):
        command = [str(BIN / program), *map(str, args)]
        return subprocess.run(
            command,
            env=self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )

    def tx(self, *args, env=None):
        return self.run("epaup-tx", *args, env=env)

    def rx(self, *args, env=None):
        return self.run("epaup-rx", *args, env=env)

    def json(self, program, *args, env=None):
        done = self.run(program, *args, "--json", env=env)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)
