"""The stores in a home: who gets which, and when one is removed."""

import contextlib
import os

from epaup.system import disk
from epaup_rx import Receiver, stores
from epaup_rx.beside import local_status
from epaup_rx.stores import own_store
from epaup_tx import Publisher
from tests.fleet import eventually
from tests.synthetic import WEIGHTS, Training, square


def make_stores(home, count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(own_store(home, None, "")) for _ in range(count)]


def let_a_day_pass(home):
    for mark in home.glob("stores/*/unused"):
        os.utime(mark, (0, 0))


def numbers(home):
    return sorted(path.name for path in (home / "stores").iterdir())


def test_a_store_goes_once_nobody_has_used_it_for_a_day(tmp_path):
    make_stores(tmp_path, 4)
    make_stores(tmp_path, 1)
    assert numbers(tmp_path) == ["0", "1", "2", "3"]
    let_a_day_pass(tmp_path)
    with own_store(tmp_path, None, ""):
        assert len(numbers(tmp_path)) == 4  # The machine's other receivers may be starting too.
        make_stores(tmp_path, 1)
    assert numbers(tmp_path) == ["0", "1"]


def test_a_receiver_that_runs_on_removes_them_but_for_what_is_borrowed(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "_LOOK_SECONDS", 0.01)
    lent = make_stores(tmp_path, 3)[0]
    disk.make_folder(lent.state("a"))
    release = disk.make_folder(lent.folder("a", "0" * 64))
    with own_store(tmp_path, tmp_path / "given", ""):
        with disk.lock(release, shared=True):
            eventually(lambda: let_a_day_pass(tmp_path) or numbers(tmp_path) == ["0"])
        eventually(lambda: let_a_day_pass(tmp_path) or not numbers(tmp_path))


def test_a_publisher_and_receivers_in_several_processes_keep_one_copy(fleet, tmp_path):
    with Publisher() as publisher:
        publisher.publish(Training(square(8, 2048)).save(tmp_path / "a"), "a")
        fleet.spawn("epaup-rx", "serve", "--store", tmp_path / "gpu0").wait_for("a@1 is live")
        with Receiver() as receiver, (receiver.wait("a").path / WEIGHTS).open("rb") as weights:
            assert os.fstat(weights.fileno()).st_nlink == 3
            assert receiver.stats().fetched_bytes < 10_000
            publisher.delete("a", wait=True)
            eventually(lambda: os.fstat(weights.fileno()).st_nlink == 0)


def test_status_says_that_a_receiver_which_has_not_reported_is_starting(tmp_path):
    with own_store(tmp_path, tmp_path / "store", ""):
        status = local_status(tmp_path / "store")
    assert status.running and not status.connected
    assert status.fault == "the receiver is starting"
