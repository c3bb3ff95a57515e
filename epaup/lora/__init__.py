"""What PEFT makes of an adapter's config and tensor names, worked out with no torch."""

from epaup.lora.config import CONFIG, Config, is_lora, plain_config, read_config
from epaup.lora.layers import (
    PREFIX,
    VARIANTS,
    WEIGHTS,
    Kind,
    Module,
    Rules,
    Tensors,
    features,
    modules,
    other_tensors,
    rewrites_base,
    split_key,
)

__all__ = [
    "CONFIG",
    "PREFIX",
    "VARIANTS",
    "WEIGHTS",
    "Config",
    "Kind",
    "Module",
    "Rules",
    "Tensors",
    "features",
    "is_lora",
    "modules",
    "other_tensors",
    "plain_config",
    "read_config",
    "rewrites_base",
    "split_key",
]
