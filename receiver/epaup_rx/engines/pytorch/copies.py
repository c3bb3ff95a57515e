"""Copies of a module tree that share the storage of its tensors and nothing else."""

import copy
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)

_ATOMS = frozenset({type(None), bool, int, float, str})
_CONTAINERS = frozenset({dict, OrderedDict, set, list})


@dataclass(frozen=True, slots=True)
class _State:
    """A module's attributes, by what a copy needs: the same, an empty one, or a copy."""

    atoms: dict[str, Any]
    empties: tuple[tuple[str, type], ...]
    others: dict[str, Any]


class Copier(Generic[M]):
    """Copies a tree as it is now, any number of times.

    `copy.deepcopy` with the tensors in its memo does the same, many times slower: nearly all
    of a module's state is empty hook tables.
    """

    def __init__(self, root: M) -> None:
        self._root = root
        alike: dict[Any, Any] = {}
        self._states = {id(module): (module, _state_of(module, alike)) for module in root.modules()}
        self._tensors = {
            id(tensor): tensor
            for module, _ in self._states.values()
            for tensor in (*module._parameters.values(), *module._buffers.values())
            if tensor is not None
        }

    def copy(self) -> tuple[M, dict[int, Any]]:
        """The copy, and each copied object by its original's id."""
        twins: dict[int, Any] = {key: _alias(tensor) for key, tensor in self._tensors.items()}
        twins.update({key: object.__new__(type(m)) for key, (m, _) in self._states.items()})
        for key, (_, state) in self._states.items():
            attributes = vars(twins[key])
            attributes.update(state.atoms)
            for name, kind in state.empties:
                attributes[name] = kind()
            for name, value in state.others.items():
                attributes[name] = _twin(value, twins)
        return twins[id(self._root)], twins


def copy_tree(root: M) -> M:
    return Copier(root).copy()[0]


def _state_of(module: nn.Module, alike: dict[Any, Any]) -> _State:
    atoms = {}
    empties = []
    others = {}
    for name, value in vars(module).copy().items():
        kind = type(value)
        if kind in _CONTAINERS and not value:
            empties.append((name, kind))
        elif kind in _ATOMS:
            atoms[name] = value
        elif name != "_compiled_call_impl":  # `Module.compile` binds it to the original.
            others[name] = value
    # Nearly all modules have the same empty tables, so they share one list of them.
    key = tuple(empties)
    return _State(atoms, alike.setdefault(key, key), others)


def _twin(value: Any, twins: dict[int, Any]) -> Any:
    if id(value) in twins:
        return twins[id(value)]
    if type(value) in _ATOMS:
        return value
    if type(value) is dict:
        return twins.setdefault(id(value), {k: _twin(item, twins) for k, item in value.items()})
    if isinstance(value, Tensor):
        return _alias(value)
    return copy.deepcopy(value, twins)


def _alias(tensor: Tensor) -> Tensor:
    if type(tensor) is nn.Parameter:
        alias = nn.Parameter(tensor.data, requires_grad=False)
        vars(alias).update(vars(tensor))
        return alias
    # A quantised weight carries state that only its own class can copy, and is frozen already.
    return tensor.detach() if type(tensor) is Tensor else tensor
