"""Cutting an adapter's files into the pieces that become frames."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from epaup.formats.dtypes import WIDTHS
from epaup.formats.release import check_files
from epaup.formats.safetensors import Layout, TensorEntry, read_layout
from epaup.limits import LIMITS, MIB, check_limit
from epaup.lora import WEIGHTS
from epaup_proto.v1 import release_pb2 as pb
from epaup_tx.read.adapter import Adapter

FRAME_BYTES = MIB
_PLANES = {
    1: pb.CODING_PLANES_8,
    2: pb.CODING_PLANES_16,
    4: pb.CODING_PLANES_32,
    8: pb.CODING_PLANES_32,
}


@dataclass(frozen=True)
class Content:
    """One of the adapter's files."""

    data: Path | bytes
    size: int
    layout: Layout | None


@dataclass(slots=True)
class Piece:
    """A range of one file, of one dtype, that is coded one way."""

    file: str
    offset: int
    size: int
    coding: pb.Coding.ValueType
    dtype: str
    reference: list[tuple[int, int]] = field(default_factory=list)
    tensors: list[TensorEntry] = field(default_factory=list)


def open_contents(files: Mapping[str, Path | bytes]) -> dict[str, Content]:
    """The files in the order of a manifest, with their headers read."""
    contents = {}
    for name, data in sorted(files.items()):
        size = len(data) if isinstance(data, bytes) else data.stat().st_size
        contents[name] = Content(
            data, size, read_layout(data) if name.endswith(".safetensors") else None
        )
    check_files(list(contents), sum(content.size for content in contents.values()))
    return contents


def cut(
    adapter: Adapter,
    contents: Mapping[str, Content],
    source: Mapping[str, Content],
    *,
    expand: bool = False,
) -> list[Piece]:
    """Pieces of about a frame's size. Each refers to the same tensors in `source`, if it has them."""
    pieces: list[Piece] = []
    for name, content in contents.items():
        for part, before in _parts(content, source.get(name)):
            if name == WEIGHTS and expand and part.name in adapter.expansions:
                _add_whole(pieces, name, part, pb.CODING_EXPAND, None)
            elif name == WEIGHTS and part.name in adapter.grids:
                _add_whole(pieces, name, part, pb.CODING_GRID, before)
            else:
                _add_planes(pieces, name, part, before)
    return pieces


def _parts(content: Content, old: Content | None) -> Iterator[tuple[TensorEntry, int | None]]:
    """The header or plain bytes, then each tensor, with where its like starts in the old file."""
    opening = _opening_bytes(content)
    yield (
        TensorEntry("", "U8", (opening,), 0, opening),
        0 if old and _opening_bytes(old) == opening else None,
    )
    earlier = old.layout.tensors if old and old.layout else {}
    for name, entry in content.layout.tensors.items() if content.layout else ():
        like = earlier.get(name)
        yield (
            entry,
            like.start if like and (like.dtype, like.shape) == (entry.dtype, entry.shape) else None,
        )


def _opening_bytes(content: Content) -> int:
    return content.layout.data_start if content.layout else content.size


def _add_planes(pieces: list[Piece], file: str, part: TensorEntry, before: int | None) -> None:
    coding, offset = _PLANES[WIDTHS[part.dtype]], part.start
    while offset < part.end:
        piece = _open_piece(pieces, file, offset, coding, part.dtype, before is not None)
        size = min(part.end - offset, FRAME_BYTES - piece.size)
        _grow(piece, part, size, None if before is None else before + offset - part.start)
        offset += size


def _add_whole(
    pieces: list[Piece],
    file: str,
    part: TensorEntry,
    coding: pb.Coding.ValueType,
    before: int | None,
) -> None:
    check_limit(f"bytes in {part.name}", part.end - part.start, LIMITS.frame_bytes - FRAME_BYTES)
    piece = _open_piece(pieces, file, part.start, coding, part.dtype, before is not None)
    _grow(piece, part, part.end - part.start, before)


def _open_piece(
    pieces: list[Piece],
    file: str,
    offset: int,
    coding: pb.Coding.ValueType,
    dtype: str,
    refers: bool,
) -> Piece:
    """The last piece if it is of this kind and has room, or else a new one."""
    if pieces and coding != pb.CODING_EXPAND:
        last = pieces[-1]
        alike = (last.file, last.coding, last.dtype, bool(last.reference)) == (
            file,
            coding,
            dtype,
            refers,
        )
        if alike and last.size < FRAME_BYTES:
            return last
    pieces.append(Piece(file, offset, 0, coding, dtype))
    return pieces[-1]


def _grow(piece: Piece, part: TensorEntry, size: int, before: int | None) -> None:
    piece.size += size
    piece.tensors.append(part)
    if before is None:
        return
    if piece.reference and sum(piece.reference[-1]) == before:
        start, length = piece.reference.pop()
        before, size = start, length + size
    piece.reference.append((before, size))
