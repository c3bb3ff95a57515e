"""What one transmitter costs and carries. docs/scaling.md gives the method of each figure."""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.harness.actors import Actor
from benchmarks.harness.bulk import fill
from benchmarks.harness.links import link
from benchmarks.harness.rows import cpu_seconds
from epaup import Client
from epaup.cli.terminal import print_table
from epaup.transport.connection import Connection
from epaup.trust.invite import home_invite
from epaup_rx import Receiver
from epaup_tx import Publisher
from epaup_tx.fleet.home import Home
from tests.cluster import servers
from tests.fleet import Fleet
from tests.synthetic import Training, llama

IDLE_SECONDS = 15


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
        Fleet(folder, serve=False, apart=True) as fleet,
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


def catalog(args):
    with contextlib.ExitStack() as stack:
        sides = []
        for names in (1, args.names):
            fleet, publisher = stack.enter_context(transmitter(args))
            publisher.publish((training := Training()).save(fleet.folder / "a"), "support")
            fleet.server.stop()
            fill(Home(fleet.home), "support", [f"customer-{n}" for n in range(names - 1)], 10)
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


PARTS = {
    "watchers": watchers,
    "stalled": stalled,
    "mirror": mirror,
    "link": full_link,
    "catalog": catalog,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--cluster", action="store_true", help="on PostgreSQL and SeaweedFS")
    parser.add_argument("--watchers", type=int, default=5000)
    parser.add_argument("--names", type=int, default=10_000, help="for catalog")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    for key in [key for key in os.environ if key.startswith(("EPAUP_", "AWS_", "PG"))]:
        del os.environ[key]
    # The link's namespaces cannot reach back ends on loopback.
    parts = [part for part in args.parts if not (args.cluster and part == "link")]
    print_table(["", "EPAUP"], [row for part in parts for row in PARTS[part](args)])


if __name__ == "__main__":
    main()
