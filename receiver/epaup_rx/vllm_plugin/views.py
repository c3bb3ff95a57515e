"""An adapter's factors as tensors, by its plan. Nothing here writes to the file's bytes."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from epaup.errors import UnavailableError
from epaup_rx.mapping.tensors import load_bytes
from epaup_rx.vllm_plugin.protocol import Factor, Plan, Update

log = logging.getLogger("vllm.epaup")

Experts = slice | list[int] | None
"""Which of a layer's experts a worker runs. None stands for all."""

_HOST = torch.device("cpu")


class MappedFile:
    """Holds no descriptor and no memory of its own, and outlives the file's name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.data, _ = load_bytes(path, 0, path.stat().st_size, _HOST)


class Views:
    """On a GPU it holds a copy of the file, so keep it only while a slot is being filled.

    An error there would end vLLM. So where the GPU has no room, it gives factors in host memory.
    """

    def __init__(
        self, file: MappedFile, plan: Plan, device: torch.device, dtype: torch.dtype
    ) -> None:
        """`device` and `dtype` are the slots'."""
        self._file = file
        self._plan = plan
        self._dtype = dtype
        if device.type == "cpu":
            self._use(file.data[plan.start : plan.end])
            return
        try:
            self._use(load_bytes(file.path, plan.start, plan.end, device)[0])
        except (RuntimeError, OSError, UnavailableError) as error:
            self._fall_back(error)

    def factors(self, update: Update, experts: Experts = None) -> tuple[Tensor, Tensor]:
        """A and B, with the scale in whichever is smaller."""
        try:
            return self._factors(update, experts)
        except torch.OutOfMemoryError as error:
            self._fall_back(error)
        return self._factors(update, experts)

    def _use(self, data: Tensor) -> None:
        self._data = data
        self._orders = [torch.tensor(order, device=data.device) for order in self._plan.orders]
        self._as_dtype: dict[str, Tensor] = {}

    def _fall_back(self, error: Exception) -> None:
        log.warning("epaup copies %s a layer at a time: %s", self._file.path, str(error))
        self._use(self._file.data[self._plan.start : self._plan.end])

    def _factors(self, update: Update, experts: Experts) -> tuple[Tensor, Tensor]:
        a, b = self._view(update.a, experts), self._view(update.b, experts)
        if not b.is_contiguous():
            b = b.to(self._dtype)  # A slot takes strided values fastest in its own dtype.
        if update.scale == 1:
            return a, b
        if a.numel() < b.numel():
            return a.to(self._dtype) * update.scale, b
        return a, b.to(self._dtype) * update.scale

    def _view(self, factor: Factor, experts: Experts) -> Tensor:
        if factor.start is None:
            view = torch.zeros((), device=self._data.device).expand(factor.shape)
        else:
            values = self._values(factor.dtype)
            skipped = (factor.start - self._plan.start) // values.itemsize
            offset = int(values.storage_offset()) + skipped
            view = values.as_strided(factor.shape, factor.strides, offset)
        if not (factor.picks or experts):
            return view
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
