"""Cutting an adapter's files into the pieces that become frames."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from epaup.formats.dtypes import WIDTHS
from epaup.formats.release import check_files
from epaup.formats.safetensors import Layout, TensorEntry, read_layout
from epaup.limits import LIMITS, MIB, check_limit
from epaup.lora import WEIGHTS
from epaup_proto.v1 import release_pb2 as pb
from epaup_tx.read.adapter import Adapter, FileData, size_of

FRAME_BYTES = 2 * MIB
# A file of only a few frames could not be shared among cores, or decoded as it arrives.
_SMALL_FILE_BYTES = 32 * MIB
_SMALL_FRAME_BYTES = MIB

_PLANES_BY_WIDTH = {
    1: pb.CODING_PLANES_8,
    2: pb.CODING_PLANES_16,
    4: pb.CODING_PLANES_32,
    8: pb.CODING_PLANES_32,
}

Coding: TypeAlias = "pb.Coding.ValueType"
Repeats: TypeAlias = frozenset[tuple[str, int]]
"""Each tensor whose bytes its file has already had, and where those start."""


@dataclass(frozen=True)
class Structure:
    """All that decides how a file is cut. The steps of a training run have the same."""

    size: int
    layout: Layout | None
    """None unless it is a safetensors file."""

    @property
    def opening_bytes(self) -> int:
        """The size of the header, or of the whole file if it holds no tensors."""
        return self.layout.data_start if self.layout else self.size

    @property
    def tensors(self) -> Mapping[str, TensorEntry]:
        return self.layout.tensors if self.layout else {}


@dataclass(slots=True)
class Piece:
    """A range of one file, of one dtype, that is coded one way."""

    file: str
    offset: int
    size: int
    coding: Coding
    dtype: str
    reference: list[tuple[int, int]] = field(default_factory=list)
    """The ranges of the source's file that it is coded against: each an offset and a size."""
    tensors: list[TensorEntry] = field(default_factory=list)
    repeats: list[pb.Repeat] = field(default_factory=list)


def read_structures(files: Mapping[str, FileData]) -> dict[str, Structure]:
    """Each file's structure, in the order of a manifest."""
    structures = {}
    for name, data in sorted(files.items()):
        layout = read_layout(data) if name.endswith(".safetensors") else None
        structures[name] = Structure(size_of(data), layout)
    check_files(list(structures), sum(structure.size for structure in structures.values()))
    return structures


def cut(
    adapter: Adapter,
    structures: Mapping[str, Structure],
    source: Mapping[str, Structure],
    repeats: Mapping[str, Repeats] | None = None,
    *,
    expand: bool = False,
) -> list[Piece]:
    """Pieces of about a frame's size. Each refers to the same tensors in `source`, if it has them."""
    whole = dict.fromkeys(adapter.grids, pb.CODING_GRID)
    if expand:
        whole |= dict.fromkeys(adapter.expansions, pb.CODING_EXPAND)
    pieces: list[Piece] = []
    for name, structure in structures.items():
        codings = frozenset(whole.items() if name == WEIGHTS else ())
        cut_file = _cut_tensors if structure.layout else _cut_file
        repeated = (repeats or {}).get(name, frozenset())
        pieces += cut_file(name, structure, source.get(name), codings, repeated)
    return pieces


def _cut_file(
    name: str,
    new: Structure,
    old: Structure | None,
    whole: frozenset[tuple[str, Coding]],
    repeats: Repeats,
) -> tuple[Piece, ...]:
    """`whole` gives the codings of the tensors that are not coded as planes."""
    codings, origins = dict(whole), dict(repeats)
    frame_bytes = _SMALL_FRAME_BYTES if new.size < _SMALL_FILE_BYTES else FRAME_BYTES
    cutter = _Cutter(name, frame_bytes)
    for part, old_start in _parts(new, old):
        if part.name in codings:
            cutter.add_whole(part, codings[part.name], old_start)
        else:
            cutter.add_planes(part, old_start, origins.get(part.name))
    return tuple(cutter.pieces)


# So that a training run's pieces are planned once. Each entry keeps a whole header alive.
_cut_tensors = functools.lru_cache(maxsize=4)(_cut_file)


def _parts(new: Structure, old: Structure | None) -> Iterator[tuple[TensorEntry, int | None]]:
    """The opening bytes, then each tensor, with where its match starts in the old file."""
    opening = TensorEntry("", "U8", (new.opening_bytes,), 0, new.opening_bytes)
    if old and old.opening_bytes == new.opening_bytes:
        yield opening, 0
    else:
        yield opening, None
    old_tensors = old.tensors if old else {}
    for name, entry in new.tensors.items():
        match = old_tensors.get(name)
        if match and (match.dtype, match.shape) == (entry.dtype, entry.shape):
            yield entry, match.start
        else:
            yield entry, None


class _Cutter:
    """Takes one file's parts in order, and fills each piece before it starts the next."""

    def __init__(self, file: str, frame_bytes: int) -> None:
        self.pieces: list[Piece] = []
        self._file = file
        self._frame_bytes = frame_bytes

    def add_planes(self, part: TensorEntry, old_start: int | None, origin: int | None) -> None:
        """Add a part that may be split among pieces. If it is a repeat, it has an `origin`."""
        coding = _PLANES_BY_WIDTH[WIDTHS[part.dtype]]
        offset = part.start
        while offset < part.end:
            piece = self._piece_with_room(offset, coding, part.dtype, old_start is not None)
            size = min(part.end - offset, self._room_in(piece))
            if old_start is not None:
                _refer(piece, old_start + offset - part.start, size)
            if origin is not None:
                first = origin + offset - part.start
                piece.repeats.append(pb.Repeat(start=piece.size, size=size, origin=first))
            piece.size += size
            piece.tensors.append(part)
            offset += size

    def add_whole(self, part: TensorEntry, coding: Coding, old_start: int | None) -> None:
        size = part.end - part.start
        check_limit(f"bytes in {part.name}", size, LIMITS.frame_bytes - FRAME_BYTES)
        piece = self._piece_with_room(part.start, coding, part.dtype, old_start is not None)
        if old_start is not None:
            _refer(piece, old_start, size)
        piece.size += size
        piece.tensors.append(part)

    def _piece_with_room(self, offset: int, coding: Coding, dtype: str, refers: bool) -> Piece:
        """The last piece if it is of this kind and not full, or else a new one."""
        if self.pieces and coding != pb.CODING_EXPAND:
            last = self.pieces[-1]
            is_alike = (last.coding, last.dtype, bool(last.reference)) == (coding, dtype, refers)
            if is_alike and self._room_in(last) > 0:
                return last
        self.pieces.append(Piece(self._file, offset, 0, coding, dtype))
        return self.pieces[-1]

    def _room_in(self, piece: Piece) -> int:
        """Pieces end on multiples of the frame size, where words allow.

        A file that is written in such blocks is cached in huge pages, which map much faster.
        """
        skew = 0
        if piece.offset % WIDTHS[piece.dtype] == 0:
            skew = piece.offset % self._frame_bytes
        return self._frame_bytes - skew - piece.size


def _refer(piece: Piece, start: int, size: int) -> None:
    """Add a range to a piece's reference, joined to the last one if it follows that."""
    if piece.reference:
        last_start, last_size = piece.reference[-1]
        if last_start + last_size == start:
            piece.reference[-1] = (last_start, last_size + size)
            return
    piece.reference.append((start, size))
