"""Two hosts on one machine: network namespaces joined by a `tc tbf` link. Needs Linux and root."""

import contextlib
import json
import os
import subprocess
from dataclasses import dataclass

RATES = {"loopback": None, "1gbit": 1e9, "100mbit": 1e8, "10mbit": 1e7, "1mbit": 1e6}
NEAR, FAR = "10.77.0.1", "10.77.0.2"


@dataclass(frozen=True)
class Link:
    """Put `near` or `far` before a command to run it on that host. Servers listen on `host`."""

    near: tuple = ()
    far: tuple = ()
    host: str = "127.0.0.1"
    bits_per_second: float | None = None
    device: str = "wire"
    """The near host's."""

    def sent_bytes(self):
        """What has left the near host, headers included."""
        shown = subprocess.check_output(
            [*self.near, "tc", "-s", "-j", "qdisc", "show", "dev", self.device]
        )
        return json.loads(shown)[0]["bytes"]

    def set_silent(self, silent):
        """Drop every packet both ways, without telling either end."""
        for side in (self.near, self.far):
            _shape(side, None if silent else self.bits_per_second)


def can_shape():
    probe = "ip netns add $0 && ip netns delete $0"
    done = subprocess.run(["sh", "-c", probe, f"epaup-probe-{os.getpid()}"], capture_output=True)
    return done.returncode == 0


@contextlib.contextmanager
def link(name):
    """One of RATES."""
    rate = RATES[name]
    if rate is None:
        yield Link()
        return
    if not can_shape():
        raise SystemExit("shaped links need Linux, iproute2 and root; use --links loopback")
    with host("near") as near, host("far") as far:
        _run(*near, "ip", "link", "add", "wire", "type", "veth", "peer", "wire", "netns", far[-1])
        for side, address in ((near, NEAR), (far, FAR)):
            _run(*side, "ip", "address", "add", f"{address}/30", "dev", "wire")
            _run(*side, "ip", "link", "set", "wire", "up")
            _shape(side, rate)
        yield Link(near, far, NEAR, rate)


@contextlib.contextmanager
def host(label):
    """A network namespace. Gives what to put before a command to run it there."""
    space = f"epaup-{label}-{os.getpid()}"
    _run("ip", "netns", "add", space)
    try:
        _run("ip", "-n", space, "link", "set", "lo", "up")
        yield "ip", "netns", "exec", space
    finally:
        _run("ip", "netns", "delete", space)


def _shape(side, rate):
    # A bucket of 2 ms of traffic. With no rate, one too small for any packet.
    burst = max(4096, int(rate / 8 * 0.002)) if rate else 8
    options = ["rate", f"{rate or 8000:.0f}bit", "burst", str(burst), "latency", "50ms"]
    _run(*side, "tc", "qdisc", "replace", "dev", "wire", "root", "tbf", *options)


def _run(*command):
    subprocess.run(command, check=True)
