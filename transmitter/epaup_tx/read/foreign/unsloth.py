"""Unsloth's LoRAs on fused experts, where the columns of B run expert by expert.

PEFT's run rank by rank. The shapes agree, so PEFT would load these and mix the experts up.
Unsloth wrote them so from February to September 2026, and says in the config which it wrote since.
"""

import sys
from typing import Any

from epaup import lora
from epaup.errors import InputError
from epaup.lora import Config, Tensors
from epaup_tx.read.foreign.conversion import Arrays, Converted

_LAYOUT, _DETAIL = "lora_B_layout", "unsloth_fused_expert_lora"
_BY_EXPERT, _BY_RANK = "grouped_by_expert", "rank_major"
_FAMILIES_THAT_RAN_BY_EXPERT = frozenset(
    {
        "deepseek_v3",
        "ernie4_5_moe",
        "ernie4_5_vl_moe",
        "gemma4",
        "glm4_moe",
        "glm4_moe_lite",
        "gpt_oss",
        "lfm2_moe",
        "mixtral",
        "qwen3_5_moe",
        "qwen3_moe",
        "qwen3_next",
        "qwen3_vl_moe",
    }
)


def recognises(config: Config, tensors: Tensors) -> bool:
    adapts_experts = lora.is_lora(config) and bool(config.get("target_parameters"))
    return adapts_experts and _BY_EXPERT in _layouts(config)


def convert(config: Config, arrays: Arrays, base: str | None) -> Converted:
    if len(_layouts(config)) > 1:
        raise InputError(
            "Unsloth saved this adapter's experts in two layouts at once",
            "load it in Unsloth, and save it again",
        )
    rules, tensors = lora.Rules(config), dict(arrays)
    for key, b in arrays.items():
        name = key.removeprefix(lora.PREFIX).removesuffix(".lora_B.weight")
        name = name.replace(".base_layer", "")
        if not (key.endswith(".lora_B.weight") and name.endswith(".experts")):
            continue
        ranks = {rules.rank_and_scale(parameter)[0] for parameter in rules.parameters(name)}
        if len(ranks) != 1 or b.ndim < 2 or not b.size or b[0].size % min(ranks):
            raise InputError(
                f"the config gives no one rank for Unsloth's {key}",
                "load it in Unsloth, and save it again",
            )
        by_expert = b.reshape(len(b), -1, ranks.pop())
        tensors[key] = by_expert.swapaxes(1, 2).reshape(len(b), -1)
    converted = _without_layout(config) | {_LAYOUT: _BY_RANK}
    converted["auto_mapping"] = _without_layout(_table(config, "auto_mapping")) or None
    return Converted(converted, tensors, "put Unsloth's experts in PEFT's order")


def live_layout(model: Any, adapter: str, config: Config) -> dict[str, Any]:
    """What a live model's config must say. Unsloth itself says it only as it saves."""
    if not config.get("target_parameters"):
        return {}
    patches = sys.modules.get("unsloth_zoo.temporary_patches.moe_utils")
    if patches is None:  # PEFT's own code runs the experts, whatever the config has kept.
        return {_LAYOUT: _BY_RANK} if _BY_EXPERT in _layouts(config) else {}
    if not hasattr(patches, "fused_expert_lora_layout"):  # It is from before there were two.
        return {}
    return {_DETAIL: patches.fused_expert_lora_layout(model, adapter), _LAYOUT: _BY_RANK}


def _layouts(config: Config) -> set[str]:
    """Those that the config declares, or else the one that Unsloth used before it declared any."""
    mapping = _table(config, "auto_mapping")
    for place in (config, mapping):
        parameters = _table(_table(place, _DETAIL), "parameters")
        declared = [_table(parameters, name).get(_LAYOUT) for name in parameters]
        declared = declared or [place.get(_LAYOUT)]
        if "mixed" in declared:
            return {_BY_EXPERT, _BY_RANK}
        layouts = {layout for layout in (_BY_EXPERT, _BY_RANK) if layout in declared}
        if layouts:
            return layouts
    # As in transformers.models.qwen3_moe.modeling_qwen3_moe, or in Unsloth's compiled copy of it.
    module = str(mapping.get("parent_library")).rpartition(".")[2]
    family = module.removeprefix("modeling_").removeprefix("unsloth_compiled_module_")
    if mapping.get("unsloth_fixed") and family in _FAMILIES_THAT_RAN_BY_EXPERT:
        return {_BY_EXPERT}
    return set()


def _table(parent: Config, key: str) -> Config:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def _without_layout(table: Config) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in (_LAYOUT, _DETAIL)}
