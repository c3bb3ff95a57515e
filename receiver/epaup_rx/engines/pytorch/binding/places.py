"""Where in a PEFT model each tensor of an adapter's file goes."""

import weakref
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from torch import Tensor, nn

from epaup.errors import RefusedError

_SAME_BASE = "serve the base that the adapter was trained on, as the same model class"
_SAME_SAVE = "the config and the weights must come from one save; save the adapter again"

Modules = Mapping[str, nn.Module]
"""By path. One that several layers share is under each of its paths."""


@dataclass(frozen=True, slots=True)
class TensorPlace:
    """An empty parameter or buffer, of the dtype and on the device that PEFT computes with."""

    key: str
    holder: Tensor


class WideningLinear(nn.Linear):
    """A half-precision LoRA factor that computes in float32, as PEFT's own copy of it would."""

    wide: weakref.ref[Tensor] | None = None
    """The weight in float32, for as long as some sequence that is being generated holds it."""

    def widened(self) -> Tensor:
        """A copy that `forward` uses until the last caller lets go of it."""
        wide = self._held()
        if wide is None:
            wide = self.weight.detach().float()
            self.wide = weakref.ref(wide)
        return wide

    def forward(self, input: Tensor) -> Tensor:
        wide = None if torch.compiler.is_compiling() else self._held()
        weight = self.weight.float() if wide is None else wide
        bias = None if self.bias is None else self.bias.float()
        return nn.functional.linear(input.float(), weight, bias)

    def _held(self) -> Tensor | None:
        return None if self.wide is None else self.wide()


class Filler:
    """Replaces each of a model's tensors that the file fills by an empty holder for it.

    Tensors are told apart by `id`, since tied names share one.
    """

    def __init__(self, model: Any, file: Mapping[str, Tensor], frozen: Container[int]) -> None:
        self.modules: Modules = dict(model.named_modules(remove_duplicate=False))
        self.places: dict[tuple[int, str], TensorPlace] = {}
        self.converted: dict[str, Tensor] = {}
        self.unplaced = {id(tensor): key for key, tensor in file.items()}
        self._model = model
        self._frozen = frozen
        self._before: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self._holders: dict[int, Tensor] = {}

    def fill(self, name: str, tensor: Tensor) -> None:
        """`name` is in the model, and `tensor` is the file's or one that PEFT made from it."""
        key = self.unplaced.pop(id(tensor), None)
        if key is None:
            key = f"{name} (converted)"
            self.converted[key] = tensor
        if name.endswith(".trainable_tokens_delta") and f"{name}.default" in self._before:
            return  # A tied head's rows are saved too, and are the embedding's.
        old = self._before.get(name)
        if old is None or id(old) in self._frozen:
            raise self._no_place(name, key)
        if old.shape != tensor.shape:
            raise RefusedError(
                f"{key} has the shape {list(tensor.shape)}, but this model needs {list(old.shape)}",
                _SAME_BASE,
            )
        path, _, attribute = name.rpartition(".")
        holder = self._new_holder(path, attribute, old, tensor)
        self._holders[id(old)] = holder
        # A module that several layers share is saved under each of their names.
        self.places[id(self.modules[path]), attribute] = TensorPlace(key, holder)

    def check_filled(self, inherited: Container[int]) -> None:
        """What a method makes at random or copies from the base, PEFT keeps with a warning."""
        prefix = PEFT_TYPE_TO_PREFIX_MAPPING.get(self._model.peft_type)
        if self._model.active_peft_config.is_prompt_learning or not prefix:
            return
        for name, tensor in self._before.items():
            has_values = id(tensor) in self._holders or id(tensor) in inherited
            if prefix in name and not has_values and not _is_constant(tensor):
                raise lacking(name)

    def finish(self, stand_ins: Mapping[int, Tensor]) -> None:
        """Let tied names follow the one that the file gave, and refuse what is still empty.

        `stand_ins` gives the base's own weight for each blank one of a resized vocabulary.
        """
        filled = {id(holder) for holder in self._holders.values()}
        for path, module in self.modules.items():
            tables: list[dict[str, Any]] = [module._parameters, module._buffers]
            for table in tables:
                for attribute, old in table.items():
                    if old is None or id(old) in filled:
                        continue
                    if id(old) in self._holders:
                        table[attribute] = self._holders[id(old)]
                    elif id(old) in stand_ins and path.endswith(".original_module"):
                        table[attribute] = stand_ins[id(old)]
                    elif old.is_meta or id(old) in stand_ins:
                        raise lacking(f"{path}.{attribute}")

    def _no_place(self, name: str, key: str) -> RefusedError:
        layer, is_factor, _ = name.partition(".lora_")
        if is_factor and layer not in self.modules:
            kind = type(self._model.get_base_model()).__name__
            message = f"there is no place for the tensor {key}: a {kind} has no such layer"
            return RefusedError(message, _SAME_BASE)
        return RefusedError(f"the config has no place for the tensor {key}", _SAME_SAVE)

    def _new_holder(self, path: str, attribute: str, old: Tensor, tensor: Tensor) -> Tensor:
        """Give one name a tensor object of its own, whichever others were tied to it."""
        owner = self.modules[path]
        dtype = tensor.dtype if isinstance(owner, WideningLinear) else old.dtype
        device = self._device(path) if old.is_meta else old.device
        empty = torch.empty(0, dtype=dtype, device=device)
        if attribute in owner._buffers:
            owner._buffers[attribute] = empty
            return empty
        holder = nn.Parameter(empty, requires_grad=False)
        owner._parameters[attribute] = holder
        return holder

    def _device(self, path: str) -> torch.device:
        """That of the nearest layer with weights, since a model may lie on several."""
        while True:
            for weight in self.modules[path].parameters():
                if not weight.is_meta and weight.numel():
                    return weight.device
            path = path.rpartition(".")[0]


def lacking(name: str) -> RefusedError:
    return RefusedError(f"the weights lack {name.replace('.default', '')}", _SAME_SAVE)


def _is_constant(tensor: Tensor) -> bool:
    """One number that no file holds, such as AdaLoRA's count of ranks."""
    return tensor.numel() == 1 and not tensor.requires_grad and not tensor.is_meta
