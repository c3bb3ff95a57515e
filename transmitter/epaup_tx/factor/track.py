"""The next version on the last one's grid, so that few of its codes change.

A fresh SVD would turn the factors and change every code. Instead the new update is expressed
in the last release's own components. Each version is rounded from the new update itself, and
measured against it, so error never builds up.
"""

from pathlib import Path

import numpy as np

from epaup import lora
from epaup.codec.grid import find_grid, steps
from epaup.tensorfile import read_layout, read_tensors
from epaup_tx.adapter import CONFIG, WEIGHTS
from epaup_tx.adapters.files import BUDGET_KEY
from epaup_tx.factor.plan import Plan, shrinkage
from epaup_tx.factor.source import SOURCE_KEY, Draft, Factors, Source
from epaup_tx.factor.updates import Array, Update, each, gram, updates_of

# A code moves only once its value is this far from it, so that none flickers at a boundary.
_HOLD = 0.6
# After steps are halved, the loss is this share of the bound, which lasts for many versions.
_HEADROOM = 0.85
# A fresh grid is better once changes cost this share of it, or the old one is needlessly fine.
_COSTLY, _TOO_FINE = 0.7, 0.35


class Tracker:
    """The last release's updates, which pair off with the source's."""

    def __init__(self, source: Source, last: list[Update], exponents: list[Array], same: bool):
        self._source, self._last, self._exponents = source, last, exponents
        self._rank = len(last[0].a)
        self.same_source = same
        self._bits = np.zeros(len(last))
        self._noise = np.zeros((len(last), 2, self._rank))

    @staticmethod
    def after(previous: Path | None, source: Source, metadata: dict[str, str]) -> "Tracker | None":
        """None unless the last release has the same layers, rounded under the same budget."""
        if previous is None or not (previous / WEIGHTS).is_file():
            return None
        layout = read_layout(previous / WEIGHTS)
        if layout.metadata.get(BUDGET_KEY) != metadata[BUDGET_KEY]:
            return None
        found = {m.a: m for m in lora.modules(lora.read_config(previous / CONFIG), layout.tensors)}
        if found.keys() != {module.a for module in source.modules}:
            return None
        last = updates_of([found[m.a] for m in source.modules], read_tensors(previous / WEIGHTS))
        rank = len(last[0].a)
        expected = [
            ((rank, u.module.inputs), (rank, u.module.outputs), source.dtype(u), source.scale)
            for u in source.originals
        ]
        if rank > source.max_rank or expected != [
            (u.a.shape, u.b.shape, u.a.dtype, u.scale) for u in last
        ]:
            return None
        grids = each(
            lambda i: (find_grid(last[i].a, 0), find_grid(last[i].b, 0)),
            last,
            "reading the last version",
            source.progress,
        )
        exponents = [np.array([a.exponents, b.exponents]) for a, b in grids if a and b]
        if len(exponents) < len(last):
            return None
        return Tracker(source, last, exponents, layout.metadata[SOURCE_KEY] == metadata[SOURCE_KEY])

    def unchanged(self) -> Draft:
        def codes(index: int, a: Array, b: Array) -> Factors:
            first, second = self._exponents[index]
            a, b = self._last[index].factors(a.dtype)
            return Factors(a / steps(first), b / steps(second), (first, second))

        return self._source.draft(self._rank, codes, "comparing")

    def follow(self, bound: float, fresh: Plan) -> Draft | None:
        """A draft whose loss is within `bound`, unless the fresh plan would serve better."""
        for _ in range(3):
            draft = self._source.draft(self._rank, self._moved, "following the last version")
            if self._bits.sum() / 8 > _COSTLY * fresh.size or draft.loss < _TOO_FINE * fresh.loss:
                return None
            if draft.loss <= bound:
                return draft
            if not self._refine(draft.loss - _HEADROOM * bound):
                return None
        return None

    def _moved(self, index: int, a: Array, b: Array) -> Factors:
        source, exponents = self._source, self._exponents[index]
        last = self._last[index].factors(a.dtype)
        ratio, gram_a = source.targets[index].scale / source.scale, source.spectra[index].gram_a
        # Least squares, twice: the A that suits the last B, then the B that suits that A.
        last_gram = gram(last[1], last[1])
        to_a = _solve(last_gram, gram(last[1], b)) * ratio
        new_gram = to_a @ gram_a @ to_a.T
        to_b = _solve(new_gram, to_a @ gram_a) * ratio
        norms = np.sqrt(np.maximum([np.diag(new_gram), np.diag(last_gram)], 0))
        codes, self._bits[index] = [], 0
        for side, (mix, factor) in enumerate(((to_a, a), (to_b, b))):
            step, length = steps(exponents[side]), factor.shape[1]
            spread = norms[side][:, None] / (step * length**0.5)
            wanted = (mix * shrinkage(spread) / step).astype(factor.dtype) @ factor
            held = np.multiply(last[side], 1 / step, order="C")
            wanted -= held
            places = np.flatnonzero(np.abs(wanted) > _HOLD)
            moves = np.rint(wanted.reshape(-1)[places])
            held.reshape(-1)[places] += moves
            codes.append(held)
            self._bits[index] += held.size * _bits_per_change(np.abs(moves).sum() / held.size)
            noise = (step[:, 0] * norms[1 - side] * source.scale) ** 2 / 12
            finer = (spread[:, 0] > 1) & (exponents[side] > source.finest_exponent(index))
            self._noise[index, side] = np.where(finer, noise, 0)
        return Factors(codes[0], codes[1], (exponents[0], exponents[1]))

    def _refine(self, excess: float) -> bool:
        """Halve the noisiest steps until the loss should fall by `excess`: a bit a value, once."""
        lengths = np.array([(u.module.inputs, u.module.outputs) for u in self._last])[:, :, None]
        order = np.argsort(-self._noise, axis=None)
        saved = np.cumsum((0.75 * self._noise * lengths).reshape(-1)[order])
        count = int(np.searchsorted(saved, excess * self._source.energy)) + 1
        if count > len(order) or not saved[-1] > 0:
            return False
        for index, side, row in zip(
            *np.unravel_index(order[:count], self._noise.shape), strict=True
        ):
            self._exponents[index][side, row] -= 1
        return True


def _solve(matrix: Array, right: Array) -> Array:
    """matrix⁺ @ right for a Gram matrix. Components that are zero stay zero."""
    norms = np.sqrt(np.maximum(np.diag(matrix), 0))
    inverse = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)[:, None]
    unit = np.nan_to_num(matrix * inverse * inverse.T) + 1e-9 * np.eye(len(matrix))
    return np.asarray(inverse * np.linalg.solve(unit, inverse * right))


def _bits_per_change(mean: float) -> float:
    """The entropy of a signed, geometric change of this mean size."""
    if not mean > 0:
        return 0.0
    return float((1 + mean) * np.log2(1 + mean) - mean * np.log2(mean) + mean / (1 + mean))
