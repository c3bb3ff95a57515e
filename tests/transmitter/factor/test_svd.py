import torch
from hypothesis import given
from hypothesis import strategies as st

from epaup_tx.factor.svd import thin_svd

sizes = st.integers(1, 24)


@given(sizes, sizes, sizes, st.integers(0, 1000))
def test_the_factors_are_those_of_the_dense_product(m, n, r, seed):
    torch.manual_seed(seed)
    left, right = torch.randn(m, r).double(), torch.randn(n, r).double()
    u, s, v = factors = thin_svd(left, right)
    torch.testing.assert_close(s, torch.linalg.svdvals(left @ right.T)[: min(m, n, r)])
    for side in (u, v):
        torch.testing.assert_close(side.T @ side, torch.eye(len(s)).double())
    u, v = factors.balanced()
    torch.testing.assert_close(u @ v.T, left @ right.T)


def test_the_same_product_gives_the_same_signs_however_it_was_split():
    torch.manual_seed(0)
    left, right, turn = torch.randn(30, 4), torch.randn(20, 4), torch.linalg.qr(torch.randn(4, 4)).Q
    for ours, theirs in zip(
        thin_svd(left, right), thin_svd(left @ turn, right @ turn), strict=True
    ):
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_an_untrained_half_precision_adapter_factors_to_zeros():
    u, v = thin_svd(torch.zeros(9, 2).bfloat16(), torch.ones(7, 2).bfloat16()).balanced()
    assert u.dtype == torch.float32 and not u.any() and not v.any()
