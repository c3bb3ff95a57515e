"""Nothing is deleted that someone needs, and nothing grows without bound."""

import contextlib
import os
import time

from epaup.transport.connection import Connection
from epaup.trust.invite import home_invite
from epaup_tx import Admin
from epaup_tx.storage.blobs import ABANDONED_SECONDS, FolderBlobs
from epaup_tx.storage.catalog import reading, writing
from epaup_tx.storage.presence import records_in_use
from epaup_tx.storage.retention import COLLECT_AFTER_HEADS
from tests.fleet import Fleet, eventually
from tests.synthetic import weights_of
from tests.transmitter.steps import open_repository, pointer_of, report


def steps(trainer, count):
    for _ in range(count):
        trainer.step(whole=True)


def keep(count):
    with open_repository() as repository, writing(repository.database) as catalog:
        catalog.set_keep(count)


def test_a_plain_gc_keeps_what_the_server_was_told_to_keep(trainer, tmp_path):
    with Fleet(tmp_path, "--keep", "1000"):
        pass
    steps(trainer, 23)
    with Admin() as admin:
        assert (admin.gc().keep, len(trainer.kept())) == (1000, 23)
        assert admin.gc(keep=22).versions == ["a@1"]
        assert admin.gc().keep == 1000


def test_a_dry_run_says_what_gc_then_does(trainer, tmp_path):
    steps(trainer, 4)
    with Admin() as admin:
        planned = admin.gc(keep=2, dry_run=True)
        said = Fleet(tmp_path).tx("gc", "--keep", "2", "--dry-run").stdout
        assert "would delete 2 releases" in said and "a@2" in said
        assert weights_of(trainer.fetch("a@1")) == trainer.contents[1]
        assert admin.gc(keep=2) == planned and planned.blobs == 2


def test_departed_receivers_keep_only_their_last_few_fetches(trainer):
    for version in range(1, 11):
        trainer.step(whole=True)
        report(runs=version, receiver=f"ran {version}")
        if version <= 6:
            report(fetches=version, receiver=f"was fetching {version}")
    with Admin() as admin:
        admin.gc(keep=2)
    assert trainer.kept() == [3, 4, 5, 6, 9, 10]


def test_a_pull_keeps_its_version_while_it_runs(fleet, trainer):
    def in_use():
        with reading(repository.database) as catalog:
            return records_in_use(catalog.connection, "a")

    trainer.step()
    connection = Connection(lambda: home_invite(fleet.home))
    with contextlib.closing(connection), open_repository() as repository, Admin() as admin:
        with connection.hold("a", pointer_of(repository, 1).record):
            eventually(in_use)
            steps(trainer, 3)
            assert admin.gc(keep=2).versions == ["a@2"]
        eventually(lambda: not in_use())
        assert admin.gc(keep=2).versions == ["a@1"]


def test_publishing_with_no_server_collects_and_a_server_collects_the_rest(trainer, tmp_path):
    trainer.step()
    keep(2)
    steps(trainer, COLLECT_AFTER_HEADS + 1)
    assert trainer.kept() == [19, 20, 21, 22]
    with Fleet(tmp_path):
        eventually(lambda: trainer.kept() == [21, 22], 20)
        # Fast publishing does not have to wait for the next half minute.
        steps(trainer, COLLECT_AFTER_HEADS)
        eventually(lambda: trainer.kept() == [41, 42], 10)


def test_a_shared_folder_is_swept_by_age_since_locks_do_not_cross_machines(tmp_path):
    blobs = FolderBlobs(tmp_path / "blobs", is_shared=True)
    # Unlocked, as another machine's upload looks from here.
    for name in ("busy", "dead"):
        (blobs.uploads() / f".partial-{name}").mkdir()
        (blobs.uploads() / f".partial-{name}/blob").write_bytes(b"x")
    long_ago = time.time() - ABANDONED_SECONDS - 1
    for path in (".partial-busy", ".partial-dead", ".partial-dead/blob"):
        os.utime(blobs.uploads() / path, (long_ago, long_ago))
    blobs.sweep()
    blobs.set_owner("f" * 64)
    assert [path.name for path in blobs.uploads().iterdir()] == [".partial-busy"]
