"""E-PAUP attached to a transformers model: a PEFT LoRA whose factors lie in frozen bases."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from epaup.errors import InputError
from epaup.formats.model_names import split_revision
from epaup.lora import PREFIX
from epaup.system.progress import Progress, silent
from epaup_tx.method.initial import base_name, initial_state
from epaup_tx.read.e_paup.settings import FACTORS, SCALE, Form, Settings, is_epaup
from epaup_tx.read.e_paup.state import (
    EMBEDDING,
    Side,
    State,
    guarded,
    read_state,
    write_state,
)
from epaup_tx.read.embedding import loaded_embedding
from epaup_tx.read.from_e_paup import check_table

_ADAPTER = "default"
_PEFT_FACTORS = {"left": "lora_B", "right": "lora_A"}


def attach(
    model: Any,
    form: Form = Settings.form,
    *,
    sample: Tensor | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> "EpaupModel":
    """Freeze a causal language model and give it a trainable E-PAUP adapter.

    `form` is "attention", "vocab" or "both"; `Settings` has the other keywords. `sample` is a
    batch of token ids, with no padding, of text to guard in place of what the model writes itself.
    """
    chosen = Settings(form, **settings)
    return EpaupModel(model, initial_state(model, chosen, sample, progress))


def load(model: Any, folder: str | os.PathLike[str]) -> "EpaupModel":
    """Attach a saved E-PAUP adapter, ready to train on. From now on, `model` is its base."""
    state = _read(Path(folder))
    return EpaupModel(model, dataclasses.replace(state, base=base_name(model) or state.base))


class EpaupModel(peft.PeftModelForCausalLM):
    """Trains, saves and resumes wherever a PEFT model does."""

    def __init__(self, model: Any, state: State[Tensor]) -> None:
        table = model.get_input_embeddings()
        check_table(state, loaded_embedding(table.weight), model.name_or_path)
        base, revision = split_revision(state.base)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            base_model_name_or_path=base,
            revision=revision,
            r=state.settings.rank,
            lora_alpha=int(SCALE * state.settings.rank),
            target_modules=list(state.targets),
            fan_in_fan_out=state.transposed,
        )
        # PEFT warns of merging into a tied head, and of a Linear head among Conv1D layers.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            super().__init__(model, config)
        config.fan_in_fan_out = state.transposed
        # Parameters, not buffers: DDP then sends the first process's to the others just once.
        self.frozen = nn.ParameterDict(
            {key: nn.Parameter(t.to(table.weight.device), False) for key, t in state.frozen.items()}
        )
        layers = {n: m for n, m in model.named_modules() if isinstance(m, LoraLayer)}
        unexpected = layers.keys() ^ set(state.modules)
        if unexpected:
            raise InputError(
                f"PEFT and E-PAUP disagree on whether {min(unexpected)} is adapted",
                "use the adapter's own base, and name only plain linear layers as targets",
            )
        self._factors: dict[str, _Factor] = {}
        for key, side in state.sides.items():
            module, _, end = key.rpartition(".")
            holder = getattr(layers[module], _PEFT_FACTORS[end])
            values = state.coefficients[key].to(holder[_ADAPTER].weight.device, copy=True)
            factor = _Factor(values, side, self.frozen, table, transpose=end == "right")
            holder[_ADAPTER] = self._factors[key] = factor
        self._described = dataclasses.replace(state, coefficients={}, frozen={})

    def epaup_state(self) -> State[Tensor]:
        """A copy of the factors as they are now. Training may go on."""
        coefficients = {
            key: factor.coefficients.detach().to("cpu", torch.float32, copy=True)
            for key, factor in self._factors.items()
        }
        frozen = {key: tensor.detach() for key, tensor in self.frozen.items()}
        return dataclasses.replace(self._described, coefficients=coefficients, frozen=frozen)

    def save_pretrained(  # type: ignore[override]
        self, save_directory: str | os.PathLike[str], *, is_main_process: bool = True, **_: Any
    ) -> None:
        """Write P's factors, and beside them the LoRA that they amount to, for stock PEFT."""
        if not is_main_process:
            return
        products = {}
        with torch.no_grad():
            for key, factor in self._factors.items():
                module, _dot, end = key.rpartition(".")
                products[f"{PREFIX}{module}.{_PEFT_FACTORS[end]}.{_ADAPTER}.weight"] = factor.weight
        folder = os.fspath(save_directory)
        super().save_pretrained(folder, save_embedding_layers=False, state_dict=products)
        write_state(Path(folder), self.epaup_state())

    def load_adapter(  # type: ignore[override]
        self, model_id: str | os.PathLike[str], adapter_name: str = _ADAPTER, **_: Any
    ) -> Any:
        """Take up a checkpoint's factors and bases. `Trainer` resumes through this."""
        if adapter_name != _ADAPTER:
            raise InputError("an E-PAUP model holds one adapter", "load another base for the other")
        saved = _read(Path(model_id))
        check_table(saved, loaded_embedding(self.get_input_embeddings().weight), self.name_or_path)
        ours = {**self.frozen, **{key: f.coefficients for key, f in self._factors.items()}}
        theirs = {**saved.frozen, **saved.coefficients}
        if saved.sides != self._described.sides or _shapes(ours) != _shapes(theirs):
            raise InputError(
                f"{model_id} was trained with {saved.settings}, not {self._described.settings}",
                "attach with the same settings, or use epaup_tx.method.load(model, folder)",
            )
        with torch.no_grad():
            for key, tensor in ours.items():
                tensor.copy_(theirs[key])
        return nn.modules.module._IncompatibleKeys([], [])


class _Factor(nn.Module):
    """Stands where PEFT keeps a LoRA's A or B, and computes it from its coefficients."""

    def __init__(
        self, values: Tensor, side: Side, frozen: nn.ParameterDict, table: Any, transpose: bool
    ) -> None:
        super().__init__()
        self.coefficients = nn.Parameter(values)
        self._side, self._transpose = side, transpose
        # In a tuple they are no children, which PEFT would unfreeze along with the adapter.
        self._shared = (frozen, table)

    @property
    def weight(self) -> Tensor:
        basis = self._frozen(self._side.basis)
        guard = self._frozen(self._side.guard)
        factor: Tensor = self.coefficients
        if basis is not None:
            # In the basis's dtype, since a cast of E would be a copy of it.
            factor = (basis @ factor.to(basis)).to(factor)
        if guard is not None:
            factor = guarded(factor, guard.to(factor))
        return factor.T if self._transpose else factor

    def _frozen(self, key: str) -> Tensor | None:
        frozen, table = self._shared
        if not key:
            return None
        matrix: Tensor = table.weight if key == EMBEDDING else frozen[key]
        return matrix

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, self.weight)


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in tensors.items()}


def _read(folder: Path) -> State[Tensor]:
    if not is_epaup(folder):
        raise InputError(
            f"{folder} has no {FACTORS} that was saved with its weights",
            "give a folder that an E-PAUP model saved; load an ordinary LoRA with PEFT",
        )
    return read_state(folder).converted(torch.tensor)
