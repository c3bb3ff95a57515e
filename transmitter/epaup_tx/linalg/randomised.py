"""The leading part of a dense matrix's SVD, by a randomised block Krylov method."""

import numpy as np

from epaup_tx.linalg.svd import Array

_OVERSAMPLING = 16
_BLOCK_ROWS = 1024


def leading_factors(matrix: Array, rank: int) -> tuple[Array, Array]:
    """(a, b), of shapes (rank, columns) and (rank, rows), with bᵀ a near the best of that rank.

    It costs O(rows · columns · rank). Rows past the matrix's own rank are zero.
    """
    rows, columns = matrix.shape
    if rows < columns:  # Only the shorter side is ever orthonormalised.
        b, a = leading_factors(matrix.T, rank)
        return a, b
    basis, image = _krylov(matrix, rank + max(_OVERSAMPLING, rank // 4))
    gram = np.zeros((image.shape[1], image.shape[1]))
    for row in range(0, rows, _BLOCK_ROWS):
        block = image[row : row + _BLOCK_ROWS].astype(np.float64)
        gram += block.T @ block
    squares, turns = np.linalg.eigh(gram)
    squares, turns = squares[::-1][:rank], turns.T[::-1][:rank]
    kept = int((squares > squares[0] * 1e-12).sum())
    roots = squares[:kept, None] ** 0.25
    a, b = np.zeros((rank, columns), np.float32), np.zeros((rank, rows), np.float32)
    a[:kept] = (turns[:kept] * roots).astype(np.float32) @ basis.T
    b[:kept] = (turns[:kept] / roots).astype(np.float32) @ image.T
    return a, b


def squared_residual(matrix: Array, a: Array, b: Array) -> float:
    """‖matrix - bᵀ a‖², summed directly, since a difference of norms would lose a small one."""
    a, total = a.astype(np.float32), 0.0
    for row in range(0, len(matrix), _BLOCK_ROWS):
        block = b[:, row : row + _BLOCK_ROWS].astype(np.float32).T @ a
        block -= matrix[row : row + _BLOCK_ROWS]
        total += energy(block)
    return total


def energy(values: Array) -> float:
    """The squared Frobenius norm, with no copy, and in float64 across rows."""
    rows = values.reshape(-1, values.shape[-1])
    return float(np.einsum("ij,ij->i", rows, rows).sum(dtype=np.float64))


def _krylov(matrix: Array, width: int) -> tuple[Array, Array]:
    """Orthonormal columns that span (MᵀM) G and (MᵀM)² G for a random G, and M times them.

    Keeping both powers costs no more products than keeping the last, and is far nearer the best.
    """
    columns = matrix.shape[1]
    if columns <= 2 * width:
        return np.eye(columns, dtype=np.float32), matrix
    start = matrix @ np.random.default_rng(0).standard_normal((columns, width), np.float32)
    # Squares of float32 values leave its range early, so they are brought near 1.
    unit = np.float32(1 / (max(start.max(), -start.min()) or 1))
    first = _orthonormal(matrix.T @ (start * unit))
    image = np.empty((len(matrix), 2 * width), np.float32)
    np.matmul(matrix, first, out=image[:, :width])
    second = power = matrix.T @ (image[:, :width] * unit)
    for _ in range(2):  # Once leaves rounding errors as large as a small remainder.
        second = _orthonormal(second - first @ (first.T @ second))
    if np.abs(first.T @ second).max() > 1e-5:  # The matrix has no more directions of its own.
        second = np.linalg.qr(np.hstack([first, power]))[0][:, width:]
    np.matmul(matrix, second, out=image[:, width:])
    return np.hstack([first, second]), image


def _orthonormal(columns: Array) -> Array:
    wide = columns.astype(np.float64)
    norms = np.sqrt(np.einsum("ij,ij->j", wide, wide))
    if norms.all():
        wide /= norms
        squares, turns = np.linalg.eigh(wide.T @ wide)
        if squares[0] > 1e-9 * squares[-1]:  # Several times faster than QR, where it is safe.
            return np.asarray(wide @ (turns / np.sqrt(squares)), np.float32)
    return np.linalg.qr(columns)[0]
