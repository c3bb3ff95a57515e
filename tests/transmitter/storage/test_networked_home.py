"""A home on a network file system. The table of mounts is a stand-in, and the disk is local."""

import contextlib
import fcntl
import os
import sqlite3

import pytest

from epaup.system import disk
from epaup_tx import Admin
from tests.synthetic import weights_of
from tests.transmitter.steps import Trainer


@pytest.fixture
def mount(tmp_path, monkeypatch):
    table = tmp_path / "mounts"
    table.write_text("/dev/sda1 / ext4 rw 0 0\n")
    monkeypatch.setattr(disk, "_MOUNTS", table)

    def add(folder, kind):
        place = str(folder.resolve()).replace(" ", "\\040")
        table.write_text(f"{table.read_text()}server:/export {place} {kind} rw 0 0\n")

    return add


def journal_mode(home):
    with contextlib.closing(sqlite3.connect(home / "transmitter/catalog.db")) as catalog:
        return catalog.execute("PRAGMA journal_mode").fetchone()[0]


def test_the_nearest_and_latest_mount_counts(mount, tmp_path):
    mount(tmp_path / "my home", "autofs")
    mount(tmp_path / "my home", "nfs4")
    mount(tmp_path / "my home/scratch", "xfs")
    (tmp_path / "link").symlink_to("my home")
    assert disk.is_networked(tmp_path / "link/epaup")
    assert not disk.is_networked(tmp_path / "my home/scratch/epaup")
    assert not disk.is_networked(tmp_path / "my home 2")


def test_its_catalog_needs_no_shared_memory_even_if_it_once_did(mount, tmp_path):
    with Trainer(tmp_path / "a") as trainer:
        trainer.step()
    assert journal_mode(tmp_path / "home") == "wal"
    mount(tmp_path, "nfs4")
    with Trainer(tmp_path / "a", seed=1) as trainer, Admin() as admin:
        for _ in range(3):
            trainer.step(whole=True)
        assert admin.gc(keep=2).releases
        admin.backup(tmp_path / "backup")
        assert weights_of(trainer.fetch("a")) == trainer.contents[4]
    assert journal_mode(tmp_path / "home") != "wal"


def test_another_machines_upload_is_not_swept_for_want_of_a_lock(mount, tmp_path, trainer):
    mount(tmp_path, "nfs4")
    trainer.step()
    theirs = disk.make_folder(tmp_path / "home/transmitter/blobs/.uploads/.partial-theirs")
    with Admin() as admin:
        admin.gc()
    assert theirs.exists()


def test_a_file_is_locked_while_open_for_writing_as_nfs_demands(tmp_path, monkeypatch):
    modes = []
    monkeypatch.setattr(fcntl, "flock", lambda fd, _: modes.append(fcntl.fcntl(fd, fcntl.F_GETFL)))
    (tmp_path / "serving").touch()
    with disk.lock(tmp_path / "serving"):
        assert modes[0] & os.O_ACCMODE == os.O_RDWR
