"""A base that is in memory, under the names that its weights have in files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from epaup.base.config import PADDING
from epaup.base.view import (
    BaseView,
    describe_visible,
    is_quantised,
    modules_with_scales,
    quantised_modules,
)
from epaup.errors import InputError
from epaup.formats.base_model import LoadedMatrix, Matrix, SavedModel, matrix_shape
from epaup.formats.model_names import IN_A_LAYER, WeightNames, plain_name
from epaup.formats.saved_names import as_saved, under_every_name
from epaup.lora.experts import is_fused_experts

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


def describe_loaded(model: Any, name: str) -> BaseView:
    """A plain model, as an engine holds it."""
    try:
        saved = SavedModel.visible(name)
    except (InputError, OSError):  # The weights in memory are what counts.
        saved = None
    weights = _unquantised(model, saved, matrices_of(model))
    shapes = {}
    for layer, module in model.named_modules(remove_duplicate=False):
        if f"{layer}.weight" in weights and module.weight.ndim == 2:
            shape = tuple(module.weight.shape)
            shapes[layer] = shape[::-1] if type(module).__name__ == "Conv1D" else shape
    for key, weight in model.named_parameters():
        if key in weights and is_fused_experts(key):
            shapes[key] = tuple(weight.shape)
    weights = under_every_name(model, weights)
    return BaseView((name,), config_of(model), weights, shapes)


def describe_trained(
    model: Module, name: str, matrices: Mapping[str, Matrix], shipped: Iterable[str]
) -> tuple[BaseView, dict[str, Matrix]]:
    """The base inside a trainer's model, and the weights that only its files can give.

    Tensors go by their plain names. Those that are `shipped` are the adapter's, not the base's.
    No value is read.
    """
    on_disk = describe_visible(name)
    weights = _unquantised(model, on_disk.files, matrices)
    if _repeats_layers(model):  # They have other numbers now, so only the files can tell.
        weights = {key: matrix for key, matrix in weights.items() if not IN_A_LAYER.search(key)}
    shipped = set(shipped)
    for first, *others in _names_of_each_weight(model):
        # Files hold a tied weight once, and an adapter that brings it replaces all of its uses.
        if shipped.intersection(others):
            shipped.add(first)
        for other in others:
            weights.pop(other, None)
    shipped.update(as_saved(model, {own: weights[own] for own in shipped & weights.keys()}))
    live = _as_in_files(as_saved(model, weights), on_disk.files)
    rest = {key: matrix for key, matrix in on_disk.weights.items() if key not in live}
    names = WeightNames(live | rest)
    for own in filter(None, map(names.find, shipped)):
        live.pop(own, None)
        rest.pop(own, None)
    return BaseView((name,), config_of(model), live), rest


def config_of(model: Any) -> dict[str, Any]:
    config: Any = getattr(model, "config", None)
    if not hasattr(config, "to_dict"):
        return {}
    values: dict[str, Any] = config.to_dict()
    if is_classifier(model):
        values[PADDING] = getattr(config.get_text_config(), "pad_token_id", None)
    if _repeats_layers(model):
        values.pop("num_hidden_layers", None)
    return values


def _repeats_layers(model: Any) -> bool:
    configs = getattr(model, "peft_config", {}).values()
    return any(getattr(config, "layer_replication", None) for config in configs)


def is_classifier(model: Any) -> bool:
    return type(model).__name__.endswith("ForSequenceClassification")


def _own_tensors(model: Module) -> dict[str, Tensor]:
    """The parameters and saved buffers. `state_dict` would run hooks that gather or repack them."""
    tensors = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for leaf, tensor in {**module._parameters, **module._buffers}.items():
            if tensor is not None and leaf not in module._non_persistent_buffers_set:
                tensors[plain_name(f"{path}.{leaf}" if path else leaf)] = tensor
    return tensors


def matrices_of(model: Module) -> dict[str, Matrix]:
    """The weights whose plain values are at hand."""
    return {
        name: LoadedMatrix(weight.detach().view(matrix_shape(tuple(weight.shape))))
        for name, weight in _own_tensors(model).items()
        if has_plain_values(weight)
    }


def has_plain_values(weight: Tensor) -> bool:
    """It is not packed, sharded or offloaded, and can be seen as a matrix."""
    import torch

    floats = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
    if type(weight) not in (torch.nn.Parameter, torch.Tensor) or weight.dtype not in floats:
        return False
    return not weight.is_meta and weight.numel() > 0 and (weight.ndim < 3 or weight.is_contiguous())


def _unquantised(
    model: Any, saved: SavedModel | None, matrices: Mapping[str, Matrix]
) -> dict[str, Matrix]:
    """transformers widens some quantised weights as it loads them, which does not restore them."""
    packed = quantised_modules(saved)
    if getattr(getattr(model, "config", None), "quantization_config", None):
        packed |= modules_with_scales(_own_tensors(model))
    for path, module in model.named_modules():
        if "quant_storage" in vars(module):  # For FSDP, bitsandbytes packs its codes into floats.
            packed.add(plain_name(f"{path}.").removesuffix("."))
    weights = {}
    for name, matrix in matrices.items():
        stored = saved.tensor(name) if saved else None
        spellings = [name, stored.entry.name] if stored else [name]
        if not any(is_quantised(each, packed) for each in spellings):
            weights[name] = matrix
    return weights


def _names_of_each_weight(model: Module) -> Iterable[list[str]]:
    names: dict[int, list[str]] = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if plain_name(name) not in names[id(weight)]:
            names[id(weight)].append(plain_name(name))
    return names.values()


def _as_in_files(weights: dict[str, Matrix], saved: SavedModel | None) -> dict[str, Matrix]:
    if not saved:
        return weights
    renamed = {}
    for name, matrix in weights.items():
        stored = saved.tensor(name)
        if stored:
            renamed[stored.entry.name] = matrix
        elif "pooler" not in name.split("."):  # One that the files lack was made at random.
            renamed[name] = matrix
    return renamed
