"""The base model as the engine keeps it: a module tree of its own, over the same storage."""

import functools
import os
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from epaup.errors import InputError
from epaup.formats.pretrained import load_pretrained
from epaup.lora import CONFIG
from epaup_rx.engines.pytorch.copies import copy_tree
from epaup_rx.mapping.tensors import find_device

_GIVE_A_MODEL = (
    "give a transformers model's folder or Hub id, and log in with `hf auth login` if it is gated"
)


@dataclass(frozen=True, eq=False)
class BaseModel:
    module: Any
    """Never run, so that it can be copied while the caller runs their own."""
    untrained: frozenset[str] = frozenset()
    """Weights that the model's files lack, and that transformers has made at random."""
    callers: weakref.ref[nn.Module] | None = None
    """The module that it is a copy of."""

    @functools.cached_property
    def runnable(self) -> Any:
        return copy_tree(self.module)


def open_base(model: str | nn.Module, device: str | torch.device | None) -> BaseModel:
    if device is None and not isinstance(model, nn.Module) and torch.cuda.is_available():
        device = "cuda"
    target = None if device is None else find_device(device)
    if isinstance(model, nn.Module):
        given = BaseModel(model)
    else:
        given = load_base(_saved_class(str(model)), str(model))
    _check_plain(given.module)
    module = copy_tree(given.module).eval()
    if target is not None and any(weight.device != target for weight in module.parameters()):
        module.to(target)
    return BaseModel(module, given.untrained, weakref.ref(given.module))


def load_base(model_class: Any, name: str, **options: Any) -> BaseModel:
    module, report = load_pretrained(
        model_class, name, _GIVE_A_MODEL, output_loading_info=True, **options
    )
    untrained = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    return BaseModel(module, frozenset(untrained))


def load_config(name: str) -> Any:
    return load_pretrained(transformers.AutoConfig, name, _GIVE_A_MODEL)


def vocabulary_layers(model: Any) -> list[nn.Module]:
    """The input embedding and then the output head, as far as the model has them."""
    try:
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    except (AttributeError, NotImplementedError):
        return []
    if not isinstance(layers[0], nn.Embedding):
        return []
    return [layer for layer in layers if layer]


def _saved_class(name: str) -> Any:
    _check_path(name)
    for architecture in load_config(name).architectures or ():
        if hasattr(transformers, architecture):
            return getattr(transformers, architecture)
    return transformers.AutoModelForCausalLM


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
        raise InputError(f"the model {name!r} could not be loaded: {problem}", _GIVE_A_MODEL)


def _check_plain(model: nn.Module) -> None:
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError(
            "some of the model's weights are offloaded or not loaded",
            "load it whole, on the CPU or on GPUs",
        )
    for module in model.modules():
        if isinstance(module, BaseTunerLayer) or "_peft_config" in vars(module):
            raise InputError(
                "the model already holds a PEFT adapter",
                "pass the plain base model, loaded anew or from the adapter's `unload()`",
            )
