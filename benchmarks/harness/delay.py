"""A shaped link with a round trip, for kernels that have no netem. Needs Linux and root.

Whole IP packets are held back between two TUN devices, so TCP's handshakes and slow start cost
what they would on a real path. The devices pass packets of up to 64 KiB, which keeps this cheap.
"""

import contextlib
import fcntl
import os
import select
import struct
import subprocess
import threading
import time
from collections import deque
from dataclasses import replace

from benchmarks.harness.actors import Actor
from benchmarks.harness.links import host, link

_DEVICES = {"to-far": "10.78.0.1", "to-near": "10.78.0.2"}
_THIRD_DEVICES = {"to-server": "10.79.0.1", "to-third": "10.79.0.2"}
# From linux/if_tun.h.
_SET_DEVICE, _SET_OFFLOAD = 0x400454CA, 0x400454D0
_TUN_WITH_OFFLOAD_HEADER = 0x0001 | 0x1000 | 0x4000
_CHECKSUM_AND_SEGMENTATION = 0x01 | 0x02


@contextlib.contextmanager
def distant_link(name, round_trip):
    """One of the shaped RATES, with `round_trip` seconds added."""
    with link(name) as wire, _joined(wire, _DEVICES, round_trip):
        yield replace(wire, host=_DEVICES["to-far"], device="to-far")


@contextlib.contextmanager
def third_host(wire, round_trip):
    """Another host as far from a distant link's near one, on a link of its own.

    In the link that this gives, it is the near host, so `sent_bytes` counts what it uploads.
    """
    with host("third") as third:
        uplink = replace(wire, near=third, far=wire.near, device="to-server")
        with _joined(uplink, _THIRD_DEVICES, round_trip):
            _run(*third, "ip", "route", "add", wire.host, "dev", uplink.device)
            yield uplink


@contextlib.contextmanager
def _joined(wire, devices, round_trip):
    """`devices` has the name and address of the near host's, then the far one's."""
    with Actor(f"{__name__}:DelayLine", list(devices), round_trip / 2, prefix=wire.near):
        _run(*wire.near, "ip", "link", "set", list(devices)[1], "netns", wire.far[-1])
        rate = wire.bits_per_second
        bucket = ["rate", f"{rate:.0f}bit", "burst", f"{rate / 8 * 0.002:.0f}", "latency", "50ms"]
        for side, (device, address) in zip((wire.near, wire.far), devices.items(), strict=True):
            _run(*side, "ip", "address", "add", f"{address}/30", "dev", device)
            _run(*side, "ip", "link", "set", device, "txqueuelen", "10000", "up")
            _run(*side, "tc", "qdisc", "replace", "dev", device, "root", "tbf", *bucket)
        yield


class DelayLine:
    def __init__(self, devices, seconds):
        first, second = map(_open_device, devices)
        for ends in ((first, second), (second, first)):
            threading.Thread(target=_forward, args=(*ends, seconds), daemon=True).start()


def _open_device(name):
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(
        device, _SET_DEVICE, struct.pack("16sH22x", name.encode(), _TUN_WITH_OFFLOAD_HEADER)
    )
    fcntl.ioctl(device, _SET_OFFLOAD, _CHECKSUM_AND_SEGMENTATION)
    return device


def _forward(source, target, seconds):
    held = deque()
    while True:
        pause = max(0, held[0][0] - time.monotonic()) if held else None
        if select.select([source], [], [], pause)[0]:
            held.append((time.monotonic() + seconds, os.read(source, 1 << 17)))
        while held and held[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):  # The other device is not up yet.
                os.write(target, held.popleft()[1])


def _run(*command):
    subprocess.run(command, check=True)
