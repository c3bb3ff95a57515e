"""Leases by name and by number, and the engine's places when there are too few."""

import contextlib
import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from epaup.errors import GoneError, InputError, NotFoundError, UnavailableError
from epaup_rx import borrow, places
from epaup_rx.slot import SlotState
from tests.fleet import eventually
from tests.receiver.stage import versions
from tests.receiver.stand_in import StandInEngine
from tests.simulator import NAME
from tests.synthetic import BASE


@pytest.fixture
def engine():
    return StandInEngine()


def version_of(receiver, wanted, *timeouts):
    with receiver.use(wanted, *timeouts) as adapter:
        return adapter.version


def full_of(stage, engine, names):
    """A receiver with two places, in which every name has gone live."""
    receiver = stage.receiver(engine=engine, max_loaded=2, grace=0)
    for name in names:
        stage.publish(1, name)
        receiver.wait(name)
    return receiver


def test_a_window_of_versions_is_usable_and_those_before_it_are_gone(stage, engine):
    receiver = stage.receiver(engine=engine, keep_versions=3, grace=0)
    for version in (1, 2, 3, 5):
        stage.publish(version)
        stage.says("live", version)
    assert [version_of(receiver, f"{NAME}@{version}") for version in (2, 3, 5)] == [2, 3, 5]
    for passed in (1, 4):
        with pytest.raises(GoneError, match="support@5 is"):
            version_of(receiver, f"{NAME}@{passed}", float("inf"))


def test_a_version_on_its_way_is_waited_for_and_is_not_gone(stage):
    receiver = stage.receiver()
    second = stage.release(2)
    gate = stage.stall(second)
    with ThreadPoolExecutor() as pool:
        early = pool.submit(version_of, receiver, f"{NAME}@2")
        stage.offer(2, second)
        stage.says("fetching")
        for coming in (2, 3):
            with pytest.raises(NotFoundError) as raised:
                version_of(receiver, f"{NAME}@{coming}", 0)
            assert not isinstance(raised.value, GoneError)
        gate.set()
        assert early.result() == 2


def test_a_version_that_is_asked_for_by_number_is_not_loaded_twice(stage, engine):
    receiver = stage.receiver(engine=engine, grace=0)
    stage.publish(1)
    version_of(receiver, f"{NAME}@1")
    stage.publish(2)
    stage.says("live", 2)
    version_of(receiver, f"{NAME}@1")
    assert engine.calls.count("load support@1") == 1


def test_a_lease_has_its_labels_and_says_whether_it_is_the_canary(stage, tmp_path):
    receiver = stage.receiver()
    stable = stage.publish(1)
    stage.says("live", 1)
    canary = stage.tx.add(
        tmp_path / "saved-1",
        2,
        forge=lambda record, blobs: record.labels.update(step="120"),
        base=BASE,
    )
    assert canary.release == stable.release
    for sequence, fields in [(2, {"canary": canary, "canary_share": 1.0}), (3, {})]:
        stage.offer(sequence, stable if fields else canary, **fields)
        eventually(lambda sequence=sequence: stage.says("live", 2).sequence == sequence)
        for lend in (receiver.use(NAME), borrow(NAME, receiver.store)):
            with lend as adapter:
                assert (adapter.version, adapter.labels) == (2, {"step": "120"})
                assert adapter.is_canary == bool(fields)


def test_a_request_does_not_wait_past_its_timeout_for_a_full_engine(stage, engine):
    receiver = full_of(stage, engine, "abc")
    with receiver.use("a"), receiver.use("b"):
        with pytest.raises(UnavailableError, match="max-loaded"):
            version_of(receiver, "c", 0, 0.7)
        # The drain that it began has ended with it.
        assert [version_of(receiver, name, 0, 0) for name in "ab"] == [1, 1]
    assert version_of(receiver, "c") == 1


def test_a_request_does_not_wait_past_its_timeout_for_a_slow_load(stage, engine):
    receiver = full_of(stage, engine, "abc")
    version_of(receiver, "a"), version_of(receiver, "b")
    gate = engine.stall("c@1")
    with pytest.raises(UnavailableError, match="not loaded in time"):
        version_of(receiver, "c", 0, 0.1)
    assert version_of(receiver, "b", 0, 0) == 1
    gate.set()
    assert version_of(receiver, "c") == 1


def test_a_place_is_found_though_no_release_is_ever_idle(stage, engine, monkeypatch):
    monkeypatch.setattr(places, "_DRAIN_AFTER_SECONDS", 0.05)
    receiver = full_of(stage, engine, "abc")
    leases = {name: contextlib.ExitStack() for name in "ab"}
    for name, lease in leases.items():
        lease.enter_context(receiver.use(name))
    with ThreadPoolExecutor() as pool:
        third = pool.submit(version_of, receiver, "c")
        while not third.done():
            # Each request begins before the last has ended, for as long as that is allowed.
            for name, last in leases.items():
                leases[name] = contextlib.ExitStack()
                with last, contextlib.suppress(UnavailableError):
                    leases[name].enter_context(receiver.use(name, 0, 0))
        assert third.result() == 1
    for lease in leases.values():
        lease.close()


def test_an_update_that_finds_no_place_says_so_and_goes_live_later(stage, engine, monkeypatch):
    monkeypatch.setattr(places, "_GIVE_UP_SECONDS", 0.1)
    receiver = full_of(stage, engine, "ab")
    with receiver.use("a"), receiver.use("b"):
        stage.publish(2, "a")
        assert "max-loaded" in stage.says("failing", 1, "a").reason
    stage.says("live", 2, "a")


def test_a_rollback_takes_back_a_version_that_was_draining_to_make_room(stage, engine, monkeypatch):
    monkeypatch.setattr(places, "_DRAIN_AFTER_SECONDS", 0.05)
    receiver = stage.receiver(engine=engine, max_loaded=2, grace=0)
    first = stage.publish(1)
    with receiver.use(NAME):
        stage.publish(2)
        stage.says("live", 2)
        with receiver.use(NAME):
            stage.publish(1, "other")
            eventually(lambda: receiver._slots._places.count(SlotState.DRAINING))
            stage.offer(3, first)
            stage.says("live", 1)
            assert version_of(receiver, NAME, 0, 0) == 1
    stage.says("live", 1, "other")


def test_one_name_does_not_wait_for_the_load_of_another(stage, engine):
    engine.concurrent = True
    receiver = stage.receiver(engine=engine)
    stage.callback(engine.stall("slow@1").set)
    stage.publish(1, "slow")
    eventually(lambda: "load slow@1" in engine.calls)
    stage.publish(1)
    assert version_of(receiver, NAME) == 1 and versions(receiver) == {NAME: 1}


def test_an_engine_that_does_not_say_otherwise_gets_one_call_at_a_time(stage, engine):
    receiver = stage.receiver(engine=engine)
    gate = engine.stall("slow@1")
    stage.publish(1, "slow")
    eventually(lambda: engine.calls)
    stage.publish(1)
    stage.says("verified")
    assert engine.calls == ["load slow@1"]
    gate.set()
    assert version_of(receiver, NAME) == 1


def test_a_release_that_cannot_be_unloaded_goes_on_serving(stage, engine, monkeypatch):
    receiver = full_of(stage, engine, "abc")
    version_of(receiver, "a"), version_of(receiver, "b")
    monkeypatch.setattr(engine, "unload", lambda held: 1 / 0)
    with pytest.raises(UnavailableError):
        version_of(receiver, "c", 0, 0.2)
    assert [version_of(receiver, name) for name in "ab"] == [1, 1]


@pytest.mark.parametrize("concurrent", [False, True])
def test_every_lease_is_loaded_through_swaps_rollbacks_and_evictions(stage, engine, concurrent):
    engine.concurrent = concurrent
    names, chance, stop = "abcde", random.Random(0), threading.Event()
    pointers = [stage.release(version) for version in range(1, 7)]
    receiver = stage.receiver(engine=engine, max_loaded=3, grace=0)
    for name in names:
        stage.offer(1, pointers[0], name)

    def client(seed):
        mine, served = random.Random(seed), 0
        while not stop.wait(0.001):
            with receiver.use(mine.choice(names)) as adapter:
                stop.wait(0.001)
                assert adapter.loaded.probed and adapter.loaded in engine.held
                assert adapter.loaded.release.label == adapter.label and adapter.path.is_dir()
                served += 1
        return served

    assigned = dict.fromkeys(names, 1)
    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, seed) for seed in range(4)]
        try:
            for sequence in range(10, 70):
                name, pointer = chance.choice(names), chance.choice(pointers)
                stage.offer(sequence, pointer, name)
                assigned[name] = pointer.version
                stop.wait(chance.choice([0, 0.02]))
            eventually(lambda: versions(receiver) == assigned)
        finally:
            stop.set()
    assert all(each.result() for each in clients) and engine.most == 3
    assert receiver.stats().leases == 0


def test_no_lease_sees_what_another_wrote_and_no_mapping_outlives_its_lease(stage):
    from tests.receiver.in_process import mappings_of

    receiver = stage.receiver()
    stage.publish(1)
    with receiver.use(NAME) as first, receiver.use(NAME) as second:
        key, tensor = next(iter(first.tensors.items()))
        published = tensor.clone()
        tensor.data.zero_()
        assert second.tensors[key].equal(published) and not first.tensors[key].any()
    with receiver.use(NAME) as third:
        assert third.tensors[key].equal(published)
        file = third.path / "adapter_model.safetensors"
    del first, second, third, tensor
    gc.collect()
    assert not mappings_of(file)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"keep_versions": 0}, "at least the live version"),
        ({"follow": "a@0"}, "start at 1"),
        ({"follow": "a@best"}, "no version number"),
        ({"follow": "team-*@3"}, "is not a name"),
        ({"follow": ["a@1", "a@2"]}, "two versions"),
        ({"label": "caf\udce9"}, "not UTF-8"),
    ],
)
def test_a_wrong_option_is_named(stage, options, problem):
    with pytest.raises(InputError, match=problem):
        stage.receiver(**options)
