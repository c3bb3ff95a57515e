"""Building modules whose parameters take no memory, while other threads build real ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class EmptyParameters(TorchFunctionMode):
    """Inside it, and in this thread alone, what `torch.empty` makes has no memory or values.

    PEFT's `low_cpu_mem_usage` patches the whole process, and would empty the parameters that
    another thread makes meanwhile.
    """

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.empty:
            kwargs = kwargs | {"device": "meta"}
        # torch.nn.init passes its tensor by name. Filling one with no values is slow and idle.
        tensor = kwargs.get("tensor")
        if tensor is not None and tensor.is_meta and function.__module__ == "torch.nn.init":
            return tensor
        return function(*args, **kwargs)
