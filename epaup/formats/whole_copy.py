"""A whole copy: a release's files in one blob, which the transmitter makes and no one signs.

It can be checked only by the digests of the files that come out. So it passes through no
decompressor, and is unpacked by lookups in a table. The top byte of a float is its sign and most of
its exponent, and takes few values. Giving it four bits saves a quarter of bfloat16.

docs/format.md has the layout.
"""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from epaup.errors import CorruptError
from epaup.formats.file_digests import new_hash, signed_digest
from epaup.limits import MIB
from epaup_proto.v1.release_pb2 import File, Manifest

_BLOCK_BYTES = MIB
_HEADER = struct.Struct("<BI")  # The width of a word, or 0 if the block is as it is; exceptions.
_WIDTHS = (2, 4)
_TABLE = 16
_EXCEPTION_BYTES = 5
_SAMPLE_STRIDE = 61

Bytes = NDArray[np.uint8]


def largest_size(manifest: Manifest) -> int:
    return sum(file.size + _HEADER.size * -(-file.size // _BLOCK_BYTES) for file in manifest.files)


def pack_files(manifest: Manifest, folder: Path) -> Iterator[bytes | memoryview]:
    """The blob, in parts."""
    for file in manifest.files:
        with (folder / file.name).open("rb") as stream:
            while block := stream.read(_BLOCK_BYTES):
                yield from _pack_block(np.frombuffer(block, np.uint8))


class Unpacker:
    """Takes a blob's chunks, of any sizes. Raises CorruptError unless they give the signed files."""

    def __init__(self, manifest: Manifest) -> None:
        self._files = manifest.files
        self._hashes = {file.name: new_hash(file) for file in manifest.files}
        self._places = ((f, at) for f in manifest.files for at in range(0, f.size, _BLOCK_BYTES))
        self._place = next(self._places, None)
        self._pending = bytearray()
        self._block = np.empty(_BLOCK_BYTES, np.uint8)

    def blocks(self, chunk: bytes | memoryview) -> Iterator[tuple[File, int, memoryview]]:
        """Those that this chunk completes, with their offsets. Each lasts until the next."""
        self._pending += chunk
        while self._place and len(self._pending) >= _HEADER.size:
            file, offset = self._place
            block = self._block[: file.size - offset]
            width, exceptions = _HEADER.unpack_from(self._pending)
            end = _HEADER.size + _body_size(len(block), width, exceptions)
            if len(self._pending) < end:
                return
            packed, self._pending = self._pending, self._pending[end:]
            _unpack_block(np.frombuffer(packed, np.uint8, end)[_HEADER.size :], width, block)
            self._hashes[file.name].update(block.data)
            self._place = next(self._places, None)
            yield file, offset, block.data
        if self._pending and self._place is None:
            raise CorruptError("a whole copy is longer than its files")

    def feed(self, chunk: bytes) -> None:
        """For a caller that only checks."""
        for _ in self.blocks(chunk):
            pass

    def finish(self) -> None:
        for file in self._files:
            if self._hashes[file.name].hexdigest() != signed_digest(file):
                raise CorruptError(f"{file.name} in a whole copy is not the file that was signed")


def _pack_block(block: Bytes) -> Iterator[bytes | memoryview]:
    if len(block) % 8 == 0:
        width, table = min(((w, _table(block, w)) for w in _WIDTHS), key=lambda c: _cost(block, *c))
        planes = np.ascontiguousarray(block.reshape(-1, width).T)
        codes = _codes(planes[-1], table)
        positions = np.flatnonzero(codes == _TABLE).astype("<u4")
        if _packed_size(len(block), width, len(positions)) < len(block):
            codes[positions] = 0
            yield _HEADER.pack(width, len(positions))
            nibbles = codes[0::2] | codes[1::2] << 4
            for part in (table, nibbles, *planes[:-1], positions, planes[-1][positions]):
                yield part.data
            return
    yield _HEADER.pack(0, 0)
    yield block.data


def _sampled_tops(block: Bytes, width: int) -> Bytes:
    return block[width - 1 :: width * _SAMPLE_STRIDE]


def _table(block: Bytes, width: int) -> Bytes:
    """The commonest top bytes."""
    counts = np.bincount(_sampled_tops(block, width), minlength=256)
    return np.argsort(-counts, kind="stable")[:_TABLE].astype(np.uint8)


def _codes(tops: Bytes, table: Bytes) -> Bytes:
    """Each one's place in the table, or the table's length."""
    places = np.full(256, _TABLE, np.uint8)
    places[table] = np.arange(_TABLE)
    return places.take(tops)


def _cost(block: Bytes, width: int, table: Bytes) -> int:
    missed = np.count_nonzero(_codes(_sampled_tops(block, width), table) == _TABLE)
    return _packed_size(len(block), width, int(missed) * _SAMPLE_STRIDE)


def _packed_size(size: int, width: int, exceptions: int) -> int:
    return _TABLE + size - size // width // 2 + exceptions * _EXCEPTION_BYTES


def _body_size(size: int, width: int, exceptions: int) -> int:
    if (width, exceptions) == (0, 0):
        return size
    if width not in _WIDTHS or size % 8 or _packed_size(size, width, exceptions) >= size:
        raise CorruptError("a block of a whole copy is malformed")
    return _packed_size(size, width, exceptions)


def _unpack_block(body: Bytes, width: int, block: Bytes) -> None:
    if not width:
        block[:] = body
        return
    words = len(block) // width
    ends = np.cumsum([_TABLE, words // 2, words * (width - 1)])
    table, nibbles, planes, rest = np.split(body, ends)
    exceptions = len(rest) // _EXCEPTION_BYTES
    positions = rest[: 4 * exceptions].view("<u4")
    if exceptions and positions.max() >= words:
        raise CorruptError("a block of a whole copy is malformed")
    pairs = np.column_stack([np.tile(table, _TABLE), np.repeat(table, _TABLE)]).view("<u2")
    tops = pairs.take(nibbles).view(np.uint8)
    tops[positions] = rest[4 * exceptions :]
    for place, plane in enumerate([*planes.reshape(width - 1, words), tops]):
        block[place::width] = plane
