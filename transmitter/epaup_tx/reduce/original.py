"""The adapter that is being reduced: its updates, their spectra, and how a loss is measured."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from epaup import lora
from epaup.codec.grid import GRID_DTYPES, MAX_EXPONENT
from epaup.errors import InputError
from epaup.formats.dtypes import CODES, DTYPES
from epaup.formats.safetensors import Shape, read_layout, read_tensors, write_header
from epaup.lora import CONFIG, WEIGHTS
from epaup.system.progress import Progress
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.files import BUDGET_KEY, snapshot
from epaup_tx.reduce.budget import Budget
from epaup_tx.reduce.updates import (
    Spectrum,
    Update,
    for_each_update,
    not_finite,
    spectrum,
    updates_of,
    why_not_factored,
)

SOURCE_KEY = "epaup.source"
# float32 halves the work. It is used where that matters and its rounding is far under the bound.
_FAST_VALUES = 1 << 22
_FAST_SHARE = 0.03
_ROUNDING = 8  # Of a sum of Gram products, in units of the dtype's epsilon.


class OpenLora:
    """An adapter's files in memory, split into LoRA factors and the other tensors."""

    def __init__(self, adapter: Adapter, budget: Budget) -> None:
        self.adapter = adapter
        self.budget = budget
        if CONFIG not in adapter.files:
            raise _cannot_factor("it is not a PEFT adapter")
        self.config_text = bytes(snapshot(adapter.files[CONFIG]))
        self.weights = snapshot(adapter.files[WEIGHTS])
        self.config = lora.read_config(self.config_text)
        self.layout = read_layout(self.weights)
        reason = why_not_factored(self.config, self.layout.tensors)
        if reason:
            raise _cannot_factor(reason)
        self.modules = lora.modules(self.config, self.layout.tensors)
        self.arrays = read_tensors(self.weights)
        self.others = {key: self.arrays[key] for key in lora.other_tensors(self.layout.tensors)}
        self.originals = updates_of(self.modules, self.arrays)
        self.full_rank = max(module.rank for module in self.modules)
        self.max_rank = min(self.full_rank, int(budget.rank or self.full_rank))
        self.notes: list[str] = []

    def dtype(self, update: Update) -> np.dtype[Any]:
        """What the update's replacement is stored as."""
        if self.budget.dtype:
            return DTYPES[CODES[self.budget.dtype]]
        code = self.layout.tensors[update.module.a].dtype
        return DTYPES[code if code in GRID_DTYPES else "F32"]

    def with_earlier_loss(self, loss: float) -> float:
        """A squared relative error, with what the adapter had lost before, which is orthogonal."""
        before = self.adapter.error**2
        return before + (1 - before) * loss

    def blank_weights(
        self, factors: Mapping[str, tuple[np.dtype[Any], Shape]], metadata: Mapping[str, str]
    ) -> memoryview:
        """A file of zeros for such factors and the other tensors. Filling it in place saves a copy."""
        tensors = {key: (array.dtype, array.shape) for key, array in self.others.items()}
        tensors.update(factors)
        specs = {key: (CODES[dtype.name], shape) for key, (dtype, shape) in tensors.items()}
        header = write_header(specs, metadata)
        size = sum(dtype.itemsize * math.prod(shape) for dtype, shape in tensors.values())
        weights = np.zeros(len(header) + size, np.uint8).data
        weights[: len(header)] = header
        return weights

    def replaced(
        self, weights: memoryview, loss: float, config: bytes, changes: list[str]
    ) -> Adapter:
        """The adapter with the factors in `weights`, whose squared relative error is `loss`."""
        if not math.isfinite(loss):
            raise InputError(
                f"the adapter's values do not fit in {self.budget.dtype or 'their dtype'}",
                "use --dtype float32",
            )
        told = [*self.adapter.changes, *changes]
        if self.budget.dtype:
            told.append(f"stored A and B as {self.budget.dtype}")
        if self.others:
            told.append(f"kept {len(self.others)} other tensors exactly")
        if self.config.get("use_dora"):
            told.append("the error is that of B A, before DoRA rescales its rows")
        places = read_tensors(weights) if self.others else {}
        for key, array in self.others.items():
            places[key][...] = array
        expansions = self.adapter.expansions
        return dataclasses.replace(
            self.adapter,
            files={**self.adapter.files, CONFIG: config, WEIGHTS: weights.toreadonly()},
            error=math.sqrt(loss),
            changes=(*told, *self.notes),
            grids={},
            expansions={key: expansions[key] for key in expansions if key in self.others},
        )


class Original(OpenLora):
    """Errors are measured against `originals`. `targets` are the same updates, once projected."""

    def __init__(self, adapter: Adapter, budget: Budget, progress: Progress) -> None:
        super().__init__(adapter, budget)
        self.progress = progress
        # A bias is multiplied by the scale too, so there the scale must stay.
        self.scale = self.modules[0].scale if self.config.get("lora_bias") else 1.0
        self.work: Any = np.float32
        """The dtype in which products are taken."""
        self.original_spectra: list[Spectrum] = []
        self.energy = 0.0
        if not self._measure_in_float32():
            self.work = np.float64
            self._keep_spectra(self._finite_spectra(self.originals))
        self.targets = self.originals
        self.spectra = self.original_spectra
        if budget.project:
            self.targets = self._projected(budget.project)
            self.spectra = self._finite_spectra(self.targets)

    @functools.cached_property
    def metadata(self) -> dict[str, str]:
        """Tells a later publish what these codes were made from, and under which budget."""
        digest = xxhash.xxh3_128(self.weights)
        digest.update(repr([(module.name, module.scale) for module in self.modules]).encode())
        return {BUDGET_KEY: repr(dataclasses.astuple(self.budget)), SOURCE_KEY: digest.hexdigest()}

    def loss(self, squared_error: float) -> float:
        """The squared relative error that a squared absolute one amounts to."""
        if not math.isfinite(squared_error) or (squared_error and not self.energy):
            return math.inf
        return self.with_earlier_loss(max(squared_error, 0.0) / (self.energy or 1))

    @property
    def loss_tolerance(self) -> float:
        """How far off a measured loss may be."""
        gross = sum(found.gross for found in self.original_spectra)
        if not self.energy:
            return math.inf if gross else 0.0
        return float(_ROUNDING * np.finfo(self.work).eps * gross / self.energy)

    def finest_exponent(self, index: int) -> int:
        return -24 if self.dtype(self.originals[index]) == np.float16 else -MAX_EXPONENT

    def _measure_in_float32(self) -> bool:
        """False if that would gain little, or is not exact enough for the budget."""
        allowed = _FAST_SHARE * (self.budget.max_error or 0) ** 2
        values = sum(update.a.size + update.b.size for update in self.originals)
        if values <= _FAST_VALUES or _ROUNDING * np.finfo(np.float32).eps >= allowed:
            return False
        finite = [found for found in self._spectra_of(self.originals) if found]
        if len(finite) < len(self.originals):
            return False
        self._keep_spectra(finite)
        return 1e-12 < self.energy < 1e12 and self.loss_tolerance < allowed

    def _keep_spectra(self, spectra: list[Spectrum]) -> None:
        self.original_spectra = spectra
        self.energy = sum(found.energy for found in spectra)

    def _spectra_of(self, updates: list[Update]) -> list[Spectrum | None]:
        return for_each_update(
            lambda index: spectrum(updates[index], self.work), updates, "factoring", self.progress
        )

    def _finite_spectra(self, updates: list[Update]) -> list[Spectrum]:
        spectra = []
        for update, found in zip(updates, self._spectra_of(updates), strict=True):
            if found is None:
                raise not_finite(update)
            spectra.append(found)
        return spectra

    def _projected(self, directions: int) -> list[Update]:
        if not self.adapter.base:
            raise InputError("--project needs the base model's embedding", "give --base")
        from epaup_tx.linalg.basis import projector
        from epaup_tx.read.embedding import stored_embedding

        project = projector(stored_embedding(self.adapter.base), directions, self.progress)
        targets = []
        for update in self.originals:
            a, b = update.factors(np.float32)
            left, right = project(update.module.name, b.T, a.T)
            targets.append(dataclasses.replace(update, a=right.T, b=left.T))
        return targets


def _cannot_factor(reason: str) -> InputError:
    return InputError(
        f"this adapter cannot be factored exactly: {reason}",
        "publish it with no --project, --rank, --max-error, --max-size or --dtype",
    )
