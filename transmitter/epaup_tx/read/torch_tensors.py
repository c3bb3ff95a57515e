"""torch's tensors as numpy arrays, from memory or from a `torch.save` file."""

import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epaup.errors import InputError, require_extra
from epaup.formats.dtypes import CODES, DTYPES
from epaup.limits import LIMITS, check_limit
from epaup_tx.read.files import refuse_pointer, snapshot


def unpickle(path: Path) -> dict[str, NDArray[Any]]:
    """The tensors of a `torch.save` file. Nothing in it is run, and it needs no GPU."""
    refuse_pointer(path)
    require_extra("torch", f"reading {path.name}")
    import torch

    try:
        tensors = torch.load(io.BytesIO(snapshot(path)), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds more than tensors, or is not a file of torch.save",
            "save the adapter as safetensors: loading other objects would run their code",
        ) from None
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can fail in any way.
        raise InputError(
            f"{path} is cut short or damaged ({type(error).__name__})",
            "wait until it is fully written, or save the adapter again as safetensors",
        ) from None
    if not isinstance(tensors, Mapping):
        raise InputError(f"{path} holds no table of tensors", "save the adapter again")
    return as_arrays(tensors)


def as_arrays(tensors: Mapping[Any, Any]) -> dict[str, NDArray[Any]]:
    """Arrays in host memory, which may share it with the tensors. Refuses what has no values."""
    check_limit("tensors in the adapter", len(tensors), LIMITS.tensors)
    for key, tensor in tensors.items():
        is_dense = str(getattr(tensor, "layout", "torch.strided")) == "torch.strided"
        if not isinstance(key, str) or _dtype_name(tensor) not in CODES or not is_dense:
            raise InputError(f"{key!r:.100} is not a plain tensor", "save only the adapter's")
        if getattr(tensor, "is_meta", False):
            raise InputError(f"{key} is on the meta device, with no values", "load or gather it")
    size = sum(tensor.nbytes for tensor in tensors.values())
    check_limit("bytes in the adapter", size, LIMITS.release_bytes)
    return {key: _as_array(tensor) for key, tensor in tensors.items()}


def _dtype_name(tensor: Any) -> str:
    return str(getattr(tensor, "dtype", "")).removeprefix("torch.")


def _as_array(tensor: Any) -> NDArray[Any]:
    if isinstance(tensor, np.ndarray):
        return tensor
    import torch

    # Through bytes, since numpy has no bfloat16 of its own.
    raw = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return np.asarray(raw).view(DTYPES[CODES[_dtype_name(tensor)]]).reshape(tensor.shape)
