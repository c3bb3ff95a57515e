"""Whom a wait counts, on a real transmitter, with receivers that say what the test tells them."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from epaup.errors import InputError, RefusedError, WaitError
from epaup.transport.connection import Connection
from epaup.trust.invite import home_invite
from epaup_proto.v1 import transmitter_pb2 as pb
from tests.fleet import Fleet, eventually
from tests.transmitter.steps import Trainer


class Puppet:
    def __init__(self, home, name, secret=b"s", instance="1", is_cache=False):
        self._name = name
        self._identity = pb.ReceiverIdentity(secret=secret * 32, instance=instance, label=instance)
        self._identity.serves_on_request = is_cache
        self._connection = Connection(lambda: home_invite(home))
        self.connect()

    def connect(self):
        request = pb.WatchRequest(patterns=[self._name], receiver=self._identity)
        self._states = self._connection.watch(request)
        next(self._states)

    def say(self, sequence, phase=pb.PHASE_LIVE, runs=None, **more):
        live = {"version": runs or sequence}
        said = pb.NameReport(name=self._name, sequence=sequence, phase=phase, live=live, **more)
        self._connection.report(pb.ReportRequest(receiver=self._identity, reports=[said]))

    def stop(self):
        self._connection.report(pb.ReportRequest(receiver=self._identity, is_stopping=True))

    def close(self):
        self._states.close()
        self._connection.close()


class Rig:
    def __init__(self, fleet, name, stack):
        self.fleet = fleet
        self.name = name
        self._stack = stack
        self.trainer = stack.enter_context(Trainer(fleet.folder / name, home=fleet.home))
        self._pool = stack.enter_context(ThreadPoolExecutor(1))

    def receiver(self, **identity):
        puppet = Puppet(self.fleet.home, self.name, **identity)
        return self._stack.enter_context(contextlib.closing(puppet))

    def publish(self, **options):
        """Gives its future, once it has begun to wait."""
        waiting = threading.Event()
        self.counts = []

        def note(task, done, total):
            if task == "waiting for receivers":
                self.counts.append((done, total))
                waiting.set()

        future = self._pool.submit(
            self.trainer.step, self.name, wait=True, timeout=20, progress=note, **options
        )
        future.add_done_callback(lambda _: waiting.set())
        assert waiting.wait(30)
        return future

    def receivers(self):
        return self.trainer.status(self.name)[0].receivers


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("waiting")) as fleet:
        yield fleet


@pytest.fixture
def rig(shared, request):
    with contextlib.ExitStack() as stack:
        yield Rig(shared, request.node.name[5:45], stack)


def test_each_copy_of_one_store_is_waited_for(rig):
    first, second = rig.receiver(instance="1"), rig.receiver(instance="2")
    published = rig.publish()
    first.say(1)
    eventually(lambda: (1, 2) in rig.counts)
    assert not published.done()
    second.say(1)
    assert [r.instance for r in published.result().receivers] == ["1", "2"]
    assert published.result().followers == 2


def test_a_receiver_that_restarts_takes_its_own_place(rig):
    before = rig.receiver(secret=b"r", instance="1")
    published = rig.publish()
    before.close()
    eventually(lambda: not rig.receivers()[0].connected)
    rig.receiver(secret=b"r", instance="2").say(1)
    assert [r.instance for r in published.result().receivers] == ["2"]
    assert len(rig.receivers()) == 1


def test_another_base_and_a_held_version_are_not_waited_for(rig):
    ours, other, held = (rig.receiver(secret=secret) for secret in (b"a", b"b", b"c"))
    published = rig.publish()
    other.say(1, pb.PHASE_OTHER_BASE)
    held.say(0, pb.PHASE_FETCHING, held_at=7)
    ours.say(1)
    assert [r.state for r in published.result().receivers] == ["live"]
    assert "1 of 1 receivers current" in rig.fleet.tx("status", published.result().name).stdout


def test_a_base_that_no_follower_has_is_a_refusal(rig):
    other = rig.receiver(secret=b"o")
    published = rig.publish()
    other.say(1, pb.PHASE_OTHER_BASE, reason="it is for another model")
    with pytest.raises(RefusedError, match="another model"):
        published.result()


def test_a_canary_that_reached_no_receiver_fails(rig):
    receiver = rig.receiver(secret=b"n")
    published = rig.publish()
    receiver.say(1)
    published.result()
    published = rig.publish(canary=1e-9)
    receiver.say(2, runs=1)
    with pytest.raises(WaitError, match="reached no receiver"):
        published.result()


def test_a_canary_that_reaches_no_one_says_so_without_a_wait(rig, caplog):
    rig.receiver(secret=b"w")
    rig.trainer.step(rig.name)
    rig.trainer.step(rig.name, canary="100%")
    rig.trainer.step(rig.name, canary=1e-9, of="requests")
    assert not caplog.text
    rig.trainer.step(rig.name, canary=1e-9)
    assert "reached no receiver: none of the 1 following" in caplog.text


def test_a_canary_of_requests_is_live_beside_the_stable_version(rig):
    receiver = rig.receiver(secret=b"q")
    rig.trainer.step(rig.name)
    published = rig.publish(canary="1%", of="requests")
    receiver.say(2, runs=1, canary={"version": 2})
    assert published.result().canary_of == "requests"
    [status] = rig.trainer.status(rig.name)
    assert (status.canary_of, status.canary_share) == ("requests", 0.01)
    assert [(r.version, r.canary_version, r.current) for r in status.receivers] == [(1, 2, True)]
    published = rig.publish(canary="1%", of="requests")
    receiver.say(3, runs=1)
    with pytest.raises(WaitError, match="no receiver gives its canary any requests"):
        published.result()
    assert rig.trainer.promote(rig.name).canary_of is None


@pytest.mark.parametrize("options", [{"of": "requests"}, {"canary": "1%", "of": "users"}])
def test_a_canary_of_nothing_is_refused(trainer, options):
    with pytest.raises(InputError, match=options["of"]):
        trainer.step(**options)


def test_a_cache_is_waited_for_and_counts_only_while_it_holds_the_name(rig):
    cache = rig.receiver(secret=b"k", is_cache=True)
    published = rig.publish()
    assert [(r.state, r.follows_head) for r in rig.receivers()] == [("on_request", False)]
    assert rig.counts[-1] == (0, 1)
    cache.say(1)
    published.result()
    assert [(r.state, r.follows_head) for r in rig.receivers()] == [("live", True)]
    cache.say(1, pb.PHASE_ON_REQUEST)
    published = rig.publish()
    assert rig.counts[-1] == (0, 1)
    cache.say(2, pb.PHASE_ON_REQUEST)
    assert [r.sequence for r in published.result().receivers] == [2]


def test_a_receiver_that_stops_on_purpose_is_not_missed(rig):
    stays, leaves = (rig.receiver(secret=f"stop{n}".encode(), instance=n) for n in "12")
    published = rig.publish()
    stays.say(1)
    leaves.stop()
    assert [r.instance for r in published.result().receivers] == ["1"]
    assert [r.state for r in rig.receivers()] == ["live"]
    assert rig.trainer.step(rig.name).followers == 1


def test_a_wait_for_receivers_that_are_away_names_them(rig):
    rig.trainer.step(rig.name)
    rig.receiver(secret=b"away", instance="edge-1").close()
    eventually(lambda: not rig.receivers()[0].connected)
    with pytest.raises(WaitError, match="edge-1 did, and went away") as raised:
        rig.publish().result()
    assert "epaup-tx serve" not in raised.value.hint


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_receivers_from_before_a_restart_are_waited_for(shared, end):
    with contextlib.ExitStack() as stack:
        rig = Rig(shared, end, stack)
        quick, slow = (rig.receiver(secret=f"{end}{n}".encode()) for n in range(2))
        getattr(shared.server, end)()
        shared.serve()
        quick.connect()
        published = rig.publish()
        quick.say(1)
        eventually(lambda: (1, 2) in rig.counts)
        assert not published.done()
        slow.connect()
        slow.say(1)
        assert len(published.result().receivers) == 2
