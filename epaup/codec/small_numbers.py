"""16-bit numbers that are mostly small, as streams of bytes. A grid frame's codes are such.

Huffman codes waste up to a bit on each byte, so small numbers are put several to a byte. What a
flag or a nibble cannot hold follows it, packed in the same way.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from epaup.codec.entropy import Bytes, Streams
from epaup.errors import CorruptError

Numbers = NDArray[Any]

_FLAGS, _NIBBLES, _BYTES, _WIDE = range(4)
_LARGEST = {_FLAGS: 1, _NIBBLES: 15}
_MAX_DEPTH = 6
_FEWEST_NUMBERS = 32
_FEWEST_FLAG_BYTES = 64


def pack(numbers: Numbers, depth: int = 0) -> list[Bytes]:
    if not len(numbers):
        return []
    sample = numbers[:: 1 + len(numbers) // 4096]
    mean = np.minimum(sample, 16).sum() / len(sample)
    if mean > 5 or depth == _MAX_DEPTH or len(numbers) < _FEWEST_NUMBERS:
        low_bytes = numbers.astype(np.uint8)
        if numbers.max() < 256:
            return [_tag(_BYTES), low_bytes]
        return [_tag(_WIDE), low_bytes, *pack(numbers >> 8, _MAX_DEPTH)]
    mode = _FLAGS if mean < 0.75 else _NIBBLES
    is_capped = numbers >= _LARGEST[mode]
    if mode == _FLAGS:
        packed = _pack_flags(is_capped)
    else:
        packed = [_pair_nibbles(np.minimum(numbers, 15).astype(np.uint8))]
    rest = numbers.take(np.flatnonzero(is_capped)) - np.uint16(_LARGEST[mode])
    return [_tag(mode), *packed, *pack(rest, depth + 1)]


def unpack(streams: Streams, count: int, depth: int = 0) -> Numbers:
    if not count:
        return np.zeros(0, np.uint16)
    mode = streams.take_byte()
    if mode > _WIDE or depth > _MAX_DEPTH + 1:
        raise CorruptError("a grid frame has an unknown packing")
    if mode == _BYTES:
        return streams.take(count).astype(np.uint16)
    if mode == _WIDE:
        low_bytes = streams.take(count)
        return low_bytes | unpack(streams, count, depth + 1) << 8
    if mode == _FLAGS:
        small = _unpack_flags(streams, count)
    else:
        pairs = streams.take(-(-count // 2))
        small = np.concatenate([pairs & 15, pairs >> 4])[:count]
    numbers = small.astype(np.uint16)
    capped = np.flatnonzero(small == _LARGEST[mode])
    numbers[capped] = unpack(streams, len(capped), depth + 1) + np.uint16(_LARGEST[mode])
    return numbers


def _pair_nibbles(nibbles: Bytes) -> Bytes:
    """The second half above the first, in place."""
    half = -(-len(nibbles) // 2)
    nibbles[: len(nibbles) - half] |= nibbles[half:] * np.uint8(16)
    return nibbles[:half]


def _pack_flags(flags: NDArray[np.bool_]) -> list[Bytes]:
    """Eight to a byte. If most of those are zero: flags for which are not, and then only those."""
    packed = np.packbits(flags)
    if len(packed) < _FEWEST_FLAG_BYTES or 2 * np.count_nonzero(packed) > len(packed):
        return [_tag(0), packed]
    is_present = packed != 0
    return [_tag(1), *_pack_flags(is_present), packed.take(np.flatnonzero(is_present))]


def _unpack_flags(streams: Streams, count: int) -> Numbers:
    size = -(-count // 8)
    if not streams.take_byte() or size < _FEWEST_FLAG_BYTES:
        return np.unpackbits(streams.take(size), count=count)
    present = np.flatnonzero(_unpack_flags(streams, size).view(bool))
    packed = np.zeros(size, np.uint8)
    packed[present] = streams.take(len(present))
    return np.unpackbits(packed, count=count)


def _tag(value: int) -> Bytes:
    return np.array([value], np.uint8)
