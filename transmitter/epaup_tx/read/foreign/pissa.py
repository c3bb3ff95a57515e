"""PiSSA and OLoRA, which move part of the base into the adapter, as plain LoRAs.

Both train against W - s B₀ A₀, so against W itself the update is s [B, -B₀] [A; A₀].
"""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epaup import lora
from epaup.errors import InputError
from epaup.formats.base_model import SavedModel, StoredTensor, download_base
from epaup.formats.safetensors import FileData, read_layout, read_tensors
from epaup.formats.saved_names import find_stored
from epaup.lora import WEIGHTS, Config
from epaup.system import disk
from epaup.system.progress import Progress
from epaup_tx.read.files import snapshot
from epaup_tx.read.foreign.conversion import Converted

CONVERTED_FOLDERS = ("pissa_converted", "converted/default")
"""Where LLaMA-Factory and ms-swift put the plain LoRA that a PiSSA adapter amounts to."""
RANDOMISED_MARK = "unsloth_lora_init.json"
"""Unsloth leaves this file where its own randomised SVD stood in for PiSSA's exact one."""

_CONVERT = "convert it as you save: save_pretrained(path_initial_model_for_weight_conversion=...)"


def converted_beside(folder: Path, config: Config, weights: FileData) -> Path | None:
    """The folder in which the trainer converted this very adapter, if it did."""
    if not lora.rewrites_base(config):
        return None
    for name in CONVERTED_FOLDERS:
        converted = folder / name / WEIGHTS
        if converted.is_file() and _extends(converted, weights):
            return converted.parent
    if (folder / RANDOMISED_MARK).exists():
        raise _cannot_repeat("Unsloth's randomised PiSSA")
    return None


def undo_initialisation(
    config: Config, weights: FileData, base: str, progress: Progress
) -> Converted:
    method = lora.rewrites_base(config)
    if method not in ("pissa", "olora"):
        raise _cannot_repeat(method)
    if not base:
        raise InputError(f"converting {method} needs the base model's weights", "give --base")
    model = SavedModel.at(download_base(base))
    weights = snapshot(weights)
    arrays = read_tensors(weights)
    modules = lora.modules(config, read_layout(weights).tensors)
    for done, module in enumerate(modules):
        progress(f"converting {method}", done, len(modules))
        # In float32: the two halves nearly cancel, and rounding them would swamp the update.
        a, b = arrays[module.a].astype(np.float32), arrays[module.b].astype(np.float32)
        a0, b0 = np.zeros_like(a), np.zeros_like(b)
        if module.kind != "embedding":  # PEFT initialises an embedding the usual way.
            basis, coordinates = _initial_part(method, module, model)
            # PiSSA takes the part itself out of the weight; OLoRA takes s times the part.
            b0[:, : basis.shape[1]] = basis / (module.scale if method == "pissa" else 1)
            a0[: basis.shape[1]] = coordinates
        arrays[module.a] = np.vstack([a, a0])
        arrays[module.b] = np.hstack([b, -b0])
    change = f"converted {method} exactly to a plain LoRA of twice the rank"
    return Converted(_at_twice_the_rank(config), arrays, change)


def _cannot_repeat(method: str) -> InputError:
    return InputError(
        f"{method} rewrote the base before training, in a way that cannot be repeated exactly",
        _CONVERT,
    )


def _extends(converted: Path, weights: FileData) -> bool:
    """Whether each A of `converted` begins with the rows of this adapter's, and so is no older."""
    ours, theirs = read_tensors(snapshot(weights)), read_tensors(snapshot(converted))
    return all(
        key in theirs and np.array_equal(theirs[key][: len(a)], a)
        for key, a in ours.items()
        if key.endswith(".lora_A.weight") and a.ndim
    )


def _at_twice_the_rank(config: Config) -> dict[str, Any]:
    """Each layer keeps its scale."""
    growth = math.sqrt(2) if config.get("use_rslora") else 2
    return {
        **config,
        "init_lora_weights": True,
        "r": 2 * config.get("r", 8),
        "lora_alpha": growth * config.get("lora_alpha", 8),
        "rank_pattern": {key: 2 * r for key, r in config.get("rank_pattern", {}).items()},
        "alpha_pattern": {key: growth * a for key, a in config.get("alpha_pattern", {}).items()},
    }


def _initial_part(
    method: str, module: lora.Module, model: SavedModel
) -> tuple[NDArray[Any], NDArray[Any]]:
    weight = find_stored(model, f"{module.name}.weight")
    if module.kind != "linear" or model.is_quantised or not module.scale or not weight:
        raise InputError(f"{method} needs the plain weight of {module.name} in the base", _CONVERT)
    shape = (module.outputs, module.inputs)
    if weight.shape != (shape[::-1] if model.stores_transposed else shape):
        raise InputError(f"{module.name} has another shape in the base", "check --base")
    return _decompose(method, weight, module.rank, model.stores_transposed, disk.stamp(weight.path))


# A trainer publishes again and again from one base, and decomposing a large one takes minutes.
@functools.lru_cache(maxsize=2048)
def _decompose(
    method: str, stored: StoredTensor, rank: int, transposed: bool, _stamp: disk.Stamp
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Q and Qᵀ W, for the orthonormal Q (outputs, rank) that the method takes out of W."""
    weight = stored.rows(0, stored.shape[0]).astype(np.float64)
    if transposed:
        weight = weight.T
    if method == "olora":
        spanning = weight[:, :rank]
    elif weight.shape[0] <= weight.shape[1]:
        spanning = np.linalg.eigh(weight @ weight.T).eigenvectors[:, -rank:]
    else:
        spanning = weight @ np.linalg.eigh(weight.T @ weight).eigenvectors[:, -rank:]
    basis = np.linalg.qr(spanning).Q
    return basis.astype(np.float32), (basis.T @ weight).astype(np.float32)
