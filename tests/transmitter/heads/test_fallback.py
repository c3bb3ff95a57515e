"""Where a rollback goes, and what a head names to fall back to."""

import contextlib
import itertools
from dataclasses import replace

import pytest

from epaup.errors import InputError, NotFoundError, RefusedError
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_rx import Receiver
from epaup_tx import Admin
from epaup_tx.fleet.locator import HomeLocator
from epaup_tx.heads.revocation import revoke
from epaup_tx.heads.session import Signer
from epaup_tx.storage import presence
from epaup_tx.storage.catalog import writing
from epaup_tx.storage.schema import meta
from tests.fixtures.make import MODULES, save_base
from tests.receiver.stand_in import StandInEngine
from tests.synthetic import Training
from tests.transmitter.steps import Trainer, enrol, open_repository, report


def test_a_new_replica_serves_what_its_peers_serve_after_bad_publishes(fleet, trainer, tmp_path):
    def replica(name):
        engine = StandInEngine()
        engine.refuses = {3, 4}
        return Receiver(engine=engine, store=tmp_path / name)

    with replica("old"):
        trainer.step(wait=True)
        trainer.step(wait=True)
        for _ in range(2):
            with pytest.raises(RefusedError):
                trainer.step(wait=True)
    assert trainer.head().fallback_version == 2
    with replica("new") as new:
        with new.use("a", timeout=30) as lease:
            assert lease.version == 2
        assert trainer.rollback("a", wait=True).version == 2


def test_a_rollback_passes_over_what_never_ran_even_after_collection(trainer):
    trainer.step()
    report(runs=1)
    for version in range(2, 8):
        trainer.step(whole=True)
        report(runs=1, refuses=version)
    report(runs=trainer.step(whole=True).version)
    trainer.step(whole=True, canary="10%")
    trainer.rollback("a")
    with Admin() as admin:
        admin.gc(keep=2)
    assert trainer.rollback("a").version == 1
    with pytest.raises(NotFoundError, match="no earlier version"):
        trainer.rollback("a")


def test_with_no_receiver_the_version_before_is_taken_unless_it_was_refused(trainer):
    trainer.step()
    report(refuses=trainer.step().version)
    trainer.step()
    assert trainer.head().fallback_version == 1
    assert trainer.rollback("a").version == 1


@pytest.mark.parametrize("engine_says", [{"refuses": 3}, {}])
def test_a_receiver_with_no_engine_has_no_say_beside_one_that_has(trainer, engine_says):
    report(runs=trainer.step().version, receiver="engine")
    for _ in range(2):
        report(runs=trainer.step().version, receiver="copier", untested=True)
    report(runs=1, receiver="engine", **engine_says)
    assert [version.ran for version in trainer.versions("a")] == [False, False, True]
    assert trainer.head().fallback_version == 1
    assert trainer.rollback("a").version == 1


def test_with_no_engine_a_verified_version_counts_until_it_is_refused(trainer):
    for _ in range(2):
        report(runs=trainer.step().version, untested=True)
    trainer.step()
    report(refuses=2, receiver="engine")
    assert [version.ran for version in trainer.versions("a")] == [False, False, True]
    trainer.step()
    assert trainer.rollback("a").version == 1


@pytest.fixture
def run_on(trainer, tmp_path):
    """Publish a version for one of two bases, and have that base's receiver run it."""
    for seed, base in enumerate(["old", "new"]):
        save_base(tmp_path / base, seed)
    ranks = itertools.count(1)  # So that none is a delta, which would keep its source.

    def publish(base):
        folder = Training(MODULES, rank=next(ranks)).save(tmp_path / "adapter")
        version = trainer.publish(folder, "a", base=str(tmp_path / base)).version
        with open_repository() as repository:
            batch = presence.Batch()
            batch.arrive(base, pb.ReceiverIdentity(), ["a"], "server", base)
            batch.end(base)
            batch.write(repository.database)
        report(runs=version, receiver=base)

    return publish


def test_what_last_ran_on_each_base_outlasts_collection(trainer, run_on):
    for base in ["old"] * 3 + ["new"] * 4:
        run_on(base)
    with Admin() as admin:
        admin.gc(keep=2)
    assert trainer.kept() == [2, 3, 6, 7]


@pytest.mark.parametrize(("is_still_run", "target"), [(True, 2), (False, 1)])
def test_a_rollback_passes_over_another_base_once_no_one_runs_it(
    trainer, run_on, is_still_run, target
):
    for base in ("new", "old", "new"):
        run_on(base)
    if not is_still_run:
        report(receiver="old")
    assert trainer.rollback("a").version == target


def test_a_rollback_can_undo_the_move_to_a_new_base(trainer, run_on):
    for base in ("old", "new"):
        run_on(base)
    assert trainer.rollback("a").version == 1


def test_a_rollback_sees_past_a_thousand_renewals(trainer):
    trainer.step(expires="1h")
    trainer.step(expires="1h")
    with contextlib.closing(HomeLocator(None, None)) as locator:
        session = Signer(locator, None).unlocked_session("a")
        current = session.current
        with writing(locator.repository().database) as catalog:  # As one write, for speed.
            for sequence in range(3, 1004):
                head = replace(current, next_sequence=sequence).sign(current.target, session.key)
                catalog.change = sequence + 100
                catalog.set_head(head, [head.envelope])
            catalog.connection.execute(meta.update().values(last_change=catalog.change))
    assert len(trainer.history("a", 2000)) == 1003
    assert trainer.rollback("a").version == 1
    assert trainer.rollback("a", to=2).version == 2


def test_the_fallback_under_a_canary_is_the_stable_version(trainer):
    trainer.step()
    report(runs=trainer.step().version)
    report(runs=trainer.step(canary="50%").version, receiver="another")
    assert trainer.head().fallback_version == 2
    assert trainer.promote("a").fallback_version == 2


def test_what_was_rolled_back_or_retired_is_no_fallback(trainer):
    for _ in range(3):
        report(runs=trainer.step().version)
    assert trainer.rollback("a").fallback_version == 1
    trainer.step()
    assert trainer.head().fallback_version == 2
    trainer.retire("a")
    trainer.step()
    assert trainer.head().fallback_version is None


def test_a_rollback_to_a_refused_version_must_leave_the_fleet_something_to_serve(trainer):
    report(refuses=trainer.step().version)
    report(runs=trainer.step().version)
    with pytest.raises(InputError, match="refused and never ran"):
        trainer.rollback("a", to=1)
    assert trainer.publish("a@1", "a").version == 3
    assert trainer.head().fallback_version == 2


def test_a_revoked_keys_stable_under_a_canary_never_comes_back(trainer, tmp_path):
    report(runs=trainer.step().version)
    with Trainer(tmp_path / "b", seed=1, key=enrol(tmp_path)) as thief, Admin() as admin:
        report(runs=thief.step().version)
        trainer.step(canary="10%")
        admin.revoke_key("other", resign=False)
    with pytest.raises(NotFoundError, match="revoked"):
        trainer.rollback("a", to=2)
    assert trainer.rollback("a").version == 1


def test_a_revocation_takes_the_keys_version_out_of_anothers_fallback(trainer, tmp_path):
    report(runs=trainer.step().version)
    with Trainer(tmp_path / "b", seed=1, key=enrol(tmp_path)) as thief, Admin() as admin:
        report(runs=thief.step().version)
        trainer.step()
        assert trainer.head().fallback_version == 2
        assert admin.revoke_key("other", resign=False) == []
    head = trainer.head()
    assert (head.action, head.version, head.fallback_version) == ("resign", 3, 1)


@pytest.mark.parametrize("key_goes", ["after the commit", "before the commit"])
def test_a_publish_that_races_a_revocation_keeps_no_fallback_of_that_keys(
    trainer, tmp_path, monkeypatch, key_goes
):
    def revoke_during_a_publish(*arguments):
        *others, remove_key = arguments

        def remove_while_uploading(stage, *_):
            if stage == "uploading":
                remove_key()

        def race():
            if key_goes == "before the commit":
                trainer.step(progress=remove_while_uploading)
            else:
                trainer.step()
                remove_key()

        return revoke(*others, race)

    monkeypatch.setattr("epaup_tx.admin.revoke", revoke_during_a_publish)
    report(runs=trainer.step().version)
    with Trainer(tmp_path / "b", seed=1, key=enrol(tmp_path)) as thief, Admin() as admin:
        report(runs=thief.step().version)
        trainer.step()
        admin.revoke_key("other", resign=False)
    head = trainer.head()
    assert (head.version, head.fallback_version) == (5, 1)


def test_a_version_that_was_signed_anew_can_be_rolled_back_to(trainer, tmp_path):
    trainer.step("founds")
    with Trainer(tmp_path / "b", seed=1, key=enrol(tmp_path)) as leaver, Admin() as admin:
        leaver.step()
        report(runs=leaver.step().version)
        admin.revoke_key("other", resign=True)
    trainer.step()
    assert trainer.head().fallback_version == 2
    assert trainer.rollback("a").version == 2
    assert 1 not in trainer.kept()


@pytest.mark.parametrize(
    ("options", "said", "stays"),
    [
        ({"canary": "50%"}, {"runs": 2}, 1),
        ({}, {"refuses": 2}, 1),
        ({}, {"runs": 2}, None),
    ],
)
def test_a_revoked_keys_own_head_is_replaced_by_what_the_fleet_may_go_on_serving(
    trainer, tmp_path, options, said, stays
):
    report(runs=trainer.step(labels={"step": 1}).version)
    with Trainer(tmp_path / "b", seed=1, key=enrol(tmp_path)) as thief, Admin() as admin:
        thief.step(expires="1h", **options)
        report(**said)
        assert admin.revoke_key("other", resign=False) == ["a"]
    head = trainer.head()
    assert (head.action, head.version, head.canary_version) == ("resign", stays, None)
    assert (head.labels, head.expires_at) == ({"step": "1"} if stays else {}, None)


@pytest.mark.parametrize("carried_over", [False, True])
def test_a_thiefs_release_under_anothers_version_number_is_not_signed_anew(
    trainer, tmp_path, carried_over
):
    honest = trainer.step()
    key = enrol(tmp_path)
    with Trainer(tmp_path / "b", seed=1, key=key) as thief:
        thief.step()
    with contextlib.closing(HomeLocator(None, None)) as locator, Admin() as admin:
        session = Signer(locator, key).unlocked_session("a")
        forged = session.current.target
        forged.stable.version = 1
        session.build_on(replace(session.current, fallbacks=()))
        session.commit(session.sign(forged))
        if carried_over:
            trainer.step(canary="10%")
        admin.revoke_key("other", resign=False)
    # The canary's head has the honest version as its fallback.
    assert trainer.head().digest == (honest.digest if carried_over else None)


def test_with_no_other_key_a_head_lapses_and_that_is_said(trainer, caplog):
    trainer.step()
    with Admin() as admin:
        own = admin.keys()[1].id
        with pytest.raises(InputError, match="other than the one to revoke"):
            admin.revoke_key(own, resign=True)
        assert admin.revoke_key(own, resign=False) == ["a"]
    assert "revoked" in trainer.head().problem and "no valid head" in caplog.text
