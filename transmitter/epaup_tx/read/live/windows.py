"""A few values of each base weight, copied at every step without waiting for a GPU."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from epaup.codec.expand import Floats
from epaup.formats.base_model import Matrix

EDGE_COLUMNS = 4

_EDGE_ROWS = 1024
_KIND = operator.attrgetter("device", "dtype")


@dataclass(eq=False)
class Window:
    """The first `width` values in some rows of a tensor, seen as a matrix with so many `columns`."""

    name: str
    rows: Sequence[int]
    """In rising order."""
    width: int
    columns: int
    _index: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self._index = torch.tensor(self.rows, device="cpu")

    def cut(self, piece: Tensor) -> Tensor:
        """Flat. `piece` is the tensor, or a shard that holds its start."""
        if piece.ndim == 2:
            down, across = piece.stride()
        else:
            piece, down, across = piece.contiguous(), self.columns, 1
        if len(self.rows) == 1:
            start = piece.storage_offset() + self.rows[0] * down
            return piece.as_strided((self.width,), (across,), start)
        matrix = piece.as_strided((self.rows[-1] + 1, self.width), (down, across))
        return matrix.index_select(0, self._rows_on(piece.device)).flatten()

    def places(self, device: torch.device) -> Tensor:
        """Of its values, in the flattened tensor."""
        starts = self._rows_on(device)[:, None] * self.columns
        return (starts + torch.arange(self.width, device=device)).flatten()

    def _rows_on(self, device: torch.device) -> Tensor:
        self._index = self._index.to(device)
        return self._index


class Arriving:
    """A copy of many small vectors. Neighbours with one device and dtype are copied together."""

    def __init__(self, vectors: Sequence[Tensor]) -> None:
        self._sizes = list(map(Tensor.numel, vectors))
        self._parts, self._arrivals = [], []
        for (device, _), alike in itertools.groupby(vectors, _KIND):
            is_cuda = device.type == "cuda"
            self._parts.append(torch.cat(list(alike)).detach().to("cpu", non_blocking=is_cuda))
            if is_cuda:
                self._arrivals.append(torch.cuda.Event(blocking=True))
                self._arrivals[-1].record(torch.cuda.current_stream(device))

    def wait(self) -> list[Floats]:
        for arrival in self._arrivals:
            arrival.synchronize()
        values = np.concatenate(
            [np.empty(0, np.float32), *(p.float().numpy() for p in self._parts)]
        )
        return np.split(values, np.cumsum(self._sizes, dtype=int))[:-1]


def edge_rows(tokens: int) -> list[range]:
    """A vocabulary keeps its spare tokens at its ends, and trainers write their new ones there."""
    start = range(min(_EDGE_ROWS, tokens))
    return [start, range(max(start.stop, tokens - _EDGE_ROWS), tokens)]


def read_rows(matrix: Matrix, spans: Sequence[range], width: int) -> Floats:
    return np.vstack([matrix.rows(span.start, span.stop)[:, :width] for span in spans if span])


def share_rewritten(rows: Floats, known: Floats, is_adapted: bool) -> float:
    """Of the rows. Merging and unmerging an adapter leaves its rounding in all of them."""
    margin = np.abs(known).mean() / 2 if is_adapted else 0
    is_same = np.isclose(rows, known, rtol=2**-7, atol=2**-24 + margin, equal_nan=True)
    return float(1 - is_same.all(axis=1).mean())
