"""A new E-PAUP adapter for a model: which layers it adapts, and its first values."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from epaup.errors import InputError
from epaup.lora.patterns import endings
from epaup.system.progress import Progress, silent
from epaup_tx.linalg.basis import directions, projected_sides
from epaup_tx.method.guard import find_guards
from epaup_tx.read.e_paup.settings import Settings
from epaup_tx.read.e_paup.state import (
    BASIS,
    EMBEDDING,
    Side,
    State,
)
from epaup_tx.read.embedding import loaded_embedding
from epaup_tx.read.from_e_paup import describe_table


def initial_state(
    model: Any, settings: Settings, sample: Tensor | None = None, progress: Progress = silent
) -> State[Tensor]:
    """An adapter that changes nothing yet: each left factor is zero."""
    layers, targets = _layers(model, settings)
    table = model.get_input_embeddings().weight
    width = table.shape[1]
    if settings.rank > width:
        raise InputError(f"rank {settings.rank} is above the model's width", f"use 1 to {width}")
    k = settings.k or max(1, width // 4)
    frozen = {}
    if settings.form != "vocab":
        # As large as the identity, so that a learning rate means what it does for a LoRA.
        basis = directions(loaded_embedding(table), k, progress=progress)
        frozen[BASIS] = torch.from_numpy(basis) * math.sqrt(width / k)
    guards = find_guards(model, layers, settings.guard, sample, progress) if settings.guard else {}
    guard_keys = _share_guards(guards)
    frozen.update({key: guards[name] for name, key in guard_keys.items()})
    sides = {}
    coefficients = {}
    for name, layer in layers.items():
        outputs, inputs = _shape(layer)
        left, right = _bases(model, name, layer, settings)
        sides[f"{name}.left"] = Side(left)
        sides[f"{name}.right"] = Side(right, guard_keys.get(name, ""))
        left_rows = {BASIS: k, EMBEDDING: width}.get(left, outputs)
        coefficients[f"{name}.left"] = torch.zeros(left_rows, settings.rank)
        draws = torch.empty(settings.rank, k if right else inputs).uniform_(-1, 1)
        coefficients[f"{name}.right"] = (draws / math.sqrt(inputs)).T.contiguous()
    transposed = any(isinstance(layer, Conv1D) for layer in layers.values())
    base, described = base_name(model), describe_table(model)
    return State(settings, base, described, targets, transposed, sides, coefficients, frozen)


def base_name(model: Any) -> str:
    name: str = model.name_or_path
    return str(Path(name).absolute()) if name and Path(name).is_dir() else name


def _share_guards(guards: Mapping[str, Tensor]) -> dict[str, str]:
    """The key under which each layer's guard is saved. Layers with the same guard share one."""
    keys: dict[int, str] = {}
    for guard in guards.values():
        keys.setdefault(id(guard), f"guard{len(keys)}")
    return {name: keys[id(guard)] for name, guard in guards.items()}


def _bases(model: Any, name: str, layer: nn.Module, settings: Settings) -> tuple[str, str]:
    """The frozen matrix in which a layer's left factor lies, and its right. Empty for none."""
    if layer is model.get_output_embeddings():
        return EMBEDDING, ""
    width = model.get_input_embeddings().weight.shape[1]
    writes, reads = projected_sides(name, *_shape(layer), width, settings.sides)
    return (BASIS if writes else ""), (BASIS if reads else "")


def _layers(model: Any, settings: Settings) -> tuple[dict[str, nn.Module], list[str]]:
    """The layers to adapt by their full names, and the endings that select just these."""
    if any(isinstance(module, LoraLayer) for module in model.modules()):
        raise InputError("this model already has an adapter", "attach to a plain base model")
    head = model.get_output_embeddings() if hasattr(model, "generate") else None
    if head is None or model.config.is_encoder_decoder:
        raise InputError(
            f"a {type(model).__name__} is not a causal language model",
            "load the base with AutoModelForCausalLM",
        )
    linear = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D)}
    inner = [name for name, module in linear.items() if module is not head]
    kinds = sorted({name.rpartition(".")[2] for name in inner})
    targets = [] if settings.form == "vocab" else list(settings.targets or kinds)
    unknown = set(targets).difference(*map(endings, inner))
    if unknown:
        raise InputError(f"no linear layer is named {min(unknown)!r}", f"use {', '.join(kinds)}")
    if settings.form != "attention":
        if _shape(head)[0] != len(model.get_input_embeddings().weight):
            raise InputError(
                "the head and the input embedding have different vocabularies",
                "use the attention form",
            )
        targets += [name for name, module in linear.items() if module is head]
    chosen: dict[str, nn.Module] = {
        name: layer for name, layer in linear.items() if set(targets) & set(endings(name))
    }
    return chosen, targets


def _shape(layer: Any) -> tuple[int, int]:
    if isinstance(layer, Conv1D):
        return layer.nf, layer.nx
    return layer.out_features, layer.in_features
