"""Two SVDs that avoid the dense one's cost.

A low-rank product's comes from the r x r Gram matrices of its thin factors. The leading part of a
dense matrix's comes from a randomised block Krylov method.
"""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_OVERSAMPLING = 16
_BLOCK_ROWS = 1024


class Svd(NamedTuple):
    """left @ right.T == u @ diag(s) @ v.T, with orthonormal columns and `s` descending."""

    u: Array
    s: Array
    v: Array

    def balanced(self) -> tuple[Array, Array]:
        """U = u √s and V = v √s, so that the product is U @ V.T."""
        root = np.sqrt(self.s)
        return self.u * root, self.v * root


class Core(NamedTuple):
    """The singular values, and how to get their vectors: u = left @ to_u, and v = right @ to_v."""

    to_u: Array
    s: Array
    to_v: Array


def thin_svd(left: Array, right: Array) -> Svd:
    """Factor left @ right.T, (m, r) by (n, r), in O((m + n) r²) without forming it.

    It works in float64, so all that it drops is below float32's rounding.
    """
    left, right = np.asarray(left, np.float64), np.asarray(right, np.float64)
    to_u, s, to_v = core_svd(left.T @ left, right.T @ right, min(len(left), len(right)))
    v = (to_v.T @ right.T).T  # By columns, along which the signs are looked for.
    signs = leading_signs(v)
    v *= signs
    return Svd(left @ (to_u * signs), s, v)


def core_svd(gram_left: Array, gram_right: Array, most: int, dtype: Any = np.float64) -> Core:
    """With left = Q₁ R₁ and right = Q₂ R₂, the product's singular values are those of R₁ R₂ᵀ.

    Each R follows from a Gram matrix, summed in `dtype`, so neither Q is ever formed.
    """
    r_left, r_right = _root(gram_left), _root(gram_right)
    u, s, vh = np.linalg.svd(r_left @ r_right.T)
    # Below this, a direction is made of the Gram matrices' rounding.
    kept = s > math.sqrt(np.diag(gram_left) @ np.diag(gram_right) * np.finfo(dtype).eps)
    kept[most:] = False
    return Core(r_right.T @ vh[kept].T / s[kept], s[kept], r_left.T @ u[:, kept] / s[kept])


def leading_signs(columns: Array) -> Array:
    """The sign of each column's largest entry: an SVD leaves its vectors' signs open."""
    signs: Array = np.where(columns.max(0) >= -columns.min(0), 1, -1).astype(columns.dtype)
    return signs


def _root(gram: Array) -> Array:
    """R with Rᵀ R = gram, which may be singular."""
    with contextlib.suppress(np.linalg.LinAlgError):
        return np.linalg.cholesky(gram).T
    # Some components depend on each other. Scaled first, so that no row is drowned.
    norms = np.sqrt(np.diag(gram))
    safe = np.where(norms > 0, norms, 1)
    values, vectors = np.linalg.eigh(gram / np.outer(safe, safe))
    return np.asarray(np.sqrt(np.maximum(values, 0))[:, None] * vectors.T * norms)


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
