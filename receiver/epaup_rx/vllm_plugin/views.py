"""An adapter's factors as tensors, by its plan. Nothing here writes to the file's bytes."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from epaup.errors import UnavailableError
from epaup_rx.mapping.tensors import load_bytes
from epaup_rx.vllm_plugin.protocol import Factor, Plan, Update

log = logging.getLogger("vllm.epaup")


class MappedFile:
    """Holds no descriptor and no memory of its own, and outlives the file's name."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.data, _ = load_bytes(path, 0, path.stat().st_size, torch.device("cpu"))

    def on(self, device: torch.device, start: int, end: int) -> Tensor:
        """A range of its bytes: on a GPU by one DMA, and otherwise where they are."""
        if device.type != "cpu":
            try:
                return load_bytes(self._path, start, end, device)[0]
            except (RuntimeError, OSError, UnavailableError) as error:
                # Such as a GPU with no room for the whole file. To fail here would end vLLM.
                log.warning("epaup copies %s a layer at a time: %s", self._path, error)
        return self.data[start:end]


class Views:
    """On a GPU it holds a copy of the file, so keep it only while a slot is being filled."""

    def __init__(
        self, file: MappedFile, plan: Plan, device: torch.device, dtype: torch.dtype
    ) -> None:
        """`device` and `dtype` are the slots'."""
        self._dtype = dtype
        self._data = file.on(device, plan.start, plan.end)
        self._start = plan.start
        self._orders = [torch.tensor(order, device=self._data.device) for order in plan.orders]
        self._as_dtype: dict[str, Tensor] = {}

    def factors(self, update: Update, experts: slice | None = None) -> tuple[Tensor, Tensor]:
        """A and B, with the scale in whichever is smaller."""
        a, b = self._view(update.a, experts), self._view(update.b, experts)
        if not b.is_contiguous():
            b = b.to(self._dtype)  # A slot takes strided values fastest in its own dtype.
        if update.scale == 1:
            return a, b
        if a.numel() < b.numel():
            return a.to(self._dtype) * update.scale, b
        return a, b.to(self._dtype) * update.scale

    def _view(self, factor: Factor, experts: slice | None) -> Tensor:
        if factor.start is None:
            view = torch.zeros((), device=self._data.device).expand(factor.shape)
        else:
            values = self._values(factor.dtype)
            offset = int(values.storage_offset()) + (factor.start - self._start) // values.itemsize
            view = values.as_strided(factor.shape, factor.strides, offset)
        orders = {axis: self._orders[number] for axis, number in factor.picks.items()}
        if experts and 0 in orders:
            orders[0] = orders[0][experts]
        elif experts:
            view = view[experts]
        for axis in sorted(orders):
            view = view.index_select(axis, orders[axis])
        return view

    def _values(self, name: str) -> Tensor:
        if name not in self._as_dtype:
            dtype = getattr(torch, name)
            whole_values = len(self._data) - len(self._data) % dtype.itemsize
            self._as_dtype[name] = self._data[:whole_values].view(dtype)
        return self._as_dtype[name]
