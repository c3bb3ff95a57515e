"""The adapter being reduced: its updates, and how a replacement is measured and written."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from epaup import lora
from epaup.codec.grid import GRID_DTYPES, MAX_CODE, MAX_EXPONENT, Grid, put_exact, steps
from epaup.errors import InputError
from epaup.formats.dtypes import CODES, DTYPES
from epaup.formats.safetensors import read_layout, read_tensors, write_tensors
from epaup.lora import CONFIG, WEIGHTS
from epaup.system.blas import one_blas_thread
from epaup.system.progress import Progress
from epaup_tx.linalg.svd import Array
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.files import BUDGET_KEY, config_bytes, snapshot
from epaup_tx.reduce.budget import Budget
from epaup_tx.reduce.updates import (
    Spectrum,
    Update,
    each,
    factor_views,
    refuse_non_finite,
    spectrum,
    squared_error,
    updates_of,
    why_not_factored,
)

SOURCE_KEY = "epaup.source"
# float32 halves the work. It is used where that matters and its rounding is far under the bound.
_FAST_VALUES, _FAST_SHARE = 1 << 22, 0.03
_ROUNDING = 8  # Of a sum of Gram products, in units of the dtype's epsilon.


class Factors(NamedTuple):
    """One update's replacement. With exponents, the rows are codes, to be multiplied by 2 ** e."""

    a: Array
    b: Array
    exponents: Array | None = None
    """A row for a, and one for b."""


Replace = Callable[[int, Array, Array], Factors]
"""From an update's index and its factors a and b, to its replacement."""


@dataclass(frozen=True)
class Draft:
    """A replacement for every update, as it would be stored."""

    arrays: dict[str, Array]
    grids: dict[str, Grid]
    rank: int
    loss: float
    """Its squared relative error, against the adapter as it was given."""


class Original:
    """`originals` are what errors are measured against. `targets` are those, once projected."""

    def __init__(self, adapter: Adapter, budget: Budget, progress: Progress) -> None:
        self.adapter, self.budget, self.progress = adapter, budget, progress
        why, text, weights = "it is not a PEFT adapter", b"", b""
        if CONFIG in adapter.files:
            text, weights = snapshot(adapter.files[CONFIG]), snapshot(adapter.files[WEIGHTS])
            self.config, self.layout = lora.read_config(text), read_layout(weights)
            why = why_not_factored(self.config, self.layout.tensors)
        if why:
            raise InputError(
                f"this adapter cannot be factored exactly: {why}",
                "publish it with no --project, --rank, --max-error, --max-size or --dtype",
            )
        self._files = (text, weights)
        self.notes: list[str] = []
        self.modules = lora.modules(self.config, self.layout.tensors)
        arrays = read_tensors(weights)
        self.others = {key: arrays[key] for key in lora.other_tensors(self.layout.tensors)}
        self.originals = updates_of(self.modules, arrays)
        # A bias is multiplied by the scale too, so there the scale must stay.
        self.scale = self.modules[0].scale if self.config.get("lora_bias") else 1.0
        self.full_rank = max(module.rank for module in self.modules)
        self.max_rank = min(self.full_rank, int(budget.rank or self.full_rank))
        self._measure_originals()
        self.targets, self.spectra = self.originals, self._spectra
        if budget.project:
            self.targets = self._projected(budget.project)
            self.spectra = self._finite(self.targets, self._spectra_of(self.targets))

    @property
    def metadata(self) -> dict[str, str]:
        """Tells a later publish what these codes were made from, and under which budget."""
        digest = xxhash.xxh3_128(self._files[1])
        digest.update(repr([(m.name, m.scale) for m in self.modules]).encode())
        return {BUDGET_KEY: repr(dataclasses.astuple(self.budget)), SOURCE_KEY: digest.hexdigest()}

    def loss(self, squared: float) -> float:
        """Squared relative error, with what the adapter had lost before, which is orthogonal."""
        before, energy = self.adapter.error**2, self.energy
        share = squared / energy if energy else (math.inf if squared else 0.0)
        return before + (1 - before) * max(share, 0.0) if math.isfinite(share) else math.inf

    @property
    def doubt(self) -> float:
        """How far off a measured loss may be."""
        gross = sum(s.gross for s in self._spectra)
        if not self.energy:
            return math.inf if gross else 0.0
        return float(_ROUNDING * np.finfo(self.work).eps * gross / self.energy)

    def dtype(self, update: Update) -> np.dtype[Any]:
        asked = self.budget.dtype
        code = CODES[asked] if asked else self.layout.tensors[update.module.a].dtype
        return DTYPES[code if code in GRID_DTYPES else "F32"]

    def finest_exponent(self, index: int) -> int:
        return -24 if self.dtype(self.originals[index]) == np.float16 else -MAX_EXPONENT

    def draft(self, rank: int, replace: Replace, task: str) -> Draft:
        """Replace every update, at one rank for all, which every engine reads the same way."""
        arrays, grids = {}, {}
        for update in self.originals:
            if not update.expert:
                module, dtype = update.module, self.dtype(update)
                a, b = self.layout.tensors[module.a].shape, self.layout.tensors[module.b].shape
                width = rank * module.experts
                arrays[module.a] = np.zeros((width, *a[1:]), dtype)
                arrays[module.b] = np.zeros((b[0], width, *b[2:]), dtype)
                grids[module.a] = Grid(np.zeros(width, np.int8), axis=0)
                grids[module.b] = Grid(np.zeros(width, np.int8), axis=1)
        off_grid: set[str] = set()

        def store(index: int) -> float:
            original, target = self.originals[index], self.targets[index]
            module, expert = original.module, original.expert
            old = original.factors(self.work)
            new = replace(index, *(old if target is original else target.factors(self.work)))
            places = factor_views(module, expert, arrays[module.a], arrays[module.b])
            rows = (slice(expert * rank, None), slice(expert, None, module.experts))
            stored = []
            for side, key in enumerate((module.a, module.b)):
                values, place, largest = (new.a, new.b)[side], places[side], math.inf
                if new.exponents is not None:
                    largest = max(values.max(initial=0), -values.min(initial=0))
                    values *= steps(new.exponents[side])
                    values += 0.0  # A code has no -0.0.
                    grids[key].exponents[rows[side]][: len(values)] = new.exponents[side]
                if not largest <= MAX_CODE // 2:
                    off_grid.add(key)
                # Small codes need no rounding, though they may overflow float16.
                if largest > 256 or place.dtype == np.float16:
                    values = values.astype(place.dtype, copy=False)
                put_exact(place[: len(values)], values)
                stored.append(values)
            replacement = Update(module, expert, stored[0], stored[1], self.scale)
            return squared_error(self._spectra[index].energy, old, replacement, original.scale)

        loss = self.loss(sum(each(store, self.originals, task, self.progress)))
        return Draft(arrays, {k: g for k, g in grids.items() if k not in off_grid}, rank, loss)

    def cast(self) -> Adapter:
        """The same factors and config in the budget's dtype."""
        arrays = read_tensors(self._files[1])
        keys = [key for module in self.modules for key in (module.a, module.b)]
        dtype = self.dtype(self.originals[0])
        if not self.budget.dtype or all(arrays[key].dtype == dtype for key in keys):
            return self.adapter
        with np.errstate(over="ignore"):
            cast = {key: arrays[key].astype(dtype) for key in keys}
        new = updates_of(self.modules, cast)

        def measure(index: int) -> float:
            old, energy = self.originals[index], self._spectra[index].energy
            return squared_error(energy, old.factors(np.float64), new[index], old.scale)

        loss = self.loss(sum(each(measure, new, "casting", self.progress)))
        return self._adapter(Draft(cast, {}, self.full_rank, loss), self._files[0], {}, [])

    def finish(self, draft: Draft, changes: list[str], metadata: dict[str, str]) -> Adapter:
        alpha = self.scale * draft.rank
        config = {
            **self.config,
            "r": draft.rank,
            "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
            "rank_pattern": {},
            "alpha_pattern": {},
            "use_rslora": False,
            # Loading then draws nothing from the base, and any rank is allowed.
            "init_lora_weights": True,
        }
        return self._adapter(draft, config_bytes(config), metadata, changes)

    def _adapter(
        self, draft: Draft, config: bytes, metadata: dict[str, str], changes: list[str]
    ) -> Adapter:
        if not math.isfinite(draft.loss):
            raise InputError(
                f"the adapter's values do not fit in {self.budget.dtype or 'their dtype'}",
                "use --dtype float32",
            )
        if self.budget.dtype:
            changes = [*changes, f"stored A and B as {self.budget.dtype}"]
        if self.others:
            changes = [*changes, f"kept {len(self.others)} other tensors exactly"]
        if self.config.get("use_dora"):
            changes = [*changes, "the error is that of B A, before DoRA rescales its rows"]
        weights = write_tensors({**self.others, **draft.arrays}, metadata)
        return dataclasses.replace(
            self.adapter,
            files={**self.adapter.files, CONFIG: config, WEIGHTS: weights},
            error=math.sqrt(draft.loss),
            changes=(*self.adapter.changes, *changes, *self.notes),
            grids=draft.grids,
            expansions={k: e for k, e in self.adapter.expansions.items() if k in self.others},
        )

    def _measure_originals(self) -> None:
        bound = (self.budget.max_error or 0) ** 2
        large = sum(u.a.size + u.b.size for u in self.originals) > _FAST_VALUES
        self.work: Any = np.float32
        if large and _ROUNDING * np.finfo(np.float32).eps < _FAST_SHARE * bound:
            self._spectra = [s for s in self._spectra_of(self.originals) if s]
            self.energy = sum(s.energy for s in self._spectra)
            whole = len(self._spectra) == len(self.originals)
            if whole and 1e-12 < self.energy < 1e12 and self.doubt < _FAST_SHARE * bound:
                return
        self.work = np.float64
        self._spectra = self._finite(self.originals, self._spectra_of(self.originals))
        self.energy = sum(s.energy for s in self._spectra)

    def _spectra_of(self, updates: list[Update]) -> list[Spectrum | None]:
        return each(lambda i: spectrum(updates[i], self.work), updates, "factoring", self.progress)

    @staticmethod
    def _finite(updates: list[Update], spectra: list[Spectrum | None]) -> list[Spectrum]:
        for update, found in zip(updates, spectra, strict=True):
            if found is None:
                raise refuse_non_finite(update)
        return [found for found in spectra if found]

    def _projected(self, directions: int) -> list[Update]:
        if not self.adapter.base:
            raise InputError("--project needs the base model's embedding", "give --base")
        from epaup_tx.linalg.projection import projector
        from epaup_tx.read.embedding import stored_embedding

        project = projector(stored_embedding(self.adapter.base), directions, self.progress)
        targets = []
        with one_blas_thread():
            for update in self.originals:
                a, b = update.factors(np.float32)
                b, a = project(update.module.name, b.T, a.T)
                targets.append(dataclasses.replace(update, a=a.T, b=b.T))
        return targets
