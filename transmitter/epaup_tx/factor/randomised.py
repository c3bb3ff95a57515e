"""The leading part of a dense matrix's SVD, by random subspace iteration."""

import numpy as np

from epaup_tx.factor.updates import Array, one_blas_thread

_OVERSAMPLING, _ROUNDS = 16, 2
_BLOCK_ROWS = 1024


def leading_factors(matrix: Array, rank: int) -> tuple[Array, Array]:
    """(a, b), of shapes (rank, columns) and (rank, rows), with bᵀ a near the best of that rank.

    It costs O(rows · columns · rank). Rows past the matrix's own rank are zero.
    """
    rows, columns = matrix.shape
    if rows < columns:  # Only the shorter side is ever orthonormalised.
        b, a = leading_factors(matrix.T, rank)
        return a, b
    # Squares of float32 values leave its range early, so the matrix is taken as near 1.
    unit = np.float32(1 / (max(matrix.max(), -matrix.min()) or 1))
    width = min(columns, rank + max(_OVERSAMPLING, rank // 4))
    basis = np.random.default_rng(0).standard_normal((columns, width), np.float32)
    for _ in range(_ROUNDS):
        basis = matrix.T @ (matrix @ (basis * unit) * unit)
        with one_blas_thread():
            basis = _orthonormal(basis)
    image = matrix @ basis
    blocks = (image[row : row + _BLOCK_ROWS].astype("f8") for row in range(0, rows, _BLOCK_ROWS))
    with one_blas_thread():
        squares, turns = np.linalg.eigh(sum((b.T @ b for b in blocks), np.zeros((width, width))))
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


def _orthonormal(columns: Array) -> Array:
    wide = columns.astype(np.float64)
    norms = np.sqrt(np.einsum("ij,ij->j", wide, wide))
    if norms.all():
        wide /= norms
        squares, turns = np.linalg.eigh(wide.T @ wide)
        if squares[0] > 1e-9 * squares[-1]:  # Several times faster than QR, where it is safe.
            return np.asarray(wide @ (turns / np.sqrt(squares)), np.float32)
    return np.linalg.qr(columns)[0]
