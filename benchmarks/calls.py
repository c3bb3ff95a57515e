"""The SDK's calls and the gRPC and HTTP interfaces, on loopback, from a process that is warm."""

import contextlib
import http.client
import itertools
import os
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.harness import practice
from benchmarks.harness.inputs import ADAPTERS, REAL_RATE
from benchmarks.harness.links import Link
from benchmarks.harness.rows import Row, medians, settle
from epaup.formats.release import blob_id
from epaup.system import disk
from epaup.transport import connection
from epaup.trust.invite import home_invite
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.release_pb2 import Record
from epaup_proto.v1.trust_pb2 import Head
from epaup_rx import Receiver, borrow
from epaup_tx import Admin, Publisher
from tests.fleet import Fleet
from tests.synthetic import Training

ANYWHERE = "127.0.0.1:0"


class Bench:
    """A transmitter with every port open, and an adapter published as "a"."""

    def __init__(self, stack, adapter):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ports = "--metrics", ANYWHERE, "--mirror-listen", ANYWHERE
        self.fleet = stack.enter_context(Fleet(folder, *ports))
        self.publisher = stack.enter_context(Publisher(self.fleet.home))
        self._training = Training(*ADAPTERS[adapter], seed=7)
        self.publisher.publish(self.step(), "a")
        invite = home_invite(self.fleet.home)
        opened = connection._connect(invite)
        channel, self.stub = opened.channel, opened.stub
        self.token = {"metadata": [("authorization", f"Bearer {invite.token}")]}
        self._health = health_pb2_grpc.HealthStub(stack.enter_context(channel))
        [named] = self.stub.List(pb.ListRequest(patterns=["a"]), **self.token).heads
        self.record = pb.GetRecordRequest(
            name="a", record=Head.FromString(named.head.payload).stable.record
        )

    def step(self):
        return self._training.step(REAL_RATE).save(self.fleet.folder / "adapter")

    def empty_call(self):
        self._health.Check(health_pb2.HealthCheckRequest())

    def durable_call(self):
        self.empty_call()
        disk.write_file(self.fleet.folder / "floor", os.urandom(100))

    def http(self, purpose):
        return self.fleet.server.wait_for(purpose + r" on (\S+)")[1]


def quick_rows(runs):
    """The calls that touch no weights, beside a call that does nothing, or only one durable write."""
    with contextlib.ExitStack() as stack:
        bench = Bench(stack, "1MB")
        fleet, publisher, stub, token = bench.fleet, bench.publisher, bench.stub, bench.token
        admin = stack.enter_context(Admin(fleet.home))
        identity, sequences = pb.ReceiverIdentity(secret=os.urandom(32)), itertools.count()

        def report():
            said = pb.NameReport(name="a", sequence=next(sequences), phase=pb.PHASE_LIVE)
            stub.Report(pb.ReportRequest(receiver=identity, reports=[said]), **token)

        def first_of(call):
            next(call)
            call.cancel()

        def publish(**options):
            return lambda: publisher.publish(bench.step(), "b", **options)

        publish()()
        reads = {
            "gRPC `List`": lambda: stub.List(pb.ListRequest(patterns=["*"]), **token),
            "gRPC `History`": lambda: stub.History(pb.HistoryRequest(name="a"), **token),
            "gRPC `GetRecord`": lambda: stub.GetRecord(bench.record, **token),
            "gRPC `Status`": lambda: stub.Status(pb.StatusRequest(), **token),
            "gRPC `Watch`, first state": lambda: first_of(
                stub.Watch(pb.WatchRequest(patterns=["*"]), **token)
            ),
            "gRPC `WatchStatus`, first state": lambda: first_of(
                stub.WatchStatus(pb.StatusRequest(), **token)
            ),
            "gRPC `Versions`": lambda: stub.Versions(pb.VersionsRequest(name="a"), **token),
            "gRPC `Prepare`": lambda: stub.Prepare(pb.PrepareRequest(name="a"), **token),
            "`Publisher.versions`": lambda: publisher.versions("a"),
            "`Client.list`": publisher.list,
            "`Client.history`": lambda: publisher.history("a"),
            "`Client.status`": publisher.status,
            "`Admin.invites`": admin.invites,
            "`Admin.keys`": admin.keys,
        }
        for what, work in reads.items():
            ours, limit = medians([work, bench.empty_call], 10 * runs)
            yield Row(what, ours, None, limit, "an empty call")
        writes = {
            "gRPC `Report`": (report,),
            "`Publisher.promote`, with gRPC `Commit`": (
                lambda: publisher.promote("b"),
                publish(canary="50%"),
            ),
            "`Publisher.rollback`": (lambda: publisher.rollback("b"), publish()),
            "`Publisher.retire`": (lambda: publisher.retire("b"), publish()),
            "`Publisher.delete`": (lambda: publisher.delete("b"), publish()),
            "`Publisher.pin`": (lambda: publisher.pin("a@1"), lambda: publisher.unpin("a@1")),
            "`Admin.invite`": (admin.invite,),
            "`Admin.rotate_root`": (admin.rotate_root,),
            "`Admin.renew_tls`": (admin.renew_tls,),
            "`Admin.gc`": (admin.gc,),
        }
        for what, (work, *prepare) in writes.items():
            ours, limit = medians([work, bench.durable_call], runs, *prepare)
            yield Row(what, ours, None, limit, "a call and a durable write")

        daemon = fleet.spawn("epaup-rx", "serve", "--follow", "a", "--listen", ANYWHERE)
        front = daemon.wait_for(r"answering on (\S+)")[1]
        daemon.wait_for("is live")
        receiver = stack.enter_context(Receiver(home=fleet.home, follow="a"))
        lenders = {
            "`Receiver.use`": receiver.use,
            "`borrow`": lambda name: borrow(name, fleet.home / "store"),
        }
        for what, lend in lenders.items():

            def use(lend=lend):
                with lend("a"):
                    pass

            ours, limit = medians([use, bench.empty_call], 10 * runs)
            yield Row(what, ours, None, limit, "an empty call")

        metrics = bench.http("health")
        pages = {
            "HTTP transmitter `/healthz`": f"{metrics}/healthz",
            "HTTP transmitter `/metrics`": f"{metrics}/metrics",
            "HTTP receiver `/readyz`": f"{front}/readyz",
            "HTTP receiver `/metrics`": f"{front}/metrics",
            "HTTP receiver `/v1/models`": f"{front}/v1/models",
        }
        for what, url in pages.items():
            target = urlsplit(url)
            with contextlib.closing(http.client.HTTPConnection(target.netloc)) as client:

                def get(client=client, path=target.path):
                    client.request("GET", path)
                    assert client.getresponse().read()

                ours, limit = medians([get, bench.empty_call], 10 * runs)
            yield Row(what, ours, None, limit, "an empty call")


def blob_rows(adapter, runs):
    """One blob down each interface, and up, beside nginx and curl moving the same bytes."""
    with contextlib.ExitStack() as stack:
        bench = Bench(stack, adapter)
        fleet, stub, token = bench.fleet, bench.stub, bench.token
        [recipe] = Record.FromString(stub.GetRecord(bench.record, **token).record).recipes
        blob, site = fleet.home / "transmitter/blobs/a" / blob_id(recipe), fleet.folder / "practice"
        address = stack.enter_context(practice.web_server(site, Link()))
        (site / "bucket/1").mkdir()
        (site / "bucket/1/blob").hardlink_to(blob)
        request = pb.FetchRequest(name="a", blob=blob.name)
        [answer] = stub.Fetch(pb.FetchRequest(name="a", blob=blob.name, way=pb.WAY_MIRROR), **token)
        out, uploader = site / "out", connection.Connection(lambda: home_invite(fleet.home))
        stack.callback(uploader.close)

        def by_nginx():
            subprocess.run(practice.curl_command(site, address, "1", ["blob"], out), check=True)

        def by_grpc():
            with (out / "blob").open("wb") as file:
                file.writelines(chunk.data for chunk in stub.Fetch(request, **token))

        def by_http():
            url = bench.http("mirrors") + answer.link
            subprocess.run(["curl", "-sSf", "--noproxy", "*", "-o", out / "blob", url], check=True)

        def durably_by_nginx():
            by_nginx()
            disk.sync(out / "blob")

        def prepare():
            out.mkdir(exist_ok=True)
            (out / "blob").unlink(missing_ok=True)
            settle(fleet.folder / "adapter")

        works = [
            by_nginx,
            by_grpc,
            by_http,
            durably_by_nginx,
            lambda: uploader.upload("b", recipe, blob),
        ]
        nginx, fetch, mirror, durably, upload = medians(works, runs, prepare)
        yield Row(f"gRPC `Fetch`, {adapter}", fetch, nginx)
        yield Row(f"HTTP blob for mirrors, {adapter}", mirror, nginx)
        yield Row(f"gRPC `Upload`, {adapter}", upload, durably)
