"""Where an adapter's factors lie in its file, for the plugin in vLLM. No value is read or copied.

The updates must be views of one buffer, as those of a mapped file are, or else `LowRank.zeros`.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epaup.lora.experts import is_fused_experts
from epaup_rx.engines.convert.experts import by_projection, one_expert
from epaup_rx.engines.convert.low_rank import LowRank, Updates
from epaup_rx.engines.convert.peft_folder import keys_of
from epaup_rx.vllm_plugin.protocol import Factor, Plan, Update

_DTYPES = ("float32", "bfloat16", "float16", "float64")
_ALIGNMENT = 256

Array = NDArray[Any]


class Unmappable(Exception):
    """Why these updates cannot be described as views of their file."""


def buffer_of(updates: Updates) -> NDArray[np.uint8]:
    """The bytes that these updates are views of."""
    array = next((each.a for each in updates.values() if not _is_zeros(each.a)), None)
    if array is None:
        return np.zeros(_ALIGNMENT, np.uint8)
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.reshape(-1).view(np.uint8)


def make_plan(updates: Updates, buffer: Array, projections: Sequence[str] | None) -> Plan:
    """Fused experts are split into these `projections`, or with None stay as they are."""
    planner = _Planner(buffer)
    planned = []
    layers: dict[str, dict[int, LowRank]] = defaultdict(dict)
    for name, update in updates.items():
        if expert := one_expert(name):
            layers[f"{expert.parent}.0.{expert.projection}"][expert.number] = update
        elif not is_fused_experts(name):
            planned.append(planner.update(name, update, [update.a], [update.b]))
        elif projections is None:
            planned.append(planner.fused(name, update))
        else:
            parent = name.rpartition(".")[0]
            for projection, part in by_projection(name, update, projections).items():
                planned.append(planner.fused(f"{parent}.0.{projection}", part))
    planned += [planner.one_by_one(name, experts) for name, experts in layers.items()]
    orders = [list(order) for order in planner.orders]
    return Plan(planned, orders, planner.start // _ALIGNMENT * _ALIGNMENT, buffer.nbytes)


class _Planner:
    def __init__(self, buffer: Array) -> None:
        self._address, self._size = _address(buffer), buffer.nbytes
        self.orders: dict[tuple[int, ...], int] = {}
        self.start = self._size - 1

    def fused(self, name: str, update: LowRank) -> Update:
        a, b = update.by_expert()
        return self.update(name, update, [a], [b])

    def one_by_one(self, name: str, experts: Mapping[int, LowRank]) -> Update:
        """Experts that were saved as modules of their own become one, as vLLM would stack them."""
        if max(experts) >= len(experts):
            raise Unmappable("the adapter leaves some experts out")
        ordered = [experts[number] for number in range(len(experts))]
        if any(each.scale != ordered[0].scale or each.is_reordered for each in ordered):
            raise Unmappable("the adapter's experts differ in scale or order")
        all_a, all_b = [each.a[None] for each in ordered], [each.b[None] for each in ordered]
        return self.update(name, ordered[0], all_a, all_b)

    def update(self, name: str, like: LowRank, a: Sequence[Array], b: Sequence[Array]) -> Update:
        first, second = self._factor(a), self._factor(b)
        if like.input_order is not None:
            first.picks[len(first.shape) - 1] = self._order(like.input_order.tolist())
        if like.output_order is not None:
            second.picks[len(second.shape) - 2] = self._order(like.output_order.tolist())
        return Update(keys_of(name, like)[0], first, second, like.scale)

    def _factor(self, pieces: Sequence[Array]) -> Factor:
        """The pieces, joined along their first axis. If there are several, each has length 1."""
        first = pieces[0]
        if any((each.shape, each.dtype) != (first.shape, first.dtype) for each in pieces):
            raise Unmappable("the adapter's experts differ in rank or dtype")
        if first.dtype.name not in _DTYPES:
            raise Unmappable(f"it does not read {first.dtype.name}")
        if all(map(_is_zeros, pieces)):
            return Factor(first.dtype.name, None, (len(pieces) * len(first), *first.shape[1:]), ())
        starts = [self._start_of(each, first.strides[1:]) for each in pieces]
        start = min(starts)
        self.start = min(self.start, start)
        strides = tuple(stride // first.itemsize for stride in first.strides)
        if len(pieces) == 1:
            return Factor(first.dtype.name, start, first.shape, strides)
        # A file keeps them in the order of their names. One stride reaches them all.
        step = math.gcd(*(each - start for each in starts)) or first.itemsize
        positions = [(each - start) // step for each in starts]
        shape = (max(positions) + 1, *first.shape[1:])
        strides = (step // first.itemsize, *strides[1:])
        return Factor(first.dtype.name, start, shape, strides, {0: self._order(positions)})

    def _start_of(self, array: Array, inner_strides: tuple[int, ...]) -> int:
        start = _address(array) - self._address
        if not 0 <= start < self._size or min(array.strides) < 0:
            raise Unmappable("some of the factors must be computed")
        if start % array.itemsize or array.strides[1:] != inner_strides:
            raise Unmappable("the file's tensors are not aligned")
        return start

    def _order(self, positions: Sequence[int]) -> int:
        return self.orders.setdefault(tuple(positions), len(self.orders))


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _is_zeros(array: Array) -> bool:
    """By how it was made, not by its values: the plan must hold for the next step too."""
    return not any(array.strides) and not array.flat[0]
