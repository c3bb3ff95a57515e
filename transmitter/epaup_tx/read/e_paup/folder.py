"""An E-PAUP folder: its own factors and settings, beside the stock LoRA that they amount to."""

import hashlib
from pathlib import Path

import xxhash

from epaup.formats.safetensors import read_layout
from epaup.lora import WEIGHTS

FACTORS = "epaup.safetensors"


def is_epaup(folder: Path) -> bool:
    """Whether the folder has E-PAUP's factors, and no other tool has since saved a LoRA over them."""
    if not (folder / FACTORS).is_file():
        return False
    if not (folder / WEIGHTS).is_file():
        return True
    return read_layout(folder / FACTORS).metadata.get("beside") == checksum(folder / WEIGHTS)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
