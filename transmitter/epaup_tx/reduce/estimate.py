"""About what a budget would make of a large adapter, from a small part of it.

A few layers of each kind stand for the rest. They are factored whole, and planned for as a publish
would. Then only some of their columns are rounded and coded, since each column costs the same.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from epaup.codec.grid import Grid, find_grid, steps
from epaup.formats.dtypes import CODES, DTYPES, widen
from epaup.formats.safetensors import write_tensors
from epaup.lora import CONFIG, WEIGHTS, Module
from epaup.system.progress import Progress
from epaup_tx.linalg.rounding import cast_error
from epaup_tx.linalg.svd import Array
from epaup_tx.pack.packer import full_size
from epaup_tx.read.adapter import Adapter
from epaup_tx.reduce.budget import Budget
from epaup_tx.reduce.original import Original
from epaup_tx.reduce.plan import AIM, Planner

_FACTORED_UPDATES = 250
_FACTORED_VALUES = 40e6
_LEAST_OF_A_KIND = 2
_CODED_VALUES = 2e6
_LEAST_COLUMNS = 128
_FINEST_ERROR = 0.01  # The spectra are exact enough to plan for this.
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class Estimate(NamedTuple):
    error: float
    factor_bytes: float
    """Of all layers' A and B on the wire."""


def kind_of(layer: str) -> str:
    """What the layers that differ only in their numbers have in common, such as every q_proj."""
    return _LAYER_NUMBER.sub("*", layer)


def is_large(modules: Sequence[Module]) -> bool:
    """Whether an estimate saves enough time to be worth its doubt."""
    return _updates_in(modules) > 2 * _FACTORED_UPDATES or _values_in(modules) > 4 * _CODED_VALUES


class Sample:
    """Some layers of an adapter, factored."""

    def __init__(
        self,
        adapter: Adapter,
        modules: Sequence[Module],
        arrays: Mapping[str, Array],
        progress: Progress,
    ) -> None:
        chosen = _choose(modules)
        factors = {key: arrays[key] for module in chosen for key in (module.a, module.b)}
        files = {CONFIG: adapter.files[CONFIG], WEIGHTS: write_tensors(factors)}
        self._original = Original(
            replace(adapter, files=files), Budget(max_error=_FINEST_ERROR), progress
        )
        self.updates = self._original.originals
        self.spectra = self._original.spectra
        self.weights = [chosen[update.module] for update in self.updates]
        """How many of the adapter's updates each stands for."""
        self._planner = Planner(self._original, self.weights)
        stride = _values_in(list(chosen)) / _CODED_VALUES
        self._columns = [
            (_some_columns(update.a, stride), _some_columns(update.b, stride))
            for update in self.updates
        ]

    def cast(self, dtype: str) -> Estimate:
        stored = DTYPES[CODES[dtype]]
        factors = [(a.astype(stored), b.astype(stored)) for a, b in self._columns]
        layers = zip(self._columns, factors, self.updates, strict=True)
        error = cast_error((*old, *new, update.scale) for old, new, update in layers)
        loss = self._original.with_earlier_loss(error**2)
        return Estimate(math.sqrt(loss), self._coded_bytes(factors, on_grids=False))

    def quantised(self, max_error: float) -> Estimate:
        least = self._planner.least_loss
        plan = self._planner.within("loss", least + AIM * (max_error**2 - least))
        factors = []
        for index, (a, b) in enumerate(self._columns):
            codes = self._planner.rounded(plan, index, a, b)
            assert codes.exponents is not None
            # Adding zero, since a code has no -0.0.
            a = codes.a * steps(codes.exponents[0]) + 0.0
            b = codes.b * steps(codes.exponents[1]) + 0.0
            stored = self._original.dtype(self.updates[index])
            factors.append((a.astype(stored), b.astype(stored)))
        return Estimate(math.sqrt(plan.loss), self._coded_bytes(factors, on_grids=True))

    def _coded_bytes(self, factors: list[tuple[Array, Array]], *, on_grids: bool) -> float:
        """For the whole adapter, given the chosen columns of each update's a and b."""
        by_weight: dict[float, dict[str, Array]] = defaultdict(dict)
        for update, weight, (a, b) in zip(self.updates, self.weights, factors, strict=True):
            module = update.module
            for key, part, columns in ((module.a, a, module.inputs), (module.b, b, module.outputs)):
                if part.size:
                    by_weight[weight * columns / part.shape[1]][f"{key}.{update.expert}"] = part
        total = 0.0
        for weight, tensors in by_weight.items():
            grids = _grids(tensors) if on_grids else {}
            total += weight * full_size(Adapter({WEIGHTS: write_tensors(tensors)}, grids=grids))
        return total


def _choose(modules: Sequence[Module]) -> dict[Module, float]:
    """Layers of each kind from every depth, and how many each stands for."""
    share = min(_FACTORED_UPDATES / _updates_in(modules), _FACTORED_VALUES / _values_in(modules))
    if share > 0.5:
        return dict.fromkeys(modules, 1.0)
    groups = defaultdict(list)
    for module in modules:
        groups[kind_of(module.name), module.inputs, module.outputs].append(module)
    chosen = {}
    for group in groups.values():
        count = min(len(group), max(_LEAST_OF_A_KIND, round(share * len(group))))
        # By length first, so that layer 10 comes after layer 9.
        group.sort(key=lambda module: (len(module.name), module.name))
        middles = (np.arange(count) + 0.5) * len(group) / count
        picked = [group[int(place)] for place in middles]
        chosen.update(dict.fromkeys(picked, _values_in(group) / _values_in(picked)))
    return chosen


def _some_columns(factor: Array, stride: float) -> Array:
    stride = min(stride, factor.shape[1] / _LEAST_COLUMNS)
    return widen(factor[:, :: int(stride) | 1])  # Odd, since two projections may be interleaved.


def _grids(tensors: Mapping[str, Array]) -> dict[str, Grid]:
    found = {key: find_grid(tensor, 0) for key, tensor in tensors.items()}
    return {key: each[0] for key, each in found.items() if each}


def _updates_in(modules: Sequence[Module]) -> int:
    return sum(module.experts for module in modules)


def _values_in(modules: Sequence[Module]) -> int:
    return sum(m.experts * m.rank * (m.inputs + m.outputs) for m in modules)
