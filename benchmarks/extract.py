"""`extract` on a real full fine-tune beside a dense SVD, and its memory on a larger model."""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import transformers

from benchmarks.harness import trained
from epaup.cli.terminal import print_table
from epaup.formats.base_model import SavedModel, download_base
from epaup.formats.dtypes import DTYPES
from epaup.formats.safetensors import write_tensors
from epaup_tx.extract import extract
from epaup_tx.extract.difference import FACTORED, pair_up
from epaup_tx.reduce.budget import Budget

# Prints a line once its imports are done, so that memory is counted from there.
_CHILD = """
import sys, transformers.models.llama.modeling_llama
from epaup_tx.extract import extract
print(flush=True), input()
extract(*sys.argv[1:])
"""


def dense(base, tuned, rank):
    """The same job with a full SVD of each change. Gives its seconds and its error."""
    began, lost, whole, seen = time.perf_counter(), 0.0, 0.0, {}
    for parameter in pair_up(SavedModel.at(download_base(str(base))), SavedModel.at(tuned)):
        if parameter.role in FACTORED:
            if parameter.tuned not in seen:  # A tied head is factored once.
                change = torch.from_numpy(parameter.change())
                tall = change if len(change) >= change.shape[1] else change.T
                seen[parameter.tuned] = torch.linalg.svd(tall, full_matrices=False).S.double()
            lost += float(seen[parameter.tuned][rank:].square().sum())
            whole += float(seen[parameter.tuned].square().sum())
    return time.perf_counter() - began, math.sqrt(lost / whole)


def compare(name, base, tuned, out, rank):
    peer_seconds, peer_error = dense(base, tuned, rank)
    began = time.perf_counter()
    made = extract(base, tuned, out, Budget(rank=rank, dtype="float32"))
    took = time.perf_counter() - began
    speed, excess = peer_seconds / took, made.error / peer_error
    times, errors = (f"{took:.2f} s", f"{peer_seconds:.2f} s"), (made.error, peer_error)
    yield f"{name} time", *times, f"{speed:.1f}x"
    errors = [f"{error:.4f}" for error in errors]
    yield f"{name} error", *errors, f"{excess:.4f}"


def synthetic(scratch, width, layers):
    """A sharded bf16 Llama, and a copy moved by changes whose singular values fall as 1/√n."""
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        vocab_size=2 * width,
        architectures=["LlamaForCausalLM"],
    )
    with torch.device("meta"):
        shapes = {n: p.shape for n, p in transformers.LlamaForCausalLM(config).named_parameters()}
    rng, folders = np.random.default_rng(0), (scratch / "base", scratch / "tuned")
    for folder in folders:
        config.save_pretrained(folder)
    for shard, (name, shape) in enumerate(shapes.items()):
        before = after = rng.standard_normal(shape, np.float32) * np.float32(0.02)
        if len(shape) == 2:
            left, right = (rng.standard_normal((n, 512), np.float32) for n in shape)
            after = before + (left * np.arange(1, 513, dtype="f4") ** -0.5) @ right.T * 1e-3
        for folder, values in zip(folders, (before, after), strict=True):
            weights = write_tensors({name: values.astype(DTYPES["BF16"])})
            (folder / f"model-{shard + 1:05}-of-{len(shapes):05}.safetensors").write_bytes(weights)
    return *folders, 4 * max(map(math.prod, shapes.values()))


def peak_growth(*arguments):
    command = [sys.executable, "-c", _CHILD, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        process = psutil.Process(child.pid)
        child.stdout.readline()
        start = peak = process.memory_info().rss
        child.stdin.write(b"\n")
        child.stdin.flush()
        while child.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.002)
    assert child.returncode == 0
    return peak - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    trained.add_arguments(parser)
    parser.add_argument("--rank", type=int, default=64)
    parser.add_argument("--width", type=int, default=2048, help="of the synthetic model")
    parser.add_argument("--layers", type=int, default=2, help="of the synthetic model")
    arguments = parser.parse_args()
    run, rank = trained.runs(arguments)[0], arguments.rank
    tuned = run.full_finetune()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        rows = list(compare(run.name, run.model, tuned, scratch / "real", rank))
        losses = [run.loss(), run.loss(tuned), run.loss(scratch / "real")]
        base, moved, largest = synthetic(scratch, arguments.width, arguments.layers)
        name = f"synthetic, width {arguments.width}"
        rows += compare(name, base, moved, scratch / "timed", rank)
        grown = peak_growth(base, moved, scratch / "measured")
        sizes = (f"{grown / 1e6:.0f} MB", f"{largest / 1e6:.0f} MB", f"{grown / largest:.1f}")
        rows.append((f"{name} memory, against its largest tensor in float32", *sizes))
    print_table(("WHAT", "EPAUP", "PEER", "RATIO"), rows)
    print("\nheld-out loss: base {:.4f}, tuned {:.4f}, extracted {:.4f}".format(*losses))


if __name__ == "__main__":
    main()
