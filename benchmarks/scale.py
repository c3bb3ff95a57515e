"""What one transmitter costs and carries. docs/scaling.md gives the method of each figure."""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from benchmarks.harness.actors import Actor
from benchmarks.harness.links import link
from epaup import Client
from epaup.cli.terminal import print_table
from epaup.names import digest_of
from epaup.store import Store
from epaup.transport.connection import Connection
from epaup.trust.dsse import HEAD_TYPE, sign
from epaup.trust.invite import home_invite
from epaup_proto.v1.release_pb2 import Record
from epaup_proto.v1.trust_pb2 import Head, Ledger, Run
from epaup_rx import Receiver
from epaup_tx import Publisher
from epaup_tx.fleet.home import Home
from epaup_tx.fleet.key_files import load_key
from epaup_tx.storage import schema
from epaup_tx.storage.catalog import writing
from epaup_tx.storage.database.base import upsert
from tests.cluster import servers
from tests.fleet import Fleet
from tests.synthetic import Training, llama

IDLE_SECONDS = 15
FOLLOWER_IDLE_SECONDS = 60  # Long enough to take in its checks for damage on disk.


@contextlib.contextmanager
def transmitter(args, *options):
    """Gives it, and a publisher that reaches it only over gRPC."""
    with tempfile.TemporaryDirectory() as folder:
        if args.cluster:
            backends = servers.new_backends()
            options += ("--catalog", backends.pop("EPAUP_CATALOG"))
            options += ("--blobs", backends.pop("EPAUP_BLOBS"))
            os.environ.update(backends)
        with (
            Fleet(folder, "--metrics", "127.0.0.1:0", *options, apart=True) as fleet,
            Publisher(fleet.home, fleet.home / "invite") as publisher,
        ):
            yield fleet, publisher


def cpu_seconds(daemon):
    return sum(psutil.Process(daemon.pid).cpu_times()[:2])


def megabytes(daemon):
    return psutil.Process(daemon.pid).memory_info().rss / 1e6


def watchers(args):
    count, following, training = args.watchers, min(1000, args.watchers), Training()
    with (
        transmitter(args) as (fleet, publisher),
        Actor("benchmarks.harness.crowd:Light", fleet.home) as crowd,
    ):
        publisher.publish(training.save(fleet.folder / "a"), "support")
        empty, before = megabytes(fleet.server), cpu_seconds(fleet.server)
        crowd.call("watch", "support", following)
        crowd.call("watch", "other", count - following)
        joining = cpu_seconds(fleet.server) - before
        time.sleep(5)
        before = cpu_seconds(fleet.server)
        time.sleep(IDLE_SECONDS)
        idle = (cpu_seconds(fleet.server) - before) / IDLE_SECONDS
        runs = []
        for _ in range(args.runs):
            folder = training.step().save(fleet.folder / "a")
            crowd.start("hear", "support")
            before, began = cpu_seconds(fleet.server), time.time()
            assert publisher.publish(folder, "support").followers == following
            heard = crowd.result() - began
            crowd.call("fetch", "support")
            writes = servers.metric(fleet.server, "presence_writes_total")
            reported = crowd.call("report", "support")
            writes = servers.metric(fleet.server, "presence_writes_total") - writes
            runs.append((heard, reported, writes, cpu_seconds(fleet.server) - before))
        heard, reported, writes, cpu = map(statistics.median, zip(*runs, strict=True))
        assert servers.metric(fleet.server, "watchers") == count
        assert sum(r.current for r in publisher.status("support")[0].receivers) == following
        memory = megabytes(fleet.server)
    yield f"memory with {count:,} watchers", f"{memory:.0f} MB"
    yield "  for each", f"{(memory - empty) / count * 1000:.0f} kB"
    yield "idle CPU, of one core", f"{idle:.1%}"
    yield "CPU to connect one", f"{joining / count * 1000:.2f} ms"
    yield f"a publish reaches {following:,}", f"{heard:.3f} s"
    yield "their reports are stored in", f"{reported:.3f} s, {writes:.0f} transactions"
    yield "CPU for one receiver's update", f"{cpu / following * 1000:.2f} ms"


def stalled(args):
    with (
        transmitter(args) as (fleet, publisher),
        Actor("benchmarks.harness.crowd:Light", fleet.home) as crowd,
        contextlib.closing(Connection(lambda: home_invite(fleet.home))) as connection,
    ):
        size = publisher.publish(Training(llama(), 16).save(fleet.folder / "a"), "big").wire_bytes
        (blob,) = Home(fleet.home).open_blobs().listing("big")

        def read():
            began = time.perf_counter()
            assert sum(map(len, connection.read("big", blob, 0))) > 0.99 * size
            return time.perf_counter() - began

        before = cpu_seconds(fleet.server)
        alone = statistics.median(read() for _ in range(3 * args.runs))
        cpu, empty = (cpu_seconds(fleet.server) - before) / (3 * args.runs), megabytes(fleet.server)
        crowd.call("stall", "big", 100)
        time.sleep(5)
        beside, early = (
            statistics.median(read() for _ in range(3 * args.runs)),
            megabytes(fleet.server),
        )
        time.sleep(10)
        late = megabytes(fleet.server)
    yield "CPU to stream 1 GB", f"{cpu / size * 1e9:.2f} s"
    times = f"{beside:.3f} s against {alone:.3f} s alone"
    yield f"{size / 1e6:.0f} MB beside 100 stalled readers", times
    grown = f"{early - empty:.0f} MB, and {late - empty:.0f} MB 10 s later"
    yield "their memory", grown


def mirror(args):
    training, sent = Training(llama(8), 16), 0
    options = () if args.cluster else ("--mirror-listen", "127.0.0.1:0")
    with transmitter(args, *options) as (fleet, publisher):
        if args.cluster:
            origin = servers.running(servers.Seaweed).endpoint
        else:
            origin = fleet.server.wait_for(r"mirrors on (\S+)")[1]
        with (
            servers.Mirror(origin) as cache,
            Actor("benchmarks.harness.crowd:Real", fleet.home, fleet.folder, 20, cache.url),
        ):
            for _ in range(3):
                folder = training.step().save(fleet.folder / "a")
                sent += sum(publisher.publish(folder, "support", wait=True).recipes.values())
            copies = (
                cache.origin_bytes() + servers.metric(fleet.server, "sent_bytes_total")
            ) / sent
    yield "origin's copies of a blob, 20 behind nginx", f"{copies:.4f}"


def full_link(args):
    with (
        link("1gbit") as wire,
        tempfile.TemporaryDirectory() as folder,
        Fleet(folder, serve=False) as fleet,
        ThreadPoolExecutor(1) as pool,
    ):
        with Publisher(fleet.home) as publisher:
            size = publisher.publish(
                Training(llama(), 16).save(fleet.folder / "a"), "big"
            ).wire_bytes
        server = fleet.spawn("epaup-tx", "serve", "--listen", f"{wire.host}:7443", prefix=wire.near)
        server.wait_for("listening on")
        fleet.server, before = server, cpu_seconds(server)

        def receive():
            with Actor(
                "benchmarks.harness.crowd:Real", fleet.home, folder, 20, prefix=wire.far
            ) as crowd:
                crowd.call("wait", "big", 1)
                return cpu_seconds(crowd.process)

        samples, received = [], pool.submit(receive)
        while not received.done():
            devices = Path(f"/proc/{server.pid}/net/dev").read_text()
            samples.append((time.perf_counter(), int(devices.split("wire:")[1].split()[8])))
            time.sleep(0.01)
        theirs, ours = received.result(), cpu_seconds(fleet.server) - before
    total = samples[-1][1]
    assert total > 20 * size
    (began, first), *_, (ended, last) = (s for s in samples if 0.01 < s[1] / total < 0.99)
    use = (last - first) * 8 / (ended - began) / wire.bits_per_second
    yield "1 Gbit/s link in use, 20 with no cache", f"{use:.1%}"
    full = total * 8 / wire.bits_per_second
    cores = f"{ours / full:.2f} to send, {theirs / full:.2f} to receive"
    yield "  cores that a full link takes", cores


def fill(home, names, versions):
    """Signed heads and records like those of "support", written in bulk. They have no blobs."""
    key = load_key(home.publisher_key, "")
    with contextlib.closing(home.open_repository()) as repository:
        head = Head.FromString(repository.state(["support"]).heads[0].head.payload)
        record = Record.FromString(repository.record("support", head.stable.record))
        for first in range(0, names, 500):
            with writing(repository.database) as catalog:
                rows = {schema.heads: [], schema.records: [], schema.versions: [], schema.names: []}
                for name in (f"customer-{n}" for n in range(first, min(names, first + 500))):
                    for version in range(1, versions + 1):
                        record.changes[:] = [f"{name} {version}"]
                        digest = digest_of(data := record.SerializeToString())
                        head.name, head.sequence = name, version
                        head.stable.record, head.stable.version = digest, version
                        envelope = sign(HEAD_TYPE, head.SerializeToString(), key)
                        signed = envelope.SerializeToString()
                        rows[schema.heads].append((name, version, signed, digest))
                        rows[schema.records].append((name, digest, "", data, "", 0))
                        flags = (True, False, False, False, False)
                        keyid = envelope.signatures[0].keyid
                        rows[schema.versions].append((name, version, digest, signed, keyid, *flags))
                    floors = Ledger(floors=[envelope]).SerializeToString()
                    rows[schema.names].append((name, signed, floors, catalog.change, "serving"))
                for table, values in rows.items():
                    keyed = [dict(zip(table.c.keys(), row, strict=True)) for row in values]
                    upsert(catalog.connection, table, keyed)


def catalog(args):
    with contextlib.ExitStack() as stack:
        sides = []
        for names in (1, args.names):
            fleet, publisher = stack.enter_context(transmitter(args))
            publisher.publish((training := Training()).save(fleet.folder / "a"), "support")
            fleet.server.stop()
            fill(Home(fleet.home), names - 1, 10)
            fleet.serve()
            stack.enter_context(Receiver(follow="support", home=fleet.home)).wait("support")
            heads = stack.enter_context(Client(fleet.home)).watch("*")
            assert len([next(heads) for _ in range(names)]) == len(publisher.list())
            sides.append((fleet, publisher, training, heads, []))
        pool = stack.enter_context(ThreadPoolExecutor(1))
        # Turn about, so that both see the same machine.
        for fleet, publisher, training, heads, times in sides * 4 * args.runs:
            folder, before = training.step().save(fleet.folder / "a"), cpu_seconds(fleet.server)
            heard = pool.submit(lambda heads=heads: (next(heads), time.perf_counter())[1])
            began = time.perf_counter()
            publisher.publish(folder, "support")
            published, watched = time.perf_counter() - began, heard.result() - began
            while not publisher.status("support")[0].receivers[0].current:
                time.sleep(0.05)
            began = time.perf_counter()
            publisher.status("support")
            times.append(
                (
                    published,
                    watched,
                    time.perf_counter() - began,
                    cpu_seconds(fleet.server) - before,
                )
            )
    empty, full = ([*zip(*side[-1], strict=True)] for side in sides)
    for place, what in enumerate(["publish", "a watcher's update", "status NAME"]):
        few, many = (statistics.median(side[place]) * 1000 for side in (empty, full))
        found = f"{many / few:.2f}x ({many:.1f} ms against {few:.1f} ms)"
        yield f"{what}, with {args.names:,} names", found
    yield "CPU for one small publish", f"{statistics.mean(full[3]) * 1000:.0f} ms"


def fill_store(store, home):
    """Lay a store that holds "support" out as if it had fetched its copies too, which is quicker."""
    release = store.current("support")
    files = list(store.folder("support", release).iterdir())
    with contextlib.closing(home.open_repository()) as repository:
        for named in repository.state(["customer-*"]).heads:
            name, pointer = named.name, Head.FromString(named.head.payload).stable
            store.folder(name, release).mkdir(parents=True)
            for file in files:
                (store.folder(name, release) / file.name).hardlink_to(file)
            store.folder(name, "current").symlink_to(release)
            ledger = Ledger(floors=[named.head], live=Run(head=named.head, release=pointer))
            store.state(name).mkdir()
            (store.state(name) / "ledger").write_bytes(ledger.SerializeToString())
            (store.state(name) / pointer.record).write_bytes(
                repository.record(name, pointer.record)
            )


def ready_receiver(fleet):
    """An `epaup-rx serve` that follows all names, once they are live."""
    receiver = fleet.spawn(
        "epaup-rx", "serve", "--store", fleet.folder / "store", "--metrics", "127.0.0.1:0"
    )
    address = receiver.wait_for(r"health on (\S+)")[1]
    with httpx.Client(trust_env=False, timeout=60) as client:
        while not client.get(f"{address}/readyz").is_success:
            time.sleep(0.5)
    return receiver


def follower(args):
    training, updates = Training(), 4 * args.runs
    with transmitter(args) as (fleet, publisher):
        publisher.publish(training.save(fleet.folder / "a"), "support")
        receiver = ready_receiver(fleet)
        alone = megabytes(receiver)
        receiver.stop()
        fleet.server.stop()
        fill(Home(fleet.home), args.names - 1, 1)
        fill_store(Store(fleet.folder / "store"), Home(fleet.home))
        fleet.serve()
        began = time.perf_counter()
        receiver = ready_receiver(fleet)
        start = f"{time.perf_counter() - began:.1f} s, {cpu_seconds(receiver):.1f} s of CPU"
        time.sleep(5)
        before = cpu_seconds(receiver)
        time.sleep(FOLLOWER_IDLE_SECONDS)
        idle = (cpu_seconds(receiver) - before) / FOLLOWER_IDLE_SECONDS
        memory, before = megabytes(receiver), cpu_seconds(receiver)
        for _ in range(updates):
            publisher.publish(training.step().save(fleet.folder / "a"), "support", wait=True)
        update = (cpu_seconds(receiver) - before) / updates
        stored = fleet.json("epaup-rx", "status", "--store", fleet.folder / "store")
        assert [each["state"] for each in stored["names"]] == ["live"] * args.names
    yield f"a receiver of {args.names:,} names: restart", start
    yield "  idle CPU, of one core", f"{idle:.1%}"
    yield "  memory", f"{memory:.0f} MB, against {alone:.0f} MB with one"
    yield "  CPU for one name's update", f"{update * 1000:.0f} ms"


PARTS = {
    "watchers": watchers,
    "stalled": stalled,
    "mirror": mirror,
    "link": full_link,
    "catalog": catalog,
    "follower": follower,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--cluster", action="store_true", help="on PostgreSQL and SeaweedFS")
    parser.add_argument("--watchers", type=int, default=5000)
    parser.add_argument("--names", type=int, default=10_000, help="for catalog and follower")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    for key in [key for key in os.environ if key.startswith(("EPAUP_", "AWS_", "PG"))]:
        del os.environ[key]
    # The link's namespaces cannot reach back ends on loopback.
    parts = [part for part in args.parts if not (args.cluster and part == "link")]
    print_table(["", "EPAUP"], [row for part in parts for row in PARTS[part](args)])


if __name__ == "__main__":
    main()
