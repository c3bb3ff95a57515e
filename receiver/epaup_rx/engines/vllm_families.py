"""Where vLLM's form of a model differs from that of transformers, on which an adapter is trained."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from epaup_rx.engines.convert import experts
from epaup_rx.engines.convert.low_rank import Updates

Config = Mapping[str, Any]
Version = tuple[int, int]

NEWEST: Version = (0, 36)
"""The last whose loaders were read."""

# By model type. vLLM reads these models' experts fused, and all others' one by one.
_FUSED_EXPERTS = (
    *("gpt_oss", "gemma4", "interns1_pro"),
    *("qwen3_5_moe", "qwen3_vl_moe", "qwen3_omni_moe"),
)
# It keeps the names that these have in their files, where transformers 5 has changed them.
_SPARSE_BLOCKS = ("mixtral", "phimoe", "minimax_m2")
_NUMBERED_EXPERTS = (*_SPARSE_BLOCKS, "lfm2_moe")
_WRAPPED_TOWERS = ("clip_vision_model", "siglip_vision_model")


def read_version(text: str) -> Version:
    """A build from a checkout without tags calls itself "dev" or 0.1, and is taken to be new."""
    numbers = re.match(r"(\d+)\.(\d+)", text)
    version = (int(numbers[1]), int(numbers[2])) if numbers else NEWEST
    return version if version > (0, 1) else NEWEST


def module_name(config: Config, name: str) -> str:
    """vLLM drops a module of any other name without a word."""
    if config.get("model_type") in _SPARSE_BLOCKS:
        return name.replace(".mlp.", ".block_sparse_moe.")
    tower = config.get("vision_config")
    if not tower or "text_config" not in config:
        return name
    if name.startswith(("model.layers.", "model.embed_tokens")):
        # It was trained on the language model alone.
        return name.replace("model.", "model.language_model.", 1)
    if tower.get("model_type") in _WRAPPED_TOWERS:
        return re.sub(r"vision_tower\.(?!vision_model\.)", "vision_tower.vision_model.", name)
    return name


def correct(config: Config, version: Version, updates: Updates) -> Updates:
    """The same updates, for weights that vLLM rearranges as it loads them."""
    return updates


def reads_fused_experts(config: Config, version: Version) -> bool:
    return str(config.get("model_type")).startswith(_FUSED_EXPERTS)


def expert_projections(config: Config) -> Sequence[str]:
    """What vLLM calls an expert's gate, up and down projections."""
    return experts.NUMBERED if config.get("model_type") in _NUMBERED_EXPERTS else experts.NAMED
