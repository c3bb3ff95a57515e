"""What was stored in each format version opens whole, and a newer version is refused."""

import contextlib
import functools
import json
import shutil
import sqlite3
import tarfile
from pathlib import Path

import numpy as np
import pytest

from epaup import Client
from epaup.base.fingerprint import FINGERPRINT_FILE, read_fingerprint
from epaup.formats import release
from epaup.formats.safetensors import read_tensors, write_tensors
from epaup.names import digest_of
from epaup.trust.invite import decode_invite, encode_invite
from epaup_rx import Receiver
from epaup_tx import Publisher
from epaup_tx.admin import Admin
from tests.fixtures.make import save_base
from tests.fleet import Fleet, eventually
from tests.synthetic import WEIGHTS, Training, square, weights_of

ARCHIVES = sorted((Path(__file__).parents[1] / "fixtures").glob("format-*.tar.gz"))


def unpack(archive, folder):
    """A home and a store, whose keys were made for these tests alone. Gives what they hold."""
    with tarfile.open(archive) as opened:
        opened.extractall(folder, filter="tar")
    return json.loads((folder / "expected.json").read_text())


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def stored(request, tmp_path):
    return unpack(request.param, tmp_path)


def test_a_store_serves_with_no_transmitter(stored, tmp_path):
    with Receiver(home=tmp_path / "empty", store=tmp_path / "store") as receiver:
        for label in ("support@3", "support-small@2"):
            with receiver.use(label) as adapter:
                assert digest_of(weights_of(adapter.path)) == stored["weights"][label]


def test_a_home_serves_every_version_to_an_old_invite_and_carries_on(stored, tmp_path):
    has_witness = (tmp_path / "home/transmitter/witness").exists()
    fleet = Fleet(tmp_path)
    fleet.json("epaup-tx", "keys", "renew-tls")  # The stored certificate ends one day.
    fleet.json("epaup-tx", "keys", "rotate-root")
    with fleet:
        invite = decode_invite(stored["invite"], "the fixture")
        invite.address = fleet.address
        with Client(invite=encode_invite(invite)) as client:
            for label, digest in stored["weights"].items():
                assert digest_of(weights_of(client.fetch(label, tmp_path / label))) == digest
        with (
            Receiver(invite=encode_invite(invite), store=tmp_path / "store"),
            Publisher() as publisher,
        ):
            adapter = Training(square(2, 128), rank=4).save(tmp_path / "adapter")
            published = publisher.publish(adapter, "support", wait=True)
    assert published.version == published.receivers[0].version
    # A catalog with a witness notices that it was restored from this archive, and skips ahead.
    assert published.version > 4 if has_witness else published.version == 4
    assert "delta" in published.recipes


def test_every_format_has_a_fixture():
    formats = range(1, release.FORMAT + 1)
    assert [archive.name for archive in ARCHIVES] == [f"format-{n}.tar.gz" for n in formats]


def test_what_format_2_added_is_still_there(tmp_path):
    unpack(ARCHIVES[1], tmp_path)
    with Publisher(tmp_path / "home") as publisher, Admin(tmp_path / "home") as admin:
        [head] = publisher.list("support")
        assert (head.action, head.reason, head.fallback_version) == ("publish", "after step 3", 2)
        versions = publisher.versions("support")
        assert [(kept.labels, kept.ran, kept.pinned) for kept in versions] == [
            ({"step": "3"}, True, False),
            ({"step": "2"}, True, False),
            ({"step": "1"}, True, True),
        ]
        assert publisher.history("gone")[0].action == "delete"
        assert admin.gc(dry_run=True).keep == 7
        fetched = publisher.fetch("support", tmp_path / "fetched")
    weights = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32)
    samples = read_fingerprint((fetched / FINGERPRINT_FILE).read_bytes()).samples
    for sample, weight in zip(samples, weights, strict=True):
        assert list(sample.values) == weight[sample.row, list(sample.positions)].tolist()


@pytest.mark.parametrize("archive", ARCHIVES[:-1], ids=lambda archive: archive.name)
def test_an_older_release_is_unchanged_by_the_same_files_and_the_source_of_the_next(
    archive, tmp_path
):
    stored = unpack(archive, tmp_path)
    with Publisher(tmp_path / "home") as publisher:
        before = publisher.list("support-small")[0]
        folder = shutil.copytree(publisher.fetch("support-small"), tmp_path / "again")
        assert digest_of(weights_of(folder)) == stored["weights"]["support-small@2"]
        again = publisher.publish(folder, "support-small")
        assert (again.unchanged, again.version, again.digest) == (True, 2, before.digest)

        assert publisher.publish("support-small@2", "copy").digest == before.digest
        assert weights_of(publisher.fetch("copy")) == weights_of(folder)

        (folder / "adapter_config.json").chmod(0o644)
        config = json.loads((folder / "adapter_config.json").read_text())
        (folder / "adapter_config.json").write_text(json.dumps(config | {"lora_dropout": 0.1}))
        changed = publisher.publish(folder, "support-small")
        assert (changed.version, list(changed.recipes)) == (3, ["delta"])
        assert weights_of(publisher.fetch("support-small", tmp_path / "new")) == weights_of(folder)


@pytest.mark.parametrize("archive", ARCHIVES[:-1], ids=lambda archive: archive.name)
def test_a_step_from_an_older_release_reaches_an_old_store_and_a_new_one(archive, tmp_path):
    unpack(archive, tmp_path)
    folder = shutil.copytree(tmp_path / "store/adapters/support/current", tmp_path / "a")
    tensors = read_tensors(weights_of(folder))
    moved = {
        name: (values + np.float32(2e-5)).astype(values.dtype) for name, values in tensors.items()
    }
    (folder / WEIGHTS).chmod(0o644)
    (folder / WEIGHTS).write_bytes(write_tensors(moved))
    fleet = Fleet(tmp_path)
    fleet.json("epaup-tx", "keys", "renew-tls")
    with fleet, Publisher() as publisher:
        published = publisher.publish(folder, "support")
        assert list(published.recipes) == ["delta"]
        invite = fleet.json("epaup-tx", "invite")["invite"]
        fetched = {}
        for store in ("store", "empty"):
            with Client(tmp_path / f"home-of-{store}", invite) as client:
                pulled = client.pull("support", tmp_path / store)
                assert weights_of(pulled.path) == weights_of(folder)
                fetched[store] = pulled.fetched_bytes
    assert fetched["store"] < fetched["empty"] / 2


@pytest.mark.parametrize("seed", [0, 1])
def test_a_format_2_release_keeps_its_fingerprint_only_for_the_same_base(
    seed, tmp_path, monkeypatch
):
    unpack(ARCHIVES[1], tmp_path)
    monkeypatch.chdir(tmp_path)
    save_base(Path("base"), seed)
    Path("base/config.json").write_text('{"hidden_act": "silu"}')  # Which format 2 did not record.
    with Publisher(tmp_path / "home") as publisher:
        before = publisher.list("support")[0]
        folder = shutil.copytree(publisher.fetch("support"), tmp_path / "as-trained")
        (folder / FINGERPRINT_FILE).unlink()
        assert (publisher.publish(folder, "support").digest == before.digest) == (seed == 0)


def test_a_receiver_that_reads_only_format_1_goes_on_serving_and_says_why(tmp_path, monkeypatch):
    stored = unpack(ARCHIVES[0], tmp_path)
    monkeypatch.setattr(release, "check_format", functools.partial(release.check_format, newest=1))
    fleet, adapter = Fleet(tmp_path), Training(square(2, 128), rank=4).save(tmp_path / "adapter")
    fleet.json("epaup-tx", "keys", "renew-tls")
    with fleet, Receiver(store=tmp_path / "store") as receiver:
        eventually(lambda: fleet.json("epaup-tx", "status", "support-small")[0]["receivers"])
        done = fleet.tx("publish", adapter, "--name", "support-small", "--wait")
        assert done.returncode == 10
        assert "has format 3, and this epaup reads up to 1; upgrade epaup" in done.stderr
        with receiver.use("support-small") as served:
            assert digest_of(weights_of(served.path)) == stored["weights"]["support-small@2"]


def test_a_newer_store_or_catalog_is_refused(stored, tmp_path):
    (tmp_path / "store/format").write_text("99\n")
    with (
        contextlib.closing(sqlite3.connect(tmp_path / "home/transmitter/catalog.db")) as catalog,
        catalog,
    ):
        catalog.execute("UPDATE meta SET format = 99")
    fleet = Fleet(tmp_path)
    for done in (
        fleet.rx("serve", "--store", tmp_path / "store"),
        fleet.tx("serve"),
        fleet.tx("list"),
    ):
        assert done.returncode == 10
        assert "format 99" in done.stderr and "upgrade epaup" in done.stderr
