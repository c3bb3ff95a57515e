"""How long after a silent link comes back until the receiver is current."""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.delivery import epaup_pair
from benchmarks.harness.links import link
from epaup.cli.terminal import print_table
from tests.synthetic import Training


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--outages", type=float, nargs="+", default=[2, 7, 9, 13, 21, 40], help="in seconds"
    )
    outages, training, rows = parser.parse_args().outages, Training(), []
    with (
        tempfile.TemporaryDirectory() as scratch,
        link("100mbit") as wire,
        epaup_pair(Path(scratch), wire) as (trainer, server),
    ):
        for version, outage in enumerate(outages, 1):
            wire.set_silent(True)
            trainer.call("publish", training.step().save(Path(scratch, "adapter")), "a")
            time.sleep(outage)
            wire.set_silent(False)
            returned = time.monotonic()
            seconds = server.call("receive", "a", version)[0] - returned
            rows.append([f"{outage:g} s", f"{seconds:.1f} s"])
    print_table(["OUTAGE", "CURRENT AFTER"], rows)


if __name__ == "__main__":
    main()
