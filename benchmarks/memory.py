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


def sample(pid):
    """Anonymous bytes, and whether torch is loaded. Zero once the process has ended."""
    try:
        found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
        return 1024 * int(found[1]) if found else 0, "libtorch" in Path(
            f"/proc/{pid}/maps"
        ).read_text()
    except OSError:
        return 0, False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapter", choices=ADAPTERS, default="2GB")
    training, rows = Training(*ADAPTERS[parser.parse_args().adapter]), []
    with tempfile.TemporaryDirectory() as scratch, Fleet(scratch) as fleet:
        receiver = fleet.spawn("epaup-rx", "serve")
        receiver.wait_for("connected to")
        # Over gRPC, so that the transmitter takes the upload as well as serving it.
        remote = {"EPAUP_INVITE_FILE": str(fleet.home / "invite")}
        for kind in ("first", "step"):
            folder = training.step().save(Path(scratch, "adapter"))
            publisher = fleet.spawn(
                "epaup-tx", "publish", folder, "--wait", "--timeout", "600", env=remote
            )
            peaks = dict.fromkeys((publisher, fleet.server, receiver), (0, False))
            while publisher.process.poll() is None:
                peaks = {d: tuple(map(max, peak, sample(d.pid))) for d, peak in peaks.items()}
                time.sleep(0.005)
            assert publisher.process.returncode == 0, publisher.log
            torch = any(loaded for _, loaded in peaks.values())
            rows.append(
                [
                    kind,
                    *(format_bytes(peak) for peak, _ in peaks.values()),
                    "yes" if torch else "no",
                ]
            )
        size = format_bytes((folder / WEIGHTS).stat().st_size)
    print(f"{size}, sampled every 5 ms; the target is under 200 MB")
    print_table(["DELIVERY", "PUBLISHER", "TRANSMITTER", "RECEIVER", "TORCH"], rows)


if __name__ == "__main__":
    main()
