"""Damage is told by a backup, and mended by a publish, with no receiver to complain."""

import os
import shutil

import pytest

from epaup.errors import CorruptError
from epaup_tx import Admin, Publisher
from epaup_tx.fleet import backup as backups
from epaup_tx.storage import damage, repository
from tests.synthetic import weights_of
from tests.transmitter.steps import Trainer, blob_path

pytestmark = pytest.mark.usefixtures("apart")


def lose(path):
    path.unlink()


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-1])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


def rot(path):
    """As a disk does it, with no trace in the file's size or time."""
    before = path.stat()
    flip_a_bit(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("spoil", [lose, cut_short, rot])
def test_publishing_the_same_again_mends_it_and_then_a_backup_works(trainer, tmp_path, spoil):
    for _ in range(3):
        trainer.step()
    spoil(blob_path(2))
    assert list(trainer.again().recipes) == ["full"]
    assert weights_of(trainer.fetch("a")) == trainer.contents[3]
    with Admin() as admin:
        admin.backup(tmp_path / "backup")
    with Publisher(tmp_path / "backup") as restored:
        assert weights_of(restored.fetch("a")) == trainer.contents[3]


@pytest.mark.parametrize("spoil", [lose, cut_short, flip_a_bit])
def test_no_delta_is_built_on_damage(trainer, spoil):
    trainer.step()
    assert list(trainer.step().recipes) == ["delta"]
    spoil(blob_path(1))
    assert list(trainer.step().recipes) == ["full"]
    assert weights_of(trainer.fetch("a")) == trainer.contents[3]


def test_a_server_builds_on_no_blob_that_was_written_to(fleet, trainer):
    trainer.step()
    trainer.step()
    flip_a_bit(blob_path(2))
    assert list(trainer.step().recipes) == ["full"]
    assert weights_of(trainer.fetch("a")) == trainer.contents[3]


def test_a_new_process_builds_on_no_rot(trainer, tmp_path):
    trainer.step()
    rot(blob_path(1))
    with Trainer(tmp_path / "later") as later:
        assert list(later.step(rate=2e-5).recipes) == ["full"]


def test_the_steps_of_a_run_read_a_blob_only_once_it_has_lain_unread(trainer, monkeypatch):
    trainer.step()
    rot(blob_path(1))
    assert list(trainer.step().recipes) == ["delta"]
    monkeypatch.setattr(damage, "_TRUSTED_SECONDS", 0)
    assert list(trainer.step().recipes) == ["full"]
    assert list(trainer.step().recipes) == ["delta"]


def test_a_route_that_is_too_slow_to_read_is_judged_by_its_sizes(trainer, monkeypatch):
    monkeypatch.setattr(repository, "_VERIFY_SECONDS", -1)
    trainer.step()
    assert trainer.again().unchanged
    cut_short(blob_path(1))
    assert list(trainer.again().recipes) == ["full"]


@pytest.mark.parametrize("spoil", [lose, cut_short, rot])
def test_a_backup_fails_on_damage_and_the_next_publish_does_not_build_on_it(
    trainer, tmp_path, spoil
):
    trainer.step()
    trainer.step()
    spoil(blob_path(1))
    with Admin() as admin:
        for _ in range(2):
            with pytest.raises(CorruptError, match="a@2 are missing or wrong"):
                admin.backup(tmp_path / "backup")
    assert not (tmp_path / "backup").exists()
    assert list(trainer.step().recipes) == ["full"]


def test_damage_to_an_old_version_fails_a_backup_unless_it_is_allowed(trainer, tmp_path, caplog):
    trainer.step()
    trainer.step(whole=True)
    lose(blob_path(1))
    with Admin() as admin:
        for _ in range(2):
            with pytest.raises(CorruptError, match="--allow-damage"):
                admin.backup(tmp_path / "backup")
        admin.backup(tmp_path / "backup", allow_damage=True)
    assert "the backup lacks a@1," in caplog.text


def test_what_is_collected_during_a_backup_is_not_damage(trainer, tmp_path, monkeypatch):
    trainer.step()
    trainer.step(whole=True)
    trainer.step(whole=True)
    trainer.step(whole=True)
    copy_blobs = backups.copy_blobs

    def collect_first(*arguments):
        admin.gc(keep=2, grace=0)
        return copy_blobs(*arguments)

    monkeypatch.setattr(backups, "copy_blobs", collect_first)
    with Admin() as admin:
        admin.backup(tmp_path / "backup")
    assert 1 not in trainer.kept()
    with Publisher(tmp_path / "backup") as restored:
        assert sorted(version.version for version in restored.versions("a")) == trainer.kept()
        assert weights_of(restored.fetch("a")) == trainer.contents[4]


def test_what_is_collected_and_published_again_during_a_backup_is_not_damage(
    trainer, tmp_path, monkeypatch
):
    trainer.step()
    first = shutil.copytree(trainer.folder, tmp_path / "first")
    for _ in range(2):
        trainer.step(whole=True)
    copy_blobs = backups.copy_blobs

    def collect_and_bring_back(*arguments):
        monkeypatch.setattr(backups, "copy_blobs", copy_blobs)
        admin.gc(keep=2, grace=0)
        lost = copy_blobs(*arguments)
        assert len(lost) == 1
        trainer.publish(first, "a", labels={"best": "yes"})
        return lost

    monkeypatch.setattr(backups, "copy_blobs", collect_and_bring_back)
    with Admin() as admin:
        admin.backup(tmp_path / "backup")
    with Publisher(tmp_path / "backup") as restored:
        assert weights_of(restored.fetch("a")) == weights_of(first)


def test_a_blob_that_is_stored_again_mends_the_old_version_too(trainer):
    trainer.step()
    lose(blob_path(1))
    assert trainer.again().version == 2
    assert trainer.rollback("a", to=1).version == 1
    assert weights_of(trainer.fetch("a")) == trainer.contents[1]
