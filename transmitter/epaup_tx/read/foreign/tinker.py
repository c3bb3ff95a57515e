"""Tinker's downloads: PEFT's files, with the names and layers of Tinker's own models."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epaup.errors import InputError
from epaup.limits import LIMITS, check_limit
from epaup.lora import PREFIX, Config, Tensors, is_lora
from epaup_tx.read.foreign.conversion import Arrays, Converted, adapted_layers, base_config

Factors = tuple[NDArray[Any], NDArray[Any]]
"""A and B of one layer."""

_ITS_OWN_LAYERS = ("unembed_tokens", "experts.w1", "experts.w2", "experts.w3", "in_proj_q")
_EXPERTS = re.compile(r"(?P<experts>.*\.experts)\.(?P<matrix>w[123])")
_EXPERT_LAYERS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
# Those whose experts PEFT loads from one gate_proj, up_proj and down_proj for each expert.
_EXPERT_FAMILIES = ("qwen3_moe",)
_MERGE = "merge it with tinker_cookbook's build_hf_model, or train it with train_mlp=False"


def recognises(config: Config, tensors: Tensors) -> bool:
    endings = tuple(f".{layer}.lora_A.weight" for layer in _ITS_OWN_LAYERS)
    return is_lora(config) and any(key.endswith(endings) for key in tensors)


def convert(config: Config, arrays: Arrays, base: str | None) -> Converted:
    base = base or config.get("base_model_name_or_path")
    model = base_config(base, "Tinker's layers")
    layers = {_renamed(name, model): _factors(arrays, name) for name in adapted_layers(arrays)}
    if len(arrays) != 2 * len(layers):
        raise InputError("this export of Tinker's holds more than LoRA factors", _MERGE)
    fused = _fuse_projections(layers)
    targets = set(layers)
    if _split_experts(layers, model):
        # PEFT fuses the experts again as it loads them, but only those targeted by a short name.
        targets = {name.rpartition(".")[2] for name in layers}
    tensors = {
        f"{PREFIX}{name}.lora_{letter}.weight": factor
        for name, factors in layers.items()
        for letter, factor in zip("AB", factors, strict=True)
    }
    converted = {**config, "target_modules": sorted(targets), "base_model_name_or_path": base}
    if fused:
        converted["rank_pattern"] = {"in_proj_qkv": 3 * config.get("r", 8)}
        converted["alpha_pattern"] = {"in_proj_qkv": 3 * config.get("lora_alpha", 8)}
    return Converted(converted, tensors, "converted from Tinker")


def _factors(arrays: Arrays, name: str) -> Factors:
    try:
        return arrays[f"{PREFIX}{name}.lora_A.weight"], arrays[f"{PREFIX}{name}.lora_B.weight"]
    except KeyError as missing:
        raise InputError(f"Tinker's export has no {missing}", "download it again") from None


def _renamed(name: str, model: Config) -> str:
    if name.endswith("unembed_tokens"):
        return "lm_head"
    if ".mixer." in name:
        raise InputError(f"Tinker's {name} has no exact counterpart in PEFT", _MERGE)
    name = name.replace(".attn.", ".self_attn.")
    if "vision_config" in model and name.startswith("model.layers."):
        return name.replace("model.", "model.language_model.", 1)
    return name


def _fuse_projections(layers: dict[str, Factors]) -> bool:
    """Qwen3.5 has one in_proj_qkv where Tinker has three layers: stack A, and put B on a diagonal."""
    blocks = [name.removesuffix("q") for name in layers if name.endswith(".in_proj_q")]
    for block in blocks:
        parts = [layers.pop(block + letter) for letter in "qkv" if block + letter in layers]
        shapes = {(a.shape, b.shape[1:]) for a, b in parts}
        if len(parts) < 3 or len(shapes) > 1 or parts[0][1].ndim != 2:
            raise InputError(f"Tinker's {block}q, k and v do not belong together", _MERGE)
        rows = [
            [b if column == row else np.zeros_like(b) for column in range(3)]
            for row, (_, b) in enumerate(parts)
        ]
        layers[f"{block}qkv"] = np.vstack([a for a, _ in parts]), np.block(rows)
    return bool(blocks)


def _split_experts(layers: dict[str, Factors], model: Config) -> bool:
    """Tinker stacks the experts' factors, and keeps one copy of a factor that they all share."""
    stacks = [match for match in map(_EXPERTS.fullmatch, layers) if match]
    family = model.get("model_type")
    if stacks and family not in _EXPERT_FAMILIES:
        raise InputError(f"Tinker's experts cannot be converted for a {family!r} model", _MERGE)
    for stack in stacks:
        a, b = layers.pop(stack[0])
        count = max(len(a), len(b)) if a.ndim == b.ndim == 3 else 0
        if not count or not {len(a), len(b)} <= {1, count}:
            raise InputError(f"Tinker's {stack[0]} is not a stack of experts", _MERGE)
        check_limit("tensors in the adapter", 2 * (len(layers) + count), LIMITS.tensors)
        for expert in range(count):
            name = f"{stack['experts']}.{expert}.{_EXPERT_LAYERS[stack['matrix']]}"
            layers[name] = a[expert % len(a)], b[expert % len(b)]
    size = sum(a.nbytes + b.nbytes for a, b in layers.values())
    check_limit("bytes in the adapter", size, LIMITS.release_bytes)
    return bool(stacks)
