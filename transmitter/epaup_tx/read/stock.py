"""The path that every adapter takes: made stock PEFT if it is not, then checked."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from epaup import lora
from epaup.base.fit import Adapted, fit
from epaup.base.view import describe_visible
from epaup.formats.safetensors import FileData, Layout, read_layout, read_tensors, write_tensors
from epaup.lora import CONFIG, WEIGHTS, Config
from epaup.system.progress import Progress
from epaup_tx.read import checks
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.base_model import base_name
from epaup_tx.read.canonical import canonical_config, canonical_keys
from epaup_tx.read.files import BUDGET_KEY, config_bytes, snapshot
from epaup_tx.read.foreign import early_peft, mlx, tinker, torchtune, unsloth
from epaup_tx.read.foreign.conversion import Converted
from epaup_tx.read.foreign.pissa import undo_initialisation

if TYPE_CHECKING:
    from epaup.codec.grid import Grid

_TRAINERS = (mlx, torchtune, tinker, unsloth, early_peft)
"""Modules with `recognises(config, tensors)` and `convert(config, arrays, base)`."""


def stock_adapter(
    text: bytes,
    weights: FileData,
    base: str | None,
    progress: Progress,
    changes: Sequence[str] = (),
) -> Adapter:
    """Files that need no change are passed on as they are, the weights unread."""
    adapter = Adapter({CONFIG: text, WEIGHTS: weights}, changes=tuple(changes))
    config, layout = lora.read_config(text), read_layout(weights)
    canonical, keys = _canonical(text, layout)
    if keys:
        arrays = read_tensors(snapshot(weights))
        weights = write_tensors({new: arrays[old] for old, new in keys.items()})
        layout = read_layout(weights)
        renamed = (*changes, "renamed the tensors as PEFT saves them")
        adapter = Adapter({CONFIG: text, WEIGHTS: weights}, changes=renamed)
    if canonical:
        text, config = canonical, lora.read_config(canonical)
        adapter = _with_config(adapter, config, f"wrote {CONFIG} as PEFT does for a plain model")

    trainer = _trainer_of(text, layout)
    if trainer:
        converted = trainer.convert(config, read_tensors(snapshot(weights)), base)
        adapter = _with_conversion(adapter, converted)
        text = config_bytes(converted.config)
        config, layout = lora.read_config(text), read_layout(adapter.files[WEIGHTS])

    modules, heads = _checked(text, layout)
    if heads:
        config["modules_to_save"] = [*(config.get("modules_to_save") or ()), *heads]
        adapter = _with_config(adapter, config, f"declared {', '.join(heads)} in modules_to_save")

    base = base_name(config, base)
    fit(describe_visible(base), Adapted(config, layout.tensors, modules))
    adapter = dataclasses.replace(adapter, base=base)
    if lora.is_lora(config) and lora.rewrites_base(config):
        plain = undo_initialisation(config, adapter.files[WEIGHTS], base, progress)
        return _with_conversion(adapter, plain)
    if BUDGET_KEY in layout.metadata:
        files = {**adapter.files, WEIGHTS: snapshot(adapter.files[WEIGHTS])}
        return dataclasses.replace(adapter, files=files, grids=find_grids(files))
    return adapter


def find_grids(files: Mapping[str, FileData]) -> "dict[str, Grid]":
    """Weights that were quantised before, as by `extract`, can travel as their codes."""
    if WEIGHTS not in files or BUDGET_KEY not in read_layout(files[WEIGHTS]).metadata:
        return {}
    from epaup.codec.grid import find_grid

    arrays = read_tensors(files[WEIGHTS])
    grids = {}
    for module in lora.modules(
        lora.read_config(files[CONFIG]), read_layout(files[WEIGHTS]).tensors
    ):
        for axis, key in enumerate((module.a, module.b)):
            found = find_grid(arrays[key], axis)
            if found:
                grids[key] = found[0]
    return grids


# Each step of a training run has the same config and header, and with many experts these
# would take a third of the step.
@functools.lru_cache(maxsize=1)
def _canonical(text: bytes, layout: Layout) -> tuple[bytes, dict[str, str]]:
    """The config and the keys as PEFT would save them. Each is empty if it is so already."""
    config = lora.read_config(text)
    canonical, keys = canonical_config(config, layout.tensors), canonical_keys(layout.tensors)
    is_renamed = list(keys.values()) != list(layout.tensors)
    return config_bytes(canonical) if canonical != config else b"", keys if is_renamed else {}


@functools.lru_cache(maxsize=1)
def _trainer_of(text: bytes, layout: Layout) -> ModuleType | None:
    """The one of `_TRAINERS` that saved this adapter. None if it is PEFT's own."""
    checks.check_gathered(layout.tensors)
    config = lora.read_config(text)
    return next((each for each in _TRAINERS if each.recognises(config, layout.tensors)), None)


@functools.lru_cache(maxsize=1)
def _checked(text: bytes, layout: Layout) -> tuple[list[lora.Module], list[str]]:
    """The LoRA's layers, and the heads that its config should have declared."""
    config = lora.read_config(text)
    checks.check_config(config)
    modules = checks.checked_modules(config, layout.tensors)
    return modules, checks.undeclared_heads(config, modules, layout.tensors)


def _with_config(adapter: Adapter, config: Config, change: str) -> Adapter:
    files = {**adapter.files, CONFIG: config_bytes(config)}
    return dataclasses.replace(adapter, files=files, changes=(*adapter.changes, change))


def _with_conversion(adapter: Adapter, converted: Converted) -> Adapter:
    adapter = dataclasses.replace(adapter, files={WEIGHTS: write_tensors(converted.tensors)})
    return _with_config(adapter, converted.config, converted.change)
