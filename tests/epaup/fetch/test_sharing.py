"""The stores of one account download and keep a release once."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from epaup.fetch import sharing
from epaup.fetch.fetcher import Fetcher
from epaup.store import Store
from epaup.system.cancellation import CancelledError
from epaup.trust.invite import anchor_of, decode_invite
from tests.epaup.fetch.test_fetcher import Chain
from tests.fleet import eventually, small_disk
from tests.simulator import NAME, Simulator, honest_chunks
from tests.synthetic import WEIGHTS, weights_of
from tests.system.test_faults import spoil


class Machine(Chain):
    def new_store(self, name, home="home", fleet=None):
        fleet = fleet or self.tx
        store = Store(self.folder / name).create()
        store.accept_keyring(anchor_of(decode_invite(fleet.invite, "the test")), fleet.keyrings)
        return sharing.share(store, self.folder / home)

    def fetch(self, store, name=NAME):
        """The bytes of blobs that it took."""
        fetcher = Fetcher(self.connection, store, name)
        folder = store.folder(name, fetcher.run(self.pointers[-1]).digest)
        assert weights_of(folder) == weights_of(self.folder / "adapter")
        return fetcher.blob_bytes

    def file(self, store, name=WEIGHTS):
        return store.folder(NAME, self.pointers[-1].release) / name

    def size_of_next(self):
        return len(self.tx.blobs[self.step()])


@pytest.fixture
def machine(tmp_path):
    made = Machine(tmp_path)
    with contextlib.closing(made.tx), contextlib.closing(made.connection):
        yield made


def test_stores_that_fetch_at_once_download_and_keep_one_copy(machine):
    stores = [machine.new_store(f"gpu{number}") for number in range(8)]
    for _ in range(2):
        size = machine.size_of_next()
        with ThreadPoolExecutor(8) as pool:
            assert sorted(pool.map(machine.fetch, stores)) == [0] * 7 + [size]
        assert machine.file(stores[0]).stat().st_nlink == 8


def test_nothing_is_left_once_every_store_has_deleted_it(machine):
    first, second = machine.new_store("first"), machine.new_store("second")
    machine.step()
    machine.fetch(first), machine.fetch(second)
    with machine.file(first).open("rb") as weights:
        first.collect(NAME)
        assert second.is_untouched(NAME, machine.pointers[-1].release)
        second.collect(NAME)
        assert os.fstat(weights.fileno()).st_nlink == 0
    assert not [path for path in (machine.folder / "home").rglob("*") if path.is_file()]


def test_a_neighbours_older_version_is_the_source_of_a_delta(machine):
    first, second = machine.new_store("first"), machine.new_store("second")
    machine.step()
    machine.fetch(first)
    assert machine.size_of_next() == machine.fetch(second)
    assert second.held(NAME) == {machine.pointers[-1].release}


def test_a_damaged_source_at_a_neighbour_is_done_without(machine):
    first, second = machine.new_store("first"), machine.new_store("second")
    whole = machine.size_of_next()
    machine.fetch(first)
    spoil(machine.file(first))
    assert whole + machine.size_of_next() == machine.fetch(second)


def test_a_file_that_is_damaged_through_one_store_is_mended_in_all_by_one_download(machine):
    stores = [machine.new_store(name) for name in "abc"]
    size = machine.size_of_next()
    assert [machine.fetch(store) for store in stores] == [size, 0, 0]
    spoil(machine.file(stores[0]))
    assert [machine.fetch(store) for store in reversed(stores)] == [size, 0, 0]
    assert machine.file(stores[0]).stat().st_nlink == 3


def test_an_edited_config_spoils_no_other_store(machine):
    first, second = machine.new_store("first"), machine.new_store("second")
    machine.step()
    machine.fetch(first), machine.fetch(second)
    spoil(machine.file(first, "adapter_config.json"))
    assert second.is_untouched(NAME, machine.pointers[-1].release)
    assert machine.fetch(first) == 0


def test_nothing_passes_between_homes_fleets_or_names(machine):
    size = machine.size_of_next()
    machine.fetch(machine.new_store("first"))
    assert machine.fetch(machine.new_store("far", home="another home")) == size
    assert machine.fetch(machine.new_store("tenant"), "another-name") == size
    with contextlib.closing(Simulator(machine.folder)) as other:
        assert machine.fetch(machine.new_store("foreign", fleet=other)) == size


@pytest.mark.skipif(os.geteuid(), reason="only root can give a file to another account")
def test_another_accounts_file_or_list_of_stores_is_not_used(machine):
    size = machine.size_of_next()
    first = machine.new_store("first")
    machine.fetch(first)
    os.chown(machine.file(first), 12345, 12345)
    assert machine.fetch(machine.new_store("second")) == size
    os.chown(machine.folder / "home/neighbours", 12345, 12345)
    assert machine.fetch(machine.new_store("third")) == size


def test_a_store_on_another_disk_copies(machine):
    machine.step()
    machine.fetch(machine.new_store("first"))
    with small_disk(machine.folder / "disk"):
        assert machine.fetch(machine.new_store("disk/store")) == 0


def test_a_home_that_cannot_be_written_stops_no_fetch(machine):
    (machine.folder / "file").touch()
    assert machine.size_of_next() == machine.fetch(machine.new_store("first", home="file/home"))


def test_a_neighbour_that_has_stalled_is_not_waited_for(machine, monkeypatch):
    monkeypatch.setattr(sharing, "_PATIENCE_SECONDS", 0.05)
    size = machine.size_of_next()
    with sharing.Neighbours(machine.new_store("stalled"), NAME).turn(machine.pointers[-1].release):
        assert machine.fetch(machine.new_store("second")) == size


def test_a_wait_can_be_cancelled_and_a_failed_turn_passes_on(machine):
    size = machine.size_of_next()
    asked, may_fail = threading.Event(), threading.Event()

    def failing(blob, offset):
        machine.tx.chunks = honest_chunks
        asked.set()
        may_fail.wait()
        yield None

    machine.tx.chunks = failing
    impatient = Fetcher(machine.connection, machine.new_store("impatient"), NAME)
    with ThreadPoolExecutor(3) as pool:
        try:
            first = pool.submit(machine.fetch, machine.new_store("first"))
            assert asked.wait(30)
            second = pool.submit(machine.fetch, machine.new_store("second"))
            waiting = pool.submit(impatient.run, machine.pointers[-1])
            eventually(lambda: impatient.fetched_bytes)
            impatient.cancel()
            assert isinstance(waiting.exception(30), CancelledError)
        finally:
            may_fail.set()
        assert first.exception(30) and second.result(30) == size
