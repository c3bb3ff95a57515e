"""A full fine-tune as an adapter, worked out one tensor at a time."""

import dataclasses
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from epaup.errors import InputError, require_extra
from epaup.formats.base_model import SavedModel, StoredTensor, download_base
from epaup.formats.dtypes import CODES, DTYPES
from epaup.formats.safetensors import read_tensors, write_tensors
from epaup.lora import CONFIG, PREFIX, WEIGHTS, plain_config, read_config
from epaup.system.progress import Progress, silent
from epaup_tx.extract.pairing import FACTORED, Parameter, pair_up
from epaup_tx.linalg.randomised import energy, leading_factors, squared_residual
from epaup_tx.linalg.svd import Array
from epaup_tx.pack.packer import full_size
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.base_model import check_base_name
from epaup_tx.read.files import config_bytes, snapshot, write_folder
from epaup_tx.read.saved.companions import companions
from epaup_tx.reduce.budget import EXACT, Budget
from epaup_tx.reduce.reducer import reduce_adapter

DEFAULT_RANK, MAX_RANK = 64, 512


@dataclass(frozen=True)
class Extracted:
    folder: Path
    rank: int
    layers: int
    error: float
    """Relative Frobenius error of all changes but those carried, which are exact."""
    size_bytes: int
    wire_bytes: int
    carried: tuple[str, ...]
    """Changed tensors that are not low-rank, and are in the adapter whole."""
    left_out: tuple[str, ...]
    """Changed tensors that are not in the adapter. They count in `error`."""


def extract(
    base: str | os.PathLike[str],
    tuned: str | os.PathLike[str],
    out: str | os.PathLike[str],
    budget: Budget = EXACT,
    *,
    carry: bool = True,
    progress: Progress = silent,
) -> Extracted:
    """Write the difference of two models as a stock PEFT LoRA. Both are folders or Hub ids.

    Without `carry`, changes that are not low-rank are left out, so that every engine serves it.
    """
    require_extra("peft", "extract")
    out = Path(out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already", "give --out a new or empty folder")
    name = check_base_name(os.fspath(base))
    name = str(Path(name).resolve()) if Path(name).is_dir() else name
    before = SavedModel.at(download_base(name))
    after = SavedModel.at(download_base(check_base_name(os.fspath(tuned), "tuned")))
    # A tokenizer ships only if it is not the base's own.
    own, theirs = companions(after.folder), companions(before.folder)
    same = all(snapshot(file) == snapshot(theirs.get(key, b"")) for key, file in own.items())
    start = Adapter({} if same else own, name)
    difference = _Difference(list(pair_up(before, after)), after, carry, progress)
    adapter = difference.within(budget, start)
    files = {key: snapshot(file) for key, file in adapter.files.items()}
    write_folder(out, files)
    return Extracted(
        out,
        read_config(files[CONFIG])["r"],
        len(difference.factored),
        adapter.error,
        sum(map(len, files.values())),
        full_size(adapter),
        tuple(difference.carried),
        tuple(difference.left_out),
    )


class _Difference:
    """The changes from one model to another, sorted into factored, carried and left out."""

    def __init__(
        self, parameters: list[Parameter], tuned: SavedModel, carry: bool, progress: Progress
    ) -> None:
        self._parameters, self._tuned, self._progress = parameters, tuned, progress
        self.factored = [p for p in parameters if p.role in FACTORED]
        changed = {p: _energy(p, p.change()) for p in parameters if p.role not in FACTORED}
        self._carried = [p for p, moved in changed.items() if moved and p.role and carry]
        lost = [p for p, moved in changed.items() if moved and not (p.role and carry)]
        if grown := [p for p in lost if p.base is None]:
            raise InputError(
                f"{grown[0].layer}.{grown[0].name} is new or resized, and would be left out",
                "drop --low-rank-only" if grown[0].role else "publish the whole model instead",
            )
        self._lost = sum(changed[p] for p in lost)
        self._total = self._lost
        self.carried = [f"{p.layer}.{p.name}" for p in self._carried]
        self.left_out = [f"{p.layer}.{p.name}" for p in lost]

    def within(self, budget: Budget, start: Adapter) -> Adapter:
        rank, bound = budget.rank or DEFAULT_RANK, budget.max_error
        full = max((min(p.tuned.shape) for p in self.factored), default=1)
        widest = min(budget.rank or MAX_RANK, full)
        # Once quantised, a kept value costs about two bits.
        per_rank = sum(sum(p.tuned.shape) for p in self.factored) / 4
        while not budget.rank and rank < widest and rank * per_rank < (budget.max_bytes or 0):
            rank *= 2
        adapter = self._at_rank(min(rank, widest), budget, start)
        # Quantisation needs its share of the error too.
        while (
            not budget.rank and rank < widest and bound is not None and adapter.error > 0.7 * bound
        ):
            del adapter
            adapter = self._at_rank(min(rank := 2 * rank, widest), budget, start)
        if not (budget.quantises or budget.project):
            return adapter
        for _ in range(4):
            reduced = reduce_adapter(adapter, budget, None, self._progress)
            error = self._error(read_tensors(snapshot(reduced.files[WEIGHTS])))
            if bound is None or error <= bound:
                return dataclasses.replace(reduced, error=error)
            # The errors of truncation and of rounding were not quite orthogonal.
            budget = dataclasses.replace(budget, max_error=reduced.error * (bound / error) ** 2)
        raise InputError(f"the error stays at {error:.3g}, over {bound:g}", "raise --max-error")

    def _at_rank(self, rank: int, budget: Budget, start: Adapter) -> Adapter:
        arrays: dict[str, Array] = {}
        found: dict[StoredTensor, _Factored] = {}
        changed, residual, self._total = [], self._lost, self._lost
        for parameter in self._each(f"factoring at rank {rank}"):
            if parameter.tuned not in found:  # A tied head is factored once.
                found[parameter.tuned] = _factored(parameter, rank, budget)
            if (one := found[parameter.tuned]).energy:
                a, b = (one.b, one.a) if parameter.is_transposed else (one.a, one.b)
                arrays.update(zip(parameter.keys, (a, b.T), strict=True))
                changed.append(parameter)
                residual += one.residual
                self._total += one.energy
        self.factored = changed
        if not changed:
            raise InputError(
                "no linear layer or embedding differs between the two models",
                "check --base and --tuned",
            )
        files = {
            CONFIG: config_bytes(self._config(rank, start.base)),
            WEIGHTS: write_tensors({**arrays, **self._whole()}),
        }
        error = math.sqrt(residual / self._total)
        return dataclasses.replace(start, files={**start.files, **files}, error=error)

    def _error(self, arrays: dict[str, Array]) -> float:
        residual = self._lost + sum(_residual(p, arrays) for p in self._each("measuring the error"))
        return math.sqrt(residual / self._total)

    def _each(self, task: str) -> Iterator[Parameter]:
        for done, parameter in enumerate(self.factored):
            self._progress(task, done, len(self.factored))
            yield parameter

    @property
    def _saved_layers(self) -> set[str]:
        return {p.layer for p in self._carried if p.role == "whole"}

    def _whole(self) -> dict[str, Array]:
        """PEFT replaces a saved layer whole, so its unchanged parameters go along."""
        saved, adapted = self._saved_layers, {p.layer for p in self.factored}
        return {
            f"{PREFIX}{p.layer}{'.base_layer' * (p.layer in adapted)}.{p.name}": np.fromfile(
                p.tuned.path,
                DTYPES[p.tuned.entry.dtype],
                math.prod(p.tuned.shape),
                offset=p.tuned.entry.start,
            ).reshape(p.tuned.shape)
            for p in {*self._carried, *(p for p in self._parameters if p.layer in saved)}
        }

    def _config(self, rank: int, base: str) -> dict[str, Any]:
        model, saved = self._tuned.skeleton, self._saved_layers
        generates = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
        return plain_config(
            rank,
            rank,
            (p.layer for p in self.factored),
            task_type=generates if model.can_generate() else None,
            base_model_name_or_path=base,
            inference_mode=True,
            fan_in_fan_out=any(p.role == "transposed" for p in self.factored),
            modules_to_save=sorted(saved) or None,
            bias="all" if any(p.layer not in saved for p in self._carried) else "none",
        )


class _Factored(NamedTuple):
    """A change as it is stored, near bᵀ a."""

    a: Array
    b: Array
    energy: float
    residual: float


def _factored(parameter: Parameter, rank: int, budget: Budget) -> _Factored:
    change = parameter.change()
    if not (moved := _energy(parameter, change)):
        return _Factored(np.empty(0), np.empty(0), 0, 0)
    dtype = DTYPES[CODES[budget.dtype] if budget.dtype else parameter.tuned.entry.dtype]
    a, b = (side.astype(dtype) for side in leading_factors(change, rank))
    return _Factored(a, b, moved, squared_residual(change, a, b))


def _residual(parameter: Parameter, arrays: dict[str, Array]) -> float:
    a, b = arrays[parameter.keys[0]], arrays[parameter.keys[1]].T
    return squared_residual(parameter.change(), *((b, a) if parameter.is_transposed else (a, b)))


def _energy(parameter: Parameter, change: Array) -> float:
    moved = energy(change)
    if not math.isfinite(moved):
        raise InputError(
            f"{parameter.tuned.entry.name} holds NaN or infinite values in one of the models",
            "use an earlier checkpoint",
        )
    return moved
