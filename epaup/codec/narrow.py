"""Bytes that lie near CENTRE, packed several to a byte.

Huffman codes spend a bit or more on each byte, and zstd is slow on the chance repeats in bytes
that are mostly alike. So each row of bytes is given codes of 1, 2, 4 or 8 bits: as few as will
hold most of them. A tensor that barely moved and one that moved far can then share a frame.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from epaup.codec.buffers import Buffers
from epaup.codec.entropy import Bytes, Streams
from epaup.errors import CorruptError

CENTRE = 127
ROW = 2048

_BITS = (1, 2, 4, 8)
_SAMPLED_COLUMNS = 64
# How large a byte is: about the bits in its distance from the centre.
_MAGNITUDES = np.log2(1 + np.abs(np.arange(256) - CENTRE), dtype=np.float32)
# The mean magnitudes above which a row takes 2, 4 and 8 bits. Tuned on simulated steps of Adam.
_THRESHOLDS = np.array([0.1, 0.55, 1.5])


def take_rows(count: int, buffers: Buffers) -> Bytes:
    """Space for `count` bytes, padded with CENTRE to whole rows."""
    space = buffers.take("rows", count + -count % ROW)
    space[count:] = CENTRE
    return space


def split(padded: Bytes, buffers: Buffers) -> list[Bytes]:
    """The streams for bytes in whole rows."""
    rows = padded.reshape(-1, ROW)
    magnitudes = _MAGNITUDES.take(rows[:, :_SAMPLED_COLUMNS]).mean(axis=1)
    kinds = np.searchsorted(_THRESHOLDS, magnitudes).astype(np.uint8)
    grouped = buffers.take("grouped", len(padded))
    # With "clip", `take` writes straight to `out`.
    rows.take(np.argsort(kinds, kind="stable"), axis=0, out=grouped.reshape(-1, ROW), mode="clip")
    streams = [kinds]
    for bits, group in _groups(kinds, grouped):
        if bits == 8:
            streams.append(group)
        else:
            streams += pack_codes(group, bits, _lowest(bits), buffers)
    return streams


def join(streams: Streams, count: int, buffers: Buffers) -> Bytes:
    """The `count` bytes that `split` was given before their padding."""
    padded = take_rows(count, buffers)
    kinds = streams.take(len(padded) // ROW)
    if kinds.max() >= len(_BITS):
        raise CorruptError("a frame has codes of an unknown width")
    grouped = buffers.take("grouped", len(padded))
    for bits, group in _groups(kinds, grouped):
        if bits == 8:
            streams.take_into(group)
        else:
            unpack_codes(streams, group, bits, _lowest(bits), buffers)
    padded.reshape(-1, ROW)[np.argsort(kinds, kind="stable")] = grouped.reshape(-1, ROW)
    return padded[:count]


def pack_codes(values: Bytes, bits: int, lowest: np.uint8, buffers: Buffers) -> list[Bytes]:
    """Two streams: each value less `lowest`, packed in place, and the values that do not fit.

    The highest code marks those. Packing puts the second half above the first, until bytes are full.
    """
    escape = (1 << bits) - 1
    codes = np.subtract(values, lowest, out=values)
    places = find_at_least(codes, escape, buffers)
    escaped = codes.take(places) + lowest
    codes[places] = escape
    while bits < 8:
        upper = codes[len(codes) // 2 :]
        upper *= np.uint8(1 << bits)  # Ten times as fast as numpy's shift of bytes.
        codes = codes[: len(upper)]
        codes |= upper
        bits *= 2
    return [codes, escaped]


def unpack_codes(
    streams: Streams, values: Bytes, bits: int, lowest: np.uint8, buffers: Buffers
) -> None:
    """Fill `values` from the two streams of `pack_codes`."""
    filled = len(values) * bits // 8
    streams.take_into(values[:filled])
    width = 8
    while width > bits:
        width //= 2
        np.right_shift(values[:filled], width, out=values[filled : 2 * filled])
        values[:filled] &= np.uint8((1 << width) - 1)
        filled *= 2
    places = find_at_least(values, (1 << bits) - 1, buffers)
    values += lowest
    values[places] = streams.take(len(places))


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


def _groups(kinds: Bytes, grouped: Bytes) -> list[tuple[int, Bytes]]:
    """Each width that is in use, and the part of `grouped` that holds its rows."""
    groups = []
    start = 0
    for bits, rows in zip(_BITS, np.bincount(kinds).tolist(), strict=False):
        if rows:
            groups.append((bits, grouped[start : start + rows * ROW]))
            start += rows * ROW
    return groups


def _lowest(bits: int) -> np.uint8:
    """The byte that code 0 stands for, so that the codes reach as far on each side of CENTRE."""
    return np.uint8(CENTRE + 1 - (1 << (bits - 1)))
