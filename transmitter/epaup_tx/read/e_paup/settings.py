"""What an E-PAUP adapter is made of, and its files, beside the stock LoRA that they amount to."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import xxhash

from epaup.errors import InputError
from epaup.formats.safetensors import read_layout
from epaup.lora import WEIGHTS
from epaup_tx.linalg.basis import Sides

Form = Literal["attention", "vocab", "both"]

SCALE = 2.0
"""Each update is SCALE · left @ right.T, as in a LoRA whose alpha is twice its rank."""

FACTORS = "epaup.safetensors"


@dataclass(frozen=True)
class Settings:
    form: Form = "attention"
    rank: int = 8
    k: int | None = None
    """How many of E's leading directions `attention` may use. A quarter, unless given."""
    targets: Sequence[str] = ()
    """The endings of the names of the layers for `attention`. All but the head, unless given."""
    sides: Sides = "written"
    """Project only what layers write to the residual stream, or each side of E's width."""
    guard: int = 64
    """How many directions of ordinary text each layer's update is kept from reading."""

    def __post_init__(self) -> None:
        for name, kind in (("form", Form), ("sides", Sides)):
            value, known = getattr(self, name), get_args(kind)
            if value not in known:
                raise InputError(f"{name} cannot be {value!r}", f"use one of {', '.join(known)}")
        check_count("rank", self.rank, 1)
        if self.k is not None:
            check_count("k", self.k, 1)
        check_count("guard", self.guard, 0)
        names = [self.targets] if isinstance(self.targets, str) else self.targets
        object.__setattr__(self, "targets", tuple(n for n in names if n != "all-linear"))


def check_count(name: str, value: int, least: int) -> None:
    if type(value) is not int or value < least:
        raise InputError(f"{name} cannot be {value!r}", f"use a whole number from {least} up")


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
