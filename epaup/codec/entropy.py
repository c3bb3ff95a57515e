"""The last step of every coding: byte streams, each compressed if that makes it smaller."""

import threading
from collections.abc import Sequence

import numpy as np
import zstandard
from numpy.typing import NDArray

from epaup.errors import CorruptError

Bytes = NDArray[np.uint8]

# Weights have no repeats to find, so the cheapest match search loses nothing to the best.
_HUFFMAN_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
)
_WORTH_SAMPLING = 1 << 16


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
        is_noise = not text and len(raw) > _WORTH_SAMPLING and _is_noise(sample(stream))
        packed = raw if is_noise else memoryview(compressor.compress(raw))
        shrank = len(packed) < len(raw)
        stored = packed if shrank else raw
        parts += [(2 * len(stored) + shrank).to_bytes(4, "little"), stored]
    return b"".join(parts)


def sample(stream: Bytes) -> Bytes:
    """About two thousand bytes from all over it. The stride is odd, unlike most tensors' rows."""
    return np.ascontiguousarray(stream[:: len(stream) // 2048 | 1])


def _is_noise(some: Bytes) -> bool:
    """Whether bytes are spread so evenly, like a mantissa's, that Huffman codes gain under 1%."""
    counts = np.bincount(some)
    return bool(256 * (counts * (counts - 1)).sum() < 1.15 * len(some) ** 2)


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

    def finish(self) -> None:
        if len(self._rest):
            raise CorruptError("a frame has bytes after its last stream")
