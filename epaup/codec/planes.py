"""The lossless coding of any bytes, alone or against those that they replace.

A plane is one byte of every word. docs/format.md gives the streams of each case.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from epaup.codec import narrow
from epaup.codec.buffers import Buffers
from epaup.codec.entropy import Bytes, Payload, Streams, pack_streams, sample
from epaup.errors import CorruptError

Words = NDArray[Any]

FRAME = "frame"
"""The buffer that coding may overwrite, and that decoding fills. A reference may be read into it."""

# How differences are stored. Format 1 wrote the first two.
_ZIGZAG, _SPARSE_ZIGZAG, _CENTRED = range(3)
# Added to a difference, so that each byte of a small one is near the middle of its range.
_BIAS = {1: narrow.CENTRE, 2: narrow.CENTRE, 4: narrow.CENTRE << 16 | 0x8080}
_FAR = 255

_ESCAPE = 15
_ESCAPED_SHARE = 0.03


def encode(words: Words, reference: Words | None = None, buffers: Buffers | None = None) -> Payload:
    """Code unsigned words of 1, 2 or 4 bytes. Words equal to the reference code to nothing.

    With `buffers`, the payload lasts only until this thread uses them again.
    """
    scratch = buffers or Buffers()
    if reference is not None:
        streams = _split_changes(words, reference.view(words.dtype), scratch)
        return pack_streams(streams, buffers) if streams else b""
    if words.itemsize == 1:
        return pack_streams([words], buffers, text=True)
    return pack_streams(_split_floats(words, scratch), buffers)


def decode(
    payload: Payload,
    size: int,
    width: int,
    reference: Words | None = None,
    buffers: Buffers | None = None,
) -> Bytes:
    """The `size` bytes that `encode` was given. With `buffers`, they may be in its FRAME."""
    count, remainder = divmod(size, width)
    if remainder:
        raise CorruptError(f"a frame of {size} bytes cannot hold words of {width}")
    if reference is not None and not payload:
        return reference.view(np.uint8)
    buffers = buffers or Buffers()
    streams = Streams(payload)
    words = buffers.take(FRAME, count, f"<u{width}")
    if reference is not None:
        difference = _join_changes(streams, count, width, buffers)
        np.add(reference.view(words.dtype), difference, out=words)
    elif width == 1:
        streams.take_into(words)
    else:
        _join_floats(streams, words, buffers)
    streams.finish()
    return words.view(np.uint8)


def _split_floats(words: Words, buffers: Buffers) -> list[Bytes]:
    """With the sign rotated down, a float's exponent, which alone compresses, fills one plane."""
    count, width = len(words), words.itemsize
    signs = np.less(words.view(f"<i{width}"), 0, out=buffers.take("flags", count, bool))
    rotated = np.left_shift(words, 1, out=buffers.take(FRAME, count, words.dtype))
    planes = _peel(rotated, buffers.take("planes", words.nbytes).reshape(width, count))
    planes[-1] |= signs.view(np.uint8)
    return [*_split_exponents(planes[0], buffers), *planes[1:]]


def _join_floats(streams: Streams, words: Words, buffers: Buffers) -> None:
    words[:] = _join_exponents(streams, len(words), buffers)
    _append_planes(words, streams, words.itemsize - 1, buffers)
    signs = buffers.take("words", len(words), words.dtype)
    np.left_shift(words, 8 * words.itemsize - 1, out=signs)
    words >>= 1
    words |= signs


def _split_exponents(plane: Bytes, buffers: Buffers) -> list[Bytes]:
    """Two to a byte, in place, if nearly all are among 15 neighbours.

    zstd then has half as much to read, and finds none of the chance repeats that slow it.
    """
    some = sample(plane)
    within = np.convolve(np.bincount(some, minlength=256), np.ones(_ESCAPE, int), "valid")
    if len(plane) % 2 or within.max() < (1 - _ESCAPED_SHARE) * len(some):
        return [np.zeros(2, np.uint8), plane]
    lowest = np.uint8(within.argmax())
    return [np.array([1, lowest], np.uint8), *narrow.pack_codes(plane, 4, lowest, buffers)]


def _join_exponents(streams: Streams, count: int, buffers: Buffers) -> Bytes:
    is_paired, lowest = streams.take(2)
    plane = buffers.take("planes", count)
    if is_paired and count % 2 == 0:
        narrow.unpack_codes(streams, plane, 4, lowest, buffers)
    else:
        streams.take_into(plane)
    return plane


def _split_changes(words: Words, reference: Words, buffers: Buffers) -> list[Bytes]:
    """Nearby floats have nearby bit patterns, and a small step leaves most of them alone."""
    count, width = len(words), words.itemsize
    centred = np.subtract(words, reference, out=buffers.take(FRAME, count, words.dtype))
    if not (centred[:64].any() or centred.max()):
        return []
    centred += words.dtype.type(_BIAS[width])
    low_planes: list[Bytes] = []
    if width == 4:
        low_planes = _peel(centred, buffers.take("planes", 2 * count).reshape(2, count))
        centred >>= 8
    near = narrow.take_rows(count, buffers)
    np.copyto(near[:count], centred, casting="unsafe")
    far_planes: list[Bytes] = []
    if width > 1:
        places = narrow.find_at_least(centred, _FAR, buffers)
        near[places] = _FAR
        far_planes = _peel(centred.take(places), np.empty((2, len(places)), np.uint8))
    return [np.array([_CENTRED], np.uint8), *narrow.split(near, buffers), *far_planes, *low_planes]


def _join_changes(streams: Streams, count: int, width: int, buffers: Buffers) -> Words:
    """What to add to each word of the reference."""
    kind = streams.take_byte()
    if kind > _CENTRED:
        raise CorruptError("a frame stores its changes in an unknown way")
    difference = buffers.take("words", count, f"<u{width}")
    if kind == _CENTRED:
        _join_centred(streams, difference, buffers)
    elif kind == _ZIGZAG:
        _join_zigzag(streams, difference, buffers)
    else:
        is_changed = np.unpackbits(streams.take(-(-count // 8)), count=count)
        places = np.flatnonzero(is_changed.view(bool))
        changes = np.empty(len(places), difference.dtype)
        _join_zigzag(streams, changes, buffers)
        difference[:] = 0
        difference[places] = changes
    return difference


def _join_centred(streams: Streams, difference: Words, buffers: Buffers) -> None:
    count, width = len(difference), difference.itemsize
    near = narrow.join(streams, count, buffers)
    difference[:] = near
    if width > 1:
        places = narrow.find_at_least(near, _FAR, buffers)
        far = streams.take(len(places)).astype(np.uint16)
        _append_planes(far, streams, 1, buffers)
        difference[places] = far
    if width == 4:
        _append_planes(difference, streams, 2, buffers)
    difference -= difference.dtype.type(_BIAS[width])


def _join_zigzag(streams: Streams, difference: Words, buffers: Buffers) -> None:
    """Zigzag has folded 0, -1, 1, -2 into 0, 1, 2, 3."""
    difference[:] = streams.take(len(difference))
    _append_planes(difference, streams, difference.itemsize - 1, buffers)
    signs = np.negative(difference & 1)
    difference >>= 1
    difference ^= signs


def _peel(words: Words, planes: Bytes) -> list[Bytes]:
    """Fill `planes` with the words' lowest bytes, the most significant of them first.

    The words are shifted down by a byte for each plane but one.
    """
    np.copyto(planes[-1], words, casting="unsafe")
    for plane in planes[-2::-1]:
        words >>= 8
        np.copyto(plane, words, casting="unsafe")
    return list(planes)


def _append_planes(words: Words, streams: Streams, planes: int, buffers: Buffers) -> None:
    """Shift the next streams into the words from below."""
    for _ in range(planes):
        words <<= 8
        words |= streams.take(len(words), buffers.take("planes", len(words)))
