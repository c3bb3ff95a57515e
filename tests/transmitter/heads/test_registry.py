"""Labels, reasons, pins, copies and deletion."""

import json
import tarfile
from pathlib import Path

import pytest

from epaup.errors import ConflictError, InputError, NotFoundError, TrustError
from epaup.limits import LIMITS
from epaup.names import digest_of
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_rx import Receiver
from epaup_tx import Admin, Budget, Publisher
from tests.fleet import Fleet, eventually
from tests.synthetic import WEIGHTS, weights_of
from tests.transmitter.steps import open_repository


def test_the_history_has_actions_reasons_and_the_labels_of_collected_versions(trainer, tmp_path):
    for step in (10, 20, 30):
        trainer.step(whole=True, labels={"step": step})
    trainer.step(whole=True, labels={"step": 40}, canary="10%", reason="a trial")
    assert trainer.status("a")[0].canary_labels == {"step": "40"}
    trainer.promote("a")
    fleet = Fleet(tmp_path)
    assert "version 3 (step=30)" in fleet.tx("rollback", "a", "--reason", "it swears").stdout
    trainer.retire("a")
    with Admin() as admin:
        assert "a@1" in admin.gc(keep=2).versions
    assert [(h.action, h.labels.get("step"), h.reason) for h in trainer.history("a")] == [
        ("retire", None, ""),
        ("rollback", "30", "it swears"),
        ("promote", "40", ""),
        ("canary", "30", "a trial"),
        ("publish", "30", ""),
        ("publish", "20", ""),
        ("publish", "10", ""),
    ]
    row = fleet.tx("history", "a").stdout.splitlines()[2]
    assert "rollback" in row and "step=30" in row and "it swears" in row


def test_the_same_content_with_new_labels_is_a_new_version_over_the_same_blobs(fleet, trainer):
    with Receiver() as receiver:
        first = trainer.step(labels={"step": 0}, wait=True)
        assert trainer.again().unchanged and trainer.again(labels={"step": "0"}).unchanged
        second = trainer.again(labels={"step": 1}, wait=True)
        assert 0 < second.wire_bytes < min(second.recipes.values())
        assert (second.version, second.digest, second.unchanged) == (2, first.digest, False)
        assert len(list((fleet.home / "transmitter/blobs/a").iterdir())) == 1
        with receiver.use("a") as lease:
            assert (lease.version, lease.labels) == (2, {"step": "1"})
        assert list(trainer.step(labels={"step": 2}, wait=True).recipes) == ["delta"]
    assert weights_of(trainer.fetch("a")) == trainer.contents[3]


def test_a_pinned_version_outlives_collection_until_it_is_unpinned(trainer, tmp_path):
    trainer.step(whole=True)
    fleet = Fleet(tmp_path)
    fleet.json("epaup-tx", "pin", "a@1")
    for _ in range(4):
        trainer.step(whole=True)
    with Admin() as admin:
        admin.gc(keep=2)
        assert trainer.kept() == [1, 4, 5]
        assert "pinned" in fleet.tx("versions", "a").stdout.splitlines()[-1]
        assert weights_of(trainer.fetch("a@1")) == trainer.contents[1]
        trainer.unpin("a@1")
        assert admin.gc(keep=2).versions == ["a@1"]
    with pytest.raises(NotFoundError, match="collected"):
        trainer.pin("a@1")
    with pytest.raises(InputError, match="NAME@3"):
        trainer.pin("a")


def test_a_copy_keeps_its_digest_and_labels_and_travels_as_a_delta(trainer):
    first = trainer.step("staging", labels={"step": 1})
    second = trainer.step("staging", labels={"step": 2})
    trainer.step("staging")
    assert trainer.publish("staging@1", "prod").digest == first.digest
    copy = trainer.publish("staging@2", "prod", labels={"by": "ci"}, canary="10%")
    assert (copy.digest, list(copy.recipes)) == (second.digest, ["delta"])
    head = trainer.head("prod")
    assert (head.canary_labels, head.reason) == ({"by": "ci", "step": "2"}, "copied from staging@2")
    expected = weights_of(trainer.fetch("staging@2"))
    trainer.delete("staging")
    assert weights_of(trainer.fetch("prod@2")) == expected
    with pytest.raises(InputError, match="--name"):
        trainer.publish("prod@1")
    with pytest.raises(InputError, match="as it is"):
        trainer.publish("prod@1", "b", budget=Budget(rank=2))
    with pytest.raises(NotFoundError, match="never published"):
        trainer.publish("prod@9", "b")


def test_a_format_1_release_is_copied_with_its_digest(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "fixtures/format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="tar")
    expected = json.loads((tmp_path / "expected.json").read_text())["weights"]
    with Publisher() as publisher:
        for number, (label, weights) in enumerate(expected.items()):
            copy = publisher.publish(label, f"copy-{number}", labels={"from": label})
            assert copy.digest == publisher.pull(label).digest
            assert digest_of(weights_of(publisher.fetch(copy.name))) == weights


def test_delete_erases_the_weights_everywhere_and_an_old_head_stays_old(fleet, trainer):
    with Receiver() as receiver, open_repository() as repository:
        trainer.step(wait=True)
        old = repository.state(["a"]).heads[0].head
        trainer.step(wait=True)
        trainer.pin("a@1")
        assert "--yes" in fleet.tx("delete", "a").stderr
        assert "deleted, on 1 receiver" in fleet.tx("delete", "a", "--yes", "--wait").stdout
        assert list(fleet.home.glob("transmitter/blobs/a/*")) == []
        eventually(lambda: not list(fleet.home.rglob(WEIGHTS)))
        assert trainer.list() == trainer.status() == [] and receiver.live() == {}
        with pytest.raises(NotFoundError):
            trainer.rollback("a")
        deletion = repository.state(["a"], with_deleted=True).heads[0].head
        for previous, error in (("", ConflictError), (digest_of(deletion.payload), TrustError)):
            with pytest.raises(error):
                repository.commit(pb.CommitRequest(name="a", previous=previous, head=old))
        assert trainer.step(wait=True).version == 4


def test_a_deleted_name_frees_its_place(trainer, monkeypatch):
    monkeypatch.setitem(vars(LIMITS), "names", 1)
    trainer.step("a")
    with pytest.raises(InputError, match="epaup-tx delete"):
        trainer.step("b")
    trainer.retire("a")
    trainer.step("b")
    trainer.retire("b")
    with pytest.raises(InputError, match="retired names"):
        trainer.step("c")
    trainer.delete("a")
    assert trainer.step("c").version == 1
