"""A LoRA as a list of updates ΔW = bᵀ a, with their spectra and the error of any replacement.

Everything is computed from r x r Gram matrices, so no update is ever formed, each factor is
read once a pass, and numpy is enough.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from epaup import lora
from epaup.codec.grid import Grid
from epaup.errors import InputError
from epaup.formats.dtypes import first_non_finite, widen
from epaup.lora import Config, Module, Tensors
from epaup.system.parallel import MOST_THREADS, in_order
from epaup.system.progress import Progress
from epaup_tx.linalg.products import MOST_TILED_RANK, gram
from epaup_tx.linalg.svd import Array, core_svd

Result = TypeVar("Result")

_INEXACT = frozenset(lora.VARIANTS) - {"use_dora", "alora_invocation_tokens"}
# Smaller layers spend their time in Python, where threads only take turns.
_THREADED_VALUES = 1 << 15


@dataclass(frozen=True)
class Update:
    """scale · bᵀ a, for one layer or one of its experts. Both factors have a row per component."""

    module: Module
    expert: int
    a: Array
    b: Array
    scale: float

    def factors(self, dtype: Any) -> tuple[Array, Array]:
        return widen(self.a, dtype), widen(self.b, dtype)


@dataclass(frozen=True)
class Spectrum:
    """An update's SVD: the rows of to_b @ b and of to_a @ a are its singular vectors."""

    values: Array
    to_a: Array
    to_b: Array
    gram_a: Array
    energy: float
    """The update's squared Frobenius norm."""
    gross: float
    """The same if no two components cancelled. Rounding errors grow with this."""


def factor_views(module: Module, expert: int, a: Array, b: Array) -> tuple[Array, Array]:
    """One expert's rows of A and columns of B, in tensors as PEFT stores them."""
    a = a.reshape(module.experts, -1, module.inputs)[expert]
    return a, b.reshape(module.outputs, -1, module.experts)[:, :, expert].T


def exponents_of(grid: Grid, module: Module, expert: int) -> Array:
    """A view of one expert's. A's rows run expert by expert, and B's columns rank by rank."""
    if grid.axis:
        return grid.exponents[expert :: module.experts]
    return grid.exponents.reshape(module.experts, -1)[expert, :]


def why_not_factored(config: Config, tensors: Tensors) -> str:
    """Why the update is not a known multiple of B A, or nothing if it is."""
    if not lora.is_lora(config):
        return f"{config.get('peft_type')} is not a LoRA"
    for option in sorted(_INEXACT):
        if config.get(option):
            return f"it sets {option}"
    modules = lora.modules(config, tensors)
    if config.get("ensure_weight_tying") and any(m.kind == "embedding" for m in modules):
        return "it sets ensure_weight_tying"
    for module in modules:
        if math.isnan(module.scale):
            return f"its patterns give the parameters of {module.name} different scales"
        if math.prod(tensors[module.b].shape[1:]) != module.rank * module.experts:
            return f"{module.name} is a grouped convolution"
    scales = {module.scale for module in modules}
    if config.get("lora_bias") and (len(scales) > 1 or 0 in scales):
        return "its biases have different scales"
    return ""


def updates_of(modules: Iterable[Module], arrays: dict[str, Array]) -> list[Update]:
    updates = []
    for module in modules:
        for expert in range(module.experts):
            a, b = factor_views(module, expert, arrays[module.a], arrays[module.b])
            updates.append(Update(module, expert, a, b, module.scale))
    return updates


def spectrum(update: Update, dtype: Any) -> Spectrum | None:
    """None if the Gram matrices are not finite in `dtype`."""
    a, b = update.factors(dtype)
    gram_a = gram(a, a)
    gram_b = gram(b, b) * update.scale**2
    gross = float(np.diag(gram_a) @ np.diag(gram_b))
    if not math.isfinite(gross):
        return None
    most = min(update.module.inputs, update.module.outputs)
    to_b, values, to_a = core_svd(gram_b, gram_a, most, dtype)
    energy = max(0.0, float((gram_a * gram_b).sum()))
    return Spectrum(values, to_a.T, to_b.T * update.scale, gram_a, energy, gross)


def not_finite(update: Update) -> InputError:
    name = update.module.b if first_non_finite(update.a) is None else update.module.a
    return InputError(
        f"{name} holds NaN or infinite values", "the training diverged; publish an earlier save"
    )


def squared_error(energy: float, old: tuple[Array, Array], new: Update, scale: float) -> float:
    """‖scale · bᵀ a - new‖² for `old` = (a, b), where `energy` is the first term's own."""
    old_a, old_b = old
    a, b = new.factors(old_a.dtype)
    shared = (gram(a, old_a) * gram(b, old_b)).sum() * scale * new.scale
    new_energy = (gram(a, a) * gram(b, b)).sum() * new.scale**2
    return float(energy - 2 * shared + new_energy)


def for_each_update(
    work: Callable[[int], Result], updates: list[Update], task: str, progress: Progress
) -> list[Result]:
    """`work` for the index of each update, on several threads if that helps."""
    results: list[Result] = []

    def quietly(index: int) -> Result:
        with np.errstate(all="ignore"):  # An overflow shows in the error, which is checked.
            return work(index)

    def keep(result: Result) -> None:
        results.append(result)
        progress(task, len(results), len(updates))

    values = sum(update.a.size + update.b.size for update in updates)
    are_small = values < _THREADED_VALUES * len(updates)
    blas_has_threads = any(len(update.a) > MOST_TILED_RANK for update in updates)
    threads = 1 if are_small or blas_has_threads else MOST_THREADS
    in_order(quietly, range(len(updates)), keep, most_threads=threads)
    return results
