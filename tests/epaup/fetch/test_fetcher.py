"""Fetches that are behind, cut short or cancelled, over real gRPC."""

import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from epaup.errors import CorruptError, UnavailableError
from epaup.fetch.fetcher import Fetcher
from epaup.formats.release import blob_id
from epaup.store import Store
from epaup.system.cancellation import CancelledError
from epaup.transport.connection import Connection
from epaup.trust.invite import decode_invite
from epaup_proto.v1.release_pb2 import Record
from tests.fleet import eventually
from tests.simulator import NAME, Simulator, honest_chunks
from tests.synthetic import Training, square, weights_of


class Chain:
    def __init__(self, folder):
        self.tx, self.pointers = Simulator(folder), []
        self.fetchers = []
        self.versions = itertools.count(1)
        self.connection = Connection(lambda: decode_invite(self.tx.invite, "the test"))
        self.store = Store(folder / "store").create()
        self.folder, self.training = folder, Training(square(10, 4096), rank=16)

    def step(self):
        adapter = self.training.step(1e-6).save(self.folder / "adapter")
        version = next(self.versions)
        self.pointers.append(self.tx.add(adapter, version, *self.pointers[-1:]))
        return blob_id(Record.FromString(self.tx.records[self.pointers[-1].record]).recipes[0])

    def roll_back(self):
        """The next step is then a sibling of the last."""
        self.pointers.pop()

    def fetcher(self, **options):
        self.fetchers.append(Fetcher(self.connection, self.store, NAME, **options))
        return self.fetchers[-1]

    @property
    def received_bytes(self):
        return sum(fetcher.blob_bytes for fetcher in self.fetchers)

    def is_fetched(self):
        release = self.fetcher().run(self.pointers[-1])
        fetched = self.store.folder(NAME, release.digest)
        return weights_of(fetched) == weights_of(self.folder / "adapter")

    def cut_after(self, size):
        def chunks(blob, offset):
            yield from honest_chunks(blob[: offset + size], offset)
            yield from [None] if offset + size < len(blob) else []

        self.tx.chunks = chunks


@pytest.fixture
def chain(tmp_path):
    made = Chain(tmp_path)
    with contextlib.closing(made.tx), contextlib.closing(made.connection):
        yield made


@pytest.fixture
def installed(monkeypatch):
    versions, install = [], Store.install
    monkeypatch.setattr(
        Store, "install", lambda s, r, f: (versions.append(r.version), install(s, r, f))
    )
    return versions


def test_the_versions_between_are_never_written(chain, installed):
    for _ in range(2):
        for _ in range(4):
            chain.step()
        assert chain.is_fetched()
    assert installed == [4, 8]
    assert chain.tx.sent_bytes == sum(map(len, chain.tx.blobs.values()))


def test_a_version_that_is_cut_into_other_frames_is_built_from_a_whole_one(chain, installed):
    chain.step(), chain.step()
    chain.training = Training(square(11, 4096), rank=16)
    chain.step(), chain.step()
    assert chain.is_fetched() and installed == [2, 3, 4]


@pytest.mark.parametrize("seed", range(4))
def test_cuts_and_new_versions_cost_no_byte_twice(chain, seed):
    draw = random.Random(seed)
    chain.step(), chain.step()
    cuts = 0
    while True:
        chain.cut_after(draw.randrange(10_000, 400_000))
        with contextlib.suppress(UnavailableError):
            assert chain.is_fetched()
            break
        cuts += 1
        if draw.random() < 0.5:
            chain.step()
    assert cuts >= 4
    assert chain.received_bytes == sum(map(len, chain.tx.blobs.values()))


def test_rollbacks_during_a_fetch_waste_nothing_of_the_full(chain):
    full, first = chain.step(), chain.step()
    chain.cut_after(500_000)
    for _ in range(3):
        with pytest.raises(UnavailableError):
            chain.is_fetched()
        assert not list(chain.folder.glob("store/staging/**/*.safetensors"))
        chain.roll_back()
        last = chain.step()
    assert chain.is_fetched()
    needed = sum(len(chain.tx.blobs[blob]) for blob in (full, first, last))
    assert 0 <= chain.received_bytes - needed < 2 * len(chain.tx.blobs[first])


def test_a_bad_delta_in_the_middle_is_refused(chain):
    _, middle, _ = chain.step(), chain.step(), chain.step()
    good = chain.tx.blobs[middle]
    chain.tx.blobs[middle] = good[:-1] + bytes([good[-1] ^ 1])
    with pytest.raises(CorruptError, match="not the one that was signed"):
        chain.is_fetched()
    chain.tx.blobs[middle] = good
    assert chain.is_fetched()


def test_a_delta_that_rots_while_it_waits_is_fetched_again(chain):
    _, delta = chain.step(), chain.step()
    chain.cut_after(500_000)
    with pytest.raises(UnavailableError):
        chain.is_fetched()
    saved = chain.folder / "store/staging" / NAME / f"{delta}.blob"
    saved.write_bytes(bytes(saved.stat().st_size))
    restarted = []
    chain.tx.chunks = lambda blob, at: (at or restarted.append(blob), honest_chunks(blob, at))[1]
    assert chain.is_fetched() and restarted == [chain.tx.blobs[delta]]


def test_a_link_that_drops_within_each_frame_costs_no_byte_twice(chain):
    blob = chain.tx.blobs[chain.step()]
    chain.cut_after(100_000)
    for _ in range(len(blob) // 100_000):
        with pytest.raises(UnavailableError):
            chain.is_fetched()
    assert chain.is_fetched()
    assert chain.tx.sent_bytes == len(blob)


def test_cancel_ends_a_wait_for_the_link_and_keeps_what_came(chain):
    blob = chain.tx.blobs[chain.step()]
    test_is_over = threading.Event()

    def stalled(blob, offset):
        yield blob[:300_000]
        test_is_over.wait()

    chain.tx.chunks = stalled
    done = []
    fetcher = chain.fetcher(progress=lambda task, size, total: done.append(size))
    with ThreadPoolExecutor(1) as pool:
        try:
            fetching = pool.submit(fetcher.run, chain.pointers[-1])
            eventually(lambda: done)
            fetcher.cancel()
            assert isinstance(fetching.exception(30), CancelledError)
        finally:
            test_is_over.set()
    assert not chain.store.held(NAME)
    chain.tx.chunks = honest_chunks
    assert chain.is_fetched()
    assert chain.tx.sent_bytes == len(blob)


def test_the_blobs_of_a_route_download_together(chain):
    chain.step(), chain.step(), chain.step()
    all_asked = threading.Barrier(3, timeout=30)
    chain.tx.chunks = lambda blob, offset: (all_asked.wait(), honest_chunks(blob, offset))[1]
    assert chain.is_fetched()


def test_a_record_is_read_without_its_files_and_only_once(chain):
    blob = chain.tx.blobs[chain.step()]
    pointer = chain.pointers[-1]
    fetcher = chain.fetcher()
    assert fetcher.read_record(pointer).digest == pointer.release
    assert chain.tx.sent_bytes == 0
    record = chain.tx.records.pop(pointer.record)
    fetcher.run(pointer)
    assert fetcher.fetched_bytes == len(record) + len(blob)


def test_only_the_record_of_a_bad_blob_is_called_damaged(chain):
    _, middle, _ = chain.step(), chain.step(), chain.step()
    chain.tx.blobs[middle] = bytes(len(chain.tx.blobs[middle]))
    fetcher = chain.fetcher()
    with pytest.raises(CorruptError):
        fetcher.run(chain.pointers[-1])
    assert fetcher.damaged_records == {chain.pointers[1].record}


def test_wrong_bytes_from_an_earlier_attempt_are_not_blamed_on_the_origin(chain):
    chain.step()
    chain.tx.chunks = lambda blob, offset: [blob[:5000], b"wrong", None]
    with pytest.raises(UnavailableError):
        chain.is_fetched()
    chain.tx.chunks = honest_chunks
    fetcher = chain.fetcher()
    assert chain.store.is_intact(fetcher.run(chain.pointers[-1]))
    assert not fetcher.damaged_records
