"""No slow or full storage stops a clean-up, and what is deleted cannot be read."""

import contextlib
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from epaup.errors import UnavailableError
from epaup_tx import Admin
from epaup_tx.storage import repository as repository_module
from epaup_tx.storage.blobs import FolderBlobs
from epaup_tx.storage.repository import Repository
from tests.synthetic import weights_of
from tests.transmitter.steps import Trainer, enrol


@contextlib.contextmanager
def slow_gc(monkeypatch):
    """A collection that is stuck in its first deletion until the block ends."""
    asked, answer = threading.Event(), threading.Event()
    delete = FolderBlobs.delete

    def delete_late(*arguments):
        asked.set()
        assert answer.wait(60)
        delete(*arguments)

    monkeypatch.setattr(FolderBlobs, "delete", delete_late)
    with Admin() as admin, ThreadPoolExecutor(1) as pool:
        collected = pool.submit(admin.gc, keep=2)
        try:
            assert asked.wait(30)
            yield collected
        finally:
            answer.set()


def three_versions(trainer, tmp_path):
    """Gives a copy of the first, which collection will delete."""
    trainer.step()
    first = shutil.copytree(trainer.folder, tmp_path / "first")
    for _ in range(2):
        trainer.step(whole=True)
    return first


def test_a_slow_deletion_holds_up_only_a_publish_of_the_same_bytes(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(repository_module, "_COLLECTION_SECONDS", 0)
    monkeypatch.setattr("epaup_tx.heads.session.RETRY_SECONDS", 0)
    first = three_versions(trainer, tmp_path)
    with slow_gc(monkeypatch) as collected, Admin() as admin:
        assert trainer.rollback("a").version == 2
        trainer.step(whole=True)
        assert admin.gc(grace=0, keep=20).blobs == 0  # It is left to the first collector.
        with pytest.raises(UnavailableError, match="being collected"):
            trainer.publish(first, "a")
    assert collected.result().blobs == 1
    trainer.publish(first, "a")
    assert weights_of(trainer.fetch("a")) == weights_of(first)


def test_a_commit_notices_a_deletion_that_came_after_its_check(trainer, tmp_path, monkeypatch):
    first = three_versions(trainer, tmp_path)
    check = Repository._check_stored

    def check_then_collect(*arguments):
        check(*arguments)
        monkeypatch.setattr(Repository, "_check_stored", check)
        with Admin() as admin:
            assert admin.gc(keep=2).blobs == 1

    monkeypatch.setattr(Repository, "_check_stored", check_then_collect)
    trainer.publish(first, "a")
    assert weights_of(trainer.fetch("a", tmp_path / "fetched")) == weights_of(first)


def test_no_file_keeps_a_deleted_names_labels_or_reasons(fleet, trainer, tmp_path):
    def holders():
        files = [path for path in (fleet.home / "transmitter").rglob("*") if path.is_file()]
        return [path.name for path in files if b"jane-roe" in path.read_bytes()]

    with Trainer(tmp_path / "b", seed=1, key=enrol(tmp_path)) as other:
        for publisher in (other, trainer):
            publisher.step(labels={"customer": "jane-roe"}, reason="jane-roe complained")
    assert holders()
    trainer.delete("a")
    assert holders() == []


@pytest.fixture
def small_disk(tmp_path):
    (home := tmp_path / "home").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m,mode=700", "tmpfs", home]
    if os.geteuid() or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield home
    subprocess.run(["umount", "--lazy", home], check=True)


@pytest.mark.parametrize("published_here", [True, False])
def test_a_full_disk_can_be_rolled_back_and_cleaned_up(small_disk, tmp_path, published_here):
    def fill():
        with contextlib.suppress(OSError), (small_disk / "filler").open("ab", 0) as filler:
            while filler.write(bytes(4096)):
                pass
        assert shutil.disk_usage(small_disk).free == 0

    with Trainer(tmp_path / "a") as trainer:
        for _ in range(6):
            trainer.step(whole=True)
    enrol(tmp_path)
    if not published_here:
        shutil.rmtree(small_disk / "published")
    fill()
    with Trainer(tmp_path / "a") as trainer, Admin() as admin:
        assert trainer.rollback("a").version == 5
        fill()
        admin.revoke_key("other", resign=False)
        fill()
        assert admin.gc(keep=2).blobs == 3
        fill()
        trainer.delete("a")
        assert not any((small_disk / "transmitter/blobs/a").iterdir())
