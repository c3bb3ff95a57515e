"""One piece's bytes, checked and coded."""

import hashlib
from collections.abc import Mapping, Sequence

from epaup.codec import planes
from epaup.codec.buffers import Buffers
from epaup.codec.entropy import Bytes, Payload
from epaup.codec.frames import WORD_BYTES, kept_spans, read_spans
from epaup.codec.orders import Orders
from epaup.errors import InputError
from epaup.formats.dtypes import WIDTHS, first_non_finite_in_bytes
from epaup_proto.v1 import release_pb2 as pb
from epaup_tx.pack.pieces import Piece
from epaup_tx.read.adapter import Adapter, FileData

_SAMPLES = 6
_SAMPLE_BYTES = 8192
# With less of an adapter than this in the source, a delta is little more than a `full`.
_LEAST_RELATED_SHARE = 0.1


def read_piece(files: Mapping[str, FileData], piece: Piece, buffers: Buffers) -> Bytes:
    spans = [(piece.offset, piece.size)]
    return read_spans(files[piece.file], spans, buffers.take("piece", piece.size))


def encode_piece(
    adapter: Adapter,
    piece: Piece,
    data: Bytes,
    source: Mapping[str, FileData],
    buffers: Buffers,
    orders: Orders | None = None,
) -> Payload:
    """`orders` are those prepared from `source`."""
    reference = None
    if piece.reference:
        space = buffers.take(planes.FRAME, piece.size)
        reference = read_spans(source[piece.file], piece.reference, space)
    # The other two codings are imported when needed, since most publishes use neither.
    if piece.coding == pb.CODING_GRID:
        from epaup.codec import grid

        tensors = [(tensor, adapter.grids[tensor.name]) for tensor in piece.tensors]
        return grid.encode(data, tensors, reference, buffers)
    if piece.coding == pb.CODING_EXPAND:
        from epaup.codec import expand

        return expand.encode(adapter.expansions[piece.tensors[0].name])
    if piece.repeats:
        kept = kept_spans(piece.size, piece.repeats)
        if not kept:
            return b""
        size = sum(length for _, length in kept)
        data = read_spans(data.data, kept, buffers.take("kept piece", size))
        if reference is not None:
            reference = read_spans(reference.data, kept, buffers.take("kept", size))
    order = orders.find(piece.file, _outline(piece)) if orders else None
    is_float16 = piece.dtype == "F16"
    return planes.encode(_words(piece, data), reference, buffers, order, is_float16=is_float16)


def frame_of(piece: Piece, payload: Payload) -> pb.Frame:
    frame = _outline(piece)
    frame.coded_size = len(payload)
    frame.sha256 = hashlib.sha256(payload).digest()
    return frame


def check_finite(piece: Piece, data: Bytes) -> None:
    if piece.coding == pb.CODING_GRID:
        return  # Only finite values lie on a grid.
    place = first_non_finite_in_bytes(data, piece.dtype)
    if place is None:
        return
    offset = piece.offset + place * WIDTHS[piece.dtype]
    name = next(tensor.name for tensor in piece.tensors if offset < tensor.end)
    raise InputError(
        f"{name} in {piece.file} holds NaN or infinity",
        "training has diverged: publish an earlier checkpoint, or train at a lower rate",
    )


def is_worth_a_delta(
    pieces: Sequence[Piece], files: Mapping[str, FileData], source: Mapping[str, FileData]
) -> bool:
    """Whether the files resemble the source, judged on a few small samples."""
    related = [piece for piece in pieces if piece.reference]
    if total_size(related) < _LEAST_RELATED_SHARE * total_size(pieces):
        return False
    if any(piece.coding == pb.CODING_GRID for piece in related):
        return True
    related.sort(key=lambda piece: -piece.size)
    stride = max(1, len(related) // _SAMPLES)
    return sum(_estimate_saving(piece, files, source) for piece in related[::stride]) > 0


def total_size(pieces: Sequence[Piece]) -> int:
    return sum(piece.size for piece in pieces)


def _estimate_saving(
    piece: Piece, files: Mapping[str, FileData], source: Mapping[str, FileData]
) -> float:
    """The bytes that a delta would save on this piece, from its first few."""
    start, size = piece.reference[0]
    size = min(size, _SAMPLE_BYTES)
    words = _words(piece, read_spans(files[piece.file], [(piece.offset, size)]))
    reference = read_spans(source[piece.file], [(start, size)])
    saving = len(planes.encode(words)) - len(planes.encode(words, reference))
    return saving * piece.size / size


def _outline(piece: Piece) -> pb.Frame:
    """All of its frame that is known before it is coded."""
    reference = [pb.Span(offset=offset, size=size) for offset, size in piece.reference]
    return pb.Frame(
        size=piece.size, coding=piece.coding, reference=reference, repeats=piece.repeats
    )


def _words(piece: Piece, data: Bytes) -> planes.Words:
    return data.view(f"<u{WORD_BYTES[piece.coding]}")
