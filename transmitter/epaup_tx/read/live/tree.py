"""A model's modules and tensors, under the names that `state_dict` would give them."""

import itertools
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from epaup.errors import InputError
from epaup.formats.model_names import CHECKPOINTED_INNER, COMPILED_INNER, FSDP_INNER
from epaup_tx.read.adapter import not_an_adapter

_HIDDEN_NAMES = (FSDP_INNER, CHECKPOINTED_INNER)
_OUTER_NAMES = ("module", FSDP_INNER, COMPILED_INNER)
_CRITICS = ("v_head", "value_head", "value_model")


class Tree:
    """The model as it is now. It is walked at each step, so this avoids calls and generators."""

    def __init__(self, root: Module, root_prefix: str = "") -> None:
        modules, prefixes = [root], [root_prefix]
        tensors: dict[str, Tensor] = {}
        # Both lists grow as they are read, until every child has been visited.
        for prefix, module in zip(prefixes, modules, strict=True):
            if module._modules:
                for name, child in module._modules.items():
                    if child is not None:
                        modules.append(child)
                        prefixes.append(prefix if name in _HIDDEN_NAMES else f"{prefix}{name}.")
            if module._parameters:
                for name, parameter in module._parameters.items():
                    if parameter is not None:
                        tensors[prefix + name] = parameter
            if module._buffers:
                tensors.update(_saved_buffers(prefix, module))
        self.modules, self.tensors = modules, tensors
        self.prefixes = prefixes
        """For each module, its name and a dot. FSDP's wrapper shares its inner module's."""

    def prefix_of(self, wanted: Module) -> str:
        return self.prefixes[self.modules.index(wanted)]


def _saved_buffers(prefix: str, module: Module) -> dict[str, Tensor]:
    return {
        prefix + name: buffer
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }


def uncompiled(name: str) -> str:
    """A name without what torch.compile has put in it."""
    return name.replace(f"{COMPILED_INNER}.", "")


def layers_around(source: Any) -> list[Any]:
    """The wrappers, such as DDP's, FSDP's or a trainer's own, then the model inside them."""
    layers = [source]
    while True:
        children = getattr(layers[-1], "_modules", {})
        inner = [name for name in _OUTER_NAMES if name in children][:1]
        if not inner and not hasattr(type(layers[-1]), "peft_config"):  # As a PeftModel has.
            # A wrapper may have taken its child's config. A whole model is not walked for that.
            is_shallow = _has_adapter(layers[-1])
            inner = [
                name
                for name, child in children.items()
                if child is not None
                and any(map(_has_adapter, [child] if is_shallow else child.modules()))
            ]
        if len(inner) > 1:
            raise InputError(
                f"a {type(layers[-1]).__name__} holds several PEFT models: {', '.join(inner)}",
                "pass the one to publish",
            )
        if not inner:
            return layers
        layers.append(children[inner[0]])


def unwrap(source: Any) -> Any:
    """The model that holds the adapter. Nothing else in its wrappers may be trained."""
    layers = layers_around(source)
    if not _has_adapter(layers[-1]):
        raise not_an_adapter(source)
    for outer, inner in itertools.pairwise(layers):
        held_as = next(name for name, child in outer._modules.items() if child is inner)
        trained = [] if held_as in _OUTER_NAMES else _trained_beside(outer, inner)
        if trained:
            raise InputError(
                f"a {type(outer).__name__} trains {trained[0]} outside its PEFT model, so the "
                "adapter would not hold it",
                f"pass its `{held_as}` to publish that alone, or give PEFT the whole model and "
                "list that layer in modules_to_save",
            )
    return layers[-1]


def _has_adapter(module: Any) -> bool:
    """Of its own: a wrapper may pass on whatever it is asked for."""
    is_own = "peft_config" in getattr(module, "__dict__", ()) or hasattr(
        type(module), "peft_config"
    )
    return is_own and isinstance(module.peft_config, Mapping)


def _trained_beside(outer: Module, inner: Module) -> list[str]:
    """But for a critic, which has no part in the policy's answers."""
    weights = dict(outer.named_parameters(recurse=False))
    for name, child in outer.named_children():
        if child is not inner and name not in _CRITICS:
            weights.update(child.named_parameters(name))
    return [name for name, weight in weights.items() if weight.requires_grad]


def active_adapter(model: Any) -> str:
    names = getattr(model, "active_adapters", None)
    if not isinstance(names, list):  # It is no PeftModel, so only PEFT's layers know.
        layers = (module for module in model.modules() if "merged_adapters" in vars(module))
        names = next((layer.active_adapters for layer in layers), [])
    if len(names) != 1:
        raise InputError(f"the model has {len(names)} active adapters", "set_adapter() to one")
    return str(names[0])
