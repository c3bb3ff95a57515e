"""Each example, run as its reader would."""

import itertools
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness import links
from tests.fleet import BIN, Daemon, Fleet, eventually
from tests.receiver.engines import models
from tests.receiver.engines.real import KEY, RealVllm, needs_engines
from tests.receiver.engines.standins import VllmStandIn

EXAMPLES = Path(__file__).parents[2] / "examples"
LONGEST_CONNECTION = 130_000  # Bytes.


@pytest.fixture
def base(tmp_path):
    return models.save_model(tmp_path / "tiny")


def environment(fleet, **more):
    return fleet.env | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | more


def output(fleet, *command, **more):
    done = subprocess.run(command, env=environment(fleet, **more), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_tenants(fleet, base, engine, tenants, **settings):
    """Gives what it printed, and the versions of the first tenant that answered in turn."""
    folder = fleet.folder / "tenants"
    model = models.wrap(base)
    for number in range(tenants):
        models.save(models.randomise(model, number), folder / f"{number:02}")
    newer = models.save(models.randomise(model, 99), fleet.folder / "newer")
    command = [EXAMPLES / "tenants.sh", engine.url, folder, newer]
    ports = {"FRONT": free_address(), "METRICS": free_address()}
    shown = output(fleet, *command, EPAUP_ENGINE_API_KEY=KEY, **ports, **settings)
    answered = re.findall(r"answered by tenant-00@(\d)", shown)
    return shown, [version for version, _ in itertools.groupby(answered)]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.mark.parametrize(
    "real", [False, pytest.param(True, marks=needs_engines)], ids=["stand-in", "vllm"]
)
def test_a_good_canary_is_promoted_and_pinned(fleet, base, tmp_path, real):
    tenants = 20 if real else 3
    with RealVllm(base, tmp_path / "vllm.log") if real else VllmStandIn(base, key=KEY) as engine:
        shown, versions = run_tenants(fleet, base, engine, tenants, MAX_SLOWDOWN="1e9")

    assert versions == ["1", "2"]
    assert "canary: 5 requests, 0 failed" in shown and "another tenant's key gets 403" in shown
    names = {name["name"]: name for name in fleet.json("epaup-tx", "status")}
    assert list(names) == [f"tenant-{number:02}" for number in range(tenants - 1)]
    assert (names["tenant-00"]["version"], names["tenant-00"]["receivers"]) == (2, [])
    assert re.search(r"pinned.*step=120", fleet.tx("versions", "tenant-00").stdout)


def test_a_slow_canary_is_rolled_back(fleet, base):
    with VllmStandIn(base, key=KEY) as engine:
        _, versions = run_tenants(fleet, base, engine, 2, MAX_SLOWDOWN="0")
    assert versions == ["1", "2", "1"]


def test_an_rl_loop_knows_the_version_of_each_sample(fleet, base):
    shown = output(fleet, sys.executable, EXAMPLES / "rl_loop.py", "--base", base, "--steps", "4")
    assert re.findall(r"version (\d).*by versions \((\d), (\d)\)", shown) == [
        (n, n, n) for n in "1234"
    ]


@pytest.mark.skipif(
    not links.can_shape(), reason="network namespaces need Linux, iproute2 and root"
)
def test_an_epaup_adapter_crosses_a_thin_link_that_keeps_dropping(base, tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text("\n".join(json.dumps({"text": f"pier-{n}-at-{n % 12}"}) for n in range(40)))
    with links.link("1mbit") as wire, Fleet(tmp_path, serve=False) as fleet:
        fleet.spawn("epaup-tx", "serve", "--listen", f"{wire.host}:0", prefix=wire.near).wait_for(
            "listening"
        )
        far = {
            "EPAUP_HOME": str(tmp_path / "far"),
            "EPAUP_INVITE": fleet.json("epaup-tx", "invite", "--names", "field")["invite"],
        }
        receiver = fleet.spawn("epaup-rx", "serve", env=far, prefix=wire.far)
        receiver.wait_for("connected to")
        command = [
            *wire.near,
            "env",
            "-C",
            tmp_path,
            "MAX_ERROR=0.001",
            EXAMPLES / "thin_link.sh",
            base,
            data,
            "--steps",
            "3",
            "--rank",
            "128",
        ]
        fleet.daemons.append(script := Daemon(command, tmp_path / "script.log", environment(fleet)))
        fleet.daemons[0].wait_for("committed", timeout=300)

        def is_live():
            return "field@1 is live" in receiver.log

        def carry(size):
            limit = wire.sent_bytes() + size
            eventually(lambda: is_live() or wire.sent_bytes() > limit, 60)

        def break_connection():
            wire.set_silent(True)
            connections = [*wire.far, "ss", "--no-header", "--tcp", "state", "established"]
            eventually(lambda: not subprocess.check_output(connections), 90)
            wire.set_silent(False)

        # No connection lasts for the whole adapter, so it arrives only if the fetch resumes.
        for _ in range(6):
            carry(LONGEST_CONNECTION)
            if is_live():
                break
            break_connection()
        assert is_live() and "field failing" in receiver.log, receiver.log
        assert script.process.wait(120) == 0, script.log
        assert "1 of 1 receivers current" in script.log
        assert 1000 * float(script.wait_for(r"([\d.]+) kB to send")[1]) > 2 * LONGEST_CONNECTION
        assert fleet.json("epaup-rx", "verify", env=far)[0]["problem"] is None
