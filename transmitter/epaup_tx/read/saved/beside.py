"""Trained weights that lie beside an adapter, told from a trainer's state by what they hold."""

import itertools
import os
import pickletools
import re
import zipfile
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO

from epaup.errors import InputError
from epaup.formats.safetensors import read_layout
from epaup.lora import CONFIG
from epaup_tx.read.files import refuse_pointer

TENSOR_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt")
TRAINERS_OWN = (
    *("optimizer*", "scheduler*", "scaler*", "rng_state*", "random_states*"),
    *("training_args*", "*_states.pt"),
)
ADAPTER_AGAIN = ("adapter_model*", "pytorch_model_fsdp*")
WHOLE_MODEL = ("model.safetensors", "pytorch_model*", "consolidated*", "*-[0-9]*-of-[0-9]*")

# Their names do not say whether they are a layer's, as a classifier's in model_head.pkl may be.
_OTHER_ARRAYS = ("*.npy", "*.npz", "*.pkl", "*.joblib", "*.h5", "*.msgpack")
_LORA = re.compile(r"\.lora_(embedding_)?[ABab]\b")
_OF_A_LAYER = re.compile(r"(.*\.)?(weight|bias)|_rebuild_parameter")
_FLOATS = re.compile(r"(Float|Half|BFloat16|Double)Storage")
_MOST_OPCODES = 1_000_000


def check_beside(folder: Path, used: Collection[Path]) -> list[str]:
    """Refuse to leave a layer's weights behind. Gives a note for each other file of tensors."""
    inner = [path for path in sorted(folder.glob("[!.]*/")) if not os.path.lexists(path / CONFIG)]
    unsent = set()
    for path in sorted(path for place in [folder, *inner] for path in place.glob("[!.]*")):
        place, kind = path.parent, f"*{path.suffix}"
        if kind not in TENSOR_FILES + _OTHER_ARRAYS:
            continue
        if path.absolute() in used or matches(path.name, TRAINERS_OWN + ADAPTER_AGAIN):
            continue
        if matches(path.name, WHOLE_MODEL) and os.path.lexists(place / "config.json"):
            # At the top it is the base, or the merged model. Further down it may be a part.
            is_in_doubt = place != folder
        else:
            is_in_doubt = kind in _OTHER_ARRAYS or _holds_other_values(path, folder)
        if is_in_doubt:  # Notes are signed into the release, so a folder gets only one.
            unsent.add(path.name if place == folder else f"{place.name}/")
    note = "may hold trained values, and is not sent without --include"
    return [f"{name} {note}" for name in sorted(unsent)]


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def words_in(path: Path) -> list[str]:
    """The names of a file's tensors, among any other text in a pickle, of which nothing is run."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return []
    refuse_pointer(path)
    try:
        if path.suffix == ".safetensors":
            return list(read_layout(path).tensors)
        if not zipfile.is_zipfile(path):
            with path.open("rb") as file:  # torch's older format has three pickles before the data.
                return [word for _ in range(4) for word in _pickled_words(file)]
        with zipfile.ZipFile(path) as archive:
            (member,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            return _pickled_words(archive.open(member))
    except Exception:  # What is no file of tensors fails in any way.
        return []


def _holds_other_values(path: Path, folder: Path) -> bool:
    """Other than the adapter's and an optimiser's. Refuses those that are named as a layer's."""
    words = words_in(path)
    has_floats = path.suffix == ".safetensors" or any(map(_FLOATS.search, words))
    if not (words and has_floats):
        return False
    layers = [word for word in words if _OF_A_LAYER.fullmatch(word) and not _LORA.search(word)]
    if any(map(_LORA.search, words)):  # Another save of the model, perhaps with its base.
        return bool(layers)
    if layers:
        raise InputError(
            f"{path} holds weights beside the adapter, and no engine would load them",
            "if they were trained, merge them into the model and use `epaup-tx extract`, or add "
            f"--include {path.relative_to(folder)} for your own code to load; if not, move the file",
        )
    return "param_groups" not in words


def _pickled_words(file: IO[bytes]) -> list[str]:
    opcodes = itertools.islice(pickletools.genops(file), _MOST_OPCODES)
    return [word for _, text, _ in opcodes if isinstance(text, str) for word in text.split()]
