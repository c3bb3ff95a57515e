"""PEFT 0.2's `enable_lora`, which gave some parts of a fused layer, such as q and v, a LoRA each.

A stacks the parts' factors. B is a grouped convolution, which is a block-diagonal matrix.
"""

import numpy as np

from epaup.errors import InputError
from epaup.lora import Config, Tensors, is_lora
from epaup_tx.read.foreign.conversion import Arrays, Converted


def recognises(config: Config, tensors: Tensors) -> bool:
    parts = config.get("enable_lora")
    return is_lora(config) and isinstance(parts, list) and any(parts)


def convert(config: Config, arrays: Arrays, base: str | None) -> Converted:
    parts, rank = config["enable_lora"], config.get("r", 8)
    adapted = [part for part, is_enabled in enumerate(parts) if is_enabled]
    tensors = dict(arrays)
    for key, b in arrays.items():
        if not key.endswith(".lora_B.weight"):
            continue
        if len(parts) > 3 or b.shape[1:] != (rank, 1) or len(b) % len(adapted):
            raise InputError(
                f"the config sets enable_lora, but {key} is not as PEFT 0.2 saved it for q, k and v",
                "remove enable_lora from the config if a later PEFT trained it",
            )
        blocks = np.zeros((len(parts), len(b) // len(adapted), len(adapted), rank), b.dtype)
        for group, block in enumerate(np.split(b[:, :, 0], len(adapted))):
            blocks[adapted[group], :, group] = block
        tensors[key] = blocks.reshape(-1, len(adapted) * rank)
    converted = {key: value for key, value in config.items() if key != "enable_lora"}
    converted["r"] = len(adapted) * rank
    converted["lora_alpha"] = len(adapted) * config.get("lora_alpha", 8)
    return Converted(converted, tensors, "converted from early PEFT's enable_lora")
