"""The next version on the last one's grid, so that few of its codes change.

A fresh SVD would turn the factors and change every code. Instead the new update is expressed
in the last release's own components. Each version is rounded from the new update itself, and
measured against it, so error never builds up.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from epaup import lora
from epaup.codec.grid import Grid, find_grid, steps
from epaup.formats.dtypes import widen
from epaup.formats.safetensors import read_layout, read_tensors
from epaup.lora import CONFIG, WEIGHTS
from epaup_tx.linalg.products import gram, mix
from epaup_tx.linalg.svd import Array
from epaup_tx.read.adapter import FileData
from epaup_tx.read.files import BUDGET_KEY, snapshot
from epaup_tx.reduce.draft import Draft, Factors, Replace
from epaup_tx.reduce.original import SOURCE_KEY, Original
from epaup_tx.reduce.plan import Plan, shrinkage
from epaup_tx.reduce.updates import Update, exponents_of, updates_of

# A code moves only once its value is this far from it, so that none flickers at a boundary.
_HOLD = 0.6
# After steps are halved, the loss is this share of the bound, which lasts for many versions.
_HEADROOM = 0.85
# A fresh grid is better once changes cost this share of it, or the old one is needlessly fine.
_COSTLY, _TOO_FINE = 0.7, 0.35


class _OffGridError(Exception):
    """A factor of the last release was rounded too finely to travel as codes."""


class Tracker:
    """The last release's updates, which pair off with the original's."""

    def __init__(
        self, original: Original, last: list[Update], grids: Mapping[str, Grid], same_source: bool
    ) -> None:
        self._original, self._last, self._grids = original, last, grids
        self._rank = len(last[0].a)
        self.same_source = same_source
        self._bits = np.zeros(len(last))
        self._noise = np.zeros((len(last), 2, self._rank))
        self._halvings = np.zeros(self._noise.shape, np.int8)

    @staticmethod
    def after(
        previous: Mapping[str, FileData], grids: Mapping[str, Grid], original: Original
    ) -> "Tracker | None":
        """None unless the last release has the same layers, rounded under the same budget."""
        if WEIGHTS not in previous:
            return None
        layout = read_layout(previous[WEIGHTS])
        metadata = original.metadata
        if layout.metadata.get(BUDGET_KEY) != metadata[BUDGET_KEY]:
            return None
        config = lora.read_config(bytes(snapshot(previous[CONFIG])))
        found = {module.a: module for module in lora.modules(config, layout.tensors)}
        if found.keys() != {module.a for module in original.modules}:
            return None
        modules = [found[module.a] for module in original.modules]
        last = updates_of(modules, read_tensors(previous[WEIGHTS]))
        if not _pair_off(original, last):
            return None
        return Tracker(
            original, last, grids, layout.metadata.get(SOURCE_KEY) == metadata[SOURCE_KEY]
        )

    def unchanged(self) -> Draft | None:
        return self._draft(lambda index, a, b: self._held(index, a.dtype), "comparing")

    def follow(self, bound: float, fresh: Plan) -> Draft | None:
        """A draft whose loss is within `bound`, unless the fresh plan would serve better."""
        for _ in range(3):
            draft = self._draft(self._moved, "following the last version")
            costly = self._bits.sum() / 8 > _COSTLY * fresh.size
            if draft is None or costly or draft.loss < _TOO_FINE * fresh.loss:
                return None
            if draft.loss <= bound:
                return draft
            if not self._refine(draft.loss - _HEADROOM * bound):
                return None
        return None

    def _draft(self, replace: Replace, task: str) -> Draft | None:
        try:
            return Draft(self._original, self._rank, replace, task, self._original.metadata)
        except _OffGridError:
            return None

    def _held(self, index: int, dtype: Any) -> Factors:
        """The last release's codes, doubled wherever a step has since been halved."""
        last = self._last[index]
        codes = []
        exponents = []
        for axis, factor in enumerate((last.a, last.b)):
            halvings = self._halvings[index, axis]
            grid = self._grids.get((last.module.a, last.module.b)[axis])
            kept = exponents_of(grid, last.module, last.expert) if grid else None
            whole_numbers, found = _codes_of(factor, kept, dtype)
            codes.append(whole_numbers)
            exponents.append(found - halvings)
            if halvings.any():
                codes[-1] *= steps(halvings)
        return Factors(codes[0], codes[1], np.array(exponents))

    def _moved(self, index: int, a: Array, b: Array) -> Factors:
        """The last release's codes, moved toward the new update where they are too far from it."""
        original = self._original
        held = self._held(index, a.dtype)
        assert held.exponents is not None
        step = 2.0 ** held.exponents[:, :, None].astype(float)
        ratio = original.targets[index].scale / original.scale
        gram_a = original.spectra[index].gram_a
        # Least squares, twice: the A that suits the last B, then the B that suits that A.
        last_gram = gram(held.b, held.b) * step[1] * step[1].T
        to_a = _solve(last_gram, gram(held.b, b) * step[1]) * ratio
        new_gram = to_a @ gram_a @ to_a.T
        to_b = _solve(new_gram, to_a @ gram_a) * ratio
        norms = np.sqrt(np.maximum([np.diag(new_gram), np.diag(last_gram)], 0))[:, :, None]
        lengths = np.array([a.shape[1], b.shape[1]])[:, None, None]
        spread = norms / (step * np.sqrt(lengths))
        gains = shrinkage(spread) / step
        self._bits[index] = _move_codes(held.a, mix(to_a * gains[0], a))
        self._bits[index] += _move_codes(held.b, mix(to_b * gains[1], b))
        noise = (step * norms[::-1] * original.scale)[:, :, 0] ** 2 / 12
        can_halve = (spread[:, :, 0] > 1) & (held.exponents > original.finest_exponent(index))
        self._noise[index] = np.where(can_halve, noise, 0)
        return held

    def _refine(self, excess: float) -> bool:
        """Halve the noisiest steps until the loss should fall by `excess`: a bit a value, once."""
        lengths = np.array([(u.module.inputs, u.module.outputs) for u in self._last])[:, :, None]
        order = np.argsort(-self._noise, axis=None)
        saved = np.cumsum((0.75 * self._noise * lengths).reshape(-1)[order])
        count = int(np.searchsorted(saved, excess * self._original.energy)) + 1
        if count > len(order) or not saved[-1] > 0:
            return False
        self._halvings.reshape(-1)[order[:count]] += 1
        return True


def _codes_of(factor: Array, exponents: Array | None, dtype: Any) -> tuple[Array, Array]:
    """A factor's codes and their exponents, which have to be found unless they were kept."""
    if exponents is not None:
        return np.multiply(widen(factor, dtype), steps(-exponents), order="C"), exponents
    found = find_grid(factor, 0)
    if found is None:
        raise _OffGridError
    return found[1].astype(dtype), found[0].exponents


def _pair_off(original: Original, last: list[Update]) -> bool:
    """Whether the last release's updates are stored as the new ones would be."""
    rank = len(last[0].a)
    if rank > original.max_rank or len(last) != len(original.originals):
        return False
    return all(
        old.a.shape == (rank, new.module.inputs)
        and old.b.shape == (rank, new.module.outputs)
        and old.a.dtype == original.dtype(new)
        and old.scale == original.scale
        for old, new in zip(last, original.originals, strict=True)
    )


def _move_codes(codes: Array, wanted: Array) -> float:
    """Change the codes in place, and return the bits that sending the changes will take."""
    distance = np.subtract(wanted, codes, out=wanted)
    moves = np.rint(distance)
    moves *= np.abs(distance, out=distance) > _HOLD
    codes += moves
    return codes.size * _bits_per_change(float(np.abs(moves, out=moves).mean()))


def _solve(matrix: Array, right: Array) -> Array:
    """matrix⁺ @ right for a Gram matrix. Components that are zero stay zero."""
    norms = np.sqrt(np.maximum(np.diag(matrix), 0))
    inverse = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)[:, None]
    unit = matrix * inverse * inverse.T
    unit[~np.isfinite(unit)] = 0
    unit.flat[:: len(unit) + 1] += 1e-9
    return np.asarray(inverse * np.linalg.solve(unit, inverse * right))


def _bits_per_change(mean: float) -> float:
    """The entropy of a signed, geometric change of this mean size."""
    if not mean > 0:
        return 0.0
    return float((1 + mean) * np.log2(1 + mean) - mean * np.log2(mean) + mean / (1 + mean))
