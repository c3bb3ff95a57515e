"""One module's update as two factors, which is what conversions work on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Order = NDArray[np.int64]
"""The engine's row i is the file's order[i]."""


@dataclass(frozen=True)
class LowRank:
    """The update scale · B A, with B (outputs, rank) and A (rank, inputs).

    With several experts, A's rows run expert by expert and B's columns rank by rank.
    """

    a: NDArray[Any]
    b: NDArray[Any]
    scale: float
    experts: int = 1
    is_embedding: bool = False
    output_order: NDArray[Any] | None = None
    """For an engine that rearranges the base's weight: its output i is our output_order[i]."""
    input_order: NDArray[Any] | None = None

    @property
    def rank(self) -> int:
        return len(self.a) // self.experts

    @property
    def inputs(self) -> int:
        return int(self.a.shape[1]) if self.input_order is None else len(self.input_order)

    @property
    def outputs(self) -> int:
        return len(self.b if self.output_order is None else self.output_order)

    def zeros(self, outputs: int, inputs: int, experts: int = 1) -> "LowRank":
        """No update, for a module of another shape, at this one's rank and scale."""
        zero = np.zeros((), self.a.dtype)
        a = np.broadcast_to(zero, (self.rank * experts, inputs))
        b = np.broadcast_to(zero, (outputs, self.rank * experts))
        return LowRank(a, b, self.scale, experts)

    @property
    def is_reordered(self) -> bool:
        return self.output_order is not None or self.input_order is not None

    def in_order(self) -> "LowRank":
        """The same update, with the factors themselves in the engine's order."""
        a = self.a if self.input_order is None else self.a[:, self.input_order]
        b = self.b if self.output_order is None else self.b[self.output_order]
        return replace(self, a=a, b=b, output_order=None, input_order=None)

    def rows(self, part: slice) -> "LowRank":
        """The update of some of the outputs."""
        if self.output_order is None:
            return replace(self, b=self.b[part])
        return replace(self, output_order=self.output_order[part])

    def by_expert(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Views of A as (experts, rank, inputs) and of B as (experts, outputs, rank)."""
        a = self.a.reshape(self.experts, self.rank, -1)
        b = self.b.reshape(-1, self.rank, self.experts)
        return a, b.transpose(2, 0, 1)

    def at(self, rank: int, scale: float) -> "LowRank":
        """The same update at a rank that is no lower, and at another scale."""
        a, b = self.a, self.b
        if scale != self.scale:
            b = b.astype(np.float32) * np.float32(self.scale / scale)
        if rank != self.rank:
            padding = ((0, 0), (0, rank - self.rank), (0, 0))
            a = np.pad(a.reshape(self.experts, self.rank, -1), padding).reshape(-1, self.inputs)
            b = np.pad(b.reshape(-1, self.rank, self.experts), padding).reshape(self.outputs, -1)
        return replace(self, a=a, b=b, scale=scale)


Updates = Mapping[str, LowRank]
"""By the name under which an engine knows each module."""


def halves_from_pairs(rows: int, run: int) -> Order:
    """Within each run of rows, the even ones and then the odd ones.

    A rotary embedding turns either neighbouring rows of a head together, or rows half a head apart.
    This takes q or k from the first kind to the second, with the head's width as `run`.
    """
    return np.arange(rows, dtype=np.int64).reshape(-1, run // 2, 2).swapaxes(1, 2).reshape(-1)
