"""Frames of whole tensors whose values are small integers times a power of two.

Each component of a factor, a row of A or a column of B, has one step. Steps are powers of two,
so all arithmetic here is exact and every machine decodes the same bits. Components of like size
are coded together, which brings zstd's Huffman codes close to each component's own entropy.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epaup.codec.entropy import Bytes, Payload, Streams, pack_streams
from epaup.errors import CorruptError
from epaup.formats.dtypes import CODES, DTYPES, widen
from epaup.formats.safetensors import TensorEntry
from epaup.limits import LIMITS

GRID_DTYPES = ("F32", "BF16", "F16")
MAX_CODE = (1 << 15) - 1
MAX_EXPONENT = 100
"""Keeps every step and value a normal float32, whatever a processor does with subnormals."""

Words = NDArray[Any]
"""Codes with the sign in the lowest bit, as uint16."""

_FLAGS, _NIBBLES, _BYTES, _WIDE = range(4)
_MAX_DEPTH = 6
_MAX_COMPONENTS = 1 << 20


@dataclass(frozen=True)
class Grid:
    """Along `axis`, slice i of a matrix holds whole multiples of 2 ** exponents[i]."""

    exponents: NDArray[np.int8]
    axis: int


def components(tensor: NDArray[Any], axis: int) -> NDArray[Any]:
    """A view with one row for each component."""
    matrix = tensor.reshape(len(tensor), -1)
    return matrix.T if axis else matrix


def steps(exponents: NDArray[Any]) -> NDArray[np.float32]:
    """A column of step sizes."""
    return np.asarray(np.ldexp(np.float32(1), exponents.astype(np.int32))[:, None], np.float32)


def put_exact(place: NDArray[Any], values: NDArray[Any]) -> None:
    """Store floats that `place`'s dtype holds exactly."""
    if _is_bfloat16(place) and values.dtype == np.float32:
        # Several times faster than a cast, which has to round.
        place.view(np.uint16)[:] = (values.view(np.uint32) >> 16).astype(np.uint16)
    else:
        place[:] = values.astype(place.dtype, copy=False)


def find_grid(tensor: NDArray[Any], axis: int) -> tuple[Grid, NDArray[np.int16]] | None:
    """The coarsest grid that holds a tensor exactly, and its codes, if the codec can carry it."""
    if CODES.get(tensor.dtype.name) not in GRID_DTYPES or not tensor.size:
        return None
    values = widen(components(tensor, axis), order="C")
    largest = np.maximum(values.max(axis=1), -values.min(axis=1))
    if not np.isfinite(largest).all():
        return None
    finest = np.clip(np.frexp(largest)[1] - 15, -MAX_EXPONENT, MAX_EXPONENT)
    if (codes := _exact_codes(values, finest)) is None:
        return None
    used = np.bitwise_or.reduce(codes, axis=1).astype(np.int32)
    spare = np.clip(np.frexp(used & -used)[1] - 1, 0, MAX_EXPONENT - finest)
    codes >>= spare.astype(np.int16)[:, None]
    return Grid(np.where(used, finest + spare, 0).astype(np.int8), axis), codes


def encode(
    data: Bytes, tensors: Sequence[tuple[TensorEntry, Grid]], reference: Bytes | None = None
) -> Payload:
    """Code adjacent tensors, as changes from `reference` where those are smaller."""
    table, rows, classes, start = [], [], [], 0
    for entry, grid in tensors:
        span, dtype = slice(start, start + entry.end - entry.start), DTYPES[entry.dtype]
        tensor, start = data[span].view(dtype).reshape(entry.shape[0], -1), span.stop
        values = widen(components(tensor, grid.axis), order="C")
        if (codes := _exact_codes(values, grid.exponents)) is None:
            raise ValueError(f"{entry.name} does not lie on its grid")
        words = _zigzag(codes)
        means, relative = _means(words), False
        if reference is not None:
            old = _nearest_codes(reference[span].view(dtype).reshape(tensor.shape), grid)
            changes = _zigzag(codes - old)
            change_means = _means(changes)
            if relative := np.log1p(change_means).sum() < np.log1p(means).sum():
                words, means = changes, change_means
        table.append((GRID_DTYPES.index(entry.dtype), grid.axis, relative, *tensor.shape))
        rows += list(words)
        classes.append(_classes(means))
    labels = np.concatenate(classes)
    streams = [
        np.array([len(table)], "<u4").view(np.uint8),
        np.array(table, "<u4").reshape(-1).view(np.uint8),
        np.concatenate([grid.exponents for _, grid in tensors]).astype(np.int8).view(np.uint8),
        labels,
    ]
    for members in _groups(labels):
        streams += _pack(np.concatenate([rows[row] for row in members]))
    return pack_streams(streams)


def decode(payload: Payload, size: int, reference: Bytes | None = None) -> Bytes:
    """The `size` bytes that `encode` was given."""
    streams = Streams(payload)
    table = _read_table(streams, size, reference)
    shapes = [(shape[axis], shape[1 - axis]) for _, axis, _, *shape in table]
    count = sum(rows for rows, _ in shapes)
    if count > _MAX_COMPONENTS:
        raise CorruptError(f"a grid frame claims {count:,} components")
    exponents, labels = streams.take(count).view(np.int8), streams.take(count)
    if np.abs(exponents.astype(int)).max() > MAX_EXPONENT:
        raise CorruptError("a grid frame has an impossible step")
    tensors = [np.zeros(shape, np.uint16) for shape in shapes]
    rows = [row for words in tensors for row in words]
    for members in _groups(labels):
        words, at = _unpack(streams, sum(len(rows[row]) for row in members)), 0
        for row in members:
            rows[row][:] = words[at : (at := at + len(rows[row]))]
    streams.finish()
    data, start, first = np.empty(size, np.uint8), 0, 0
    for (kind, axis, relative, *shape), words in zip(table, tensors, strict=True):
        dtype, grid = DTYPES[GRID_DTYPES[kind]], Grid(exponents[first:][: len(words)], axis)
        span = slice(start, start + words.size * dtype.itemsize)
        codes = ((words >> 1) ^ -(words & 1)).view(np.int16)
        if relative and reference is not None:
            codes += _nearest_codes(reference[span].view(dtype).reshape(shape), grid)
        with np.errstate(over="ignore"):
            place = components(data[span].view(dtype).reshape(shape), axis)
            put_exact(place, codes * steps(grid.exponents))
        start, first = span.stop, first + len(words)
    return data


def _is_bfloat16(tensor: NDArray[Any]) -> bool:
    """By name, so that other dtypes never wait for ml_dtypes to be imported."""
    return tensor.dtype.type.__name__ == "bfloat16"


def _read_table(streams: Streams, size: int, reference: Bytes | None) -> list[list[int]]:
    """For each tensor: its dtype, its axis, whether its codes are changes, its rows and columns."""
    count = int(streams.take(4).view("<u4")[0])
    if not 0 < count <= LIMITS.tensors:
        raise CorruptError(f"a grid frame claims {count:,} tensors")
    table: list[list[int]] = streams.take(20 * count).view("<u4").reshape(count, 5).tolist()
    found = 0
    for kind, axis, relative, rows, columns in table:
        if kind >= len(GRID_DTYPES) or axis > 1 or relative > 1 or not rows * columns:
            raise CorruptError("a grid frame describes an impossible tensor")
        if relative and (reference is None or len(reference) != size):
            raise CorruptError("a grid frame holds changes, but has nothing to apply them to")
        found += rows * columns * DTYPES[GRID_DTYPES[kind]].itemsize
    if found != size:
        raise CorruptError(f"a grid frame holds {found:,} bytes where {size:,} belong")
    return table


def _exact_codes(values: NDArray[np.float32], exponents: NDArray[Any]) -> NDArray[np.int16] | None:
    step = steps(exponents)
    with np.errstate(invalid="ignore", over="ignore"):
        codes = (values * (1 / step)).astype(np.int16)
    # Bit patterns, since -0.0 would come back as 0.0.
    return codes if np.array_equal((codes * step).view("u4"), values.view("u4")) else None


def _nearest_codes(tensor: NDArray[Any], grid: Grid) -> NDArray[np.int16]:
    """An earlier tensor on this grid, whichever grid it had itself."""
    with np.errstate(invalid="ignore", over="ignore"):
        values = widen(components(tensor, grid.axis), order="C") * (1 / steps(grid.exponents))
        if not -MAX_CODE <= values.min() <= values.max() <= MAX_CODE:
            values = np.clip(np.nan_to_num(values), -MAX_CODE, MAX_CODE)
    return np.asarray(np.rint(values, out=values).astype(np.int16))


def _zigzag(codes: NDArray[np.int16]) -> Words:
    return ((codes << 1) ^ (codes >> 15)).view(np.uint16)


def _means(words: Words) -> NDArray[Any]:
    return np.asarray(np.einsum("ij->i", words.astype(np.float32)) / words.shape[1])


def _classes(means: NDArray[Any]) -> Bytes:
    """Zero for a row of zeros. Then by the row's mean: octaves if sparse, else half octaves."""
    octaves = np.log2(np.maximum(means, 2**-10))
    classes = 12 + np.floor(np.where(octaves > 0, 2 * octaves, octaves))
    return np.where(means > 0, classes, 0).astype(np.uint8)


def _groups(labels: Bytes) -> Iterator[list[int]]:
    for label in np.unique(labels[labels > 0]):
        yield np.flatnonzero(labels == label).tolist()


def _pack(words: Words, depth: int = 0) -> list[Bytes]:
    """Huffman codes waste up to a bit on each byte, so small numbers are put several to a byte.

    What a flag or a nibble cannot hold follows it, coded in the same way.
    """
    if not len(words):
        return []
    sample = words[:: 1 + len(words) // 4096]
    mean = np.minimum(sample, 16).sum() / len(sample)
    if mean > 5 or depth == _MAX_DEPTH or len(words) < 32:
        if words.max() < 256:
            return [_tag(_BYTES), words.astype(np.uint8)]
        return [_tag(_WIDE), words.astype(np.uint8), *_pack(words >> 8, _MAX_DEPTH)]
    if mean < 0.75:
        mode, top = _FLAGS, 1
        full = words != 0
        packed = _pack_bytes(np.packbits(full))
    else:
        mode, top = _NIBBLES, 15
        full, half = words >= top, -(-len(words) // 2)
        small = np.minimum(words, top).astype(np.uint8)
        small[: len(words) - half] |= small[half:] * np.uint8(16)
        packed = [small[:half]]
    rest = words.take(np.flatnonzero(full)) - np.uint16(top)
    return [_tag(mode), *packed, *_pack(rest, depth + 1)]


def _unpack(streams: Streams, count: int, depth: int = 0) -> Words:
    if not count:
        return np.zeros(0, np.uint16)
    mode = streams.take(1)[0]
    if mode > _WIDE or depth > _MAX_DEPTH + 1:
        raise CorruptError("a grid frame has an unknown packing")
    if mode >= _BYTES:
        words = streams.take(count).astype(np.uint16)
        return words if mode == _BYTES else words | _unpack(streams, count, depth + 1) << 8
    small: Words
    if mode == _FLAGS:
        small, top = np.unpackbits(_unpack_bytes(streams, -(-count // 8)), count=count), 1
    else:
        pairs, top = streams.take(-(-count // 2)), 15
        small = np.concatenate([pairs & 15, pairs >> 4])[:count]
    words, places = small.astype(np.uint16), np.flatnonzero(small == top)
    words[places] = _unpack(streams, len(places), depth + 1) + np.uint16(top)
    return words


def _pack_bytes(packed: Bytes) -> list[Bytes]:
    """Bytes of flags. If most are zero: flags for which are not, and then only those."""
    if len(packed) < 64 or 2 * np.count_nonzero(packed) > len(packed):
        return [_tag(0), packed]
    present = packed != 0
    return [_tag(1), *_pack_bytes(np.packbits(present)), packed.take(np.flatnonzero(present))]


def _unpack_bytes(streams: Streams, count: int) -> Bytes:
    if not streams.take(1)[0] or count < 64:
        return streams.take(count)
    present = np.unpackbits(_unpack_bytes(streams, -(-count // 8)), count=count)
    packed, places = np.zeros(count, np.uint8), np.flatnonzero(present.view(bool))
    packed[places] = streams.take(len(places))
    return packed


def _tag(value: int) -> Bytes:
    return np.array([value], np.uint8)
