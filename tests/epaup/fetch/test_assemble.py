"""A reader that is several versions behind, over real gRPC."""

import contextlib
import itertools
import random

import pytest

from epaup import Client
from epaup.errors import CorruptError, UnavailableError
from epaup.formats.release import blob_id
from epaup.store import Store
from epaup_proto.v1.release_pb2 import Record
from tests.simulator import NAME, Simulator, honest_chunks
from tests.synthetic import Training, square, weights_of


class Chain:
    def __init__(self, folder):
        self.tx, self.pointers = Simulator(folder), []
        self.versions = itertools.count(1)
        self.client = Client(invite=self.tx.invite)
        self.folder, self.training = folder, Training(square(10, 4096), rank=16)

    def step(self):
        adapter = self.training.step(1e-6).save(self.folder / "adapter")
        version = next(self.versions)
        self.pointers.append(self.tx.add(adapter, version, *self.pointers[-1:]))
        self.tx.offer(self.tx.head(version, self.pointers[-1]))
        return blob_id(Record.FromString(self.tx.records[self.pointers[-1].record]).recipes[0])

    def roll_back(self):
        """The next step is then a sibling of the last."""
        self.pointers.pop()

    def is_fetched(self):
        fetched = self.client.fetch(NAME, self.folder / "store")
        return weights_of(fetched) == weights_of(self.folder / "adapter")

    def cut_after(self, size):
        def chunks(blob, offset):
            yield from honest_chunks(blob[: offset + size], offset)
            yield from [None] if offset + size < len(blob) else []

        self.tx.chunks = chunks


@pytest.fixture
def chain(tmp_path):
    made = Chain(tmp_path)
    with contextlib.closing(made.tx), made.client:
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
    assert chain.tx.sent_bytes == sum(map(len, chain.tx.blobs.values()))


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
    assert chain.tx.sent_bytes == sum(len(chain.tx.blobs[blob]) for blob in (full, first, last))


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
