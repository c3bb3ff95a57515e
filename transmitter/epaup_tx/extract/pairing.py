"""Two saved models' tensors, paired under the names that PEFT will look for."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from epaup.errors import InputError
from epaup.formats.base_model import SavedModel, StoredTensor
from epaup.formats.model_names import HEADS, is_vocabulary
from epaup.lora import PREFIX

Role = Literal["linear", "transposed", "embedding", "whole", "bias", "none"]
"""How an adapter can hold a change: as LoRA factors, as a whole layer, as a bias, or not at all."""

FACTORED = ("linear", "transposed", "embedding")
_BLOCK_VALUES = 1 << 18


@dataclass(frozen=True)
class Parameter:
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


def pair_up(base: SavedModel, tuned: SavedModel) -> Iterator[Parameter]:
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
            yield Parameter(layer, name, _role_of_parameter(name, role), new, old)
    # Buffers, and tensors that transformers fuses or renames as it loads them.
    for stored_name, new in unplaced.items():
        old = base.tensor(stored_name)
        if old and _has_values(new) and old.shape == new.shape:
            layer, _, name = stored_name.rpartition(".")
            yield Parameter(layer, name, "none", new, old)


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
