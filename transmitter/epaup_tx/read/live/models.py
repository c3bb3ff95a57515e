"""Snapshots of live models: PEFT's, transformers' own and E-PAUP's.

The first snapshot of a model makes a plan. A later one checks that the model's structure is the
same, and copies its tensors. That copy is the trainer's whole pause.

Threads: any thread may call, but not while the model is being changed.
"""

import functools
import threading
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch.nn import Module

from epaup_tx.read.live.plans import EpaupPlan, PeftPlan
from epaup_tx.read.live.ranks import is_first_rank
from epaup_tx.read.live.sharding import open_weights
from epaup_tx.read.live.snapshot import Snapshot
from epaup_tx.read.live.tree import active_adapter, layers_around, unwrap


@dataclass(frozen=True)
class _Planned:
    plan: PeftPlan | EpaupPlan
    signature: list[Any]


_Plans = dict[tuple[str, str | None], _Planned]
"""One model's, by the adapter's name and the dtype."""


class LiveModels:
    """The plans of the models that have been read, each for as long as its model lives."""

    def __init__(self) -> None:
        self._plans: WeakKeyDictionary[Module, _Plans] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def snapshot(self, source: Any, base: str | None, dtype: str | None) -> Snapshot:
        """`dtype` is one to which A and B may be cast on the way."""
        model = unwrap(source)
        adapter = active_adapter(model)
        weights = open_weights(source)
        signature = [base, model.peft_config[adapter].to_dict(), weights.signature()]
        with self._lock:
            plans = self._plans.setdefault(model, {})
            key = adapter, dtype
            if not weights.agree(functools.partial(_holds, plans.get(key), signature)):
                _forget(plans, key, model)
                plan: PeftPlan | EpaupPlan
                if hasattr(model, "epaup_state"):
                    plan = EpaupPlan(model, adapter, weights, base)
                else:
                    plan = PeftPlan(model, adapter, weights, base, dtype)
                plans[key] = _Planned(plan, signature)
            return plans[key].plan.take(model, weights)

    @staticmethod
    def is_spare_replica(source: Any) -> bool:
        """Whether this is a whole data-parallel copy of the model that rank 0 holds."""
        if is_first_rank():
            return False
        is_replica = any("module" in layer._modules for layer in layers_around(source))
        return is_replica and not open_weights(source).is_sharded


def _holds(planned: _Planned | None, signature: list[Any]) -> bool:
    return planned is not None and planned.signature == signature


def _forget(plans: _Plans, stale: tuple[str, str | None], model: Any) -> None:
    """Free the buffers of a stale plan, and of adapters that have been deleted."""
    for key in list(plans):
        if key == stale or key[0] not in model.peft_config:
            del plans[key]
