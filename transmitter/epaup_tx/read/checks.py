"""Whether an adapter's config and tensors agree.

PEFT passes over a tensor that it cannot place, and then answers as the base does.
"""

import dataclasses
from pathlib import Path

import numpy as np

from epaup import lora
from epaup.errors import InputError
from epaup.formats.dtypes import WIDTHS
from epaup.formats.model_names import HEADS, OUTPUT, is_vocabulary, layer_of
from epaup.formats.safetensors import FileData, TensorEntry, read_layout
from epaup.limits import LIMITS, MIB, check_limit
from epaup.lora import CONFIG, PREFIX, WEIGHTS, Config, Tensors
from epaup_tx.read.adapter import Adapter

NO_EFFECT = "it changes nothing yet: every update is zero, so it answers as the base does"

_SAME_SAVE = "the config and the weights must come from the same save; save the adapter again"
_GATHER = "under DeepSpeed ZeRO-3 or FSDP, gather the weights before saving"
# PEFT saves these heads for a task whether or not the config lists them.
_TASK_HEADS = {
    "SEQ_CLS": ("classifier", "score"),
    "TOKEN_CLS": ("classifier", "score"),
    "QUESTION_ANS": ("qa_outputs",),
}
_MAGNITUDE = ".lora_magnitude_vector"
_TENSOR_OF_OPTION = {"use_dora": _MAGNITUDE, "lora_bias": ".lora_B.bias"}
_FACTORS = (".lora_A.weight", ".lora_B.weight")


def check_gathered(tensors: Tensors) -> None:
    """Refuse what one rank of a sharded model saved on its own."""
    if not tensors:
        raise InputError("the adapter's weights hold no tensors", _GATHER)
    for key, tensor in tensors.items():
        if tensor.shape == (0,):
            raise InputError(f"{key} is empty: it is a shard, not the whole weight", _GATHER)
        if len(tensor.shape) == 1 and key.endswith(_FACTORS):
            raise InputError(f"{key} is flat: it is a shard, not the whole matrix", _GATHER)


def check_config(config: Config) -> None:
    if "swift_type" in config:
        raise InputError(
            "this adapter is in the format of ms-swift's own tuners, not PEFT's",
            "convert it with `swift export --to_peft_format true`",
        )
    if not config.get("peft_type"):
        raise InputError(
            f"{CONFIG} has no peft_type, so it is not PEFT's, nor of a trainer that epaup reads",
            "export the adapter as PEFT saves it",
        )
    if config.get("megatron_config"):
        raise InputError(
            f"{CONFIG} sets megatron_config, with which PEFT imports a module that it names",
            "set it to null if the tensors are whole, not sharded",
        )


def checked_modules(config: Config, tensors: Tensors) -> list[lora.Module]:
    """A LoRA's layers, each of which PEFT would load. Other methods have none."""
    if not lora.is_lora(config):
        return []
    modules = lora.modules(config, tensors)
    if not modules:
        raise InputError(
            f"the config describes a LoRA, but no tensor ends in lora_A.weight; the first is "
            f"{next(iter(tensors))}",
            "save the adapter with save_pretrained()",
        )
    if all(module.scale == 0 for module in modules):
        raise InputError(
            "lora_alpha is 0, which switches the whole adapter off",
            f"set the alpha that it was trained with in {CONFIG}; verl's merger writes 0 if it "
            "finds no lora_train_meta.json",
        )
    rules = lora.Rules(config)
    ties_the_head = config.get("ensure_weight_tying") and any(
        m.kind == "embedding" for m in modules
    )
    for module in modules:
        _check_module(config, module, tensors)
        is_implied = module.kind == "parameter" or (ties_the_head and is_vocabulary(module.name))
        if not (is_implied or rules.targets(module.name)):
            raise InputError(
                f"the weights adapt {module.name}, which the config leaves out", _SAME_SAVE
            )
    return modules


def undeclared_heads(config: Config, modules: list[lora.Module], tensors: Tensors) -> list[str]:
    """Heads that were saved but not listed. Any other tensor that nothing explains is refused."""
    if not modules:
        return []
    implied = _TASK_HEADS.get(config.get("task_type", ""), ())
    saved = (*(config.get("modules_to_save") or ()), *implied)
    heads = set()
    for key in lora.other_tensors(tensors):
        if _is_explained(config, key.removeprefix(PREFIX), saved):
            continue
        head = next((part for part in key.split(".") if part in HEADS), None)
        if not head or lora.split_key(key)[1] or any(head in module.name for module in modules):
            raise InputError(
                f"the weights have {key}, which the config does not explain",
                "if that layer was trained, list it in modules_to_save; if not, save again",
            )
        heads.add(head)
    return sorted(heads)


def note_no_effect(adapter: Adapter) -> Adapter:
    """Say so if a LoRA is as PEFT initialises it, as it is at an RL run's first step."""
    weights = adapter.files[WEIGHTS]
    check_limit("bytes in a release", sum(adapter.sizes.values()), LIMITS.release_bytes)
    tensors = read_layout(weights).tensors
    # A layer's B starts at zero, but for an embedding, whose A does.
    starts_at_zero = (".lora_B.weight", ".lora_embedding_A", ".lora_B.bias")
    starts_anywhere = (".lora_A.weight", ".lora_embedding_B")
    for key, tensor in tensors.items():
        if key.endswith(starts_anywhere):
            continue
        if not key.endswith(starts_at_zero) or not _is_zero(weights, tensor):
            return adapter
    return dataclasses.replace(adapter, changes=(*adapter.changes, NO_EFFECT))


def _is_zero(weights: FileData, tensor: TensorEntry) -> bool:
    for start in range(tensor.start, tensor.end, MIB):
        size = min(MIB, tensor.end - start)
        if isinstance(weights, Path):
            raw = np.fromfile(weights, np.uint8, size, offset=start)
        else:
            raw = np.frombuffer(weights, np.uint8, size, start)
        # A short read means that it is being saved over, which the stamps will tell.
        if len(raw) != size or not tensor.is_float:
            return False
        without_signs = raw.view(f"<u{WIDTHS[tensor.dtype]}") << 1  # So that -0.0 is zero.
        if without_signs.any():
            return False
    return True


def _check_module(config: Config, module: lora.Module, tensors: Tensors) -> None:
    name = module.name
    if not (tensors[module.a].is_float and tensors[module.b].is_float):
        raise InputError(f"the factors of {name} are not floating-point numbers", _SAME_SAVE)
    if any(f".{saved}." in f".{name}." for saved in config.get("modules_to_save") or ()):
        raise InputError(f"the weights adapt {name}, which modules_to_save replaces", _SAME_SAVE)
    for option, suffix in _TENSOR_OF_OPTION.items():
        if not config.get(option):
            continue
        key = PREFIX + name + suffix
        if key not in tensors and f"{key}.weight" not in tensors:
            raise InputError(f"the config sets {option}, but there is no {key}", _SAME_SAVE)


def _is_explained(config: Config, name: str, saved: tuple[str, ...]) -> bool:
    if _MAGNITUDE in name:
        return bool(config.get("use_dora"))
    if name.endswith(".lora_B.bias"):
        return bool(config.get("lora_bias"))
    if "lora_" in name and any(config.get(each) for each in lora.VARIANTS if each != "use_dora"):
        return True
    if "trainable_tokens_delta" in name:
        return bool(config.get("trainable_token_indices"))
    if name.endswith("bias") and config.get("bias", "none") != "none":
        return True
    parts = name.replace(".base_layer", "").split(".")
    # A vocabulary that was grown or adapted is saved whole. Some heads have layers inside them.
    if is_vocabulary(layer_of(name)) or any(map(OUTPUT.fullmatch, parts[:-1])):
        return True
    return any(".".join(parts[:end]).endswith(saved) for end in range(1, len(parts)))
