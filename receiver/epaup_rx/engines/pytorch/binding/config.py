"""An adapter's config, made safe to hand to PEFT.

PEFT matches module names with `re`, which has no time limit. Each pattern is resolved here,
under one, and PEFT gets the exact names that it stands for.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from peft import PeftConfig
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from peft.utils.constants import EMBEDDING_LAYER_NAMES
from torch import nn

from epaup import lora
from epaup.errors import RefusedError
from epaup.formats.saved_names import as_loaded

_PLAIN = re.compile(r"[\w.-]{1,512}")
_NUMBER = re.compile(r"\.\d+\.")
_MOST_NAMES = 256

Names = Mapping[str, str]
"""Each name that the config may mean, and what the base calls it."""

_OWN_PARTS = ("base_layer", "token_adapter", *sorted(set(PEFT_TYPE_TO_PREFIX_MAPPING.values())))
_AFTER_THE_LAYER = re.compile(rf"\.(?:{'|'.join(_OWN_PARTS)}).*|\.\w+$")
_EXPERTS = re.compile(r"\.experts\.\d|_moe\.")


def peft_config(
    given: lora.Config, base: nn.Module, keys: Collection[str], renamed: Mapping[str, str]
) -> PeftConfig:
    """The config for inference on `base`, with no pattern left that the adapter's author wrote.

    `renamed` gives the base's name for each layer that the adapter knows by another.
    """
    config = {**given, "inference_mode": True}
    if renamed:
        # The config speaks of the layers as the keys do, and only of those.
        names = {layer: renamed.get(layer, layer) for layer in sorted(layers_of(keys))}
    else:
        parameters = bool(given.get("target_parameters"))
        names = {name: name for name in _names(base, keys, parameters)}
    if given.get("ensure_weight_tying"):  # PEFT ties layers if the pattern matches a bare name.
        names = {name: name for name in EMBEDDING_LAYER_NAMES} | names
    if config["peft_type"] != "ADAPTION_PROMPT":  # Its target is an ending, not a pattern.
        _resolve_targets(config, names, always=bool(renamed))
    for option in ("exclude_modules", "feedforward_modules"):
        if config.get(option) and isinstance(config[option], str):
            config[option] = _exactly(_matching(_rules(config[option]), names))
    if lora.is_lora(given) and not renamed:
        _exclude_unsaved(config, base, keys)
    _check_plain("modules_to_save", config.get("modules_to_save") or (), _MOST_NAMES)
    if renamed and config.get("modules_to_save"):
        config["modules_to_save"] = _renamed_wholes(config["modules_to_save"], renamed)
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


def _resolve_targets(config: dict[str, Any], names: Names, always: bool) -> None:
    targets = config.get("target_modules")
    layers = config.get("layers_pattern") or []
    if isinstance(layers, str):
        layers = [layers]
    by_type = not targets or str(targets).lower() == "all-linear"
    is_plain = isinstance(targets, list) and len(layers) < 2 and _are_plain(layers)
    if by_type or (is_plain and not always):
        _check_plain("layers_pattern", layers, _MOST_NAMES)
        return
    matched = _matching(lora.Rules(config | {"rank_pattern": None}), names)
    if not matched and not config.get("target_parameters"):
        raise RefusedError(
            f"target_modules ({targets!r:.100}) names nothing in this model",
            "serve the base that the adapter was trained on",
        )
    config["target_modules"] = _exactly(matched)
    for option in ("layers_pattern", "layers_to_transform"):
        config.pop(option, None)


def _exclude_unsaved(config: dict[str, Any], base: nn.Module, keys: Iterable[str]) -> None:
    """Some exporters name more layers than were trained. PEFT leaves those as they are.

    Only a whole stack may be absent, such as a vision tower, or under "all-linear" a whole kind of
    layer. Anything less is a torn save, and is refused later.
    """
    if config.get("init_lora_weights") is False:  # PEFT would give them random values.
        return
    group = _kind if str(config.get("target_modules")).lower() == "all-linear" else _stack
    adapted = layers_of(key for key in keys if lora.split_key(key)[1])
    saved = {group(layer) for layer in adapted}
    layers = [name for name, module in base.named_modules() if "weight" in module._parameters]
    unsaved = [name for name in layers if group(name) and group(name) not in saved]
    if not unsaved or not adapted & set(layers) or _has_separate_experts(adapted):
        return
    excluded = config.get("exclude_modules") or ()
    if isinstance(excluded, str):
        config["exclude_modules"] = f"{excluded}|{_exactly(unsaved)}"
    else:
        config["exclude_modules"] = [*excluded, *unsaved]


def _stack(name: str) -> str:
    """The numbered layers that it is part of, if any: "model.layers"."""
    match = _NUMBER.search(name)
    return name[: match.start()] if match else ""


def _kind(name: str) -> str:
    return _NUMBER.sub(".", name)


def _resolve_table(table: dict[str, Any], names: Names) -> dict[str, Any]:
    """One key for each value, naming the modules whose first matching key has that value."""
    values = list(table.values())
    positions = lora.Rules({"rank_pattern": {key: n for n, key in enumerate(table, 1)}, "r": -1})
    groups: dict[str, tuple[Any, list[str]]] = {}
    for name in names:
        position = positions.rank_and_scale(name)[0]
        if position > 0:
            value = values[position - 1]
            groups.setdefault(repr(value), (value, []))[1].append(names[name])
    return {_exactly(group): value for value, group in groups.values()}


def _renamed_wholes(endings: list[str], renamed: Mapping[str, str]) -> list[str]:
    """`modules_to_save`, with the new name of each layer that no longer ends as it did."""
    listed = tuple(endings)
    moved = [
        new for old, new in renamed.items() if old.endswith(listed) and not new.endswith(listed)
    ]
    return [*endings, *moved]


def _matching(rules: lora.Rules, names: Names) -> list[str]:
    return [in_base for name, in_base in names.items() if rules.targets(name)]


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


def _layer_of(key: str) -> str:
    """The base's layer that a tensor of the file belongs to, under any method."""
    name = key.removeprefix(lora.PREFIX)
    layer, part = lora.split_key(name)
    if part:
        return layer.partition(".base_layer")[0]
    return _AFTER_THE_LAYER.sub("", name, count=1)


def layers_of(keys: Iterable[str]) -> set[str]:
    return {_layer_of(key) for key in keys if key.startswith(lora.PREFIX)}


def _has_separate_experts(layers: Iterable[str]) -> bool:
    """transformers has fused them since. PEFT converts those tensors, and their config with them."""
    return any(_EXPERTS.search(layer) for layer in layers)


def renamed_layers(base: nn.Module, keys: Iterable[str]) -> dict[str, str]:
    """The file's layers that the base has under another name, and that name.

    Another version of transformers named them. PEFT renames only some keys, and never the config.
    """
    missing = layers_of(keys) - {name for name, _ in base.named_modules(remove_duplicate=False)}
    return {} if _has_separate_experts(missing) else as_loaded(base, missing)


def renamed_key(key: str, renamed: Mapping[str, str]) -> str:
    layer = _layer_of(key)
    if layer not in renamed or not key.startswith(lora.PREFIX):
        return key
    return lora.PREFIX + renamed[layer] + key.removeprefix(lora.PREFIX + layer)
