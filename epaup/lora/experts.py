"""Which parameter each of a mixture of experts' LoRAs adapts. PEFT's keys do not say.

For `target_parameters`, PEFT wraps a module once for each parameter, in the module's own order.
So `experts.base_layer.lora_A` is gate_up_proj's, and `experts.lora_A` is down_proj's.
"""

from collections.abc import Sequence

from epaup.lora.config import Config
from epaup.lora.layers import Module, Rules, Tensors

GATE_UP, DOWN = ".experts.gate_up_proj", ".experts.down_proj"
"""With the dot, since `shared_experts.down_proj` is a plain layer."""


def name_parameters(config: Config, tensors: Tensors, modules: Sequence[Module]) -> list[Module]:
    """The same modules, with the name, rank and scale of each parameter that can be told.

    Fused experts get names that end in GATE_UP or DOWN. A plain weight, such as a router's,
    becomes a linear module.
    """
    if not any(module.kind == "parameter" for module in modules):
        return list(modules)
    rules = Rules(config)
    wrapped_twice = {module.name for module in modules if _is_inner(module)}
    named = []
    for module in modules:
        if module.kind == "parameter":
            parameter = _parameter_of(module, rules, module.name in wrapped_twice)
            named.append(_as_parameter(module, parameter, rules, tensors))
        else:
            named.append(module)
    return named


def is_fused_experts(name: str) -> bool:
    return name.endswith((GATE_UP, DOWN))


def _is_inner(module: Module) -> bool:
    return ".base_layer." in module.a


def _parameter_of(module: Module, rules: Rules, is_wrapped_twice: bool) -> str | None:
    targeted = set(rules.parameters(module.name))
    fused = sorted(name for name in targeted if is_fused_experts(name))
    if len(fused) == 2 and is_wrapped_twice and module.a.count(".base_layer.") < 2:
        down, gate_up = fused
        return gate_up if _is_inner(module) else down
    if is_wrapped_twice:
        return None
    if len(fused) == 1:
        return fused[0]
    weight = f"{module.name}.weight"
    return weight if weight in targeted else None


def _as_parameter(module: Module, parameter: str | None, rules: Rules, tensors: Tensors) -> Module:
    if parameter is None:
        return module
    rank, scale = rules.rank_and_scale(parameter)
    experts, rest = divmod(tensors[module.a].shape[0], rank)
    if rest:
        return module
    if is_fused_experts(parameter):
        return module._replace(name=parameter, rank=rank, scale=scale, experts=experts)
    if experts == 1:
        return module._replace(kind="linear", rank=rank, scale=scale, experts=1)
    return module
