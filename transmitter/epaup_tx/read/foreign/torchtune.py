"""torchtune's adapters: PEFT's shapes and scale, its own names, and its own order of rotary rows."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from epaup.errors import InputError
from epaup.lora import PREFIX, Config, read_config
from epaup_tx.read.foreign.conversion import PEFT_PARTS, Arrays, Converted, base_config, config_for

OWN_WEIGHTS = "adapter_model.pt"

_KEY = re.compile(
    r"(?P<block>layers\.\d+\.)?(?P<layer>.+)\.(?P<part>lora_a|lora_b|magnitude)(\.weight)?"
)
_LAYERS = {
    "attn.q_proj": "self_attn.q_proj",
    "attn.k_proj": "self_attn.k_proj",
    "attn.v_proj": "self_attn.v_proj",
    "attn.output_proj": "self_attn.o_proj",
    "mlp.w1": "mlp.gate_proj",
    "mlp.w2": "mlp.down_proj",
    "mlp.w3": "mlp.up_proj",
    "output": "lm_head",
}
# Whether torchtune interleaves the two halves of each rotary head, which transformers keeps apart.
_INTERLEAVES = {
    **dict.fromkeys(("llama", "mistral", "gemma", "gemma2"), True),
    **dict.fromkeys(("qwen2", "qwen3"), False),
}
_MERGE = "merge it in torchtune, then use `epaup-tx extract`"


def recognises(config: Config, tensors: Iterable[str]) -> bool:
    return any(key.endswith(".lora_a.weight") for key in tensors)


def copy_is_sound(folder: Path) -> bool:
    """Its copy for PEFT has q's and k's rows reordered as for Llama, whatever the family."""
    file = folder / "config.json"
    return file.is_file() and _INTERLEAVES.get(str(read_config(file).get("model_type")), False)


def convert(config: Config, arrays: Arrays, base: str | None) -> Converted:
    base = base or config.get("base_model_name_or_path")
    rotary_heads = _interleaved_heads(base_config(base, "torchtune's keys"))
    if "r" not in config or "lora_alpha" not in config:
        raise InputError("torchtune's config must give r and lora_alpha", "add the recipe's values")
    tensors = {}
    for key, array in arrays.items():
        match = _KEY.fullmatch(key)
        if not match or match["layer"] not in _LAYERS or not array.size or not array.ndim:
            raise InputError(f"torchtune's {key} has no exact counterpart in PEFT", _MERGE)
        if match["layer"] in rotary_heads and match["part"] != "lora_a":
            array = _halves_apart(key, array, rotary_heads[match["layer"]])
        block = f"model.{match['block']}" if match["block"] else ""
        tensors[f"{PREFIX}{block}{_LAYERS[match['layer']]}.{PEFT_PARTS[match['part']]}"] = array
    converted = config_for(tensors, config["r"], config["lora_alpha"], base)
    return Converted(converted, tensors, "converted from torchtune")


def _interleaved_heads(model: Config) -> dict[str, int]:
    """How many heads each layer has, for the layers whose rows must be reordered."""
    family = model.get("model_type")
    if family not in _INTERLEAVES:
        raise InputError(f"torchtune's keys cannot be converted for a {family!r} model", _MERGE)
    if not _INTERLEAVES[family]:
        return {}
    heads = model["num_attention_heads"]
    return {"attn.q_proj": heads, "attn.k_proj": model.get("num_key_value_heads") or heads}


def _halves_apart(key: str, array: NDArray[Any], heads: int) -> NDArray[Any]:
    if len(array) % (2 * heads):
        raise InputError(f"{key} does not divide into the base's {heads} heads", "check --base")
    pairs = array.reshape(heads, -1, 2, *array.shape[1:])
    return pairs.swapaxes(1, 2).reshape(array.shape)
