"""Casting A and B as they are copied, and what that costs, judged on a few corners of them."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from epaup import lora
from epaup.errors import InputError
from epaup.formats.dtypes import CODES, DTYPES, first_non_finite
from epaup.formats.safetensors import read_floats, read_tensors
from epaup.lora import WEIGHTS
from epaup_tx.linalg.rounding import cast_error, sample_layers
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.live.copier import Copier, Copy

_CORNER = 256


class Cast:
    """The snapshot keeps no uncast values, so a few are copied beside it."""

    def __init__(
        self, dtype: str, modules: Sequence[lora.Module], like: Mapping[str, Tensor]
    ) -> None:
        self.dtypes = {key: dtype for module in modules for key in (module.a, module.b)}
        self._dtype = DTYPES[CODES[dtype]]
        self._sampled = [modules[place] for place in sample_layers(len(modules))]
        self._copier = Copier(self._corners(like))
        self._changes = [f"stored A and B as {dtype}"]
        if len(like) > len(self.dtypes):
            self._changes.append(f"kept {len(like) - len(self.dtypes)} other tensors exactly")
        if any("lora_magnitude_vector" in key for key in like):
            self._changes.append("the error is that of B A, before DoRA rescales its rows")

    def sample(self, tensors: Mapping[str, Tensor]) -> Copy:
        return self._copier.copy(list(self._corners(tensors).values()))

    def describe(self, adapter: Adapter, sample: Copy) -> Adapter:
        """The adapter that was cast, with its error and what was done to it."""
        if self._dtype == np.float16:
            self._check_range(adapter)
        corners = read_floats(bytes(sample.wait()))
        layers = []
        with np.errstate(all="ignore"):  # Packing refuses a NaN, by its tensor's name.
            for module in self._sampled:
                a, b = corners[module.a], corners[module.b].T
                layers.append((a, b, a.astype(self._dtype), b.astype(self._dtype), module.scale))
            error = cast_error(layers)
        return dataclasses.replace(adapter, error=error, changes=(*adapter.changes, *self._changes))

    def _corners(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For each sampled layer's first expert, A's first columns and B's first rows."""
        corners = {}
        for module in self._sampled:
            a, b = tensors[module.a].detach().flatten(1), tensors[module.b].detach().flatten(1)
            corners[module.a] = a[: module.rank, :_CORNER]
            corners[module.b] = b[:_CORNER, :: module.experts]
        return corners

    def _check_range(self, adapter: Adapter) -> None:
        arrays = read_tensors(adapter.files[WEIGHTS])
        for key in self.dtypes:
            if first_non_finite(arrays[key]) is not None:
                raise InputError(
                    f"the values of {key} do not fit in float16, or are not finite",
                    "use bfloat16 or float32; if training has diverged, publish an earlier step",
                )
