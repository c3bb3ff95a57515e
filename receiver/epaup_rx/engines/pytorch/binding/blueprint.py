"""PEFT's wrapper for one structure of adapter, and the place in it of each tensor of the file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import peft
import torch
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from peft.tuners.lora.layer import Linear as LoraLinear
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn

from epaup import lora
from epaup.errors import RefusedError
from epaup_rx.engines.pytorch.base import vocabulary_layers
from epaup_rx.engines.pytorch.binding.config import peft_config
from epaup_rx.engines.pytorch.binding.empty import empty_parameters, is_constant
from epaup_rx.engines.pytorch.copies import Copier, copy_tree

_SIZES = {"num_embeddings", "out_features"}
_SAME_BASE = "serve the base that the adapter was trained on, as the same model class"
_SAME_SAVE = "the config and the weights must come from one save; publish the adapter again"

Modules = Mapping[str, nn.Module]
"""By path. One that several layers share is under each of its paths."""


@dataclass(frozen=True, slots=True)
class TensorPlace:
    """An empty parameter or buffer, of the dtype and on the device that PEFT computes with."""

    key: str
    holder: Tensor


@dataclass
class Blueprint:
    """A tree with no adapter values in it. It is only copied, never run."""

    copier: Copier[Any]
    slots: list[TensorPlace]
    converted: dict[str, Tensor]
    """Tensors that PEFT derived from this one file, by their slots' keys."""
    general: bool
    """Whether it serves any file of this structure: nothing in it came from the values."""
    stateful: bool
    """Whether PEFT changes the tree while it runs, so that calls must take turns."""
    proven_peak: float = -1.0
    """The largest value in any file with which a copy has given finite logits."""


class WideningLinear(nn.Linear):
    """A half-precision LoRA factor that computes in float32, as PEFT's own copy of it would."""

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        return nn.functional.linear(input.float(), self.weight.float(), bias)


def draw_blueprint(base: nn.Module, given: lora.Config, file: Mapping[str, Tensor]) -> Blueprint:
    """Refuses unless the file fills every place that the config makes, and no other."""
    tensors = {key: tensor for key, tensor in file.items() if not _is_duplicate(key, file)}
    config = peft_config(given, base, tensors)
    tree = copy_tree(base)
    _detach_attention(tree)
    unfilled = _grow_vocabulary(tree, tensors)
    inherited = {id(tensor): tensor for tensor in (*tree.parameters(), *tree.buffers())}
    frozen = inherited.keys() - _replaceable(tree, given)
    wrappers: Mapping[Any, Any] = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING
    # These two read their first values while they are being set up.
    needs_values = config.is_prompt_learning or config.peft_type == "ADALORA"
    with empty_parameters(None if needs_values else tree):
        model = wrappers.get(config.task_type, peft.PeftModel)(tree, config)
        placed = _place(model, tensors)
    modules = dict(model.named_modules(remove_duplicate=False))
    _widen_factors(modules, placed)

    places = model.state_dict(keep_vars=True)
    unplaced = {id(tensor): key for key, tensor in tensors.items()}
    slots: dict[tuple[int, str], TensorPlace] = {}
    converted, successors = {}, {}
    for name, tensor in placed.items():
        key, old = unplaced.pop(id(tensor), None), places.get(name)
        if key is None:
            key = f"{name} (converted)"
            converted[key] = tensor
        if name.endswith(".trainable_tokens_delta") and f"{name}.default" in places:
            continue  # A tied head's rows are saved too, and are the embedding's.
        if old is None or id(old) in frozen:
            raise RefusedError(f"the config has no place for the tensor {key}", _SAME_SAVE)
        if old.shape != tensor.shape:
            raise RefusedError(
                f"{key} has the shape {list(tensor.shape)}, but this model needs {list(old.shape)}",
                _SAME_BASE,
            )
        path, _, attribute = name.rpartition(".")
        holder = successors[id(old)] = _new_holder(modules, path, attribute, old, tensor)
        # A module that several layers share is saved under each of their names.
        slots[id(modules[path]), attribute] = TensorPlace(key, holder)
    _check_filled(model, places, {*successors, *inherited})
    _finish(modules, successors, unfilled)
    general, stateful = not converted and not unplaced, _is_stateful(model, modules)
    return Blueprint(Copier(model.eval()), [*slots.values()], converted, general, stateful)


def _is_duplicate(key: str, file: Mapping[str, Tensor]) -> bool:
    """PEFT saves some of `modules_to_save` twice, and reads only the shorter name."""
    return ".modules_to_save." in key and key.replace(".modules_to_save.", ".") in file


def _is_stateful(model: Any, modules: Modules) -> bool:
    config = model.active_peft_config
    return bool(
        config.is_prompt_learning
        or any(getattr(config, option, None) for option in ("alora_invocation_tokens", "coft"))
        or any(isinstance(m, ParamWrapper | nn.MultiheadAttention) for m in modules.values())
    )


def _place(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under their names in the tree. PEFT translates, and is kept from copying."""
    if model.active_peft_config.is_prompt_learning:
        tensors = _place_prompt(model, tensors)
    placed: dict[str, Tensor] = {}
    vars(model)["load_state_dict"] = lambda state, **_: placed.update(state)
    try:
        peft.set_peft_model_state_dict(model, dict(tensors))
    except KeyError as error:
        raise _lacking(str(error.args[0])) from None
    del vars(model)["load_state_dict"]
    return placed


def _place_prompt(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A prompt encoder's tensors are saved under bare names, and it would copy them in itself."""
    path = f"prompt_encoder.{model.active_adapter}"
    encoder = model.get_submodule(path)
    moved = {name: f"{path}.{name}" for name in encoder._parameters if "prefix_task" in name}
    moved["prompt_embeddings"] = f"{path}.embedding.weight"
    if missing := moved.keys() - tensors.keys():
        raise _lacking(min(missing))
    placed = {moved.get(key, key): tensor for key, tensor in tensors.items()}
    if model.peft_type == "CARTRIDGE":  # It cuts its one tensor in two.
        encoder.load_prompt_embeddings(placed.pop(moved["prompt_embeddings"]))
    vars(encoder)["_load_adapter_state_dict"] = lambda _: None
    return placed


def _new_holder(modules: Modules, path: str, attribute: str, old: Tensor, tensor: Tensor) -> Tensor:
    """Give one name a tensor object of its own, whichever others were tied to it."""
    owner = modules[path]
    dtype = tensor.dtype if isinstance(owner, WideningLinear) else old.dtype
    empty = torch.empty(
        0, dtype=dtype, device=_device(modules, path) if old.is_meta else old.device
    )
    if attribute in owner._buffers:
        owner._buffers[attribute] = empty
        return empty
    holder = owner._parameters[attribute] = nn.Parameter(empty, requires_grad=False)
    return holder


def _device(modules: Modules, path: str) -> torch.device:
    """That of the nearest layer with weights, since a model may lie on several."""
    while True:
        for weight in modules[path].parameters():
            if not weight.is_meta and weight.numel():
                return weight.device
        path = path.rpartition(".")[0]


def _check_filled(model: Any, places: Mapping[str, Tensor], filled: set[int]) -> None:
    """What a method makes at random or copies from the base, PEFT would keep with a warning."""
    own = PEFT_TYPE_TO_PREFIX_MAPPING.get(model.peft_type)
    if model.active_peft_config.is_prompt_learning or not own:
        return
    for name, tensor in places.items():
        if own in name and id(tensor) not in filled and not is_constant(tensor):
            raise _lacking(name)


def _lacking(name: str) -> RefusedError:
    return RefusedError(f"the weights lack {name.replace('.default', '')}", _SAME_SAVE)


def _finish(
    modules: Modules,
    successors: Mapping[int, Tensor],
    unfilled: Mapping[int, Tensor],
) -> None:
    """Let tied names follow the one that the file gave, and refuse what is still empty."""
    filled = {id(holder) for holder in successors.values()}
    for path, module in modules.items():
        tables: list[dict[str, Any]] = [module._parameters, module._buffers]
        for table in tables:
            for attribute, old in table.items():
                if old is None or id(old) in filled:
                    continue
                if id(old) in successors:
                    table[attribute] = successors[id(old)]
                elif id(old) in unfilled and path.endswith(".original_module"):
                    table[attribute] = unfilled[id(old)]
                elif old.is_meta or id(old) in unfilled:
                    raise _lacking(f"{path}.{attribute}")


def _replaceable(tree: nn.Module, config: lora.Config) -> set[int]:
    """The base's tensors that an adapter may bring its own values for: no others are trained."""
    backbone = getattr(tree, "base_model", tree)
    inner = {id(weight) for weight in backbone.parameters()}
    found = {id(weight) for layer in vocabulary_layers(tree) for weight in layer.parameters()}
    biases = config.get("bias", "none") != "none"
    for name, weight in tree.named_parameters():
        if id(weight) not in inner or (biases and "bias" in name):
            found.add(id(weight))
    return found


def _grow_vocabulary(tree: nn.Module, tensors: Mapping[str, Tensor]) -> dict[int, Tensor]:
    """Resize to the vocabulary that the file holds. Gives the base's tensors by their stand-ins."""
    layers: list[Any] = vocabulary_layers(tree)
    if not layers:
        return {}
    names = {name for name, module in tree.named_modules() if module in layers}
    wrappers = (".base_layer", ".token_adapter", ".original_module", ".modules_to_save")
    size = before = layers[0].weight.shape[0]
    for key, tensor in tensors.items():
        name = key.removeprefix(lora.PREFIX).removeprefix("base_model.").removesuffix(".weight")
        for part in wrappers:
            name = name.replace(part, "")
        if name in names and key.endswith(".weight") and tensor.ndim == 2:
            size = tensor.shape[0]
    if size == before:
        return {}
    stand_ins: dict[int, nn.Parameter] = {}
    originals: dict[int, Tensor] = {}
    resized = {id(weight) for layer in layers for weight in layer.parameters()}
    for module in tree.modules():
        for attribute, old in module._parameters.items():
            if old is not None and id(old) in resized:
                blank = nn.Parameter(old.new_zeros(()).expand(size, *old.shape[1:]), False)
                module._parameters[attribute] = new = stand_ins.setdefault(id(old), blank)
                originals[id(new)] = old
                vars(module).update(dict.fromkeys(vars(module).keys() & _SIZES, size))
    config: Any = tree.config
    config.get_text_config().vocab_size = vars(tree)["vocab_size"] = size
    return originals


def _detach_attention(tree: nn.Module) -> None:
    """PEFT merges into `nn.MultiheadAttention` in place at every call, so it gets its own bytes."""
    for module in tree.modules():
        if isinstance(module, nn.MultiheadAttention):
            for weight in module.parameters():
                weight.data = weight.data.clone()


def _widen_factors(modules: Modules, placed: Mapping[str, Tensor]) -> None:
    """Keep a half-precision LoRA in its mapping. On a device, one cast at load costs less."""
    for path, layer in modules.items():
        if type(layer) is not LoraLinear or layer.lora_variant or ".out_proj" in path:
            continue
        factors = [placed.get(f"{path}.lora_{side}.default.weight") for side in "AB"]
        if all(t is not None and t.is_cpu and t.element_size() == 2 for t in factors):
            layer.cast_input_dtype_enabled = False
            for factor in (layer.lora_A["default"], layer.lora_B["default"]):
                factor.__class__ = WideningLinear
