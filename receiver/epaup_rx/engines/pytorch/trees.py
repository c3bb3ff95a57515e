"""A module tree for each loaded version, and the drained ones that wait for the next."""

import functools
import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from epaup import lora
from epaup.errors import InputError
from epaup_rx.engines.pytorch.blueprint import Blueprint, draw_blueprint
from epaup_rx.engines.pytorch.copies import copy_tree

_STRUCTURES, _FIRST_SPARES, _SPARES = 8, 2, 8
_REWIRING = ("merge_and_unload", "merge_adapter", "unload", "add_adapter", "delete_adapter")
# One for the process, since torch's cache of parametrised weights is.
_TURNS = threading.RLock()


class Tree:
    """A copy of a blueprint, pointed at one version's tensors at a time."""

    def __init__(self, blueprint: Blueprint, structure: Hashable) -> None:
        self.blueprint, self.structure = blueprint, structure
        self._model, twins = copy_tree(blueprint.model)
        self._slots = [
            (slot.key, twins[id(slot.holder)], slot.holder.data) for slot in blueprint.slots
        ]
        own = {id(holder) for _, holder, _ in self._slots}
        self._shared = [(w, w.data_ptr()) for w in self._model.parameters() if id(w) not in own]
        self._handle: Any = None
        self.copies = 0

    def bind(self, tensors: Mapping[str, Tensor]) -> Any:
        """Point at `tensors`, and give the PEFT model that answers with them until `unbind`."""
        if self.blueprint.converted:
            tensors = {**tensors, **self.blueprint.converted}
        self.copies = len(self.blueprint.converted)
        for key, holder, empty in self._slots:
            tensor = tensors[key]
            if tensor.dtype != empty.dtype or tensor.device != empty.device:
                tensor = tensor.to(empty.device, empty.dtype)
                self.copies += 1
            holder.data = tensor
        # An object for this version alone, so that one kept past its lease never runs the next.
        handle = self._handle = object.__new__(type(self._model))
        vars(handle).update(vars(self._model))
        for name in ("forward", "generate"):
            if hasattr(handle, name):
                vars(handle)[name] = self._guarded(handle, getattr(handle, name))
        vars(handle).update({name: functools.partial(_refuse, name) for name in _REWIRING})
        return handle

    def unbind(self) -> None:
        """Let go of the version's tensors, and so of its file."""
        self._handle = None
        for _, holder, empty in self._slots:
            holder.data = empty

    @property
    def is_reusable(self) -> bool:
        """Other methods may cache what they derive, and a user may have moved or cast the tree."""
        return (
            self._model.peft_type == "LORA"
            and not self.blueprint.stateful
            and not self._model.base_model.training
            and all(weight.data_ptr() == address for weight, address in self._shared)
        )

    def _guarded(self, handle: nn.Module, method: Callable[..., Any]) -> Callable[..., Any]:
        turn: AbstractContextManager[Any] = _TURNS if self.blueprint.stateful else nullcontext()

        @functools.wraps(method)
        def guarded(*arguments: Any, **options: Any) -> Any:
            if self._handle is not handle:
                raise InputError(
                    "this version of the adapter has been unloaded",
                    "use `adapter.model` only inside its `with receiver.use(...)` block",
                )
            with turn:
                return method(*arguments, **options)

        return guarded


@dataclass
class _Stock:
    blueprint: Blueprint
    spares: list[Tree] = field(default_factory=list)


class Trees:
    """Gives each version a tree, at the cost of a build only for a structure not seen lately."""

    def __init__(self, base: nn.Module) -> None:
        self._base = base
        self._stocks: OrderedDict[Hashable, _Stock] = OrderedDict()

    def take(self, config: lora.Config, tensors: Mapping[str, Tensor]) -> Tree:
        structure = _structure(config, tensors)
        if stock := self._stocks.get(structure):
            self._stocks.move_to_end(structure)
            return stock.spares.pop() if stock.spares else Tree(stock.blueprint, structure)
        blueprint = draw_blueprint(self._base, config, tensors)
        if blueprint.general:
            # Made now, so that no later swap pauses the answers under way for a copy.
            spares = [Tree(blueprint, structure) for _ in range(_FIRST_SPARES)]
            self._stocks[structure] = _Stock(blueprint, spares)
            if len(self._stocks) > _STRUCTURES:
                self._stocks.popitem(last=False)
        return Tree(blueprint, structure)

    def give_back(self, tree: Tree) -> None:
        tree.unbind()
        stock = self._stocks.get(tree.structure)
        if stock and len(stock.spares) < _SPARES and tree.is_reusable:
            stock.spares.append(tree)

    def clear(self) -> None:
        self._stocks.clear()


def _structure(config: lora.Config, tensors: Mapping[str, Tensor]) -> Hashable:
    """Equal for adapters that differ only in their values."""
    # PEFT writes its sets in any order. The order of a pattern table's keys does matter.
    settled = {
        key: sorted(map(str, value)) if key.endswith("_modules") and type(value) is list else value
        for key, value in config.items()
    }
    return json.dumps(settled), tuple((key, t.dtype, t.shape) for key, t in tensors.items())


def _refuse(method: str, *arguments: Any, **options: Any) -> None:
    raise InputError(
        f"{method}() would change weights that other requests and versions share",
        "load a model of your own from `adapter.path` for that",
    )
