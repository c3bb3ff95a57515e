"""More names than the engine, the disk or the memory can hold."""

import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from epaup.errors import GoneError, InputError, NotFoundError, UnavailableError
from epaup.store import Store
from epaup.system import disk
from epaup.trust.dsse import new_key
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.trust_pb2 import ACTION_DELETE, VersionRange
from epaup_rx.sync import cache, follower
from tests.fleet import eventually, small_disk
from tests.receiver.stage import on_disk, versions
from tests.receiver.stand_in import StandInEngine
from tests.simulator import NAME

WIDTH = 2048  # About 100 kB a name.
ROOM_FOR_THREE = 480_000


@pytest.fixture
def engine():
    return StandInEngine()


def tenants(stage, count, width=64):
    """Each with weights of its own. The simulator offers them in this order, as the newest first."""
    pointers = {f"t{number}": stage.release(1, width=width) for number in range(count)}
    for name, pointer in pointers.items():
        stage.offer(1, pointer, name)
    return pointers


def lent(receiver, wanted, timeout=0, **options):
    with receiver.use(wanted, timeout, 30, **options) as adapter:
        return adapter


def stored(receiver):
    store = Store(receiver.store)
    return {name for name in disk.names_in(store.root / "adapters") if store.held(name)}


def room_taken(receiver):
    return disk.room_taken(f"{receiver.store}/{kind}" for kind in ("adapters", "staging", "state"))


def test_readiness_waits_only_for_the_names_that_fit_the_engine(stage, engine):
    pointers = tenants(stage, 6)
    gates = [stage.stall(pointer) for pointer in list(pointers.values())[2:]]
    receiver = stage.receiver(engine=engine, max_loaded=2)
    eventually(lambda: receiver.ready)
    assert engine.labels() == {"t0@1", "t1@1"}
    assert set(receiver.on_request()) == {"t2", "t3", "t4", "t5"}
    gates[-1].set()
    assert lent(receiver, "t5").digest == pointers["t5"].release
    for gate in gates:
        gate.set()
    eventually(lambda: stored(receiver) == set(pointers))
    assert sum(call.startswith("load") for call in engine.calls) == 3


def test_requests_for_a_cold_name_share_one_download_and_hold_up_no_other(stage, engine):
    pointers = tenants(stage, 12)
    gates = {name: stage.stall(pointers[name]) for name in list(pointers)[2:]}
    receiver = stage.receiver(engine=engine, max_loaded=2)
    eventually(lambda: receiver.ready)
    before = stage.tx.sent_bytes
    with ThreadPoolExecutor(8) as pool:
        cold = [pool.submit(lent, receiver, "t11") for _ in range(8)]
        stage.says("fetching", name="t11")
        assert lent(receiver, "t0").version == 1
        with pytest.raises(UnavailableError, match="on its way"), receiver.use("t11", 0, 0.05):
            pass
        gates["t11"].set()
        assert {each.result().digest for each in cold} == {pointers["t11"].release}
    assert stage.tx.sent_bytes - before == len(stage.tx.blobs[stage.blob_of(pointers["t11"])])


def test_a_request_passes_the_downloads_that_no_one_waits_for(stage):
    receiver = stage.receiver()
    slow = stage.release(1)
    stage.stall(slow)
    for number in range(8):
        stage.offer(1, slow, f"slow-{number}")
    stage.publish(1)
    stage.says("fetching")
    assert lent(receiver, NAME).version == 1


def test_a_name_that_was_never_published_is_not_waited_for(stage):
    receiver = stage.receiver()
    with pytest.raises(NotFoundError) as raised, receiver.use("nobody", 0, float("inf")):
        pass
    assert not isinstance(raised.value, UnavailableError) and not receiver._slots._names


@pytest.mark.parametrize("has_engine", [True, False])
def test_the_store_stays_within_its_limit_and_every_request_gets_its_own(stage, engine, has_engine):
    pointers = tenants(stage, 12, WIDTH)
    options = {"engine": engine, "grace": 0} if has_engine else {}
    receiver = stage.receiver(max_loaded=2, disk=ROOM_FOR_THREE, **options)
    eventually(lambda: receiver.ready)

    def request(name):
        with receiver.use(name, 0, 60) as adapter:
            assert adapter.digest == pointers[name].release and adapter.path.is_dir()
            return room_taken(receiver)

    with ThreadPoolExecutor(4) as pool:
        sizes = list(pool.map(request, random.Random(0).choices(list(pointers), k=120)))
    assert ROOM_FOR_THREE / 2 < max(sizes) <= ROOM_FOR_THREE
    assert pb.PHASE_ON_REQUEST in {report.phase for report in stage.tx.reports.values()}


def test_the_least_recently_used_name_leaves_and_its_callback_hears(stage):
    receiver = stage.receiver(disk=ROOM_FOR_THREE)
    gone = []
    receiver.on_change(lambda name, release: release or gone.append(name))
    for name in ("t0", "t1", "t2", "t0", "t3"):
        if name not in stage.tx.heads:
            stage.offer(1, stage.release(1, width=WIDTH), name)
        lent(receiver, name, 30)
        eventually(lambda: not receiver._follower.cache.space.reserved)
    eventually(lambda: stored(receiver) == {"t0", "t2", "t3"} and gone == ["t1"])
    eventually(lambda: not (receiver.store / "state/t1").exists())


def test_a_release_that_can_never_fit_says_so_and_evicts_nothing(stage):
    receiver = stage.receiver(disk="300kB")
    stage.publish(1, "small")
    receiver.wait("small")
    stage.offer(1, stage.release(1, layers=4, width=WIDTH))
    assert "raise --disk" in stage.says("failing").reason
    assert stored(receiver) == {"small"}


def test_a_names_earlier_versions_make_room_for_its_next(stage, engine):
    receiver = stage.receiver(engine=engine, disk="330kB", keep_versions=4)
    for version in range(1, 6):
        stage.offer(version, stage.release(version, width=WIDTH))
        stage.says("live", version)
    assert len(on_disk(receiver)) == 2


def test_names_that_fill_the_disk_and_all_have_new_versions_take_turns(stage, engine):
    names = tenants(stage, 3, WIDTH)
    receiver = stage.receiver(engine=engine, disk=ROOM_FOR_THREE)
    for name in names:
        receiver.wait(name)
    stage.tx.heads |= {
        name: stage.tx.head(2, stage.release(2, width=WIDTH), name=name) for name in names
    }
    stage.tx.offer()
    eventually(lambda: all(f"probe {name}@2" in engine.calls for name in names), 20)


def test_with_no_limit_a_small_disk_is_a_cache_too(stage, tmp_path):
    filler = stage.enter_context(small_disk(tmp_path / "store"))
    filler.write_bytes(bytes(14 << 20))
    pointers = tenants(stage, 24, WIDTH)
    for _ in ("from nothing", "from its store"):
        with stage.receiver(max_loaded=2) as receiver:
            eventually(lambda: receiver.ready)
            for name, pointer in pointers.items():
                assert lent(receiver, name).digest == pointer.release
                assert len(stored(receiver)) >= 2
            assert 6 < len(stored(receiver)) < 20


def test_a_few_names_are_never_evicted_by_a_disk_that_something_else_fills(stage, tmp_path):
    filler = stage.enter_context(small_disk(tmp_path / "store"))
    pointers = tenants(stage, 3, WIDTH)
    receiver = stage.receiver()
    eventually(lambda: len(list(receiver.store.glob("adapters/*/current"))) == 3)
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(17 << 20))
    stage.offer(2, stage.release(2, width=WIDTH), "t0")
    stage.says("failing", 1, "t0")
    assert versions(receiver) == dict.fromkeys(pointers, 1)


def test_nothing_is_evicted_while_the_transmitter_is_away(stage):
    pointers = tenants(stage, 3, WIDTH)
    with stage.receiver() as receiver:
        eventually(lambda: receiver.ready)
    stage.tx.close()
    receiver = stage.receiver(disk="200kB", max_loaded=2)
    assert [lent(receiver, name).digest for name in pointers] == [
        pointer.release for pointer in pointers.values()
    ]


def test_a_lower_limit_holds_after_a_restart(stage):
    tenants(stage, 8, WIDTH)
    with stage.receiver() as receiver:
        eventually(lambda: receiver.ready)
    receiver = stage.receiver(disk=ROOM_FOR_THREE, max_loaded=2)
    eventually(lambda: room_taken(receiver) <= ROOM_FOR_THREE)


@pytest.mark.parametrize("size", ["lots", "-1GB", 0])
def test_a_wrong_size_is_named(stage, size):
    with pytest.raises(InputError, match="disk"):
        stage.receiver(disk=size)


@pytest.fixture
def resting(stage, monkeypatch):
    """A receiver whose store has six names, of which it keeps at most three awake."""
    monkeypatch.setattr(cache, "_AWAKE", 1)
    stage.tx.rekey(2, {stage.tx.key: ["*"], (guest := new_key()): ["*"]})
    tenants(stage, 5)
    stage.publish(1, key=guest)
    receiver = stage.receiver(max_loaded=2)
    eventually(lambda: len(list(receiver.store.glob("adapters/*/current"))) == 6)
    eventually(lambda: NAME not in receiver._follower.cache.awake)
    return receiver


def test_a_name_at_rest_has_no_updater_and_answers_with_no_download(stage, resting):
    before = stage.tx.sent_bytes
    assert len(resting._follower.cache.awake) <= 3
    assert lent(resting, NAME).version == 1 and stage.tx.sent_bytes == before


@pytest.mark.parametrize("event", ["delete", "revoke"])
def test_a_name_at_rest_is_erased_at_once(stage, resting, event):
    if event == "delete":
        stage.offer(2, None, action=ACTION_DELETE)
    else:
        stage.tx.rekey(3, {stage.tx.key: ["*"]})
    eventually(lambda: NAME not in stored(resting))
    assert not (resting.store / "adapters" / NAME / "current").is_symlink()
    with pytest.raises(NotFoundError):
        lent(resting, NAME)


def test_an_older_head_is_refused_for_a_name_that_was_only_known(stage):
    pointers = tenants(stage, 4, WIDTH)
    old = stage.tx.head(1, stage.release(1))
    stage.offer(3, stage.release(3), deleted_at=2)
    stage.stall(pointers["t2"]), stage.stall(pointers["t3"])
    receiver = stage.receiver(max_loaded=2)
    eventually(lambda: receiver.ready)
    stage.tx.offer(old)
    assert "older than head 3" in stage.says("refused").reason


def test_a_version_fetched_in_advance_that_the_engine_refuses_gives_way(stage, engine):
    engine.refuses.add(2)
    tenants(stage, 2)
    stage.publish(2, fallback=stage.release(1))
    receiver = stage.receiver(engine=engine, max_loaded=2)
    assert stage.says("live", 2).untested
    assert lent(receiver, NAME).version == 1
    assert not stage.says("refused", 1).untested


def test_a_pinned_version_is_fetched_on_request_unless_it_is_withdrawn(stage, engine):
    first, second = stage.release(1), stage.release(2)
    stage.tx.versions = [
        pb.Version(version=1, head=stage.tx.head(1, first), pinned=True),
        pb.Version(version=2, head=stage.tx.head(2, second)),
        pb.Version(version=3, head=stage.tx.head(3, stage.release(3), new_key()), pinned=True),
    ]
    newest = stage.publish(5)
    receiver = stage.receiver(engine=engine)
    assert lent(receiver, f"{NAME}@1").digest == first.release
    assert lent(receiver, NAME).version == 5
    for unpinned_or_forged in (2, 3):
        with pytest.raises(GoneError, match="pin"):
            lent(receiver, f"{NAME}@{unpinned_or_forged}")
    stage.offer(6, newest, withdrawn=[VersionRange(first=1, last=1)])
    eventually(lambda: on_disk(receiver) == {newest.release})
    with pytest.raises(GoneError):
        lent(receiver, f"{NAME}@1")


def test_a_canary_of_requests_takes_its_share_and_keeps_its_sessions(stage, engine):
    stable, canary = stage.release(1), stage.release(2)
    stage.offer(2, stable, canary=canary, canary_share=0.25, canary_of_requests=True)
    receiver = stage.receiver(engine=engine, grace=0)
    drawn = [lent(receiver, NAME, session=f"user-{number}") for number in range(400)]
    assert stage.says("live", 1).canary == canary
    assert 70 < sum(each.is_canary for each in drawn) < 130
    assert all(each.is_canary == (each.version == 2) for each in drawn)
    again = [lent(receiver, NAME, session=f"user-{number}") for number in range(400)]
    assert [each.version for each in again] == [each.version for each in drawn]
    assert {lent(receiver, NAME).version for _ in range(200)} == {1, 2}
    stage.offer(3, canary)
    stage.says("live", 2)
    assert {lent(receiver, NAME).version for _ in range(50)} == {2}
    assert engine.calls.count("load support@2") == 1


@pytest.mark.parametrize("end", ["refused", "rolled back"])
def test_a_canary_of_requests_that_ends_leaves_every_request_to_the_stable(stage, engine, end):
    stable, canary = stage.release(1), stage.release(2)
    if end == "refused":
        engine.refuses.add(2)
    receiver = stage.receiver(engine=engine)
    stage.offer(2, stable, canary=canary, canary_share=0.9, canary_of_requests=True)
    stage.says("refused" if end == "refused" else "live", 1)
    if end == "rolled back":
        stage.offer(3, stable, withdrawn=[VersionRange(first=2, last=2)])
        eventually(lambda: stage.report().sequence == 3)
    assert {lent(receiver, NAME).version for _ in range(50)} == {1}


@pytest.mark.parametrize("missed", ["rollback", "deletion"])
def test_a_withdrawal_heard_on_a_full_disk_holds_across_a_restart(stage, tmp_path, missed):
    filler = stage.enter_context(small_disk(tmp_path / "store"))
    stage.publish(1)
    with stage.receiver() as receiver:
        stage.says("live", 1)
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(17 << 20))
    stage.stall(third := stage.release(3))
    withdrawn = {"withdrawn": [VersionRange(first=1, last=1)]}
    stage.offer(3, third, **(withdrawn if missed == "rollback" else {"deleted_at": 2}))
    with stage.receiver() as receiver:
        eventually(lambda: not on_disk(receiver) and not versions(receiver))
    stage.tx.close()
    with pytest.raises(NotFoundError):
        lent(stage.receiver(), NAME)


def test_a_receiver_leaves_no_thread_behind(stage, engine):
    stage.publish(1)
    with stage.receiver(engine=engine) as receiver:
        receiver.wait(NAME)
    eventually(lambda: not [t for t in threading.enumerate() if t.name.startswith("epaup")])


class LinkingEngine(StandInEngine):
    """Like a server's, its folders of links go only when it is checked."""

    concurrent = True

    def __init__(self, folder):
        super().__init__()
        self._folder, self._unloaded = folder, []

    def load(self, release):
        shutil.copytree(release.path, self._folder / release.label, copy_function=os.link)
        return super().load(release)

    def unload(self, held):
        super().unload(held)
        self._unloaded.append(held.release.label)

    def lost(self, loaded):
        while self._unloaded:
            shutil.rmtree(self._folder / self._unloaded.pop())
        return super().lost(loaded)


def test_a_request_for_room_does_not_wait_for_the_engines_next_check(stage, monkeypatch):
    monkeypatch.setattr(follower, "_ENGINE_CHECK_SECONDS", 3600)
    pointers = tenants(stage, 10, WIDTH)
    engine = LinkingEngine(stage.folder / "store/engine")
    receiver = stage.receiver(engine=engine, grace=0, max_loaded=2, disk=ROOM_FOR_THREE)
    eventually(lambda: receiver.ready)
    for name in list(pointers)[2:]:
        assert lent(receiver, name).digest == pointers[name].release
