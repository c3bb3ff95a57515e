"""Which sides of a layer meet the residual stream, and a finished LoRA projected on them."""

import re
from collections.abc import Callable
from typing import Literal

import numpy as np

from epaup.codec.expand import Embedding
from epaup.system.progress import Progress, silent
from epaup_tx.linalg.basis import directions
from epaup_tx.linalg.svd import Array

Sides = Literal["written", "both"]
Projector = Callable[[str, Array, Array], tuple[Array, Array]]

_FEEDS_ATTENTION = re.compile(r"w?[qkv](_\w+)?|query|key|value")


def projected_sides(
    module: str, outputs: int, inputs: int, width: int, sides: Sides
) -> tuple[bool, bool]:
    """Whether a layer's output, and its input, are held to the directions of E."""
    if sides == "both":
        return outputs == width, inputs == width
    return outputs == width and not _FEEDS_ATTENTION.fullmatch(module.rpartition(".")[2]), False


def projector(embedding: Embedding, k: int, progress: Progress = silent) -> Projector:
    """Turns the factors of ΔW = left @ right.T into those of Qₖ Qₖᵀ ΔW Qₖ Qₖᵀ."""
    basis = directions(embedding, k, progress=progress)

    def onto(factor: Array) -> Array:
        return np.asarray(basis @ (basis.T @ factor))

    def project(module: str, left: Array, right: Array) -> tuple[Array, Array]:
        writes, reads = projected_sides(module, len(left), len(right), len(basis), "both")
        return onto(left) if writes else left, onto(right) if reads else right

    return project
