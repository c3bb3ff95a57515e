"""What the converters of other trainers' adapters share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from epaup.errors import InputError
from epaup.formats.base_model import SavedModel
from epaup.lora import PREFIX, Config, plain_config, read_config

Arrays = dict[str, NDArray[Any]]

PEFT_PARTS = {
    "lora_a": "lora_A.weight",
    "lora_b": "lora_B.weight",
    "m": "lora_magnitude_vector",
    "magnitude": "lora_magnitude_vector",
}
"""What PEFT calls the tensors of a layer of MLX or torchtune."""


@dataclass(frozen=True)
class Converted:
    """An adapter as PEFT would have saved it."""

    config: Config
    tensors: Arrays
    change: str
    """What was done, in words."""


def adapted_layers(tensors: Arrays) -> set[str]:
    return {key.removeprefix(PREFIX).rpartition(".lora_")[0] for key in tensors}


def config_for(tensors: Arrays, rank: Any, alpha: Any, base: Any) -> dict[str, Any]:
    """A config that adapts exactly the layers that have tensors."""
    return plain_config(
        rank,
        alpha,
        adapted_layers(tensors),
        base_model_name_or_path=base,
        inference_mode=True,
        use_dora=any(key.endswith("magnitude_vector") for key in tensors),
    )


def base_config(base: Any, needed_by: str) -> Config:
    """The base's config.json, from the Hub if need be. `needed_by` begins the error's sentence."""
    if not base or not isinstance(base, str):
        raise InputError(f"{needed_by} can be converted only for a known base", "give --base")
    saved = SavedModel.visible(base)
    if saved:
        return saved.config
    from huggingface_hub import hf_hub_download

    try:
        return read_config(Path(hf_hub_download(base, "config.json")))
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        raise InputError(
            f"{needed_by} can be converted only with the config of {base!r} "
            f"({type(error).__name__})",
            "give the base's folder with --base",
        ) from error
