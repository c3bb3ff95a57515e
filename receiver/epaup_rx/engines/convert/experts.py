"""A mixture of experts' updates in vLLM's two layouts: fused, or one module for each expert."""

import re
from collections.abc import Sequence

from epaup.lora.experts import DOWN, GATE_UP, is_fused_experts
from epaup_rx.engines.convert.low_rank import LowRank, Updates

NAMED = ("gate_proj", "up_proj", "down_proj")
NUMBERED = ("w1", "w3", "w2")
"""The two ways in which models name an expert's gate, up and down projections."""

_ONE_EXPERT = re.compile(r"(.*\.experts\.\d+)\.(\w+)")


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


def split_fused(updates: Updates, projections: Sequence[str]) -> Updates:
    """Give each expert a gate, an up and a down module, which `projections` name in that order.

    The gate is the first half of gate_up_proj's outputs, and both halves share one A.
    """
    gate, up, down = projections
    split = {}
    for name, update in updates.items():
        if not is_fused_experts(name):
            split[name] = update
            continue
        parent = name.rpartition(".")[0]
        update = update.in_order()
        all_a = update.a.reshape(update.experts, update.rank, update.inputs)
        all_b = update.b.reshape(update.outputs, update.rank, update.experts)
        half = update.outputs // 2
        for expert in range(update.experts):
            a, b = all_a[expert], all_b[:, :, expert]
            if name.endswith(DOWN):
                split[f"{parent}.{expert}.{down}"] = LowRank(a, b, update.scale)
            else:
                split[f"{parent}.{expert}.{gate}"] = LowRank(a, b[:half], update.scale)
                split[f"{parent}.{expert}.{up}"] = LowRank(a, b[half:], update.scale)
    return split


def missing_projections(names: Sequence[str]) -> list[str]:
    """Of the experts that have modules of their own, the projections that are not adapted."""
    wanted = {}
    for name in names:
        match = _ONE_EXPERT.fullmatch(name)
        if match:
            siblings = NUMBERED if match[2] in NUMBERED else NAMED
            wanted.update(dict.fromkeys(f"{match[1]}.{sibling}" for sibling in siblings))
    present = set(names)
    return [name for name in wanted if name not in present]
