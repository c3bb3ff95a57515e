"""Every verb, call and interface on many inputs, beside today's practice or a limit, in one table."""

import argparse
import re
from functools import partial

from benchmarks import calls, cold, commands, delivery
from benchmarks.harness.rows import Row, on_the_wire

HEADER = ["", "epaup", "Practice: faster by", "Limit: times it"]


def deliveries(adapter, dtype, runs, seed, far_publisher=False):
    got, _ = delivery.measure("1gbit", adapter, dtype, runs, seed, far_publisher=far_publisher)
    label = f"{adapter} in {dtype}{', far publisher' if far_publisher else ''}"
    for kind, times in got.items():
        yield Row(f"{label}: {kind}", times.epaup, times.peer, *on_the_wire(times.sent))


def cases(seed):
    """Each gives rows. The slowest run once."""
    deliver = partial(deliveries, seed=seed)
    for adapter, runs in (
        ("100KB", 15),
        ("1MB", 15),
        ("2GB", 3),
        ("10GB", 1),
        ("moe", 3),
        ("moe-x10", 1),
    ):
        yield f"deliver-{adapter}", partial(deliver, adapter, "bfloat16", runs)
    for adapter, runs in (("84MB", 3), ("840MB", 1)):
        for dtype in ("bfloat16", "float16", "float32"):
            yield f"deliver-{adapter}-{dtype}", partial(deliver, adapter, dtype, runs)
        yield f"far-{adapter}", partial(deliver, adapter, "bfloat16", runs, far_publisher=True)
    for adapter in ("10MB", "100MB"):
        yield f"cold-{adapter}", partial(cold.rows, adapter, 40)
    for adapter, runs in (("100KB", 9), ("1MB", 9), ("moe", 3), ("2GB", 1)):
        yield f"commands-{adapter}", partial(commands.moving_rows, adapter, runs)
    yield "commands-other", partial(commands.other_rows, 7)
    yield "calls", partial(calls.quick_rows, 15)
    for adapter, runs in (("100KB", 9), ("84MB", 5), ("2GB", 3)):
        yield f"blobs-{adapter}", partial(calls.blob_rows, adapter, runs)


def main():
    names = ", ".join(name for name, _ in cases(0))
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The cases are {names}.")
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run")
    parser.add_argument("--seed", type=int, default=7)
    args = parser.parse_args()
    print(f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|")
    for name, rows in cases(args.seed):
        if re.search(args.only, name):
            for row in rows():
                print(f"| {' | '.join(row.cells())} |", flush=True)


if __name__ == "__main__":
    main()
