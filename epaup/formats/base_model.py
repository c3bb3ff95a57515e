"""A base model's weights, read a few rows at a time, and how two ends agree that it is the same."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from epaup.errors import InputError, RefusedError
from epaup.formats.dtypes import as_floats
from epaup.formats.safetensors import TensorEntry, read_layout
from epaup_proto.v1.release_pb2 import Base, WeightSample

if TYPE_CHECKING:
    from torch import Tensor

_SAMPLED_TENSORS, _SAMPLED_VALUES = 4, 16
_SHARDS = "model*.safetensors"


class Matrix(Protocol):
    """A 2-D weight, in a file or in a loaded model."""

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
        return as_floats(raw, self.entry.dtype).reshape(stop - start, *self.shape[1:])


@dataclass(frozen=True)
class LoadedMatrix:
    """A weight of a loaded model, on any device."""

    weight: "Tensor"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape)

    def rows(self, start: int, stop: int) -> NDArray[np.float32]:
        return self.weight[start:stop].detach().cpu().float().numpy()


def find_base(name: str) -> Path | None:
    """The folder of a model that is already on this machine, by path or Hub id. No network."""
    if (Path(name) / "config.json").is_file():
        return Path(name)
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    reference = repository / "refs" / "main"
    if not reference.is_file():
        return None
    snapshot = repository / "snapshots" / reference.read_text().strip()
    return snapshot if (snapshot / "config.json").is_file() else None


def download_base(name: str) -> Path:
    """The folder of a model with its safetensors weights, fetched from the Hub if need be."""
    if (folder := find_base(name)) and shards(folder):
        return folder
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=["*.json", _SHARDS]))
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        raise InputError(
            f"the base model {name!r} is neither a folder of safetensors weights nor on the Hub "
            f"({type(error).__name__})",
            "give its folder or Hub id, and log in with `hf auth login` if it is gated",
        ) from error
    if not shards(folder):
        raise InputError(f"{name!r} has no safetensors weights", "save it with save_pretrained()")
    return folder


def shards(folder: Path) -> list[Path]:
    """The files of a saved model's weights."""
    return sorted(folder.glob(_SHARDS))


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Every tensor of a saved model, by its name in the files. Only headers are read."""
    return {
        name: StoredTensor(shard, entry)
        for shard in shards(folder)
        for name, entry in read_layout(shard).tensors.items()
    }


def stored_matrices(folder: Path) -> dict[str, Matrix]:
    """The 2-D weights that are stored unquantised."""
    return {
        name: tensor
        for name, tensor in stored_tensors(folder).items()
        if tensor.entry.dtype in ("F32", "F16", "BF16")
        and len(tensor.shape) == 2
        and all(tensor.shape)
    }


def identify(name: str) -> Base:
    """What a release records of its base: the name, and a few weights if they are at hand."""
    folder = find_base(name) if name else None
    samples = _samples(folder.absolute(), stamp(folder)) if folder else []
    return Base(name=_portable(name), samples=samples)


def stamp(folder: Path) -> tuple[int, ...]:
    """Changes when a model is saved again, so that what was read from it can be kept till then."""
    return tuple(file.stat().st_mtime_ns for file in [folder / "config.json", *shards(folder)])


@functools.lru_cache(maxsize=4)
def _samples(folder: Path, _stamp: tuple[int, ...]) -> list[WeightSample]:
    weights, samples = stored_matrices(folder), []
    names = sorted(weights)
    for tensor in names[:: max(1, len(names) // _SAMPLED_TENSORS)][:_SAMPLED_TENSORS]:
        rows, columns = weights[tensor].shape
        row = rows // 3
        values = weights[tensor].rows(row, row + 1)[0, :_SAMPLED_VALUES]
        samples.append(WeightSample(tensor=tensor, row=row, columns=columns, values=values))
    return samples


def check_base(expected: Base, name: str, weights: Mapping[str, Matrix]) -> None:
    """Refuse another model than the base: by weights if both ends have them, else by name."""
    hint = "serve the right base, or accept this one with --allow-base-mismatch"
    problem = f"the adapter was trained on {expected.name!r}, but this model is {name!r}"
    compared = list(_comparable(expected, weights))
    for sample, matrix in compared:
        if not _agrees(sample, matrix):
            raise RefusedError(f"{problem}, whose {sample.tensor} differs", hint)
    if not compared and expected.name and name and _short(expected.name) != _short(name):
        raise RefusedError(problem, hint)


def within_rounding(found: ArrayLike, expected: ArrayLike) -> bool:
    """Whether these are the same weights, though either may have been rounded to 16 bits."""
    # bfloat16 keeps 8 bits, and float16's smallest step is 2⁻²⁴.
    return bool(np.allclose(found, expected, rtol=2**-7, atol=2**-24))


def _comparable(base: Base, weights: Mapping[str, Matrix]) -> Iterator[tuple[WeightSample, Matrix]]:
    for sample in base.samples:
        # A file may lack the prefix that the loaded model adds, such as GPT-2's "transformer.".
        names = [sample.tensor, *(n for n in weights if n.partition(".")[2] == sample.tensor)]
        if found := next((name for name in names if name in weights), None):
            yield sample, weights[found]


def _agrees(sample: WeightSample, matrix: Matrix) -> bool:
    if matrix.shape[1] != sample.columns or matrix.shape[0] <= sample.row:
        return False
    found = matrix.rows(sample.row, sample.row + 1)[0, : len(sample.values)]
    return within_rounding(found, sample.values)


def _portable(name: str) -> str:
    """A Hub id as it is; of a path, only what means the same on another machine."""
    path = Path(name)
    if len(path.parts) > 2 and path.parts[-2] == "snapshots":
        return path.parts[-3].removeprefix("models--").replace("--", "/")
    return path.resolve().name if name and (path.is_absolute() or path.is_dir()) else name


def _short(name: str) -> str:
    """Without the owner, or the suffix of a quantised copy."""
    return re.sub(
        r"(-unsloth)?(-bnb)?-(4bit|8bit|bf16)$", "", _portable(name).rpartition("/")[2].lower()
    )
