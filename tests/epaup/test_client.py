"""`Client` against a real transmitter: watching through restarts, and who keeps a pulled folder."""

import dataclasses
import gc
import itertools
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from epaup import Client, client
from epaup.errors import NotFoundError, RefusedError, UnavailableError
from epaup.fetch import pull
from epaup.limits import LIMITS
from epaup_rx import Receiver
from epaup_tx import Admin, Publisher
from tests.fleet import eventually
from tests.receiver.stage import Stage
from tests.simulator import NAME, honest_chunks
from tests.synthetic import Training, square, weights_of
from tests.system.test_faults import brittle_link


@pytest.fixture
def publisher(fleet):
    with Publisher() as made:
        yield made


@pytest.fixture
def publish(publisher, tmp_path):
    training = Training(square(1, 64))

    def step(name="a", **options):
        """The new version's weights."""
        folder = training.step(1e-3).save(tmp_path / "adapter")
        publisher.publish(folder, name, **options)
        return weights_of(folder)

    return step


def python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_a_watch_carries_on_after_a_restart_and_raises_if_none_comes(fleet, publish, monkeypatch):
    publish()
    with Client() as watcher:
        heads = watcher.watch("a")
        assert next(heads).version == 1
        fleet.server.stop()
        fleet.serve()
        with ThreadPoolExecutor() as pool:
            second = pool.submit(next, heads)
            publish()
            assert second.result().version == 2
        monkeypatch.setattr(client, "_RECONNECT_SECONDS", 0.2)
        heads = watcher.watch("a")
        next(heads)
        fleet.server.stop()
        with pytest.raises(UnavailableError):
            next(heads)


def test_a_fetched_folder_stays_while_its_program_runs_and_no_longer(publish):
    first = publish()
    script = "import epaup; print(epaup.Client().fetch('a'), flush=True); input()"
    with python(script) as program, Client() as other:
        folder = Path(program.stdout.readline().strip())
        for _ in range(3):
            publish()
            other.fetch("a")
        assert weights_of(folder) == first
        program.kill()
        program.wait()
        other.fetch("a")
        assert not folder.exists()


def test_a_program_keeps_the_paths_that_it_holds_and_a_loop_fills_no_disk(publish):
    first = publish()
    with Client() as reader:
        held = reader.fetch("a")
        for _ in range(5):
            publish()
            reader.fetch("a")
        assert weights_of(held) == first
        assert len(list(held.parent.glob("?" * 64))) == 3
        copy = pickle.loads(pickle.dumps(held))
        assert copy == held and type(copy) is type(Path())
        del held
        gc.collect()
        reader.fetch("a")
        assert not copy.exists()


def test_programs_that_fetch_at_once_take_turns(publish):
    weights = publish()

    def fetch(_):
        with Client() as reader:
            return weights_of(reader.fetch("a"))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fetch, range(4))) == [weights] * 4


def test_a_pull_carries_on_across_a_link_that_drops(fleet, publisher, tmp_path):
    adapter = Training(square(16, 2048)).save(tmp_path / "a")
    assert publisher.publish(adapter, "a").wire_bytes > 600_000
    with (
        brittle_link(fleet.address, 350_000) as address,
        Admin() as admin,
        Client(invite=admin.invite(address=address).invite) as reader,
    ):
        assert weights_of(reader.fetch("a")) == weights_of(adapter)


def test_a_pull_gives_up_on_a_link_that_carries_only_records(tmp_path, monkeypatch):
    monkeypatch.setattr(pull, "LIMITS", dataclasses.replace(LIMITS, stall_bytes=100))
    attempts = itertools.count()

    def chunks(blob, offset):
        """It mends after a while, so that a pull which never gives up still ends."""
        yield from [None] if next(attempts) < 3 else honest_chunks(blob, offset)

    with Stage(tmp_path) as stage, Client(invite=stage.tx.invite) as reader:
        stage.publish(1)
        stage.tx.chunks = chunks
        with pytest.raises(UnavailableError):
            reader.pull(NAME)


def test_an_old_version_is_pulled_and_followed_until_its_name_ends(publisher, publish, tmp_path):
    first = publish()
    for _ in range(3):
        publish()
    with Client() as reader, Receiver(follow=["a@1", "b@2"]) as receiver:
        assert weights_of(reader.fetch("a@1")) == first
        assert weights_of(receiver.wait("a").path) == first
        publish()
        [said] = eventually(lambda: [r for r in reader.status("a")[0].receivers if r.sequence == 5])
        assert (said.state, said.version, said.held_at) == ("live", 1, 1)
        with pytest.raises(NotFoundError, match="has passed"), receiver.use("a@5"):
            pass
        publish("b")
        eventually(lambda: any("no version 2" in r.reason for r in reader.status("b")[0].receivers))
        publish("b"), publish("b")
        assert receiver.wait("b").version == 2
        with pytest.raises(NotFoundError, match="no version 9"):
            reader.fetch("a@9")
        publisher.retire("a")
        eventually(lambda: list(receiver.live()) == ["b"])
        folder = reader.fetch("a@1")
        with pytest.raises(NotFoundError, match="retired"):
            reader.fetch("a")
        publisher.delete("a")
        for wanted in ("a", "a@1"):
            with pytest.raises(NotFoundError):
                reader.fetch(wanted)
        assert weights_of(folder) == first


def test_a_forked_child_is_told_at_once_and_keeps_no_store_locked(publish, tmp_path):
    publish()
    script = """
import os, sys, epaup, epaup_rx
receiver = epaup_rx.Receiver(store=sys.argv[1])
if not os.fork():
    for attempt in (epaup.Client().list, epaup_rx.Receiver, receiver.use("a").__enter__):
        try:
            attempt()
        except epaup.EpaupError as error:
            print(error.message, flush=True)
    sys.stdin.read()
    os._exit(0)
os.wait()
"""
    with python(script, tmp_path / "store") as parent:
        for _ in range(3):
            assert "forked child" in parent.stdout.readline()
        parent.kill()
        os.waitpid(parent.pid, 0)
        with Receiver(store=tmp_path / "store") as receiver:
            assert receiver.wait("a").version == 1


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_a_child_that_is_forked_after_its_parent_has_closed_everything_can_connect(publish):
    publish()
    script = """
import os, time, epaup
with epaup.Client() as client:
    client.list()
while len(os.listdir('/proc/self/task')) > 1:  # gRPC stops in the background.
    time.sleep(0.01)
if not os.fork():
    print(epaup.Client().list()[0].version, flush=True)
    os._exit(0)
os.wait()
"""
    with python(script) as parent:
        assert parent.stdout.readline() == "1\n"


def test_a_transmitter_that_lacks_a_call_is_called_old(tmp_path):
    with Stage(tmp_path) as stage, Client(invite=stage.tx.invite) as reader:
        with pytest.raises(RefusedError, match="older than this epaup"):
            reader.status()
        stage.publish(1)
        assert reader.pull(NAME).version == 1
