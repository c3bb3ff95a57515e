import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from epaup_tx.linalg.svd import thin_svd

sizes, seeds = st.integers(1, 24), st.integers(0, 1000)


def assert_close(found, expected):
    assert_allclose(found, expected, rtol=1e-7, atol=1e-7)


@given(sizes, sizes, sizes, seeds)
def test_the_factors_are_those_of_the_dense_product(m, n, r, seed):
    normal = np.random.default_rng(seed).standard_normal
    left, right = normal((m, r)), normal((n, r))
    u, s, v = factors = thin_svd(left, right)
    assert_close(s, np.linalg.svd(left @ right.T, compute_uv=False)[: min(m, n, r)])
    for side in (u, v):
        assert_close(side.T @ side, np.eye(len(s)))
    u, v = factors.balanced()
    assert_close(u @ v.T, left @ right.T)


@given(seeds, st.integers(0, 12), st.integers(0, 12))
def test_weak_directions_and_uneven_factors_lose_less_than_float32_does(seed, fall, spread):
    normal = np.random.default_rng(seed).standard_normal
    turn, scales = np.linalg.qr(normal((8, 8)))[0], np.logspace(0, spread, 8)
    left = (normal((50, 8)) * np.logspace(0, -fall, 8)) @ turn * scales
    right = normal((40, 8)) @ turn / scales
    u, v = thin_svd(left, right).balanced()
    assert np.linalg.norm(u @ v.T - left @ right.T) < 1e-7 * np.linalg.norm(left @ right.T)


def test_the_same_product_gives_the_same_signs_however_it_was_split():
    normal = np.random.default_rng(0).standard_normal
    left, right, turn = normal((30, 4)), normal((20, 4)), np.linalg.qr(normal((4, 4)))[0]
    for ours, theirs in zip(
        thin_svd(left, right), thin_svd(left @ turn, right @ turn), strict=True
    ):
        assert_close(ours, theirs)


def test_an_untrained_half_precision_adapter_has_no_directions():
    u, v = thin_svd(np.zeros((9, 2), np.float16), np.ones((7, 2), np.float16)).balanced()
    assert (u.shape, v.shape) == ((9, 0), (7, 0))
