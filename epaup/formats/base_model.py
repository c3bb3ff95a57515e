"""The one reader of a saved base model: its config, its headers, and a few rows at a time."""

import functools
import json
import math
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from epaup.errors import InputError
from epaup.formats.dtypes import DTYPES, widen
from epaup.formats.model_names import WeightNames, split_revision
from epaup.formats.safetensors import TensorEntry, read_layout
from epaup.limits import LIMITS, check_limit
from epaup.system import disk

if TYPE_CHECKING:
    from torch import Tensor

UNQUANTISED = ("F64", "F32", "F16", "BF16")

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_NUMBERED = "model*-of-*.safetensors"
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_SHORTEST_ROW = 16


class Matrix(Protocol):
    """A weight as rows of floats, in a file or in a loaded model."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def rows(self, start: int, stop: int) -> NDArray[np.float32]: ...


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file. Rows are read, not mapped, so memory stays flat."""

    path: Path
    entry: TensorEntry

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape

    def rows(self, start: int, stop: int) -> NDArray[np.float32]:
        stop = min(stop, self.shape[0])
        row_bytes = (self.entry.end - self.entry.start) // self.shape[0]
        offset = self.entry.start + start * row_bytes
        raw = np.fromfile(self.path, np.uint8, (stop - start) * row_bytes, offset=offset)
        return widen(raw.view(DTYPES[self.entry.dtype])).reshape(stop - start, *self.shape[1:])

    def as_matrix(self) -> "StoredTensor":
        return StoredTensor(self.path, self.entry._replace(shape=matrix_shape(self.shape)))


@dataclass(frozen=True)
class LoadedMatrix:
    """A weight of a loaded model, on any device."""

    weight: "Tensor"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape)

    def rows(self, start: int, stop: int) -> NDArray[np.float32]:
        return self.weight[start:stop].detach().cpu().float().numpy()


@dataclass(frozen=True, eq=False)
class SavedModel:
    """A model's folder. It is read once, and again only after it has been saved anew."""

    folder: Path
    config: dict[str, Any]
    tensors: Mapping[str, StoredTensor]
    """By their names in the files. Empty if the folder has no safetensors weights."""
    is_mlx: bool

    @staticmethod
    def at(folder: Path) -> "SavedModel":
        folder = folder.absolute()
        files = [folder / "config.json", *folder.glob("*.safetensors*")]
        return _read(folder, frozenset(disk.stamp(file) for file in files if file.exists()))

    @staticmethod
    def visible(name: str) -> "SavedModel | None":
        """The model if it is on this machine. Nothing is downloaded."""
        folder = find_base(name)
        return SavedModel.at(folder) if folder else None

    @property
    def is_quantised(self) -> bool:
        """MLX has a key of its own for that."""
        return bool(self.config.get("quantization_config") or self.config.get("quantization"))

    @property
    def stores_transposed(self) -> bool:
        """Whether its layers are Conv1D, whose weights are (inputs, outputs)."""
        return self.config.get("model_type") in _CONV1D_MODELS

    def weight(self, module: str) -> StoredTensor | None:
        return self.tensor(f"{module}.weight")

    def tensor(self, name: str) -> StoredTensor | None:
        """A stored tensor, by its name in the loaded model."""
        found = self._names.find(name)
        return self.tensors[found] if found else None

    @functools.cached_property
    def skeleton(self) -> Any:
        """The model as transformers builds it, with no weights. None if it cannot. Slow."""
        from epaup.formats.pretrained import build_skeleton

        return build_skeleton(self.folder)

    @functools.cached_property
    def _names(self) -> WeightNames:
        return WeightNames(self.tensors)


@functools.lru_cache(maxsize=4)  # Each step of a training run asks for the same base.
def _read(folder: Path, _stamps: frozenset[object]) -> SavedModel:
    tensors = {}
    is_mlx = False
    for shard in shards(folder):
        layout = read_layout(shard)
        is_mlx = layout.metadata.get("format") == "mlx"
        for name, entry in layout.tensors.items():
            tensors[name] = StoredTensor(shard, entry)
    return SavedModel(folder, _read_json(folder / "config.json"), tensors, is_mlx)


def shards(folder: Path) -> list[Path]:
    """The files that transformers would load. None unless all of them are there."""
    if (folder / _WHOLE).is_file():
        return [folder / _WHOLE]
    if not (folder / _INDEX).is_file():
        return sorted(folder.glob(_NUMBERED))
    files = [folder / name for name in _indexed_shards(folder / _INDEX)]
    return files if all(file.is_file() for file in files) else []


def _indexed_shards(index: Path) -> list[str]:
    table = _read_json(index).get("weight_map")
    if not isinstance(table, dict) or not all(isinstance(name, str) for name in table.values()):
        raise InputError(f"{index} has no weight_map", "download or save the model again")
    return sorted(set(table.values()))


def _read_json(path: Path) -> dict[str, Any]:
    check_limit(f"bytes in {path}", path.stat().st_size, LIMITS.header_bytes)
    hint = "correct it, or save the model again"
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}", hint) from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold one JSON object", hint)
    return content


def find_base(name: str) -> Path | None:
    """The folder of a model that is already on this machine, by path or Hub id[@revision]."""
    if not name:
        return None
    if _has_config(Path(name)):
        return Path(name)
    from huggingface_hub import constants

    name, revision = split_revision(name)
    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    try:
        commit = (repository / "refs" / (revision or "main")).read_text().strip()
    except (OSError, ValueError):
        commit = revision or "main"
    snapshot = repository / "snapshots" / commit
    return snapshot if _has_config(snapshot) else None


def revisions_of(folder: Path) -> tuple[str, ...]:
    """The branches and tags of a folder in the Hub's cache, and then its commit."""
    if folder.parent.name != "snapshots":
        return ()
    refs = folder.parent.parent / "refs"
    own = [ref for ref in refs.rglob("*") if ref.is_file() and folder.name in ref.read_text()]
    return (*sorted(ref.relative_to(refs).as_posix() for ref in own), folder.name)


def _has_config(folder: Path) -> bool:
    # Path.is_file raises on another machine's path that is too long or may not be read here.
    return os.path.isfile(folder / "config.json")  # noqa: PTH113


def download_base(name: str) -> Path:
    """The folder of a model with its safetensors weights, fetched from the Hub if need be."""
    folder = find_base(name)
    if folder and shards(folder):
        return folder
    repository, revision = split_revision(name)
    wanted = ["*.json", _WHOLE, _NUMBERED]
    try:
        folder = download_snapshot(repository, revision, wanted)
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        raise InputError(
            f"the base model {name!r} is neither a folder of safetensors weights nor on the Hub "
            f"({type(error).__name__})",
            "give its folder or Hub id, and log in with `hf auth login` if it is gated",
        ) from error
    if not shards(folder):
        raise InputError(f"{name!r} has no safetensors weights", "save it with save_pretrained()")
    return folder


def download_snapshot(
    repository: str, revision: str | None, wanted: list[str], unwanted: list[str] | None = None
) -> Path:
    """The folder in the Hub's cache that holds the files which match. Raises the Hub's errors."""
    import huggingface_hub as hub

    patterns: dict[str, Any] = {"allow_patterns": wanted, "ignore_patterns": unwanted}
    try:
        return Path(hub.snapshot_download(repository, revision=revision, **patterns))
    except RuntimeError:
        if threading.main_thread().is_alive():
            raise
    # Its pool takes no work once the main thread has ended.
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    commit = hub.repo_info(repository, revision=revision).sha
    for file in filter_repo_objects(hub.list_repo_files(repository, revision=commit), **patterns):
        hub.hf_hub_download(repository, file, revision=commit)
    return Path(
        hub.snapshot_download(repository, revision=commit, local_files_only=True, **patterns)
    )


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Any tensor as rows. A vector is one row, and a convolution's short rows are joined."""
    if len(shape) == 2:
        return shape[0], shape[1]
    columns = 1
    for size in reversed(shape):
        if columns < _SHORTEST_ROW:
            columns *= size
    return math.prod(shape) // columns, columns


def within_rounding(found: ArrayLike, expected: ArrayLike, margin: float = 0.0) -> bool:
    """Whether these are the same weights, though either may have been rounded to 16 bits."""
    # bfloat16 keeps 8 bits, and float16's smallest step is 2⁻²⁴.
    return bool(np.allclose(found, expected, rtol=2**-7, atol=2**-24 + margin))
