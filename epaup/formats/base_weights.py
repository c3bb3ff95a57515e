"""The weights by which two copies of a base can be compared, from its files or a live model.

Left out is whatever a faithful copy may hold other values for: what is quantised, and what
quantising has rescaled.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from epaup.formats.base_model import UNQUANTISED, LoadedMatrix, Matrix, SavedModel, matrix_shape
from epaup.formats.dtypes import CODES

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

IN_A_LAYER = re.compile(r"\.\d+\.")

# The others, such as AWQ and SmoothQuant, may move a layer's scales into its norms and biases.
_METHODS_THAT_ONLY_ROUND = ("bitsandbytes", "gptq", "fp8", "fbgemm_fp8", "hqq", "eetq", "mxfp4")
_WRAPPERS = re.compile(
    r"(?<![^.])(base_layer|original_module|token_adapter"
    r"|_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\."
)
# These initialisations take the adapter's first values out of the base's weights.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def saved_weights(saved: SavedModel) -> dict[str, Matrix]:
    """By their names in the files, each as a matrix."""
    quantised = _quantised_modules(saved)
    weights: dict[str, Matrix] = {}
    for name, tensor in saved.tensors.items():
        is_plain = tensor.entry.dtype in UNQUANTISED and all(tensor.shape)
        if is_plain and not _is_quantised(name, quantised):
            weights[name] = tensor.as_matrix()
    return _without_rescaled(weights, saved.quantisation)


def live_weights(model: Module, saved: SavedModel | None = None) -> dict[str, Matrix]:
    """By their names in the plain model, each as a matrix. `saved` is what it was loaded from."""
    quantised = _quantised_modules(saved) if saved else set()
    weights: dict[str, Matrix] = {}
    for name, weight in _base_parameters(model):
        matrix = _as_matrix(weight)
        # transformers widens some quantised weights as it loads them, which does not restore them.
        stored = saved.tensor(name) if saved else None
        if matrix and not _is_quantised(stored.entry.name if stored else name, quantised):
            weights[name] = matrix
    config = getattr(model, "config", None)
    return _without_rescaled(weights, getattr(config, "quantization_config", None))


def plain_name(name: str) -> str:
    """A parameter's name without the wrappers of PEFT, FSDP, checkpointing and torch.compile."""
    return _WRAPPERS.sub("", name)


def _quantised_modules(saved: SavedModel) -> set[str]:
    """Those with scales or packed values beside, or in place of, a weight and a bias."""
    if not saved.is_quantised:
        return set()
    modules = set()
    for name, tensor in saved.tensors.items():
        module, _, leaf = name.replace(".weight.", ".weight_").rpartition(".")
        if leaf not in ("weight", "bias") or tensor.entry.dtype not in UNQUANTISED:
            modules.add(module)
    return modules


def _is_quantised(name: str, quantised_modules: set[str]) -> bool:
    module, _, leaf = name.replace(".weight.", ".weight_").rpartition(".")
    return module in quantised_modules and leaf != "bias"


def _without_rescaled(weights: dict[str, Matrix], quantisation: Any) -> dict[str, Matrix]:
    if not quantisation:
        return weights
    settings = quantisation if isinstance(quantisation, Mapping) else vars(quantisation)
    if settings.get("quant_method") in _METHODS_THAT_ONLY_ROUND:
        return weights
    return {name: weight for name, weight in weights.items() if not IN_A_LAYER.search(name)}


def _base_parameters(model: Module) -> Iterator[tuple[str, Tensor]]:
    """Those that are the base's own, and still hold its values."""
    configs = getattr(model, "peft_config", {}).values()
    initialisations = [str(getattr(config, "init_lora_weights", "")) for config in configs]
    is_residual = any(name.startswith(_CHANGES_THE_BASE) for name in initialisations)
    left_out: set[int] = set()
    for module in model.modules():
        # Each of PEFT's layers lists the parts that it adds.
        parts = list(getattr(module, "adapter_layer_names", ()))
        parts += getattr(module, "other_param_names", ())
        if hasattr(module, "merged_adapters") and (is_residual or module.merged_adapters):
            parts.append("base_layer")
        for part in parts:
            child = module._modules.get(part)
            if child is not None:
                left_out.update(id(weight) for weight in child.parameters())
    for name, weight in model.named_parameters(remove_duplicate=False):
        if id(weight) not in left_out:
            yield plain_name(name), weight


def _as_matrix(weight: Tensor) -> Matrix | None:
    """None if this process does not hold the weight's plain values."""
    import torch

    dtype = CODES.get(str(weight.dtype).removeprefix("torch."))
    if dtype not in UNQUANTISED or weight.is_meta or not weight.numel():
        return None
    if hasattr(weight, "device_mesh"):
        return _first_shard(weight)
    # FSDP1 leaves each rank a flat piece, which looks like a vector.
    is_flat_piece = weight.ndim == 1 and (
        hasattr(weight, "_fsdp_flattened") or hasattr(weight, "_is_flat_param")
    )
    if is_flat_piece or type(weight) is not torch.nn.Parameter:
        return None
    if weight.ndim > 2 and not weight.is_contiguous():
        return None
    return LoadedMatrix(weight.detach().view(matrix_shape(tuple(weight.shape))))


@dataclass(frozen=True)
class _Corner:
    """The first rows and columns of a matrix whose other shards are on other ranks."""

    local: LoadedMatrix
    columns: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.local.shape[0], self.columns

    def rows(self, start: int, stop: int) -> NDArray[np.float32]:
        return self.local.rows(start, stop)


def _first_shard(weight: Any) -> Matrix | None:
    """Rank 0 holds the start of every DTensor. That is enough, so no rank waits for another."""
    local = weight.to_local().detach()
    is_first = not any(weight.device_mesh.get_coordinate() or [1])
    if not is_first or not local.numel():
        return None
    columns = matrix_shape(tuple(weight.shape))[1]
    if weight.ndim <= 2:
        return _Corner(LoadedMatrix(local.reshape(-1, local.shape[-1])), columns)
    if local.shape[1:] != weight.shape[1:] or local.numel() % columns:
        return None
    return LoadedMatrix(local.reshape(-1, columns))
