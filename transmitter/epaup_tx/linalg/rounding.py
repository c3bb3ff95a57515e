"""The error that rounding A and B to a smaller dtype adds to the updates B A."""

import math
from collections.abc import Iterable
from random import Random

import numpy as np

from epaup_tx.linalg.products import gram
from epaup_tx.linalg.svd import Array

_SAMPLED_LAYERS = 8


def sample_layers(count: int) -> list[int]:
    """Which of so many layers to measure. Rounding costs each about the same share."""
    return sorted(Random(0).sample(range(count), min(count, _SAMPLED_LAYERS)))


def cast_error(layers: Iterable[tuple[Array, Array, Array, Array, float]]) -> float:
    """The relative Frobenius error, given each layer's a, b, rounded a, rounded b and scale.

    Each factor has a row for each component, so that the update is scale · bᵀ a.
    """
    energy = error = 0.0
    for *factors, scale in layers:
        a, b, new_a, new_b = (factor.astype(np.float64) for factor in factors)
        before = _inner(a, b, a, b)
        energy += scale**2 * before
        change = before - 2 * _inner(a, b, new_a, new_b) + _inner(new_a, new_b, new_a, new_b)
        error += scale**2 * change
    return math.sqrt(max(error, 0) / energy) if energy else 0.0


def _inner(a: Array, b: Array, other_a: Array, other_b: Array) -> float:
    """The Frobenius inner product of two updates, without forming either."""
    return float((gram(a, other_a) * gram(b, other_b)).sum())
