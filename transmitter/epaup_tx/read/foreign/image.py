"""LoRAs of image models, which diffusers and kohya save as one file with no config."""

import re

from epaup.lora import PREFIX, Tensors

# GPT-2, BLOOM and Falcon also have a "transformer", whose layers are in "h".
_KEY = re.compile(
    r"lora_(unet|te\d?|transformer)_.*"
    r"|.*[._]lora[._](down|up)\.weight"
    r"|(unet|text_encoder(_\d)?|transformer(_2)?(?!\.h\.)|diffusion_model)\..*\.lora_[AB]\.weight"
)


def is_image_lora(tensors: Tensors) -> bool:
    return any(not key.startswith(PREFIX) and _KEY.fullmatch(key) for key in tensors)
