"""Frames of whole tensors whose values are small integers times a power of two.

Each component of a factor, a row of A or a column of B, has one step. Steps are powers of two,
so all arithmetic here is exact and every machine decodes the same bits. Components of like size
are coded together, which brings zstd's Huffman codes close to each component's own entropy.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epaup.codec import moves, planes, small_numbers
from epaup.codec.buffers import Buffers
from epaup.codec.entropy import Bytes, Payload, Streams, pack_streams
from epaup.errors import CorruptError
from epaup.formats.dtypes import CODES, DTYPES, WIDTHS, widen
from epaup.formats.safetensors import TensorEntry
from epaup.limits import LIMITS

GRID_DTYPES = ("F32", "BF16", "F16")
MAX_CODE = (1 << 15) - 1
MAX_EXPONENT = 100
"""Keeps every step and value a normal float32, whatever a processor does with subnormals."""

Words = NDArray[Any]
"""Codes with the sign in the lowest bit, as uint16."""

_MAX_COMPONENTS = 1 << 20
# How a tensor is stored: its codes, their changes from the reference's, or the few that moved.
_WHOLE, _RELATIVE, _MOVED = range(3)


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
    codes = _exact_codes(values, finest)
    if codes is None:
        return None
    used = np.bitwise_or.reduce(codes, axis=1).astype(np.int32)
    spare = np.clip(np.frexp(used & -used)[1] - 1, 0, MAX_EXPONENT - finest)
    codes >>= spare.astype(np.int16)[:, None]
    return Grid(np.where(used, finest + spare, 0).astype(np.int8), axis), codes


def encode(
    data: Bytes,
    tensors: Sequence[tuple[TensorEntry, Grid]],
    reference: Bytes | None = None,
    buffers: Buffers | None = None,
) -> Payload:
    """Code adjacent tensors, as changes from `reference` where those are smaller."""
    coded = (
        None if reference is None else _split_moves(data, tensors, reference, buffers or Buffers())
    )
    table, streams = coded or _split_codes(data, tensors, reference)
    opening = [
        np.array([len(table)], "<u4").view(np.uint8),
        np.array(table, "<u4").reshape(-1).view(np.uint8),
        _exponents(tensors).view(np.uint8),
    ]
    return pack_streams([*opening, *streams])


def decode(
    payload: Payload, size: int, reference: Bytes | None = None, buffers: Buffers | None = None
) -> Bytes:
    """The `size` bytes that `encode` was given. With `buffers`, they are in its FRAME."""
    streams = Streams(payload)
    table = _read_table(streams, size, reference)
    count = sum(described.by_component[0] for described in table)
    if count > _MAX_COMPONENTS:
        raise CorruptError(f"a grid frame claims {count:,} components")
    exponents = streams.take(count).view(np.int8)
    if np.abs(exponents.astype(int)).max() > MAX_EXPONENT:
        raise CorruptError("a grid frame has an impossible step")
    data = (buffers or Buffers()).take(planes.FRAME, size)
    if table[0].form == _MOVED and reference is not None:
        data[:] = reference  # It costs nothing if the reference was read there.
        values = data.view(DTYPES[GRID_DTYPES[table[0].kind]])
        moves.join(streams, values, _matrices(table), steps(exponents)[:, 0])
    else:
        _join_codes(streams, table, exponents, reference, data)
    streams.finish()
    return data


class _Described(NamedTuple):
    """One tensor's line in a frame's table."""

    kind: int
    """The place of its dtype in GRID_DTYPES."""
    axis: int
    form: int
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns * WIDTHS[GRID_DTYPES[self.kind]]

    @property
    def by_component(self) -> tuple[int, int]:
        """The number of its components, and the values in each."""
        return (self.columns, self.rows) if self.axis else (self.rows, self.columns)

    def view(self, data: Bytes) -> NDArray[Any]:
        return data.view(DTYPES[GRID_DTYPES[self.kind]]).reshape(self.rows, self.columns)


def _exponents(tensors: Sequence[tuple[TensorEntry, Grid]]) -> NDArray[np.int8]:
    return np.concatenate([grid.exponents for _, grid in tensors]).astype(np.int8)


def _split_moves(
    data: Bytes, tensors: Sequence[tuple[TensorEntry, Grid]], reference: Bytes, buffers: Buffers
) -> tuple[list[_Described], list[Bytes]] | None:
    dtype = tensors[0][0].dtype
    if any(entry.dtype != dtype for entry, _ in tensors):
        return None
    kind = GRID_DTYPES.index(dtype)
    table = [
        _Described(kind, grid.axis, _MOVED, entry.shape[0], math.prod(entry.shape[1:]))
        for entry, grid in tensors
    ]
    new, old = data.view(DTYPES[dtype]), reference.view(DTYPES[dtype])
    streams = moves.split(new, old, _matrices(table), steps(_exponents(tensors))[:, 0], buffers)
    return (table, streams) if streams else None


def _matrices(table: list[_Described]) -> list[moves.Matrix]:
    return [moves.Matrix(each.rows, each.columns, each.axis) for each in table]


def _split_codes(
    data: Bytes, tensors: Sequence[tuple[TensorEntry, Grid]], reference: Bytes | None
) -> tuple[list[_Described], list[Bytes]]:
    table: list[_Described] = []
    rows: list[Words] = []
    classes: list[Bytes] = []
    start = 0
    for entry, grid in tensors:
        span = slice(start, start + entry.end - entry.start)
        start = span.stop
        tensor = data[span].view(DTYPES[entry.dtype]).reshape(entry.shape[0], -1)
        codes = _exact_codes(widen(components(tensor, grid.axis), order="C"), grid.exponents)
        if codes is None:
            raise ValueError(f"{entry.name} does not lie on its grid")
        old_codes = None
        if reference is not None:
            old = reference[span].view(tensor.dtype).reshape(tensor.shape)
            old_codes = _nearest_codes(old, grid)
        words, means, form = _smaller_form(codes, old_codes)
        kind = GRID_DTYPES.index(entry.dtype)
        table.append(_Described(kind, grid.axis, form, *tensor.shape))
        rows.extend(words)
        classes.append(_classes(means))
    labels = np.concatenate(classes)
    streams = [labels]
    for members in _groups(labels):
        streams += small_numbers.pack(np.concatenate([rows[row] for row in members]))
    return table, streams


def _join_codes(
    streams: Streams,
    table: list[_Described],
    exponents: NDArray[np.int8],
    reference: Bytes | None,
    data: Bytes,
) -> None:
    tensors = _read_words(streams, table, streams.take(len(exponents)))
    start = 0
    for described, words in zip(table, tensors, strict=True):
        span = slice(start, start + described.size)
        start = span.stop
        grid = Grid(exponents[: len(words)], described.axis)
        exponents = exponents[len(words) :]
        codes = ((words >> 1) ^ -(words & 1)).view(np.int16)
        if described.form == _RELATIVE and reference is not None:
            codes += _nearest_codes(described.view(reference[span]), grid)
        place = components(described.view(data[span]), described.axis)
        with np.errstate(over="ignore"):
            put_exact(place, codes * steps(grid.exponents))


def _smaller_form(
    codes: NDArray[np.int16], old_codes: NDArray[np.int16] | None
) -> tuple[Words, NDArray[Any], int]:
    """The codes or their changes, each component's mean, and which of the two it is."""
    words = _zigzag(codes)
    means = _means(words)
    if old_codes is not None:
        changes = _zigzag(codes - old_codes)
        change_means = _means(changes)
        if np.log1p(change_means).sum() < np.log1p(means).sum():
            return changes, change_means, _RELATIVE
    return words, means, _WHOLE


def _read_words(streams: Streams, table: list[_Described], labels: Bytes) -> list[Words]:
    """Each tensor's words, with a row for each component."""
    tensors = [np.zeros(described.by_component, np.uint16) for described in table]
    rows = [row for words in tensors for row in words]
    for members in _groups(labels):
        words = small_numbers.unpack(streams, sum(len(rows[member]) for member in members))
        start = 0
        for member in members:
            row = rows[member]
            row[:] = words[start : start + len(row)]
            start += len(row)
    return tensors


def _is_bfloat16(tensor: NDArray[Any]) -> bool:
    """By name, so that other dtypes never wait for ml_dtypes to be imported."""
    return tensor.dtype.type.__name__ == "bfloat16"


def _read_table(streams: Streams, size: int, reference: Bytes | None) -> list[_Described]:
    count = int(streams.take(4).view("<u4")[0])
    if not 0 < count <= LIMITS.tensors:
        raise CorruptError(f"a grid frame claims {count:,} tensors")
    lines = streams.take(20 * count).view("<u4").reshape(count, 5).tolist()
    table = [_Described(*line) for line in lines]
    for kind, axis, form, rows, columns in table:
        if kind >= len(GRID_DTYPES) or axis > 1 or form > _MOVED or not rows * columns:
            raise CorruptError("a grid frame describes an impossible tensor")
        if form != _WHOLE and (reference is None or len(reference) != size):
            raise CorruptError("a grid frame holds changes, but has nothing to apply them to")
    forms = {(described.form, described.kind) for described in table}
    if len(forms) > 1 and max(forms)[0] == _MOVED:
        raise CorruptError("a grid frame mixes moves with other tensors")
    found = sum(described.size for described in table)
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
