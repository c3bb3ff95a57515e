"""The transmitter rebuilds whole copies, so that routes stay short and old deltas can go."""

import contextlib
import random

import numpy as np
import pytest
from blake3 import blake3

from epaup import Client
from epaup.errors import CorruptError
from epaup.formats.whole_copy import Unpacker, largest_size, pack_files
from epaup.transport.connection import Connection
from epaup.trust.invite import home_invite
from epaup_proto.v1.release_pb2 import File, Manifest
from epaup_tx import Admin, Publisher
from epaup_tx.storage.catalog import reading
from epaup_tx.storage.presence import records_being_fetched
from tests.fleet import eventually
from tests.synthetic import weights_of
from tests.transmitter.steps import open_repository, pointer_of

pytestmark = pytest.mark.usefixtures("apart")


def copied(trainer):
    """The versions that have a whole copy, each with its file."""
    with open_repository() as repository:
        pointers = [pointer_of(repository, version) for version in trainer.kept()]
        paths = {p.version: repository.blobs.path("a", p.release) for p in pointers}
    return {version: path for version, path in paths.items() if path.exists()}


def collect(keep=20, **options):
    with Admin() as admin:
        return admin.gc(keep=keep, **options)


def steps(trainer, count):
    return [trainer.step(rate=1e-4) for _ in range(count)]


def assert_all_can_be_had(trainer, folder):
    for version in trainer.kept():
        fetched = trainer.fetch(f"a@{version}", folder / str(version))
        assert weights_of(fetched) == trainer.contents[version]


def test_the_disk_holds_the_kept_deltas_and_two_copies(trainer, tmp_path):
    published = []
    for _ in range(4):
        published += steps(trainer, 4)
        planned = collect(3, dry_run=True)
        assert collect(3).versions == planned.versions
        assert_all_can_be_had(trainer, tmp_path / str(len(published)))
    assert all(list(later.recipes) == ["delta"] for later in published[1:])
    assert list(copied(trainer)) == [trainer.kept()[0], 16]
    stored = sum(path.stat().st_size for path in copied(trainer)[16].parent.iterdir())
    kept_deltas = sum(later.recipes["delta"] for later in published[-3:])
    assert stored < kept_deltas + 2.5 * published[0].size_bytes


def test_a_late_joiner_asks_once_and_gets_the_newest_copy(fleet, trainer, tmp_path, monkeypatch):
    size = steps(trainer, 6)[-1].size_bytes
    eventually(lambda: list(copied(trainer)) == [6])
    calls, route = [], Connection.route
    monkeypatch.setattr(Connection, "route", lambda *given: calls.append(1) or route(*given))
    with Client() as client:
        pulled = client.pull("a", tmp_path / "late")
        assert weights_of(pulled.path) == trainer.contents[6] and pulled.fetched_bytes < size
        assert client.pull("a@3", tmp_path / "other").version == 3
        assert len(calls) == 2
        assert client.pull("a@5", tmp_path / "other").fetched_bytes < 0.75 * size


def test_a_copy_stays_while_it_is_being_fetched(fleet, trainer):
    def is_held():
        with reading(repository.database) as catalog:
            return records_being_fetched(catalog.connection, "a")

    steps(trainer, 4)
    collect()
    connection = Connection(lambda: home_invite(fleet.home))
    with contextlib.closing(connection), open_repository() as repository:
        with connection.hold("a", pointer_of(repository, 4).record):
            eventually(is_held)
            steps(trainer, 8)
            collect(2)
            assert 4 in copied(trainer)
        eventually(lambda: not is_held())
    collect(2)
    assert 4 not in trainer.kept()


def test_a_damaged_copy_is_refused_and_the_deltas_serve(trainer, tmp_path):
    steps(trainer, 4)
    collect()
    data = bytearray(copied(trainer)[4].read_bytes())
    data[-9] ^= 1
    copied(trainer)[4].write_bytes(data)
    assert weights_of(trainer.fetch("a", tmp_path / "late")) == trainer.contents[4]
    assert list(trainer.again().recipes) == ["full"]


def test_copies_are_backed_up_outlive_new_labels_and_go_with_their_name(trainer, tmp_path):
    steps(trainer, 8)
    for label in range(4):
        assert "full" not in trainer.again(labels={"step": label}).recipes
        collect(2)
    assert trainer.kept() == [11, 12]
    with Admin() as admin:
        admin.backup(tmp_path / "backup")
    with Publisher(tmp_path / "backup") as restored:
        assert weights_of(restored.fetch("a")) == trainer.contents[8]
    folder = copied(trainer)[12].parent
    trainer.delete("a")
    assert not list(folder.iterdir())


def test_an_export_takes_a_copy_and_then_adds_deltas(trainer, tmp_path):
    for round, count in enumerate([8, 1]):
        size = steps(trainer, count)[-1].size_bytes
        collect(2)
        with Admin() as admin:
            added = trainer.export(tmp_path / "export").added_bytes
            invite = admin.invite().invite
        with Client(invite=invite, from_=tmp_path / "export") as client:
            fetched = client.fetch("a", tmp_path / f"store-{round}")
        assert weights_of(fetched) == trainer.contents[8 + round]
    assert added < 0.75 * size


def packed(folder, **files):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    listed = [File(name=n, size=len(d), blake3=blake3(d).hexdigest()) for n, d in files.items()]
    manifest = Manifest(files=listed)
    return manifest, b"".join(pack_files(manifest, folder))


@pytest.mark.parametrize(("width", "share"), [(2, 0.76), (4, 0.88)])
def test_any_files_come_back_from_any_chunks_and_floats_are_smaller(tmp_path, width, share):
    draw = np.random.default_rng(width)
    floats = (
        draw.normal(0, 0.02, 700_000).astype("<f4").view(f"<u{width}")[4 // width - 1 :: 4 // width]
    )
    files = {"empty": b"", "floats": floats.tobytes(), "noise": draw.bytes(4096), "odd": b"abc"}
    manifest, blob = packed(tmp_path, **files)
    assert len(blob) < share * largest_size(manifest)
    unpacker, found = Unpacker(manifest), dict.fromkeys(files, b"")
    while blob:
        size = int(draw.choice([1, 7, 300_000]))
        for file, offset, block in unpacker.blocks(blob[:size]):
            assert offset == len(found[file.name])
            found[file.name] += block
        blob = blob[size:]
    unpacker.finish()
    assert found == files


def test_a_copy_that_was_changed_gives_the_signed_files_or_an_error(tmp_path):
    data = np.array([1.5, 1e30, -1e30, *[2.5] * 201], "<f4").tobytes()
    manifest, blob = packed(tmp_path, floats=data)
    assert blob[0] and blob[1]
    draw, refused = random.Random(0), 0
    changed = [
        blob[:at] + bytes([blob[at] ^ draw.randrange(1, 256)]) + blob[at + 1 :]
        for at in range(len(blob))
    ]
    for wrong in [*changed, blob[:-1], blob + b"\0"]:
        unpacker = Unpacker(manifest)
        try:
            found = b"".join(bytes(block) for _, _, block in unpacker.blocks(wrong))
            unpacker.finish()
        except CorruptError:
            refused += 1
        else:
            assert found == data
    assert refused > 0.9 * len(blob)
