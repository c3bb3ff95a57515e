"""A replacement for every update, rounded as it would be stored, and measured."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from epaup.codec.grid import MAX_CODE, Grid, put_exact, steps
from epaup.formats.safetensors import read_tensors
from epaup_tx.linalg.svd import Array
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.files import config_bytes
from epaup_tx.reduce.original import Original
from epaup_tx.reduce.updates import (
    Update,
    exponents_of,
    factor_views,
    for_each_update,
    squared_error,
)

_LARGEST_EXACT_CODE = 256  # In bfloat16.


class Factors(NamedTuple):
    """One update's replacement. With exponents, the rows are codes, to be multiplied by 2 ** e."""

    a: Array
    b: Array
    exponents: Array | None = None
    """A row for a, and one for b."""


Replace = Callable[[int, Array, Array], Factors]
"""From an update's index and its factors a and b, to its replacement."""


class Draft:
    """All updates have one rank, since every engine reads that the same way."""

    def __init__(
        self,
        original: Original,
        rank: int,
        replace: Replace,
        task: str,
        metadata: Mapping[str, str],
    ) -> None:
        self.rank = rank
        self._original = original
        self._replace = replace
        self._grids: dict[str, Grid] = {}
        self._off_grid: set[str] = set()
        self._weights = self._make_room(metadata)
        self._arrays = read_tensors(self._weights)
        errors = for_each_update(self._fill, original.originals, task, original.progress)
        self.loss = original.loss(sum(errors))
        """The squared relative error, against the adapter as it was given."""

    def adapter(self, changes: list[str]) -> Adapter:
        alpha = self._original.scale * self.rank
        config = {
            **self._original.config,
            "r": self.rank,
            "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
            "rank_pattern": {},
            "alpha_pattern": {},
            "use_rslora": False,
            # Loading then draws nothing from the base, and any rank is allowed.
            "init_lora_weights": True,
        }
        text = config_bytes(config)
        adapter = self._original.replaced(self._weights, self.loss, text, changes)
        grids = {key: grid for key, grid in self._grids.items() if key not in self._off_grid}
        return dataclasses.replace(adapter, grids=grids)

    def _make_room(self, metadata: Mapping[str, str]) -> memoryview:
        original = self._original
        first_experts = [update for update in original.originals if update.expert == 0]
        factors = {}
        for update in first_experts:
            module = update.module
            width = self.rank * module.experts
            for axis, key in enumerate((module.a, module.b)):
                shape = list(original.layout.tensors[key].shape)
                shape[axis] = width
                factors[key] = (original.dtype(update), tuple(shape))
                self._grids[key] = Grid(np.zeros(width, np.int8), axis)
        return original.blank_weights(factors, metadata)

    def _fill(self, index: int) -> float:
        """Store one update's replacement, and return its squared error."""
        original = self._original
        update = original.originals[index]
        target = original.targets[index]
        module, expert = update.module, update.expert
        old = update.factors(original.work)
        wanted = old if target is update else target.factors(original.work)
        new = self._replace(index, *wanted)
        place_a, place_b = factor_views(
            module, expert, self._arrays[module.a], self._arrays[module.b]
        )
        if new.exponents is None:
            a = self._store_floats(module.a, place_a, new.a)
            b = self._store_floats(module.b, place_b, new.b)
        else:
            rows_a = exponents_of(self._grids[module.a], module, expert)
            rows_b = exponents_of(self._grids[module.b], module, expert)
            rows_a[: len(new.a)], rows_b[: len(new.b)] = new.exponents
            a = self._store_codes(module.a, place_a, new.a, new.exponents[0])
            b = self._store_codes(module.b, place_b, new.b, new.exponents[1])
        stored = Update(module, expert, a, b, original.scale)
        return squared_error(original.original_spectra[index].energy, old, stored, update.scale)

    def _store_floats(self, key: str, place: Array, values: Array) -> Array:
        self._off_grid.add(key)
        rounded = values.astype(place.dtype, copy=False)
        put_exact(place[: len(values)], rounded)
        return rounded

    def _store_codes(self, key: str, place: Array, codes: Array, exponents: Array) -> Array:
        largest = max(codes.max(initial=0), -codes.min(initial=0))
        if math.isnan(largest) or largest > MAX_CODE // 2:
            self._off_grid.add(key)
        values = np.multiply(codes, steps(exponents), out=codes)
        values += 0.0  # A code has no -0.0.
        # Small codes need no rounding, though they may overflow float16.
        if largest > _LARGEST_EXACT_CODE or place.dtype == np.float16:
            values = values.astype(place.dtype, copy=False)
        put_exact(place[: len(values)], values)
        return np.asarray(values)
