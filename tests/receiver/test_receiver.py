"""The order of a swap, leases, limits and the SDK, over a stand-in engine that checks each call."""

import asyncio
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from epaup import Client
from epaup.errors import ConflictError, NotFoundError, RefusedError, WaitError
from epaup_rx import Receiver, borrow
from epaup_rx.sync import follower
from epaup_tx import Publisher
from tests.fleet import eventually
from tests.receiver.stand_in import StandInEngine
from tests.synthetic import Training, square, weights_of


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr(follower, "_ENGINE_CHECK_SECONDS", 0.125)


@pytest.fixture
def engine():
    return StandInEngine()


@pytest.fixture
def publish(fleet, tmp_path):
    training = Training(square(1, 64))
    with Publisher() as publisher:

        def step(name="a", **options):
            folder = training.step(1e-3).save(tmp_path / "adapter")
            published = publisher.publish(folder, name, **{"wait": True, **options})
            step.contents[name, published.version] = weights_of(folder)
            return published

        step.contents = {}
        yield step


def folders(receiver, name="a"):
    return len(list((receiver.store / "adapters" / name).glob("?" * 64)))


def test_a_swap_loads_probes_switches_drains_unloads_and_deletes(publish, engine):
    with Receiver(engine=engine, grace=0) as receiver:
        publish()
        with receiver.use("a") as old:
            publish(), publish()
            with receiver.use("a") as new:
                assert (old.version, new.version, new.engine_name) == (1, 3, "engine/a@3")
            eventually(lambda: engine.labels() == {"a@1", "a@3"})
            assert weights_of(old.path) == publish.contents["a", 1]
        eventually(lambda: not old.path.exists())
        assert folders(receiver) == 2
    assert engine.calls == [
        *(f"{call} a@{n}" for n in (1, 2, 3) for call in ("load", "probe")),
        "unload a@2",
        "unload a@1",
    ]


def test_the_version_before_can_be_asked_for_and_older_ones_cannot(publish, engine):
    with Receiver(engine=engine, grace=0) as receiver:
        publish(), publish(), publish()
        with receiver.use("a@2") as pinned:
            assert pinned.loaded.probed and weights_of(pinned.path) == publish.contents["a", 2]
        for wanted in ("a@1", "a@4", "b"):
            with pytest.raises(NotFoundError, match="not live"), receiver.use(wanted, timeout=0):
                pass


def test_a_replaced_version_stays_for_its_grace(fleet, publish, engine):
    with Receiver(engine=engine, grace=5, store=fleet.home / "store"):
        publish(), publish()
        assert engine.labels() == {"a@1", "a@2"}
        assert fleet.json("epaup-rx", "status")["names"][0]["engine_name"] == "engine/a@2"
        eventually(lambda: engine.labels() == {"a@2"})


@pytest.mark.parametrize(
    ("fault", "reason"), [("refuses", "too high"), ("fails_probe", "nonsense")]
)
def test_a_refusal_stands_and_the_live_version_keeps_serving(publish, engine, fault, reason):
    getattr(engine, fault).add(2)
    with Receiver(engine=engine, grace=0) as receiver:
        publish()
        for attempt in (publish, lambda: receiver.wait("a", 2)):
            with pytest.raises(RefusedError, match=reason):
                attempt()
        with (
            receiver.use("a") as adapter,
            pytest.raises(NotFoundError),
            receiver.use("a@2", timeout=0),
        ):
            pass
        assert adapter.version == 1 and engine.labels() == {"a@1"}
        publish()
        assert engine.calls.count("load a@2") == 1


def test_an_engine_that_restarts_is_filled_again_without_a_request(publish, engine):
    with Receiver(engine=engine, grace=0) as receiver, Client() as client:
        publish(), publish("b")
        engine.is_down = True
        engine.held.clear()
        eventually(lambda: "down" in client.status("b")[0].receivers[0].reason)
        assert not receiver.ready
        for _ in range(5):
            with pytest.raises(WaitError):
                publish(timeout=0.2)
        eventually(lambda: folders(receiver) == 2)
        engine.is_down = False
        eventually(lambda: engine.labels() == {"a@6", "b@1"})
        eventually(lambda: receiver.ready and all(n.receivers[0].current for n in client.status()))


def test_a_restart_with_the_engine_down_serves_once_it_is_up(publish, engine, tmp_path):
    with Receiver(engine=engine, store=tmp_path / "store"):
        publish(), publish(), publish()
    engine.is_down = True
    engine.held.clear()
    with Receiver(engine=engine, store=tmp_path / "store") as receiver, Client() as client:
        eventually(lambda: "down" in client.status("a")[0].receivers[0].reason)
        engine.is_down = False
        eventually(lambda: folders(receiver) == 2 and engine.labels() == {"a@3"})


def test_the_last_good_version_returns_with_the_engine_though_the_head_is_refused(
    fleet, publish, engine, tmp_path
):
    with Receiver(engine=engine, store=tmp_path / "store"):
        publish()
    publish(wait=False, expires="1s")
    time.sleep(2)
    engine.is_down = True
    engine.held.clear()
    with Receiver(engine=engine, store=tmp_path / "store") as receiver, Client() as client:
        eventually(lambda: "expired" in client.status("a")[0].receivers[0].reason)
        engine.is_down = False
        assert eventually(receiver.live)["a"].version == 1


def test_a_receiver_gets_ready_though_heads_outrun_it(publish, engine, monkeypatch):
    publish(wait=False)
    probe, overtaking = engine.probe, threading.Event()

    def probe_while_another_comes(held):
        if not overtaking.is_set():
            publish(wait=False)
            time.sleep(0.1)
        probe(held)

    monkeypatch.setattr(engine, "probe", probe_while_another_comes)
    with Receiver(engine=engine) as receiver:
        try:
            eventually(lambda: receiver.ready)
        finally:
            overtaking.set()


def test_no_link_outlives_a_revocation_or_a_narrower_follow(fleet, publish, engine):
    engine.refuses.add(2)
    with Receiver(engine=engine, store=fleet.home / "store"):
        publish("b"), publish()
    engine.held.clear()
    with (
        Receiver(engine=engine, store=fleet.home / "store", follow="a") as receiver,
        Client() as client,
    ):
        with pytest.raises(RefusedError):
            publish(timeout=float("inf"))
        fleet.json("epaup-tx", "keys", "revoke", client.list()[0].key, "--no-resign")
        eventually(lambda: not list(receiver.store.glob("adapters/*/current")))


def test_many_names_are_loaded_on_demand_within_the_limit(publish, engine, tmp_path):
    names = [f"tenant-{number}" for number in range(30)]
    for name in names:
        publish(name, wait=False)
    for _ in ("from nothing", "from its store"):
        engine.held.clear()
        with Receiver(engine=engine, max_loaded=3, store=tmp_path / "store") as receiver:
            eventually(lambda: receiver.ready, 60)

            def request(name):
                with receiver.use(name, timeout=0) as adapter:
                    assert adapter.loaded in engine.held and adapter.loaded.probed
                    return weights_of(adapter.path) == publish.contents[name, 1]

            with ThreadPoolExecutor(8) as pool:
                assert all(pool.map(request, random.Random(0).choices(names, k=300)))
    assert engine.most == 3


def test_requests_during_swaps_always_get_a_whole_probed_version(publish, engine):
    stop = threading.Event()

    def client():
        seen = []
        while not stop.wait(0.001):
            with receiver.use("a", timeout=0) as adapter:
                assert adapter.loaded.probed and adapter.loaded in engine.held
                seen.append((adapter.version, weights_of(adapter.path)))
        return seen

    with Receiver(engine=engine, grace=0, max_loaded=2) as receiver, ThreadPoolExecutor(4) as pool:
        publish()
        clients = [pool.submit(client) for _ in range(4)]
        try:
            for _ in range(15):
                publish()
        finally:
            stop.set()
    for seen in (future.result() for future in clients):
        assert seen == sorted(seen) and len(set(seen)) > 1
        assert all(content == publish.contents["a", version] for version, content in seen)


def test_a_new_process_gets_the_newest_version_not_its_stores(publish):
    with Receiver():
        publish()
    publish(wait=False)
    with Receiver() as receiver, receiver.use("a") as adapter:
        assert adapter.version == 2


def test_a_store_has_one_owner_and_each_receiver_takes_its_own(fleet):
    with Receiver() as first, Receiver() as second:
        assert first.store != second.store and first.id != second.id
        with pytest.raises(ConflictError, match="another running receiver"):
            Receiver(store=first.store)
    with Receiver() as again:
        assert again.id == first.id


def test_callbacks_hear_of_each_change_even_if_one_fails(publish):
    heard = []
    with Receiver(follow="a*") as receiver, Publisher() as publisher:
        receiver.on_change(lambda name, release: 1 / 0)
        receiver.on_change(lambda name, release: heard.append(release and release.label))
        publish(), publish("b", wait=False), publish()
        publisher.retire("a", wait=True)
        eventually(lambda: heard == ["a@1", "a@2", None])
        with pytest.raises(NotFoundError, match="does not follow"):
            receiver.wait("b")


def test_asyncio_use_leaves_the_loop_free_and_leaks_no_lease(publish, engine):
    async def use(name):
        async with receiver.use_async(name) as adapter:
            return adapter.version

    async def scenario():
        waiting, abandoned = asyncio.create_task(use("a")), asyncio.create_task(use("a"))
        second = asyncio.create_task(receiver.wait_async("a", 2))
        await asyncio.sleep(0.05)
        abandoned.cancel()
        await asyncio.to_thread(publish)
        assert await waiting == 1 and not second.done()
        await asyncio.to_thread(publish)
        assert (await second).version == 2

    with Receiver(engine=engine, grace=0) as receiver:
        asyncio.run(scenario())
        eventually(lambda: engine.labels() == {"a@2"})


def test_the_client_watches_verified_heads(publish):
    publish(wait=False)
    with Client() as client:
        heads = client.watch("a")
        assert next(heads).version == 1
        digest = publish(wait=False).digest
        assert (next(heads).digest, client.list()[0].version) == (digest, 2)


def test_a_process_beside_the_daemon_borrows_mapped_tensors(fleet, publish):
    fleet.spawn("epaup-rx", "serve").wait_for("connected to")
    publish()
    with borrow("a") as adapter:
        for _ in range(3):
            publish()
        assert weights_of(adapter.path) == publish.contents["a", 1]
        assert {tuple(tensor.shape) for tensor in adapter.tensors.values()} == {(8, 64), (64, 8)}
        with borrow("a") as newer:
            assert newer.version == 4
    eventually(lambda: not adapter.path.exists())
    with pytest.raises(NotFoundError), borrow("b", timeout=0):
        pass


def test_a_receiver_left_open_does_not_hold_up_the_exit(fleet):
    script = "from epaup_rx import Receiver; Receiver()"
    assert (
        subprocess.run([sys.executable, "-c", script], env=os.environ, timeout=60).returncode == 0
    )
