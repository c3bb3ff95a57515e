import contextlib
import itertools
import threading

import httpx
import pytest

from epaup import Client
from epaup.errors import UnavailableError
from epaup_rx import Receiver
from epaup_tx import Publisher
from epaup_tx.admin import Admin
from tests.cluster.servers import Postgres, Seaweed, balancer, free_ports, running
from tests.fleet import Fleet, eventually
from tests.synthetic import Training, weights_of
from tests.system.test_drafts import Steps
from tests.transmitter.steps import open_repository


class Replicas:
    """Each starts in a new, empty home, and has no key."""

    def __init__(self, fleet, count):
        self.fleet, self._homes = fleet, itertools.count()
        self.addresses = [f"127.0.0.1:{port}" for port in free_ports(count)]
        self.daemons = [self._spawn(address) for address in self.addresses]
        for daemon in self.daemons:
            daemon.wait_for("listening on")

    def replace(self, place):
        self.daemons[place].kill()
        self.daemons[place] = self._spawn(self.addresses[place])
        self.daemons[place].wait_for("listening on")

    def _spawn(self, address):
        home = {"EPAUP_HOME": str(self.fleet.folder / f"replica-{next(self._homes)}")}
        options = ["--replica", "--listen", address, "--metrics", "127.0.0.1:0", "--keep", "9999"]
        return self.fleet.spawn("epaup-tx", "serve", *options, env=home)


@pytest.fixture
def cluster(backends, tmp_path):
    with Fleet(tmp_path, serve=False) as fleet, Admin() as admin:
        fleet.env |= backends
        admin.invite()  # Founds the fleet, with its keys in this home.
        yield fleet, admin


def test_a_draft_reaches_another_replicas_receiver_before_its_head(cluster, tmp_path):
    fleet, admin = cluster
    near, far = (admin.invite("publish", address=at).invite for at in Replicas(fleet, 2).addresses)
    with (
        Receiver(store=tmp_path / "store", invite=far) as receiver,
        Publisher(invite=near) as publisher,
    ):
        steps = Steps(publisher, receiver, tmp_path)
        for _ in range(2):
            steps.publish(before_head=steps.wait_until_decoded)
    with open_repository() as repository:
        eventually(lambda: len(repository.blobs.listing("a")) <= 3)  # The segments go.


def test_a_publish_through_one_replica_reaches_the_receivers_of_all(cluster, tmp_path):
    fleet, admin = cluster
    replicas, training = Replicas(fleet, 2), Training()
    invites = [admin.invite("publish", address=address) for address in replicas.addresses]
    with contextlib.ExitStack() as stack:
        receivers = [
            stack.enter_context(Receiver(store=tmp_path / made.id, invite=made.invite))
            for made in invites
        ]
        # Through each replica, and then straight to the back ends.
        for invite in [*(made.invite for made in invites), None]:
            with Publisher(invite=invite) as publisher:
                done = publisher.publish(training.step().save(tmp_path / "a"), "support", wait=True)
                assert len(done.receivers) == len(publisher.status("support")[0].receivers) == 2
            for receiver in receivers:
                assert weights_of(receiver.live()["support"].path) == weights_of(tmp_path / "a")
        admin.revoke_invite(invites[1].id)
        eventually(lambda: sum(r.connected for r in admin.status("support")[0].receivers) == 1)
    assert [path for path in tmp_path.glob("replica-*/**/*") if path.is_file()] == []


def test_nothing_acknowledged_is_lost_when_everything_is_killed_in_turn(cluster, tmp_path):
    fleet, admin = cluster
    replicas, acknowledged, stop = Replicas(fleet, 3), {}, threading.Event()
    failures, surprises = [], []

    def train(name, invite):
        training = Training(seed=len(name))
        with Publisher(invite=invite) as publisher:
            while not stop.wait(0.2):
                folder = training.step().save(tmp_path / name)
                try:
                    done = publisher.publish(folder, name)
                    acknowledged[name, done.version] = weights_of(folder)
                except UnavailableError as error:
                    failures.append(error)
                except Exception as error:
                    surprises.append(error)

    def each_trainer_publishes():
        before = set(acknowledged)
        eventually(lambda: {name for name, _ in set(acknowledged) - before} == set(names), 90)

    names = ["a", "bb"]
    with balancer(replicas.addresses) as front, contextlib.ExitStack() as stack:
        invite = admin.invite("publish", address=front.address).invite
        receivers = [
            stack.enter_context(Receiver(store=tmp_path / f"store-{n}", invite=invite))
            for n in range(4)
        ]
        trainers = [threading.Thread(target=train, args=(name, invite)) for name in names]
        for trainer in trainers:
            trainer.start()
        try:
            each_trainer_publishes()
            for place in range(3):
                replicas.replace(place)
                each_trainer_publishes()
            for server in (running(Postgres), running(Seaweed)):
                server.stop()
                try:
                    failures.clear()
                    eventually(lambda: failures, 90)
                finally:
                    server.start()
                each_trainer_publishes()
        finally:
            stop.set()
            for trainer in trainers:
                trainer.join()
        assert surprises == []
        with Client(invite=invite) as client:
            for (name, version), weights in sorted(acknowledged.items()):
                assert weights_of(client.fetch(f"{name}@{version}")) == weights
            for info in client.list():
                for receiver in receivers:
                    receiver.wait(info.name, info.version, 90)
            eventually(
                lambda: (
                    [
                        sum(r.current and r.connected for r in status.receivers)
                        for status in client.status()
                    ]
                    == [4, 4]
                )
            )
    assert all("Traceback" not in daemon.log for daemon in fleet.daemons)


def test_a_replica_is_not_ready_while_its_catalog_is_down(cluster):
    fleet, _ = cluster
    url = Replicas(fleet, 1).daemons[0].wait_for(r"health on (\S+)")[1]

    def answers(path):
        return httpx.get(url + path, trust_env=False).status_code

    assert answers("/readyz") == 200
    running(Postgres).stop()
    try:
        eventually(lambda: answers("/readyz") == 503)
        assert answers("/healthz") == 200
    finally:
        running(Postgres).start()
    eventually(lambda: answers("/readyz") == 200)
