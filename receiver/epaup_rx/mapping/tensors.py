"""A safetensors file as torch tensors, with no byte copied in host memory."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from epaup.errors import InputError, UnavailableError
from epaup.formats.dtypes import NAMES
from epaup.formats.safetensors import read_layout
from epaup.limits import LIMITS
from epaup.system.garbage import uncollected
from epaup_rx.mapping import cuda


@dataclass(frozen=True)
class Mapped:
    """Tensors over one buffer, which lives as long as any of them does."""

    tensors: dict[str, Tensor]
    route: str
    """How the bytes came: "mapped", or on a device "dma", "staged (why)" or "copied"."""
    runs: Sequence[Tensor]
    """The same values as a few flat tensors, for work on all of them at once."""


@dataclass(frozen=True)
class _Run:
    """Adjacent tensors of one dtype, each as its name, shape, strides and offset in the run."""

    dtype: torch.dtype
    start: int
    end: int
    views: list[tuple[str, tuple[int, ...], tuple[int, ...], int]]


@dataclass(frozen=True)
class _Header:
    """Equal for files that are laid out alike, as the steps of one training run are."""

    digest: bytes
    file_size: int
    path: Path = field(compare=False)


def map_tensors(path: Path, device: str | torch.device = "cpu") -> Mapped:
    """Every tensor of a file, which must not be changed in place while any of them lives.

    On the CPU they are views of a private mapping: writing to one never reaches the file.
    """
    target, header = find_device(device), _read_header(path)
    runs = _plan(header)
    # The header stays behind on the host, so a device's buffer begins with the first tensor.
    origin = runs[0].start if runs and target.type != "cpu" else 0
    try:
        buffer, route = _load(path, origin, header.file_size, target)
    except RuntimeError as error:
        raise UnavailableError(
            f"{path} could not be loaded on {target}: {str(error).partition(chr(10))[0]}",
            "free some memory there, or load fewer adapters at once",
        ) from error
    tensors, flats = {}, []
    for run in runs:
        raw = buffer[run.start - origin : run.end - origin]
        if (run.start - origin) % run.dtype.itemsize:
            # Kernels may fault on words that straddle their natural boundary.
            raw, route = raw.clone(), route.removesuffix(", realigned") + ", realigned"
        flat = raw.view(run.dtype)
        view, first = flat.as_strided, int(flat.storage_offset())
        with uncollected():
            for name, shape, strides, offset in run.views:
                tensors[name] = view(shape, strides, first + offset)
        flats.append(flat)
    return Mapped(tensors, route, flats)


def find_device(name: str | torch.device) -> torch.device:
    """The device of that name, with its index spelled out, if this machine has it."""
    hint = "name one that this machine has, such as cpu or cuda:0"
    try:
        device = torch.device(name)
        if device.type == "cpu":
            return torch.device("cpu")
        backend = torch.get_device_module(device.type)
    except RuntimeError:
        raise InputError(f"{name!r} is not a device", hint) from None
    count = backend.device_count() if backend.is_available() else 0
    if (device.index or 0) >= count:
        raise InputError(f"there is no {device}: PyTorch finds {count} such devices", hint)
    if device.index is None and device.type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _load(path: Path, start: int, end: int, device: torch.device) -> tuple[Tensor, str]:
    if device.type == "cuda" and not torch.version.hip and start < end:
        return cuda.upload(path, start, end, device)
    # Unlike Python's mmap, this keeps no descriptor open and cannot be closed under a tensor.
    mapping = torch.from_file(str(path), shared=False, size=end, dtype=torch.uint8, device="cpu")
    return (mapping, "mapped") if device.type == "cpu" else (mapping[start:].to(device), "copied")


def _read_header(path: Path) -> _Header:
    with path.open("rb") as file:
        length = file.read(8)
        text = file.read(min(int.from_bytes(length, "little"), LIMITS.header_bytes))
        return _Header(hashlib.sha256(length + text).digest(), file.seek(0, 2), path)


@functools.lru_cache(maxsize=8)
@uncollected()
def _plan(header: _Header) -> list[_Run]:
    runs = []
    for code, group in groupby(read_layout(header.path).tensors.values(), lambda e: e.dtype):
        entries, dtype = list(group), getattr(torch, NAMES[code])
        start, width = entries[0].start, dtype.itemsize
        views = [(e.name, e.shape, _strides(e.shape), (e.start - start) // width) for e in entries]
        runs.append(_Run(dtype, start, entries[-1].end, views))
    return runs


@functools.lru_cache(maxsize=256)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)
