"""Projecting and factoring both forms on a huge synthetic embedding, with no model built.

Writes E and H as bfloat16 (5.2 GB at the defaults), and the same at a quarter of V to show how
time grows. Each job runs in a fresh process, whose anonymous memory is sampled (Linux only).
"""

import argparse
import json
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import numpy as np
import torch

from epaup.cli.terminal import print_table
from epaup.codec import expand
from epaup.formats.base_model import SavedModel
from epaup.system.progress import format_bytes
from epaup_tx.linalg import basis
from epaup_tx.read import from_e_paup
from epaup_tx.read.e_paup.settings import Settings
from epaup_tx.read.e_paup.state import BASIS, EMBEDDING, Side, State, Table, write_state

TABLE, LAYERS, RANK = "model.embed_tokens", 40, 8


def write_base(folder: Path, vocab: int, width: int) -> None:
    """E and H hold real values. The layers' weights are holes in the file: nothing reads them."""
    shapes = {TABLE: (vocab, width), "lm_head": (vocab, width)}
    shapes |= dict.fromkeys(layers(), (width, width))
    header, size = {}, 0
    for name, shape in shapes.items():
        offsets = [size, size := size + 2 * shape[0] * shape[1]]
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    scales = torch.logspace(-1, -2, width)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, 2 * vocab, 1024):
            block = (torch.rand(min(1024, 2 * vocab - start), width) - 0.5) * scales
            file.write(block.bfloat16().view(torch.uint8).numpy())
        file.truncate(8 + len(text) + size)
        os.fsync(file.fileno())


def layers() -> list[str]:
    return [f"model.layers.{n}.self_attn.o_proj" for n in range(LAYERS)]


def save(base: Path, form: str, modules: list[str], left: str, frozen: dict) -> Path:
    matrix = basis.stored_embedding(str(base)).matrix
    rows, width = matrix.shape
    sides, coefficients = {}, {}
    for module in modules:
        sides[f"{module}.left"], sides[f"{module}.right"] = Side(left), Side()
        coefficients[f"{module}.left"] = torch.randn(frozen.get(left, matrix).shape[1], RANK)
        coefficients[f"{module}.right"] = torch.randn(width, RANK)
    table = Table(TABLE, rows, matrix.rows(rows // 2, rows // 2 + 1)[0].tolist())
    state = State(Settings(form), str(base), table, modules, False, sides, coefficients, frozen)
    write_state(base / form, state)
    return base / form


def read_arrays(base: Path) -> None:
    for name in (TABLE, "lm_head"):
        tensor = SavedModel.at(base).tensors[f"{name}.weight"]
        step = max(1, (1 << 18) // tensor.shape[1])
        for start in range(0, tensor.shape[0], step):
            tensor.rows(start, start + step)


def read_bytes(base: Path) -> None:
    entry, buffer = SavedModel.at(base).tensors["lm_head.weight"].entry, bytearray(1 << 20)
    with (base / "model.safetensors").open("rb", buffering=0) as file:
        while file.tell() < entry.end:
            file.readinto(buffer)


def vocab(base: Path) -> None:
    from_e_paup.from_folder(save(base, "vocab", ["lm_head"], EMBEDDING, {}))


def receive(base: Path) -> None:
    embedding = basis.stored_embedding(str(base))
    coefficients = np.ones((embedding.matrix.shape[1], RANK), np.float32)
    expand.expand(embedding, coefficients, np.eye(RANK, dtype=np.float32))


def attention(base: Path) -> None:
    embedding = basis.stored_embedding(str(base))
    frozen = {BASIS: torch.tensor(basis.directions(embedding, embedding.matrix.shape[1] // 4))}
    from_e_paup.from_folder(save(base, "attention", layers(), BASIS, frozen))


JOBS = {
    "read E and H as float32": read_arrays,
    "read E and H as raw bytes": read_bytes,
    "vocab: project, factor, digest": vocab,
    "vocab: expand at a receiver": receive,
    "attention: basis, project, factor": attention,
    "attention: with the basis cached": attention,
}


def timed(job, base: Path, clock: str) -> float:
    started = getattr(time, clock)()
    job(base)
    return getattr(time, clock)() - started


def measure(job, base: Path, options: argparse.Namespace) -> tuple[float, int]:
    if options.cold:
        with (base / "model.safetensors").open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    else:
        read_bytes(base)  # Or the first job alone would pay for filling the cache.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        status, peak = Path(f"/proc/{pool.submit(os.getpid).result()}/status"), 0
        result = pool.submit(timed, job, base, "process_time" if options.cpu else "perf_counter")
        while wait([result], 0.01).not_done:
            peak = max(peak, 1024 * int(re.search(r"RssAnon:\s*(\d+)", status.read_text())[1]))
        return result.result(), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocab", type=int, default=256_000)
    parser.add_argument("--width", type=int, default=5120)
    parser.add_argument("--only", default="", help="run only the jobs whose names match this regex")
    parser.add_argument("--cold", action="store_true", help="read from disk, not the page cache")
    parser.add_argument("--cpu", action="store_true", help="count processor time, not wall time")
    options = parser.parse_args()
    jobs = {n: job for n, job in JOBS.items() if job is read_arrays or re.search(options.only, n)}
    sizes, results = (options.vocab // 4, options.vocab), []
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["EPAUP_HOME"] = folder
            write_base(base := Path(folder, "base"), size, options.width)
            results.append([measure(job, base, options) for job in jobs.values()])
    reading, rows = results[1][0][0], []
    for name, (small, _), (large, peak) in zip(jobs, *results, strict=True):
        times = [f"{small:.2f} s", f"{large:.2f} s", f"{large / small:.1f}x"]
        rows.append([name, *times, f"{large / reading:.1f}x", format_bytes(peak) if peak else "-"])
    header = [f"d = {options.width:,}", *(f"V = {size:,}" for size in sizes), "growth"]
    print_table([*header, "of reading", "memory"], rows)


if __name__ == "__main__":
    main()
