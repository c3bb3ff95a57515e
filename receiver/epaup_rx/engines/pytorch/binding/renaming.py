"""An adapter whose keys name the base's layers as another version of transformers did.

PEFT renames some of such keys, and never the names in the config.
"""

import re
from collections.abc import Iterable, Mapping

from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from torch import nn

from epaup import lora
from epaup.formats.saved_names import as_loaded

_OWN_PARTS = ("base_layer", "token_adapter", *sorted(set(PEFT_TYPE_TO_PREFIX_MAPPING.values())))
_AFTER_THE_LAYER = re.compile(rf"\.(?:{'|'.join(_OWN_PARTS)}).*|\.\w+$")
_EXPERTS = re.compile(r"\.experts\.\d|_moe\.")


def layer_of(key: str) -> str:
    """The base's layer that a tensor of the file belongs to, under any method."""
    name = key.removeprefix(lora.PREFIX)
    layer, part = lora.split_key(name)
    if part:
        return layer.partition(".base_layer")[0]
    return _AFTER_THE_LAYER.sub("", name, count=1)


def layers_of(keys: Iterable[str]) -> set[str]:
    return {layer_of(key) for key in keys if key.startswith(lora.PREFIX)}


def has_separate_experts(layers: Iterable[str]) -> bool:
    """transformers has fused them since. PEFT converts those tensors, and their config with them."""
    return any(_EXPERTS.search(layer) for layer in layers)


def renamed_layers(base: nn.Module, keys: Iterable[str]) -> dict[str, str]:
    """The file's layers that the base has under another name, and that name."""
    missing = layers_of(keys) - {name for name, _ in base.named_modules(remove_duplicate=False)}
    return {} if has_separate_experts(missing) else as_loaded(base, missing)


def renamed_key(key: str, renamed: Mapping[str, str]) -> str:
    layer = layer_of(key)
    if layer not in renamed or not key.startswith(lora.PREFIX):
        return key
    return lora.PREFIX + renamed[layer] + key.removeprefix(lora.PREFIX + layer)
