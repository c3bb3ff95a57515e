"""From a folder to a receiver's store, through the real commands and the SDK."""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from epaup import Client
from epaup.errors import InputError, WaitError
from epaup.formats.safetensors import read_tensors, write_tensors
from epaup_rx import Receiver
from epaup_tx import Admin, Publisher
from tests.fleet import BIN, Fleet
from tests.synthetic import WEIGHTS, Training, square, weights_of


@pytest.fixture
def adapter(tmp_path):
    return Training().save(tmp_path / "My Adapter")


def rewrite(folder, change):
    tensors = {name: array.copy() for name, array in read_tensors(weights_of(folder)).items()}
    change(tensors)
    (folder / WEIGHTS).write_bytes(write_tensors(tensors))
    return folder


def test_the_commands_ship_a_folder_byte_for_byte_and_without_torch(
    apart, fleet, adapter, tmp_path
):
    # Python lists each import on standard error.
    traced = {"PYTHONPROFILEIMPORTTIME": "1"}
    fleet.server.stop()
    fleet.env |= traced
    server, receiver = fleet.serve(), fleet.spawn("epaup-rx", "serve")
    receiver.wait_for("connected to the transmitter")
    publish, pull = fleet.tx("publish", adapter, "--wait", "--json"), fleet.rx("pull", "my-adapter")
    published, folder = json.loads(publish.stdout), tmp_path / pull.stdout.strip()

    assert (published["name"], published["version"], published["error"]) == ("my-adapter", 1, 0)
    assert published["size_bytes"] == sum(file.stat().st_size for file in adapter.iterdir())
    assert (
        published["wire_bytes"]
        == published["receivers"][0]["fetched_bytes"]
        < published["size_bytes"]
    )
    for copy in (folder, fleet.home / "store/adapters/my-adapter/current"):
        assert copy.resolve().name == published["digest"]
        assert all(
            (copy / file.name).read_bytes() == file.read_bytes() for file in adapter.iterdir()
        )
    for trace in (publish.stderr, pull.stderr, server.log, receiver.log, fleet.tx("--help").stderr):
        assert "epaup.errors" in trace
        assert " torch" not in trace
    assert receiver.stop() == server.stop() == 0


def test_model_signing_accepts_the_folder_and_no_other(adapter, tmp_path):
    with Publisher() as publisher:
        publisher.publish(adapter, "a")
        folder = publisher.fetch("a")

    def verify(path):
        key = tmp_path / "home/keys/publisher.pub"
        command = ["verify", "key", path, "--signature", folder / "model.sig", "--public_key", key]
        return subprocess.run([BIN / "model_signing", *command], capture_output=True).returncode

    assert verify(folder) == 0
    assert verify(Training(seed=1).save(tmp_path / "other")) != 0


def test_steps_travel_as_deltas_and_every_version_can_be_had_from_nothing(tmp_path):
    training, published, contents = Training(square(4, 2048)), [], []
    with Publisher() as publisher:
        for _ in range(14):
            contents.append(weights_of(training.step().save(tmp_path / "adapter")))
            published.append(publisher.publish(tmp_path / "adapter", "a"))
        assert all(5 * later.wire_bytes < published[0].wire_bytes for later in published[1:])
        with_full = [p.version for p in published if "full" in p.recipes]
        assert with_full == [1]
        for version, content in enumerate(contents, 1):
            assert (
                weights_of(publisher.fetch(f"a@{version}", tmp_path / f"store-{version}"))
                == content
            )


def test_a_receiver_that_lags_takes_the_cheaper_route(tmp_path, apart):
    training = Training(square(4, 2048))
    with Publisher() as publisher:
        sizes = [publisher.publish(training.step().save(tmp_path / "a"), "a").wire_bytes]
        publisher.pull("a")
        sizes += [
            publisher.publish(training.step().save(tmp_path / "a"), "a").wire_bytes
            for _ in range(3)
        ]
        pulled = publisher.pull("a")
    assert pulled.fetched_bytes == sum(sizes[1:])
    assert len(list(pulled.path.parent.iterdir())) == 3  # This one, the one before, and `current`.


def test_a_delta_matches_tensors_by_name(tmp_path):
    modules = square(8, 1024)
    with Publisher() as publisher:
        whole = publisher.publish(folder := Training(modules).save(tmp_path / "a"), "a")
        added = read_tensors(
            weights_of(
                Training({"model.layers.00.self_attn.q_proj": (64, 64)}).save(tmp_path / "b")
            )
        )
        grown = publisher.publish(rewrite(folder, lambda tensors: tensors.update(added)), "a")
        assert 20 * grown.wire_bytes < whole.wire_bytes
        assert weights_of(publisher.fetch("a")) == weights_of(folder)


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
def test_an_unrelated_adapter_goes_whole(tmp_path, dtype):
    with Publisher() as publisher:
        for seed in range(2):
            published = publisher.publish(
                folder := Training(dtype=dtype, seed=seed).save(tmp_path / "a"), "a"
            )
            assert list(published.recipes) == ["full"]
            assert weights_of(publisher.fetch("a")) == weights_of(folder)


def test_the_same_content_again_is_a_no_op(adapter):
    with Publisher() as publisher:
        first, again = (publisher.publish(adapter, "a") for _ in range(2))
        assert (again.unchanged, again.version, again.digest, again.wire_bytes) == (
            True,
            1,
            first.digest,
            0,
        )
        assert len(publisher.history("a")) == 1


def test_a_damaged_cache_is_not_built_on(tmp_path):
    training = Training()
    with Publisher() as publisher:
        publisher.publish(training.save(tmp_path / "a"), "a")
        [cached] = (tmp_path / "home/published").rglob(WEIGHTS)
        cached.chmod(0o644)
        cached.write_bytes(cached.read_bytes()[:-2] + b"\1\1")
        assert (
            "delta"
            in publisher.publish(folder := training.step().save(tmp_path / "a"), "a").recipes
        )
        assert weights_of(publisher.fetch("a")) == weights_of(folder)


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_step_is_right_whatever_was_sorted_for_it_in_the_cache(trainer, tmp_path, is_damaged):
    trainer.step(), trainer.step()
    for cached in (trainer.home / "published").rglob(WEIGHTS) if is_damaged else ():
        cached.chmod(0o644)
        cached.write_bytes(cached.read_bytes()[:-20_000] + bytes(20_000))
    time.sleep(0.5)  # The publisher sorts its last release meanwhile.
    assert "delta" in trainer.step().recipes
    shutil.rmtree(trainer.home / "published")  # Or the fetch would link its files.
    assert weights_of(trainer.fetch("a", tmp_path / "store")) == trainer.contents[3]


def nan(folder):
    rewrite(folder, lambda tensors: tensors[min(tensors)].put(7, np.nan))


BAD_INPUT = {
    "missing": (lambda folder: (folder / WEIGHTS).unlink(), [], WEIGHTS),
    "cut": (lambda folder: os.truncate(folder / WEIGHTS, 9000), [], "9,000 bytes"),
    "corrupt": (lambda folder: (folder / WEIGHTS).write_bytes(b"junk" * 99), [], "header"),
    "nan": (nan, [], "layers.0.self_attn.q_proj.lora_A.weight"),
    "bad name": (lambda folder: None, ["--name", "../Up"], "try 'up'"),
    "wrong key": (lambda folder: None, ["--key", "{home}/keys/root.pem"], "unknown or revoked"),
    "no key": (lambda folder: None, ["--key", "{home}/invite"], "private key"),
    "bad share": (lambda folder: None, ["--canary", "10"], "10%"),
    "bad invite": (lambda folder: None, ["--invite", "{home}/keys/root.pub"], "whole invite"),
}


@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input_gets_one_error_and_publishes_nothing(tmp_path, case):
    damage, options, cause = BAD_INPUT[case]
    training, fleet = Training(), Fleet(tmp_path)
    with Publisher() as publisher:
        publisher.publish(training.save(tmp_path / "a"), "a")
        before = sorted(fleet.home.glob("*/*/*/**/*"))
        damage(training.step().save(tmp_path / "a"))
        done = fleet.tx(
            "publish", tmp_path / "a", *(option.format(home=fleet.home) for option in options)
        )
        assert done.returncode > 1 and not done.stdout
        assert done.stderr.startswith("error: ") and cause in done.stderr
        assert len(done.stderr.splitlines()) == 2
        assert [(head.name, head.version) for head in publisher.list()] == [("a", 1)]
        assert sorted(fleet.home.glob("*/*/*/**/*")) == before


def test_an_unreachable_server_gets_one_error(fleet, adapter):
    far = {"EPAUP_INVITE": fleet.json("epaup-tx", "invite", "--role", "publish")["invite"]}
    fleet.server.stop()
    for done in (fleet.tx("publish", adapter, env=far), fleet.rx("pull", "a", env=far)):
        assert done.returncode == 4
        assert done.stderr.startswith(f"error: cannot reach the transmitter at {fleet.address}")
        assert len(done.stderr.splitlines()) == 2


def test_another_fleets_server_is_not_trusted(fleet, tmp_path):
    with Admin(tmp_path / "elsewhere") as other:
        stranger = other.invite(address=fleet.address).invite
    assert "TLS certificate" in fleet.rx("pull", "a", env={"EPAUP_INVITE": stranger}).stderr


def test_a_file_that_changes_during_the_publish_is_refused(adapter):
    def meddle(task, done, total):
        os.utime(adapter / WEIGHTS, (done, done))

    with Publisher() as publisher:
        with pytest.raises(InputError, match="changed"):
            publisher.publish(adapter, "a", progress=meddle)
        assert publisher.list() == []


def test_wait_fails_with_no_follower_though_the_publish_stands(fleet, adapter):
    with Receiver(follow="other"), Publisher() as publisher:
        with pytest.raises(WaitError, match="no receiver is following"):
            publisher.publish(adapter, "a", wait=True)
        assert publisher.list()[0].version == 1


def test_a_trainer_elsewhere_publishes_with_its_own_key(fleet, adapter, tmp_path):
    invite = tmp_path / "invite.txt"
    text = fleet.tx("invite", "--role", "publish", "--names", "team-*").stdout
    invite.write_text(text[:70] + "\r\n" + text[70:], "utf-8-sig")  # As mail and Notepad leave it.
    far = {"EPAUP_HOME": str(tmp_path / "far")}
    key = fleet.json("epaup-tx", "keys", "make", env=far)["public_key"]
    command = ["publish", adapter, "--invite", invite, "--name"]
    assert "enrol" in fleet.tx(*command, "team-a", env=far).stderr
    fleet.json("epaup-tx", "keys", "enrol", key, "--names", "team-a", "--label", "trainer")
    assert "may not sign" in fleet.tx(*command, "team-b", env=far).stderr
    assert fleet.json("epaup-tx", *command, "team-a", env=far)["version"] == 1
    assert fleet.json("epaup-tx", "history", "team-a")[0]["signed_by"] == "trainer"
    with Client() as client:
        assert weights_of(client.fetch("team-a")) == weights_of(adapter)
    assert not (tmp_path / "far/transmitter").exists()


RACER = """
import json, sys
from epaup_tx import Publisher
from tests.synthetic import Training
number, training = int(sys.argv[1]), Training()
with Publisher() as publisher:
    print(flush=True)
    sys.stdin.readline()
    for step in range(4):
        published = publisher.publish(training.step((1 + number) * 1e-5).save(sys.argv[2]), "a")
        print(json.dumps([published.version, published.digest]))
"""


def test_eight_racing_publishers_leave_one_linear_history(fleet, tmp_path):
    shared = {
        "EPAUP_INVITE": fleet.json("epaup-tx", "invite", "--role", "publish")["invite"],
        "EPAUP_KEY": str(fleet.home / "keys/publisher.pem"),
    }
    racers = [
        subprocess.Popen(
            [sys.executable, "-c", RACER, str(number), tmp_path / f"adapter-{number}"],
            env=fleet.env | shared | {"EPAUP_HOME": str(tmp_path / f"home-{number}")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for number in range(8)
    ]
    for racer in racers:
        racer.stdout.readline()
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda racer: racer.communicate("\n")[0], racers))
    acknowledged = sorted(json.loads(line) for output in outputs for line in output.splitlines())
    with Client() as client:
        assert [
            [head.sequence, head.digest] for head in reversed(client.history("a"))
        ] == acknowledged
        assert [version for version, _ in acknowledged] == list(range(1, 33))
        assert client.fetch("a").name == acknowledged[-1][1]


def test_a_forked_child_gets_an_error_and_the_parent_carries_on(fleet, adapter):
    script = """
import os, sys
from epaup import EpaupError
from epaup_tx import Publisher
with Publisher() as publisher:
    publisher.publish(sys.argv[1], "a")
    if not os.fork():
        try:
            publisher.list()
        except EpaupError:
            sys.exit(7)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
    assert publisher.list()[0].version == 1
"""
    subprocess.run([sys.executable, "-c", script, adapter], env=fleet.env, check=True, timeout=60)
