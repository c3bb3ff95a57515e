"""Reading whole tensors from a model, however its trainer has spread them over the ranks."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from epaup.errors import InputError
from epaup.formats.base_model import LoadedMatrix, Matrix, matrix_shape
from epaup_tx.read.live.ranks import on_first_rank
from epaup_tx.read.live.tree import FSDP_INNER, Tree, layers_around

T = TypeVar("T")

_WATCHED_LAYERS, _WATCHED_VALUES = 3, 16
_SAMPLED_ROWS = 4


class Weights:
    """The tensors of a model that this process holds whole. Made anew at each step."""

    is_sharded = False

    def __init__(self, tree: Tree) -> None:
        self.tree = tree

    def signature(self) -> list[Any]:
        """Differs from an earlier one if a plan that was made then may no longer hold."""
        signature: list[Any] = []
        adapted = []
        for name, tensor in self.tree.tensors.items():
            signature += name, tensor.shape, tensor.dtype, tensor.requires_grad, tensor.is_cuda
            if name.endswith("num_batches_tracked"):
                signature.append(has_counted(tensor))
            elif name.endswith("base_layer.weight") and not tensor.requires_grad:
                adapted.append(tensor)
            if isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad:
                signature += id(tensor), _times_written(tensor)
        # PEFT merges through `.data`, which leaves no trace but in the values.
        return [*signature, *map(_first_values, _watched(adapted))]

    def described(self) -> Mapping[str, Tensor]:
        """Every tensor with its whole shape, though perhaps with no values."""
        return self.tree.tensors

    def gather(self, names: Sequence[str]) -> list[Tensor]:
        return [self.tree.tensors[name] for name in names]

    def sample(self, names: Sequence[str]) -> dict[str, Matrix]:
        """The first rows of those tensors that rank 0 could not read by itself."""
        return {}

    def agree(self, call: Callable[[], T]) -> T:
        """The result of a call, the same on every rank that takes part."""
        return call()


class _Sharded(Weights):
    """Every method is a collective, which all ranks must call together."""

    is_sharded = True

    def signature(self) -> list[Any]:
        signature = [(name, tensor.requires_grad) for name, tensor in self.tree.tensors.items()]
        # Gathering writes to a weight too, so only its values show a merge or a new base.
        adapted = [f"{p}weight" for p in self.tree.prefixes if p.endswith(".base_layer.")]
        return [*signature, *self._peek(_watched(adapted))]

    def described(self) -> Mapping[str, Tensor]:
        return _without_values(self.tree.tensors)

    def agree(self, call: Callable[[], T]) -> T:
        return on_first_rank(call)

    def _peek(self, names: Sequence[str]) -> list[bytes]:
        """How each begins, of those that exist. They are gathered one at a time."""
        return [_first_bytes(self.gather([name])[0]) for name in names if name in self.tree.tensors]


class _DTensors(_Sharded):
    """FSDP2, and tensor parallelism."""

    def gather(self, names: Sequence[str]) -> list[Tensor]:
        return [_full_tensor(tensor) for tensor in super().gather(names)]


class _Zero3(_Sharded):
    """DeepSpeed ZeRO-3, which leaves each parameter empty between its uses."""

    def gather(self, names: Sequence[str]) -> list[Tensor]:
        import deepspeed  # type: ignore[import-not-found, unused-ignore]

        parameters = super().gather(names)
        distinct = list({id(parameter): parameter for parameter in parameters}.values())
        with deepspeed.zero.GatheredParameters(distinct):
            return [parameter.detach().clone() for parameter in parameters]

    def sample(self, names: Sequence[str]) -> dict[str, Matrix]:
        return {name: _first_rows(self.gather([name])[0]) for name in names}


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
        copies = self._read(names, Tensor.clone)
        return [copies[name] for name in names]

    def sample(self, names: Sequence[str]) -> dict[str, Matrix]:
        return self._read(names, _first_rows)

    def _peek(self, names: Sequence[str]) -> list[bytes]:
        if "" in self._units:
            root: Any = self._units[""]
            root.check_is_root()  # Or FSDP would take the first that is opened for its root.
        else:
            self._outside_units()
        return list(self._read(names, _first_bytes).values())

    def _read(self, names: Sequence[str], copy: Callable[[Tensor], T]) -> dict[str, T]:
        by_unit = defaultdict(list)
        for name in names:
            by_unit[self._unit_of(name)].append(name)
        copies = {}
        for prefix, wanted in by_unit.items():
            with self._opened(prefix) as opened:
                found = [name for name in wanted if name in opened]
                copies.update({name: copy(opened[name].detach()) for name in found})
        return copies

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


def has_counted(counter: Tensor) -> bool:
    """Whether a batch norm has seen a batch since it was loaded, and so moved its statistics."""
    return _times_written(counter) > 0 and bool(counter)


def _times_written(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _watched(adapted: Sequence[T]) -> Sequence[T]:
    return adapted[:: max(1, len(adapted) // _WATCHED_LAYERS)]


def _first_bytes(weight: Tensor) -> bytes:
    """Whatever its dtype, since a quantised weight is stored under any."""
    values = weight.detach().flatten()[:_WATCHED_VALUES]
    return bytes(values.clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist())


def _first_values(weight: Tensor) -> bytes:
    is_plain = type(weight) is torch.nn.Parameter and weight.is_floating_point()
    if not is_plain or weight.is_meta or weight.ndim != 2 or not weight.numel():
        return b""
    return _first_bytes(weight.detach()[0])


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


def _first_rows(weight: Tensor) -> Matrix:
    rows = weight.reshape(matrix_shape(tuple(weight.shape)))[:_SAMPLED_ROWS]
    return LoadedMatrix(rows.to("cpu", copy=True))
