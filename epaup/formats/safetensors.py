"""The safetensors layout, with the byte offsets that framing and mapping need, and no torch."""

import functools
import json
import math
import operator
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epaup.errors import InputError
from epaup.formats.dtypes import CODES, DTYPES, NAMES, WIDTHS, as_floats
from epaup.limits import LIMITS, check_limit
from epaup.system.garbage import uncollected

_SAVE_AGAIN = "wait until it is fully written or copied, or save it again"


class TensorEntry(NamedTuple):
    """Where one tensor lies. `start` and `end` count from the start of the file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith(("F", "BF"))


@dataclass(frozen=True, eq=False)
class Layout:
    """A checked header: the tensors, in file order, fill the file from `data_start` to its end.

    Files with the same header that are read in turn share one, so it can be the key of a cache.
    """

    tensors: Mapping[str, TensorEntry]
    metadata: Mapping[str, str]
    data_start: int


def read_layout(source: Path | bytes, label: str = "") -> Layout:
    """Read and check the header of a safetensors file, on disk or in memory."""
    if isinstance(source, bytes):
        return _parse(lambda size, at: source[at : at + size], len(source), label or "the weights")
    with source.open("rb") as file:
        descriptor = file.fileno()
        size = os.fstat(descriptor).st_size
        return _parse(lambda size, at: os.pread(descriptor, size, at), size, label or str(source))


def read_tensors(source: Path | bytes) -> dict[str, NDArray[Any]]:
    """Read-only arrays over the file's bytes. A file on disk is mapped, not read."""
    layout = read_layout(source)
    data = (
        np.frombuffer(source, np.uint8)
        if isinstance(source, bytes)
        else np.asarray(np.memmap(source, np.uint8, "r"))
    )
    return {
        name: data[entry.start : entry.end].view(DTYPES[entry.dtype]).reshape(entry.shape)
        for name, entry in layout.tensors.items()
    }


def read_floats(data: bytes) -> dict[str, NDArray[np.float32]]:
    """Every tensor of a file in memory, as float32."""
    return {
        name: as_floats(
            np.frombuffer(data, np.uint8, entry.end - entry.start, entry.start), entry.dtype
        ).reshape(entry.shape)
        for name, entry in read_layout(data).tensors.items()
    }


def write_tensors(
    tensors: Mapping[str, NDArray[Any]], metadata: Mapping[str, str] | None = None
) -> bytes:
    """A safetensors file whose bytes depend only on its content."""
    header: dict[str, Any] = {
        "__metadata__": dict(sorted({"format": "pt", **(metadata or {})}.items()))
    }
    # Widest words first, so that every tensor is aligned in a mapping.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0]))
    offset = 0
    for name, array in ordered:
        header[name] = {
            "dtype": CODES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": (offset, offset + array.nbytes),
        }
        offset += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    data = [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for _, array in ordered]
    return b"".join([len(text).to_bytes(8, "little"), text, *data])


def _parse(read: Callable[[int, int], bytes], size: int, label: str) -> Layout:
    opening = read(32, 0)
    if opening.startswith(b"version https://git-lfs"):
        raise InputError(
            f"{label} is a Git LFS pointer ({size} bytes), not weights",
            "run `git lfs pull` in its folder and try again",
        )
    header_size = int.from_bytes(opening[:8], "little")
    if opening[8:9] != b"{" or 8 + header_size > size:
        raise InputError(f"{label} ({size:,} bytes) has no whole safetensors header", _SAVE_AGAIN)
    check_limit(f"bytes in the header of {label}", header_size, LIMITS.header_bytes)
    try:
        layout, end = _parse_header(read(header_size, 8))
    except InputError as error:
        raise InputError(f"{label}: {error.message}", error.hint) from None
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{label} has a corrupt header: {error}", "save it again") from None
    if end != size:
        raise InputError(
            f"{label} has {size:,} bytes, but its header describes {end:,}", _SAVE_AGAIN
        )
    return layout


@functools.lru_cache(maxsize=2)  # Each step of a training run has the same header.
@uncollected()
def _parse_header(text: bytes) -> tuple[Layout, int]:
    """The layout, and where the file must end."""
    header, data_start = json.loads(text), 8 + len(text)
    metadata = dict(header.pop("__metadata__", None) or {})
    check_limit("tensors", len(header), LIMITS.tensors)
    entries = [_entry(name, fields, data_start) for name, fields in header.items()]
    entries.sort(key=operator.attrgetter("start", "end"))
    end = data_start
    for entry in entries:
        if entry.start != end:
            raise ValueError(f"there is a gap or overlap at {entry.name!r}")
        end = entry.end
    return Layout({entry.name: entry for entry in entries}, metadata, data_start), end


def _entry(name: str, fields: Any, data_start: int) -> TensorEntry:
    dtype, shape = fields["dtype"], tuple(fields["shape"])
    start, end = fields["data_offsets"]
    if len(shape) > 32 or not (type(start) is type(end) is int and 0 <= start < 1 << 48):
        raise ValueError(f"{name!r} has an impossible shape or offset")
    try:
        size = _bytes_in(dtype, *shape)
    except ValueError as error:
        raise ValueError(f"{name!r} has {error}") from None
    if end - start != size:
        raise ValueError(f"{name!r} has {end - start} bytes for {dtype} {list(shape)}")
    return TensorEntry(name, dtype, shape, data_start + start, data_start + end)


@functools.lru_cache(maxsize=256, typed=True)  # Thousands of tensors share a few shapes.
def _bytes_in(dtype: str, *shape: int) -> int:
    if dtype not in NAMES:
        raise ValueError(f"the unsupported dtype {dtype!r}")
    if any(type(n) is not int or n < 0 for n in shape) or math.prod(filter(None, shape)) >= 1 << 48:
        raise ValueError("an impossible shape")
    return math.prod(shape) * WIDTHS[dtype]
