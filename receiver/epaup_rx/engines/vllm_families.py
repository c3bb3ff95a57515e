"""Where vLLM's form of a model differs from that of transformers, on which an adapter is trained.

vLLM drops or rejects a module that it knows by another name, and the trials notice that. Nothing
can notice one that it takes and misapplies, so `correct` must know each of those.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from epaup.errors import RefusedError
from epaup.lora.compatibility import is_in_tower
from epaup.lora.experts import is_fused_experts
from epaup_rx.engines.convert import experts
from epaup_rx.engines.convert.low_rank import LowRank, Updates, halves_from_pairs
from epaup_rx.vllm_plugin.protocol import NEWEST

Config = Mapping[str, Any]
Version = tuple[int, int]

# The tables go by model type. vLLM keeps the names that a model has in its files, where
# transformers 5 has changed them.
_LANGUAGE_MODEL_FIRST = {
    r"^model\.language_model\.": "language_model.model.",
    r"^lm_head$": "language_model.lm_head",
}
_RENAMES = {
    "mixtral|phimoe|minimax_m2": {r"\.mlp\.": ".block_sparse_moe."},
    "granitemoe.*": {r"\.router$": ".gate"},
    "hy_v3": {r"\.shared_experts\.": ".shared_mlp."},
    "laguna": {r"\.shared_experts\.": ".shared_expert."},
    "lfm2_vl": {r"\.conv\.": ".short_conv."},
    "llama4|glmasr|granite_speech.*|voxtral": _LANGUAGE_MODEL_FIRST,
}
_NUMBERED_EXPERTS = ("mixtral", "phimoe", "minimax_m2", "lfm2_moe")
_WRAPPED_TOWERS = ("clip_vision_model", "siglip_vision_model")
_FUSED_EXPERTS = (
    *("gpt_oss", "interns1_pro", "interns2_mobius", "intern_s2_preview"),
    *("qwen3_5_moe", "qwen3_vl_moe", "qwen3_omni_moe", "qwen3_omni_moe_thinker"),
    "granitemoehybrid",
)
_LLAMA4_HEAD_WIDTH = 128  # Where its config gives none.
_RUN_BY_TRANSFORMERS = ("flex_olmo", "hunyuan_v1_moe", "kolibri1", "mellum")


def read_version(text: str) -> Version:
    """A build from a checkout without tags calls itself "dev" or 0.1, and is taken to be new."""
    numbers = re.match(r"(\d+)\.(\d+)", text)
    version = (int(numbers[1]), int(numbers[2])) if numbers else NEWEST
    return version if version > (0, 1) else NEWEST


def module_name(config: Config, name: str) -> str:
    """What vLLM calls the module that transformers calls `name`."""
    if "text_config" in config and name.startswith(("model.layers.", "model.embed_tokens")):
        # It was trained on the language model alone.
        name = name.replace("model.", "model.language_model.", 1)
    if (config.get("vision_config") or {}).get("model_type") in _WRAPPED_TOWERS:
        name = re.sub(r"vision_tower\.(?!vision_model\.)", "vision_tower.vision_model.", name)
    for old, new in _renames(str(config.get("model_type"))):
        name = re.sub(old, new, name)
    return name


def reads_fused_experts(config: Config, version: Version) -> bool:
    """Whether a layer's experts must come as one module, and not as one for each expert.

    Granite 4 and those that transformers runs also need --enable-mixed-moe-lora-format.
    """
    model_type = str(config.get("model_type"))
    if model_type.startswith("gemma4"):
        return version >= (0, 35)
    if model_type in _RUN_BY_TRANSFORMERS:
        return version < (0, 34)
    return model_type in _FUSED_EXPERTS


def expert_projections(config: Config) -> Sequence[str]:
    """What vLLM calls an expert's gate, up and down projections."""
    return experts.NUMBERED if config.get("model_type") in _NUMBERED_EXPERTS else experts.NAMED


def needs_config(trained_with: Config) -> bool:
    """Whether the trainer's settings are Llama 4's or Gemma 4's, which `correct` must know of."""
    return "interleave_moe_layer_step" in trained_with or bool(trained_with.get("attention_k_eq_v"))


def correct(config: Config, version: Version, updates: Updates) -> Updates:
    """The same updates, for weights that vLLM rearranges as it loads them. May refuse.

    The factors stay views of the given ones, or are zeros.
    """
    text = config.get("text_config") or config
    corrected: dict[str, LowRank] = {}
    for name, update in updates.items():
        if is_in_tower(name):
            corrected[name] = update
            continue
        if reason := _misapplies(text, name):
            raise RefusedError(
                f"vLLM would misapply the LoRA on {name}: {reason}",
                "train without that module, or serve it with `epaup-rx serve --model BASE`",
            )
        corrected |= _rearranged(text, version, name, update, updates)
    return corrected


def _renames(model_type: str) -> Iterator[tuple[str, str]]:
    for model_types, renames in _RENAMES.items():
        if re.fullmatch(model_types, model_type):
            yield from renames.items()


def _family(text: Config) -> str:
    """The same for a language model alone and beside towers."""
    return str(text.get("model_type")).removesuffix("_text")


def _misapplies(text: Config, name: str) -> str | None:
    """Why no arrangement of this module's factors is sure to be right, if none is."""
    family, leaf = _family(text), name.rpartition(".")[2]
    is_rotated = leaf in ("q_proj", "k_proj")
    if leaf == "kv_b_proj" and family != "minicpm3":
        return "its latent attention leaves that LoRA out for some or all tokens"
    if family == "llama4" and is_fused_experts(name):
        return "PEFT's factors are transposed for Llama 4's experts"
    if family == "muse_spark" and (is_rotated or leaf == "router"):
        return "it reorders or rescales that weight, and not its LoRA"
    turns_whole_heads = text.get("rope_head_dim") in (None, text.get("head_dim"))
    if family == "k2_horizon" and is_rotated and not turns_whole_heads:
        return "it reorders that weight unless it is quantised, and never its LoRA"
    return None


def _rearranged(
    text: Config, version: Version, name: str, update: LowRank, updates: Updates
) -> Updates:
    """What vLLM must be given for one of the `updates`."""
    family = _family(text)
    parent, _, leaf = name.rpartition(".")
    if family == "llama4" and leaf in ("q_proj", "k_proj"):
        order = halves_from_pairs(update.outputs, text.get("head_dim") or _LLAMA4_HEAD_WIDTH)
        return {name: replace(update, output_order=order)}
    if family.startswith("gemma4") and leaf == "k_proj" and _keys_are_values(text, name):
        # From 0.36, vLLM packs k's LoRA twice by itself.
        return {name: update, f"{parent}.v_proj": update} if version < (0, 36) else {name: update}
    if family == "glm4" and leaf == "gate_up_proj":
        half = update.outputs // 2
        return {
            f"{parent}.gate_proj": update.rows(slice(half)),
            f"{parent}.up_proj": update.rows(slice(half, None)),
        }
    if "gemma" in family and leaf == "embed_tokens" and version < (0, 34):
        # Only its Transformers backend takes this, and scales the embedding but not the LoRA.
        return {name: replace(update, scale=update.scale * math.sqrt(update.outputs))}
    if leaf == "in_proj_z" and version < (0, 34) and f"{parent}.in_proj_qkv" not in updates:
        # Qwen3.5's two are stacked, and vLLM finds the second only by the first.
        keys = text["linear_num_key_heads"] * text["linear_key_head_dim"]
        qkv = update.zeros(2 * keys + update.outputs, update.inputs)
        return {f"{parent}.in_proj_qkv": qkv, name: update}
    return {name: update}


def _keys_are_values(text: Config, name: str) -> bool:
    """Such a layer of Gemma 4 has no v_proj, so vLLM makes one from k_proj's weight alone."""
    layer = re.search(r"layers\.(\d+)\.", name)
    if not (layer and text.get("attention_k_eq_v")):
        return False
    return bool(text["layer_types"][int(layer[1])] == "full_attention")
