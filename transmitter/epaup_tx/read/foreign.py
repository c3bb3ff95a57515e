"""Adapters from other trainers, turned exactly into PEFT's."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epaup.errors import InputError
from epaup.lora import CONFIG, PREFIX, Config, Tensors, plain_config, read_config
from epaup_tx.read.base_model import SavedModel

if TYPE_CHECKING:
    from numpy.typing import NDArray

Arrays = dict[str, "NDArray[Any]"]
Converted = tuple[dict[str, Any], Arrays, str]
"""PEFT's config and tensors, and what was done, in words."""

_IMAGE_KEY = re.compile(
    r"lora_(unet|te\d?|transformer)_.*|.*[._]lora[._](down|up)\.weight"
    r"|(unet|text_encoder(_\d)?|transformer(_2)?|diffusion_model)\..*\.lora_[AB]\.weight"
)
_MLX_KEY = re.compile(r"(?P<layer>model\.layers\..+|lm_head)\.(?P<part>lora_a|lora_b|m)")
_TORCHTUNE_KEY = re.compile(
    r"(layers\.(?P<index>\d+)\.)?(?P<layer>.+)\.(?P<part>lora_a|lora_b|magnitude)(\.weight)?"
)
_PARTS = {
    "lora_a": "lora_A.weight",
    "lora_b": "lora_B.weight",
    "m": "lora_magnitude_vector",
    "magnitude": "lora_magnitude_vector",
}
_TORCHTUNE_LAYERS = {
    **{f"attn.{name}": f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj")},
    "attn.output_proj": "self_attn.o_proj",
    "mlp.w1": "mlp.gate_proj",
    "mlp.w2": "mlp.down_proj",
    "mlp.w3": "mlp.up_proj",
    "output": "lm_head",
}
# Whether torchtune interleaves the two halves of each rotary head, which transformers keeps apart.
_INTERLEAVES = {"llama": True, "mistral": True, "gemma": True, "gemma2": True, "qwen2": False}


def is_image_lora(tensors: Tensors) -> bool:
    """A diffusers or kohya file, which is complete with no config."""
    return any(not key.startswith(PREFIX) and _IMAGE_KEY.fullmatch(key) for key in tensors)


def converter(
    config: Config, tensors: Tensors
) -> Callable[[Config, Arrays, str | None], Converted] | None:
    if "lora_parameters" in config and "peft_type" not in config:
        return _from_mlx
    if any(key.endswith(".lora_a.weight") for key in tensors):
        return _from_torchtune
    return None


def _from_mlx(config: Config, arrays: Arrays, base: str | None) -> Converted:
    """MLX-LM computes scale · (x a) b, with a (inputs, r) and b (r, outputs)."""
    settings, kind = config["lora_parameters"], config.get("fine_tune_type", "lora")
    fuse = "fuse it with `mlx_lm.fuse`, then use `epaup-tx extract`"
    if kind not in ("lora", "dora"):
        raise InputError(f"this MLX-LM folder holds a {kind!r} fine-tune, not an adapter", fuse)
    if not isinstance(settings, dict) or any(
        type(settings.get(key)) not in (int, float) for key in ("rank", "scale")
    ):
        raise InputError(
            "MLX-LM's lora_parameters must give a rank and a scale", f"correct {CONFIG}"
        )
    tensors = {}
    for key, array in arrays.items():
        if not (match := _MLX_KEY.fullmatch(key)) or array.ndim > 2:
            raise InputError(f"MLX-LM's {key} has no exact counterpart in PEFT", fuse)
        tensors[f"{PREFIX}{match['layer']}.{_PARTS[match['part']]}"] = array.T
    rank, base = settings["rank"], base or config.get("model")
    return _config(tensors, rank, settings["scale"] * rank, base), tensors, "converted from MLX-LM"


def _from_torchtune(config: Config, arrays: Arrays, base: str | None) -> Converted:
    """torchtune has PEFT's shapes and scale, its own names, and its own order of rotary rows."""
    base = base or config.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise InputError("torchtune's keys can be converted only for a known base", "give --base")
    if "r" not in config or "lora_alpha" not in config:
        raise InputError("torchtune's config must give r and lora_alpha", "add the recipe's values")
    model = _base_config(base)
    merge = "merge it in torchtune, then use `epaup-tx extract`"
    if (family := model.get("model_type")) not in _INTERLEAVES:
        raise InputError(f"torchtune's keys cannot be converted for a {family!r} model", merge)
    heads = {"attn.q_proj": model["num_attention_heads"]}
    heads["attn.k_proj"] = model.get("num_key_value_heads") or model["num_attention_heads"]
    tensors = {}
    for key, array in arrays.items():
        match = _TORCHTUNE_KEY.fullmatch(key)
        if not match or match["layer"] not in _TORCHTUNE_LAYERS or not array.size * array.ndim:
            raise InputError(f"torchtune's {key} has no exact counterpart in PEFT", merge)
        if _INTERLEAVES[family] and match["layer"] in heads and match["part"] != "lora_a":
            if len(array) % (2 * (count := heads[match["layer"]])):
                raise InputError(f"{key} does not divide into {base}'s heads", "check --base")
            pairs = array.reshape(count, -1, 2, *array.shape[1:])
            array = pairs.swapaxes(1, 2).reshape(array.shape)
        place = f"model.layers.{match['index']}." if match["index"] else ""
        name = f"{PREFIX}{place}{_TORCHTUNE_LAYERS[match['layer']]}"
        tensors[f"{name}.{_PARTS[match['part']]}"] = array
    converted = _config(tensors, config["r"], config["lora_alpha"], base)
    return converted, tensors, "converted from torchtune"


def _base_config(base: str) -> Config:
    if saved := SavedModel.visible(base):
        return saved.config
    from huggingface_hub import hf_hub_download

    try:
        return read_config(Path(hf_hub_download(base, "config.json")))
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        raise InputError(
            f"converting torchtune's keys needs the config of {base!r} ({type(error).__name__})",
            "give the base's folder with --base",
        ) from error


def _config(tensors: Arrays, rank: Any, alpha: Any, base: Any) -> dict[str, Any]:
    layers = {key.removeprefix(PREFIX).rpartition(".lora_")[0] for key in tensors}
    dora = any(key.endswith("magnitude_vector") for key in tensors)
    return plain_config(
        rank, alpha, layers, base_model_name_or_path=base, inference_mode=True, use_dora=dora
    )
