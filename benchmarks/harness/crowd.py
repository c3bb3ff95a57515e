"""Many receivers in one process, for benchmarks/scale.py. Each has connections of its own."""

import asyncio
import contextlib
import resource
import secrets
import ssl
import threading
import time
from pathlib import Path
from typing import NamedTuple

from epaup.formats.release import blob_id, route_recipe
from epaup.transport.channel import CLIENT_OPTIONS, grpc
from epaup.trust.invite import SERVER_NAME, home_invite
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.release_pb2 import Record
from epaup_proto.v1.transmitter_pb2_grpc import TransmitterStub
from epaup_proto.v1.trust_pb2 import Head
from epaup_rx import Receiver


class Watcher(NamedTuple):
    for_heads: TransmitterStub
    for_weights: TransmitterStub
    identity: pb.ReceiverIdentity
    call: grpc.aio.UnaryStreamCall


class Light:
    """Clients that make a receiver's calls, with its keepalive, and verify and store nothing."""

    def __init__(self, home):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._invite = home_invite(Path(home))
        self._options = {"metadata": (("authorization", f"Bearer {self._invite.token}"),)}
        self._watchers = {}
        self._stalled = []
        self._channels = []
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def watch(self, name, count):
        async def join():
            stub, identity = self._connect(), pb.ReceiverIdentity(secret=secrets.token_bytes(16))
            call = stub.Watch(pb.WatchRequest(patterns=[name], receiver=identity), **self._options)
            await call.read()
            for_weights = self._connect()  # A receiver opens it at once, and keeps it.
            await for_weights.List(pb.ListRequest(), **self._options)
            self._watchers.setdefault(name, []).append(Watcher(stub, for_weights, identity, call))

        for start in range(0, count, 100):
            self._all(join() for _ in range(min(100, count - start)))

    def hear(self, name):
        """When the last watcher has the next head."""
        self._states = self._all(each.call.read() for each in self._watchers[name])
        self._head = Head.FromString(self._states[0].heads[0].head.payload)
        return time.time()

    def fetch(self, name):
        async def fetch(stub):
            call = await self._open_blob(stub, name, self._head.stable.record)
            return sum([len(chunk.data) async for chunk in call])

        return sum(self._all(fetch(each.for_weights) for each in self._watchers[name]))

    def report(self, name):
        """Seconds until the catalog holds every watcher's report."""
        live = pb.NameReport(
            name=name, sequence=self._head.sequence, phase=pb.PHASE_LIVE, live=self._head.stable
        )

        async def report(stub, identity):
            await stub.Report(pb.ReportRequest(receiver=identity, reports=[live]), **self._options)

        began = time.perf_counter()
        self._all(report(each.for_heads, each.identity) for each in self._watchers[name])
        return time.perf_counter() - began

    def stall(self, name, count):
        """Each takes one chunk of the name's blob, and no more."""

        async def stall():
            stub = self._connect()
            state = await stub.List(pb.ListRequest(patterns=[name]), **self._options)
            head = Head.FromString(state.heads[0].head.payload)
            call = await self._open_blob(stub, name, head.stable.record)
            self._stalled.append(call)
            await call.read()

        self._all(stall() for _ in range(count))

    def close(self):
        self._all(channel.close() for channel in self._channels)

    async def _open_blob(self, stub, name, record):
        found = await stub.GetRecord(pb.GetRecordRequest(name=name, record=record), **self._options)
        blob = blob_id(route_recipe(Record.FromString(found.record)))
        return stub.Fetch(pb.FetchRequest(name=name, blob=blob), **self._options)

    def _connect(self):
        authority = ssl.DER_cert_to_PEM_cert(self._invite.ca_certificate).encode()
        ours = [("grpc.ssl_target_name_override", SERVER_NAME), ("grpc.enable_http_proxy", 0)]
        credentials = grpc.ssl_channel_credentials(authority)
        channel = grpc.aio.secure_channel(self._invite.address, credentials, CLIENT_OPTIONS + ours)
        self._channels.append(channel)
        return TransmitterStub(channel)

    def _all(self, jobs):
        async def gather():
            return await asyncio.gather(*jobs)

        return asyncio.run_coroutine_threadsafe(gather(), self._loop).result()


class Real:
    """Whole receivers, which verify, decode and store."""

    def __init__(self, home, folder, count, mirror=None):
        self._stack = contextlib.ExitStack()
        self._receivers = [
            self._stack.enter_context(
                Receiver(store=Path(folder, str(n)), home=home, mirror=mirror)
            )
            for n in range(count)
        ]

    def wait(self, name, version):
        for receiver in self._receivers:
            receiver.wait(name, version, 300)

    def close(self):
        self._stack.close()
