"""Which of a live model's tensors ship: all that was trained, or the publish is refused.

PEFT saves only what its config lists. A layer that was unfrozen by hand, or that the base's
files lack, would be left out, and the fleet would answer as another model. Such layers are
added to `modules_to_save`, which stock PEFT loads.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from peft import get_peft_model_state_dict
from torch import Tensor

from epaup.errors import InputError
from epaup.lora import PREFIX
from epaup_tx.read.live.base import LiveBase
from epaup_tx.read.live.tree import uncompiled

_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Selection:
    sources: dict[str, str]
    """For each key of the file, the name of the model's tensor."""
    is_computed: bool
    """PEFT works out more keys from the model's tensors, as it does a prompt's embeddings."""
    added_modules: tuple[str, ...]
    """To be listed in `modules_to_save`."""


def select(
    model: Any, adapter: str, base: LiveBase, is_sharded: bool, has_new_tokens: bool
) -> Selection:
    """Ask PEFT which tensors it saves, and add whatever else of the base has changed."""
    if is_sharded:
        saved = _saved_from_shards(model, adapter, base)
    else:
        saved = saved_by_peft(model, adapter, _worth_asking_about(model, adapter, base))
    names = {id(tensor): name for name, tensor in base.described.items()}
    sources = {key: names[id(tensor)] for key, tensor in saved.items() if id(tensor) in names}
    is_computed = len(sources) < len(saved)
    sources.update(_by_key(base, base.changed_vocabulary(has_new_tokens)))

    shipped = {id(base.described[name]) for name in sources.values()}
    if not is_computed:
        _check_all_saved(adapter, base, shipped)
    left_out = [name for name in base.changed() if id(base.tensors[name]) not in shipped]
    config = model.peft_config[adapter]
    if config.is_prompt_learning or not hasattr(config, "modules_to_save"):
        refuse_left_out(base, left_out)
    modules = {name: base.whole_module(name) for name in left_out}
    refuse_left_out(base, [name for name, tensors in modules.items() if not tensors])
    for tensors in modules.values():
        sources.update(_by_key(base, tensors))
    added = [base.plain(name).rpartition(".")[0] for name in left_out]
    return Selection(sources, is_computed, _outermost(added))


def saved_by_peft(model: Any, adapter: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By their keys in the file."""
    # Left to itself, PEFT asks the Hub whether to save the embedding.
    saved = get_peft_model_state_dict(model, dict(tensors), adapter, save_embedding_layers=False)
    prefix = "" if hasattr(model, "get_base_model") else PREFIX
    return {prefix + uncompiled(key): tensor for key, tensor in saved.items()}


def refuse_left_out(base: LiveBase, names: list[str]) -> None:
    if not names:
        return
    shown = listed([base.plain(name) for name in names])
    raise InputError(
        f"this adapter cannot hold {shown}, which the model trains or the base's files lack",
        "if they are unchanged, freeze them with requires_grad_(False); "
        "if not, save the base as it is now and serve that",
    )


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        shown += f" and {len(names) - _NAMES_SHOWN} more"
    return shown


def _worth_asking_about(model: Any, adapter: str, base: LiveBase) -> Mapping[str, Tensor]:
    """PEFT tries each name against each layer. Of the base's layers, a LoRA saves only biases."""
    if model.peft_config[adapter].peft_type != "LORA":
        return base.described
    return {
        name: tensor
        for name, tensor in base.described.items()
        if name not in base.tensors
        or "bias" in name
        or "lora_" in name
        or ".token_adapter." in name
    }


def _saved_from_shards(model: Any, adapter: str, base: LiveBase) -> dict[str, Tensor]:
    """Only tensors that PEFT saves as they are can be gathered by name."""
    config = model.peft_config[adapter]
    known = set(map(id, base.described.values()))
    if not config.is_prompt_learning:
        try:
            saved = saved_by_peft(model, adapter, base.described)
            if known.issuperset(map(id, saved.values())):
                return saved
        except RuntimeError:  # It computed on a tensor with no values.
            pass
    raise InputError(
        f"a {type(config).__name__} adapter cannot be gathered from a sharded model",
        "save it with your trainer, and publish that folder",
    )


def _check_all_saved(adapter: str, base: LiveBase, shipped: set[int]) -> None:
    """PEFT finds the adapter's tensors by their names, and says nothing if it misses some."""
    for name, tensor in base.described.items():
        is_adapters = name not in base.tensors and adapter in name.split(".")[1:]
        if is_adapters and tensor.requires_grad and id(tensor) not in shipped:
            raise InputError(
                f"PEFT does not save {name}, though it is trained",
                "unwrap the layer that holds it, and publish again",
            )


def _by_key(base: LiveBase, names: list[str]) -> dict[str, str]:
    return {PREFIX + uncompiled(name.removeprefix(base.prefix)): name for name in names}


def _outermost(modules: list[str]) -> tuple[str, ...]:
    prefixes = tuple(f"{module}." for module in modules)
    return tuple(sorted({module for module in modules if not module.startswith(prefixes)}))
