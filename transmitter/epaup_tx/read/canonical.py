"""An adapter's keys and config as `save_pretrained` writes them for a model with no wrappers.

PEFT and vLLM each load some other spellings, and each passes over some that the other takes.
"""

import re
from collections.abc import Collection
from typing import Any

from epaup import lora
from epaup.errors import InputError
from epaup.formats.model_names import ANY_INNER
from epaup.lora import PREFIX, Config

_WRAPPER_IN_NAME = re.compile(rf"(?<!\w){ANY_INNER}\\?\.|\\?\.{ANY_INNER}$")
# Whatever held the PEFT model, then PEFT's prefix for each time that it wrapped, then DDP's.
_BEFORE_THE_BASE = re.compile(rf"^(?:(?:[^.]+\.)*?(?:{re.escape(PREFIX)})+)?(?:module\.)?")
_NAMED_FACTOR = re.compile(r"lora_(?:[AB]\.([^.]+)\.weight|embedding_[AB]\.([^.]+))")
_NAMES_OF_MODULES = ("target_modules", "exclude_modules", "modules_to_save", "target_parameters")
_TABLES_OF_MODULES = ("rank_pattern", "alpha_pattern")


def canonical_keys(keys: Collection[str]) -> dict[str, str]:
    """Each key as PEFT would save it. One that PEFT would not save is left out."""
    parts = {lora.split_key(key)[1] for key in keys} - {""}
    names = {found[1] or found[2] for found in map(_NAMED_FACTOR.fullmatch, parts) if found}
    if len(names) > 1:
        raise InputError(
            f"these tensors hold several adapters: {', '.join(sorted(names)):.100}",
            "save one with save_pretrained(), or take it with get_peft_model_state_dict()",
        )
    adapter = names.pop() if names else ""
    originals: dict[str, str] = {}
    for key in keys:
        if adapter and ".original_module." in key:  # The base's own copy of a trained layer.
            continue
        canonical = _unwrapped(key)
        if parts or PREFIX in canonical:
            canonical = _BEFORE_THE_BASE.sub(PREFIX, canonical, count=1)
        if adapter:
            canonical = _without_name(canonical, adapter)
        if originals.setdefault(canonical, key) != key:
            raise InputError(
                f"{originals[canonical]} and {key} are two values for one tensor",
                "save the adapter with save_pretrained()",
            )
    return {key: canonical for canonical, key in originals.items()}


def canonical_config(config: Config, keys: Collection[str]) -> dict[str, Any]:
    """With what vLLM takes for granted spelled out, and no wrapper in the modules' names."""
    canonical = dict(config)
    is_vllms = {"r", "lora_alpha", "target_modules"} <= config.keys()
    if is_vllms and any(lora.split_key(key)[1] for key in keys):
        canonical.setdefault("peft_type", "LORA")
    if lora.is_lora(canonical):
        canonical.update({key: {} for key in _TABLES_OF_MODULES if config.get(key, {}) is None})
    for option in config.keys() & {*_NAMES_OF_MODULES, *_TABLES_OF_MODULES}:
        canonical[option] = _unwrapped(canonical[option])
    return canonical


def _unwrapped(names: Any) -> Any:
    """A name or a pattern, or a list or table of them."""
    if isinstance(names, list):
        return [_unwrapped(name) for name in names]
    if isinstance(names, dict):
        return {_unwrapped(name): value for name, value in names.items()}
    return _WRAPPER_IN_NAME.sub("", names) if isinstance(names, str) else names


def _without_name(key: str, adapter: str) -> str:
    """A model's own `state_dict` has the adapter's name in each key."""
    key = key.replace(f".modules_to_save.{adapter}.", ".")
    key = key.replace(f".trainable_tokens_delta.{adapter}", ".trainable_tokens_delta")
    layer, part = lora.split_key(key)
    kind, *rest = part.split(".")
    if rest[:1] != [adapter]:
        return key
    if kind == "lora_magnitude_vector":  # PEFT saves it as a bare parameter.
        return f"{layer}.{kind}"
    return ".".join([layer, kind, *rest[1:]])
