"""PEFT's wrapper for one structure of adapter, and the place in it of each tensor of the file."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import peft
import torch
from peft.tuners.adaption_prompt.layer import AdaptedAttention
from peft.tuners.lora.layer import Linear as LoraLinear
from peft.tuners.lora.layer import LoraLayer, MultiheadAttention, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from epaup import lora
from epaup.errors import InputError, RefusedError
from epaup.formats.model_names import plain_name
from epaup_rx.engines.pytorch.base import BaseModel, vocabulary_layers
from epaup_rx.engines.pytorch.binding.config import peft_config, renamed_key, renamed_layers
from epaup_rx.engines.pytorch.binding.places import (
    Filler,
    Modules,
    TensorPlace,
    WideningLinear,
    lacking,
)
from epaup_rx.engines.pytorch.copies import Copier, copied_soundly, copy_tree

# These read their first values while they are set up, or derive lasting ones from a seed.
_NEED_FIRST_VALUES = ("ADALORA", "BOFT", "PVERA", "RANDLORA", "VERA")
_NEED_PEFT_0_22 = ("PVERA", "TINYLORA", "UNILORA", "VERA")

_SIZE_ATTRIBUTES = ("num_embeddings", "out_features")


@dataclass
class Blueprint:
    """A tree with no adapter values in it. It is only copied, never run."""

    base: BaseModel
    copier: Copier[Any]
    places: list[TensorPlace]
    shared: list[nn.Parameter]
    """The parameters that no file fills, such as the base's."""
    lora_layers: list[LoraLayer]
    switches: list[nn.Module]
    """The layers that PEFT's `disable_adapter` turns off."""
    gpus: set[torch.device]
    quantised: bool
    converted: dict[str, Tensor]
    """Tensors that PEFT derived from this one file, by their places' keys."""
    general: bool
    """Whether it serves any file of this structure: nothing in it came from the values."""
    stateful: bool
    """Whether PEFT changes the tree while it runs, so that calls must take turns."""
    proven_peak: float = -1.0
    """The largest value in any file with which a copy has given finite logits."""


def draw_blueprint(base: BaseModel, given: lora.Config, file: Mapping[str, Tensor]) -> Blueprint:
    """Refuses unless the file fills every place that the config makes, and no other."""
    file = {key: tensor for key, tensor in file.items() if not _is_duplicate(key, file)}
    renamed = renamed_layers(base.module, file)
    config = peft_config(given, base.module, file, renamed)
    _check_peft_version(config)
    tensors = {renamed_key(key, renamed): tensor for key, tensor in file.items()}
    tree = copy_tree(base.module)
    _detach_attention(tree)
    unfilled = _resize_vocabulary(tree, tensors)
    _check_trainable_tokens(tree, given)
    # The tensors are kept as well, so that no new one can take over an id.
    inherited = {id(tensor): tensor for tensor in (*tree.parameters(), *tree.buffers())}
    frozen = inherited.keys() - _replaceable(tree, given)
    wrappers: Mapping[Any, Any] = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING
    needs_values = config.is_prompt_learning or config.peft_type in _NEED_FIRST_VALUES
    with nullcontext() if needs_values else _EmptyParameters(), copied_soundly(tree):
        model = wrappers.get(config.task_type, peft.PeftModel)(tree, config)
    placed = _place(model, tensors)
    _check_trained(base, placed, config.is_prompt_learning)

    filler = Filler(model, file, frozen)
    _widen_factors(filler.modules, placed)
    for name, tensor in placed.items():
        filler.fill(name, tensor)
    filler.check_filled(inherited)
    filler.finish(unfilled)
    places = list(filler.places.values())
    own = {id(place.holder) for place in places}
    modules = filler.modules.values()
    weights = (weight for module in modules for weight in module._parameters.values())
    shared = [weight for weight in weights if weight is not None and id(weight) not in own]
    _forbid_merging(model)
    return Blueprint(
        base=base,
        copier=Copier(model.eval()),
        places=places,
        shared=shared,
        lora_layers=[module for module in modules if isinstance(module, LoraLayer)],
        switches=list(_switches(modules)),
        gpus={weight.device for weight in shared if weight.is_cuda},
        quantised=any(type(weight) is not nn.Parameter for weight in shared),
        converted=filler.converted,
        general=not filler.converted and not filler.unplaced,
        stateful=_is_stateful(model, filler.modules),
    )


def refuse_change(method: str, *arguments: Any, **options: Any) -> None:
    raise InputError(
        f"{method}() would change weights that other requests and versions share",
        "load a model of your own from `adapter.path` for that",
    )


# One for all layers, so that a copy of the tree looks into it only once.
_refuse_merge = functools.partial(refuse_change, "merge")


def _forbid_merging(module: nn.Module) -> None:
    """Every way of merging ends at a layer's `merge`, which writes to the base's storage."""
    if isinstance(module, MultiheadAttention):  # It has its own storage, and merges as it runs.
        return
    if isinstance(module, BaseTunerLayer):
        vars(module)["merge"] = _refuse_merge
    for child in module.children():
        _forbid_merging(child)


def _switches(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    for module in modules:
        if type(module) is AdaptedAttention:
            module.__class__ = _SwitchedAttention
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper | _SwitchedAttention):
            yield module


class _SwitchedAttention(AdaptedAttention):
    """PEFT disables an adaption prompt by taking its layers out, for every thread."""

    _disable_adapters = False

    def forward(self, **inputs: Any) -> Any:
        run: Any = self.model if self._disable_adapters else super().forward
        return run(**inputs)


def _check_peft_version(config: Any) -> None:
    """Older releases copy these methods' tensors in by themselves, where we cannot map them."""
    installed = tuple(int(part) for part in peft.__version__.split(".")[:2])
    if installed < (0, 22) and (config.is_prompt_learning or config.peft_type in _NEED_PEFT_0_22):
        raise RefusedError(
            f"serving {config.peft_type.value} needs peft 0.22, and this is {peft.__version__}",
            "upgrade peft on the receiver",
        )


def _check_trained(base: BaseModel, placed: Mapping[str, Tensor], is_prompt: bool) -> None:
    """Each receiver would draw its own values for a layer that nobody brings."""
    brought = {plain_name(name).replace(".modules_to_save.default", "") for name in placed}
    prefix = "base_model." if is_prompt else lora.PREFIX
    # A model with no head pools into a second output, which few of its users read.
    is_headless = getattr(base.module, "base_model", None) is base.module
    for name in sorted(base.untrained):
        if prefix + name not in brought and not (is_headless and name.startswith("pooler.")):
            raise RefusedError(
                f"a {type(base.module).__name__} needs {name}, which is in neither the base's "
                "files nor the adapter",
                "list its layer in modules_to_save, and train again",
            )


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
        raise lacking(str(error.args[0])) from None
    del vars(model)["load_state_dict"]
    return placed


def _place_prompt(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A prompt encoder's tensors are saved under bare names, and it would copy them in itself."""
    path = f"prompt_encoder.{model.active_adapter}"
    encoder = model.get_submodule(path)
    moved = {name: f"{path}.{name}" for name in encoder._parameters if "prefix_task" in name}
    moved["prompt_embeddings"] = f"{path}.embedding.weight"
    if missing := moved.keys() - tensors.keys():
        raise lacking(min(missing))
    placed = {moved.get(key, key): tensor for key, tensor in tensors.items()}
    if model.peft_type == "CARTRIDGE":  # It cuts its one tensor in two.
        encoder.load_prompt_embeddings(placed.pop(moved["prompt_embeddings"]))
    vars(encoder)["_load_adapter_state_dict"] = lambda _: None
    return placed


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


class _EmptyParameters(TorchFunctionMode):
    """Inside it, and in this thread alone, what `torch.empty` makes has no memory or values.

    PEFT's `low_cpu_mem_usage` patches the whole process, and would empty the parameters that
    another thread makes meanwhile.
    """

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.empty:
            kwargs = kwargs | {"device": "meta"}
        # torch.nn.init passes its tensor by name. Filling one with no values is slow and idle.
        tensor = kwargs.get("tensor")
        if tensor is not None and tensor.is_meta and function.__module__ == "torch.nn.init":
            return tensor
        return function(*args, **kwargs)


def _resize_vocabulary(tree: Any, tensors: Mapping[str, Tensor]) -> dict[int, Tensor]:
    """Put in blank weights of the file's size, which take no memory and which the file must fill.

    Gives the base's own weights, by the ids of the blank ones.
    """
    layers: list[Any] = vocabulary_layers(tree)
    size = _size_in_file(tree, layers, tensors)
    if size is None or size == layers[0].weight.shape[0]:
        return {}
    originals = {id(weight): weight for layer in layers for weight in layer.parameters()}
    blanks = {key: _blank(weight, size) for key, weight in originals.items()}
    for module in tree.modules():
        for attribute, weight in module._parameters.items():
            if id(weight) in blanks:
                module._parameters[attribute] = blanks[id(weight)]
                for name in vars(module).keys() & _SIZE_ATTRIBUTES:
                    setattr(module, name, size)
    if hasattr(tree, "final_logits_bias"):  # BART and its kin keep it in a buffer.
        bias = tree.final_logits_bias
        tree.final_logits_bias = nn.functional.pad(bias, (0, size - bias.shape[-1]))
    tree.config.get_text_config().vocab_size = size
    vars(tree)["vocab_size"] = size
    return {id(blanks[key]): weight for key, weight in originals.items()}


def _check_trainable_tokens(tree: Any, config: lora.Config) -> None:
    """PEFT does not notice that a multimodal model's vocabulary has grown, and saves none of it."""
    listed = config.get("trainable_token_indices") or config.get("token_indices") or []
    if isinstance(listed, dict):
        listed = [token for tokens in listed.values() for token in tokens]
    embeddings = [module for module in tree.modules() if isinstance(module, nn.Embedding)]
    size = max((embedding.num_embeddings for embedding in embeddings), default=0)
    if listed and size and max(listed) >= size:
        raise RefusedError(
            f"the adapter trains the token {max(listed):,}, but the base has {size:,} tokens and "
            "the adapter brings no larger embedding",
            "save it with save_pretrained(..., save_embedding_layers=True)",
        )


def _size_in_file(tree: nn.Module, layers: list[Any], tensors: Mapping[str, Tensor]) -> int | None:
    names = {f"{name}.weight" for name, module in tree.named_modules() if module in layers}
    for key, tensor in tensors.items():
        name = key.removeprefix(lora.PREFIX).removeprefix("base_model.")
        if tensor.ndim == 2 and plain_name(name).replace(".modules_to_save", "") in names:
            return tensor.shape[0]
    return None


def _blank(weight: Tensor, rows: int) -> nn.Parameter:
    zero = torch.zeros((), dtype=weight.dtype, device=weight.device)
    return nn.Parameter(zero.expand(rows, *weight.shape[1:]), requires_grad=False)
