"""How finely to round each singular vector, and what that will cost in error and in bytes.

An error in u or v reaches ΔW multiplied by s. So s u and s v are all rounded with one step δ,
across all layers: strong components get many levels, weak ones few, and the weakest none.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from epaup.codec.grid import MAX_EXPONENT
from epaup_tx.linalg.products import mix
from epaup_tx.linalg.svd import Array
from epaup_tx.reduce.draft import Draft, Factors
from epaup_tx.reduce.original import Original

AIM = 0.97
"""The share of the room under a bound that a plan should use."""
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

    def __init__(self, original: Original, weights: Sequence[float] = ()) -> None:
        """If `original` is a sample, `weights` says how many updates each of its own stands for."""
        self._original = original
        values = [spectrum.values[: original.max_rank] for spectrum in original.spectra]
        counts = [len(v) for v in values]
        starts = itertools.accumulate(counts, initial=0)
        self._spans = [slice(start, end) for start, end in itertools.pairwise(starts)]
        self._values = np.concatenate(values)
        sides = [(u.module.inputs, u.module.outputs) for u in original.originals]
        self._lengths = np.repeat(sides, counts, axis=0).T
        self._finest = np.repeat([original.finest_exponent(i) for i in range(len(counts))], counts)
        self._weights = np.repeat(_relative(original, weights), counts)
        self._lost = max(0.0, original.energy - float((self._weights * self._values**2).sum()))
        top = math.log(self._values.max(initial=0) or 1)
        self._range = (top - 20, top + 2)

    def plan(self, log_step: float) -> Plan:
        step, values = math.exp(log_step), self._values
        # With U = u √s and V = v √s, both want the step δ / √s. Each gets a power of two.
        scaled = values / abs(self._original.scale)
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
        errors = np.where(kept, errors, values**2) * self._weights
        loss = self._original.loss(self._lost + float(errors.sum()))
        gains = gain * shrinkage(spread)
        return Plan(kept, exponents.astype(np.int8), gains, loss, float(bits[kept].sum()) / 8)

    @property
    def least_loss(self) -> float:
        return self._original.loss(self._lost)

    def within(self, measure: str, limit: float) -> Plan:
        """The smallest plan whose "loss", or the most exact whose "size", is at most `limit`."""
        finest, coarsest = self._range
        good, bad = (finest, coarsest) if measure == "loss" else (coarsest, finest)
        for _ in range(_HALVINGS):
            middle = (good + bad) / 2
            if getattr(self.plan(middle), measure) <= limit:
                good = middle
            else:
                bad = middle
        return self.plan(good)

    def draft(self, plan: Plan) -> Draft:
        needed = max(int(plan.kept[span].sum()) for span in self._spans)
        # Engines size their buffers in powers of two, and zeros cost nothing on the wire.
        padded = max(_ENGINE_RANK, 1 << (needed - 1).bit_length())
        rank = min(self._original.max_rank, padded)
        replace = functools.partial(self.rounded, plan)
        return Draft(self._original, rank, replace, "quantising", self._original.metadata)

    def rounded(self, plan: Plan, index: int, a: Array, b: Array) -> Factors:
        span = self._spans[index]
        spectrum = self._original.spectra[index]
        kept = np.flatnonzero(plan.kept[span])
        gain_a, gain_b = plan.gains[:, span][:, kept, None]
        sign = math.copysign(1, self._original.scale)
        a = mix(gain_a * spectrum.to_a[kept], a)
        b = mix(gain_b * sign * spectrum.to_b[kept], b)
        return Factors(np.rint(a, out=a), np.rint(b, out=b), plan.exponents[:, span][:, kept])


def _relative(original: Original, weights: Sequence[float]) -> Array:
    """The weights, scaled so that they leave the original's energy as it is."""
    if not weights or not original.energy:
        return np.ones(len(original.spectra))
    energies = [spectrum.energy for spectrum in original.original_spectra]
    return np.asarray(np.array(weights) * original.energy / np.dot(weights, energies))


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
