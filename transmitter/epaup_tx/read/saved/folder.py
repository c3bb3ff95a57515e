"""An adapter on disk: which files ship, and which stay behind.

Every file is stamped before any is read. The publisher compares the stamps once it has read the
last byte, so that a release never mixes the files of two saves.
"""

import dataclasses
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from epaup.base.fingerprint import FINGERPRINT_FILE
from epaup.formats.release import SIGNATURE_FILE
from epaup.formats.safetensors import read_layout
from epaup.lora import CONFIG, PREFIX, WEIGHTS, read_config
from epaup.system.disk import Stamp, stamp
from epaup.system.progress import Progress
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.base_model import check_tokenizer
from epaup_tx.read.checks import note_no_effect
from epaup_tx.read.e_paup.settings import FACTORS, is_epaup
from epaup_tx.read.files import check_one_save, config_bytes, refuse_pointer, snapshot
from epaup_tx.read.foreign import torchtune
from epaup_tx.read.foreign.pissa import converted_beside
from epaup_tx.read.foreign.swift import VISION_WEIGHTS, with_vision_weights
from epaup_tx.read.saved.beside import check_beside, words_in
from epaup_tx.read.saved.companions import (
    companion_paths,
    files_as_they_are,
    included_paths,
    read_companions,
)
from epaup_tx.read.saved.locate import label_of, location_of
from epaup_tx.read.saved.weights import (
    INDEX,
    WEIGHT_FILES,
    check_format,
    read_weights,
    regular_file,
    weight_files,
)
from epaup_tx.read.stock import stock_adapter

# Of an image model's LoRA, which diffusers and kohya save as one file with no config.
# GPT-2, BLOOM and Falcon also have a "transformer", whose layers are in "h".
_IMAGE_KEY = re.compile(
    r"lora_(unet|te\d?|transformer)_.*"
    r"|.*[._]lora[._](down|up)\.weight"
    r"|(unet|text_encoder(_\d)?|transformer(_2)?(?!\.h\.)|diffusion_model)\..*\.lora_[AB]\.weight"
)


def read_folder(path: Path, base: str | None, progress: Progress, globs: Sequence[str]) -> Adapter:
    """Read a folder, or one file of weights with what lies beside it."""
    if path.is_dir():
        return _read_with_companions(path, None, base, progress, globs)
    check_format(path)
    if _is_image_lora(path):
        return _read_image_lora(path, base, globs)
    return _read_with_companions(path.parent, path, base, progress, globs)


def _read_with_companions(
    folder: Path, named: Path | None, base: str | None, progress: Progress, globs: Sequence[str]
) -> Adapter:
    """`named` is the file of weights, if the user gave one."""
    stamps = _stamps([folder / CONFIG, folder / WEIGHTS, folder / FACTORS])
    extras = companion_paths(folder)
    included = included_paths(folder, globs)
    if (folder / FINGERPRINT_FILE).is_file():  # A pulled release keeps the base that it names.
        extras.add(folder / FINGERPRINT_FILE)
    stamps = _stamps(extras | included) | stamps
    if named in (None, folder / WEIGHTS) and is_epaup(folder):
        from epaup_tx.read.from_e_paup import from_folder

        adapter = from_folder(folder, base, progress)
    else:
        weights = [named] if named else weight_files(folder)
        adapter = _read_peft(folder, _trained_copy(weights), base, progress)
        stamps = {**adapter.stamps, **stamps}
    files = {
        **files_as_they_are(folder, included),
        **read_companions(folder, extras),
        **adapter.files,
    }
    adapter = dataclasses.replace(
        adapter,
        files=files,
        changes=(*adapter.changes, *check_beside(folder, stamps)),
        label=label_of(folder),
        location=location_of(folder),
        stamps=stamps,
        left_behind=_left_behind(folder, stamps),
    )
    check_tokenizer(adapter)
    adapter = note_no_effect(adapter)
    check_one_save(stamps)
    return adapter


def _read_peft(folder: Path, files: list[Path], base: str | None, progress: Progress) -> Adapter:
    stamps = _stamps([folder / CONFIG, folder / VISION_WEIGHTS, *files])
    check_format(files[0])
    text, changes = _read_config(folder, files[0])
    weights, conversions = read_weights(files)
    changes += conversions
    converted = converted_beside(folder, read_config(text), weights)
    if converted:
        adapter = _read_peft(converted, weight_files(converted), base, progress)
        taken = (f"took the plain LoRA in {converted.relative_to(folder)}", *adapter.changes)
        return dataclasses.replace(adapter, changes=taken, stamps={**adapter.stamps, **stamps})
    if (folder / VISION_WEIGHTS).exists():
        text, weights = with_vision_weights(text, weights, folder / VISION_WEIGHTS)
        changes.append(f"moved ms-swift's {VISION_WEIGHTS} into modules_to_save")
    adapter = stock_adapter(text, weights, base, progress, changes)
    return dataclasses.replace(adapter, stamps=stamps)


def _trained_copy(weights: list[Path]) -> list[Path]:
    """torchtune's own file, in place of a copy for PEFT that it has written wrongly."""
    own = weights[0].with_name(torchtune.OWN_WEIGHTS)
    is_its_copy = weights[0].stem == own.stem and torchtune.recognises({}, words_in(own))
    return [own] if is_its_copy and not torchtune.copy_is_sound(own.parent) else weights


def _read_config(folder: Path, weights: Path) -> tuple[bytes, list[str]]:
    """The config's bytes, and what was done to them."""
    file = folder / CONFIG
    if weights.name in WEIGHT_FILES:
        regular_file(file)
    else:
        regular_file(file, f"put the config of {weights.name} beside it: it gives the LoRA's scale")
    refuse_pointer(file)
    config = read_config(file)  # Refuses a file past the limit before it is held.
    text = bytes(snapshot(file))
    if json.detect_encoding(text) == "utf-8":
        return text, []
    return config_bytes(config), [f"wrote {CONFIG} as plain UTF-8, which PEFT needs"]


def _is_image_lora(file: Path) -> bool:
    is_pefts = file.name == WEIGHTS and file.with_name(CONFIG).exists()
    if is_pefts or file.suffix != ".safetensors":
        return False
    keys = read_layout(file).tensors
    return any(not key.startswith(PREFIX) and _IMAGE_KEY.fullmatch(key) for key in keys)


def _read_image_lora(file: Path, base: str | None, globs: Sequence[str]) -> Adapter:
    extras = included_paths(file.parent, globs) - {file}
    return Adapter(
        {**files_as_they_are(file.parent, extras), file.name: file},
        base or "",
        label_of(file),
        location=location_of(file),
        stamps=_stamps([file, *extras]),
    )


def _stamps(paths: Iterable[Path]) -> dict[Path, Stamp]:
    return {path.absolute(): stamp(path) for path in paths if path.exists()}


def _left_behind(folder: Path, used: Iterable[Path]) -> tuple[str, ...]:
    """The files and folders at the top of `folder` from which nothing ships."""
    names = {path.relative_to(folder.absolute()).parts[0] for path in used}
    names |= {INDEX, SIGNATURE_FILE}
    left = [path for path in folder.iterdir() if path.name not in names]
    return tuple(sorted(f"{path.name}/" if path.is_dir() else path.name for path in left))
