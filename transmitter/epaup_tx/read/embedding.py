"""A base model's input embedding E, from its files or from a loaded model."""

from typing import TYPE_CHECKING

from epaup.codec.expand import Embedding
from epaup.errors import InputError
from epaup.formats.base_model import (
    UNQUANTISED,
    LoadedMatrix,
    SavedModel,
    StoredTensor,
    download_base,
)

if TYPE_CHECKING:
    from torch import Tensor

_USUAL_NAMES = ("embed_tokens", "wte", "embed_in", "word_embeddings", "tok_embeddings", "shared")


def loaded_embedding(weight: "Tensor") -> Embedding:
    return Embedding(LoadedMatrix(weight))


def stored_embedding(base: str, module: str = "") -> Embedding:
    """E in a base model's files, by its module's name or else by the usual ones."""
    saved = SavedModel.at(download_base(base))
    found = saved.weight(module) or _by_usual_name(saved)
    if not found or len(found.shape) != 2 or not all(found.shape):
        raise InputError(f"the base {base} has no input embedding", "give a language model as base")
    if found.entry.dtype not in UNQUANTISED:
        raise InputError(
            f"the embedding of {base} is stored as {found.entry.dtype}",
            "give the unquantised model as base",
        )
    return Embedding(found)


def _by_usual_name(saved: SavedModel) -> StoredTensor | None:
    endings = tuple(f"{name}.weight" for name in _USUAL_NAMES)
    names = [name for name in saved.tensors if name.endswith(endings)]
    return saved.tensors[min(names, key=len)] if names else None
