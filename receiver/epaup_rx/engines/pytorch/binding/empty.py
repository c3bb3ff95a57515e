"""Building modules whose parameters take no memory, while other threads build real ones."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


class _Building(threading.local):
    inherited: set[int] | None = None


_building = _Building()


def _to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
    if _building.inherited is None or weight.is_meta or weight.data_ptr() in _building.inherited:
        return None
    return None if is_constant(weight) else nn.Parameter(weight.to("meta"), weight.requires_grad)


# For good: adding or removing a hook fails whichever thread is walking through them.
nn.modules.module.register_module_parameter_registration_hook(_to_meta)


@contextmanager
def empty_parameters(tree: nn.Module | None) -> Iterator[None]:
    """New parameters get no memory, in this thread alone.

    PEFT's `low_cpu_mem_usage` does it for the whole process, and would empty the parameters that
    another thread makes meanwhile.
    """
    _building.inherited = None if tree is None else {w.data_ptr() for w in tree.parameters()}
    try:
        yield
    finally:
        _building.inherited = None


def is_constant(tensor: Tensor) -> bool:
    """One number that no file holds, such as AdaLoRA's count of ranks."""
    return tensor.numel() == 1 and not tensor.requires_grad and not tensor.is_meta
