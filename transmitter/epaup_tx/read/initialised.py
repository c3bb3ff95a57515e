"""PiSSA and OLoRA, which move part of the base into the adapter, as plain LoRAs.

Both train against W - s B₀ A₀, so against W itself the update is s [B, -B₀] [A; A₀].
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epaup import lora
from epaup.errors import InputError
from epaup.formats.base_model import StoredTensor, download_base
from epaup.formats.safetensors import FileData, read_layout, read_tensors
from epaup.lora import Config
from epaup.system.progress import Progress
from epaup_tx.read.base_model import SavedModel

_CONVERT = "convert it as you save: save_pretrained(path_initial_model_for_weight_conversion=...)"


def undo_initialisation(
    config: Config, weights: FileData, base: str, progress: Progress
) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    method = lora.rewrites_base(config)
    if method not in ("pissa", "olora"):
        raise InputError(
            f"{method} rewrote the base before training, in a way that cannot be repeated exactly",
            _CONVERT,
        )
    if not base:
        raise InputError(f"converting {method} needs the base model's weights", "give --base")
    model, arrays = SavedModel.at(download_base(base)), read_tensors(weights)
    modules = lora.modules(config, read_layout(weights).tensors)
    for done, module in enumerate(modules):
        progress(f"converting {method}", done, len(modules))
        # In float32: the two halves nearly cancel, and rounding them would swamp the update.
        a, b = arrays[module.a].astype(np.float32), arrays[module.b].astype(np.float32)
        a0, b0 = np.zeros_like(a), np.zeros_like(b)
        if module.kind != "embedding":  # PEFT initialises an embedding the usual way.
            basis, coordinates = _initial(method, module, model)
            # PiSSA takes the part itself out of the weight; OLoRA takes s times the part.
            b0[:, : basis.shape[1]] = basis / (module.scale if method == "pissa" else 1)
            a0[: basis.shape[1]] = coordinates
        arrays[module.a], arrays[module.b] = np.vstack([a, a0]), np.hstack([b, -b0])
    growth = math.sqrt(2) if config.get("use_rslora") else 2
    return {
        **config,
        "init_lora_weights": True,
        "r": 2 * config.get("r", 8),
        "lora_alpha": growth * config.get("lora_alpha", 8),
        "rank_pattern": {key: 2 * r for key, r in config.get("rank_pattern", {}).items()},
        "alpha_pattern": {key: growth * a for key, a in config.get("alpha_pattern", {}).items()},
    }, arrays


def _initial(
    method: str, module: lora.Module, model: SavedModel
) -> tuple[NDArray[Any], NDArray[Any]]:
    weight = model.weight(module.name)
    sides = (module.outputs, module.inputs)
    if module.kind != "linear" or model.is_quantised or not module.scale or not weight:
        raise InputError(f"{method} needs the plain weight of {module.name} in the base", _CONVERT)
    if weight.shape != (sides[::-1] if model.stores_transposed else sides):
        raise InputError(f"{module.name} has another shape in the base", "check --base")
    modified = weight.path.stat().st_mtime_ns
    return _part(method, weight, module.rank, model.stores_transposed, modified)


@functools.lru_cache(maxsize=2048)  # A trainer publishes again and again from one base.
def _part(
    method: str, stored: StoredTensor, rank: int, transposed: bool, modified: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Q and Qᵀ W, for the orthonormal Q (outputs, rank) that the method takes out of W."""
    weight = stored.rows(0, stored.shape[0]).astype(np.float64)
    weight = weight.T if transposed else weight
    if method == "olora":
        spanning = weight[:, :rank]
    elif weight.shape[0] <= weight.shape[1]:
        spanning = np.linalg.eigh(weight @ weight.T)[1][:, -rank:]
    else:
        spanning = weight @ np.linalg.eigh(weight.T @ weight)[1][:, -rank:]
    basis = np.linalg.qr(spanning)[0]
    return basis.astype(np.float32), (basis.T @ weight).astype(np.float32)
