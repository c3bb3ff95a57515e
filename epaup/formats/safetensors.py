"""The safetensors layout, with the byte offsets that framing and mapping need, and no torch.

A file is the header's length in 8 bytes, the header in JSON, and the tensors end to end.
"""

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
from epaup.formats.dtypes import CODES, DTYPES, FLOATS, PACKED, WIDTHS, widen
from epaup.limits import LIMITS, check_limit

FileData = Path | bytes | memoryview
"""A file on disk, or its bytes in memory."""
Shape = tuple[int, ...]

LFS_POINTER = b"version https://git-lfs"
"""How the stub begins that Git leaves in place of a large file."""

_SAVE_AGAIN = "wait until it is fully written or copied, or save it again"
_MOST_AXES = 32
_MOST_BYTES = 1 << 48


class TensorEntry(NamedTuple):
    """Where one tensor lies. `start` and `end` count from the start of the file."""

    name: str
    dtype: str
    shape: Shape
    start: int
    end: int

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS


@dataclass(frozen=True, eq=False)
class Layout:
    """A checked header: the tensors, in file order, fill the file from `data_start` to `size`.

    Files with the same header that are read in turn share one Layout.
    """

    tensors: Mapping[str, TensorEntry]
    metadata: Mapping[str, str]
    data_start: int
    size: int


def read_layout(source: FileData, label: str = "") -> Layout:
    """Read and check the header of a safetensors file. Errors call the file `label`."""
    if not isinstance(source, Path):
        return _read(lambda size, at: bytes(source[at : at + size]), len(source), label)
    with source.open("rb") as file:
        read = functools.partial(os.pread, file.fileno())
        return _read(read, os.fstat(file.fileno()).st_size, label or str(source))


def read_tensors(source: FileData) -> dict[str, NDArray[Any]]:
    """Read-only arrays over the file's bytes. A file on disk is mapped, not read."""
    layout = read_layout(source)
    if isinstance(source, Path):
        data = np.asarray(np.memmap(source, np.uint8, "r"))
    else:
        data = np.frombuffer(source, np.uint8)
    return {
        name: data[entry.start : entry.end].view(DTYPES[entry.dtype]).reshape(entry.shape)
        for name, entry in layout.tensors.items()
    }


def read_floats(source: FileData) -> dict[str, NDArray[np.float32]]:
    """Every tensor of a file, as float32."""
    return {name: widen(array) for name, array in read_tensors(source).items()}


def write_header(
    specs: Mapping[str, tuple[str, Shape]], metadata: Mapping[str, str] | None = None
) -> bytes:
    """All that comes before the values, for tensors of these dtype codes and shapes."""
    header: dict[str, Any] = {
        "__metadata__": dict(sorted({"format": "pt", **(metadata or {})}.items()))
    }
    start = 0
    for name in _file_order(specs):
        code, shape = specs[name]
        end = start + math.prod(shape) * WIDTHS[code]
        if code == PACKED:
            shape = (*shape[:-1], 2 * shape[-1])
        header[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
        start = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_tensors(
    tensors: Mapping[str, NDArray[Any]], metadata: Mapping[str, str] | None = None
) -> memoryview:
    """A safetensors file whose bytes depend only on its content."""
    specs = {name: (CODES[array.dtype.name], array.shape) for name, array in tensors.items()}
    arrays = (np.ascontiguousarray(tensors[name]) for name in _file_order(specs))
    header = np.frombuffer(write_header(specs, metadata), np.uint8)
    pieces = [header, *(array.reshape(-1).view(np.uint8) for array in arrays)]
    # numpy's huge pages fill several times as fast as a `bytes` does.
    return np.concatenate(pieces).data.toreadonly()


def _file_order(specs: Mapping[str, tuple[str, Shape]]) -> list[str]:
    """Widest elements first, so that every tensor is aligned in a mapping."""
    return sorted(specs, key=lambda name: (-WIDTHS[specs[name][0]], name))


def _read(read: Callable[[int, int], bytes], size: int, label: str) -> Layout:
    """`read` takes a size and an offset, as `pread` does."""
    label = label or "the weights"
    opening = read(32, 0)
    if opening.startswith(LFS_POINTER):
        raise InputError(
            f"{label} is a Git LFS pointer ({size} bytes), not weights",
            "run `git lfs pull` in its folder and try again",
        )
    header_size = int.from_bytes(opening[:8], "little")
    if opening[8:9] != b"{" or 8 + header_size > size:
        raise InputError(f"{label} ({size:,} bytes) has no whole safetensors header", _SAVE_AGAIN)
    check_limit(f"bytes in the header of {label}", header_size, LIMITS.header_bytes)
    try:
        layout = _parse_header(read(header_size, 8))
    except InputError as error:
        raise InputError(f"{label}: {error.message}", error.hint) from None
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{label} has a corrupt header: {error}", "save it again") from None
    if layout.size != size:
        raise InputError(
            f"{label} has {size:,} bytes, but its header describes {layout.size:,}", _SAVE_AGAIN
        )
    return layout


@functools.lru_cache(maxsize=2)  # Each step of a training run has the same header.
def _parse_header(text: bytes) -> Layout:
    data_start = 8 + len(text)
    header = json.loads(text, object_hook=_HeaderReader().condense)
    if not isinstance(header, dict):
        raise TypeError("it describes one tensor, with no name")
    metadata = dict(header.pop("__metadata__", None) or {})
    check_limit("tensors", len(header), LIMITS.tensors)
    entries = []
    for name, fields in header.items():
        if not isinstance(fields, tuple):
            raise TypeError(f"{name!r} lacks a dtype, a shape or offsets")
        dtype, shape, start, end = fields
        entries.append(TensorEntry(name, dtype, shape, data_start + start, data_start + end))
    entries.sort(key=operator.attrgetter("start", "end"))
    size = data_start
    for entry in entries:
        if entry.start != size:
            raise ValueError(f"there is a gap or overlap at {entry.name!r}")
        size = entry.end
    return Layout({entry.name: entry for entry in entries}, metadata, data_start, size)


class _HeaderReader:
    """Checks each tensor's object as soon as JSON has parsed it, and keeps only a tuple.

    Kept whole, a large header's dicts and lists would start collections that walk all of torch.
    """

    def __init__(self) -> None:
        # Thousands of tensors share a few shapes.
        self._checked: dict[tuple[str, Shape], tuple[Shape, int]] = {}

    def condense(self, fields: dict[str, Any]) -> Any:
        if not isinstance(fields.get("data_offsets"), list):
            return fields
        start, end = fields["data_offsets"]
        dtype, shape = fields["dtype"], tuple(fields["shape"])
        if {type(start), type(end), *map(type, shape)} != {int} or not 0 <= start < _MOST_BYTES:
            raise ValueError("a tensor has an impossible shape or offset")
        if (dtype, shape) not in self._checked:
            self._checked[dtype, shape] = _shape_and_size(dtype, shape)
        shape, size = self._checked[dtype, shape]
        if end - start != size:
            raise ValueError(f"a tensor has {end - start} bytes for {dtype} {list(shape)}")
        return dtype, shape, start, end


def _shape_and_size(dtype: str, shape: Shape) -> tuple[Shape, int]:
    """A tensor's shape in elements, and its bytes."""
    if dtype not in WIDTHS:
        raise InputError(f"the dtype {dtype!r:.40} is unknown", "save it in another dtype")
    too_large = len(shape) > _MOST_AXES or math.prod(filter(None, shape)) >= _MOST_BYTES
    if too_large or min(shape, default=0) < 0:
        raise ValueError("a tensor has an impossible shape")
    if dtype == PACKED:
        if not shape or shape[-1] % 2:
            raise ValueError(f"the rows of a {PACKED} tensor do not fill whole bytes")
        shape = (*shape[:-1], shape[-1] // 2)
    return shape, math.prod(shape) * WIDTHS[dtype]
