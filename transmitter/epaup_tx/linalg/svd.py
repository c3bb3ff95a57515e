"""The SVD of a low-rank product, from the r x r Gram matrices of its thin factors."""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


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
