"""Copies of a module tree that share the storage of its tensors and nothing else.

Nothing in a copy leads back to the original: no hook, bound method, closure or compiled call, and
no tensor object, on which quantisers keep state that they change as they run.
"""

import copy
import enum
import functools
import logging
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from epaup.errors import InputError
from epaup.formats.model_names import CHECKPOINTED_INNER, COMPILED_INNER

M = TypeVar("M", bound=nn.Module)

_ATOMS = frozenset({type(None), bool, int, float, str})
_CONTAINERS = frozenset({dict, OrderedDict, set, list})
_ONE_IN_A_PROCESS = (type, ModuleType, enum.Enum, logging.Logger)
_CALLS = (FunctionType, MethodType, functools.partial, weakref.ref)
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
# transformers' `generate` keeps these for its next call, and makes new ones if they are absent.
_KEPT_BY_GENERATE = ("_cache", "_compiled_call")


@dataclass(frozen=True, slots=True)
class _State:
    """A module's attributes, by what a copy needs: the same, an empty one, or a copy."""

    atoms: dict[str, Any]
    empties: tuple[tuple[str, type], ...]
    others: dict[str, Any]


class Copier(Generic[M]):
    """Copies a tree as it is now, any number of times. The copies are not compiled.

    `copy.deepcopy` would share functions, and is many times slower: nearly all of a module's state
    is empty hook tables.
    """

    def __init__(self, root: M) -> None:
        self._root = root
        alike: dict[Any, Any] = {}
        self._originals: dict[int, Any] = {}
        self._states: dict[int, _State] = {}
        self._wrapped: dict[int, int] = {}
        for module in root.modules():
            self._originals[id(module)] = module
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None:
                    self._originals[id(tensor)] = tensor
            inner = _unwrapped(module)
            if inner is module:
                self._states[id(module)] = _state_of(module, alike)
            else:
                self._wrapped[id(module)] = id(inner)

    def copy(self) -> tuple[M, dict[int, Any]]:
        """The copy, and each copied object by its original's id."""
        twins = {key: object.__new__(type(self._originals[key])) for key in self._states}
        twins.update({wrapper: twins[inner] for wrapper, inner in self._wrapped.items()})
        twin = _Twins(twins, self._originals).of
        for original in self._originals.values():  # Before `deepcopy` can meet a tensor.
            twin(original)
        for key, state in self._states.items():
            attributes = vars(twins[key])
            attributes.update(state.atoms)
            for name, kind in state.empties:
                attributes[name] = kind()
            for name, value in state.others.items():
                attributes[name] = twin(value)
        return twins[id(self._root)], twins


def copy_tree(root: M) -> M:
    return Copier(root).copy()[0]


@contextmanager
def copied_soundly(root: nn.Module) -> Iterator[None]:
    """PEFT deep-copies the layers that it trains whole, and their closures must follow."""
    for module in root.modules():
        vars(module)["__deepcopy__"] = MethodType(_with_own_storage, module)
    yield
    for module in root.modules():
        vars(module).pop("__deepcopy__", None)


def _with_own_storage(module: M, memo: object) -> M:
    made = copy_tree(module)
    for weight in made.parameters():
        weight.data = weight.data.clone()
    return made


def _unwrapped(module: Any) -> Any:
    names = ("module",) if isinstance(module, _PARALLEL) else (COMPILED_INNER, CHECKPOINTED_INNER)
    name = next((name for name in names if name in module._modules), None)
    if name and (module._forward_hooks or module._forward_pre_hooks):
        raise InputError(
            f"the model has a hook on the wrapper {type(module).__name__}, which is not served",
            f"register the hook on that wrapper's `{name}`",
        )
    return _unwrapped(module._modules[name]) if name else module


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
        elif name not in _KEPT_BY_GENERATE or not hasattr(module, "generation_config"):
            others[name] = value
    # Nearly all modules have the same empty tables, so they share one list of them.
    key = tuple(empties)
    return _State(atoms, alike.setdefault(key, key), others)


class _Twins:
    """Makes one copy of each thing that a tree's modules hold.

    What a function has captured is its author's, such as a list that a hook reports to. That is
    copied only along the way to one of the `originals`.
    """

    def __init__(self, made: dict[int, Any], originals: dict[int, Any]) -> None:
        self._made = made
        self._originals = originals
        self._apart: dict[int, Any] = {}

    def of(self, value: Any, captured: bool = False) -> Any:
        if id(value) in self._made:
            return self._made[id(value)]
        if type(value) in _ATOMS or isinstance(value, _ONE_IN_A_PROCESS):
            return value
        captured = captured or isinstance(value, _CALLS)
        if captured and not self._leads_back(value):
            return value
        if type(value) is dict:
            made = self._made[id(value)] = {}
            made.update({key: self.of(item, captured) for key, item in value.copy().items()})
            return made
        if isinstance(value, _CALLS):
            return self._call(value)
        if isinstance(value, Tensor):
            return self._tensor(value)
        return self._object(value, captured)

    def _leads_back(self, start: Any) -> bool:
        seen, pending = {}, [start]
        while pending:
            value = pending.pop()
            if id(value) in self._originals:
                return True
            if id(value) not in seen and id(value) not in self._apart:
                seen[id(value)] = value
                pending.extend(_held_by(value))
        self._apart.update(seen)
        return False

    def _tensor(self, tensor: Tensor) -> Tensor:
        kind = type(tensor)
        if hasattr(kind, "__tensor_flatten__"):  # It wraps other tensors, as torchao's do.
            alias = tensor.detach()
        else:
            alias = Tensor._make_subclass(kind, tensor.data)
        self._made[id(tensor)] = alias
        for name, value in vars(tensor).copy().items():
            vars(alias).setdefault(name, self.of(value))
        return alias

    def _object(self, value: Any, captured: bool) -> Any:
        def each(items: Iterable[Any]) -> list[Any]:
            return [self.of(item, captured) for item in list(items)]

        if type(value) in (tuple, frozenset):
            return type(value)(each(value))
        is_container = isinstance(value, dict | list | set)
        has_attributes = type(getattr(value, "__dict__", None)) is dict
        try:
            if not is_container and (not has_attributes or hasattr(type(value), "__deepcopy__")):
                return copy.deepcopy(value, self._made)
            made = copy.copy(value)
        except Exception:  # What cannot be pickled, such as a lock, says so in any way.
            if not self._leads_back(value):
                return value
            made = _blank(type(value))
        if made is value:
            return value
        self._made[id(value)] = made
        if isinstance(value, dict):
            made.update(zip(value, each(value.values()), strict=True))
        elif is_container:
            made.clear()
            (made.extend if isinstance(value, list) else made.update)(each(value))
        if has_attributes:
            attributes = vars(value).copy()
            twins = dict(zip(attributes, each(attributes.values()), strict=True))
            object.__setattr__(made, "__dict__", twins)
        return made

    def _call(self, call: Any) -> Any:
        twin = functools.partial(self.of, captured=True)
        if _uncompiled(call) is not call:
            return twin(_uncompiled(call))
        if isinstance(call, weakref.ref):
            return weakref.ref(twin(call()))
        if isinstance(call, MethodType):
            return MethodType(twin(call.__func__), twin(call.__self__))
        if isinstance(call, functools.partial):
            made: Any = functools.partial(twin(call.func), *twin(call.args), **twin(call.keywords))
        else:
            made = self._function(call)
        vars(made).update(twin(vars(call)))
        return made

    def _function(self, function: FunctionType) -> FunctionType:
        named = {k: v for k, v in _named_globals(function).items() if self._leads_back(v)}
        namespace = function.__globals__.copy() if named else function.__globals__
        old_cells = function.__closure__ or ()
        cells = tuple(CellType() if self._leads_back(cell) else cell for cell in old_cells)
        # It is known before it is filled, since it may have captured itself.
        made = FunctionType(function.__code__, namespace, function.__name__, None, cells)
        self._made[id(function)] = made
        for old, cell in zip(old_cells, cells, strict=True):
            if cell is not old:
                cell.cell_contents = self.of(old.cell_contents, captured=True)
        namespace.update({name: self.of(value, captured=True) for name, value in named.items()})
        made.__defaults__ = self.of(function.__defaults__, captured=True)
        made.__kwdefaults__ = self.of(function.__kwdefaults__, captured=True)
        return made


def _blank(kind: type) -> Any:
    try:
        return object.__new__(kind)
    except TypeError:
        raise InputError(
            f"the model holds a {kind.__name__}, which would run its layers without the adapter",
            "pass the model from before it was scripted or patched",
        ) from None


def _held_by(value: Any) -> Iterator[Any]:
    if type(value) in _ATOMS or isinstance(value, _ONE_IN_A_PROCESS):
        return
    if _uncompiled(value) is not value:
        yield _uncompiled(value)
        return
    if isinstance(value, FunctionType):
        yield from (value.__closure__, value.__defaults__, value.__kwdefaults__)
        yield from _named_globals(value).values()
    elif isinstance(value, CellType):
        with suppress(ValueError):  # Its variable has no value yet.
            yield value.cell_contents
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, weakref.ref):
        yield value()
    elif isinstance(value, dict | list | tuple | set | frozenset):
        yield from list(value.values() if isinstance(value, dict) else value)
    yield from list(getattr(value, "__dict__", {}).values())


def _named_globals(function: FunctionType) -> dict[str, Any]:
    codes = [function.__code__]
    for code in codes:  # It grows by the functions that are defined inside.
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    namespace = function.__globals__
    return {name: namespace[name] for code in codes for name in code.co_names if name in namespace}


def _uncompiled(call: Any) -> Any:
    """`functools.wraps` copies torch's mark to other wrappers, so the mark alone does not tell."""
    if (
        type(call) is FunctionType
        and call.__globals__.get("__name__") == "torch._dynamo.eval_frame"
    ):
        return getattr(call, "_torchdynamo_orig_callable", call)
    return call
