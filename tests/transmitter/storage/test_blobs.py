import random
import time

import pytest

from epaup.errors import InputError, NotFoundError
from epaup.system import disk
from epaup_tx.storage.blobs import claim

ONE, TWO = "1" * 64, "2" * 64


@pytest.fixture
def blobs(home):
    return home.open_blobs()


def put(blobs, name, blob, data):
    with disk.scratch_folder(blobs.uploads()) as scratch:
        (scratch / "file").write_bytes(data)
        blobs.put(name, blob, scratch / "file")


@pytest.mark.parametrize("size", [0, 1, 600_000, 17 << 20])
def test_a_blob_reads_back_from_any_offset(blobs, size):
    put(blobs, "support", ONE, data := random.Random(size).randbytes(size))
    for offset in {0, 1, size // 2, size, size + 5}:
        assert b"".join(blobs.read("support", ONE, offset)) == data[offset:]


def test_a_missing_blob_is_not_found(blobs):
    put(blobs, "support", ONE, b"x")
    for name, blob, offset in [("support", TWO, 0), ("support", TWO, 7), ("other", ONE, 0)]:
        assert blobs.find(name, [blob]) == {}
        with pytest.raises(NotFoundError):
            list(blobs.read(name, blob, offset))


def test_a_listing_has_only_that_names_blobs(blobs):
    put(blobs, "team", ONE, b"abc")
    put(blobs, "team", "notes.txt", b"not ours")
    put(blobs, "team-2", TWO, b"de")
    assert blobs.names() == ["team", "team-2"]
    ((blob, (size, stored_at)),) = blobs.listing("team").items()
    assert (blob, size) == (ONE, 3) and abs(stored_at - time.time()) < 600
    assert blobs.listing("tea") == {}
    assert blobs.find("team", [ONE, TWO]) == {ONE: (3, pytest.approx(stored_at, abs=1))}


def test_storing_again_mends_a_blob_and_deleting_twice_is_harmless(blobs):
    put(blobs, "support", ONE, b"damaged")
    put(blobs, "support", ONE, b"whole")
    assert b"".join(blobs.read("support", ONE, 0)) == b"whole"
    blobs.delete("support", ONE)
    blobs.delete("support", ONE)
    assert blobs.find("support", [ONE]) == {}


def test_a_store_is_never_two_fleets(blobs, repository):
    claim(blobs, repository.fleet())
    with pytest.raises(InputError, match="another fleet"):
        claim(blobs, "f" * 64)
    assert blobs.owner() == repository.fleet()
