"""The path that every adapter takes: made stock PEFT if it is not, then checked."""

import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from epaup import lora
from epaup.errors import InputError
from epaup.formats.safetensors import FileData, Layout, read_layout, read_tensors, write_tensors
from epaup.lora import CONFIG, PREFIX, WEIGHTS, Config, Tensors
from epaup.system.progress import Progress
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.base_model import HEADS, VOCABULARY, check_fit
from epaup_tx.read.files import BUDGET_KEY, config_bytes, snapshot
from epaup_tx.read.foreign import converter

if TYPE_CHECKING:
    from epaup.codec.grid import Grid

_SAME_SAVE = "the config and the weights must come from the same save; save the adapter again"
# PEFT saves these heads for a task whether or not the config lists them.
_TASK_HEADS = {
    "SEQ_CLS": ("classifier", "score"),
    "TOKEN_CLS": ("classifier", "score"),
    "QUESTION_ANS": ("qa_outputs",),
}
_WRAPPERS = re.compile(r"^module\.|(^|\.)(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")
_MAGNITUDE = ".lora_magnitude_vector"


def stock_adapter(
    text: bytes,
    weights: FileData,
    base: str | None,
    progress: Progress,
    changes: Sequence[str] = (),
) -> Adapter:
    """Files that need no change are passed on as they are, the weights unread."""
    given = config = lora.read_config(text)
    layout = read_layout(weights)
    tensors, changes = layout.tensors, list(changes)
    if not tensors:
        raise InputError(
            "the adapter's weights hold no tensors",
            "under DeepSpeed ZeRO-3 or FSDP, gather the weights before saving",
        )
    if convert := converter(config, tensors):
        config, arrays, change = convert(config, read_tensors(snapshot(weights)), base)
        weights, text = write_tensors(arrays), config_bytes(config)
        given = config = lora.read_config(text)
        layout, changes = read_layout(weights), [*changes, change]
        tensors = layout.tensors
    if not config.get("peft_type"):
        raise InputError(f"{CONFIG} has no peft_type, so it is not PEFT's", _SAME_SAVE)
    if config.get("megatron_config"):
        raise InputError(
            f"{CONFIG} sets megatron_config, with which PEFT imports a module that it names",
            "set it to null if the tensors are whole, not sharded",
        )
    modules, heads = _examine(text, layout)
    if heads:
        config = {**config, "modules_to_save": [*(config.get("modules_to_save") or ()), *heads]}
        changes.append(f"declared {', '.join(heads)} in modules_to_save")
    base = base or config.get("base_model_name_or_path") or ""
    check_fit(base, config, modules, tensors)
    if lora.is_lora(config) and (method := lora.rewrites_base(config)):
        from epaup_tx.read.initialised import undo_initialisation

        config, arrays = undo_initialisation(config, snapshot(weights), base, progress)
        weights = write_tensors(arrays)
        changes.append(f"converted {method} exactly to a plain LoRA of twice the rank")
    text = text if config is given else config_bytes(config)
    grids = {}
    if BUDGET_KEY in layout.metadata:  # Quantised before, as by `extract`: it travels as codes.
        grids = _grids(modules, weights := snapshot(weights))
    return Adapter({CONFIG: text, WEIGHTS: weights}, base, changes=tuple(changes), grids=grids)


@functools.lru_cache(maxsize=1)  # Each step of a training run has the same config and header.
def _examine(text: bytes, layout: Layout) -> tuple[list[lora.Module], list[str]]:
    """The LoRA layers, checked, and the heads that the config should have declared."""
    config = lora.read_config(text)
    if not lora.is_lora(config):
        return [], []
    modules = lora.modules(config, layout.tensors)
    _check_modules(config, modules, layout.tensors)
    return modules, _undeclared_heads(config, modules, layout.tensors)


def _grids(modules: list[lora.Module], weights: FileData) -> "dict[str, Grid]":
    from epaup.codec.grid import find_grid

    arrays = read_tensors(weights)
    axes = {key: axis for module in modules for axis, key in enumerate((module.a, module.b))}
    return {key: found[0] for key, axis in axes.items() if (found := find_grid(arrays[key], axis))}


def _check_modules(config: Config, modules: list[lora.Module], tensors: Tensors) -> None:
    """PEFT passes over a tensor that it cannot place, and then answers as the base does."""
    if not modules:
        raise InputError(
            f"the config describes a LoRA, but no tensor ends in lora_A.weight; the first is "
            f"{next(iter(tensors))}",
            "save the adapter with save_pretrained()",
        )
    rules, whole = lora.Rules(config), config.get("modules_to_save")
    options = {"use_dora": _MAGNITUDE, "lora_bias": ".lora_B.bias"}
    needed = {option: suffix for option, suffix in options.items() if config.get(option)}
    for module in modules:
        name = module.name
        if not module.a.startswith(PREFIX) or name.startswith(PREFIX) or _WRAPPERS.search(name):
            raise InputError(
                f"PEFT would not load {module.a}: a key is {PREFIX!r} and the base's own name",
                "unwrap the model, then save it with save_pretrained()",
            )
        if not (tensors[module.a].is_float and tensors[module.b].is_float):
            raise InputError(f"the factors of {name} are not floating-point numbers", _SAME_SAVE)
        if module.kind != "parameter" and not rules.targets(name):
            raise InputError(f"the weights adapt {name}, which the config leaves out", _SAME_SAVE)
        if whole and any(f".{saved}." in f".{name}." for saved in whole):
            raise InputError(
                f"the weights adapt {name}, which modules_to_save replaces", _SAME_SAVE
            )
        for option, suffix in needed.items():
            if (key := PREFIX + name + suffix) not in tensors and f"{key}.weight" not in tensors:
                raise InputError(f"the config sets {option}, but there is no {key}", _SAME_SAVE)


def _undeclared_heads(config: Config, modules: list[lora.Module], tensors: Tensors) -> list[str]:
    """Heads that were saved but not listed. Any other tensor that nothing explains is refused."""
    saved = (
        *(config.get("modules_to_save") or ()),
        *_TASK_HEADS.get(config.get("task_type", ""), ()),
    )
    adapted, heads = {module.name for module in modules}, set()
    for key in lora.other_tensors(tensors):
        name = key.removeprefix(PREFIX)
        if key != name and _is_explained(config, name, saved):
            continue
        head = next((part for part in name.split(".") if part in HEADS), None)
        if key == name or head is None or ".lora_" in name or any(head in m for m in adapted):
            raise InputError(
                f"the weights have {key}, which the config does not explain",
                "if that layer was trained, list it in modules_to_save; if not, save again",
            )
        heads.add(head)
    return sorted(heads)


def _is_explained(config: Config, name: str, saved: tuple[str, ...]) -> bool:
    if _MAGNITUDE in name:
        return bool(config.get("use_dora"))
    if name.endswith(".lora_B.bias"):
        return bool(config.get("lora_bias"))
    if "lora_" in name:
        return any(config.get(variant) for variant in lora.VARIANTS if variant != "use_dora")
    if "trainable_tokens_delta" in name:
        return bool(config.get("trainable_token_indices"))
    if name.endswith("bias") and config.get("bias", "none") != "none":
        return True
    parts = name.replace(".base_layer", "").split(".")
    # A vocabulary that was grown or adapted is saved whole.
    if any(map(VOCABULARY.fullmatch, parts[:-1])):
        return True
    return any(".".join(parts[:end]).endswith(saved) for end in range(1, len(parts)))
