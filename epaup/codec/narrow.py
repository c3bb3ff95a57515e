"""Bytes that are mostly alike, packed several to a byte, and the places of those that differ.

Huffman codes spend a bit or more on each byte, and zstd is slow on the chance repeats in bytes
that are mostly alike.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from epaup.codec.buffers import Buffers
from epaup.codec.entropy import Bytes, Streams
from epaup.errors import CorruptError

_SKIP = 255


def pack_codes(values: Bytes, bits: int, lowest: np.uint8, buffers: Buffers) -> list[Bytes]:
    """Two streams: each value less `lowest`, packed in place, and the values that do not fit.

    The highest code marks those.
    """
    escape = (1 << bits) - 1
    codes = np.subtract(values, lowest, out=values)
    places = find_at_least(codes, escape, buffers)
    escaped = codes.take(places) + lowest
    codes[places] = escape
    return [fold(codes, bits), escaped]


def unpack_codes(
    streams: Streams, values: Bytes, bits: int, lowest: np.uint8, buffers: Buffers
) -> None:
    """Fill `values` from the two streams of `pack_codes`."""
    unfold(streams, values, bits)
    places = find_at_least(values, (1 << bits) - 1, buffers)
    values += lowest
    values[places] = streams.take(len(places))


def fold(codes: Bytes, bits: int) -> Bytes:
    """Put the second half above the first, in place, until the bytes are full."""
    while bits < 8:
        upper = codes[(len(codes) + 1) // 2 :]
        upper *= np.uint8(1 << bits)  # Ten times as fast as numpy's shift of bytes.
        codes = codes[: len(codes) - len(upper)]
        codes[: len(upper)] |= upper
        bits *= 2
    return codes


def unfold(streams: Streams, codes: Bytes, bits: int) -> None:
    """Fill `codes` from the stream that `fold` made of them."""
    if bits == 8:
        streams.take_into(codes)
        return
    lower, upper = codes[: (len(codes) + 1) // 2], codes[(len(codes) + 1) // 2 :]
    unfold(streams, lower, 2 * bits)
    np.right_shift(lower[: len(upper)], bits, out=upper)
    lower &= np.uint8((1 << bits) - 1)


def split_places(places: NDArray[np.intp]) -> list[Bytes]:
    """Two streams: the length of the second, and the gap before each of these ascending places.

    A gap of _SKIP only passes over so many.
    """
    gaps = places.copy()
    gaps[1:] -= places[:-1]
    gaps[1:] -= 1
    long = np.flatnonzero(gaps >= _SKIP)
    skips, gaps[long] = np.divmod(gaps[long], _SKIP)
    stream = gaps.astype(np.uint8)
    if len(long):
        stream = np.insert(stream, long.repeat(skips), _SKIP)
    return [np.array([len(stream)], "<u4").view(np.uint8), stream]


def join_places(streams: Streams, count: int) -> NDArray[np.intp]:
    """The places that `split_places` was given, among `count` words."""
    size = int.from_bytes(streams.take(4).data, "little")
    if size > count:
        raise CorruptError("a frame changes more words than it has")
    gaps = streams.take(size)
    is_change = gaps != _SKIP
    places: NDArray[np.intp] = np.cumsum(gaps + is_change, dtype=np.intp)
    if not is_change.all():
        places = places[is_change]
    if len(places) and places[-1] > count:
        raise CorruptError("a frame changes a word past its end")
    places -= 1
    return places


def find_at_least(values: NDArray[Any], least: int, buffers: Buffers) -> NDArray[np.intp]:
    """The places of the values that reach `least`, where those are few.

    numpy's own search is at its slowest when a few in a hundred are found. So this first finds
    the groups of eight that hold any, and then looks only in those.
    """
    flags = buffers.take("flags", len(values) + -len(values) % 8, bool)
    flags[len(values) :] = False
    np.greater_equal(values, least, out=flags[: len(values)])
    eights = flags.view(np.uint64)
    occupied = np.flatnonzero(eights != 0)
    within = np.flatnonzero(eights.take(occupied).view(bool))
    places = (occupied << 3).take(within >> 3)
    places |= within & 7
    return places
