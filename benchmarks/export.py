"""A step through an export behind nginx, beside the same step from a transmitter.

Both are timed from the call of `publish` until the tensors are mapped, over TLS. The export's time
includes `export` itself. Its receiver looks as soon as that returns, so polling is left aside.
"""

import argparse
import contextlib
import ipaddress
import statistics
import tempfile
import threading
import time
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding

from benchmarks import delivery
from benchmarks.harness import practice
from benchmarks.harness.actors import Actor
from benchmarks.harness.delay import distant_link
from benchmarks.harness.inputs import ADAPTERS, REAL_RATE
from benchmarks.harness.rows import settle
from epaup.cli.terminal import print_table
from epaup.system.progress import format_bytes
from epaup.trust.dsse import new_key
from epaup_tx.fleet.certificates import _draft
from epaup_tx.fleet.key_files import private_pem
from epaup_tx.storage.access import Tls
from tests.fleet import Fleet
from tests.synthetic import Training


class Exporter(delivery.Trainer):
    def __init__(self, to):
        super().__init__()
        self._to = to

    def publish(self, adapter, name):
        began, _ = super().publish(adapter, name)
        return began, self._publisher.export(self._to).added_bytes


class Reader(delivery.Server):
    def __init__(self, store, url):
        from epaup.transport.export.origin import Export

        self._is_due = threading.Semaphore(0)
        Export._pause = lambda export: self._is_due.acquire(timeout=1)
        super().__init__(store, url)

    def receive(self, name, version):
        self._is_due.release()
        return super().receive(name, version)


def certificate_for(host):
    authority_key, key = new_key(), new_key()
    authority = _draft("epaup fleet", authority_key, 1)
    authority = authority.add_extension(x509.BasicConstraints(True, 0), critical=True)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(host))])
    leaf = _draft(host, key, 1).add_extension(names, critical=False)
    authority, leaf = (each.sign(authority_key, hashes.SHA256()) for each in (authority, leaf))
    return Tls(
        authority.public_bytes(Encoding.DER), leaf.public_bytes(Encoding.PEM), private_pem(key)
    )


@contextlib.contextmanager
def export_pair(folder, wire, first):
    fleet, site = Fleet(folder, serve=False), folder / "site"
    with practice.web_server(site, wire, certificate_for(wire.host)) as address:
        far = fleet.env | {
            "EPAUP_HOME": str(folder / "far"),
            "EPAUP_INVITE": fleet.json("epaup-tx", "invite")["invite"],
            "SSL_CERT_FILE": str(site / "ca.crt"),
        }
        near = {"prefix": wire.near, "env": fleet.env}
        with Actor("benchmarks.export:Exporter", site / "bucket", **near) as trainer:
            trainer.call("publish", first, "a")
            reader = "benchmarks.export:Reader", folder / "store", f"https://{address}"
            with Actor(*reader, prefix=wire.far, env=far) as server:
                yield trainer, server


def measure(adapter, link, round_trip, steps):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        wire = stack.enter_context(distant_link(link, round_trip))
        training = Training(*ADAPTERS[adapter])
        saved = training.save(folder / "adapter")
        pairs = [stack.enter_context(delivery.epaup_pair(folder / "served", wire))]
        pairs[0][0].call("publish", saved, "a")
        pairs[0][1].call("receive", "a", 1)
        pairs.append(stack.enter_context(export_pair(folder / "exported", wire, saved)))
        pairs[1][1].call("receive", "a", 1)
        seconds, sizes, writing = ([], []), [], []
        for version in range(2, steps + 2):
            training.step(REAL_RATE).save(saved)
            for (trainer, server), taken in zip(pairs, seconds, strict=True):
                settle(saved)
                began, size = trainer.call("publish", saved, "a")
                written = time.monotonic() - began
                taken.append(server.call("receive", "a", version)[0] - began)
            sizes.append(size)
            writing.append(written)
    served, exported = map(statistics.median, seconds)
    added = format_bytes(statistics.median(sizes))
    times = (f"{each:.3f} s" for each in (served, exported, statistics.median(writing)))
    return adapter, added, *times, f"{exported / served:.2f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapters", nargs="+", choices=ADAPTERS, default=["10MB", "84MB"])
    parser.add_argument("--link", default="100mbit")
    parser.add_argument("--round-trip", type=float, default=0.02, help="in seconds")
    parser.add_argument("--steps", type=int, default=7)
    args = parser.parse_args()
    rows = [measure(each, args.link, args.round_trip, args.steps) for each in args.adapters]
    print_table(["ADAPTER", "ADDED", "TRANSMITTER", "EXPORT", "OF WHICH WRITING", "RATIO"], rows)


if __name__ == "__main__":
    main()
