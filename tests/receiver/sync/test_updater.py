"""What a name serves while heads, links, disks and engines go wrong together."""

import dataclasses
import shutil
import threading
import time

import pytest

from epaup.errors import BaseMismatchError, GoneError, NotFoundError, RefusedError
from epaup.limits import LIMITS
from epaup.store import Store
from epaup.trust.dsse import new_key
from epaup_proto.v1.trust_pb2 import ACTION_DELETE, ACTION_ROLLBACK
from epaup_rx import borrow
from epaup_rx.beside import local_status, verify_store
from epaup_rx.sync import follower, serving, standing, updater
from tests.fleet import eventually
from tests.receiver.stage import on_disk, versions
from tests.receiver.stand_in import StandInEngine
from tests.simulator import NAME
from tests.synthetic import BASE, WEIGHTS, weights_of


class OneBaseEngine(StandInEngine):
    def check_base(self, base):
        self._note()
        if base.name != BASE:
            raise BaseMismatchError(f"it was trained on {base.name}")

    def load(self, release):
        self.check_base(release.base)
        return super().load(release)


@pytest.fixture
def engine():
    return StandInEngine()


def test_a_new_replica_serves_the_fallback_and_is_not_ready_before(stage, engine):
    engine.refuses.add(2)
    good = stage.release(1)
    gate = stage.stall(good)
    stage.publish(2, fallback=good)
    receiver = stage.receiver(engine=engine)
    assert stage.says("refused", 0).sequence == 2
    assert not receiver.ready
    gate.set()
    eventually(lambda: receiver.ready)
    assert versions(receiver) == {NAME: 1}
    assert "too high" in stage.says("refused", 1).reason


def test_a_replica_that_was_away_joins_its_peers_on_the_fallback(stage, engine):
    engine.refuses.add(3)
    stage.publish(1)
    with stage.receiver(engine=engine):
        stage.says("live", 1)
    stage.publish(3, fallback=stage.release(2))
    with stage.receiver(engine=engine).use(NAME) as adapter:
        assert adapter.version == 2


@pytest.mark.parametrize(("retired_at", "expected"), [(2, {}), (0, {NAME: 1})])
def test_a_refused_head_ends_what_was_retired_meanwhile(stage, engine, retired_at, expected):
    engine.refuses.add(3)
    stage.publish(1)
    receiver = stage.receiver(engine=engine)
    stage.says("live", 1)
    stage.publish(3, retired_at=retired_at)
    stage.says("refused", expected.get(NAME, 0))
    assert versions(receiver) == expected


def test_a_fallback_that_is_not_needed_here_has_passed(stage):
    stage.publish(2, fallback=stage.release(1))
    receiver = stage.receiver()
    stage.says("live", 2)
    with pytest.raises(GoneError), receiver.use(f"{NAME}@1", timeout=5):
        pass


def test_a_slow_callback_does_not_let_old_releases_pile_up(stage):
    receiver, held = stage.receiver(), []

    @receiver.on_change
    def publish_the_next(name, release):
        held.append(len(list((receiver.store / "adapters" / name).glob("*/model.sig"))))
        if release.version < 8:
            stage.publish(release.version + 1)
            stage.says("fetching")

    stage.publish(1)
    stage.says("live", 8)
    assert max(held) <= 4  # With the link `current`.


def test_a_refused_canary_gives_way_to_the_stable_version(stage, engine):
    engine.refuses.add(3)
    old, stable, canary = (stage.release(version) for version in (1, 2, 3))
    stage.offer(3, stable, canary=canary, canary_share=1.0, fallback=old)
    with stage.receiver(engine=engine).use(NAME) as adapter:
        assert (adapter.version, adapter.is_canary) == (2, False)


def test_the_fallback_serves_while_the_assigned_release_is_damaged(stage):
    damaged = stage.release(2)
    blob = stage.tx.blobs.pop(stage.blob_of(damaged))
    stage.offer(2, damaged, fallback=stage.release(1))
    receiver = stage.receiver()
    assert "cannot fetch support@2" in stage.says("failing", 1).reason
    eventually(lambda: receiver.ready)
    stage.tx.blobs[stage.blob_of(damaged)] = blob
    stage.says("live", 2)


def test_a_name_that_no_one_can_fetch_delays_readiness_but_not_for_ever(stage, monkeypatch):
    lost = stage.release(1)
    del stage.tx.blobs[stage.blob_of(lost)]
    stage.offer(1, lost)
    receiver = stage.receiver()
    stage.says("failing")
    assert not receiver.ready
    monkeypatch.setattr(standing, "_UNREADY_SECONDS", 0)
    eventually(lambda: receiver.ready)


def test_a_replica_whose_engine_is_down_is_never_ready(stage, engine, monkeypatch):
    stage.publish(1)
    with stage.receiver(engine=engine):
        stage.says("live")
    engine.held.clear()
    engine.is_down = True
    monkeypatch.setattr(follower, "_ENGINE_CHECK_SECONDS", 0.5)
    receiver = stage.receiver(engine=engine)
    stage.says("failing")
    assert not receiver.ready
    engine.is_down = False
    eventually(lambda: receiver.ready)
    assert engine.labels() == {"support@1"}


def test_a_name_for_another_base_costs_no_weights(stage):
    first, second = (stage.release(version, "other/base") for version in (1, 2))
    stage.offer(2, second, fallback=first)
    receiver = stage.receiver(engine=OneBaseEngine())
    assert "other/base" in stage.says("other_base").reason
    eventually(lambda: receiver.ready)
    assert stage.tx.sent_bytes == 0 and not on_disk(receiver)
    stage.publish(3)
    stage.says("live", 3)


def test_a_publish_on_the_wrong_base_is_a_refusal_for_old_and_new_replicas(stage):
    good = stage.publish(1)
    with stage.receiver("old", engine=OneBaseEngine()):
        stage.says("live", 1)
        stage.offer(2, stage.release(2, "other/base"), fallback=good)
        stage.says("refused", 1)
    stage.tx.reports.clear()
    stage.receiver("new", engine=OneBaseEngine())
    stage.says("refused", 1)


def test_a_fetch_is_finished_across_dropped_links_while_newer_versions_come(stage):
    newer = [stage.release(version, layers=4, width=1024) for version in range(2, 42)]
    first = stage.release(1, layers=4, width=1024)

    def cut_and_publish(blob, offset):
        if newer:
            pointer = newer.pop(0)
            stage.offer(pointer.version, pointer)
        yield blob[offset : offset + len(blob) // 4]
        yield 0.05
        yield None

    stage.tx.chunks = cut_and_publish
    receiver = stage.receiver()
    heard = []
    receiver.on_change(lambda name, release: heard.append(release.version))
    stage.offer(1, first)
    assert eventually(lambda: heard)[0] == 1
    # It took four attempts or more, each of which brought a head. It then skips to the newest.
    assert eventually(lambda: heard[1:])[0] >= 5


def test_a_fetch_under_way_is_reported_so_that_its_blobs_are_kept(stage):
    slow = stage.release(1)
    gate = stage.stall(slow)
    stage.receiver()
    stage.offer(1, slow)
    assert stage.says("fetching").fetching == slow
    gate.set()
    assert not stage.says("live").HasField("fetching")


@pytest.mark.parametrize("busy_with", ["downloads", "loads", "callbacks"])
def test_rollback_and_retirement_wait_for_nothing_else(stage, engine, busy_with):
    receiver = stage.receiver(engine=engine, grace=0)
    first = stage.publish(1)
    stage.publish(1, "gone")
    eventually(lambda: len(receiver.live()) == 2)
    stage.publish(2)
    eventually(lambda: engine.labels() == {"support@2", "gone@1"})
    slow, tenants = stage.release(3), [f"tenant-{number}" for number in range(10)]
    if busy_with == "downloads":
        stage.stall(slow)
    elif busy_with == "loads":
        for name in [NAME, *tenants]:
            stage.callback(engine.stall(f"{name}@3").set)
    else:
        stage.callback((gate := threading.Event()).set)
        receiver.on_change(lambda name, release: gate.wait())
    for name in [*tenants, NAME]:
        stage.offer(3, slow, name)
    eventually(lambda: all(stage.report(name).sequence == 3 for name in [*tenants, NAME]))
    stage.offer(4, first, action=ACTION_ROLLBACK)
    stage.offer(2, None, "gone")
    eventually(lambda: versions(receiver).get(NAME) == 1 and "gone" not in receiver.live())
    eventually(
        lambda: (receiver.store / f"adapters/{NAME}/current").resolve().name == first.release
    )
    stage.says("retired", name="gone")


def test_a_rollback_that_overtakes_a_fetch_never_lets_it_go_live(stage):
    receiver = stage.receiver()
    heard = []
    receiver.on_change(lambda name, release: heard.append(release.version))
    first = stage.publish(1)
    stage.says("live", 1)
    bad = stage.release(2)
    gate = stage.stall(bad)
    stage.offer(2, bad)
    stage.says("fetching")
    stage.offer(3, first)
    assert stage.says("live", 1).sequence == 3
    gate.set()
    stage.publish(4)
    eventually(lambda: heard == [1, 4])


def test_a_release_that_is_revoked_while_it_loads_never_goes_live(stage, engine):
    stage.tx.rekey(2, {stage.tx.key: ["*"], (stolen := new_key()): ["*"]})
    receiver = stage.receiver(engine=engine)
    stage.publish(1)
    stage.says("live", 1)
    gate = engine.stall("support@2")
    stage.publish(2, key=stolen)
    eventually(lambda: "load support@2" in engine.calls)
    stage.tx.rekey(3, {stage.tx.key: ["*"]})
    stage.says("refused", 1)
    gate.set()
    eventually(lambda: "unload support@2" in engine.calls)
    assert versions(receiver) == {NAME: 1}


@pytest.mark.parametrize("error", [MemoryError(), OSError(5, "I/O error"), RuntimeError("bug")])
def test_a_passing_failure_of_a_load_is_tried_again(stage, engine, error):
    engine.errors["support@1"] = error
    stage.receiver(engine=engine)
    stage.publish(1)
    stage.says("live", 1)
    assert engine.calls.count("load support@1") == 2


def test_an_engine_that_restarts_is_asked_again_for_what_it_refused(stage, engine):
    engine.refuses.add(1)
    receiver = stage.receiver(engine=engine)
    stage.publish(1)
    stage.says("refused")
    engine.is_down = True
    eventually(lambda: not receiver.ready)
    engine.refuses.clear()
    engine.is_down = False
    stage.says("live", 1)


def test_a_live_version_that_a_new_engine_refuses_gives_way_to_the_fallback(stage, engine):
    stage.publish(2, fallback=stage.release(1))
    stage.receiver(engine=engine)
    stage.says("live", 2)
    engine.refuses.add(2)
    engine.held.clear()
    stage.says("refused", 1)


@pytest.mark.parametrize("action", [0, ACTION_DELETE])
def test_a_name_that_ends_is_erased_and_cannot_be_replayed(stage, engine, action):
    receiver = stage.receiver(engine=engine)
    stage.publish(1)
    stage.says("live", 1)
    stage.publish(2)
    stage.says("live", 2)
    old = stage.tx.heads[NAME]
    with receiver.use(NAME) as held:
        stage.offer(3, None, action=action)
        stage.says("retired", 0)
        assert (held.path / WEIGHTS).exists()
    eventually(lambda: not (receiver.store / "adapters" / NAME).exists())
    assert not engine.held and not list(receiver.store.rglob("?" * 64))
    assert len(local_status(receiver.store).names) == (action != ACTION_DELETE)
    receiver.close()
    stage.tx.offer(old)
    receiver = stage.receiver(engine=engine)
    assert "older than head 3" in stage.says("refused", 0).reason


def test_deleted_names_take_no_place_but_unsigned_ones_are_limited(stage, monkeypatch):
    monkeypatch.setattr(follower, "LIMITS", dataclasses.replace(LIMITS, names=2))
    for name in ("a", "b", "c"):
        stage.offer(1, None, name, action=ACTION_DELETE)
    stage.publish(1, "unsigned", key=new_key())
    stage.publish(1)
    receiver = stage.receiver()
    stage.says("live", 1)
    assert "unsigned" not in receiver.stats().reports


def test_the_store_holds_no_more_than_its_bound_however_fast_versions_come(stage):
    receiver = stage.receiver(keep_versions=3)
    pointers = []
    for version in range(1, 13):
        pointers.append(stage.publish(version, fallback=pointers[0] if pointers else None))
        stage.says("live", version)
    eventually(lambda: on_disk(receiver) == {pointer.release for pointer in pointers[-3:]})
    eventually(lambda: not list(receiver.store.glob("staging/*/*")))


@pytest.mark.parametrize(
    "lost",
    [
        "adapters",
        "adapters/support/current",
        f"adapters/support/current/{WEIGHTS}",
        "state/support",
        "state/support/ledger",
        "keyring",
    ],
)
def test_whatever_is_deleted_from_a_running_store_comes_back(stage, monkeypatch, lost):
    monkeypatch.setattr(follower, "_FILE_CHECK_SECONDS", 0.05)
    receiver = stage.receiver()
    stage.publish(1)
    stage.says("live", 1)
    link = receiver.store / "adapters/support/current"
    weights = weights_of(link)
    eventually(lambda: verify_store(receiver.store))
    (receiver.store / lost).rename(stage.folder / "lost")
    eventually(lambda: [check.problem for check in verify_store(receiver.store)] == [None])
    eventually(link.exists)
    receiver.close()
    stage.tx.close()
    with stage.receiver().use(NAME) as adapter:
        assert weights_of(adapter.path) == weights_of(link) == weights


def test_a_damaged_earlier_version_is_not_lent_and_is_fetched_for_a_rollback(stage, monkeypatch):
    monkeypatch.setattr(follower, "_FILE_CHECK_SECONDS", 0.05)
    receiver = stage.receiver()
    first = stage.publish(1)
    folder = receiver.wait(NAME).path
    weights = weights_of(folder)
    stage.publish(2)
    stage.says("live", 2)
    (folder / WEIGHTS).chmod(0o644)
    (folder / WEIGHTS).write_bytes(bytes(len(weights)))

    def is_gone():
        try:
            with receiver.use(f"{NAME}@1"):
                return False
        except GoneError:
            return True

    eventually(is_gone)
    stage.offer(3, first)
    stage.says("live", 1)
    assert weights_of(folder) == weights


@pytest.mark.parametrize("file", ["format", "identity", "state/support/report"])
def test_a_file_emptied_by_a_power_cut_needs_no_operator(stage, file):
    stage.publish(1)
    with stage.receiver() as receiver:
        stage.says("live", 1)
    (receiver.store / file).write_bytes(b"")
    with stage.receiver().use(NAME), borrow(NAME, receiver.store) as borrowed:
        assert borrowed.version == 1
    assert (receiver.store / file).read_bytes() or eventually((receiver.store / file).read_bytes)


def test_an_idle_receiver_takes_no_steps(stage, engine, monkeypatch):
    monkeypatch.setattr(follower, "_FILE_CHECK_SECONDS", 0.02)
    stage.publish(1)
    receiver = stage.receiver(engine=engine)
    eventually(lambda: verify_store(receiver.store))
    steps, checks = [], []
    wake, is_touched = updater.Updater.wake, serving.Serving.is_touched
    monkeypatch.setattr(updater.Updater, "wake", lambda *args: steps.append(1) or wake(*args))
    monkeypatch.setattr(
        serving.Serving, "is_touched", lambda self: checks.append(1) or is_touched(self)
    )
    eventually(lambda: len(checks) > 10)
    before = len(steps)
    eventually(lambda: len(checks) > 20)
    assert len(steps) == before


def test_receivers_from_copies_of_one_store_can_be_told_apart(stage, tmp_path):
    stage.receiver("first").close()
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    stage.tx.identities.clear()
    assert stage.receiver("first").id == stage.receiver("second").id
    first, second = stage.tx.identities
    assert first.instance and second.instance and first.instance != second.instance


def test_a_version_number_that_returns_with_other_weights_means_the_newer(stage):
    receiver = stage.receiver(keep_versions=4)
    stage.publish(2)
    stage.says("live", 2)
    stage.offer(10, other := stage.release(2))
    eventually(lambda: stage.report().live == other)
    stage.publish(11)
    stage.says("live", 11)
    with receiver.use(f"{NAME}@2") as adapter:
        assert adapter.digest == other.release


def test_a_refusal_reaches_whoever_waits_for_that_version(stage, engine):
    engine.refuses.add(1)
    receiver = stage.receiver(engine=engine)
    threading.Timer(0.05, stage.publish, [1]).start()
    began = time.monotonic()
    with pytest.raises(RefusedError, match="too high") as raised, receiver.use(f"{NAME}@1", 300):
        pass
    assert isinstance(raised.value, NotFoundError) and time.monotonic() - began < 100


def test_a_rollback_does_not_wait_for_an_old_request_on_that_version(stage, engine):
    receiver = stage.receiver(engine=engine, grace=0)
    first = stage.publish(1)
    with receiver.use(NAME) as long_request:
        for version in (2, 3):
            stage.publish(version)
            stage.says("live", version)
        stage.offer(4, first)
        stage.says("live", 1)
        with receiver.use(NAME) as adapter:
            assert adapter.loaded is long_request.loaded


def test_revoking_the_key_of_a_refused_head_leaves_what_was_serving(stage, engine):
    stage.tx.rekey(2, {stage.tx.key: ["*"], (stolen := new_key()): ["*"]})
    engine.refuses.add(2)
    receiver = stage.receiver(engine=engine)
    good = stage.publish(1)
    stage.says("live", 1)
    stage.publish(2, key=stolen, fallback=good)
    stage.says("refused", 1)
    stage.tx.rekey(3, {stage.tx.key: ["*"]})
    eventually(lambda: "revoked" in stage.report().reason)
    assert versions(receiver) == {NAME: 1}


def test_a_damaged_release_is_loaded_afresh_once_it_is_mended(stage, engine, monkeypatch):
    monkeypatch.setattr(follower, "_FILE_CHECK_SECONDS", 0.05)
    receiver = stage.receiver(engine=engine)
    stage.publish(1)
    with receiver.use(NAME) as before:
        (before.path / WEIGHTS).unlink()
        eventually((before.path / WEIGHTS).exists)
    with receiver.use(NAME) as after:
        assert after.loaded is not before.loaded and after.loaded.probed


def test_a_receiver_that_is_closed_at_once_leaves_its_version_on_disk(stage, monkeypatch):
    flush = Store.flush
    monkeypatch.setattr(Store, "flush", lambda *args: time.sleep(0.2) or flush(*args))
    stage.publish(1)
    with stage.receiver() as receiver:
        folder = receiver.wait(NAME).path
    assert (folder.parent / "current").resolve() == folder
    assert [check.version for check in verify_store(receiver.store)] == [1]
