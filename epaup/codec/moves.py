"""A grid frame in which few values have moved, each by a whole number of its component's steps.

Past one comparison, the work is in proportion to the values that moved.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epaup.codec import narrow, small_numbers
from epaup.codec.buffers import Buffers
from epaup.codec.entropy import Bytes, Streams
from epaup.formats.dtypes import widen

Floats = NDArray[Any]
Places = NDArray[np.intp]

_MOST_MOVED, _MOST_CROWDED = 0.3, 0.25
_LONGEST_MOVE = 1 << 16


class Matrix(NamedTuple):
    rows: int
    columns: int
    axis: int
    """0 if its components are its rows, and 1 if they are its columns."""


def split(
    new: Floats, old: Floats, matrices: Sequence[Matrix], steps: Floats, buffers: Buffers
) -> list[Bytes] | None:
    """The streams, or None if too many values have moved, or one by no whole number of steps."""
    bits = f"<u{new.itemsize}"
    has_moved = np.not_equal(
        new.view(bits), old.view(bits), out=buffers.take("moved", len(new), bool)
    )
    if np.count_nonzero(has_moved) > _MOST_MOVED * len(new):
        return None
    rows = _by_component(has_moved, matrices)
    counts = np.array([np.count_nonzero(row) for row in rows])
    shares = counts / [len(row) for row in rows]
    # Gaps are a poor code for a component in which most values moved.
    if counts[shares > 0.5].sum() > _MOST_CROWDED * counts.sum():
        return None
    labels = _classes(shares)
    lineup = _Lineup(matrices, labels)
    streams = [labels]
    if not counts.any():
        return streams
    line = np.concatenate([rows[member] for member in lineup.members])
    places = narrow.find_at_least(line.view(np.uint8), 1, buffers)
    for start, end in lineup.classes:
        first, last = places.searchsorted([start, end])
        streams += narrow.split_places(places[first:last] - start)
    places, steps = lineup.locate(places, steps)
    before, after = widen(old.take(places)), new.take(places)
    with np.errstate(all="ignore"):
        moves = np.rint((widen(after) - before) / steps)
    sizes = np.abs(moves)
    if not 1 <= sizes.min() <= sizes.max() <= _LONGEST_MOVE:
        return None
    if not np.array_equal(_moved(before, moves, steps, new.dtype).view(bits), after.view(bits)):
        return None
    return [*streams, np.packbits(moves < 0), *small_numbers.pack((sizes - 1).astype(np.uint16))]


def join(streams: Streams, values: Floats, matrices: Sequence[Matrix], steps: Floats) -> None:
    """Move the old values, in place."""
    lineup = _Lineup(matrices, streams.take(len(steps)))
    if not lineup.classes:
        return
    each = [narrow.join_places(streams, end - start) + start for start, end in lineup.classes]
    places, steps = lineup.locate(np.concatenate(each), steps)
    is_negative = np.unpackbits(streams.take(-(-len(places) // 8)), count=len(places))
    moves = small_numbers.unpack(streams, len(places)) + np.float32(1)
    moves *= 1 - 2 * is_negative.view(np.int8)
    values[places] = _moved(widen(values.take(places)), moves, steps, values.dtype)


class _Lineup:
    """The components that have moves, end to end in the order of their classes."""

    def __init__(self, matrices: Sequence[Matrix], labels: Bytes) -> None:
        self.members = np.argsort(labels, kind="stable")[np.count_nonzero(labels == 0) :]
        firsts, self._strides, lengths = _components(matrices)[:, self.members]
        self._edges = np.concatenate([[0], np.cumsum(lengths)])
        self._offsets = firsts - self._edges[:-1] * self._strides
        class_starts = np.unique(labels[self.members], return_index=True)[1]
        edges = self._edges[[*class_starts, -1]].tolist()
        self.classes = list(itertools.pairwise(edges))
        """Where each class starts and ends."""

    def locate(self, places: Places, steps: Floats) -> tuple[Places, Floats]:
        """For ascending places in the line: their places in the frame, and their steps."""
        counts = np.diff(places.searchsorted(self._edges))
        places *= self._strides.repeat(counts)
        places += self._offsets.repeat(counts)
        return places, steps[self.members].repeat(counts)


def _components(matrices: Sequence[Matrix]) -> Places:
    """Three rows: each component's first place, the stride to its next, and its length."""
    tables, start = [], 0
    for rows, columns, axis in matrices:
        count, across, stride, length = (
            (columns, 1, columns, rows) if axis else (rows, columns, 1, columns)
        )
        table = np.empty((3, count), np.intp)
        table[0], table[1], table[2] = start + across * np.arange(count), stride, length
        tables.append(table)
        start += rows * columns
    return np.concatenate(tables, axis=1)


def _by_component(flags: NDArray[np.bool_], matrices: Sequence[Matrix]) -> list[NDArray[np.bool_]]:
    found: list[NDArray[np.bool_]] = []
    for rows, columns, axis in matrices:
        matrix = flags[: rows * columns].reshape(rows, columns)
        found.extend(np.ascontiguousarray(matrix.T) if axis else matrix)
        flags = flags[rows * columns :]
    return found


def _classes(shares: Floats) -> Bytes:
    """Zero for a component with no moves. Then by the share that moved, in octaves."""
    octaves = np.frexp(np.maximum(shares, 2**-10))[1] + 10
    return np.where(shares > 0, octaves, 0).astype(np.uint8)


def _moved(values: Floats, moves: Floats, steps: Floats, dtype: np.dtype[Any]) -> Floats:
    """The product is exact, so the sum is rounded once in float32, and once to the dtype."""
    with np.errstate(all="ignore"):
        return np.asarray((values + moves * steps).astype(dtype, copy=False))
