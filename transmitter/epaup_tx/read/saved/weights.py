"""A folder's weights as one safetensors file, from that file itself, its shards or a pickle."""

import os
import re
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from epaup.errors import InputError
from epaup.formats.safetensors import FileData, read_layout, read_tensors, write_tensors
from epaup.limits import LIMITS, check_limit
from epaup.lora import WEIGHTS, read_config
from epaup_tx.read.files import snapshot
from epaup_tx.read.saved.unreadable import refuse_other_file, refuse_other_folder
from epaup_tx.read.torch_tensors import unpickle

SAFE_WEIGHT_FILES = (WEIGHTS, "adapters.safetensors")
"""What PEFT and MLX call their weights."""
WEIGHT_FILES = (*SAFE_WEIGHT_FILES, "adapter_model.bin", "adapter_model.pt")
"""With the pickles of PEFT and torchtune, in our order of preference."""
INDEX = f"{WEIGHTS}.index.json"
SHARD = re.compile(r"adapter_model-(?P<number>\d{1,9})-of-(?P<count>\d{1,9})\.safetensors")

_PICKLES = (".bin", ".pt", ".pth")
_UNFINISHED = "wait until the adapter is fully saved, or save it again"


def weight_files(folder: Path) -> list[Path]:
    """The one file that holds the weights, or else all their shards."""
    for name in WEIGHT_FILES:
        if os.path.lexists(folder / name):
            return [regular_file(folder / name)]
    shards = _shard_names(folder)
    if shards:
        return [regular_file(folder / name) for name in shards]
    refuse_other_folder(folder)
    others = sorted(folder.glob("*.safetensors"))
    if others:
        raise InputError(
            f"{folder} has no {WEIGHTS}", f"name the file of weights, as in {others[-1]}"
        )
    raise InputError(f"{folder / WEIGHTS} is missing", _UNFINISHED)


def check_format(file: Path) -> None:
    """Refuse a file that is neither safetensors nor named as a pickle."""
    if file.suffix not in _PICKLES:
        refuse_other_file(file)


def read_weights(files: list[Path]) -> tuple[FileData, list[str]]:
    """The weights, and what was done to them. One safetensors file is not read yet."""
    if len(files) > 1:
        return write_tensors(joined(files)), [f"joined {len(files)} shards"]
    file = files[0]
    if file.suffix in _PICKLES:
        return write_tensors(unpickle(file)), [f"converted {file.name} to safetensors"]
    return file, []


def joined(files: list[Path]) -> dict[str, NDArray[Any]]:
    """The tensors of several safetensors files. No two may hold the same one."""
    size = sum(read_layout(file).size for file in files)
    check_limit("bytes in the adapter", size, LIMITS.release_bytes)
    tensors: dict[str, NDArray[Any]] = {}
    for file in files:
        for key, array in read_tensors(snapshot(file)).items():
            if key in tensors:
                raise InputError(
                    f"{file} holds {key}, and so does another file of this adapter",
                    "if they are slices of one tensor, gather the weights before saving",
                )
            tensors[key] = array
    return tensors


def regular_file(path: Path, hint: str = _UNFINISHED) -> Path:
    if path.is_file():
        return path
    if path.exists():
        raise InputError(f"{path} is not a file", "put the file itself there")
    if path.is_symlink():
        raise InputError(f"{path} is a link to a file that is gone", "put the file itself there")
    raise InputError(f"{path} is missing", hint)


def _shard_names(folder: Path) -> list[str]:
    """As the index lists them, or else as their own names count them."""
    if (folder / INDEX).is_file():
        return _indexed_names(folder / INDEX)
    found = [match for match in map(SHARD.fullmatch, os.listdir(folder)) if match]  # noqa: PTH208
    if not found:
        return []
    counts = {match["count"] for match in found}
    if len(counts) > 1:
        raise InputError(f"{folder} holds the shards of several saves", "remove the older ones")
    count = counts.pop()
    check_limit("shards", int(count), LIMITS.tensors)
    first = 0 if any(int(match["number"]) == 0 for match in found) else 1
    return [
        f"adapter_model-{number:0{len(count)}}-of-{count}.safetensors"
        for number in range(first, first + int(count))
    ]


def _indexed_names(index: Path) -> list[str]:
    table = read_config(index).get("weight_map")
    names = table.values() if isinstance(table, dict) else []
    if not names or not all(isinstance(name, str) and "/" not in name for name in names):
        raise InputError(f"{index} does not list files of its own folder", "save the adapter again")
    return sorted(set(names))
