"""Each head says all that its name's history has undone."""

import random
from pathlib import Path

import pytest

from epaup.errors import NotFoundError
from epaup.fetch import pull
from epaup.limits import LIMITS
from epaup.trust.rules import TrustedHead
from epaup_proto.v1.release_pb2 import Pointer
from epaup_proto.v1.trust_pb2 import Action, Head
from epaup_tx import Admin
from epaup_tx.heads import next_head
from epaup_tx.storage import catalog, migration, schema
from epaup_tx.storage.catalog import writing
from epaup_tx.storage.withdrawals import Withdrawals
from tests.transmitter.steps import Trainer, enrol, open_repository


def newest(name="a"):
    with open_repository() as repository:
        envelope = repository.history(name, 1).heads[0].head
    return TrustedHead(Head.FromString(envelope.payload), envelope, "")


def withdrawn(versions, name="a"):
    return list(filter(newest(name).withdraws, versions))


def sign_as_format_2(patch):
    """Its publishers carried nothing forward."""

    class Nothing(Withdrawals):
        def after(self, previous, head):
            return Withdrawals()

    patch.setattr(next_head, "Withdrawals", Nothing)


def test_a_rollback_is_remembered_until_another_returns_to_the_version(trainer):
    for _ in range(3):
        trainer.step()
    trainer.rollback("a", to=1)
    trainer.step()
    assert withdrawn([1, 2, 3, 5]) == [2, 3]
    with pytest.raises(NotFoundError, match="rolled back"):
        trainer.fetch("a@3")
    trainer.rollback("a", to=3)
    assert withdrawn([1, 2, 3, 5]) == [2, 5]
    assert trainer.pull("a@3").version == 3


def test_a_canary_is_withdrawn_when_the_stable_version_takes_its_place(trainer):
    trainer.step()
    trainer.step(canary="10%")
    trainer.promote("a")
    assert not newest().body.withdrawn
    trainer.step(canary="10%")
    trainer.rollback("a")
    trainer.step(canary="10%")
    assert trainer.publish("a@2", "a").version == 2
    assert withdrawn([1, 2, 4, 6]) == [4, 6]


@pytest.mark.parametrize("lifetime", [None, "9h"])
def test_a_canarys_expiry_ends_with_it(trainer, lifetime):
    trainer.step(expires=lifetime)
    trainer.step(canary="10%", expires="1h")
    trainer.again(canary="20%", expires="1h")
    trainer.rollback("a")
    body = newest().body
    assert max(0, round((body.expires_at - body.signed_at) / 3600)) == (9 if lifetime else 0)


def test_a_deletion_outlasts_the_names_reuse_and_a_pull_erases_the_old_weights(trainer, tmp_path):
    trainer.step()
    old = Path(str(trainer.fetch("a", tmp_path / "store")))
    trainer.delete("a")
    for _ in range(2):
        trainer.step()
        trainer.fetch("a", tmp_path / "elsewhere")
    assert [newest().has_deleted(version) for version in (1, 3, 4)] == [True, False, False]
    pull._recent.clear()  # As if that program had ended.
    with pytest.raises(NotFoundError, match="deleted"):
        trainer.fetch("a@1", tmp_path / "store")
    assert not old.exists()


def test_a_retirement_covers_what_no_rollback_has_brought_back(trainer):
    trainer.step()
    trainer.step()
    trainer.retire("a")
    trainer.step()
    assert newest().body.retired_at == 3
    trainer.rollback("a", to=2)
    assert newest().body.retired_at == 2


@pytest.mark.parametrize("resign", [False, True])
def test_a_revoked_key_cannot_have_a_rollback_forgotten(trainer, tmp_path, monkeypatch, resign):
    trainer.step()
    trainer.step()
    trainer.rollback("a")
    with Trainer(tmp_path / "b", seed=1, key=enrol(tmp_path)) as thief, Admin() as admin:
        with monkeypatch.context() as patch:
            sign_as_format_2(patch)
            thief.step(canary="10%")
        assert not withdrawn([2])
        admin.revoke_key("other", resign=resign)
    assert withdrawn([1, 2, 4]) == ([2] if resign else [2, 4])


def test_a_format_2_history_reaches_the_next_head(trainer, monkeypatch):
    with monkeypatch.context() as patch:
        sign_as_format_2(patch)
        trainer.step()
        trainer.delete("a")
        trainer.step()
        trainer.step()
        trainer.rollback("a")
        trainer.step()
    with open_repository() as repository, writing(repository.database) as catalog:
        catalog.connection.execute(schema.names.update().values(undone=b""))
        migration._note_withdrawals(catalog, "a")
    assert not withdrawn([1, 4])
    trainer.step()
    assert withdrawn([1, 3, 4, 6, 7]) == [1, 4]
    assert newest().has_deleted(1)


def test_a_long_list_is_shortened_around_the_versions_that_are_kept(trainer, monkeypatch):
    monkeypatch.setattr(catalog, "FEW_SPANS", 2)
    for turn in range(6):
        good = trainer.step(whole=True).version
        if turn == 2:
            trainer.pin(f"a@{good}")
        trainer.step(whole=True)
        trainer.rollback("a")
    with Admin() as admin:
        admin.gc(keep=2)
    trainer.step()
    spans = [(span.first, span.last) for span in newest().body.withdrawn]
    assert spans == [(2, 5), (8, 11), (14, 14), (17, 17)]


@pytest.mark.parametrize("seed", range(20))
def test_the_list_is_what_a_set_of_versions_would_say(seed):
    chance = random.Random(seed)
    withdrawals, previous, versions, undone = Withdrawals(), Head(), [], set()
    for sequence in range(1, 80):
        head = Head(sequence=sequence, action=Action.ACTION_PUBLISH)
        roll = chance.random()
        if roll < 0.03:
            head.action = Action.ACTION_DELETE
            undone.update(versions)
            versions = []
        elif roll < 0.4 and versions:
            head.action = Action.ACTION_ROLLBACK
            head.stable.version = chance.choice(versions)
            undone.update(version for version in versions if version > head.stable.version)
            undone.discard(head.stable.version)
        else:
            head.stable.version = sequence
            versions.append(sequence)
        withdrawals, previous = withdrawals.after(previous, head), head
        assert set(filter(withdrawals.covers, undone.union(versions))) == undone


def test_the_list_never_passes_its_limit_nor_covers_the_head():
    spans = tuple((first, first) for first in range(1, 4 * LIMITS.withdrawn, 2))
    head = Head(sequence=10**6, stable=Pointer(version=10**6), fallback=Pointer(version=2))
    shortened = Withdrawals(spans).after(Head(sequence=10**6 - 1), head)
    assert len(shortened.spans) == LIMITS.withdrawn
    assert not shortened.covers(2) and all(shortened.covers(first) for first, _ in spans)
