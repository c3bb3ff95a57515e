"""What PEFT's layers compute with, which need not be what their config says.

Each layer has its own scale, and its own note of which adapters are active, merged or disabled.
A scale is carried into the config that ships. What no config can say is refused.
"""

import copy
import functools
import math
import operator
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import peft
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper

from epaup import lora
from epaup.errors import InputError
from epaup.formats.model_names import is_vocabulary
from epaup.lora import PREFIX, Config
from epaup_tx.read.files import config_bytes
from epaup_tx.read.live.base import LiveBase
from epaup_tx.read.live.tree import Tree

_SWITCHES = operator.attrgetter("_active_adapter", "_disable_adapters", "merged_adapters")
_SCALES = operator.attrgetter("scaling")
_ALPHA_KEYS = {"LORA": "lora_alpha", "LOHA": "alpha", "LOKR": "alpha"}
_START_AFRESH = (
    "to train that one further, load it with PeftModel.from_pretrained(is_trainable=True); "
    "or else merge it, save that base, and start from there"
)


class Layer(NamedTuple):
    name: str
    """As in the base, and as a config's patterns match it."""
    rank: int
    scale: float
    is_merged: bool
    is_transposed: bool
    is_target: bool
    """Whether `target_modules` is what puts it there."""


@dataclass(frozen=True, eq=False)
class Applied:
    """How the adapter is applied at one step."""

    config: Config
    """As the model holds it."""
    layers: list[Layer]
    """Those that have a scale."""
    unadapted: list[str]

    @functools.cached_property
    def true_config(self) -> Config:
        """The config with which PEFT would build these very layers."""
        alpha_key = _ALPHA_KEYS.get(self.config["peft_type"])
        if not alpha_key:
            return self.config
        config = dict(self.config)
        rules = lora.Rules(config | {"lora_alpha": config[alpha_key]})
        if not all(_is_stated(layer, rules) for layer in self.layers):
            root = math.sqrt if config.get("use_rslora") else int
            alphas = {layer.name: _tidy(layer.scale * root(layer.rank)) for layer in self.layers}
            ranks = {layer.name: layer.rank for layer in self.layers}
            config[alpha_key], config["alpha_pattern"] = _usual_and_others(alphas)
            config["r"], config["rank_pattern"] = _usual_and_others(ranks)
        targets = [layer.name for layer in self.layers if layer.is_target]
        is_stated = all(map(rules.targets, targets)) and not any(map(rules.targets, self.unadapted))
        if targets and not is_stated:
            config["target_modules"] = sorted(targets)
            config.update(exclude_modules=None, layers_to_transform=None, layers_pattern=None)
        return config


class Layers:
    """Reads PEFT's layers at each step. It finds them by their places in the model's tree."""

    def __init__(self, tree: Tree, adapter: str, base: LiveBase) -> None:
        self._adapter = adapter
        self._names = {
            place: base.plain(tree.prefixes[place]).replace(PREFIX, "").removesuffix(".")
            for place, module in enumerate(tree.modules)
            if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)
        }
        self._scaled = [place for place in self._names if _scales_of(tree.modules[place])]
        self._weighted = {
            base.plain(name).removesuffix(".weight")
            for name, tensor in base.tensors.items()
            if name.endswith(".weight") and tensor.ndim > 1
        }
        self._last: tuple[Any, Applied] | None = None

    def read(self, tree: Tree, model: Any) -> Applied:
        """The same object for as long as nothing changes."""
        if vars(model).get("_adapters_disabled"):
            raise _disabled("the model")
        config = model.peft_config[self._adapter]
        at = tree.modules.__getitem__
        switches = list(map(_SWITCHES, map(at, self._names)))
        state = vars(config), switches, list(map(_SCALES, map(at, self._scaled)))
        if self._last is None or state != self._last[0]:
            self._last = _copied(*state), self._applied(tree, config)
        return self._last[1]

    def _applied(self, tree: Tree, config: Any) -> Applied:
        layers, adapted = [], set()
        for place, name in self._names.items():
            module: Any = tree.modules[place]
            if not _check_is_applied(module, name, self._adapter):
                continue
            _check_method(module, name, self._adapter, config)
            adapted.add(name)
            if self._adapter in _scales_of(module):
                is_inner = ".base_layer." in tree.prefixes[place]
                is_tied = getattr(config, "ensure_weight_tying", False) and is_vocabulary(name)
                layers.append(_layer(module, name, self._adapter, is_inner or is_tied))
        _check_scales(layers, config)
        stated = lora.read_config(config_bytes(config.to_dict()))
        return Applied(stated, layers, sorted(self._weighted - adapted))


def _copied(config: dict[str, Any], switches: list[Any], scales: list[Any]) -> Any:
    """`deepcopy` would take long over every layer, and a schedule changes scales at each step."""
    switches = [(active[:], is_disabled, merged[:]) for active, is_disabled, merged in switches]
    return copy.deepcopy(config), switches, list(map(dict, scales))


def _scales_of(module: Any) -> dict[str, float]:
    scales = vars(module).get("scaling")
    return scales if isinstance(scales, dict) else {}


def _check_is_applied(module: Any, name: str, adapter: str) -> bool:
    """Whether the layer holds the adapter. It must then apply it, and never any other."""
    held = module._get_available_adapters()
    active = held.intersection(module.active_adapters)
    if adapter in held and module.disable_adapters:
        raise _disabled(name)
    for other in module.merged_adapters:
        if other != adapter:
            raise InputError(
                f"another adapter, {other!r}, is merged into {name}",
                "call unmerge_adapter(), or else merge_and_unload() and serve that base",
            )
    if active != held & {adapter}:
        raise InputError(
            f"the model's active adapter is {adapter!r}, but {name} applies {sorted(active)}",
            f"call set_adapter({adapter!r}) on the whole model",
        )
    if module.merged_adapters and not _is_plain_update(module, name, adapter):
        raise InputError(
            f"the adapter is merged into {name}, whose own weight cannot be told from it",
            "call unmerge_adapter() before you publish",
        )
    return adapter in held


def _disabled(place: str) -> InputError:
    return InputError(
        f"the adapter is disabled in {place}, which computes without it",
        "publish outside disable_adapter(), or enable the adapter again",
    )


def _is_plain_update(module: Any, name: str, adapter: str) -> bool:
    """Whether merging only adds scale · B A to this layer. A head's weight may be tied."""
    is_linear = isinstance(module, LoraLayer) and type(module).__name__.startswith("Linear")
    if not is_linear or is_vocabulary(name):
        return False
    return adapter not in module.lora_variant and not module.lora_bias[adapter]


def _check_method(module: Any, name: str, adapter: str, config: Any) -> None:
    """PEFT names each new adapter "default", and leaves an earlier one's layers where they are."""
    if isinstance(module, AuxiliaryTrainingWrapper | TrainableTokensLayer):
        return
    is_lora = isinstance(module, LoraLayer)
    is_other = config.is_prompt_learning or is_lora != isinstance(config, peft.LoraConfig)
    if is_other or (is_lora and (adapter in module.lora_magnitude_vector) != bool(config.use_dora)):
        raise InputError(
            f"{name} holds another adapter called {adapter!r} than the config describes",
            _START_AFRESH,
        )


def _layer(module: Any, name: str, adapter: str, is_implied: bool) -> Layer:
    parameter = vars(module).get("parameter_name")
    return Layer(
        name=f"{name}.{parameter}" if parameter else name,
        rank=vars(module).get("r", {}).get(adapter, 1),
        scale=float(module.scaling[adapter]),
        is_merged=bool(module.merged_adapters),
        is_transposed=vars(module).get("fan_in_fan_out", False),
        is_target=not (parameter or is_implied),
    )


def _check_scales(layers: list[Layer], config: Any) -> None:
    if layers and not any(layer.scale for layer in layers):
        raise InputError("the adapter's scale is 0 in every layer", "publish once it has a scale")
    # The other methods that PEFT lets one rescale, whose configs have no scale for each layer.
    fixed = {"ADALORA": getattr(config, "lora_alpha", 0), "SHIRA": 1}.get(config.peft_type)
    for layer in layers:
        if not math.isfinite(layer.scale) or (fixed and layer.scale != fixed):
            raise InputError(
                f"{layer.name} has the scale {layer.scale:g}, which its config cannot state",
                "restore its scale before you publish",
            )


def _is_stated(layer: Layer, rules: lora.Rules) -> bool:
    rank, scale = rules.rank_and_scale(layer.name)
    return rank == layer.rank and math.isclose(scale, layer.scale)


def _tidy(alpha: float) -> float:
    """Some engines read only a whole number."""
    return round(alpha) if math.isclose(alpha, round(alpha)) else alpha


def _usual_and_others(by_layer: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    usual = Counter(by_layer.values()).most_common(1)[0][0]
    return usual, {f"^{name}": value for name, value in by_layer.items() if value != usual}
