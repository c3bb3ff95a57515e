"""The peak anonymous memory of each process while a large adapter and its next step are shipped."""

import argparse
import re
import tempfile
import time
from pathlib import Path

from benchmarks.harness.inputs import ADAPTERS
from epaup.cli.terminal import print_table
from epaup.system.progress import format_bytes
from tests.fleet import Fleet
from tests.synthetic import WEIGHTS, Training


def anonymous_bytes(pid):
    found = re.search(r"RssAnon:\s+(\d+)", read_process_file(pid, "status"))
    return 1024 * int(found[1]) if found else 0


def read_process_file(pid, name):
    """Empty once the process has ended."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except OSError:
        return ""


def watch(publisher, *others):
    """Until the publisher ends: each process's peak, and whether any loaded torch."""
    peaks = {daemon.pid: 0 for daemon in (publisher, *others)}
    has_torch = False
    while publisher.process.poll() is None:
        for pid, peak in peaks.items():
            peaks[pid] = max(peak, anonymous_bytes(pid))
            has_torch |= "libtorch" in read_process_file(pid, "maps")
        time.sleep(0.005)
    assert publisher.process.returncode == 0, publisher.log
    return peaks.values(), has_torch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapter", choices=ADAPTERS, default="2GB")
    training = Training(*ADAPTERS[parser.parse_args().adapter])
    rows = []
    with tempfile.TemporaryDirectory() as scratch, Fleet(scratch, apart=True) as fleet:
        receiver = fleet.spawn("epaup-rx", "serve")
        receiver.wait_for("connected to")
        # Over gRPC, so that the transmitter takes the upload as well as serving it.
        remote = {"EPAUP_INVITE_FILE": str(fleet.home / "invite")}
        for kind in ("first", "step"):
            folder = training.step().save(Path(scratch, "adapter"))
            publisher = fleet.spawn(
                "epaup-tx", "publish", folder, "--wait", "--timeout", "600", env=remote
            )
            peaks, has_torch = watch(publisher, fleet.server, receiver)
            rows.append([kind, *map(format_bytes, peaks), "yes" if has_torch else "no"])
        size = format_bytes((folder / WEIGHTS).stat().st_size)
    print(f"{size}, sampled every 5 ms")
    print_table(["DELIVERY", "PUBLISHER", "TRANSMITTER", "RECEIVER", "TORCH"], rows)


if __name__ == "__main__":
    main()
