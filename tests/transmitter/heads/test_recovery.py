"""After a restore, no version means two things, and `recover` frees everyone who was ahead."""

import filecmp
import os
import shutil
import time

import pytest

from epaup import Client
from epaup.errors import TrustError
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_tx import Admin
from epaup_tx.storage import presence, restores
from epaup_tx.storage.database.sqlite import Sqlite
from tests.synthetic import weights_of
from tests.transmitter.steps import Trainer, enrol, open_repository


def put_back(copy, home):
    shutil.rmtree(home / "transmitter")
    shutil.copytree(copy / "transmitter", home / "transmitter")


@pytest.mark.parametrize("name", ["a", "not-in-the-backup"])
def test_a_publish_before_recover_takes_no_number_that_was_lost(trainer, tmp_path, name):
    trainer.step()
    with Admin() as admin:
        admin.backup(tmp_path / "backup")
    lost = trainer.step(name).version
    for _ in range(2):  # The same backup may be restored twice.
        shutil.rmtree(tmp_path / "restored", ignore_errors=True)
        shutil.copytree(tmp_path / "backup", tmp_path / "restored")
        with Trainer(tmp_path / "b", seed=1, home=tmp_path / "restored") as newcomer:
            first = newcomer.step(name).version
            assert first > lost
            lost = newcomer.step(name).version
            assert lost == first + 1


def put_back_what_differs(copy, home):
    """As rsync does."""
    for path in (copy / "transmitter").rglob("*"):
        target = home / path.relative_to(copy)
        if path.is_file() and not (target.exists() and filecmp.cmp(path, target)):
            shutil.copy2(path, target)


def put_back_the_catalog(copy, home):
    shutil.copyfile(copy / "transmitter/catalog.db", home / "transmitter/catalog.db")


@pytest.mark.parametrize("restore", [put_back, put_back_what_differs, put_back_the_catalog])
def test_a_plain_copy_of_a_home_takes_no_number_that_was_lost(tmp_path, restore):
    home = tmp_path / "home"
    with Trainer(tmp_path / "a") as trainer:
        trainer.step()
    shutil.copytree(home, tmp_path / "copy")
    with Trainer(tmp_path / "a", seed=1) as trainer:
        assert [trainer.step(name).version for name in ("a", "late")] == [2, 1]
    restore(tmp_path / "copy", home)
    shutil.rmtree(home / "published")  # As for a trainer that saw none of what was lost.
    with Trainer(tmp_path / "a", seed=2) as trainer:
        first = trainer.step().version
        assert first > 2
        assert trainer.step().version == first + 1
        assert trainer.step("late").version > 1


def test_new_modes_owners_and_links_leave_the_numbering_alone(trainer, tmp_path):
    trainer.step()
    time.sleep(0.02)  # Past a tick of the file system's clock.
    for number, path in enumerate((tmp_path / "home/transmitter/witness").iterdir()):
        path.chmod(path.stat().st_mode)
        os.chown(path, os.getuid(), os.getgid())
        (tmp_path / f"link-{number}").hardlink_to(path)
    assert trainer.step().version == 2


def test_a_write_that_is_cut_short_is_not_taken_for_a_restore(trainer, tmp_path):
    trainer.step()
    with (
        open_repository() as repository,
        pytest.raises(KeyboardInterrupt),
        restores.witnessed_writing(repository.database),
    ):
        raise KeyboardInterrupt
    assert trainer.step().version == 2
    assert len(list((tmp_path / "home/transmitter/witness").iterdir())) == 1


def test_a_receiver_that_is_ahead_shows_that_a_whole_disk_went_back(tmp_path, monkeypatch):
    monkeypatch.setattr(Sqlite, "has_witness", lambda *_: True)  # A snapshot keeps even that.
    home = tmp_path / "home"
    with Trainer(tmp_path / "a") as trainer:
        trainer.step()
    shutil.copytree(home, tmp_path / "copy")
    with Trainer(tmp_path / "a", seed=1) as trainer, open_repository() as repository:
        trainer.step()
        ahead = repository.state(["a"]).heads[0].head
    shutil.rmtree(home)
    shutil.copytree(tmp_path / "copy", home)
    with Trainer(tmp_path / "a", seed=2) as trainer, open_repository() as repository:
        batch = presence.Batch()
        batch.report("r", pb.ReportRequest(reports=[{"name": "a", "ahead": ahead}]))
        batch.write(repository.database)
        assert trainer.step().version > 2


def test_recover_frees_a_trainer_and_a_puller_that_no_one_knew_to_be_ahead(fleet, tmp_path):
    with Admin() as admin:
        invite = admin.invite("publish").invite
    far = {"home": tmp_path / "far", "invite": invite, "key": enrol(tmp_path)}
    with Trainer(tmp_path / "a", **far) as trainer, Client(tmp_path / "puller", invite) as puller:
        trainer.step()
        with Admin() as admin:
            admin.backup(tmp_path / "backup")
        for name in ("a", "a", "late"):
            trainer.step(name)
        puller.fetch("a")
        first = weights_of(puller.fetch("a@1"))
        fleet.server.stop()
        put_back(tmp_path / "backup", fleet.home)
        fleet.serve()
        for name in ("a", "late"):
            with pytest.raises(TrustError, match="recover"):
                trainer.step(name)
        with Admin() as admin:
            assert [(r.name, r.version) for r in admin.recover()] == [("a", 1)]
            assert admin.recover() == []
        assert weights_of(puller.fetch("a")) == first
        assert trainer.step().version > 3
        assert trainer.step("late").version > 1
        assert trainer.step("new").version == 1


def test_recover_does_not_bring_back_what_a_key_revoked_since_had_introduced(tmp_path):
    with Trainer(tmp_path / "a") as trainer, Admin() as admin:
        trainer.step("founds")
        with Trainer(tmp_path / "b", key=enrol(tmp_path)) as thief:
            thief.step()
        trainer.step(whole=True, canary="10%")
        admin.backup(tmp_path / "backup")
        admin.revoke_key("other", resign=False)
    put_back(tmp_path / "backup", tmp_path / "home")
    with Admin() as admin:
        assert {r.name: r.version for r in admin.recover()} == {"a": None, "founds": 1}


@pytest.mark.parametrize("then", ["serve", "recover"])
def test_a_restore_does_not_bring_back_an_invite_that_was_revoked_since(fleet, tmp_path, then):
    with Admin() as admin:
        kept, stolen = admin.invite(), admin.invite()
        admin.backup(tmp_path / "backup")
        admin.revoke_invite(stolen.id)
    fleet.server.stop()
    put_back(tmp_path / "backup", fleet.home)
    with Admin() as admin:
        if then == "serve":
            fleet.serve()
        else:
            admin.recover()
        revoked = {invite.id: invite.revoked for invite in admin.invites()}
    assert (revoked[kept.id], revoked[stolen.id]) == (False, True)
