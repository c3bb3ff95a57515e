"""The last step of every coding: byte streams, each compressed if that makes it smaller."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from epaup.errors import CorruptError

Bytes = NDArray[np.uint8]

# Weights have no repeats to find, so the cheapest match search loses nothing to the best.
_HUFFMAN_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
)
# Huffman codes spend a bit or more on each zero. Below this share of others, a bitmap is cheaper.
_SPARSE_SHARE = 0.6


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.numbers = zstandard.ZstdCompressor(compression_params=_HUFFMAN_ONLY)
        self.text = zstandard.ZstdCompressor(level=3)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def pack_streams(streams: Sequence[Bytes], *, text: bool = False) -> bytes:
    """Each stream as a 32-bit word, twice its stored length plus one if zstd, then its bytes."""
    compressor = _contexts.text if text else _contexts.numbers
    parts: list[bytes | memoryview] = []
    for stream in streams:
        raw = np.ascontiguousarray(stream).data
        compressed = compressor.compress(raw)
        shrank = len(compressed) < raw.nbytes
        length = len(compressed) if shrank else raw.nbytes
        parts += [(2 * length + shrank).to_bytes(4, "little"), compressed if shrank else raw]
    return b"".join(parts)


def split_planes(words: NDArray[Any]) -> list[Bytes]:
    """One stream for each byte of the words, most significant first."""
    shifts = range(8 * (words.itemsize - 1), -1, -8)
    return [(words >> shift if shift else words).astype(np.uint8) for shift in shifts]


def pack_integers(values: NDArray[Any]) -> list[Bytes]:
    """Streams for unsigned integers that are mostly small, or mostly zero."""
    values = values.reshape(-1)
    present = values != 0
    if np.count_nonzero(present) > _SPARSE_SHARE * len(values):
        return [np.zeros(1, np.uint8), *split_planes(values)]
    others = values.take(np.flatnonzero(present))
    return [np.ones(1, np.uint8), np.packbits(present), *split_planes(others)]


class Streams:
    """Reads a payload's streams in order. The caller says how long each must be."""

    def __init__(self, payload: bytes | memoryview) -> None:
        self._rest = memoryview(payload)

    def take(self, size: int) -> Bytes:
        length, compressed = divmod(int.from_bytes(self._rest[:4], "little"), 2)
        if len(self._rest) < 4 + length:
            raise CorruptError("a frame ends in the middle of a stream")
        stored, self._rest = self._rest[4 : 4 + length], self._rest[4 + length :]
        try:
            # Checked first: zstd allocates whatever its header asks for.
            found = zstandard.frame_content_size(stored) if compressed else length
            if found != size:
                raise CorruptError(f"a stream holds {found:,} bytes where {size:,} belong")
            data = _contexts.decompressor.decompress(stored) if compressed else stored
        except zstandard.ZstdError as error:
            raise CorruptError(f"a stream does not decompress: {error}") from None
        return np.frombuffer(data, np.uint8)

    def planes(self, count: int, width: int) -> NDArray[Any]:
        """The inverse of `split_planes`, as a new array."""
        words = self.take(count).astype(f"<u{width}")
        for _ in range(width - 1):
            words <<= 8
            words |= self.take(count)
        return words

    def integers(self, count: int, width: int) -> NDArray[Any]:
        """The inverse of `pack_integers`, as a new array."""
        if not self.take(1)[0]:
            return self.planes(count, width)
        places = np.flatnonzero(np.unpackbits(self.take(-(-count // 8)), count=count).view(bool))
        values = np.zeros(count, f"<u{width}")
        values[places] = self.planes(len(places), width)
        return values

    def finish(self) -> None:
        if len(self._rest):
            raise CorruptError("a frame has bytes after its last stream")
