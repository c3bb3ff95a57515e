"""Whether an adapter fits a base. The publisher, `inspect` and every engine ask here.

What either side does not know is not held against it.
"""

import functools
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import filterfalse

from epaup import lora
from epaup.base.completeness import check_task_layers, check_vocabulary, whole_matrices
from epaup.base.config import differences, effective_config
from epaup.base.fingerprint import TrainedOn, compare, read_fingerprint
from epaup.base.view import BaseView
from epaup.errors import BaseMismatchError, InputError
from epaup.formats.model_names import (
    HEADS,
    IN_A_LAYER,
    WeightNames,
    at_revision,
    is_vocabulary,
    model_identity,
)
from epaup.formats.safetensors import Layout
from epaup.formats.saved_names import as_loaded
from epaup.lora import PREFIX, Config, Module, Tensors
from epaup.lora.experts import GATE_UP, is_fused_experts, name_parameters
from epaup.names import digest_of
from epaup_proto.v1.release_pb2 import Base, Fingerprint

HEADLESS_TASKS = (None, "FEATURE_EXTRACTION")

_OR_ACCEPT = "or accept this one with --allow-base-mismatch"
_RIGHT_BASE = "give the model that it was trained on: to the engine, or to `publish` with --base"
_REMEMBERED = 1024
# Methods such as IA3, LoHa and VeRA keep each tensor right under the layer that it adapts.
_ADAPTER_TENSOR = re.compile(
    rf"{re.escape(PREFIX)}(?P<layer>.+)\.(ia3|hada|lokr|vera|oft|boft|lora)_\w+(\.weight)?"
)
_TOWERS = frozenset({"text_config", "vision_config", "audio_config", "thinker_config"})
_TEXT_LAYER = re.compile(r"(?:model\.|language_model\.)+layers\.(\d+)\.")
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")
_INSIDE_A_STACK = re.compile(r"\.\d+(\..*)?$")


@dataclass(frozen=True, eq=False)
class Adapted:
    """What an adapter's config and header say that it changes."""

    config: Config
    tensors: Tensors
    modules: Sequence[Module]


@functools.lru_cache(maxsize=8)  # Each step of a training run has the same config and header.
def read_adapted(config_file: bytes, layout: Layout) -> Adapted:
    config, tensors = lora.read_config(config_file), layout.tensors
    return Adapted(config, tensors, name_parameters(config, tensors, lora.modules(config, tensors)))


def fit(base: BaseView, adapter: Adapted | None, trained_on: TrainedOn | None = None) -> None:
    """Raises BaseMismatchError for another base, and InputError if the layers are not this one's.

    There is no `adapter` before a release is fetched. Any thread may call it.
    """
    if trained_on:
        check_same_base(base, adapter, trained_on)
    if adapter and adapter not in base.fitted and not adapter.config.get("layer_replication"):
        check_vocabulary(base, adapter.config, adapter.modules, adapter.tensors)
        _check_shapes(base, adapter)
        _check_layers(base, adapter)
        check_task_layers(base, adapter.config, adapter.tensors)
        base.fitted.add(adapter)


def check_same_base(base: BaseView, adapter: Adapted | None, trained_on: TrainedOn) -> None:
    """By weights where both sides have them, and else by name and revision. Then by config."""
    is_fetched, content = trained_on.fingerprint is not None, trained_on.fingerprint or b""
    key = digest_of(bytes([is_fetched]) + trained_on.manifest_base + content)
    if key in base.accepted:
        return
    named, fingerprint = Base.FromString(trained_on.manifest_base), read_fingerprint(content)
    agrees = compare(base, fingerprint.samples or named.samples)
    # The manifest's few samples may all be quantised here, and the fingerprint's not.
    if not agrees and (is_fetched or not (named.samples and base.weights)):
        _check_name(base, named, fingerprint)
    differing = [name for name, is_same in agrees.items() if not is_same]
    # A rescaled copy answers as the original does, but the layers inside it get other inputs.
    rescaled_by = base.rescaled_by or fingerprint.rescaled_by
    if differing and not (rescaled_by and all(map(IN_A_LAYER.search, differing))):
        more = f", as do {len(differing) - 1} more" if len(differing) > 1 else ""
        raise _other_base(base, named, fingerprint, f", whose {differing[0]} differs{more}")
    is_rescaled = bool(differing) if agrees else _is_only_one_awq(base, fingerprint)
    # Releases from before the config was recorded have always been served on one.
    is_at_risk = is_rescaled and bool(fingerprint.config)
    if is_at_risk and adapter and any(map(IN_A_LAYER.search, adapter.tensors)):
        raise _other_base(
            base,
            named,
            fingerprint,
            f", and the adapted layers get other inputs, which {rescaled_by} rescales",
            "train and serve on the same copy, or on copies that are only rounded, as by GPTQ, "
            "FP8 or bitsandbytes",
        )
    _check_unchanged(base, named, fingerprint)
    _check_config(base, trained_on)
    if len(base.accepted) >= _REMEMBERED:
        base.accepted.clear()
    if not is_at_risk:
        base.accepted.add(key)


def _check_name(base: BaseView, named: Base, fingerprint: Fingerprint) -> None:
    served = {model_identity(each) for each in base.names} - {""}
    if model_identity(named.name) and served and model_identity(named.name) not in served:
        raise _other_base(base, named, fingerprint)
    revision = fingerprint.revision
    if revision and base.revisions and not any(r.startswith(revision) for r in base.revisions):
        detail = f" at {base.revisions[0]!r}, and their weights are not both at hand to compare"
        raise _other_base(base, named, fingerprint, detail, "serve that revision")


def _is_only_one_awq(base: BaseView, fingerprint: Fingerprint) -> bool:
    """It always rescales, so the configs are enough. Of other methods only the norms can tell."""
    methods = [base.rescaled_by, fingerprint.rescaled_by]
    return "model_type" in base.config and methods.count("awq") == 1


def _check_unchanged(base: BaseView, named: Base, fingerprint: Fingerprint) -> None:
    """Where a weight cannot be compared, a copy of the original lacks the trainer's change to it."""
    changed, identity = fingerprint.changed, model_identity(named.name)
    is_original = identity and identity == model_identity(base.names[0])
    if changed and is_original and not base.weight_names.find(changed):
        raise BaseMismatchError(
            f"the trainer's {changed} was not that of {named.name!r}, as happens after a merge, "
            f"but this model is {base.names[0]!r}",
            f"save the trainer's base, serve that, and publish with it as --base, {_OR_ACCEPT}",
        )


def _other_base(
    base: BaseView,
    named: Base,
    fingerprint: Fingerprint,
    detail: str = "",
    hint: str = "serve the right base",
) -> BaseMismatchError:
    trained = at_revision(named.name, fingerprint.revision)
    message = f"the adapter was trained on {trained!r}, but this model is {base.names[0]!r}{detail}"
    return BaseMismatchError(message, f"{hint}, {_OR_ACCEPT}")


def _check_config(base: BaseView, trained_on: TrainedOn) -> None:
    trained, served = trained_on.settings, effective_config(base.config)
    shown = [
        f"{key} is {json.dumps(trained[key]):.40} there and {json.dumps(served[key]):.40} here"
        for key in differences(trained, served)
    ]
    if shown:
        raise BaseMismatchError(
            f"the adapter's base had another config than {base.names[0]!r}: {'; '.join(shown[:4])}",
            "serve the base with the trainer's values (in config.json, or vLLM's --hf-overrides); "
            f"if it has them, publish with --base a folder whose config does too; {_OR_ACCEPT}",
        )


def _check_shapes(base: BaseView, adapter: Adapted) -> None:
    if adapter.config.get("use_qalora") or adapter.config.get("use_bdlora"):
        return
    brings_vocabulary = bool(whole_matrices(adapter.tensors))
    for module in adapter.modules:
        if is_fused_experts(module.name):
            _check_experts(base, module)
            continue
        found, shape = base.shape(module.name), (module.outputs, module.inputs)
        may_be_transposed = module.kind == "embedding" or adapter.config.get("fan_in_fan_out")
        if module.kind == "parameter" or found in ((), shape, may_be_transposed and shape[::-1]):
            continue
        if not (_is_head(module.name) or (brings_vocabulary and is_vocabulary(module.name))):
            raise InputError(
                f"the adapter's {module.name} is {shape}, but {found} in {base.names[0]!r}",
                _RIGHT_BASE,
            )


def _check_experts(base: BaseView, module: Module) -> None:
    config, stored = base.text_config, base.shape(module.name)
    if stored and sorted(stored) == sorted((module.experts, module.inputs, module.outputs)):
        return
    # PEFT is not told that Llama 4's are transposed, and so swaps their inputs and outputs.
    is_swapped = str(config.get("model_type")).startswith("llama4")
    width = module.inputs if module.name.endswith(GATE_UP) != is_swapped else module.outputs
    counts = [config.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts")]
    expected = next(filter(None, counts), module.experts), config.get("hidden_size", width)
    if (module.experts, width) != expected:
        raise InputError(
            f"the adapter's {module.name} has {module.experts} experts of width {width}, "
            f"but {base.names[0]!r} has {expected[0]} of width {expected[1]}",
            f"{_RIGHT_BASE}; if it is that, load and save the adapter with a current PEFT",
        )


def _check_layers(base: BaseView, adapter: Adapted) -> None:
    problem = _layer_problem(base, adapter, base.layer_names, base.shapes, base.complete)
    # transformers renames some models' weights as it loads them, so it has the last word.
    if problem is not None and base.files and base.files.skeleton is not None:
        built = dict(base.files.skeleton.named_modules())
        weighted = [layer for layer, module in built.items() if hasattr(module, "weight")]
        renamed = as_loaded(base.files.skeleton, (module.name for module in adapter.modules))
        modules = [
            each._replace(name=renamed.get(each.name, each.name)) for each in adapter.modules
        ]
        today = Adapted(adapter.config, adapter.tensors, modules)
        problem = _layer_problem(base, today, WeightNames(built), weighted, True)
    if problem:
        raise InputError(problem, _RIGHT_BASE)


def _layer_problem(
    base: BaseView, adapter: Adapted, names: WeightNames, layers: Collection[str], is_all: bool
) -> str | None:
    """None if the adapter's layers are the base's. Empty if these `layers` cannot tell."""
    has_towers = not _TOWERS.isdisjoint(base.config)
    is_headless = adapter.config.get("task_type") in HEADLESS_TASKS
    is_from_config = base.complete and layers is base.shapes
    found, unknown = set(), []
    for name in filterfalse(_is_head, _adapted_layers(adapter)):
        layer = names.find(name)
        if layer and (has_towers or _loads_as(name, layer, is_headless)):
            found.add(layer)
        # Whether experts are stored one by one or fused depends on the version that saved them.
        elif is_from_config or not (_ONE_EXPERT.search(name) or is_vocabulary(name)):
            unknown.append(name)
    absent = [name for name in unknown if is_all or _is_past_last_layer(base, name)]
    if absent:
        return f"the adapter has weights for {absent[0]}, which {base.names[0]!r} lacks"
    if unknown:
        return ""
    left = _left_out(base, adapter.config, layers, found, has_towers or not is_all)
    return left and f"the weights have nothing for {left}, which the config adapts in the base"


def _adapted_layers(adapter: Adapted) -> list[str]:
    if lora.is_lora(adapter.config):
        return [module.name for module in adapter.modules if module.kind != "parameter"]
    return [match["layer"] for match in map(_ADAPTER_TENSOR.fullmatch, adapter.tensors) if match]


def _loads_as(name: str, layer: str, is_headless: bool) -> bool:
    """A model with a head has one more name in front than the same model without."""
    if name.partition(".")[2] == layer:
        return not layer.startswith("model.")
    return name == layer or (is_headless and layer.partition(".")[2] == name)


def _left_out(
    base: BaseView, config: Config, layers: Collection[str], found: set[str], by_stack: bool
) -> str | None:
    """A layer that the config adapts and the file does not. An engine runs such a file as it is."""
    targets = config.get("target_modules")
    if not (base.files and found and lora.is_lora(config)) or targets in (None, "all-linear"):
        return None
    rules, saved = lora.Rules(config), config.get("modules_to_save") or ()
    stacks = {_INSIDE_A_STACK.sub("", layer) for layer in found}
    for layer in sorted(layer for layer in set(layers) - found if ".experts." not in layer):
        # An adapter of the text model names q_proj, and so do a vision tower and a draft head.
        if by_stack and _INSIDE_A_STACK.sub("", layer) not in stacks:
            continue
        is_excused = _is_head(layer) or is_vocabulary(layer) or any(n in layer for n in saved)
        if not is_excused and not _is_past_last_layer(base, layer) and rules.targets(layer):
            return layer
    return None


def _is_past_last_layer(base: BaseView, layer: str) -> bool:
    match = _TEXT_LAYER.match(layer)
    count = base.text_config.get("num_hidden_layers")
    return bool(match and isinstance(count, int) and int(match[1]) >= count)


def _is_head(layer: str) -> bool:
    return not HEADS.isdisjoint(layer.split("."))
