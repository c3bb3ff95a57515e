"""An E-PAUP folder: P's factors and settings, beside the stock LoRA that they amount to."""

from pathlib import Path

import xxhash

from epaup.lora import WEIGHTS
from epaup.tensorfile import read_layout

FACTORS = "epaup.safetensors"


def is_epaup(folder: Path) -> bool:
    """Whether the folder has P's factors, and no other tool has since saved a LoRA over them."""
    if not (folder / FACTORS).is_file():
        return False
    if not (folder / WEIGHTS).is_file():
        return True
    return read_layout(folder / FACTORS).metadata.get("beside") == fingerprint(folder / WEIGHTS)


def fingerprint(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
