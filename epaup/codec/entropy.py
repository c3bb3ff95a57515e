"""The last step of every coding: byte streams, each compressed if that makes it smaller."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import zstandard
from numpy.typing import DTypeLike, NDArray

from epaup.codec.buffers import Buffers
from epaup.errors import CorruptError

Bytes = NDArray[np.uint8]
Payload = bytes | memoryview
"""The coded bytes of a frame."""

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


def pack_streams(
    streams: Sequence[Bytes], buffers: Buffers | None = None, *, text: bool = False
) -> Payload:
    """Each stream as a 32-bit word, twice its stored length plus one if zstd, then its bytes."""
    parts: list[Payload] = []
    for stream in streams:
        stored = _smallest_form(stream, text)
        is_compressed = len(stored) < len(stream)
        parts += [(2 * len(stored) + is_compressed).to_bytes(4, "little"), stored]
    if buffers is None:
        return b"".join(parts)
    payload = buffers.take("payload", sum(map(len, parts)))
    np.concatenate([np.frombuffer(part, np.uint8) for part in parts], out=payload)
    return payload.data


def sample(stream: Bytes) -> Bytes:
    """About two thousand bytes from all over it. The stride is odd, unlike most tensors' rows."""
    return np.ascontiguousarray(stream[:: len(stream) // 2048 | 1])


class Streams:
    """Reads a payload's streams in order. The caller says how long each must be."""

    def __init__(self, payload: Payload) -> None:
        self._rest = memoryview(payload)

    def take(self, size: int, space: Bytes | None = None) -> Bytes:
        """The next stream: a view of the payload, or of `space` if it has to be decompressed."""
        length, is_compressed = divmod(int.from_bytes(self._rest[:4], "little"), 2)
        if len(self._rest) < 4 + length:
            raise CorruptError("a frame ends in the middle of a stream")
        stored = self._rest[4 : 4 + length]
        self._rest = self._rest[4 + length :]
        if is_compressed:
            return _decompress(stored, np.empty(size, np.uint8) if space is None else space)
        _check_size(length, size)
        return np.frombuffer(stored, np.uint8)

    def take_into(self, space: Bytes) -> None:
        """Fill `space` with the next stream."""
        stream = self.take(len(space), space)
        if stream is not space:
            space[:] = stream

    def take_planes(self, count: int, planes: int, dtype: DTypeLike) -> NDArray[Any]:
        """Words from the next streams, which have a byte of each, the most significant first."""
        words = self.take(count).astype(dtype)
        self.append_planes(words, planes - 1)
        return words

    def append_planes(
        self, words: NDArray[Any], planes: int, buffers: Buffers | None = None
    ) -> None:
        """Shift the next streams into the words from below."""
        for _ in range(planes):
            words <<= 8
            words |= self.take(len(words), buffers.take("planes", len(words)) if buffers else None)

    def take_byte(self) -> int:
        return int(self.take(1)[0])

    def finish(self) -> None:
        if len(self._rest):
            raise CorruptError("a frame has bytes after its last stream")


def _smallest_form(stream: Bytes, text: bool) -> Payload:
    raw = np.ascontiguousarray(stream).data
    if not text and len(raw) > _WORTH_SAMPLING and _is_noise(sample(stream)):
        return raw
    compressor = _contexts.text if text else _contexts.numbers
    compressed = compressor.compress(raw)
    return compressed if len(compressed) < len(raw) else raw


def _is_noise(some: Bytes) -> bool:
    """Whether bytes are spread so evenly, like a mantissa's, that Huffman codes gain under 1%."""
    counts = np.bincount(some)
    equal_pairs = (counts * (counts - 1)).sum()
    return bool(256 * equal_pairs < 1.15 * len(some) ** 2)


def _decompress(stored: memoryview, space: Bytes) -> Bytes:
    try:
        # Checked first: zstd allocates whatever its header asks for.
        _check_size(zstandard.frame_content_size(stored), len(space))
        with _contexts.decompressor.stream_reader(stored) as reader:
            _check_size(reader.readinto(space.data), len(space))
    except zstandard.ZstdError as error:
        raise CorruptError(f"a stream does not decompress: {error}") from None
    return space


def _check_size(found: int, expected: int) -> None:
    if found != expected:
        raise CorruptError(f"a stream holds {found:,} bytes where {expected:,} belong")
