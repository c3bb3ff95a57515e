"""Whether a live base computes as its config says, since the config is all that a receiver has.

Modules work out constants as they are built, such as RoPE's frequencies and attention's scale.
A trainer may then edit those, or edit the config to no effect. So they are compared with the
constants of a model that is built, with no weights, from the config as it is now.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from epaup.base.config import Settings, differences, effective_config
from epaup.base.loaded import config_of
from epaup.codec.expand import Floats
from epaup.errors import InputError
from epaup.formats.base_model import within_rounding
from epaup.formats.pretrained import build_empty
from epaup_tx.read.live.base import LiveBase
from epaup_tx.read.live.tree import Tree

_SWITCHES = ("is_causal", "sliding_window", "top_k")
_FOR_TRAINING = ("p", "momentum")
_ACTIVATIONS = ("transformers.activations", "torch.nn.modules.activation")
_LONGEST_BUFFER = 4096
_JSON = (str, int, float, type(None))


@dataclass(frozen=True)
class Reading:
    """One step's. No later step changes it."""

    config: Any
    stated: Mapping[str, Any]
    """The same, as a table."""
    values: list[Any]


class Constants:
    """It finds modules by their places in the tree. Any thread may call `check`."""

    def __init__(self, tree: Tree, adapter: str, base: LiveBase) -> None:
        self._place = tree.modules.index(base.model)
        self._class = type(base.model)
        self._fixed: Settings = {}
        self._attributes: dict[str, tuple[int, str]] = {}
        self._buffers: dict[str, tuple[int, str]] = {}
        for place, (prefix, module) in enumerate(zip(tree.prefixes, tree.modules, strict=True)):
            if prefix.startswith(base.prefix):
                # A module that the adapter has a copy of comes first, and the copy then replaces it.
                path = base.plain(prefix).replace(f"modules_to_save.{adapter}.", "")
                self._fixed |= _structure(module, path)
                self._attributes |= {path + key: (place, key) for key in _attributes(module)}
                loaded = [key for key in _buffers(module) if not getattr(module, key).is_meta]
                self._buffers |= {path + key: (place, key) for key in loaded}
        self._config: tuple[Any, Any, Mapping[str, Any]] = None, None, {}
        self._built: tuple[Settings | None, Settings, dict[str, Floats]] = None, {}, {}

    def read(self, tree: Tree) -> Reading:
        model = tree.modules[self._place]
        config = getattr(model, "config", None)
        values = _values_in(config)
        if values != self._config[0]:
            buildable = copy.deepcopy(config) if isinstance(config, PretrainedConfig) else None
            self._config = values, buildable, config_of(model)
        places = self._attributes.values()
        return Reading(*self._config[1:], [vars(tree.modules[n]).get(key) for n, key in places])

    def buffers(self, tree: Tree) -> list[Tensor]:
        return [getattr(tree.modules[n], key).flatten() for n, key in self._buffers.values()]

    def check(self, reading: Reading, buffers: list[Floats]) -> None:
        if reading.config is None:
            return
        settings = effective_config(reading.stated)
        if settings != self._built[0]:
            self._built = settings, *_built_from(self._class, reading.config)
        _, expected, expected_buffers = self._built
        found = self._fixed | dict(zip(self._attributes, reading.values, strict=True))
        for name in differences(found, expected):
            raise _refusal(f"{name} is {found[name]}, where its config gives {expected[name]}")
        for name, values in zip(self._buffers, buffers, strict=True):
            wanted = expected_buffers.get(name, values)
            if wanted.shape == values.shape and not within_rounding(values, wanted):
                raise _refusal(f"buffer {name} is not what its config gives")


def _refusal(difference: str) -> InputError:
    return InputError(
        f"the base's {difference}, so no receiver would compute as this model does",
        "a module or the config was edited after loading: undo that, or pass the setting to "
        "from_pretrained() and serve the base with it too",
    )


def _values_in(value: Any) -> Any:
    """A quick copy of a config, to compare with a later one."""
    if isinstance(value, _JSON):
        return value
    if isinstance(value, PretrainedConfig):
        value = vars(value)
    if isinstance(value, dict):  # A classifier may have thousands of labels.
        return {key: _values_in(each) for key, each in value.items() if "label" not in str(key)}
    return list(map(_values_in, value)) if isinstance(value, list | tuple) else id(value)


def _structure(module: nn.Module, path: str) -> Settings:
    """Not its class in general, since quantisers and faster kernels put in classes of their own."""
    name, kind = path.removesuffix("."), type(module)
    if isinstance(module, nn.ModuleList):
        return {f"number of {name}": len(module)}
    if kind.__module__ in _ACTIVATIONS and not module._modules:
        return {name: kind.__name__}
    if kind is nn.Identity:
        return {name: "Identity"}
    structure = {name: "a layer"} if module._parameters else {}
    if kind is nn.Linear:
        structure[f"{name}.bias"] = "absent" if module.bias is None else "present"
    return structure


def _attributes(module: nn.Module) -> list[str]:
    """Whole numbers are mostly sizes, which the weights show, or a module's own bookkeeping."""
    own = vars(module)
    floats = {key: own[key] for key in own if type(own[key]) is float and key not in _FOR_TRAINING}
    counted = effective_config(floats) if floats else ()
    return [key for key in (*counted, *_SWITCHES) if key in own and isinstance(own[key], _JSON)]


def _buffers(module: nn.Module) -> list[str]:
    """Those that files lack. The large ones are masks and tables."""
    rope = str(vars(module).get("rope_type"))
    follows_the_input = "dynamic" in rope or "longrope" in rope
    keys = []
    for key in sorted(module._non_persistent_buffers_set):
        buffer = module._buffers.get(key)
        if buffer is None or not buffer.is_floating_point() or buffer.numel() > _LONGEST_BUFFER:
            continue
        if "cache" not in key and ("original" in key or not follows_the_input):
            keys.append(key)
    return keys


def _built_from(kind: type, config: Any) -> tuple[Settings, dict[str, Floats]]:
    """The constants and buffers that the config gives. Empty if no model can be built from it."""
    values: Settings = {}
    buffers: dict[str, Floats] = {}
    try:
        tree = Tree(build_empty(kind, copy.deepcopy(config)))
        owners: dict[str, Any] = {}
        for path, module in zip(tree.prefixes, tree.modules, strict=True):
            if isinstance(module, PreTrainedModel):
                owners[path] = module
            values |= _structure(module, path)
            values |= {path + key: vars(module)[key] for key in _attributes(module)}
            if _buffers(module):
                owner = owners[max(filter(path.startswith, owners), key=len)]
                buffers |= {path + key: each for key, each in _initialised(module, owner).items()}
    except Exception:  # A class of the user's own fails in ways of its own.
        return {}, {}
    return values, buffers


@torch.no_grad()
def _initialised(module: nn.Module, owner: Any) -> dict[str, Floats]:
    """A module's buffers, as transformers fills them when it loads a model."""
    keys = _buffers(module)
    for key in keys:
        module._buffers[key] = torch.full(getattr(module, key).shape, math.nan, device="cpu")
    owner._init_weights(module)
    filled = {key: getattr(module, key).flatten().float() for key in keys}
    return {key: buffer.numpy() for key, buffer in filled.items() if not buffer.isnan().any()}
