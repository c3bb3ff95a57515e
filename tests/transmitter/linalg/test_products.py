import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epaup_tx.linalg.products import gram, mix
from epaup_tx.linalg.rounding import cast_error

ranks = st.sampled_from([0, 1, 7, 16, 64, 65])


@given(ranks, ranks, st.integers(1, 3000), st.sampled_from("CF"))
def test_tiled_products_equal_whole_ones(rank, other_rank, columns, order):
    normal = np.random.default_rng(columns).standard_normal
    first = np.asarray(normal((rank, columns)), order=order)
    second, weights = normal((other_rank, columns)), normal((other_rank, rank))
    np.testing.assert_allclose(gram(first, second), first @ second.T, atol=1e-9)
    np.testing.assert_allclose(mix(weights, first), weights @ first, atol=1e-9)


def test_a_casts_error_is_that_of_the_dense_updates():
    normal = np.random.default_rng(0).standard_normal
    layers, squared, energy = [], 0, 0
    for scale in (1.0, 3.0):
        a, b = normal((4, 50)), normal((4, 30))
        new_a, new_b = a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16)
        layers.append((a, b, new_a, new_b, scale))
        squared += np.sum((scale * (b.T @ a - new_b.astype(float).T @ new_a.astype(float))) ** 2)
        energy += np.sum((scale * b.T @ a) ** 2)
    assert cast_error(layers) == pytest.approx(np.sqrt(squared / energy))
