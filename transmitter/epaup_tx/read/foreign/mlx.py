"""Adapters of MLX-LM and MLX-VLM.

Both compute scale · (x a) b, with a (inputs, rank) and b (rank, outputs).
"""

import re
from typing import Any

from epaup.errors import InputError
from epaup.lora import CONFIG, PREFIX, Config, Tensors
from epaup_tx.read.foreign.conversion import PEFT_PARTS, Arrays, Converted, config_for

_KEY = re.compile(
    r"(?P<nested>language_model\.)?(model\.(?P<layer>layers\..+)|lm_head)"
    r"\.(?P<part>lora_a|lora_b|m|A|B)"
)
_PARTS = {**PEFT_PARTS, "A": PEFT_PARTS["lora_a"], "B": PEFT_PARTS["lora_b"]}
_FUSE = "fuse it with `mlx_lm.fuse`, then use `epaup-tx extract`"


def recognises(config: Config, tensors: Tensors) -> bool:
    if "peft_type" in config:
        return False
    if "lora_parameters" in config or "fine_tune_type" in config:
        return True
    return "rank" in config and any(key.endswith(".A") for key in tensors)


def convert(config: Config, arrays: Arrays, base: str | None) -> Converted:
    kind = config.get("fine_tune_type", "lora")
    if kind not in ("lora", "dora"):
        raise InputError(f"this MLX folder holds a {kind!r} fine-tune, not an adapter", _FUSE)
    rank, scale = _rank_and_scale(config)
    tensors = {}
    for key, array in arrays.items():
        match = _KEY.fullmatch(key)
        if not match or array.ndim > 2:
            raise InputError(f"MLX's {key} has no exact counterpart in PEFT", _FUSE)
        tensors[f"{PREFIX}{_layer(match)}.{_PARTS[match['part']]}"] = array.T
    converted = config_for(tensors, rank, scale * rank, base or config.get("model"))
    return Converted(converted, tensors, "converted from MLX")


def _layer(key: re.Match[str]) -> str:
    """MLX nests a multimodal model's text model one way, and transformers the other."""
    if not key["layer"]:
        return "lm_head"
    return f"model.{key['nested'] or ''}{key['layer']}"


def _rank_and_scale(config: Config) -> tuple[Any, Any]:
    settings = config.get("lora_parameters", config)
    if settings is config and "scale" not in config:
        raise InputError(
            "MLX-VLM scaled adapters of this form by alpha until early 2026 and by alpha / rank "
            "since, and the config does not say which",
            f'add the one that it was trained with to {CONFIG}, as in "scale": 2.0',
        )
    if isinstance(settings, dict):
        rank, scale = settings.get("rank"), settings.get("scale")
        if {type(rank), type(scale)} <= {int, float}:
            return rank, scale
    raise InputError("MLX's lora_parameters must give a rank and a scale", f"correct {CONFIG}")
