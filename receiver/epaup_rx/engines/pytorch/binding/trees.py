"""A module tree for each loaded version, and the drained ones that wait for the next."""

import functools
import itertools
import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from epaup import lora
from epaup.errors import InputError
from epaup_rx.engines.pytorch.binding.blueprint import Blueprint, draw_blueprint, refuse_change
from epaup_rx.engines.pytorch.binding.classes import ModelClasses
from epaup_rx.engines.pytorch.binding.places import WideningLinear

_MOST_STRUCTURES = 8
_MOST_SPARES = 8
_REWIRING = ("merge_and_unload", "merge_adapter", "unload", "add_adapter", "delete_adapter")
# One for the process, since torch's cache of parametrised weights is.
_TURNS = threading.RLock()
_never_compiled: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable
_disabled_trees: ContextVar[frozenset["Tree"]] = ContextVar("disabled", default=frozenset())


class Tree:
    """A copy of a blueprint, pointed at one version's tensors at a time."""

    def __init__(self, blueprint: Blueprint, structure: Hashable) -> None:
        self.blueprint = blueprint
        self.structure = structure
        self._model, twins = blueprint.copier.copy()
        self._places = [
            (place.key, twins[id(place.holder)], place.holder.data) for place in blueprint.places
        ]
        self._shared = [twins[id(weight)] for weight in blueprint.shared]
        self._layers = [twins[id(layer)] for layer in blueprint.lora_layers]
        modules = list(self._model.modules())
        self._narrow = [module for module in modules if type(module) is WideningLinear]
        self._hook_tables = [
            table
            for module in modules
            for table in (module._forward_pre_hooks, module._forward_hooks)
        ]
        self._as_made = self._settings()
        self._handle: Any = None
        self._streams: set[torch.cuda.Stream] = set()
        self._switches = [twins[id(layer)] for layer in blueprint.switches]
        self._disablers = 0
        self._lock = threading.Lock()
        self.is_settled = not blueprint.quantised
        """Quantised layers rearrange themselves at their first call, which must run alone."""
        self.copies = 0

    def bind(self, tensors: Mapping[str, Tensor]) -> Any:
        """Point at `tensors`, and give the PEFT model that answers with them until `unbind`."""
        if self.blueprint.converted:
            tensors = {**tensors, **self.blueprint.converted}
        self.copies = len(self.blueprint.converted)
        for key, holder, empty in self._places:
            tensor = tensors[key]
            if tensor.dtype != empty.dtype or tensor.device != empty.device:
                tensor = tensor.to(empty.device, empty.dtype)
                self.copies += 1
            holder.data = tensor
        # An object for this version alone, so that one kept past its lease never runs the next.
        handle = object.__new__(type(self._model))
        vars(handle).update(vars(self._model))
        for name in ("forward", "generate"):
            if hasattr(handle, name):
                vars(handle)[name] = self._guarded(handle, name)
        vars(handle).update({name: functools.partial(refuse_change, name) for name in _REWIRING})
        vars(handle)["disable_adapter"] = self._disabled
        vars(handle)["generating"] = functools.partial(self._generating, handle)
        self._handle = handle
        return handle

    def unbind(self) -> None:
        """Let go of the version's tensors, and so of its file."""
        self._handle = None
        self._streams = set()
        for _, holder, empty in self._places:
            holder.data = empty
        for factor in self._narrow:
            vars(factor)["wide"] = None

    @property
    def is_reusable(self) -> bool:
        """Other methods may cache what they derive, and a user may have left changes in it."""
        is_lora = self._model.peft_type == "LORA" and not self.blueprint.stateful
        return is_lora and self._settings() == self._as_made

    def _settings(self) -> tuple[object, ...]:
        base = self._model.get_base_model()
        configs = [getattr(base, name, None) for name in ("config", "generation_config")]
        return (
            self._model.base_model.training,
            [getattr(config, "__dict__", {}).copy() for config in configs],
            [list(table) for table in self._hook_tables if table],
            [weight.data_ptr() for weight in self._shared],
            [(m.disable_adapters, m.merged, *m.scaling.values()) for m in self._layers],
        )

    @contextmanager
    def _generating(self, handle: nn.Module) -> Iterator[None]:
        """Widen half-precision factors once for a sequence. An idle version holds only its file."""
        factors = self._narrow if self._handle is handle else []
        with torch.inference_mode(False):  # Another thread may use them for gradients.
            held = [factor.widened() for factor in factors]
        try:
            yield
        finally:
            held.clear()

    @contextmanager
    def _disabled(self) -> Iterator[None]:
        """For the caller alone. PEFT's own would give the base's answers to other requests too."""
        before = _disabled_trees.set(_disabled_trees.get() | {self})
        self._count_disablers(+1)
        try:
            yield
        finally:
            self._count_disablers(-1)
            _disabled_trees.reset(before)

    def _count_disablers(self, change: int) -> None:
        """With none, each layer's switch is a plain False again, which torch.compile can trace."""
        with self._lock:
            self._disablers += change
            switch = _DisabledHere(self) if self._disablers else False
            for layer in self._switches:
                vars(layer)["_disable_adapters"] = switch

    @_never_compiled
    def _note_streams(self) -> None:
        """A lease can end while its kernels are still queued, on a stream of the caller's.

        Told of that stream, torch holds freed memory until an event on it has passed. Waiting for
        the whole device would break any CUDA graph that another thread is capturing.
        """
        for device in self.blueprint.gpus:
            stream = torch.cuda.current_stream(device)
            if stream == torch.cuda.default_stream(device) or stream in self._streams:
                continue
            for tensor in itertools.chain(self._model.parameters(), self._model.buffers()):
                if tensor.device == device and type(tensor) in (Tensor, nn.Parameter):
                    tensor.record_stream(stream)
            self._streams.add(stream)

    @_never_compiled
    def _run_base(self, name: str, arguments: Any, options: Any) -> Any:
        with _turns(self.blueprint.quantised):
            return getattr(self.blueprint.base.runnable, name)(*arguments, **options)

    def _guarded(self, handle: nn.Module, name: str) -> Callable[..., Any]:
        method = getattr(handle, name)

        @functools.wraps(method)
        def guarded(*arguments: Any, **options: Any) -> Any:
            if self._handle is not handle:
                raise InputError(
                    "this version of the adapter has been unloaded",
                    "use `adapter.model` only inside its `with receiver.use(...)` block",
                )
            if self.blueprint.gpus:
                self._note_streams()
            if self._disablers and self in _disabled_trees.get():
                return self._run_base(name, arguments, options)
            if name == "generate" and self._narrow:
                with _turns(self.blueprint.stateful), self._generating(handle):
                    return method(*arguments, **options)
            with _turns(self.blueprint.stateful):
                return method(*arguments, **options)

        return guarded


@dataclass(frozen=True)
class _DisabledHere:
    """True in the threads and tasks that have disabled the tree's adapter, and in no others."""

    tree: Tree

    def __bool__(self) -> bool:
        return self.tree in _disabled_trees.get()


@dataclass
class _Known:
    """A structure that has been loaded before, and its trees that serve no version now."""

    blueprint: Blueprint
    spares: list[Tree]


class Trees:
    """Gives each version a tree, at the cost of a build only for a structure not seen lately.

    Any thread may call it. Its lock guards the table alone, and is never held for a build.
    """

    def __init__(self, classes: ModelClasses) -> None:
        self._classes = classes
        self._known: OrderedDict[Hashable, _Known] = OrderedDict()
        self._lock = threading.Lock()

    def take(self, config: lora.Config, tensors: Mapping[str, Tensor]) -> Tree:
        structure = _structure(config, tensors)
        with self._lock:
            known = self._known.get(structure)
            if known:
                self._known.move_to_end(structure)
                if known.spares:
                    return known.spares.pop()
        if known:
            return Tree(known.blueprint, structure)
        blueprint = draw_blueprint(self._classes.find(config, tensors), config, tensors)
        if blueprint.general:
            self._remember(structure, blueprint)
        return Tree(blueprint, structure)

    def give_back(self, tree: Tree) -> None:
        tree.unbind()
        if not tree.is_reusable:
            return
        with self._lock:
            known = self._known.get(tree.structure)
            if known and len(known.spares) < _MOST_SPARES:
                known.spares.append(tree)

    def clear(self) -> None:
        with self._lock:
            self._known.clear()

    def _remember(self, structure: Hashable, blueprint: Blueprint) -> None:
        with self._lock:
            self._known[structure] = _Known(blueprint, [])
            if len(self._known) > _MOST_STRUCTURES:
                self._known.popitem(last=False)


def _structure(config: lora.Config, tensors: Mapping[str, Tensor]) -> Hashable:
    """Equal for adapters that differ only in their values."""
    settled = dict(config)
    for key, value in config.items():
        # PEFT writes its sets in any order. The order of a pattern table's keys does matter.
        if key.endswith("_modules") and type(value) is list:
            settled[key] = sorted(map(str, value))
    shapes = tuple((key, tensor.dtype, tensor.shape) for key, tensor in tensors.items())
    return json.dumps(settled), shapes


def _turns(are_needed: bool) -> AbstractContextManager[Any]:
    return _TURNS if are_needed else nullcontext()
