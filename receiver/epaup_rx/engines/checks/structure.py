"""What follows from an adapter's config and header alone, and so holds for a whole training run."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from epaup.base.fit import HEADLESS_TASKS, Adapted, fit, read_adapted
from epaup.base.view import BaseView
from epaup.errors import RefusedError
from epaup.formats.safetensors import Layout
from epaup.lora import Module
from epaup.lora.compatibility import BASE_COPY, Verdict, is_in_tower, verdict
from epaup.lora.experts import is_fused_experts
from epaup_rx.engines.checks.values import Span, factor_spans

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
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

    adapted: Adapted
    layout: Layout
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
    adapted = read_adapted(config_file, layout)
    in_towers = [module for module in adapted.modules if is_in_tower(module.name)]
    base_copies = [key for key in layout.tensors if key.endswith(BASE_COPY)]
    return Contents(adapted, layout, in_towers, base_copies)


def check_structure(
    engine: EngineNeeds, base: BaseView, contents: Contents, untrained: frozenset[str]
) -> Structure:
    """Raises if the adapter does not fit the base. The `untrained` modules are left out."""
    layout, config = contents.layout, contents.adapted.config
    kept = [module for module in contents.adapted.modules if module.name not in untrained]
    found = verdict(engine.kind, config, layout.tensors, kept)
    if found.outcome == "refuses":
        return Structure((), {}, {}, found, False, (), 0)
    fit(base, Adapted(config, layout.tensors, kept))
    if "hidden_size" not in base.text_config and any(
        is_fused_experts(module.name) for module in kept
    ):
        raise RefusedError(
            f"the layout of the experts of {base.names[0]!r} is unknown here",
            "put its config.json on this machine at the engine's path, and restart the receiver",
        )
    # A decoder that was loaded without its head names its modules one level down.
    is_headless = config.get("task_type") in HEADLESS_TASKS and base.complete
    modules = []
    for module in kept:
        name = module.name
        if is_headless and name not in base.shapes:
            name = f"model.{name}"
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


def _zero_shapes(names: Sequence[str], base: BaseView) -> dict[str, tuple[int, ...]]:
    """A module that the base lacks needs none."""
    if names and not base.shapes:
        raise RefusedError(
            f"the engine needs a LoRA on {names[0]} too, and its shape is unknown here",
            f"download {base.names[0]!r} on this machine, or adapt that module as well",
        )
    shapes = {name: base.shape(name) for name in names}
    return {name: shape for name, shape in shapes.items() if shape}
