"""A float's change, coded by the exponent of the value that it replaces.

A training step moves all weights by about as much. So it leaves the bits of a large weight alone,
and changes most of a small one's. Sorting the changes by the old exponent, which both ends know,
gives runs of like changes, and each run gets codes of its own width and its own Huffman tables.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epaup.codec import narrow
from epaup.codec.buffers import Buffers
from epaup.codec.entropy import Bytes, Streams
from epaup.errors import CorruptError

Words = NDArray[Any]

BLOCK = 1 << 16
"""Words are sorted in blocks, which stay in the cache and whose places fit in 16 bits."""

_KEYS = np.arange(256, dtype=np.uint8)
_KEY_SHIFTS = {1: 0, 2: 7, 4: 23}
_WIDTHS = (0, 2, 4, 8)

_FEWEST_IN_A_RUN = 8192
_SAMPLES = 256
# The shares of a run that may be exceptions, which cost time but hardly any space.
_MOST_CHANGED, _MOST_ESCAPED = 0.2, 0.01


@dataclass(frozen=True)
class Order:
    """All that depends only on the reference, and so can be ready before the step."""

    places: NDArray[np.uint16]
    """For each block, where in it each of its sorted words came from."""
    bounds: NDArray[np.intp]
    """For each block, where each key starts among all the sorted blocks, and where the last ends."""
    is_inverted: bool = False
    """If so, `places` say where each word goes, with which a decoder is faster."""

    def inverted(self) -> "Order":
        ranks = np.empty_like(self.places)
        counting = np.arange(BLOCK, dtype=np.uint16)
        for block, places in self.blocks(Buffers()):
            ranks[block][places] = counting[: len(places)]
        return Order(ranks, self.bounds, not self.is_inverted)

    def arrange(self, words: Words, out: Words, buffers: Buffers, *, undo: bool = False) -> None:
        """Sort words as the reference was sorted, or undo that."""
        for block, places in self.blocks(buffers):
            if undo == self.is_inverted:
                # With "wrap", `take` is fastest, and writes straight to `out`.
                words[block].take(places, out=out[block], mode="wrap")
            else:
                out[block][places] = words[block]

    def spans(self, first: int, last: int) -> list[slice]:
        """Where each sorted block has the words with these keys."""
        starts, ends = self.bounds[:, first].tolist(), self.bounds[:, last + 1].tolist()
        return list(map(slice, starts, ends))

    def blocks(self, buffers: Buffers) -> Iterator[tuple[slice, NDArray[np.intp]]]:
        for start in range(0, len(self.places), BLOCK):
            block = slice(start, min(start + BLOCK, len(self.places)))
            places = buffers.take("places", block.stop - start, np.intp)
            places[:] = self.places[block]
            yield block, places


class _Run(NamedTuple):
    last_key: int
    low_bytes: int
    """How many of each word's bytes are stored as planes. The rest are its top."""
    bits: int
    """Of the code for each top. With none, only the tops that changed are stored."""


def sort(reference: Words, buffers: Buffers | None = None) -> Order:
    """A float's key is the eight bits after its sign, which begin with its exponent."""
    shift = _KEY_SHIFTS[reference.itemsize]
    if buffers:
        places = buffers.take("order", len(reference), np.uint16)
    else:
        places = np.empty(len(reference), np.uint16)
    starts = range(0, len(reference), BLOCK)
    bounds = np.empty((len(starts), 257), np.intp)
    for start, row in zip(starts, bounds, strict=True):
        keys = (reference[start : start + BLOCK] >> shift).astype(np.uint8)
        places[start : start + BLOCK] = order = keys.argsort(kind="stable")
        row[:-1] = start + keys.searchsorted(_KEYS, sorter=order)
        row[-1] = start + len(keys)
    return Order(places, bounds)


def split(changes: Words, order: Order, keys_in_exponent: int, buffers: Buffers) -> list[Bytes]:
    """The streams for the words less their reference, which are overwritten."""
    ordered = buffers.take("ordered", len(changes), changes.dtype)
    order.arrange(changes, ordered, buffers)
    space = buffers.take("planes", changes.nbytes)
    runs: list[_Run] = []
    streams: list[Bytes] = []
    for first, last, count in _cut_runs(order, keys_in_exponent):
        words = np.concatenate([ordered[s] for s in order.spans(first, last)], out=changes[:count])
        run = _Run(last, *_choose_widths(words))
        runs.append(run)
        if run.bits:
            streams += _split_dense(words, run, space, buffers)
        else:
            streams += _split_sparse(words, buffers)
        space = space[words.nbytes :]
    table = np.array(runs, np.uint8).reshape(-1)
    return [np.array([len(runs) - 1], np.uint8), table, *streams]


def join(streams: Streams, order: Order, changes: Words, buffers: Buffers) -> None:
    """Fill `changes` with what `split` was given."""
    ordered = buffers.take("ordered", len(changes), changes.dtype)
    first = 0
    for run in _read_runs(streams, changes.itemsize):
        spans = order.spans(first, run.last_key)
        words = changes[: sum(span.stop - span.start for span in spans)]
        if run.bits:
            _join_dense(streams, words, run, buffers)
        else:
            _join_sparse(streams, words)
        for span in spans:
            ordered[span] = words[: span.stop - span.start]
            words = words[span.stop - span.start :]
        first = run.last_key + 1
    order.arrange(ordered, changes, buffers, undo=True)


def _cut_runs(order: Order, keys_in_exponent: int) -> Iterator[tuple[int, int, int]]:
    """Each run's first key, last key and size. A rare exponent joins its neighbours."""
    below = (order.bounds - order.bounds[:, :1]).sum(axis=0).tolist()
    first = 0
    for end in range(keys_in_exponent, 256, keys_in_exponent):
        count = below[end] - below[first]
        if count >= _FEWEST_IN_A_RUN and below[256] - below[end] >= _FEWEST_IN_A_RUN:
            yield first, end - 1, count
            first = end
    yield first, 255, below[256] - below[first]


def _choose_widths(changes: Words) -> tuple[int, int]:
    """The fewest low bytes, and then the fewest bits, that leave few exceptions."""
    some = changes[:: len(changes) // _SAMPLES | 1].view(f"<i{changes.itemsize}")
    sizes = np.abs(some).view(changes.dtype)
    sizes.sort()
    if not sizes[int((1 - _MOST_CHANGED) * len(sizes))]:
        return 0, 0
    large = int(sizes[int((1 - _MOST_ESCAPED) * len(sizes))])
    for low_bytes in range(changes.itemsize):
        for bits in _WIDTHS[1:]:
            if large / 256**low_bytes <= (1 << bits - 1) - 1:
                return low_bytes, bits
    return changes.itemsize - 1, 8


def _split_dense(words: Words, run: _Run, space: Bytes, buffers: Buffers) -> list[Bytes]:
    """A code for each top, the tops that no code stands for, and the planes of the low bytes."""
    count, top_bytes = len(words), words.itemsize - run.low_bytes
    words += words.dtype.type(_bias(run))
    codes, *low_planes = space[: (run.low_bytes + 1) * count].reshape(-1, count)
    for plane in reversed(low_planes):
        np.copyto(plane, words, casting="unsafe")
        words >>= 8
    np.copyto(codes, words, casting="unsafe")
    if run.bits == 8 * top_bytes:
        return [codes, *low_planes]
    escape = (1 << run.bits) - 1
    places = narrow.find_at_least(words, escape, buffers)
    codes[places] = escape
    escaped = words.take(places) + words.dtype.type(_middle(top_bytes))
    return [narrow.fold(codes, run.bits), *_planes(escaped, top_bytes), *low_planes]


def _join_dense(streams: Streams, words: Words, run: _Run, buffers: Buffers) -> None:
    top_bytes = words.itemsize - run.low_bytes
    codes = buffers.take("planes", len(words))
    narrow.unfold(streams, codes, run.bits)
    words[:] = codes
    if run.bits < 8 * top_bytes:
        places = narrow.find_at_least(codes, (1 << run.bits) - 1, buffers)
        escaped = streams.take_planes(len(places), top_bytes, words.dtype)
        words[places] = escaped - words.dtype.type(_middle(top_bytes))
    streams.append_planes(words, run.low_bytes, buffers)
    words -= words.dtype.type(_bias(run))


def _split_sparse(words: Words, buffers: Buffers) -> list[Bytes]:
    """Where the changes are, their signs, and their sizes less one, which are nearly all zero."""
    places = narrow.find_at_least(words, 1, buffers)
    changes = words.take(places).view(f"<i{words.itemsize}")
    return [
        *narrow.split_places(places),
        np.packbits(changes < 0),
        *_planes(np.abs(changes) - 1, words.itemsize),
    ]


def _join_sparse(streams: Streams, words: Words) -> None:
    places = narrow.join_places(streams, len(words))
    is_negative = np.unpackbits(streams.take(-(-len(places) // 8)), count=len(places))
    changes = streams.take_planes(len(places), words.itemsize, words.dtype)
    changes += 1
    changes *= 1 - 2 * is_negative.astype(words.dtype)
    words[:] = 0
    words[places] = changes


def _bias(run: _Run) -> int:
    """Added to a change, so that a small one is in the middle of its code and of each low byte."""
    return ((1 << run.bits - 1) - 1 << 8 * run.low_bytes) + _middle(run.low_bytes)


def _middle(size: int) -> int:
    """128 in each byte. With that added, small numbers of either sign differ only in the last."""
    return int.from_bytes([128] * size)


def _planes(words: Words, size: int) -> list[Bytes]:
    """The lowest `size` bytes of each word, the most significant first."""
    return list(words.view(np.uint8).reshape(-1, words.itemsize).T[size - 1 :: -1])


def _read_runs(streams: Streams, width: int) -> list[_Run]:
    table = streams.take(3 * (streams.take_byte() + 1))
    runs = [_Run(*line) for line in table.reshape(-1, 3).tolist()]
    keys = [run.last_key for run in runs]
    if keys != sorted({*keys, 255}):
        raise CorruptError("a frame's runs do not cover every exponent once")
    for _, low_bytes, bits in runs:
        if bits not in _WIDTHS or low_bytes >= (width if bits else 1):
            raise CorruptError("a frame has codes of an unknown width")
    return runs
