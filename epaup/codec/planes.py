"""The lossless coding of any bytes, alone or against those that they replace."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from epaup.codec.entropy import Bytes, Streams, pack_integers, pack_streams, split_planes
from epaup.errors import CorruptError


def encode(words: NDArray[Any], reference: NDArray[Any] | None = None) -> bytes:
    """Code unsigned words of 1, 2 or 4 bytes. Words equal to the reference code to nothing."""
    top = 8 * words.itemsize - 1
    if reference is None:
        if words.itemsize == 1:
            return pack_streams([words], text=True)
        # With the sign rotated down, a float's exponent, which alone compresses, fills one plane.
        rotated = words << 1
        rotated |= words >> top
        return pack_streams(split_planes(rotated))
    # Nearby floats have nearby bit patterns. Zigzag folds 0, -1, 1, -2 into 0, 1, 2, 3.
    difference = (words - reference.view(words.dtype)).view(f"<i{words.itemsize}")
    if not difference.view(words.dtype).max(initial=0):
        return b""
    signs = difference >> top
    difference <<= 1
    difference ^= signs
    return pack_streams(pack_integers(difference.view(words.dtype)))


def decode(
    payload: bytes | memoryview, size: int, width: int, reference: NDArray[Any] | None = None
) -> Bytes:
    """The `size` bytes that `encode` was given."""
    count, remainder = divmod(size, width)
    if remainder:
        raise CorruptError(f"a frame of {size} bytes cannot hold words of {width}")
    if reference is not None and not payload:
        return reference.view(np.uint8)
    streams = Streams(payload)
    if reference is not None:
        words = streams.integers(count, width)
        signs = words & 1
        np.negative(signs, out=signs)
        words >>= 1
        words ^= signs
        words += reference.view(words.dtype)
    else:
        words = streams.planes(count, width)
        if width > 1:
            signs = words << (8 * width - 1)
            words >>= 1
            words |= signs
    streams.finish()
    return words.view(np.uint8)
