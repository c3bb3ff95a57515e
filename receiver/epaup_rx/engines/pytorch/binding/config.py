"""An adapter's config, made safe to hand to PEFT.

PEFT matches module names with `re`, which has no time limit. Each pattern is resolved here,
under one, and PEFT gets the exact names that it stands for.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any

from peft import PeftConfig
from torch import nn

from epaup import lora
from epaup.errors import RefusedError

_PLAIN = re.compile(r"[\w.-]{1,512}")
_MOST_NAMES = 256


def peft_config(given: lora.Config, base: nn.Module, keys: Iterable[str]) -> PeftConfig:
    """The config for inference on `base`, with no pattern left that the adapter's author wrote."""
    config = {**given, "inference_mode": True}
    names = _names(base, keys, parameters=bool(given.get("target_parameters")))
    if config["peft_type"] != "ADAPTION_PROMPT":  # Its target is an ending, not a pattern.
        _resolve_targets(config, names)
    for option in ("exclude_modules", "feedforward_modules"):
        if config.get(option) and isinstance(config[option], str):
            config[option] = _exactly(filter(_rules(config[option]).targets, names))
    _check_plain("modules_to_save", config.get("modules_to_save") or (), _MOST_NAMES)
    for option in [key for key in config if key.endswith("_pattern") and key != "layers_pattern"]:
        if not config[option]:
            continue
        if config["peft_type"] in ("LORA", "LOHA", "LOKR", "HIRA", "DELORA"):
            config[option] = _resolve_table(config[option], names)
        else:  # The other methods each read their keys in a way of their own.
            _check_plain(option, config[option], len(names))
    # Initial values are about to be replaced, and some are read from files or the network.
    for option, nothing in {"init_lora_weights": False, "prompt_tuning_init": "RANDOM"}.items():
        if option in config:
            config[option] = nothing
    for option in ("eva_config", "runtime_config"):  # They bear on training alone.
        config.pop(option, None)
    parsed = PeftConfig.from_peft_type(**config)
    vars(parsed)["_peft_version_missing"] = "peft_version" not in config
    return parsed


def _names(base: nn.Module, keys: Iterable[str], parameters: bool) -> list[str]:
    """Every name that PEFT may try a pattern on."""
    names = [name for name, _ in base.named_modules() if name]
    if parameters:
        names += [name for name, _ in base.named_parameters()]
    for key in keys:
        # Replicated layers, and experts from before they were fused, are only in the file.
        if ".lora_A." in key:
            stem = key.removeprefix(lora.PREFIX).partition(".lora_A.")[0]
            names += [stem, re.sub(r"\.\d{1,9}(\.\w{1,99})$", r"\1", stem)]
    return list(dict.fromkeys(names))


def _resolve_targets(config: dict[str, Any], names: list[str]) -> None:
    targets = config.get("target_modules")
    layers = config.get("layers_pattern") or []
    if isinstance(layers, str):
        layers = [layers]
    by_type = not targets or str(targets).lower() == "all-linear"
    if by_type or (isinstance(targets, list) and len(layers) < 2 and _are_plain(layers)):
        _check_plain("layers_pattern", layers, _MOST_NAMES)
        return
    matched = list(filter(lora.Rules(config | {"rank_pattern": None}).targets, names))
    if not matched and not config.get("target_parameters"):
        raise RefusedError(
            f"target_modules ({targets!r:.100}) names nothing in this model",
            "serve the base that the adapter was trained on",
        )
    config["target_modules"] = _exactly(matched)
    for option in ("layers_pattern", "layers_to_transform"):
        config.pop(option, None)


def _resolve_table(table: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """One key for each value, naming the modules whose first matching key has that value."""
    values = list(table.values())
    positions = lora.Rules({"rank_pattern": {key: n for n, key in enumerate(table, 1)}, "r": -1})
    groups: dict[str, tuple[Any, list[str]]] = {}
    for name in names:
        position = positions.rank_and_scale(name)[0]
        if position > 0:
            value = values[position - 1]
            groups.setdefault(repr(value), (value, []))[1].append(name)
    return {_exactly(group): value for value, group in groups.values()}


def _rules(pattern: str) -> lora.Rules:
    return lora.Rules({"target_modules": f"(?:{pattern})"})


def _exactly(names: Iterable[str]) -> str:
    return f"^(?:{'|'.join(map(re.escape, names)) or '(?!)'})$"


def _are_plain(names: Iterable[str]) -> bool:
    return all(map(_PLAIN.fullmatch, names))


def _check_plain(option: str, names: Collection[str], most: int) -> None:
    if len(names) > most or not _are_plain(names):
        raise RefusedError(
            f"{option} must hold at most {most} plain names, not {list(names)!r:.100}",
            "name the modules plainly in the config, and publish again",
        )
