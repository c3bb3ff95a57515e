"""A summary of an adapter's values, made in one pass, by which a sudden change is noticed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epaup.formats.dtypes import DTYPES
from epaup.formats.safetensors import Layout
from epaup.lora import Module

_SAMPLED = 256
_BLOCK = 1 << 18  # Values. A block stays in the cache for its second reading.


class Span(NamedTuple):
    """Neighbouring tensors of one dtype, as bytes of their file."""

    dtype: str
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class Values:
    peak: float
    """The largest magnitude. It is finite only if every value is."""
    sample: NDArray[np.float64]

    def jumped_from(self, earlier: "Values") -> bool:
        """Whether they differ by more than training steps make them."""
        if self.peak > 2 * earlier.peak:
            return True
        moved = np.linalg.norm(self.sample - earlier.sample)
        return bool(moved > np.linalg.norm(earlier.sample) / 2)


def factor_spans(layout: Layout, modules: Sequence[Module]) -> list[Span]:
    keys = {key for module in modules for key in (module.a, module.b)}
    spans: list[Span] = []
    for entry in layout.tensors.values():
        if entry.name not in keys or not entry.is_float:
            continue
        if spans and (spans[-1].dtype, spans[-1].end) == (entry.dtype, entry.start):
            spans[-1] = spans[-1]._replace(end=entry.end)
        else:
            spans.append(Span(entry.dtype, entry.start, entry.end))
    return spans


def summarise(weights: Path, spans: Sequence[Span]) -> Values:
    if not spans:
        return Values(0.0, np.zeros(_SAMPLED))
    data = np.asarray(np.memmap(weights, np.uint8, "r"))
    arrays = [data[span.start : span.end].view(DTYPES[span.dtype]) for span in spans]
    longest = max(arrays, key=len)
    places = np.linspace(0, len(longest) - 1, _SAMPLED).astype(np.intp)
    with np.errstate(invalid="ignore"):
        sample = longest[places].astype(np.float64)
    return Values(max(_peak(array) for array in arrays), sample)


def _peak(values: NDArray[Any]) -> float:
    """Without its sign, a float's bits sort as its magnitude, with infinity and NaN on top.

    Read as signed, the largest word is the largest positive value. Read as unsigned, it is the
    most negative one. That is many times faster than arithmetic on 16-bit floats.
    """
    signed = values.view(f"<i{values.itemsize}")
    unsigned = values.view(f"<u{values.itemsize}")
    magnitude_bits = (1 << (8 * values.itemsize - 1)) - 1
    largest = 0
    for start in range(0, len(values), _BLOCK):
        block = slice(start, start + _BLOCK)
        largest = max(
            largest, int(signed[block].max()), int(unsigned[block].max()) & magnitude_bits
        )
    peak = float(np.array([largest], unsigned.dtype).view(values.dtype)[0])
    return math.inf if math.isnan(peak) else peak
