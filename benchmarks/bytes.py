"""Bytes on the wire for trained adapters, lossless and under a budget, beside ZipNN and zstd."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import zstandard
from zipnn import ZipNN

from benchmarks.harness import trained
from epaup.cli.terminal import print_table
from epaup.codec import planes
from epaup.codec.buffers import Buffers
from epaup.formats.safetensors import read_layout
from epaup.lora import WEIGHTS
from epaup.system.parallel import map_in_order
from epaup_tx import Publisher
from epaup_tx.pack.packer import full_size
from epaup_tx.pack.pieces import FRAME_BYTES
from epaup_tx.read.files import snapshot
from epaup_tx.read.reader import read_adapter
from epaup_tx.reduce.budget import Budget
from epaup_tx.reduce.reducer import reduce_adapter
from tests.synthetic import Training, llama

BF16 = Budget(dtype="bfloat16")
PARTS = ("lossless", "budgets", "time")


def seconds(work, repeats):
    def once():
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(repeats))


def values_of(adapter):
    weights = snapshot(adapter.files[WEIGHTS])
    return weights[read_layout(weights).data_start :]


def row(what, ours, peer, unit):
    figures = [f"{x * 1e3:.1f} ms" if unit == "s" else f"{x:,.0f} B" for x in (ours, peer)]
    return what, *figures, f"{ours / peer:.4f}"


def lossless(run, publisher, repeats):
    """Both code the same tensor bytes, in memory, on all cores. Ours also pays for the header."""
    for dtype, width in (("bfloat16", 2), ("float32", 4)):
        steps = (trained.STEPS - 1, trained.STEPS)
        before, after = (
            reduce_adapter(read_adapter(run.step(n)), Budget(dtype=dtype)) for n in steps
        )
        old, data = values_of(before), values_of(after)
        yield from whole_file(f"{run.name} {dtype}", after, data, dtype, width, repeats)
        publisher.publish(before, f"{run.name}-{dtype}")
        ours = publisher.publish(after, f"{run.name}-{dtype}").recipes["delta"]
        xor = np.frombuffer(old, np.uint8) ^ np.frombuffer(data, np.uint8)
        peer = len(zstandard.compress(xor.data, 1))
        yield row(f"{run.name} {dtype} step, against XOR and zstd", ours, peer, "B")
        if dtype == "bfloat16":
            coder = ZipNN(bytearray_dtype=dtype, delta_compressed_type="byte")
            peer = len(coder.compress(bytearray(data), delta_second_data=bytearray(old)))
            yield row(f"{run.name} {dtype} step, against ZipNN", ours, peer, "B")


def whole_file(name, adapter, data, dtype, width, repeats):
    coder = ZipNN(bytearray_dtype=dtype)
    words = np.frombuffer(data, f"<u{width}")
    step = FRAME_BYTES // width
    frames = [words[at : at + step] for at in range(0, len(words), step)]

    # Each result is copied out of the reused buffers, since ZipNN also gives bytes to keep.
    def encode():
        buffers = Buffers()
        return map_in_order(lambda frame: bytes(planes.encode(frame, None, buffers)), frames)

    def decode():
        buffers = Buffers()

        def decode_one(number):
            size = frames[number].nbytes
            return planes.decode(payloads[number], size, width, None, buffers).tobytes()

        return map_in_order(decode_one, range(len(frames)))

    # ZipNN scrambles the buffer that it is given, so each run gets a copy made beforehand.
    copies = [bytearray(data) for _ in range(repeats + 1)]
    payloads, theirs = encode(), bytes(coder.compress(copies.pop()))
    assert b"".join(decode()) == data == bytes(coder.decompress(theirs))
    ours, peer = full_size(adapter), len(theirs)
    yield row(f"{name} whole, against ZipNN", ours, peer, "B")
    for verb, mine, other in (
        ("encode", encode, lambda: coder.compress(copies.pop())),
        ("decode", decode, lambda: coder.decompress(theirs)),
    ):
        ours, peer = seconds(mine, repeats), seconds(other, repeats)
        yield row(f"{name} {verb}, against ZipNN", ours, peer, "s")


def budgets(run, publisher, losses):
    """Sizes are what `publish` reports as fetched, signature and all, against the bf16 values."""
    bf16 = len(values_of(reduce_adapter(read_adapter(run.step(0)), BF16)))
    losses.append((run.name, "the base alone", "", "", f"{run.loss():.4f}"))
    losses.append((run.name, "the adapter", "0", "", f"{run.loss(run.step(0)):.4f}"))
    for bound in (0.01, 0.1, 0.2):
        done = publisher.publish(run.step(0), f"{run.name}-{bound}", budget=Budget(max_error=bound))
        loss, size = run.loss(publisher.fetch(done.name)), done.wire_bytes
        flags = f"--max-error {bound}"
        losses.append((run.name, flags, f"{done.error:.4f}", f"{bf16 / size:.1f}x", f"{loss:.4f}"))
        if bound == 0.1:
            yield row(f"{run.name} {flags}, against bfloat16", size, bf16, "B")
    versions = [
        publisher.publish(run.step(number), f"{run.name}-0.01", budget=Budget(max_error=0.01))
        for number in range(1, trained.STEPS + 1)
    ]
    size = statistics.mean(version.wire_bytes for version in versions)
    assert max(version.error for version in versions) <= 0.01
    yield row(f"{run.name} --max-error 0.01, a step, against bfloat16", size, bf16, "B")
    loss = run.loss(publisher.fetch(versions[-1].name))
    what, exact = f"after {trained.STEPS} steps", run.loss(run.step(trained.STEPS))
    losses.append((run.name, f"the adapter {what}", "0", "", f"{exact:.4f}"))
    error, ratio = f"{versions[-1].error:.4f}", f"{bf16 / size:.0f}x a step"
    losses.append((run.name, f"--max-error 0.01 {what}", error, ratio, f"{loss:.4f}"))


def budget_time(publisher, scratch, repeats):
    """Llama-3-8B's shapes. The values are Gaussian, so that no component is dropped."""
    training, times = Training(llama(), rank=16), {}
    first, second = training.save(scratch / "first"), training.step().save(scratch / "second")
    for repeat in range(repeats):
        for bound in (None, 0.1, 0.01):
            for version, folder in (("first", first), ("next", second)):
                name, budget = f"time-{bound}-{repeat}".lower(), Budget(max_error=bound)
                done = publisher.publish(folder, name, budget=budget)
                times.setdefault((bound, version), []).append(done.seconds)
    for (bound, version), found in times.items():
        if bound:
            ours, peer = statistics.median(found), statistics.median(times[None, version])
            what = f"84 MB --max-error {bound}, {version} version"
            yield row(f"{what}, against an exact publish", ours, peer, "s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    trained.add_arguments(parser)
    parser.add_argument("--only", choices=PARTS, action="append", help="run just this part")
    parser.add_argument("--repeats", type=int, default=5, help="timings are the median of these")
    arguments = parser.parse_args()
    parts, rows, losses = arguments.only or PARTS, [], []
    with tempfile.TemporaryDirectory() as scratch, Publisher(Path(scratch, "home")) as publisher:
        for run in trained.runs(arguments):
            if "lossless" in parts:
                rows += lossless(run, publisher, 3 * arguments.repeats)
            if "budgets" in parts:
                rows += budgets(run, publisher, losses)
        if "time" in parts:
            rows += budget_time(publisher, Path(scratch), arguments.repeats)
    print_table(("WHAT", "EPAUP", "PEER", "RATIO"), rows)
    if losses:
        print()
        print_table(("RUN", "WHAT", "ERROR", "UNDER BF16", "HELD-OUT LOSS"), losses)


if __name__ == "__main__":
    main()
