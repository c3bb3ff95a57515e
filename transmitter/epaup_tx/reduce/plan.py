"""How finely to round each singular vector, and what that will cost in error and in bytes.

An error in u or v reaches ΔW multiplied by s. So s u and s v are all rounded with one step δ,
across all layers: strong components get many levels, weak ones few, and the weakest none.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from epaup.codec.grid import MAX_EXPONENT
from epaup_tx.linalg.svd import Array
from epaup_tx.reduce.original import Draft, Factors, Original

# Rounding noise is δ²/12 a value and falls fourfold with each bit, so a bit is worth this, in δ².
_BIT = 2 * math.log(2) / 12
_HALVINGS = 18
_ENGINE_RANK = 8


@dataclass(frozen=True)
class Plan:
    """For each component of each update, end to end. The arrays have a row for a, and one for b."""

    kept: Array
    exponents: Array
    gains: Array
    """What a unit singular vector is multiplied by before it is rounded."""
    loss: float
    size: float


class Planner:
    """Predicts from the spectra alone, taking each singular vector's entries as Gaussian."""

    def __init__(self, source: Original) -> None:
        self._source = source
        values = [spectrum.values[: source.max_rank] for spectrum in source.spectra]
        counts = [len(v) for v in values]
        self._starts = np.cumsum([0, *counts])
        self._values = np.concatenate(values)
        sides = [(u.module.inputs, u.module.outputs) for u in source.originals]
        self._lengths = np.repeat(sides, counts, axis=0).T
        self._finest = np.repeat([source.finest_exponent(i) for i in range(len(counts))], counts)
        self._lost = max(0.0, source.energy - float(self._values @ self._values))
        top = math.log(self._values.max(initial=0) or 1)
        self._range = (top - 20, top + 2)

    def plan(self, log_step: float) -> Plan:
        step, values = math.exp(log_step), self._values
        # With U = u √s and V = v √s, both want the step δ / √s. Each gets a power of two.
        scaled = values / abs(self._source.scale)
        total = np.rint(np.log2(step**2 * scaled / values**2))
        exponents = np.clip([total // 2, total - total // 2], self._finest, MAX_EXPONENT)
        gain = np.sqrt(scaled * 2.0 ** -exponents.sum(axis=0))
        spread = gain / np.sqrt(self._lengths)
        bias, power, bits = _gaussian(spread)
        # E(1 - x̂y)², written so that it keeps its digits when both are nearly exact.
        errors = values**2 * (
            (1 + power[0]) * power[1] + power[0] - 2 * (bias[0] * bias[1] + bias.sum(0))
        )
        bits = (bits * self._lengths).sum(axis=0)
        kept = errors + _BIT * step**2 * bits < values**2
        loss = self._source.loss(self._lost + float(np.where(kept, errors, values**2).sum()))
        gains = gain * shrinkage(spread)
        return Plan(kept, exponents.astype(np.int8), gains, loss, float(bits[kept].sum()) / 8)

    @property
    def least_loss(self) -> float:
        return self._source.loss(self._lost)

    def within(self, measure: str, aim: float) -> Plan:
        """The smallest plan whose "loss", or the truest whose "size", is at most `aim`."""
        good, bad = self._range if measure == "loss" else self._range[::-1]
        for _ in range(_HALVINGS):
            middle = (good + bad) / 2
            good, bad = (
                (middle, bad) if getattr(self.plan(middle), measure) <= aim else (good, middle)
            )
        return self.plan(good)

    def draft(self, plan: Plan) -> Draft:
        source, sign = self._source, math.copysign(1, self._source.scale)
        spans = [slice(*pair) for pair in zip(self._starts, self._starts[1:], strict=False)]

        def rounded(index: int, a: Array, b: Array) -> Factors:
            span, spectrum = spans[index], source.spectra[index]
            kept = np.flatnonzero(plan.kept[span])
            gains, exponents = plan.gains[:, span][:, kept, None], plan.exponents[:, span][:, kept]
            a = (gains[0] * spectrum.to_a[kept]).astype(a.dtype) @ a
            b = (gains[1] * sign * spectrum.to_b[kept]).astype(b.dtype) @ b
            return Factors(np.rint(a, out=a), np.rint(b, out=b), exponents)

        needed = max(int(plan.kept[span].sum()) for span in spans)
        # Engines size their buffers in powers of two, and zeros cost nothing on the wire.
        rank = min(source.max_rank, max(_ENGINE_RANK, 1 << (needed - 1).bit_length()))
        return source.draft(rank, rounded, "quantising")


def shrinkage(spread: Array) -> Array:
    """Pulling values toward zero before rounding saves more in bits than it adds in error."""
    return np.asarray(spread**2 / (spread**2 + 1 / 12))


def _gaussian(spread: Array) -> tuple[Array, Array, Array]:
    """For x ~ N(0, spread²) and its code c: E[x c] / spread² - 1, E[c²] / spread² - 1, and H(c)."""
    logs, *tables = _table()
    fine = (
        shrinkage(spread) - 1,
        shrinkage(spread) - 1,
        np.log2(spread * math.sqrt(2 * math.pi * math.e)),
    )
    at = np.log(spread)
    bias, power, bits = (
        np.where(at > logs[-1], formula, np.interp(at, logs, table))
        for formula, table in zip(fine, tables, strict=True)
    )
    return bias, power, bits


@functools.cache
def _table() -> tuple[Array, Array, Array, Array]:
    spread = np.geomspace(0.1, 4, 64)[:, None]
    codes = np.arange(-24, 25)
    edges = np.arange(-24.5, 25) / (spread * shrinkage(spread))
    shares = np.diff(np.vectorize(math.erf)(edges / math.sqrt(2))) / 2
    moments = -np.diff(np.exp(-(edges**2) / 2)) / math.sqrt(2 * math.pi)
    bits = -(shares * np.log2(np.maximum(shares, 1e-300))).sum(axis=1)
    spread = spread[:, 0]
    return np.log(spread), moments @ codes / spread - 1, shares @ codes**2 / spread**2 - 1, bits
