"""The lossless coding of any bytes, alone or against those that they replace.

A plane is one byte of every word. docs/format.md gives the streams of each case.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from epaup.codec import by_exponent, narrow, older
from epaup.codec.buffers import Buffers
from epaup.codec.by_exponent import Order
from epaup.codec.entropy import Bytes, Payload, Streams, pack_streams, sample
from epaup.errors import CorruptError

Words = NDArray[Any]

FRAME = "frame"
"""The buffer that coding may overwrite, and that decoding fills. A reference may be read into it."""

_BY_EXPONENT = 3
"""The first byte of a delta. Formats 1 and 2 wrote the lower ones."""

_ESCAPE = 15
_ESCAPED_SHARE = 0.03


def encode(
    words: Words,
    reference: Words | None = None,
    buffers: Buffers | None = None,
    order: Order | None = None,
    *,
    is_float16: bool = False,
) -> Payload:
    """Code unsigned words of 1, 2 or 4 bytes. Words equal to the reference code to nothing.

    With `buffers`, the payload lasts only until this thread uses them again. `order` is the
    reference's, if that is ready.
    """
    scratch = buffers or Buffers()
    if reference is not None:
        reference = reference.view(words.dtype)
        if _is_same(words, reference, scratch):
            return b""
        order = order or by_exponent.sort(reference, scratch)
        changes = np.subtract(words, reference, out=scratch.take(FRAME, len(words), words.dtype))
        # The key of a float16 ends with three bits of its fraction.
        streams = by_exponent.split(changes, order, 8 if is_float16 else 1, scratch)
        return pack_streams([np.array([_BY_EXPONENT], np.uint8), *streams], buffers)
    if words.itemsize == 1:
        return pack_streams([words], buffers, text=True)
    return pack_streams(_split_floats(words, scratch), buffers)


def decode(
    payload: Payload,
    size: int,
    width: int,
    reference: Words | None = None,
    buffers: Buffers | None = None,
    order: Order | None = None,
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
        reference = reference.view(words.dtype)
        np.add(reference, _join_changes(streams, reference, order, buffers), out=words)
    elif width == 1:
        streams.take_into(words)
    else:
        _join_floats(streams, words, buffers)
    streams.finish()
    return words.view(np.uint8)


def _is_same(words: Words, reference: Words, buffers: Buffers) -> bool:
    if (words[:1024] != reference[:1024]).any():
        return False
    return bool(np.equal(words, reference, out=buffers.take("flags", len(words), bool)).all())


def _join_changes(
    streams: Streams, reference: Words, order: Order | None, buffers: Buffers
) -> Words:
    """What to add to each word of the reference."""
    changes = buffers.take("words", len(reference), reference.dtype)
    kind = streams.take_byte()
    if kind == _BY_EXPONENT:
        by_exponent.join(streams, order or by_exponent.sort(reference, buffers), changes, buffers)
    else:
        older.join_changes(kind, streams, changes, buffers)
    return changes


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
    streams.append_planes(words, words.itemsize - 1, buffers)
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


def _peel(words: Words, planes: Bytes) -> list[Bytes]:
    """Fill `planes` with the words' lowest bytes, the most significant of them first.

    The words are shifted down by a byte for each plane but one.
    """
    np.copyto(planes[-1], words, casting="unsafe")
    for plane in planes[-2::-1]:
        words >>= 8
        np.copyto(plane, words, casting="unsafe")
    return list(planes)
