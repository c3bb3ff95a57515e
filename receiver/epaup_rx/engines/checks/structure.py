"""What follows from an adapter's config and header alone, and so holds for a whole training run."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from epaup import lora
from epaup.errors import RefusedError
from epaup.formats.safetensors import Layout
from epaup.lora import Module
from epaup.lora.compatibility import BASE_COPY, Verdict, is_in_tower, verdict
from epaup.lora.experts import GATE_UP, is_fused_experts, name_parameters
from epaup_rx.engines.checks.describe import ServedBase
from epaup_rx.engines.checks.values import Span, factor_spans

_RIGHT_BASE = "run the engine on the model that the adapter was trained on"
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_TEXT_LAYER = re.compile(r"(?:model\.|language_model\.)+layers\.(\d+)\.")
_EXPERTS = re.compile(r"(?<=\.experts)\..*")


@dataclass(frozen=True)
class EngineNeeds:
    """What an engine must be given otherwise than PEFT saves it."""

    kind: str
    """As `compatibility` knows it."""
    module_name: Callable[[str], str] = str
    zeros_beside: Callable[[Sequence[Module]], Sequence[str]] = lambda modules: ()


@dataclass(frozen=True, eq=False)
class Contents:
    """What an adapter's config and header hold."""

    config: lora.Config
    layout: Layout
    modules: Sequence[Module]
    in_towers: Sequence[Module]
    base_copies: Sequence[str]
    """The keys of the base's own matrices, which PEFT saves beside some modules."""


@dataclass(frozen=True, eq=False)
class Structure:
    """The modules of an adapter that fits the base, and what the engine needs done to them."""

    modules: Sequence[Module]
    """Under the engine's names for them."""
    kinds: Mapping[str, Sequence[Module]]
    """The same, by `kind_of`."""
    zeros: Mapping[str, tuple[int, ...]]
    """The shapes of further modules that the engine needs a LoRA on."""
    verdict: Verdict
    fills_file: bool
    """Whether the weights file holds these modules, under these names, and nothing else."""
    spans: Sequence[Span]
    identity: int
    """Equal for adapters with the same modules, ranks and scales."""


def kind_of(module: str) -> str:
    """What an engine switches on or off as one: a module of every layer, or all the experts."""
    return _NUMBER.sub("*", _EXPERTS.sub("", module))


def read_contents(config_file: bytes, layout: Layout) -> Contents:
    config = lora.read_config(config_file)
    modules = name_parameters(config, layout.tensors, lora.modules(config, layout.tensors))
    in_towers = [module for module in modules if is_in_tower(module.name)]
    base_copies = [key for key in layout.tensors if key.endswith(BASE_COPY)]
    return Contents(config, layout, modules, in_towers, base_copies)


def check_structure(
    engine: EngineNeeds, base: ServedBase, contents: Contents, untrained: frozenset[str]
) -> Structure:
    """Raises RefusedError if a shape is wrong. The `untrained` modules are left out."""
    layout = contents.layout
    kept = [module for module in contents.modules if module.name not in untrained]
    found = verdict(engine.kind, contents.config, layout.tensors, kept)
    if found.outcome == "refuses":
        return Structure((), {}, {}, found, False, (), 0)
    # A decoder that was loaded without its head names its modules one level down.
    is_headless = contents.config.get("task_type") == "FEATURE_EXTRACTION" and base.complete
    modules = []
    for module in kept:
        name = module.name
        if is_headless and name not in base.shapes:
            name = f"model.{name}"
        _check_shape(module._replace(name=name), base)
        modules.append(module._replace(name=engine.module_name(name)))
    zeros = _zero_shapes(engine.zeros_beside(modules), base)
    changes = []
    if untrained:
        changes.append("untrained modules outside the language model left out")
    if modules != kept:
        changes.append("modules under the engine's names")
    if zeros and found.outcome == "serves":
        changes.append("zero factors for modules that the engine needs")
    if changes:
        found = Verdict("converts", (*found.reasons, *changes))
    kinds = defaultdict(list)
    for module in modules:
        kinds[kind_of(module.name)].append(module)
    fills_file = modules == kept and len(layout.tensors) == 2 * len(modules)
    spans = factor_spans(layout, modules)
    return Structure(modules, dict(kinds), zeros, found, fills_file, spans, hash(tuple(modules)))


def _zero_shapes(names: Sequence[str], base: ServedBase) -> dict[str, tuple[int, ...]]:
    """A module that the base lacks needs none."""
    if names and not base.shapes:
        raise RefusedError(
            f"the engine needs a LoRA on {names[0]} too, and its shape is unknown here",
            f"download {base.names[0]!r} on this machine, or adapt that module as well",
        )
    shapes = {name: base.shape(name) for name in names}
    return {name: shape for name, shape in shapes.items() if shape}


def _check_shape(module: Module, base: ServedBase) -> None:
    if is_fused_experts(module.name):
        _check_experts(module, base)
        return
    found = base.shape(module.name)
    expected = (module.outputs, module.inputs)
    if module.kind == "embedding":
        expected = (module.inputs, module.outputs)
    if found is None and (base.complete or _is_past_last_layer(module, base)):
        raise RefusedError(
            f"the adapter has a LoRA on {module.name}, which {base.names[0]!r} lacks", _RIGHT_BASE
        )
    if found not in (None, expected):
        raise RefusedError(
            f"the adapter's {module.name} is {expected}, but {found} in {base.names[0]!r}",
            _RIGHT_BASE,
        )


def _is_past_last_layer(module: Module, base: ServedBase) -> bool:
    """An engine would drop it, though its kind is proven by the other layers."""
    match = _TEXT_LAYER.match(module.name)
    layers = base.text_config.get("num_hidden_layers")
    return bool(match and isinstance(layers, int) and int(match[1]) >= layers)


def _check_experts(module: Module, base: ServedBase) -> None:
    config = base.text_config
    if "hidden_size" not in config:
        raise RefusedError(
            f"the layout of the experts of {base.names[0]!r} is unknown here",
            "put its config.json on this machine at the engine's path, and restart the receiver",
        )
    width = module.inputs if module.name.endswith(GATE_UP) else module.outputs
    counts = [config.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts")]
    experts = next(filter(None, counts), module.experts)
    if (module.experts, width) != (experts, config["hidden_size"]):
        raise RefusedError(
            f"the adapter's {module.name} has {module.experts} experts of width {width}, "
            f"but {base.names[0]!r} has {experts} of width {config['hidden_size']}",
            f"{_RIGHT_BASE}; if it is, load and save the adapter with a current PEFT",
        )
