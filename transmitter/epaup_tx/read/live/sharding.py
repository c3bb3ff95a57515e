"""Reading whole tensors from a model, however its trainer has spread them over the ranks."""

import contextlib
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed
from torch.nn import Module

from epaup.base.loaded import has_plain_values
from epaup.errors import InputError
from epaup.formats.base_model import matrix_shape
from epaup.formats.model_names import FSDP_INNER, plain_name
from epaup_tx.read.live.ranks import is_first_rank, on_first_rank
from epaup_tx.read.live.tree import Tree, layers_around
from epaup_tx.read.live.windows import Window

T = TypeVar("T")

_FORM = operator.attrgetter("shape", "dtype", "requires_grad", "device")


class Held(NamedTuple):
    """How much of a weight's start can be read at each step, as a matrix with so many columns."""

    rows: int = 0
    width: int = 0
    columns: int = 0


class Weights:
    """The tensors of a model that this process holds whole. Made anew at each step."""

    is_sharded = False

    def __init__(self, tree: Tree) -> None:
        self.tree = tree

    def signature(self) -> list[Any]:
        """The model's structure, for which a plan holds. It reads no values."""
        tensors = self.tree.tensors.values()
        return [*self._names(), list(map(_FORM, tensors)), len(set(map(id, tensors)))]

    def described(self) -> Mapping[str, Tensor]:
        """Every tensor with its whole shape, though perhaps with no values."""
        return self.tree.tensors

    def gather(self, names: Sequence[str]) -> list[Tensor]:
        return [self.tree.tensors[name] for name in names]

    def held(self, name: str, whole: Tensor) -> Held:
        """On rank 0. Nothing, if its values are packed or offloaded."""
        piece, shape = self._own_piece(self.tree.tensors[name]), tuple(whole.shape)
        if not has_plain_values(piece):
            return Held()
        rows, columns = matrix_shape(shape)
        if piece.ndim == 2:
            return Held(piece.shape[0], piece.shape[1], columns)
        if piece.ndim > 2 and piece.shape[1:] != shape[1:]:
            return Held()
        rows = min(rows, max(1, piece.numel() // columns))
        return Held(rows, min(columns, piece.numel()), columns)

    def cut(self, windows: Sequence[Window]) -> list[Tensor]:
        """The values in each window, for rank 0."""
        return [window.cut(self.tree.tensors[window.name]) for window in windows]

    def agree(self, call: Callable[[], T]) -> T:
        """The result of a call, the same on every rank that takes part. It waits for a GPU."""
        return call()

    def _own_piece(self, tensor: Any) -> Any:
        return tensor

    def _names(self) -> list[Any]:
        return [list(self.tree.tensors), list(map(type, self.tree.modules))]


class _Sharded(Weights):
    """Every method is a collective, which all ranks must call together."""

    is_sharded = True

    def signature(self) -> list[Any]:
        """Only what is alike on every rank, so that all make a new plan together, unasked."""
        tensors = self.tree.tensors.values()
        return [*self._names(), [(self._shape(each), each.requires_grad) for each in tensors]]

    def described(self) -> Mapping[str, Tensor]:
        return _without_values(self.tree.tensors)

    def cut(self, windows: Sequence[Window]) -> list[Tensor]:
        """Rank 0 holds the start of every tensor, which is enough."""
        tensors, windows = self.tree.tensors, windows if is_first_rank() else ()
        return [window.cut(self._current_piece(tensors[window.name])) for window in windows]

    def agree(self, call: Callable[[], T]) -> T:
        return on_first_rank(call)

    def _current_piece(self, tensor: Any) -> Any:
        return self._own_piece(tensor)

    def _shape(self, tensor: Tensor) -> Any:
        return getattr(tensor, "ds_shape", tensor.shape)


class _DTensors(_Sharded):
    """FSDP2, and tensor parallelism."""

    def gather(self, names: Sequence[str]) -> list[Tensor]:
        return [_full_tensor(tensor) for tensor in super().gather(names)]

    def _own_piece(self, tensor: Any) -> Any:
        return getattr(tensor, "_local_tensor", tensor)


class _Zero3(_Sharded):
    """DeepSpeed ZeRO-3, which leaves each parameter empty between its uses."""

    def gather(self, names: Sequence[str]) -> list[Tensor]:
        import deepspeed  # type: ignore[import-not-found, unused-ignore]

        parameters = super().gather(names)
        distinct = list({id(parameter): parameter for parameter in parameters}.values())
        with deepspeed.zero.GatheredParameters(distinct):
            return [parameter.detach().clone() for parameter in parameters]

    def _own_piece(self, tensor: Any) -> Any:
        return getattr(tensor, "ds_tensor", tensor)

    def _current_piece(self, tensor: Any) -> Any:
        """While it is gathered, the model computes with that copy, which may have been written."""
        status = getattr(tensor, "ds_status", None)
        return tensor if status is None or status.name == "AVAILABLE" else tensor.ds_tensor


class _Fsdp1(_Sharded):
    """FSDP1, which keeps the parameters of each wrapped module in one flat shard."""

    def __init__(self, tree: Tree) -> None:
        super().__init__(tree)
        pairs = zip(tree.prefixes, tree.modules, strict=True)
        self._units = {prefix: module for prefix, module in pairs if FSDP_INNER in module._modules}

    def described(self) -> Mapping[str, Tensor]:
        tensors = {}
        # The outermost unit comes first. FSDP takes the first that it opens for its root.
        for prefix in dict.fromkeys(["", *self._units]):
            with self._opened(prefix) as opened:
                tensors.update(_without_values(opened))
        return tensors

    def gather(self, names: Sequence[str]) -> list[Tensor]:
        by_unit = defaultdict(list)
        for name in names:
            by_unit[self._unit_of(name)].append(name)
        copies = {}
        for prefix, wanted in by_unit.items():
            with self._opened(prefix) as opened:
                copies.update({name: opened[name].detach().clone() for name in wanted})
        return [copies[name] for name in names]

    def held(self, name: str, whole: Tensor) -> Held:
        is_float = whole.is_floating_point() and whole.dtype.itemsize > 1
        is_alias = name not in self.tree.tensors and plain_name(name) not in self._shards
        if is_alias or not is_float or not whole.numel():  # A tied weight has one name here.
            return Held()
        rows, columns = matrix_shape(tuple(whole.shape))
        return Held(rows, columns, columns)

    def cut(self, windows: Sequence[Window]) -> list[Tensor]:
        """A shard begins anywhere in a tensor, so each rank gives the values that it has."""
        device: Any = next(iter(self._units.values())).compute_device
        parts = []
        for window in windows:
            shard = self._shards.get(plain_name(window.name))
            part = (
                _in_shard(window, *shard) if shard else window.cut(self.tree.tensors[window.name])
            )
            parts.append(part.to(device, torch.float32, non_blocking=True))
        if not parts:
            return []
        values = torch.cat(parts)
        distributed.all_reduce(values, distributed.ReduceOp.MAX)
        return list(values.split(list(map(len, parts))))

    @functools.cached_property
    def _shards(self) -> dict[str, tuple[Tensor, Any]]:
        """For each parameter, this rank's shard of its unit, and which part of it is there."""
        shards = {}
        for prefix, unit in self._units.items():
            flat: Any = unit._flat_param
            if flat is not None:
                for name, info in zip(flat._fqns, flat._shard_param_infos, strict=True):
                    shards[plain_name(prefix + name)] = flat._local_shard, info
        return shards

    def _shape(self, tensor: Tensor) -> Any:
        """Each rank sees another, and FSDP1 lets none change."""

    @contextlib.contextmanager
    def _opened(self, prefix: str) -> Iterator[dict[str, Tensor]]:
        """One unit's own tensors, whole. Opening all at once would need the model's full size."""
        if prefix not in self._units:
            yield self._outside_units()
            return
        unit: Any = self._units[prefix]
        with unit.summon_full_params(unit, recurse=False, writeback=False):
            tensors = Tree(unit, prefix).tensors
            yield {name: tensors[name] for name in tensors if self._unit_of(name) == prefix}

    def _outside_units(self) -> dict[str, Tensor]:
        tensors = {name: t for name, t in self.tree.tensors.items() if not self._unit_of(name)}
        if any(map(_is_flat_shard, tensors.values())):
            raise InputError(
                "this model's weights are shards of an FSDP wrapper that was not given",
                "give the outermost FullyShardedDataParallel, on every rank",
            )
        return tensors

    def _unit_of(self, name: str) -> str:
        while name:
            name = name[: name.rfind(".", 0, -1) + 1]
            if name in self._units:
                break
        return name


def open_weights(source: Module) -> Weights:
    """The weights of a model, which may still be inside its trainer's wrappers."""
    layers = layers_around(source)
    root = next((layer for layer in layers if FSDP_INNER in layer._modules), layers[-1])
    tree = Tree(root)
    kinds = set(map(type, tree.modules))
    if any(hasattr(kind, "reshard") for kind in kinds):
        # After a forward pass, FSDP2 may show rounded copies in place of the parameters.
        for module in tree.modules:
            if hasattr(type(module), "reshard"):
                module.reshard()  # type: ignore[operator]
        return _DTensors(Tree(root))
    if any(hasattr(kind, "full_tensor") for kind in set(map(type, tree.tensors.values()))):
        return _DTensors(tree)
    marks = set().union(*map(vars, tree.tensors.values()))
    if "ds_id" in marks:
        return _Zero3(tree)
    has_units = any(hasattr(kind, "summon_full_params") for kind in kinds)
    if has_units or not marks.isdisjoint(("_fsdp_flattened", "_is_flat_param")):
        return _Fsdp1(tree)
    return Weights(tree)


def times_written(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _in_shard(window: Window, shard: Tensor, info: Any) -> Tensor:
    """The values of a window, with -inf for those that other ranks hold."""
    places = window.places(shard.device)
    if not info.in_shard:
        return torch.full(places.shape, -math.inf, device=shard.device)
    places = places - info.intra_param_start_idx
    nearest = places.clamp(0, info.numel_in_shard - 1)
    return shard.detach()[nearest + info.offset_in_shard].masked_fill(places != nearest, -math.inf)


def _is_flat_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "_fsdp_flattened") or hasattr(tensor, "_is_flat_param")


def _without_values(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Stand-ins on the meta device. Tied tensors stay one."""
    stand_ins = {}
    for tensor in tensors.values():
        shape = getattr(tensor, "ds_shape", tensor.shape)
        stand_in = torch.empty(shape, dtype=tensor.dtype, device="meta")
        stand_ins[id(tensor)] = stand_in.requires_grad_(tensor.requires_grad)
    return {name: stand_ins[id(tensor)] for name, tensor in tensors.items()}


def _full_tensor(tensor: Any) -> Tensor:
    if hasattr(tensor, "full_tensor"):
        # An offloaded shard is on the CPU, where NCCL cannot reach it.
        tensor = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    whole: Tensor = tensor
    return whole
