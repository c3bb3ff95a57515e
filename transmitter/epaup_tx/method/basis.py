"""The input embedding E, and its leading directions."""

import contextlib
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from epaup.base import LoadedMatrix, download_base
from epaup.codec.expand import Embedding
from epaup.disk import write_file
from epaup.errors import InputError
from epaup.home import find_home
from epaup.progress import Progress, silent
from epaup.tensorfile import read_tensors, write_tensors
from epaup_tx.adapters.base_model import SavedModel
from epaup_tx.factor.svd import leading_signs

if TYPE_CHECKING:
    from torch import Tensor

_NAMES = ("embed_tokens", "wte", "embed_in", "word_embeddings", "tok_embeddings", "shared")
_GRAM_VALUES = 1 << 25  # Rows come in large blocks, since each one costs a pass over d x d sums.


def loaded_embedding(weight: "Tensor") -> Embedding:
    return Embedding(LoadedMatrix(weight))


def stored_embedding(base: str, module: str = "") -> Embedding:
    """E in a base model's files, by its module's name or else by the usual ones."""
    saved = SavedModel.at(download_base(base))
    usual = [key for key in saved.tensors if key.endswith(tuple(f"{n}.weight" for n in _NAMES))]
    found = saved.weight(module) or (saved.tensors[min(usual, key=len)] if usual else None)
    if not found or len(found.shape) != 2 or not all(found.shape):
        raise InputError(f"the base {base} has no input embedding", "give a language model as base")
    if found.entry.dtype not in ("F32", "F16", "BF16"):
        raise InputError(
            f"the embedding of {base} is stored as {found.entry.dtype}",
            "give the unquantised model as base",
        )
    return Embedding(found)


def directions(
    embedding: Embedding, k: int, *, centred: bool = False, progress: Progress = silent
) -> NDArray[np.float32]:
    """Qₖ, (d, k), of E = Y Σ Qᵀ. Computed once for each E, and kept in the user's cache."""
    width = embedding.matrix.shape[1]
    if not 0 < k <= width:
        raise InputError(f"the embedding has {width} directions, not {k}", f"choose 1 to {width}")
    name = f"{embedding.digest}{'-centred' * centred}.safetensors"
    cached = find_home() / "cache" / "bases" / name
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
