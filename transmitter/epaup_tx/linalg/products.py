"""Products with thin factors, in tiles that a BLAS computes on the calling thread.

On products this small a BLAS's own threads only wait for each other, and it is 20 times slower
on a busy machine. Limiting them would limit the user's whole process, so we keep under the size
at which OpenBLAS starts them, and run layers on threads of our own.
"""

from typing import Any

import numpy as np

from epaup_tx.linalg.svd import Array

_TILE_PRODUCTS = 3 << 16
MOST_TILED_RANK = 64
"""Past this the tiles would be too thin, and the BLAS's threads have enough to do."""


def gram(first: Array, second: Array) -> Array:
    """first @ second.T in float64, (r, n) by (s, n)."""
    width = _tile_width(len(first), len(second), first.shape[1])
    tiled = first.shape[1] // width * width
    parts = _tiles(first, width) @ _tiles(second, width).transpose(0, 2, 1)
    total: Array = parts.sum(axis=0, dtype=np.float64)
    if tiled < first.shape[1]:
        total += first[:, tiled:] @ second[:, tiled:].T
    return total


def mix(weights: Array, factor: Array) -> Array:
    """weights @ factor in the factor's dtype, (s, r) by (r, n)."""
    weights = weights.astype(factor.dtype)
    width = _tile_width(len(weights), len(factor), factor.shape[1])
    tiled = factor.shape[1] // width * width
    mixed = np.empty((len(weights), factor.shape[1]), factor.dtype)
    np.matmul(weights, _tiles(factor, width), out=_tiles(mixed, width))
    np.matmul(weights, factor[:, tiled:], out=mixed[:, tiled:])
    return mixed


def _tile_width(rows: int, other_rows: int, columns: int) -> int:
    if max(rows, other_rows) > MOST_TILED_RANK:
        return max(1, columns)
    most = _TILE_PRODUCTS // max(1, rows * other_rows)
    return max(1, min(columns, 1 << (most.bit_length() - 1)))


def _tiles(matrix: Array, width: int) -> Any:
    """A view, (tiles, rows, width), of the columns that fill whole tiles."""
    count = matrix.shape[1] // width
    return matrix[:, : count * width].reshape(len(matrix), count, width).transpose(1, 0, 2)
