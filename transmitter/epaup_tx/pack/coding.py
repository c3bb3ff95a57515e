"""One piece's bytes, checked and coded."""

from collections.abc import Mapping, Sequence

import numpy as np

from epaup.codec import planes
from epaup.codec.entropy import Bytes
from epaup.codec.frames import WORD_BYTES, read_spans
from epaup.errors import InputError
from epaup.formats.dtypes import DTYPES, WIDTHS
from epaup_proto.v1 import release_pb2 as pb
from epaup_tx.pack.pieces import Content, Piece
from epaup_tx.read.adapter import Adapter

_EXPONENT_BITS = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F800000}
_SAMPLES, _SAMPLE_BYTES = 6, 8192


def encode_piece(
    adapter: Adapter, piece: Piece, data: Bytes, source: Mapping[str, Content]
) -> bytes:
    reference = read_spans(source[piece.file].data, piece.reference) if piece.reference else None
    if piece.coding == pb.CODING_GRID:
        from epaup.codec import grid

        return grid.encode(data, [(t, adapter.grids[t.name]) for t in piece.tensors], reference)
    if piece.coding == pb.CODING_EXPAND:
        from epaup.codec import expand

        return expand.encode(adapter.expansions[piece.tensors[0].name])
    return planes.encode(data.view(f"<u{WORD_BYTES[piece.coding]}"), reference)


def check_finite(piece: Piece, data: Bytes) -> None:
    width = WIDTHS[piece.dtype]
    if mask := _EXPONENT_BITS.get(piece.dtype):
        # Many times faster than isfinite on 16-bit floats.
        exponents = data.view(f"<u{width}") & mask
        place = int(exponents.argmax()) if exponents.max() == mask else None
    elif piece.tensors[0].is_float:
        finite = np.isfinite(data.view(DTYPES[piece.dtype]))
        place = None if finite.all() else int(finite.argmin())
    else:
        place = None
    if place is None:
        return
    offset = piece.offset + place * width
    name = next(tensor.name for tensor in piece.tensors if offset < tensor.end)
    raise InputError(
        f"{name} in {piece.file} holds NaN or infinity",
        "training has diverged: publish an earlier checkpoint, or train at a lower rate",
    )


def resembles(
    pieces: Sequence[Piece], contents: Mapping[str, Content], source: Mapping[str, Content]
) -> bool:
    """Whether a delta is worth coding, judged on a few small samples."""
    related = [piece for piece in pieces if piece.reference]
    if 10 * sum(piece.size for piece in related) < sum(piece.size for piece in pieces):
        return False
    if any(piece.coding == pb.CODING_GRID for piece in related):
        return True
    saving = 0.0
    for piece in sorted(related, key=lambda piece: -piece.size)[
        :: max(1, len(related) // _SAMPLES)
    ]:
        start, size = piece.reference[0][0], min(_SAMPLE_BYTES, piece.reference[0][1])
        words = read_spans(contents[piece.file].data, [(piece.offset, size)]).view(
            f"<u{WORD_BYTES[piece.coding]}"
        )
        reference = read_spans(source[piece.file].data, [(start, size)])
        saving += (
            (len(planes.encode(words)) - len(planes.encode(words, reference))) * piece.size / size
        )
    return saving > 0
