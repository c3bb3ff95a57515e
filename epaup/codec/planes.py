"""The lossless coding of any bytes, alone or against those that they replace."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from epaup.codec.entropy import Bytes, Streams, pack_streams, sample
from epaup.errors import CorruptError

Words = NDArray[Any]

# Huffman codes spend a bit or more on each zero. Below this share of changes, a bitmap is cheaper.
_SPARSE_SHARE = 0.6
_ESCAPE = 15
_ESCAPED_SHARE = 0.03


def encode(words: Words, reference: Words | None = None) -> bytes:
    """Code unsigned words of 1, 2 or 4 bytes. Words equal to the reference code to nothing."""
    if reference is not None:
        return pack_streams(_split_changes(words, reference.view(words.dtype)))
    if words.itemsize == 1:
        return pack_streams([words], text=True)
    # With the sign rotated down, a float's exponent, which alone compresses, fills one plane.
    rotated = words << 1
    rotated |= words >> (8 * words.itemsize - 1)
    top, *others = _split(rotated)
    return pack_streams([*_split_exponents(top), *others])


def decode(
    payload: bytes | memoryview, size: int, width: int, reference: Words | None = None
) -> Bytes:
    """The `size` bytes that `encode` was given."""
    count, remainder = divmod(size, width)
    if remainder:
        raise CorruptError(f"a frame of {size} bytes cannot hold words of {width}")
    if reference is not None and not payload:
        return reference.view(np.uint8)
    streams = Streams(payload)
    if reference is not None:
        words = _join_changes(streams, reference.view(f"<u{width}"))
    elif width == 1:
        words = streams.take(count)
    else:
        words = _join(_join_exponents(streams, count), streams, width)
        signs = words << (8 * width - 1)
        words >>= 1
        words |= signs
    streams.finish()
    return words.view(np.uint8)


def _split(words: Words) -> list[Bytes]:
    """One plane for each byte of the words, most significant first."""
    shifts = range(8 * (words.itemsize - 1), -1, -8)
    return [(words >> shift if shift else words).astype(np.uint8) for shift in shifts]


def _join(top: Bytes, streams: Streams, width: int) -> Words:
    words = top.astype(f"<u{width}")
    for _ in range(width - 1):
        words <<= 8
        words |= streams.take(len(top))
    return words


def _split_exponents(plane: Bytes) -> list[Bytes]:
    """Two to a byte, if nearly all are among 15 neighbours.

    zstd then has half as much to read, and finds none of the chance repeats that slow it.
    """
    some = sample(plane)
    within = np.convolve(np.bincount(some, minlength=256), np.ones(_ESCAPE, int), "valid")
    lowest = int(within.argmax())
    if len(plane) % 2 or within[lowest] < (1 - _ESCAPED_SHARE) * len(some):
        return [np.zeros(2, np.uint8), plane]
    codes = plane - np.uint8(lowest)
    escaped = np.flatnonzero(codes >= _ESCAPE)
    codes[escaped] = _ESCAPE
    first, second = np.split(codes, 2)
    second *= np.uint8(16)
    first |= second
    return [np.array([1, lowest], np.uint8), first, plane.take(escaped)]


def _join_exponents(streams: Streams, count: int) -> Bytes:
    is_paired, lowest = streams.take(2)
    if not is_paired or count % 2:
        return streams.take(count)
    pairs, plane = streams.take(count // 2), np.empty(count, np.uint8)
    np.bitwise_and(pairs, 15, out=plane[: count // 2])
    np.right_shift(pairs, 4, out=plane[count // 2 :])
    escaped = np.flatnonzero(plane == _ESCAPE)
    plane += lowest
    plane[escaped] = streams.take(len(escaped))
    return plane


def _split_changes(words: Words, reference: Words) -> list[Bytes]:
    """Nearby floats have nearby bit patterns, and a small step leaves most of them alone."""
    changed = words != reference
    if not (count := np.count_nonzero(changed)):
        return []
    difference, opening = words - reference, [np.zeros(1, np.uint8)]
    if count <= _SPARSE_SHARE * len(words):
        difference = difference.take(np.flatnonzero(changed))
        opening = [np.ones(1, np.uint8), np.packbits(changed)]
    # Zigzag folds 0, -1, 1, -2 into 0, 1, 2, 3.
    signed = difference.view(f"<i{words.itemsize}")
    signs = signed >> (8 * words.itemsize - 1)
    signed <<= 1
    signed ^= signs
    return [*opening, *_split(difference)]


def _join_changes(streams: Streams, reference: Words) -> Words:
    count, places = len(reference), None
    if streams.take(1)[0]:
        places = np.flatnonzero(np.unpackbits(streams.take(-(-count // 8)), count=count).view(bool))
    difference = _join(
        streams.take(count if places is None else len(places)), streams, reference.itemsize
    )
    signs = np.negative(difference & 1)
    difference >>= 1
    difference ^= signs
    if places is not None:
        difference, changes = np.zeros_like(reference), difference
        difference[places] = changes
    difference += reference
    return difference
