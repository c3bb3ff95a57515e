"""An adapter's config file, read and checked."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from epaup.errors import InputError
from epaup.formats.safetensors import FileData
from epaup.limits import LIMITS, check_limit

Config = Mapping[str, Any]

CONFIG = "adapter_config.json"


def read_config(source: FileData, label: str = CONFIG) -> dict[str, Any]:
    """Parse a config, keeping the order of its keys, and check the values that we rely on."""
    if isinstance(source, Path):
        label = str(source)
        check_limit(f"bytes in {label}", source.stat().st_size, LIMITS.config_bytes)
        source = source.read_bytes()
    try:
        config = json.loads(bytes(source))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{label} is not valid JSON: {error}", "correct it, or save the adapter again"
        ) from None
    if not isinstance(config, dict):
        raise InputError(f"{label} must hold one JSON object", "save the adapter again")
    if "peft_type" not in config:
        return config
    fields = _LORA_FIELDS if is_lora(config) else _FIELDS
    for key, (expected, fits) in fields.items():
        if key in config and not fits(config[key]):
            raise InputError(
                f"{label}: {key} must be {expected}, not {json.dumps(config[key]):.60}",
                "correct it, or save the adapter again",
            )
    return config


def plain_config(rank: Any, alpha: Any, targets: Iterable[str], **options: Any) -> dict[str, Any]:
    """A LoRA with one rank and one scale, for a causal model unless `options` say otherwise."""
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted(targets),
        **options,
    }


def is_lora(config: Config) -> bool:
    return config.get("peft_type") == "LORA"


def _is_rank(value: Any) -> bool:
    return type(value) is int and 0 < value < 1 << 32


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _is_names(value: Any) -> bool:
    return value is None or (isinstance(value, list) and all(isinstance(n, str) for n in value))


def _is_text(value: Any) -> bool:
    return value is None or isinstance(value, str)


def _is_table(value: Any, fits: Any) -> bool:
    return value is None or (isinstance(value, dict) and all(map(fits, value.values())))


def _is_layers(value: Any) -> bool:
    layers = value if isinstance(value, list) else [value]
    return value is None or all(type(layer) is int for layer in layers)


def _is_keyword(value: Any) -> bool:
    return value is None or (isinstance(value, str) and bool(re.fullmatch("[A-Z0-9_]+", value)))


_FIELDS: dict[str, tuple[str, Any]] = {
    "peft_type": ('in capitals, as in "LORA"', _is_keyword),
    "task_type": ('in capitals, as in "CAUSAL_LM"', _is_keyword),
    "base_model_name_or_path": ("text", _is_text),
}
_LORA_FIELDS: dict[str, tuple[str, Any]] = {
    **_FIELDS,
    "r": ("a positive whole number", _is_rank),
    "lora_alpha": ("a number", _is_number),
    "lora_dropout": ("a number from 0 to 1", lambda v: _is_number(v) and 0 <= v <= 1),
    "bias": ('"none", "all" or "lora_only"', lambda v: v in ("none", "all", "lora_only")),
    "rank_pattern": ("a table of ranks", lambda v: _is_table(v, _is_rank)),
    "alpha_pattern": ("a table of numbers", lambda v: _is_table(v, _is_number)),
    "layers_to_transform": ("layer numbers", _is_layers),
    **dict.fromkeys(
        ("target_modules", "exclude_modules", "layers_pattern"),
        ("a list of names, or a pattern", lambda v: _is_text(v) or _is_names(v)),
    ),
    **dict.fromkeys(("modules_to_save", "target_parameters"), ("a list of names", _is_names)),
    # PEFT would take the text "false" for true.
    **dict.fromkeys(
        ("use_rslora", "use_dora", "lora_bias", "fan_in_fan_out"),
        ("true or false", lambda v: v in (True, False, None)),
    ),
}
