"""A module tree for each loaded version, and the drained ones that wait for the next."""

import functools
import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from peft.tuners.lora.layer import LoraLayer
from torch import Tensor, nn

from epaup import lora
from epaup.errors import InputError
from epaup_rx.engines.pytorch.binding.blueprint import Blueprint, draw_blueprint
from epaup_rx.engines.pytorch.copies import copy_tree

_STRUCTURES, _FIRST_SPARES, _SPARES = 8, 2, 8
_REWIRING = ("merge_and_unload", "merge_adapter", "unload", "add_adapter", "delete_adapter")
# One for the process, since torch's cache of parametrised weights is.
_TURNS = threading.RLock()
_disabled_trees: ContextVar[frozenset["Tree"]] = ContextVar("disabled", default=frozenset())


class Tree:
    """A copy of a blueprint, pointed at one version's tensors at a time."""

    def __init__(self, blueprint: Blueprint, structure: Hashable, plain: Callable[[], Any]) -> None:
        self.blueprint, self.structure, self._plain = blueprint, structure, plain
        self._model, twins = blueprint.copier.copy()
        self._slots = [
            (slot.key, twins[id(slot.holder)], slot.holder.data) for slot in blueprint.slots
        ]
        own = {id(holder) for _, holder, _ in self._slots}
        parts = twins.values()
        self._shared = [p for p in parts if isinstance(p, nn.Parameter) and id(p) not in own]
        self._layers = [part for part in parts if isinstance(part, LoraLayer)]
        self._as_made = self._settings()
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
                vars(handle)[name] = self._guarded(handle, name)
        vars(handle).update({name: functools.partial(_refuse, name) for name in _REWIRING})
        vars(handle)["disable_adapter"] = self._disabled
        return handle

    def unbind(self) -> None:
        """Let go of the version's tensors, and so of its file."""
        self._handle = None
        for _, holder, empty in self._slots:
            holder.data = empty

    @property
    def is_reusable(self) -> bool:
        """Other methods may cache what they derive, and a user may have cast or rescaled it."""
        is_lora = self._model.peft_type == "LORA" and not self.blueprint.stateful
        return is_lora and self._settings() == self._as_made

    def _settings(self) -> tuple[object, ...]:
        return (
            self._model.base_model.training,
            [weight.data_ptr() for weight in self._shared],
            [(m.disable_adapters, m.merged, *m.scaling.values()) for m in self._layers],
        )

    @contextmanager
    def _disabled(self) -> Iterator[None]:
        """For the caller alone. PEFT's own would give the base's answers to other requests too."""
        before = _disabled_trees.set(_disabled_trees.get() | {self})
        try:
            yield
        finally:
            _disabled_trees.reset(before)

    def _guarded(self, handle: nn.Module, name: str) -> Callable[..., Any]:
        method = getattr(handle, name)
        turn: AbstractContextManager[Any] = _TURNS if self.blueprint.stateful else nullcontext()

        @functools.wraps(method)
        def guarded(*arguments: Any, **options: Any) -> Any:
            if self._handle is not handle:
                raise InputError(
                    "this version of the adapter has been unloaded",
                    "use `adapter.model` only inside its `with receiver.use(...)` block",
                )
            if self in _disabled_trees.get():
                return getattr(self._plain(), name)(*arguments, **options)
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
        self._base, self._plain = base, functools.cache(lambda: copy_tree(base))
        self._stocks: OrderedDict[Hashable, _Stock] = OrderedDict()

    def take(self, config: lora.Config, tensors: Mapping[str, Tensor]) -> Tree:
        structure = _structure(config, tensors)
        if stock := self._stocks.get(structure):
            self._stocks.move_to_end(structure)
            if stock.spares:
                return stock.spares.pop()
            return Tree(stock.blueprint, structure, self._plain)
        blueprint = draw_blueprint(self._base, config, tensors)
        if blueprint.general:
            # Made now, so that no later swap pauses the answers under way for a copy.
            spares = [Tree(blueprint, structure, self._plain) for _ in range(_FIRST_SPARES)]
            self._stocks[structure] = _Stock(blueprint, spares)
            if len(self._stocks) > _STRUCTURES:
                self._stocks.popitem(last=False)
        return Tree(blueprint, structure, self._plain)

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
