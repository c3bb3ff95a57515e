"""Adapters that are torch objects: a live PEFT model, tensors with a config, or a pickle."""

import io
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epaup.errors import InputError
from epaup.formats.dtypes import CODES, DTYPES
from epaup.formats.safetensors import write_tensors
from epaup.limits import LIMITS, check_limit
from epaup.lora import PREFIX
from epaup.system.progress import Progress
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.base_model import SavedModel
from epaup_tx.read.files import config_bytes, snapshot
from epaup_tx.read.stock import stock_adapter

# A model's own state_dict() has the adapter's name in each key; a saved one does not.
_NAMED = re.compile(r"(\.lora_[AB])\.\w+(\.(?:weight|bias))$|(\.lora_embedding_[AB])\.\w+$")
_WRAPPED = ("module", "_orig_mod")
_OWN_WEIGHT = ("weight", "base_layer.weight")


def read_live(source: Any, base: str | None, progress: Progress) -> Adapter:
    """A copy of the adapter as it is now, so that training may go on."""
    if isinstance(source, tuple | list) and len(source) == 2 and isinstance(source[0], Mapping):
        tensors, config = source
    else:
        model = _unwrap(source)
        from epaup_tx.read.from_e_paup import capture, is_attached

        if is_attached(model):
            return capture(model, base)()
        tensors, config = _state(model)
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise InputError("an adapter's config must be a dict or a PeftConfig", "pass one of those")
    arrays = {_NAMED.sub(r"\1\2\3", key): array for key, array in _arrays(tensors).items()}
    if len(arrays) < len(tensors):
        raise InputError("these tensors hold several adapters", "use get_peft_model_state_dict()")
    if any(".lora_A" in key for key in arrays) and not any(PREFIX in key for key in arrays):
        arrays = {PREFIX + key: array for key, array in arrays.items()}
    text = config_bytes({**config, "inference_mode": True})
    return stock_adapter(text, write_tensors(arrays), base, progress)


def unpickle(path: Path) -> dict[str, NDArray[Any]]:
    """The tensors of a torch.save file. Nothing in it is run, and it needs no GPU."""
    import torch

    data = io.BytesIO(snapshot(path))
    try:
        with warnings.catch_warnings(action="ignore"):
            tensors = torch.load(data, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can fail in any way.
        raise InputError(
            f"{path} is cut short, damaged, or holds more than tensors ({type(error).__name__})",
            "wait until it is fully written, or save the adapter again as safetensors",
        ) from None
    if not isinstance(tensors, Mapping):
        raise InputError(f"{path} holds no table of tensors", "save the adapter again")
    return _arrays(tensors)


def _unwrap(model: Any) -> Any:
    """The PEFT model inside DistributedDataParallel or torch.compile."""
    while inner := [m for n, m in getattr(model, "_modules", {}).items() if n in _WRAPPED]:
        model = inner[0]
    if not isinstance(getattr(model, "peft_config", None), Mapping):
        raise InputError(
            f"a {type(model).__name__} is not an adapter",
            "give a folder, a Hub id, a PEFT model, or a pair of tensors and their config",
        )
    return model


def _state(model: Any) -> tuple[Mapping[str, Any], dict[str, Any]]:
    from peft import get_peft_model_state_dict

    names = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(names) != 1:
        raise InputError(f"the model has {len(names)} active adapters", "set_adapter() to one")
    config = model.peft_config[names[0]].to_dict()
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    base = config.get("base_model_name_or_path") or getattr(inner, "name_or_path", None)
    # Left to itself, PEFT asks the Hub at each call, and saves embeddings that have not changed.
    whole = _vocabulary_changed(inner, base or "")
    tensors = get_peft_model_state_dict(model, adapter_name=names[0], save_embedding_layers=whole)
    return tensors, {**config, "base_model_name_or_path": base}


def _vocabulary_changed(model: Any, base: str) -> bool:
    try:
        embedding = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return False
    if hasattr(embedding, "modules_to_save"):  # Then the adapter has its own, trained copy.
        embedding = embedding.original_module
    weights = [p for name, p in embedding.named_parameters() if name in _OWN_WEIGHT]
    saved = SavedModel.visible(base)
    size = saved.text_config.get("vocab_size") if saved else None
    now = model.config.get_text_config() if hasattr(model, "config") else None
    resized = size not in (None, getattr(now, "vocab_size", size))
    return resized or any(p.requires_grad for p in weights)


def _arrays(tensors: Mapping[Any, Any]) -> dict[str, NDArray[Any]]:
    check_limit("tensors in the adapter", len(tensors), LIMITS.tensors)
    for key, tensor in tensors.items():
        dtype = str(getattr(tensor, "dtype", "")).removeprefix("torch.")
        dense = str(getattr(tensor, "layout", "torch.strided")) == "torch.strided"
        if not isinstance(key, str) or dtype not in CODES or not dense:
            raise InputError(f"{key!r:.100} is not a plain tensor", "save only the adapter's")
        if getattr(tensor, "is_meta", False):
            raise InputError(f"{key} is on the meta device, with no values", "load or gather it")
    check_limit(
        "bytes in the adapter", sum(t.nbytes for t in tensors.values()), LIMITS.release_bytes
    )
    return {key: _array(tensor) for key, tensor in tensors.items()}


def _array(tensor: Any) -> NDArray[Any]:
    if isinstance(tensor, np.ndarray):
        return tensor
    import torch

    # Through bytes, since numpy has no bfloat16 of its own.
    raw = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    dtype = DTYPES[CODES[str(tensor.dtype).removeprefix("torch.")]]
    return np.asarray(raw).view(dtype).reshape(tensor.shape)
