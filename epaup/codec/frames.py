"""Decoding a frame, whatever its coding."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from epaup.codec import planes
from epaup.codec.buffers import Buffers
from epaup.codec.entropy import Bytes, Payload
from epaup.errors import CorruptError, RefusedError
from epaup.system import disk
from epaup_proto.v1 import release_pb2 as pb

if TYPE_CHECKING:
    from epaup.codec.by_exponent import Order
    from epaup.codec.expand import Embedding

WORD_BYTES = {pb.CODING_PLANES_8: 1, pb.CODING_PLANES_16: 2, pb.CODING_PLANES_32: 4}


def decode_frame(
    frame: pb.Frame,
    payload: Payload,
    reference: Bytes | None,
    embedding: Embedding | None,
    buffers: Buffers | None = None,
    order: Order | None = None,
) -> Bytes:
    """The frame's bytes, but for its repeats, which are left to `fill_repeats`.

    With `buffers`, they last only until this thread decodes another frame.
    """
    if frame.coding in WORD_BYTES:
        width = WORD_BYTES[frame.coding]
        if frame.repeats:
            return _decode_around_repeats(frame, payload, reference, buffers or Buffers(), order)
        return planes.decode(payload, frame.size, width, reference, buffers, order)
    if frame.repeats:
        raise CorruptError("a frame has repeats, which its coding does not allow")
    # The other two codings are imported when needed, since most fetches use neither.
    if frame.coding == pb.CODING_GRID:
        from epaup.codec import grid

        data = grid.decode(payload, frame.size, reference, buffers)
    elif frame.coding == pb.CODING_EXPAND and embedding is not None:
        from epaup.codec import expand

        data = expand.decode(payload, frame.size, embedding)
    else:
        raise RefusedError(f"a frame has coding {frame.coding}, which is unknown", "upgrade epaup")
    if len(data) != frame.size:
        raise CorruptError(f"a frame decodes to {len(data):,} bytes, not {frame.size:,}")
    return data


def kept_spans(size: int, repeats: Sequence[pb.Repeat]) -> list[tuple[int, int]]:
    """The parts of a frame that its payload holds: each a start and a size."""
    starts = [0, *(repeat.start + repeat.size for repeat in repeats)]
    ends = [*(repeat.start for repeat in repeats), size]
    return [(start, end - start) for start, end in zip(starts, ends, strict=True) if end > start]


def fill_repeats(frame: pb.Frame, data: Bytes, offset: int, file: Path) -> None:
    """Complete a decoded frame that goes at `offset` in a file, all of which before it is written."""
    for repeat in frame.repeats:
        place = data[repeat.start : repeat.start + repeat.size]
        written = min(max(offset - repeat.origin, 0), repeat.size)
        if written:
            read_spans(file, [(repeat.origin, written)], place[:written])
        if written < repeat.size:
            start = repeat.origin + written - offset
            place[written:] = data[start : start + repeat.size - written]


def _decode_around_repeats(
    frame: pb.Frame,
    payload: Payload,
    reference: Bytes | None,
    buffers: Buffers,
    order: Order | None,
) -> Bytes:
    kept = kept_spans(frame.size, frame.repeats)
    whole = buffers.take("whole", frame.size)
    if kept:
        size = sum(length for _, length in kept)
        if reference is not None:
            reference = read_spans(reference.data, kept, buffers.take("kept", size))
        data = planes.decode(payload, size, WORD_BYTES[frame.coding], reference, buffers, order)
        for start, length in kept:
            whole[start : start + length] = data[:length]
            data = data[length:]
    elif payload:
        raise CorruptError("a frame has a payload, but only repeats")
    return whole


def read_spans(
    source: Path | bytes | memoryview, spans: Sequence[tuple[int, int]], space: Bytes | None = None
) -> Bytes:
    """Ranges of a file, each an offset and a size, end to end. A copy goes in `space`, if given."""
    if not isinstance(source, Path):
        views = [np.frombuffer(source, np.uint8, size, offset) for offset, size in spans]
        return views[0] if len(views) == 1 else np.concatenate(views, out=space)
    if space is None:
        space = np.empty(sum(size for _, size in spans), np.uint8)
    filled = 0
    try:
        with source.open("rb", buffering=0) as file:
            for offset, size in spans:
                filled += os.preadv(file.fileno(), [space[filled : filled + size].data], offset)
    except OSError as error:
        if error.errno not in disk.LOST:
            raise
    if filled != len(space):
        raise CorruptError(f"{source} is missing, unreadable, or shorter than it was")
    return space
