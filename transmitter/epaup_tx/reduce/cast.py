"""The same factors and config in another dtype."""

import math

import numpy as np

from epaup.formats.dtypes import first_non_finite
from epaup.formats.safetensors import read_tensors
from epaup.system.parallel import map_in_order
from epaup_tx.linalg.rounding import cast_error, sample_layers
from epaup_tx.linalg.svd import Array
from epaup_tx.read.adapter import Adapter
from epaup_tx.reduce.original import OpenLora
from epaup_tx.reduce.updates import not_finite, updates_of


def cast(opened: OpenLora, *, measure_all: bool) -> Adapter:
    """The error is that of a sample of the layers, unless a bound depends on it."""
    keys = [key for module in opened.modules for key in (module.a, module.b)]
    dtype = opened.dtype(opened.originals[0])
    if not opened.budget.dtype or all(opened.arrays[key].dtype == dtype for key in keys):
        return opened.adapter

    weights = opened.blank_weights({key: (dtype, opened.arrays[key].shape) for key in keys}, {})
    places = read_tensors(weights)

    def round_factor(key: str) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            places[key][...] = opened.arrays[key]
        return places[key]

    factors = dict(zip(keys, map_in_order(round_factor, keys, len(opened.weights)), strict=True))
    if all(first_non_finite(factor) is None for factor in factors.values()):
        loss = opened.with_earlier_loss(_error(opened, factors, measure_all) ** 2)
    else:
        _refuse_non_finite(opened)
        loss = math.inf
    return opened.replaced(weights, loss, opened.config_text, [])


def _error(opened: OpenLora, factors: dict[str, Array], measure_all: bool) -> float:
    pairs = list(zip(opened.originals, updates_of(opened.modules, factors), strict=True))
    if not measure_all:
        pairs = [pairs[index] for index in sample_layers(len(pairs))]
    return cast_error((old.a, old.b, new.a, new.b, old.scale) for old, new in pairs)


def _refuse_non_finite(opened: OpenLora) -> None:
    for update in opened.originals:
        if first_non_finite(update.a) is not None or first_non_finite(update.b) is not None:
            raise not_finite(update)
