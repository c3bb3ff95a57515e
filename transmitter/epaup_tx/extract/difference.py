"""The changes from one model to another, as a LoRA of any rank. One tensor is held at a time."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from epaup.errors import InputError
from epaup.formats.base_model import SavedModel, StoredTensor
from epaup.formats.dtypes import CODES, DTYPES
from epaup.formats.safetensors import read_tensors, write_tensors
from epaup.lora import CONFIG, PREFIX, WEIGHTS, plain_config
from epaup.system.progress import Progress
from epaup_tx.extract.pairing import FACTORED, Parameter, pair_up
from epaup_tx.linalg.randomised import energy, leading_factors, squared_residual
from epaup_tx.linalg.svd import Array
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.files import config_bytes, snapshot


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
        self.factored: list[Parameter] = []
        """Until the first `at_rank`, this also has those that did not change."""
        self.carried: list[Parameter] = []
        self.left_out: list[Parameter] = []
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

    def _sort(self, parameter: Parameter, carry: bool) -> None:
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

    def _each(self, task: str) -> Iterator[Parameter]:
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


def _factor(parameter: Parameter, rank: int, dtype: str | None) -> _Factored | None:
    """None if the parameter did not change."""
    change = parameter.change()
    moved = _finite_energy(parameter, change)
    if not moved:
        return None
    code = CODES[dtype] if dtype else parameter.tuned.entry.dtype
    a, b = (side.astype(DTYPES[code]) for side in leading_factors(change, rank))
    return _Factored(a, b, moved, squared_residual(change, a, b))


def _as_oriented(parameter: Parameter, a: Array, b: Array) -> tuple[Array, Array]:
    """From the factors of the stored matrix to PEFT's, or back."""
    return (b, a) if parameter.is_transposed else (a, b)


def _finite_energy(parameter: Parameter, change: Array) -> float:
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
