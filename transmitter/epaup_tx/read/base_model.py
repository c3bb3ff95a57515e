"""The base model's name, and whether an adapter's layers are that model's."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from epaup import lora
from epaup.errors import InputError
from epaup.formats.base_model import SavedModel
from epaup.formats.model_names import WeightNames
from epaup.lora import PREFIX, Config, Tensors

HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\S+))?")
HEADS = frozenset({"classifier", "pre_classifier", "score", "qa_outputs", "pooler"})
"""Layers that a task adds, so that a base's files may lack them."""
EMBEDDING = re.compile(r"embed_(tokens|in)|(word_|tok_)?embeddings|tokens_embed|wte|shared")
OUTPUT = re.compile(
    r"lm_head|embed_out|predictions|output_(layer|projection)|proj_out|vocab_projector"
)
VOCABULARY = re.compile(f"{EMBEDDING.pattern}|{OUTPUT.pattern}")
"""Layers with a row for each token. They may be tied, and so stored once, or grown."""

_OTHER_BASE = "give the model that it was trained on with --base"
# Methods such as IA3, LoHa and VeRA keep each tensor right under the layer that it adapts.
_ADAPTER_TENSOR = re.compile(
    rf"{re.escape(PREFIX)}(?P<layer>.+)\.(ia3|hada|lokr|vera|oft|boft|lora)_\w+(\.weight)?"
)
_TOWERS = frozenset({"text_config", "vision_config", "audio_config", "thinker_config"})
_WRAPPED_PARAMETER = re.compile(r"(\.token_adapter)?(\.base_layer)?\.\w+$")
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")
_INSIDE_A_STACK = re.compile(r"\.\d+(\..*)?$")


def check_base_name(name: str, role: str = "base") -> str:
    """Refuse a `--base` that can be neither a model's folder nor a Hub id."""
    name = os.path.expanduser(name)  # noqa: PTH111 (Path's raises on an unknown user)
    if SavedModel.visible(name):
        return name
    if HUB_ID.fullmatch(name) and "@" not in name and not Path(name).parent.exists():
        return name
    problem = "has no config.json" if name and os.path.lexists(name) else "does not exist"
    raise InputError(
        f"the {role} model {name!r} {problem}", "give a model's folder, or its Hub id as org/name"
    )


def is_vocabulary(layer: str) -> bool:
    return bool(VOCABULARY.fullmatch(layer.rpartition(".")[2]))


def layer_of(key: str) -> str:
    """The layer that holds a whole weight or bias of an adapter's, without PEFT's wrappers."""
    return _WRAPPED_PARAMETER.sub("", key)


def check_fit(name: str, config: Config, modules: list[lora.Module], tensors: Tensors) -> None:
    """Refuse an adapter that does not fit its base, if that is on this machine."""
    base = SavedModel.visible(name)
    if not base or not base.tensors or config.get("layer_replication"):
        return
    layers = [m for m in modules if m.kind != "parameter" and not _may_be_absent(m.name)]
    if not (base.is_quantised or config.get("use_qalora") or config.get("use_bdlora")):
        for module in layers:
            _check_shape(module, base, name)
    adapted = {module.name for module in layers} if modules else _layers_of_other_method(tensors)
    # Whether experts are stored one by one or fused depends on the version that saved the base.
    adapted = {layer for layer in adapted if not _ONE_EXPERT.search(layer)}
    fit = _Fit(config, adapted, has_towers=not _TOWERS.isdisjoint(base.config))
    problem = fit.problem(base.layer, base.layers)
    # transformers renames some models' weights as it loads them, so it has the last word.
    if problem and base.skeleton is not None:
        built = dict(base.skeleton.named_modules())
        weighted = [layer for layer, module in built.items() if hasattr(module, "weight")]
        problem = fit.problem(WeightNames(built).find, weighted)
    if problem:
        raise InputError(f"{problem} the base {name}", _OTHER_BASE)


class _Fit:
    """Compares the layers that an adapter adapts with those that a base has."""

    def __init__(self, config: Config, adapted: set[str], has_towers: bool) -> None:
        self._config = config
        self._adapted = adapted
        self._has_towers = has_towers

    def problem(self, find: Callable[[str], str | None], layers: Collection[str]) -> str:
        """`find` gives the one of the base's `layers` that a name of the adapter's stands for."""
        inner = {}
        # AutoModel lacks the outermost name, which a model with a head has.
        if self._config.get("task_type") in (None, "FEATURE_EXTRACTION"):
            inner = {layer.partition(".")[2]: layer for layer in layers}
        found = {
            name: self._accepted(name, find(name)) or inner.get(name) for name in self._adapted
        }
        unknown = sorted(name for name, layer in found.items() if not layer)
        if unknown:
            return f"{len(unknown)} of the adapter's layers, such as {unknown[0]}, match nothing in"
        missing = self._first_missing(layers, set(filter(None, found.values())))
        if missing:
            return f"the weights have nothing for {missing}, which the config adapts in"
        return ""

    def _accepted(self, name: str, layer: str | None) -> str | None:
        """Only a multimodal model's parts are nested in several ways that PEFT can load."""
        inner = name.partition(".")[2]
        lacks_the_outermost_name = layer == inner and not inner.startswith("model.")
        return layer if self._has_towers or layer == name or lacks_the_outermost_name else None

    def _first_missing(self, layers: Collection[str], found: set[str]) -> str | None:
        config = self._config
        if not lora.is_lora(config) or config.get("target_modules") in (None, "all-linear"):
            return None
        rules, saved = lora.Rules(config), config.get("modules_to_save") or ()
        stacks = {_INSIDE_A_STACK.sub("", layer) for layer in found}
        for layer in sorted(set(layers) - found):
            # An adapter of the text model alone names q_proj, and so does the vision tower.
            if self._has_towers and _INSIDE_A_STACK.sub("", layer) not in stacks:
                continue
            is_excused = _may_be_absent(layer) or any(name in layer for name in saved)
            if not is_excused and rules.targets(layer):
                return layer
        return None


def _check_shape(module: lora.Module, base: SavedModel, name: str) -> None:
    weight, shape = base.weight(module.name), (module.outputs, module.inputs)
    if weight and len(weight.shape) == 2 and weight.shape not in (shape, shape[::-1]):
        raise InputError(
            f"{module.name} is {list(shape)} in the adapter, but "
            f"{list(weight.shape)} in the base {name}",
            _OTHER_BASE,
        )


def _may_be_absent(layer: str) -> bool:
    return is_vocabulary(layer) or not HEADS.isdisjoint(layer.split("."))


def _layers_of_other_method(tensors: Tensors) -> set[str]:
    layers = {match["layer"] for match in map(_ADAPTER_TENSOR.fullmatch, tensors) if match}
    return {layer for layer in layers if not _may_be_absent(layer)}
