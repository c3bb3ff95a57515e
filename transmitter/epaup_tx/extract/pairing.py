"""Two saved models' tensors, paired under the names that PEFT will look for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epaup.errors import InputError
from epaup.formats.base_model import SavedModel, StoredTensor
from epaup.lora import PREFIX
from epaup_tx.read.base_model import HEADS, VOCABULARY

FACTORED = ("linear", "transposed", "embedding")
_BLOCK_VALUES = 1 << 18


@dataclass(frozen=True)
class Parameter:
    """One parameter of the loaded model, in the two models' files."""

    layer: str
    name: str
    role: str
    """One of FACTORED, or "whole" or "bias" if PEFT can carry it, or empty if it cannot."""
    tuned: StoredTensor
    base: StoredTensor | None

    @property
    def keys(self) -> tuple[str, str]:
        pattern = "lora_embedding_{}" if self.role == "embedding" else "lora_{}.weight"
        stem = f"{PREFIX}{self.layer}."
        return stem + pattern.format("A"), stem + pattern.format("B")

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
    if base.is_quantised or tuned.is_quantised:
        raise InputError("a quantised model cannot be subtracted", "give the unquantised weights")
    model = tuned.skeleton
    if model is None or base.config.get("model_type") != model.config.model_type:
        kinds = f"{base.config.get('model_type')!r} and {tuned.config.get('model_type')!r}"
        raise InputError(
            f"the models must be of one architecture that transformers knows, not {kinds}",
            "check --base and --tuned",
        )
    aliases: dict[int, list[str]] = {}  # A tied weight is stored under one of its names.
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(id(parameter), []).append(name)
    unplaced = dict(tuned.tensors)
    for layer, module in model.named_modules():
        found = {}
        for name, parameter in module.named_parameters(recurse=False):
            names = [f"{layer}.{name}", *aliases[id(parameter)]]
            new, old = (next(filter(None, map(m.tensor, names)), None) for m in (tuned, base))
            if new is not None and new.shape and all(new.shape):
                unplaced.pop(new.entry.name, None)
                found[name] = (new, _counterpart(layer, new, old))
        role = _role(module, model) if all(old for _, old in found.values()) else "whole"
        for name, (new, old) in found.items():
            own = role if name == "weight" or role == "whole" else "bias" * (name == "bias")
            yield Parameter(layer, name, own, new, old)
    # Buffers, and tensors that transformers fuses or renames as it loads them.
    for name, new in unplaced.items():
        if (old := base.tensor(name)) and new.shape and all(new.shape) and old.shape == new.shape:
            layer, _, name = name.rpartition(".")
            yield Parameter(layer, name, "", new, old)


def _counterpart(layer: str, new: StoredTensor, old: StoredTensor | None) -> StoredTensor | None:
    """The base's tensor, or None for a new head or a grown vocabulary."""
    if old and old.shape == new.shape:
        return old
    grown = (
        old and VOCABULARY.fullmatch(layer.rpartition(".")[2]) and old.shape[1:] == new.shape[1:]
    )
    if grown or (old is None and not HEADS.isdisjoint(layer.split("."))):
        return None
    raise InputError(
        f"{new.entry.name} is {list(new.shape)} in the tuned model, but "
        f"{list(old.shape) if old else 'missing'} in the base",
        "give the model that it was tuned from with --base",
    )


def _role(module: Any, model: Any) -> str:
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    if isinstance(module, nn.Linear):
        return "linear"
    if isinstance(module, Conv1D):
        return "transposed"
    if type(module) is nn.Embedding:
        return "embedding"
    return "" if next(module.children(), None) or module is model else "whole"
