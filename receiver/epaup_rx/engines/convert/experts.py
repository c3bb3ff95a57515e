"""A mixture of experts' updates in vLLM's two layouts: fused, or one module for each expert."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from epaup.lora import Module
from epaup.lora.experts import DOWN, GATE_UP, is_fused_experts
from epaup_rx.engines.convert.low_rank import LowRank, Updates

NAMED = ("gate_proj", "up_proj", "down_proj")
NUMBERED = ("w1", "w3", "w2")
"""The two ways in which models name an expert's gate, up and down projections."""

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)")


class OneExpert(NamedTuple):
    """The parts of the name of a module that one expert has to itself."""

    parent: str
    number: int
    projection: str


def complete_fused(updates: Updates) -> Updates:
    """Add zeros where only one of a layer's two fused parameters is adapted."""
    complete = dict(updates)
    for name, update in updates.items():
        if name.endswith(GATE_UP):
            down = update.zeros(update.inputs, update.outputs // 2, update.experts)
            complete.setdefault(name.removesuffix(GATE_UP) + DOWN, down)
        elif name.endswith(DOWN):
            gate_up = update.zeros(update.inputs * 2, update.outputs, update.experts)
            complete.setdefault(name.removesuffix(DOWN) + GATE_UP, gate_up)
    return complete


def by_projection(name: str, update: LowRank, projections: Sequence[str]) -> Updates:
    """A fused parameter's update, by the names in `projections` of the gate, up and down.

    The gate is the first half of gate_up_proj's outputs, and both halves share one A.
    """
    gate, up, down = projections
    if name.endswith(DOWN):
        return {down: update}
    half = update.outputs // 2
    return {gate: update.rows(slice(half)), up: update.rows(slice(half, None))}


def split_fused(updates: Updates, projections: Sequence[str]) -> Updates:
    """Give each expert a module for each projection."""
    split = {}
    for name, update in updates.items():
        if not is_fused_experts(name):
            split[name] = update
            continue
        parent = name.rpartition(".")[0]
        for projection, part in by_projection(name, update, projections).items():
            for number, (a, b) in enumerate(zip(*part.in_order().by_expert(), strict=True)):
                split[f"{parent}.{number}.{projection}"] = LowRank(a, b, update.scale)
    return split


def one_expert(name: str) -> OneExpert | None:
    match = _ONE_EXPERT.fullmatch(name)
    return OneExpert(match[1], int(match[2]), match[3]) if match else None


def count(modules: Sequence[Module]) -> int:
    """How many experts a layer of this adapter has, in either layout. 0 if it adapts none."""
    fused = [each.experts for each in modules if is_fused_experts(each.name)]
    single = [expert.number + 1 for each in modules if (expert := one_expert(each.name))]
    return max(fused + single, default=0)


def missing_projections(names: Sequence[str]) -> list[str]:
    """Of the experts that have modules of their own, the projections that are not adapted."""
    wanted = {}
    for parent, number, projection in filter(None, map(one_expert, names)):
        siblings = NUMBERED if projection in NUMBERED else NAMED
        wanted.update(dict.fromkeys(f"{parent}.{number}.{sibling}" for sibling in siblings))
    present = set(names)
    return [name for name in wanted if name not in present]
