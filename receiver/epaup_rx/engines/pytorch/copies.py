"""Copies of a module tree that share the storage of its tensors and nothing else."""

import copy
from collections import OrderedDict
from typing import Any, TypeVar

from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)

_ATOMS = frozenset({type(None), bool, int, float, str})
_CONTAINERS = frozenset({dict, OrderedDict, set, list})


def copy_tree(root: M) -> tuple[M, dict[int, Any]]:
    """The copy, and each copied object by its original's id.

    `copy.deepcopy` with the tensors in its memo does the same, several times slower: nearly all
    of a module's state is empty hook tables.
    """
    modules = list(root.modules())
    twins: dict[int, Any] = {id(module): object.__new__(type(module)) for module in modules}
    for module in modules:
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None and id(tensor) not in twins:
                twins[id(tensor)] = _alias(tensor)

    def twin(value: Any) -> Any:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if kind in _CONTAINERS and not value:
            return kind()
        if id(value) in twins:
            return twins[id(value)]
        if kind is dict:
            return twins.setdefault(id(value), {key: twin(item) for key, item in value.items()})
        return _alias(value) if isinstance(value, Tensor) else copy.deepcopy(value, twins)

    for module in modules:
        state = {key: twin(value) for key, value in vars(module).copy().items()}
        # What `Module.compile` leaves behind is bound to the original.
        state.pop("_compiled_call_impl", None)
        vars(twins[id(module)]).update(state)
    return twins[id(root)], twins


def _alias(tensor: Tensor) -> Tensor:
    if type(tensor) is nn.Parameter:
        alias = nn.Parameter(tensor.data, requires_grad=False)
        vars(alias).update(vars(tensor))
        return alias
    # A quantised weight carries state that only its own class can copy, and is frozen already.
    return tensor.detach() if type(tensor) is Tensor else tensor
