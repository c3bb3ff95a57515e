"""A LoRA as a list of updates ΔW = bᵀ a, with their spectra and the error of any replacement.

Everything is computed from r x r Gram matrices, so no update is ever formed, each factor is
read once a pass, and numpy is enough.
"""

import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from epaup import lora
from epaup.codec.grid import widen
from epaup.errors import InputError
from epaup.lora import Config, Module, Tensors
from epaup.system.blas import one_blas_thread
from epaup.system.progress import Progress
from epaup_tx.linalg.svd import Array, core_svd

Result = TypeVar("Result")

_INEXACT = frozenset(lora.VARIANTS) - {"use_dora", "alora_invocation_tokens"}
_THREADED_VALUES = 1 << 22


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


def why_not_factored(config: Config, tensors: Tensors) -> str:
    """Why the update is not a known multiple of B A, or nothing if it is."""
    if not lora.is_lora(config):
        return f"{config.get('peft_type')} is not a LoRA"
    if options := [o for o in (*sorted(_INEXACT), "ensure_weight_tying") if config.get(o)]:
        return f"it sets {options[0]}"
    modules = lora.modules(config, tensors)
    for module in modules:
        if math.isnan(module.scale):
            return f"its patterns give the parameters of {module.name} different scales"
        if math.prod(tensors[module.b].shape[1:]) != module.rank * module.experts:
            return f"{module.name} is a grouped convolution"
    if config.get("lora_bias") and (len({m.scale for m in modules}) > 1 or not modules[0].scale):
        return "its biases have different scales"
    return ""


def factor_views(module: Module, expert: int, a: Array, b: Array) -> tuple[Array, Array]:
    """One expert's rows of A and columns of B, in tensors as PEFT stores them."""
    a = a.reshape(module.experts, -1, module.inputs)[expert]
    return a, b.reshape(module.outputs, -1, module.experts)[:, :, expert].T


def updates_of(modules: Iterable[Module], arrays: dict[str, Array]) -> list[Update]:
    return [
        Update(m, expert, *factor_views(m, expert, arrays[m.a], arrays[m.b]), m.scale)
        for m in modules
        for expert in range(m.experts)
    ]


def spectrum(update: Update, dtype: Any) -> Spectrum | None:
    """None if the Gram matrices are not finite in `dtype`."""
    a, b = update.factors(dtype)
    gram_a, gram_b = gram(a, a), gram(b, b) * update.scale**2
    gross = float(np.diag(gram_a) @ np.diag(gram_b))
    if not math.isfinite(gross):
        return None
    most = min(update.module.inputs, update.module.outputs)
    to_b, values, to_a = core_svd(gram_b, gram_a, most, dtype)
    energy = max(0.0, float((gram_a * gram_b).sum()))
    return Spectrum(values, to_a.T, to_b.T * update.scale, gram_a, energy, gross)


def refuse_non_finite(update: Update) -> InputError:
    name = update.module.b if np.isfinite(update.a.astype(np.float64)).all() else update.module.a
    return InputError(
        f"{name} holds NaN or infinite values", "the training diverged; publish an earlier save"
    )


def squared_error(energy: float, old: tuple[Array, Array], new: Update, scale: float) -> float:
    """‖scale · bᵀ a - new‖² for `old` = (a, b), where `energy` is the first term's own."""
    a, b = new.factors(old[0].dtype)
    shared = (gram(a, old[0]) * gram(b, old[1])).sum() * scale * new.scale
    return float(energy - 2 * shared + (gram(a, a) * gram(b, b)).sum() * new.scale**2)


def gram(first: Array, second: Array) -> Array:
    return np.asarray(first @ second.T, np.float64)


def each(
    work: Callable[[int], Result], updates: list[Update], task: str, progress: Progress
) -> list[Result]:
    """`work` for the index of each update, on several threads if there is much to do."""

    def quietly(index: int) -> Result:
        with np.errstate(all="ignore"):  # An overflow shows in the error, which is checked.
            return work(index)

    large = sum(u.a.size + u.b.size for u in updates) > _THREADED_VALUES
    results = []
    with one_blas_thread(), ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for result in (pool.map if large else map)(quietly, range(len(updates))):
            results.append(result)
            progress(task, len(results), len(updates))
    return results
