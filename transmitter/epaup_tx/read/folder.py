"""An adapter on disk: which files ship, and which stay behind."""

import dataclasses
import json
import os
from pathlib import Path

from epaup.errors import InputError, require_extra
from epaup.formats.safetensors import read_layout, write_tensors
from epaup.lora import CONFIG, WEIGHTS, read_config
from epaup.system.progress import Progress
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.e_paup.folder import FACTORS, is_epaup
from epaup_tx.read.files import config_bytes, refuse_pointer, snapshot
from epaup_tx.read.foreign import is_image_lora
from epaup_tx.read.locate import COMPANIONS, TEMPLATES, WEIGHT_FILES, label
from epaup_tx.read.stock import stock_adapter

_PICKLES = (".bin", ".pt", ".pth")


def read_saved(path: Path, base: str | None, progress: Progress) -> Adapter:
    """Read a folder, or one file of weights with what lies beside it."""
    folder = path if path.is_dir() else path.parent
    weights = path if path.is_file() else None
    if weights and weights.suffix == ".safetensors" and is_image_lora(read_layout(weights).tensors):
        return Adapter({weights.name: weights}, base or "", label(weights))
    if weights in (None, folder / WEIGHTS) and is_epaup(folder):
        from epaup_tx.read.from_e_paup import from_folder

        adapter, used = from_folder(folder, base, progress), {WEIGHTS, FACTORS}
    else:
        weights = weights or _weights_in(folder)
        adapter, used = _read_peft(weights, base, progress), {weights.name}
    files = {**companions(folder), **adapter.files}
    used |= {CONFIG, *(name.partition("/")[0] for name in files)}
    left = [e.name + "/" * e.is_dir() for e in os.scandir(folder) if e.name not in used]
    return dataclasses.replace(
        adapter, files=files, label=label(folder), left_behind=tuple(sorted(left))
    )


def companions(folder: Path) -> dict[str, Path | bytes]:
    """The tokenizer's and chat template's files, by their names in a release."""
    present = {entry.name for entry in os.scandir(folder)}
    names = [name for name in COMPANIONS if name in present]
    if TEMPLATES in present:
        names += sorted(f"{TEMPLATES}/{p.name}" for p in (folder / TEMPLATES).glob("[!.]*.jinja"))
    for name in names:
        _check_companion(folder / name)
    return {name: folder / name for name in names}


def _read_peft(weights: Path, base: str | None, progress: Progress) -> Adapter:
    config_file = _regular(weights.parent / CONFIG)
    refuse_pointer(config_file)
    read_config(config_file)  # Refuses a file past the limit before it is held.
    text, changes = snapshot(config_file), []
    if json.detect_encoding(text) != "utf-8":
        text = config_bytes(read_config(text))
        changes.append(f"wrote {CONFIG} as plain UTF-8, which PEFT needs")
    if weights.suffix not in _PICKLES:
        return stock_adapter(text, weights, base, progress, changes)
    refuse_pointer(weights)
    require_extra("torch", f"reading {weights.name}")
    from epaup_tx.read.live import unpickle

    changes.append(f"converted {weights.name} to safetensors")
    return stock_adapter(text, write_tensors(unpickle(weights)), base, progress, changes)


def _weights_in(folder: Path) -> Path:
    present = (name for name in WEIGHT_FILES if os.path.lexists(folder / name))
    return _regular(folder / next(present, WEIGHTS))


def _regular(path: Path) -> Path:
    if path.is_file():
        return path
    if not os.path.lexists(path):
        problem = "is missing"
    else:
        problem = "is not a file" if path.exists() else "is a link to a file that is gone"
    raise InputError(f"{path} {problem}", "wait until the adapter is fully saved, or save it again")


def _check_companion(path: Path) -> None:
    # A cloned repository's link could name any file of this account, and it would be shipped.
    target = _regular(path).resolve()
    if target.name != path.name and "blobs" not in (target.parent.name, target.parent.parent.name):
        raise InputError(f"{path} is a link to {target}", "put the file itself there")
    refuse_pointer(path)
    if path.suffix == ".json":
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 256))
            if not file.read().rstrip().endswith((b"}", b"]")):
                raise InputError(
                    f"{path} is cut short", "wait until it is fully written, or save it again"
                )
