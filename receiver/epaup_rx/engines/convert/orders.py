"""Orders in which an engine keeps a weight's rows. The engine's row i is the file's order[i]."""

import numpy as np
from numpy.typing import NDArray

Order = NDArray[np.int64]


def halves_from_pairs(rows: int, run: int) -> Order:
    """Within each run of rows, the even ones and then the odd ones.

    A rotary embedding turns either neighbouring rows of a head together, or rows half a head apart.
    This takes q or k from the first kind to the second, with the head's width as `run`.
    """
    return np.arange(rows, dtype=np.int64).reshape(-1, run // 2, 2).swapaxes(1, 2).reshape(-1)
