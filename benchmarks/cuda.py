"""From a file to usable tensors on a GPU: epaup against safetensors and fastsafetensors.

Each time covers all of a load, page-locking included, and ends when the device is idle. Files
are in the page cache, as a receiver's are just after it has verified them.
"""

import argparse
import contextlib
import importlib.util
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file, save_file

from epaup.cli.terminal import print_table
from epaup.formats import safetensors
from epaup_rx.mapping import cuda, tensors

TENSORS = 448


@contextlib.contextmanager
def with_epaup(path: Path, device: torch.device):
    tensors._plan.cache_clear()  # The peers parse the header each time, so epaup does too.
    safetensors._parse_header.cache_clear()
    yield tensors.map_tensors(path, device).tensors


@contextlib.contextmanager
def with_safetensors(path: Path, device: torch.device):
    yield load_file(path, device=str(device))


def with_fastsafetensors(nogds: bool):
    @contextlib.contextmanager
    def load(path: Path, device: torch.device):
        from fastsafetensors import fastsafe_open

        with fastsafe_open(filenames=[str(path)], device=str(device), nogds=nogds) as file:
            yield {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118

    return load


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def save_adapter(path: Path, megabytes: int) -> torch.Tensor:
    """Gives the sum of each tensor's words, to check the loaders by."""
    words = torch.randint(
        1 << 14, (TENSORS, 16, megabytes * 10**6 // (TENSORS * 32 * 8) * 8), dtype=torch.int16
    )
    save_file({f"{n:03}": rows.view(torch.bfloat16).clone() for n, rows in enumerate(words)}, path)
    path.chmod(0o444)
    return torch.stack([rows.sum() for rows in words])


def seconds(load, path: Path, device: torch.device, sums: torch.Tensor, repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        synchronize(device)
        cuda.wait_until_unlocked()  # The last load's work must not fall in this one's time.
        started = time.perf_counter()
        with load(path, device) as tensors:
            synchronize(device)
            times.append(time.perf_counter() - started)
            found = [tensors.pop(key).view(torch.int16).sum() for key in sorted(tensors)]
            if not torch.equal(torch.stack(found).cpu(), sums):
                raise SystemExit(f"a loader gave other bytes than {path} holds")
    return statistics.median(times[1:])


def fastsafetensors_seconds(*arguments) -> float | None:
    """The better of its two modes. GPUDirect Storage is not on every machine."""
    times = []
    for nogds in (True, False) if importlib.util.find_spec("fastsafetensors") else ():
        try:
            times.append(seconds(with_fastsafetensors(nogds), *arguments))
        except Exception as error:
            print(f"fastsafetensors with nogds={nogds} failed: {error!r:.200}", file=sys.stderr)
    return min(times, default=None)


def host_growth(path: Path, device: torch.device) -> tuple[int, str]:
    """The most that anonymous host memory rises during one load, and the load's route."""

    def anonymous() -> int:
        usage = process.memory_info()
        return usage.rss - usage.shared

    def watch() -> None:
        while not done.wait(0.0002):
            samples.append(anonymous())

    process, done = psutil.Process(), threading.Event()
    samples, watcher = [anonymous()], threading.Thread(target=watch)
    watcher.start()
    mapped = tensors.map_tensors(path, device)
    done.set()
    watcher.join()
    return max(*samples, anonymous()) - samples[0], mapped.route


def copies_to_device(path: Path, device: torch.device) -> int:
    with torch.profiler.profile() as profile:
        tensors.map_tensors(path, device)
    return sum("Memcpy HtoD" in event.name for event in profile.events())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu only tries out this script")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[10, 84, 500, 2000])
    parser.add_argument(
        "--folders",
        type=Path,
        nargs="+",
        default=[Path("/dev/shm"), Path("/var/tmp")],
        help="where to put the files (default: a tmpfs and a disk, /dev/shm and /var/tmp)",
    )
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.device != "cpu" and not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA GPU, and PyTorch finds none")
    device, rows = tensors.find_device(arguments.device), []
    for folder in arguments.folders:
        for megabytes in arguments.megabytes:
            if psutil.disk_usage(str(folder)).free < 1.1e6 * megabytes:
                print(f"{folder} has no room for {megabytes} MB", file=sys.stderr)
                continue
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                path = Path(scratch, "adapter_model.safetensors")
                job = (path, device, save_adapter(path, megabytes), arguments.repeats)
                # First, while no earlier load of this size has left memory to be reused.
                tensors.map_tensors(save_small(Path(scratch)), device)
                growth, route = host_growth(path, device)
                ours = seconds(with_epaup, *job)
                peers = [seconds(with_safetensors, *job), fastsafetensors_seconds(*job)]
                copies = copies_to_device(path, device)
            shown = [f"{1e3 * t:.1f} ms, {t / ours:.1f}x" if t else "not run" for t in peers]
            facts = (f"{growth / 1e6:.1f} MB", copies, route)
            rows.append((folder, f"{megabytes} MB", f"{1e3 * ours:.1f} ms", *shown, *facts))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    print(f"{name}, PyTorch {torch.__version__}")
    header = ["from", "size", "epaup", "safetensors", "fastsafetensors"]
    print_table([*header, "host memory", "copies", "route"], rows)


def save_small(folder: Path) -> Path:
    """A file whose load starts the driver, so that this is not counted as a load's memory."""
    save_file({"one": torch.ones(1)}, folder / "small.safetensors")
    return folder / "small.safetensors"


if __name__ == "__main__":
    main()
