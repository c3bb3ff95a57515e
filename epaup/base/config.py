"""The values in a base's config that change what its weights compute, under one spelling.

Any number or switch counts, unless it is known not to. Two configs differ only in what both
state, since files leave out defaults, and each version of transformers has keys of its own.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

Settings = dict[str, Any]

PADDING = "classifier_padding"
"""A classifier scores the last token that is not this one. A receiver takes the trainer's."""

_HARMLESS = re.compile(
    # Training
    r"drop|init|_std$|loss|_coef$|jitter|noise|^mask_|augment|seed|train|freeze|^tune_|_lr$"
    r"|checkpoint|^time_step_|^rescale_|mtp|nextn|unsloth|^summary_"
    # How it is computed, and what is returned
    r"|cache|kernel|flash|fuse|compile|mambapy|scan|upcast|(fp|bf|float)\d|slow_|torchscript"
    r"|^return_|^output_(hidden|attentions|router|scores|past)|_to_keep|^sparse_pred|version"
    r"|^chunk_size_feed"
    # Generating
    r"|tokens$|token_(ids?|index)$|^temperature$|^top_[kp]$|^typical_p$|sample$|beam|penalty"
    r"|stopping|sequences$|^_|label"
    # Sizes and ties, which the weights show, and the longest input, which is a server's to choose
    r"|(?<!window)(?<!attention_chunk)_size$|(?<!rotary)_dim$|^tie_|^is_encoder_decoder$|_end_index"
    r"|position_embeddings$|positions$|_len(gth)?$|_ctx$"
)
_NAMES_A_FUNCTION = re.compile(
    r"_act$|activation|pooling$|scoring_func|topk_method|embedding_type|select_strategy"
)
_NONE_IS_OFF = re.compile(r"window$|softcapping|^clip_")
_NO_PART_OF_THE_MODEL = re.compile(r"quant|compression|generation|peft|lora")
_SYNONYMS = {
    **dict.fromkeys(("swish", "swiglu", "swigluoai"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate"), "gelu_pytorch_tanh"),
    **dict.fromkeys(("mrope", "axial"), "default"),
    "deepseek_yarn": "yarn",
}
# Their older files leave these out, and trainers set them.
_LLAMAS = ("llama", "mistral", "qwen2", "qwen3")
_LLAMA_DEFAULTS = {"rope_theta": 10_000, "is_causal": True}
_YARN_DEFAULTS = {"attention_factor": None, "beta_fast": 32, "beta_slow": 1}
_ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta")
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def effective_config(config: Mapping[str, Any]) -> Settings:
    """Flat. A multimodal model's text half has no prefix, so that it compares with itself alone."""
    config = _respelled(config)
    settings, parts = _rope(config), Settings()
    for key, value in config.items():
        if not isinstance(value, Mapping):
            if _counts(key, value) and key not in ("rope_theta", "partial_rotary_factor"):
                settings[key] = _SYNONYMS.get(value, value) if isinstance(value, str) else value
        elif key.endswith("_config") and not _NO_PART_OF_THE_MODEL.search(key):
            prefix = "" if key == "text_config" else f"{key}."
            parts |= {prefix + name: each for name, each in effective_config(value).items()}
    return settings | parts


def differences(trained: Settings, served: Settings) -> list[str]:
    """The keys that both state, with other values."""
    shared = [key for key in trained if key in served and key != PADDING]
    return sorted(key for key in shared if not _is_same(trained[key], served[key]))


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As vLLM applies --hf-overrides: a part's config is updated, and any other table replaced."""
    replaced = _ROPE_KEYS if overrides.keys() & {"rope_scaling", "rope_parameters"} else ()
    merged = {key: value for key, value in config.items() if key not in replaced}
    for key, value in overrides.items():
        is_part = key.endswith("_config") and not _NO_PART_OF_THE_MODEL.search(key)
        merged[key] = _updated(merged.get(key), value) if is_part else value
    return merged


def _updated(old: Any, new: Any) -> Any:
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    old = {key.replace("rope_scaling", "rope_parameters"): value for key, value in old.items()}
    return old | {key: _updated(old.get(key), value) for key, value in new.items()}


def _respelled(config: Mapping[str, Any]) -> dict[str, Any]:
    """As transformers would read it, without the keys that it would then pass over."""
    config = {str(key): value for key, value in config.items()}
    if config.get("model_type") in _LLAMAS:
        config = _LLAMA_DEFAULTS | config
    if config.get("hidden_activation") or config.get("model_type") == "gemma":
        config.pop("hidden_act", None)
    if config.pop("use_sliding_window", True) is False:
        config.update(sliding_window=None, max_window_layers=None)
    if config.get("use_bidirectional_attention"):  # Gemma halves its window each time it loads.
        config.pop("sliding_window", None)
    if "decoder_layers" in config:  # The class that loads BART or Whisper sets it.
        config.pop("is_decoder", None)
    kinds: Any = config.get("layer_types")
    if isinstance(kinds, list):
        config["sliding_layers"] = [int("sliding" in str(kind)) for kind in kinds]
    return config


def _rope(config: Mapping[str, Any]) -> Settings:
    """transformers 4 has `rope_theta` and `rope_scaling`. 5 has a table, or one per layer type."""
    table = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(table, Mapping) or not (table or config.get("rope_theta")):
        return {}
    nested = {kind: each for kind, each in table.items() if isinstance(each, Mapping)}
    settings: Settings = {}
    for kind, stated in (nested or {"full_attention": table}).items():
        prefix = "rope_parameters." if kind == "full_attention" else f"rope_parameters.{kind}."
        settings |= {prefix + key: value for key, value in _one_rope(config, stated).items()}
    return settings


def _one_rope(config: Mapping[str, Any], stated: Mapping[str, Any]) -> Settings:
    rope = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")} | dict(stated)
    rope = {key: value for key, value in rope.items() if _is_numeric(value)}
    kind = str(stated.get("rope_type") or stated.get("type") or "default")
    kind = "longrope" if "long_factor" in rope else _SYNONYMS.get(kind, kind)
    longest = config.get("max_position_embeddings")
    original = config.get(_ORIGINAL_LENGTH) or rope.get(_ORIGINAL_LENGTH) or longest
    if kind in ("yarn", "longrope", "llama3") and _is_numeric(original):
        rope[_ORIGINAL_LENGTH] = original
    if kind == "yarn":
        rope = _YARN_DEFAULTS | rope
    if longest and (kind == "dynamic" or (kind in ("yarn", "longrope") and "factor" not in rope)):
        rope["max_position_embeddings"] = longest
    return rope | {"rope_type": kind}


def _counts(key: str, value: Any) -> bool:
    if _HARMLESS.search(key):
        return False
    if value is None:  # Elsewhere it stands for a value that is worked out as the config loads.
        return bool(_NONE_IS_OFF.search(key))
    return bool(_NAMES_A_FUNCTION.search(key)) if isinstance(value, str) else _is_numeric(value)


def _is_numeric(value: Any) -> bool:
    values = value if isinstance(value, list | tuple) else [value]
    return bool(values) and all(
        isinstance(each, int) or (isinstance(each, float) and math.isfinite(each))
        for each in values
    )


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    if isinstance(one, float) and isinstance(other, float):  # GGUF keeps them in 32 bits.
        return math.isclose(one, other, rel_tol=1e-6)
    return bool(one == other)
