"""The base model as the engine keeps it: a module tree of its own, over the same storage."""

import os
import sys
import types
from pathlib import Path
from typing import Any

import torch
import transformers
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from epaup.errors import InputError
from epaup.formats.base_model import LoadedMatrix, Matrix
from epaup.lora import CONFIG
from epaup_rx.engines.pytorch.copies import copy_tree
from epaup_rx.mapping.tensors import find_device

_UNQUANTISED = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def open_base(model: str | nn.Module, device: str | torch.device | None) -> nn.Module:
    """A tree that is never run, so that it can be copied while the caller runs their own."""
    if device is None and not isinstance(model, nn.Module) and torch.cuda.is_available():
        device = "cuda"
    target = None if device is None else find_device(device)
    if not isinstance(model, nn.Module):
        model = _from_pretrained(str(model))
    # What torch.compile returns would run the caller's layers in place of ours.
    module: nn.Module = getattr(model, "_orig_mod", model)
    _check_plain(module)
    base = copy_tree(module).eval()
    if target is not None and any(weight.device != target for weight in base.parameters()):
        base.to(target)
    return base


def matrices(base: nn.Module) -> dict[str, Matrix]:
    return {
        name: LoadedMatrix(weight)
        for name, weight in base.named_parameters(remove_duplicate=False)
        if weight.ndim == 2 and weight.dtype in _UNQUANTISED and type(weight) is nn.Parameter
    }


def vocabulary_layers(model: Any) -> list[nn.Module]:
    """The input embedding and then the output head, as far as the model has them."""
    try:
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    except (AttributeError, NotImplementedError):
        return []
    return [layer for layer in layers if layer] if isinstance(layers[0], nn.Embedding) else []


def _from_pretrained(name: str) -> nn.Module:
    _check_path(name)
    # A progress bar has no place in a log.
    if is_piped := transformers.logging.is_progress_bar_enabled() and not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        saved_as = getattr(transformers, (config.architectures or ["?"])[0], None)
        model: nn.Module = (saved_as or transformers.AutoModelForCausalLM).from_pretrained(
            name, trust_remote_code=False
        )
    except Exception as error:  # Its own, the Hub's, safetensors' and torch's.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"the model {name!r} could not be loaded: {reason}",
            "give a transformers model's folder or Hub id, and log in with `hf auth login` "
            "if it is gated",
        ) from error
    finally:
        if is_piped:
            transformers.logging.enable_progress_bar()
    return model


def _check_path(name: str) -> None:
    """transformers would take a mistyped path for a Hub id, and complain of its spelling."""
    if os.path.isfile(Path(name, "config.json")):  # noqa: PTH113 (Path's raises on a long name)
        return
    if os.path.lexists(Path(name, CONFIG)):
        raise InputError(
            f"{name} is an adapter, not a model",
            f"give its base here, and run `epaup-tx publish {name}`",
        )
    if name.startswith((".", "/")):
        problem = "it has no config.json" if os.path.lexists(name) else "there is no such folder"
        raise InputError(
            f"the model {name!r} could not be loaded: {problem}",
            "give a transformers model's folder or Hub id",
        )


def _check_plain(model: nn.Module) -> None:
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError(
            "some of the model's weights are offloaded or not loaded",
            "load it whole, on the CPU or on GPUs",
        )
    for name, module in model.named_modules():
        if isinstance(module, BaseTunerLayer) or "_peft_config" in vars(module):
            raise InputError(
                "the model already holds a PEFT adapter",
                "pass the plain base model, loaded anew or from the adapter's `unload()`",
            )
        # A closure cannot be copied: it would go on calling the layers that have no adapter.
        if isinstance(vars(module).get("forward"), types.FunctionType):
            raise InputError(
                f"the forward method of {name or 'the model'} has been replaced by a function",
                "pass the model before compiling or patching it",
            )
