"""A safetensors file as torch tensors, with no byte copied in host memory."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from epaup.errors import InputError, UnavailableError
from epaup.formats.dtypes import NAMES
from epaup.formats.safetensors import Layout, read_layout
from epaup_rx.mapping import cuda


class _View(NamedTuple):
    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    """In values, from the start of its run."""


@dataclass(frozen=True)
class _Run:
    """Adjacent tensors of one dtype. `start` and `end` count bytes from the start of the file."""

    dtype: torch.dtype
    start: int
    end: int
    views: list[_View]


@dataclass(frozen=True)
class Mapped:
    """Tensors over one buffer, which lives as long as any of them does."""

    layout: Layout
    tensors: dict[str, Tensor]
    route: str
    """How the bytes came: "mapped", or on a device "dma", "staged (why)" or "copied"."""
    runs: Sequence[Tensor]
    """The same values as a few flat tensors, for work on all of them at once."""


def map_tensors(path: Path, device: str | torch.device = "cpu") -> Mapped:
    """Every tensor of a file, which must not be changed in place while any of them lives.

    On the CPU they are views of a private mapping: writing to one never reaches the file.
    """
    target = find_device(device)
    layout = read_layout(path)
    plan = _plan(layout)
    # The header stays behind on the host, so a device's buffer begins with the first tensor.
    origin = 0 if target.type == "cpu" else layout.data_start
    end = plan[-1].end if plan else layout.data_start
    runs = []
    with _needing_memory(path, target):
        buffer, route = load_bytes(path, origin, end, target)
        for run in plan:
            raw = buffer[run.start - origin : run.end - origin]
            if (run.start - origin) % run.dtype.itemsize:
                # Kernels may fault on words that straddle their natural boundary.
                raw = raw.clone()
                route = route.removesuffix(", realigned") + ", realigned"
            runs.append(raw.view(run.dtype))
    return Mapped(layout, _views(plan, runs), route, runs)


def load_bytes(path: Path, start: int, end: int, device: torch.device) -> tuple[Tensor, str]:
    """A file's bytes from `start` to `end` on a device, and the route that they took."""
    if device.type == "cuda" and not torch.version.hip and start < end:
        return cuda.upload(path, start, end, device)
    # Unlike Python's mmap, this keeps no descriptor open and cannot be closed under a tensor.
    mapping = torch.from_file(str(path), shared=False, size=end, dtype=torch.uint8, device="cpu")
    if device.type == "cpu":
        return mapping[start:], "mapped"
    return mapping[start:].to(device), "copied"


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


@contextmanager
def _needing_memory(path: Path, device: torch.device) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise UnavailableError(
            f"{path} could not be loaded on {device}: {reason}",
            "free some memory there, or load fewer adapters at once",
        ) from error


def _views(plan: list[_Run], runs: Sequence[Tensor]) -> dict[str, Tensor]:
    tensors = {}
    for run, flat in zip(plan, runs, strict=True):
        first = int(flat.storage_offset())
        for name, shape, strides, offset in run.views:
            tensors[name] = flat.as_strided(shape, strides, first + offset)
    return tensors


@functools.lru_cache(maxsize=8)  # The steps of a training run share one layout.
def _plan(layout: Layout) -> list[_Run]:
    runs = []
    for code, group in groupby(layout.tensors.values(), lambda entry: entry.dtype):
        entries = list(group)
        dtype = getattr(torch, NAMES.get(code, code), None)
        if dtype is None:
            raise InputError(
                f"{entries[0].name} is {code}, which PyTorch cannot map", "save it in 16 or 32 bits"
            )
        start = entries[0].start
        views = []
        for entry in entries:
            offset = (entry.start - start) // dtype.itemsize
            views.append(_View(entry.name, entry.shape, _strides(entry.shape), offset))
        runs.append(_Run(dtype, start, entries[-1].end, views))
    return runs


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)
