"""The leading directions of the input embedding E, and a finished LoRA projected on them."""

import contextlib
import re
from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from epaup.codec.expand import Embedding
from epaup.errors import InputError
from epaup.formats.safetensors import read_tensors, write_tensors
from epaup.system.disk import write_file
from epaup.system.home import find_home
from epaup.system.progress import Progress, silent
from epaup_tx.linalg.svd import Array, leading_signs

_GRAM_VALUES = 1 << 25  # Rows come in large blocks, since each one costs a pass over d x d sums.

Sides = Literal["written", "both"]
Projector = Callable[[str, Array, Array], tuple[Array, Array]]

_FEEDS_ATTENTION = re.compile(r"w?[qkv](_\w+)?|query|key|value")


def directions(
    embedding: Embedding, k: int, *, centred: bool = False, progress: Progress = silent
) -> NDArray[np.float32]:
    """Qₖ, (d, k), of E = Y Σ Qᵀ. Computed once for each E, and kept in the user's cache."""
    width = embedding.matrix.shape[1]
    if not 0 < k <= width:
        raise InputError(f"the embedding has {width} directions, not {k}", f"choose 1 to {width}")
    name = f"{embedding.digest}-centred" if centred else embedding.digest
    cached = find_home() / "cache" / "bases" / f"{name}.safetensors"
    try:
        rows = read_tensors(cached)["directions"]
    except (OSError, InputError, KeyError):
        rows = _eigenvectors(_gram(embedding, centred, progress))
        with contextlib.suppress(OSError):  # A read-only home only costs the time again.
            write_file(cached, write_tensors({"directions": rows}), mode=0o644)
    return rows[:k].T.copy()


def _gram(embedding: Embedding, centred: bool, progress: Progress) -> NDArray[np.float64]:
    count, width = embedding.matrix.shape
    gram, total = np.zeros((width, width)), np.zeros(width)
    step = max(1, _GRAM_VALUES // width)
    for start in range(0, count, step):
        progress("finding the embedding's directions", start, count)
        block = embedding.matrix.rows(start, min(start + step, count))
        gram += block.T @ block
        total += block.sum(0, np.float64)
    if not np.isfinite(gram.trace()):
        raise InputError("the base's embedding holds NaN or infinity", "get the model again")
    if centred:
        gram -= np.outer(total, total / count)
    return gram


def _eigenvectors(gram: NDArray[np.float64]) -> NDArray[np.float32]:
    """One to a row, the strongest first, so that the top k are the start of the file."""
    vectors = np.linalg.eigh(gram)[1][:, ::-1].astype(np.float32)
    return np.asarray((vectors * leading_signs(vectors)).T)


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
