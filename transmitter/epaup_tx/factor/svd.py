"""The SVD of a low-rank product, from its thin factors.

This is the method's route, accurate down to the smallest singular value. Budgets discard those
values, so they take the cheaper one in `updates.spectrum`, which needs no torch.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Factors(NamedTuple):
    """left @ right.T == u @ diag(s) @ v.T, with orthonormal columns and `s` descending."""

    u: Tensor
    s: Tensor
    v: Tensor

    def balanced(self) -> tuple[Tensor, Tensor]:
        """U = u √s and V = v √s, so that the product is U @ V.T."""
        root = self.s.sqrt().unsqueeze(-2)
        return self.u * root, self.v * root


def thin_svd(left: Tensor, right: Tensor) -> Factors:
    """Factor left @ right.T, (m, r) by (n, r), in O((m + n) r²) without forming it.

    Leading dimensions are a batch. Half precision is computed and returned as float32.
    """
    dtype = torch.promote_types(torch.promote_types(left.dtype, right.dtype), torch.float32)
    q_left, r_left = torch.linalg.qr(left.to(dtype))
    q_right, r_right = torch.linalg.qr(right.to(dtype))
    u, s, vh = torch.linalg.svd(r_left @ r_right.mT, full_matrices=False)
    u, v = q_left @ u, q_right @ vh.mT
    signs = leading_signs(v)
    return Factors(u * signs, s, v * signs)


def leading_signs(columns: Tensor) -> Tensor:
    """The sign of each column's largest entry, (1, r): an SVD leaves its vectors' signs open."""
    largest = columns.gather(-2, columns.abs().argmax(-2, keepdim=True))
    return torch.ones_like(largest).copysign(largest)
