"""The changes from one model to another, as a LoRA of any rank. One tensor is held at a time."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epaup.errors import InputError
from epaup.formats.base_model import SavedModel, StoredTensor
from epaup.formats.dtypes import CODES, DTYPES
from epaup.formats.model_names import HEADS, is_vocabulary
from epaup.formats.safetensors import read_tensors, write_tensors
from epaup.lora import CONFIG, PREFIX, WEIGHTS, plain_config
from epaup.system.progress import Progress
from epaup_tx.linalg.svd import Array, energy, leading_factors, squared_residual
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.files import config_bytes, snapshot

Role = Literal["linear", "transposed", "embedding", "whole", "bias", "none"]
"""How an adapter can hold a change: as LoRA factors, as a whole layer, as a bias, or not at all."""

FACTORED = ("linear", "transposed", "embedding")
_BLOCK_VALUES = 1 << 18


@dataclass(frozen=True)
class _Parameter:
    """One parameter of the loaded model, in the two models' files."""

    layer: str
    name: str
    role: Role
    tuned: StoredTensor
    base: StoredTensor | None
    """None for a new head or a grown vocabulary."""

    @property
    def full_name(self) -> str:
        return f"{self.layer}.{self.name}"

    @property
    def keys(self) -> tuple[str, str]:
        """Those of its A and its B in an adapter."""
        stem = f"{PREFIX}{self.layer}"
        if self.role == "embedding":
            return f"{stem}.lora_embedding_A", f"{stem}.lora_embedding_B"
        return f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"

    @property
    def is_transposed(self) -> bool:
        """Whether it is stored as (inputs, outputs)."""
        return self.role in ("transposed", "embedding")

    def change(self) -> NDArray[np.float32]:
        """Tuned minus base."""
        change = np.empty(self.tuned.shape, np.float32)
        step = max(1, _BLOCK_VALUES * len(change) // change.size)
        for row in range(0, len(change), step):
            before = self.base.rows(row, row + step) if self.base else 0
            with np.errstate(all="ignore"):
                np.subtract(self.tuned.rows(row, row + step), before, out=change[row : row + step])
        return change


def pair_up(base: SavedModel, tuned: SavedModel) -> Iterator[_Parameter]:
    model = _shared_skeleton(base, tuned)
    aliases = defaultdict(list)  # A tied weight is stored under one of its names.
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases[id(parameter)].append(name)
    unplaced = dict(tuned.tensors)
    for layer, module in model.named_modules():
        pairs = {}
        for name, parameter in module.named_parameters(recurse=False):
            names = [f"{layer}.{name}", *aliases[id(parameter)]]
            new = _first_stored(tuned, names)
            if new and _has_values(new):
                unplaced.pop(new.entry.name, None)
                pairs[name] = new, _counterpart(layer, new, _first_stored(base, names))
        is_new = any(old is None for _, old in pairs.values())
        role = "whole" if is_new else _role_of_layer(module, model)
        for name, (new, old) in pairs.items():
            yield _Parameter(layer, name, _role_of_parameter(name, role), new, old)
    # Buffers, and tensors that transformers fuses or renames as it loads them.
    for stored_name, new in unplaced.items():
        old = base.tensor(stored_name)
        if old and _has_values(new) and old.shape == new.shape:
            layer, _, name = stored_name.rpartition(".")
            yield _Parameter(layer, name, "none", new, old)


def _shared_skeleton(base: SavedModel, tuned: SavedModel) -> Any:
    if base.is_quantised or tuned.is_quantised:
        raise InputError("a quantised model cannot be subtracted", "give the unquantised weights")
    model = tuned.skeleton
    if model is None or base.config.get("model_type") != model.config.model_type:
        kinds = f"{base.config.get('model_type')!r} and {tuned.config.get('model_type')!r}"
        raise InputError(
            f"the models must be of one architecture that transformers knows, not {kinds}",
            "check --base and --tuned",
        )
    return model


def _first_stored(model: SavedModel, names: list[str]) -> StoredTensor | None:
    return next(filter(None, map(model.tensor, names)), None)


def _has_values(tensor: StoredTensor) -> bool:
    return bool(tensor.shape) and all(tensor.shape)


def _counterpart(layer: str, new: StoredTensor, old: StoredTensor | None) -> StoredTensor | None:
    """The base's tensor, or None for a new head or a grown vocabulary."""
    if old is None:
        if not HEADS.isdisjoint(layer.split(".")):
            return None
    elif old.shape == new.shape:
        return old
    elif is_vocabulary(layer) and old.shape[1:] == new.shape[1:]:
        return None
    raise InputError(
        f"{new.entry.name} is {list(new.shape)} in the tuned model, but "
        f"{list(old.shape) if old else 'missing'} in the base",
        "give the model that it was tuned from with --base",
    )


def _role_of_layer(module: Any, model: Any) -> Role:
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    if isinstance(module, nn.Linear):
        return "linear"
    if isinstance(module, Conv1D):
        return "transposed"
    if type(module) is nn.Embedding:
        return "embedding"
    if module is model or list(module.children()):
        return "none"
    return "whole"


def _role_of_parameter(name: str, layer_role: Role) -> Role:
    if name == "weight" or layer_role == "whole":
        return layer_role
    return "bias" if name == "bias" else "none"


class Difference:
    """Each changed parameter is factored, carried whole, or left out.

    Energies and residuals are squared Frobenius norms. Those carried are exact, and in neither.
    """

    def __init__(
        self, base: SavedModel, tuned: SavedModel, carry: bool, progress: Progress
    ) -> None:
        self._parameters = list(pair_up(base, tuned))
        self._tuned = tuned
        self._progress = progress
        self.factored: list[_Parameter] = []
        """Until the first `at_rank`, this also has those that did not change."""
        self.carried: list[_Parameter] = []
        self.left_out: list[_Parameter] = []
        self._energy_left_out = 0.0
        self._energy = 0.0
        for parameter in self._parameters:
            self._sort(parameter, carry)

    def at_rank(self, rank: int, dtype: str | None, start: Adapter) -> Adapter:
        """`start`, with the config and weights of the best LoRA of this rank."""
        arrays: dict[str, Array] = {}
        done: dict[StoredTensor, _Factored | None] = {}
        changed = []
        residual = self._energy = self._energy_left_out
        for parameter in self._each(f"factoring at rank {rank}"):
            if parameter.tuned not in done:  # A tied head is factored once.
                done[parameter.tuned] = _factor(parameter, rank, dtype)
            factors = done[parameter.tuned]
            if factors is None:
                continue
            a, b = _as_oriented(parameter, factors.a, factors.b)
            arrays.update(zip(parameter.keys, (a, b.T), strict=True))
            changed.append(parameter)
            residual += factors.residual
            self._energy += factors.energy
        self.factored = changed
        if not changed:
            raise InputError(
                "no linear layer or embedding differs between the two models",
                "check --base and --tuned",
            )
        files = {
            **start.files,
            CONFIG: config_bytes(self._config(rank, start.base)),
            WEIGHTS: write_tensors(arrays | self._whole_tensors()),
        }
        return dataclasses.replace(start, files=files, error=math.sqrt(residual / self._energy))

    def error_of(self, adapter: Adapter) -> float:
        """The relative error of a reduced copy of the last adapter, against the models."""
        arrays = read_tensors(snapshot(adapter.files[WEIGHTS]))
        residual = self._energy_left_out
        for parameter in self._each("measuring the error"):
            key_a, key_b = parameter.keys
            a, b = _as_oriented(parameter, arrays[key_a], arrays[key_b].T)
            residual += squared_residual(parameter.change(), a, b)
        return math.sqrt(residual / self._energy)

    def _sort(self, parameter: _Parameter, carry: bool) -> None:
        if parameter.role in FACTORED:
            self.factored.append(parameter)
            return
        moved = _finite_energy(parameter, parameter.change())
        if not moved:
            return
        can_be_carried = parameter.role != "none"
        if carry and can_be_carried:
            self.carried.append(parameter)
        elif parameter.base is None:
            raise InputError(
                f"{parameter.full_name} is new or resized, and would be left out",
                "drop --low-rank-only" if can_be_carried else "publish the whole model instead",
            )
        else:
            self.left_out.append(parameter)
            self._energy_left_out += moved

    def _each(self, task: str) -> Iterator[_Parameter]:
        for done, parameter in enumerate(self.factored):
            self._progress(task, done, len(self.factored))
            yield parameter

    @property
    def _saved_layers(self) -> set[str]:
        return {parameter.layer for parameter in self.carried if parameter.role == "whole"}

    def _whole_tensors(self) -> dict[str, Array]:
        """PEFT replaces a saved layer whole, so its unchanged parameters go along."""
        saved = self._saved_layers
        adapted = {parameter.layer for parameter in self.factored}
        along = [parameter for parameter in self._parameters if parameter.layer in saved]
        tensors = {}
        for parameter in {*self.carried, *along}:
            wrapper = ".base_layer" if parameter.layer in adapted else ""
            key = f"{PREFIX}{parameter.layer}{wrapper}.{parameter.name}"
            tensors[key] = _read_exactly(parameter.tuned)
        return tensors

    def _config(self, rank: int, base: str) -> dict[str, Any]:
        saved = self._saved_layers
        carries_biases = any(parameter.layer not in saved for parameter in self.carried)
        return plain_config(
            rank,
            rank,
            (parameter.layer for parameter in self.factored),
            task_type=_task_of(self._tuned.skeleton),
            base_model_name_or_path=base,
            inference_mode=True,
            fan_in_fan_out=any(parameter.role == "transposed" for parameter in self.factored),
            modules_to_save=sorted(saved) or None,
            bias="all" if carries_biases else "none",
        )


class _Factored(NamedTuple):
    """A change as it is stored, near bᵀ a."""

    a: Array
    b: Array
    energy: float
    residual: float


def _factor(parameter: _Parameter, rank: int, dtype: str | None) -> _Factored | None:
    """None if the parameter did not change."""
    change = parameter.change()
    moved = _finite_energy(parameter, change)
    if not moved:
        return None
    code = CODES[dtype] if dtype else parameter.tuned.entry.dtype
    a, b = (side.astype(DTYPES[code]) for side in leading_factors(change, rank))
    return _Factored(a, b, moved, squared_residual(change, a, b))


def _as_oriented(parameter: _Parameter, a: Array, b: Array) -> tuple[Array, Array]:
    """From the factors of the stored matrix to PEFT's, or back."""
    return (b, a) if parameter.is_transposed else (a, b)


def _finite_energy(parameter: _Parameter, change: Array) -> float:
    moved = energy(change)
    if not math.isfinite(moved):
        raise InputError(
            f"{parameter.tuned.entry.name} holds NaN or infinite values in one of the models",
            "use an earlier checkpoint",
        )
    return moved


def _read_exactly(tensor: StoredTensor) -> Array:
    dtype, count = DTYPES[tensor.entry.dtype], math.prod(tensor.shape)
    return np.fromfile(tensor.path, dtype, count, offset=tensor.entry.start).reshape(tensor.shape)


def _task_of(model: Any) -> str | None:
    if not model.can_generate():
        return None
    return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
