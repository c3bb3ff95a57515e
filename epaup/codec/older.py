"""Reading the deltas that formats 1 and 2 wrote."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from epaup.codec import narrow
from epaup.codec.buffers import Buffers
from epaup.codec.entropy import Bytes, Streams
from epaup.errors import CorruptError

Words = NDArray[Any]

# Format 1 wrote the first two.
_ZIGZAG, _SPARSE_ZIGZAG, _CENTRED = range(3)

_CENTRE, _FAR = 127, 255
_BIAS = {1: _CENTRE, 2: _CENTRE, 4: _CENTRE << 16 | 0x8080}
_ROW = 2048
_BITS = (1, 2, 4, 8)


def join_changes(kind: int, streams: Streams, changes: Words, buffers: Buffers) -> None:
    """Fill `changes` with what to add to each word of the reference."""
    if kind == _CENTRED:
        _join_centred(streams, changes, buffers)
    elif kind == _ZIGZAG:
        _join_zigzag(streams, changes, buffers)
    elif kind == _SPARSE_ZIGZAG:
        is_changed = np.unpackbits(streams.take(-(-len(changes) // 8)), count=len(changes))
        places = np.flatnonzero(is_changed.view(bool))
        some = np.empty(len(places), changes.dtype)
        _join_zigzag(streams, some, buffers)
        changes[:] = 0
        changes[places] = some
    else:
        raise CorruptError("a frame stores its changes in an unknown way")


def _join_zigzag(streams: Streams, changes: Words, buffers: Buffers) -> None:
    """Zigzag has folded 0, -1, 1, -2 into 0, 1, 2, 3."""
    changes[:] = streams.take(len(changes))
    streams.append_planes(changes, changes.itemsize - 1, buffers)
    signs = np.negative(changes & 1)
    changes >>= 1
    changes ^= signs


def _join_centred(streams: Streams, changes: Words, buffers: Buffers) -> None:
    width = changes.itemsize
    near = _join_rows(streams, len(changes), buffers)
    changes[:] = near
    if width > 1:
        places = narrow.find_at_least(near, _FAR, buffers)
        changes[places] = streams.take_planes(len(places), 2, np.uint16)
    if width == 4:
        streams.append_planes(changes, 2, buffers)
    changes -= changes.dtype.type(_BIAS[width])


def _join_rows(streams: Streams, count: int, buffers: Buffers) -> Bytes:
    """Each row has codes of its own width, and the rows of one width are stored together."""
    kinds = streams.take(-(-count // _ROW))
    if kinds.max() >= len(_BITS):
        raise CorruptError("a frame has codes of an unknown width")
    rows = buffers.take("ordered", len(kinds) * _ROW).reshape(-1, _ROW)
    for kind in np.unique(kinds).tolist():
        members, bits = np.flatnonzero(kinds == kind), _BITS[kind]
        group = buffers.take("planes", len(members) * _ROW)
        if bits == 8:
            streams.take_into(group)
        else:
            lowest = np.uint8(_CENTRE + 1 - (1 << (bits - 1)))
            narrow.unpack_codes(streams, group, bits, lowest, buffers)
        rows[members] = group.reshape(-1, _ROW)
    return rows.reshape(-1)[:count]
