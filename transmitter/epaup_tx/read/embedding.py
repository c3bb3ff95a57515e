"""A base model's input embedding E, from its files or from a loaded model."""

from typing import TYPE_CHECKING

from epaup.codec.expand import Embedding
from epaup.errors import InputError
from epaup.formats.base_model import LoadedMatrix, download_base
from epaup_tx.read.base_model import SavedModel

if TYPE_CHECKING:
    from torch import Tensor


_NAMES = ("embed_tokens", "wte", "embed_in", "word_embeddings", "tok_embeddings", "shared")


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
